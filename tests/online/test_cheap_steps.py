"""The short cuts that make steps cheap give what the long way gives."""

import pytest
import torch
from torch import nn

import tgplug
from tests.user_models import stream
from tests.zoo import wrap
from tgplug import OnlineMetaWrapper, RecencyPrior, from_gnn
from tgplug.core import HistoryModel
from tgplug.models import build_model
from tgplug.online import learner
from tgplug.online.weights.descent import adaptation
from tgplug.online.weights.parameters import Trial


def attentive(**options):
    return build_model("attentive", stream(), dim=8, **options)


class Table(HistoryModel):
    def __init__(self, rows):
        super().__init__(rows)
        self.ids = nn.Embedding.from_pretrained(torch.zeros(rows, 1), freeze=False)

    def score_rows(self, src, dst, t):
        return self.ids(dst).squeeze(-1).expand(len(src), -1)


@pytest.mark.parametrize(("events", "moved"), [(10, 4096), (2500, 5000), (4000, 6000)])
def test_a_step_that_reaches_many_rows_moves_those_with_the_largest_gradients(events, moved):
    model = Table(6000)
    slopes = 1.0 + torch.randperm(6000, generator=torch.Generator().manual_seed(0))
    steps = adaptation(model, wrap(model, optimizer="sgd").settings, events, {}, Trial(model))
    steps.step(model.ids.weight[:, 0] @ slopes)
    assert torch.equal(model.ids.weight[:, 0] != 0, slopes > 6000 - moved)


@pytest.mark.parametrize("num_layers", [1, 2])
def test_a_gnn_that_takes_num_roots_scores_as_one_that_embeds_every_row(num_layers):
    built, events, returned = attentive(num_layers=num_layers), stream(), []
    built.gnn.register_forward_hook(lambda gnn, inputs, z: returned.append(len(z)))
    options = {"x": built.features.weight, "num_layers": num_layers, "history": events}
    trimmed = from_gnn(built.gnn, **options)
    whole = from_gnn(built.gnn, **options, call=lambda gnn, a, b, c, d: gnn(a, b, c, d))
    query = events.src[-5:], events.dst[-5:]
    torch.testing.assert_close(trimmed.score(*query), whole.score(*query))
    assert returned[-2] == torch.cat(query).unique().numel() < returned[-1]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (10, 3e-3)),
        ({"lr": 0.5}, (20, 0.5)),
        ({"steps": 3}, (3, 1e-3)),
        ({"optimizer": "sgd"}, (20, 1e-3)),
    ],
)
def test_a_model_s_own_pace_holds_only_as_a_whole(given, expected):
    online = OnlineMetaWrapper(attentive(), **given)
    assert (online.steps, online.lr) == expected


def test_the_prior_lowers_a_model_s_own_rate_but_not_the_user_s():
    model = attentive()
    assert OnlineMetaWrapper(RecencyPrior(model)).lr == 1e-3
    assert OnlineMetaWrapper(RecencyPrior(model), lr=0.01).lr == 0.01
    assert OnlineMetaWrapper(model).lr == 3e-3


def test_an_update_keeps_only_the_rows_that_moved_furthest(monkeypatch):
    events = tgplug.datasets.load("collegemsg").events[:2000]

    def moves(most):
        monkeypatch.setattr(learner, "_FEW_ROWS", most)
        model = tgplug.models.build_model("attentive", events, dim=8)
        online = tgplug.OnlineMetaWrapper(model, steps=3).fit(events[:1900], periods=4, epochs=0)
        model.grow(events.num_nodes)
        before = model.features.weight.detach().clone()
        assert online.update(events[1900:]).accepted
        return model.features.weight.detach() - before

    monkeypatch.setattr(learner, "_ROWS_PER_EVENT", 0)
    free, bounded = moves(10**6), moves(50)
    kept = free.norm(dim=1).topk(50).indices
    assert free.any(1).sum() > 200 and bounded.any(1).sum() == 50
    assert torch.equal(bounded[kept], free[kept])


@pytest.mark.parametrize("name", ["attentive", "tgn"])
def test_a_fit_on_a_share_trains_on_the_newest_events_after_observing_the_others(name):
    events = tgplug.datasets.load("collegemsg").events[:1000]
    model = tgplug.models.build_model(name, events, dim=8)
    seen = set()

    class Watcher:
        def on_step(self, report):
            seen.add(len(model.history))

    online = tgplug.OnlineMetaWrapper(model, callbacks=[Watcher()])
    online.fit(events[:950], periods=2, epochs=2, share=0.2)
    # Cuts move to the edge of a run of equal times.
    assert seen == {756, 853} and torch.equal(model.history["dst"], events.dst[:950])
    assert online.update(events[950:]).support == 97 + 50
    for wrong in (0, 1.5, "all"):
        with pytest.raises(ValueError, match="share"):
            online.fit(events, share=wrong)
