"""Typed and attributed events reach the history, the GNN, the decoder and the loss."""

import warnings

import pytest
import torch
from torch import nn
from torch_geometric.data import TemporalData
from torch_geometric.nn import HeteroConv, RGCNConv, SAGEConv

import tgplug
from tests.user_models import stock_tgn, stream
from tests.zoo import NODES, all_scores, assert_same, everything, user_tgat, user_tgn, wrap
from tgplug.errors import EventError


def typed(count=240):
    """A source's type of link decides its destination."""
    events = stream(count)
    events.edge_type = torch.arange(count) % 2
    events.dst = 12 + (events.src + 4 * events.edge_type) % 8
    return events


class Hetero(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = HeteroConv({("node", kind, "node"): SAGEConv(8, 8) for kind in "ab"})

    def forward(self, x, edge_index, edge_type):
        edges = {("node", k, "node"): edge_index[:, edge_type == i] for i, k in enumerate("ab")}
        return self.conv({"node": x}, edges)["node"]


class DistMult(nn.Module):
    def __init__(self):
        super().__init__()
        self.relations = nn.Parameter(torch.randn(2, 8))

    def forward(self, z_src, z_dst, edge_type):
        return (z_src * self.relations[edge_type] * z_dst).sum(-1)


def relational(gnn=lambda: RGCNConv(8, 8, 2)):
    torch.manual_seed(0)
    return tgplug.from_gnn(gnn(), DistMult(), x=nn.Embedding(NODES, 8), num_layers=1)


@pytest.mark.parametrize("adapter", ["gnn", "tgn"])
def test_the_gnn_gets_what_it_names(adapter):
    seen = {}

    def spy(gnn, x, *usual, n_id, e_id, outgoing, price, edge_attr):
        seen.update(n_id=n_id, e_id=e_id, outgoing=outgoing, price=price, edge_attr=edge_attr)
        return x

    events = TemporalData(*torch.tensor([[0, 2], [1, 0], [5, 6]]))
    events.price, events.edge_attr = torch.tensor([7, 9]), torch.eye(2)
    if adapter == "gnn":
        model = tgplug.from_gnn(nn.Identity(), x=torch.eye(3), num_layers=1, call=spy)
    else:
        model = tgplug.from_tgn(*stock_tgn(3, 2), call=spy)
    model.observe(events)
    model.embed([0])
    expected = {"n_id": [0, 1, 2], "e_id": [0, 1], "outgoing": [True, False], "price": [7, 9]}
    assert {k: v.tolist() for k, v in seen.items()} == expected | {"edge_attr": [[1, 0], [0, 1]]}


@pytest.mark.parametrize("gnn", [lambda: RGCNConv(8, 8, 2), Hetero])
@pytest.mark.parametrize("settings", [{}, {"loss": "bce", "advance": "event", "batch_size": 32}])
def test_typed_links_are_learned_saved_and_asked_for(gnn, settings, tmp_path):
    events, sources = typed(), torch.arange(12)
    online = wrap(relational(gnn), fit_lr=0.03, **settings)
    online.fit(events[:200], periods=5, epochs=8, fresh_ids=False).update(events[200:])
    online.save(tmp_path)
    online = tgplug.OnlineMetaWrapper.load(tmp_path, relational(gnn))
    assert_same(online.model.history.attributes["edge_type"], events.edge_type)
    both = 12 + torch.stack([sources, sources + 4], dim=1) % 8
    for kind in (0, 1):
        assert (online.score(sources, both, edge_type=kind).argmax(1) == kind).sum() >= 10
    with pytest.raises(EventError, match="pass edge_type="):
        online.score(sources, both)


@pytest.mark.parametrize("make", [user_tgn, user_tgat])
def test_edge_attr_stands_in_for_msg(make):
    events, models = stream(), (make().eval(), make().eval())
    models[0].observe(events)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        models[1].observe(TemporalData(events.src, events.dst, events.t, edge_attr=events.msg))
    assert_same(*map(all_scores, models))


def test_what_is_not_used_is_warned_about_and_what_is_missing_is_refused():
    with pytest.warns(UserWarning, match="`edge_type` is kept in the history, but"):
        user_tgat().observe(typed())
    with pytest.warns(UserWarning, match="do not depend on `edge_type`"):
        user_tgat().score([0], [1], edge_type=1)
    events = stream(msg_dim=0)
    with pytest.raises(EventError, match="takes `edge_type`, which the events lack"):
        relational().observe(events)
    events.comment = "of the whole stream"
    with pytest.warns(UserWarning, match="`comment` is not used"):
        user_tgat().observe(events)


def test_an_attribute_may_come_and_go_and_a_rollback_removes_it():
    model, events = user_tgn(), stream(30)
    middle = events[10:20]
    middle.weight, middle.y = torch.full((10,), 3.0), torch.ones(10, dtype=torch.long)
    model.observe(events[:10])
    before = everything(model)
    with model.transaction(torch.arange(NODES), commit=False):
        model.observe(middle)
        model.observe(events[20:])
        assert model.history.events.weight[::10].tolist() == [1, 3, 1]
        assert model.history.attributes["y"][::10].tolist() == [0, 1, 0]
        last = events[29:]
        last.y = torch.tensor([0.5])
        with pytest.raises(EventError, match=r"`y` is torch\.float32"):
            model.observe(last)
    assert_same(everything(model), before)


@pytest.mark.parametrize("settings", [{}, {"loss": "softmax"}, {"advance": "period"}])
def test_weights_count_against_each_other_and_zero_is_only_history(settings):
    def first_losses(weight):
        events, online = stream(), wrap(user_tgat(), support=1, **settings)
        events.weight = torch.tensor(weight).repeat(120)
        online.observe(events[:200])
        report = online.update(events[200:])
        assert len(online.model.history) == 240
        return report.losses[:1]

    assert first_losses([2.0, 6.0]) == pytest.approx(first_losses([1.0, 3.0]))
    assert first_losses([1.0, 1.0]) != pytest.approx(first_losses([1.0, 3.0]))
    assert first_losses([0.0, 0.0]) == ()
