"""`restart="meta"`: ids adapt and restart, while the other weights learn from each query period."""

import copy

import pytest
import torch

from tests.user_models import stream
from tests.zoo import assert_same, built_in, everything, user_tgat, user_tgn, with_prior, wrap

EVENTS, IDS = stream(600), "features.table.weight"


def deployed(model, **settings):
    online = wrap(model, **{"serve": "newest", "guard": False, **settings})
    online.observe(EVENTS[:300])
    online.update(EVENTS[300:400])
    return online


def after_update(online, **changes):
    online = copy.deepcopy(online)
    for name, value in changes.items():
        setattr(online, name, value)
    online.update(EVENTS[400:500])
    weights = dict(online.model.state_dict())
    return weights.pop(IDS), weights


def test_the_inner_steps_move_only_the_ids():
    online = deployed(user_tgat())
    # Both have two outer steps.
    (few_ids, few), (many_ids, many) = (after_update(online, steps=steps) for steps in (5, 7))
    assert_same(few, many)
    assert not torch.equal(few_ids, many_ids)
    assert not torch.equal(few["gnn.conv1.lin_key.weight"], online.model.gnn.conv1.lin_key.weight)


def test_the_outer_steps_follow_the_new_periods_gradient_at_the_served_weights():
    online = deployed(built_in("attentive"), optimizer="sgd", lr=1e-3, steps=5)
    served, new = copy.deepcopy(online.model).double(), EVENTS[400:500]
    log_p = served.score(range(12), [list(range(12, 20))] * 12).log_softmax(1)
    per_source = [-log_p[s, new.dst[new.src == s].unique() - 12].mean() for s in new.src.unique()]
    torch.stack(per_source).mean().backward()
    own = served.gnn.convs[0].own.weight
    moved = after_update(online)[1]["gnn.convs.0.own.weight"] - own.detach()
    torch.testing.assert_close(moved, -2e-3 * own.grad, rtol=0.02, atol=2e-6)


def test_only_the_ids_restart():
    online = wrap(user_tgat(), serve="newest", guard=False)
    online.observe(EVENTS[:300])
    first = online.model.state_dict()[IDS].clone()
    online.update(EVENTS[300:400])
    served = dict(online.model.state_dict())
    ids, shared = after_update(online, lr=0)
    torch.testing.assert_close(ids, first.lerp(served.pop(IDS), 0.5))
    assert_same(shared, served)


def test_a_model_without_ids_gets_the_moving_average():
    pair = [deployed(user_tgn(), restart=restart) for restart in ("meta", "average")]
    for online in pair:
        online.update(EVENTS[400:])
    assert_same(*(everything(online.model) for online in pair))


@pytest.mark.parametrize("lr", [1e-3, 1e30])
def test_weights_stay_trainable_or_frozen_as_they_were(lr):
    model = with_prior(user_tgat())
    model.model.gnn.conv2.requires_grad_(False)
    before = [weight.requires_grad for weight in model.parameters()]
    wrap(model, lr=lr).fit(EVENTS[:400], periods=8, epochs=0).update(EVENTS[400:])
    assert [weight.requires_grad for weight in model.parameters()] == before
