"""What the plug-ins make of a user's own subclasses."""

import pytest
import torch
from torch import nn

import tgplug
from tests.user_models import stream
from tests.zoo import NODES, Counting, all_scores, assert_same, user_tgat, user_tgn, wrap
from tgplug.core import ParameterGroup, TrainingStage

EVENTS, WIDE = stream(), stream(600, sources=100, items=200)


class Spied(Counting):
    pairs = 0

    def score(self, src, dst, t):
        self.pairs += dst.numel()
        return super().score(src, dst, t)


class AlsoEmbeds(Spied):
    """`score` has a term that these two leave out."""

    def embed(self, nodes, t):
        return self.ids(nodes)

    def decode(self, z_src, z_dst):
        return (z_src * z_dst).sum(-1)


class Factors(AlsoEmbeds):
    def score(self, src, dst, t):
        self.pairs += dst.numel()
        z_dst = self.ids(dst.view(len(src), -1))
        return self.decode(self.ids(src).unsqueeze(1), z_dst).view(dst.shape)


def test_embed_and_decode_score_where_they_give_the_same():
    online = wrap(model := Factors(300))
    online.observe(WIDE[:300])
    online.update(WIDE[300:])
    assert model.pairs < 100
    torch.testing.assert_close(all_scores(online), all_scores(model))


def test_they_do_not_where_score_has_a_weight_that_is_still_zero():
    model = AlsoEmbeds(NODES)
    nn.init.zeros_(model.weight)
    online = wrap(model).fit(EVENTS, periods=4)
    assert model.weight != 0
    assert_same(all_scores(online), all_scores(model))


def test_a_model_that_only_scores_pairs_gets_few_of_them():
    online = wrap(model := Spied(300), steps=20)
    online.observe(WIDE[:300])
    assert len(online.update(WIDE[300:]).losses) == 20 and model.pairs < 20 * 100 * 7


@pytest.mark.parametrize("method", ["observe", "update"])
def test_a_past_from_before_the_wrapping_can_be_given_once_more(method):
    model, fresh = Counting(NODES), wrap(tgplug.RecencyPrior(Counting(NODES)))
    model.observe(EVENTS)
    with pytest.warns(UserWarning, match="Pass all of them to observe once more"):
        online = wrap(tgplug.RecencyPrior(model))
    getattr(online, method)(EVENTS)
    fresh.observe(EVENTS)
    assert len(model.t) == len(EVENTS)
    assert_same(online.recommend([0, 1], 3), fresh.recommend([0, 1], 3))


def test_training_follows_the_groups_and_stages_that_a_model_gives():
    class Staged(Counting):
        def parameter_groups(self):
            return [ParameterGroup([self.weight], lr_scale=0.0)]

        def training_stages(self):
            return [TrainingStage(self, self.score, step_share=0.5)]

    online = wrap(model := Staged(NODES), steps=8).fit(EVENTS[:200], periods=4)
    assert model.weight == 1 and not model.ids.weight.equal(Counting(NODES).ids.weight)
    assert len(online.update(EVENTS[200:]).losses) == 4


@pytest.mark.parametrize("make", [user_tgn, user_tgat])
def test_a_wrapper_is_its_model_in_all_that_it_does_not_override(make):
    z, wrapper = torch.randn(3, 8), tgplug.ModelWrapper(make())
    assert_same(tgplug.RecencyPrior(make()).decode(z, z), make().decode(z, z))
    results = [wrap(model).fit(EVENTS[:200], periods=5, epochs=1) for model in (wrapper, make())]
    for online in results:
        online.update(EVENTS[200:])
    assert_same(*map(all_scores, results))


def test_a_wrappers_own_score_is_what_trains_and_serves():
    class Scaled(tgplug.ModelWrapper):
        def __init__(self, model):
            super().__init__(model)
            self.scale = nn.Parameter(torch.ones(()))

        def score(self, src, dst, t):
            return self.scale * self.model.score(src, dst, t)

    online = wrap(model := Scaled(user_tgat())).fit(EVENTS, periods=4, epochs=1)
    assert model.scale != 1
    torch.testing.assert_close(all_scores(online), all_scores(model.eval()))


def test_the_priors_stages_do_not_pass_by_the_score_of_its_subclass():
    class Scaled(tgplug.RecencyPrior):
        def __init__(self, model):
            super().__init__(model)
            self.scale = nn.Parameter(torch.ones(()))

        def score(self, src, dst, t):
            return self.scale * super().score(src, dst, t)

    wrap(model := Scaled(user_tgat()), meta_steps=0).fit(EVENTS, periods=3, epochs=1)
    assert model.scale != 1


@pytest.mark.filterwarnings("error")
def test_a_subclass_of_the_wrapper_keeps_attributes_that_look_like_typos():
    class Counted(tgplug.OnlineMetaWrapper):
        pass

    online = Counted(Counting(NODES), steps=4)
    online.step = 3
    assert (online.step, online.steps) == (3, 4)
