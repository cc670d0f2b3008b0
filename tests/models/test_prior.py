import copy
from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import TemporalData

import tgplug
from tests.user_models import stream
from tests.zoo import (
    NODES,
    all_scores,
    assert_same,
    built_in,
    everything,
    user_tgn,
    with_prior,
    wrap,
)
from tgplug.core import pack_model, unpack_model
from tgplug.errors import CheckpointError
from tgplug.graph import as_events
from tgplug.graph.ragged import Grid
from tgplug.models import build_model
from tgplug.models.prior.earlier import FirstScorer, SecondScorer
from tgplug.models.prior.factors import Factors
from tgplug.models.prior.partners import Partners
from tgplug.models.prior.scorer import Scorer
from tgplug.models.prior.signals import Moment


def events_of(src, dst, **attributes):
    src, dst = torch.as_tensor(src), torch.as_tensor(dst)
    return as_events(TemporalData(src, dst, torch.arange(len(src)), **attributes))


def alone(events):
    """A prior over a model whose scores are all 0."""
    model = build_model("attentive", events, dim=2).requires_grad_(False)
    for weight in model.parameters():
        weight.zero_()
    return wrap(tgplug.RecencyPrior(model), meta_steps=0)


def test_the_prior_starts_as_the_model_itself():
    model = user_tgn().eval()
    model.observe(stream())
    assert_same(all_scores(tgplug.RecencyPrior(model)), all_scores(model))


def test_partners_and_walks_on_a_hand_worked_case():
    events = events_of([0, 1, 0, 0, 0, 2, 3, 3], [10, 10, 11, 11, 11, 12, 12, 11])
    prior = alone(events).model
    prior.observe(events)
    src, moment = torch.tensor([0]), Moment(prior.history, torch.tensor([8]))
    partners = Partners(moment, src)
    assert (partners.node.tolist(), partners.events.tolist()) == ([10, 11], [1, 3])
    assert (partners.rank.tolist(), partners.last.tolist()) == ([1, 0], [0, 4])
    grid = Grid(torch.arange(13)[None], 13)
    peers, similar, near = prior.scorer.walks(partners, grid)
    assert peers.cells.tolist() == [1, 3]  # By 0-10-1 and 0-11-3.
    assert sorted(similar.cells.tolist()) == [10, 11, 12]
    assert near.cells[near.mass[0] > 0].tolist() == [12]  # 3 went there just before 11.
    # The first channel starts as e * (3 / e²) ** -0.5, for a partner that two have met.
    torch.testing.assert_close(peers.mass[0], torch.full((2,), torch.e**2 / 3**0.5))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 149), st.booleans())
def test_the_indexes_pick_what_their_definitions_say(seed, cut, late_weights):
    src, dst, weight = torch.randint(8, (3, 150), generator=torch.Generator().manual_seed(seed))
    src, dst, weight = src % 3, dst * dst // 3, weight.float()
    weight[: cut if late_weights else 0] = 1
    prior = alone(events_of(src, dst)).model
    whole = events_of(src, dst, weight=weight)
    prior.observe(events_of(src, dst)[:cut] if late_weights else whole[:cut])
    prior.observe(whole[cut:])
    met, picked = {}, {"fresh": set(), "debut": set(), "early": set(), "wanted incoming": set()}
    for e_id, (u, v) in enumerate(zip(src.tolist(), dst.tolist(), strict=True)):
        if weight[e_id] <= 0:
            continue
        past = met.setdefault(u, [])
        rules = v not in past[-32:], not past, len(past) < 16, True
        for chosen, holds in zip(picked.values(), rules, strict=True):
            chosen.update([e_id] if holds else [])
        past.append(v)
        met.setdefault(v, []).append(u)
    for name, expected in picked.items():
        _, entries = prior.history.index(name).newest(torch.arange(17), None, None)
        assert set((entries >> 1).tolist()) == expected, name


def test_a_score_does_not_depend_on_what_else_is_asked():
    prior, events = with_prior(built_in("attentive")).eval(), stream(80)
    prior.observe(events)
    src, t = torch.tensor([0, 3, 3, 25]), events.t[[30, 79, 50, 60]]
    dst = torch.tensor([12, 15, 12, 3, 40, 19])
    rows = [prior.score(src[i : i + 1], dst[None], t[i : i + 1]) for i in range(4)]
    torch.testing.assert_close(prior.score(src, dst.expand(4, -1), t), torch.cat(rows))
    torch.testing.assert_close(prior.score(src, dst.repeat(4, 1), t), torch.cat(rows))
    torch.testing.assert_close(prior.score(src, dst[:4], t), torch.cat(rows).diagonal())


def test_the_time_of_the_query_counts_and_its_unit_does_not():
    events, scores = stream(80), []
    for unit in (1, 1000):
        prior = with_prior(build_model("edgebank", events, num_nodes=NODES))
        prior.observe(TemporalData(events.src, events.dst, events.t * unit))
        scores.append([all_scores(prior, prior.last_time + wait * unit) for wait in (1, 50)])
    torch.testing.assert_close(scores[0], scores[1])
    assert not torch.allclose(*scores[0], atol=1e-3)


@pytest.mark.parametrize("repeats", [True, False])
def test_the_prior_learns_whether_pairs_repeat(repeats):
    generator = torch.Generator().manual_seed(0)
    orders = torch.stack([torch.randperm(30, generator=generator) for _ in range(20)], 1) + 20
    dst = orders[torch.arange(12) % 2 if repeats else torch.arange(12)].flatten()
    events = events_of(torch.arange(240) % 20, dst)
    online, src = alone(events).fit(events, periods=12, epochs=3), torch.arange(20)
    advantage = online.score(src, orders[0]) - online.score(src, orders[-1])
    assert (advantage > 0 if repeats else advantage < 0).all()


def test_the_prior_learns_what_follows_what():
    """Each source goes round a ring of 30 items, from its own start."""
    src, step = torch.arange(60).repeat(10), torch.arange(10).repeat_interleave(60)
    events = events_of(src, 60 + (src + step) % 30)
    online = alone(events).fit(events[:540], periods=9, epochs=6)
    assert (online.recommend(src[:60], 1)[0][:, 0] == events.dst[540:]).float().mean() > 0.9


def test_a_burst_of_dislikes_lifts_no_item():
    generator = torch.Generator().manual_seed(0)
    fashions = 40 + torch.randint(30, (10, 3), generator=generator)  # Each lasts three periods.
    trending = fashions[torch.arange(900) // 90, torch.randint(3, (900,), generator=generator)]
    events = events_of(torch.randint(40, (900,), generator=generator), trending)
    fitted, shares = alone(events).fit(events, periods=30, epochs=1), []
    item = min(set(trending.tolist()) - set(trending[-270:].tolist()))
    for weight in (1.0, 0.0):
        online, crowd = copy.deepcopy(fitted), torch.arange(15)
        online.observe(
            TemporalData(crowd, crowd * 0 + item, crowd + 900, weight=weight + crowd * 0)
        )
        shares.append((online.recommend(range(15, 40), 3)[0] == item).any(1).float().mean())
    assert shares[0] > 0.5 and shares[1] == 0


def shoppers(rng, habit, days, sources=30):
    """Each day every source does what `habit(source, day)` lists: (item, type) pairs."""
    rows = [
        (source, 100 + item, day, kind)
        for day in range(days)
        for source in rng.permutation(sources)
        for item, kind in habit(source, day)
    ]
    src, dst, t, kind = torch.tensor(rows).T
    return as_events(TemporalData(src, dst, t, edge_type=kind))


def views_then_purchases():
    """A view (0) is bought (1) the next day, and an item that was skipped (2) is not."""
    rng = np.random.default_rng(0)
    shown = rng.integers(200, size=(30, 21, 2))

    def habit(source, day):
        viewed, skipped = shown[source, day + 1]
        return rng.permutation([(viewed, 0), (skipped, 2), (shown[source, day, 0], 1)]).tolist()

    return shoppers(rng, habit, 20), torch.tensor(shown[:, -1]) + 100


@pytest.mark.filterwarnings("error")
def test_the_prior_learns_what_one_type_says_about_another():
    events, last_shown = views_then_purchases()
    online = alone(events).fit(events, periods=20, epochs=2)
    src = torch.arange(30)
    assert (online.recommend(src, 1, edge_type=1)[0][:, 0] == last_shown[:, 0]).float().mean() > 0.9
    viewed_again = online.score(src, last_shown[:, 0], edge_type=0)
    assert (viewed_again < online.score(src, last_shown[:, 0], edge_type=1)).all()
    # A type that is new after the fit starts as the counts of its own events.
    online.observe(TemporalData(src, src + 100, src * 0 + 20, edge_type=src * 0 + 4000))
    assert online.score(src, src + 100, edge_type=4000).isfinite().all()
    assert online.recommend(src, 3)[1].isfinite().all()


def test_a_type_asked_of_a_history_without_types_is_not_ignored_in_silence():
    prior = with_prior(built_in("attentive"))
    prior.observe(stream())
    with pytest.warns(UserWarning, match="do not depend on `edge_type`"):
        prior.score([0], [12], edge_type=1)


def test_one_large_basket_leaves_a_habit_in_sight():
    rng = np.random.default_rng(0)

    def habit(source, day):
        return [(item, 0) for item in (source, *rng.integers(30, 400, size=3))]

    events = shoppers(rng, habit, 12)
    online = alone(events).fit(events, periods=12, epochs=2)
    basket = torch.arange(200, 280)
    online.observe(TemporalData(basket * 0, basket, basket * 0 + 12, edge_type=basket * 0))
    assert online.recommend([0], 1)[0].item() == 100


def test_items_go_with_the_rest_of_their_group():
    """Two groups of 40 items. Each source has had half of one, and source 0 that long ago."""
    rng = np.random.default_rng(0)
    src = torch.arange(64).repeat_interleave(20)
    dst = np.concatenate([100 + 40 * (u % 2) + rng.permutation(40)[:20] for u in range(64)])
    prior = alone(events := events_of(src, dst)).model
    prior.observe(events)
    moment = Moment(prior.history, prior.history.now())
    unseen = torch.tensor(sorted(set(range(100, 180)) - set(dst[:20])))
    affinity = Factors().prepare(moment, unseen[None])
    scores = affinity(Partners(moment, src[:1]), unseen * 0, torch.arange(len(unseen)))
    assert scores[unseen < 140].mean() > 1 + scores[unseen >= 140].mean().abs()


def after(prior, src, dst, weight):
    """All scores once `src` have met `dst`."""
    src = torch.as_tensor(src)
    prior = copy.deepcopy(prior)
    t = prior.history.now().expand(len(src))
    msg = prior.history["msg"][: len(src)]
    prior.observe(TemporalData(src, src * 0 + dst, t, msg, weight=src * 0.0 + weight))
    return all_scores(prior)


@pytest.mark.parametrize("name", ["attentive", "tgn"])
def test_a_dislike_raises_its_item_for_nobody_whatever_the_weights(name):
    prior = with_prior(built_in(name)).eval()
    prior.observe(stream(80))
    crowd = [0, 1, 2, 3]
    # As much time passes in each case.
    elsewhere = after(prior, crowd, 17, 0.0)
    torch.testing.assert_close(after(prior, crowd, 15, 0.0), elsewhere)
    change = after(prior, crowd, 15, -1.0) - elsewhere
    assert (change[:, 15] < 0).all()
    assert change[crowd, 15].max() < change[4:, 15].min()


@pytest.mark.parametrize("name", ["attentive", "tgat", "tgn"])
def test_being_shown_an_item_first_changes_nothing_about_a_later_like(name):
    prior = with_prior(built_in(name)).eval()
    prior.observe(stream(80))
    crowd = torch.tensor([0, 1, 2, 3, NODES - 1])
    scores = []
    for shown in (15, 17):
        copied = copy.deepcopy(prior)
        t = prior.history.now().expand(5)
        msg = torch.zeros(5, 2)
        copied.observe(TemporalData(crowd, crowd * 0 + shown, t, msg, weight=crowd * 0.0))
        scores.append(after(copied, crowd, 15, 1.0))
    torch.testing.assert_close(*scores)


@pytest.mark.parametrize("types", [(-1, 1), (0, 0.5), (1 << 16, 1 << 17)])
def test_types_of_any_numbering_are_told_apart(types):
    events = stream(80)
    events.edge_type = torch.tensor(types).repeat(40)
    prior = with_prior(built_in("attentive")).eval()
    prior.observe(events)
    queries = {}, *({"edge_type": kind} for kind in types)
    assert len({prior.score(events.src[:1], events.dst[:1], **one).item() for one in queries}) == 3


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_weights_and_types_work_in_any_precision(dtype):
    events = stream(80)
    events.weight = torch.arange(80.0) % 4 - 1
    events.edge_type = torch.arange(80) % 3
    prior = with_prior(built_in("attentive")).eval()
    prior.observe(events)
    expected = all_scores(prior)
    torch.testing.assert_close(all_scores(prior.to(dtype)).float(), expected, atol=0.3, rtol=0.1)


def test_a_later_like_lifts_a_dislike_and_heavier_ones_add_less_and_less():
    events = events_of([0, 1, 2] * 30, [10, 11, 12] * 30)
    prior = alone(events).model
    prior.observe(events)
    scores = torch.stack([after(prior, [0], 11, weight)[0, 11] for weight in (1, 11, 21, 31)])
    assert (scores.diff() > 0).all() and (scores.diff().diff() < 0).all()
    prior.observe(TemporalData(*torch.tensor([[0], [11], [90]]), weight=-torch.ones(1)))
    assert prior.score([0], [11]) < -3
    assert after(prior, [0], 11, 1.0)[0, 11] > -0.2


def prior_of_version(version, name="attentive"):
    prior = tgplug.RecencyPrior(built_in(name))
    prior._build_scorer((FirstScorer, SecondScorer, Scorer)[version - 1])
    return prior


def test_weights_of_any_version_load_into_any_prior():
    for stored, into in permutations((1, 2, 3), 2):
        saved = prior_of_version(stored)
        prior = prior_of_version(into)
        prior.load_state_dict(saved.state_dict())
        assert prior.version == stored


def test_a_failed_load_of_the_other_version_leaves_the_prior_as_it_was():
    prior = with_prior(built_in("attentive"))
    before = everything(prior)
    with pytest.raises(CheckpointError):
        unpack_model(prior, *pack_model(prior_of_version(1, "tgat")))
    assert_same(everything(prior), before)
