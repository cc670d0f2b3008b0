import pytest
import torch
from torch_geometric.nn import GCNConv, SAGEConv, TransformerConv

import tgplug
from tests.user_models import stock_tgat, stream
from tests.zoo import NODES, all_scores, assert_same, user_tgat, user_tgn, wrap
from tgplug.errors import EventError, ModelError


def slow_tgat(gnn, ids, events, node, t, depth):
    """TGAT's recursion, one node at a time."""
    if depth == 0:
        return ids.weight[node]
    edges = [
        (int(other), e)
        for e in range(len(events))
        for own, other in ((events.src[e], events.dst[e]), (events.dst[e], events.src[e]))
        if own == node and events.t[e] < t
    ][-3:]
    rows = [(node, t)] + [(other, int(events.t[e])) for other, e in edges]
    h = torch.stack([slow_tgat(gnn, ids, events, *row, depth - 1) for row in rows])
    e_id = torch.tensor([e for _, e in edges], dtype=torch.long)
    attributes = torch.cat([gnn.time_enc((t - events.t[e_id]).float()), events.msg[e_id]], 1)
    edge_index = torch.stack([torch.arange(len(edges)) + 1, torch.zeros_like(e_id)])
    if depth == 1:
        return gnn.conv1(h, edge_index, attributes)[0]
    return gnn.conv2(h.relu(), edge_index, attributes)[0]


def test_each_depth_equals_tgats_recursion():
    events, (gnn, link_pred, ids) = stream(50, bipartite=False), stock_tgat(NODES, 2)
    model = tgplug.from_gnn(
        gnn, link_pred, x=ids, num_neighbors=3, layers=["conv1", gnn.conv2], history=events
    ).eval()
    queries = [(1, 30), (2, 45), (19, 20)]
    layers = model.layers(*map(torch.tensor, zip(*queries, strict=True)))
    assert len(layers) == 3
    for depth, found in enumerate(layers):
        expected = torch.stack([slow_tgat(gnn, ids, events, *query, depth) for query in queries])
        torch.testing.assert_close(found, expected)
    with pytest.raises(ModelError, match="time_enc, conv1, conv2"):
        tgplug.from_gnn(gnn, x=ids, layers=["conv3"])


def test_growth_keeps_the_users_parameter_even_while_an_old_loss_is_alive():
    model = user_tgat()
    table = model.features.table
    weight, before = table.weight, table.weight.detach().clone()
    old_loss = model.score([0], [1])
    model.grow(NODES + 2, x=torch.ones(2, 8))
    model.score([0], [NODES + 1]).backward()
    assert table.weight is weight and old_loss.requires_grad
    assert torch.equal(weight, torch.cat([before, torch.ones(2, 8)]))
    assert weight.grad[NODES + 1].any()


def test_growth_leaves_the_users_feature_tensor_alone():
    everyone = torch.ones(NODES + 5, 8)
    model = tgplug.from_gnn(stock_tgat(NODES, 2)[0], x=everyone[:NODES])
    model.grow(NODES + 3)
    assert everyone.shape == (NODES + 5, 8) and everyone.all()
    assert model.layers([NODES - 1, NODES])[0].sum(1).tolist() == [8, 0]
    with pytest.raises(EventError, match="`x` has 3 features"):
        model.grow(NODES + 4, x=torch.ones(1, 3))
    assert model.num_nodes == NODES + 3


def test_coarser_refreshes_use_only_earlier_events():
    events, informed, blind = stream(), user_tgat().eval(), user_tgat().eval()
    informed.refresh = blind.refresh = 25
    informed.observe(events)
    blind.observe(events[events.t < 110])
    torch.testing.assert_close(informed.embed([0, 13], 110), blind.embed([0, 13], 110))


def test_first_features_of_the_wrong_width_are_refused():
    for model in (user_tgat(), user_tgn()):
        with pytest.raises(EventError, match="`msg` has 3 features"):
            model.observe(stream(msg_dim=3))
        assert model.last_time is None


def test_lazy_layers_fit_and_load(tmp_path):
    def lazy():
        conv = TransformerConv(-1, 4, edge_dim=-1)
        return tgplug.from_gnn(conv, x=torch.eye(NODES), call=lambda g, x, e, t, m: g(x, e, m))

    online = wrap(lazy()).fit(stream(), periods=6, epochs=1)
    online.save(tmp_path)
    assert_same(all_scores(tgplug.OnlineMetaWrapper.load(tmp_path, lazy())), all_scores(online))


def test_a_bound_method_brings_its_modules_weights():
    gnn, link_pred, ids = stock_tgat(NODES, 2)
    model = tgplug.from_gnn(gnn, link_pred.forward, x=ids)
    assert set(link_pred.parameters()) <= set(model.parameters())


def test_trial_runs_are_not_among_the_layers():
    events = stream(msg_dim=0)
    model = tgplug.models.build_model("tgat", events, dim=8, num_layers=2)
    model.observe(events)
    assert [tuple(z.shape) for z in model.layers(torch.arange(NODES))] == [(NODES, 8)] * 3


def test_an_edge_attr_that_does_not_fit_is_tried_once_and_adds_no_layer():
    events, (gnn, _, ids), passes = stream(msg_dim=0), stock_tgat(NODES, 2), []
    events.edge_attr = torch.ones(len(events), 7)
    with pytest.warns(UserWarning, match="edge_attr"):
        model = tgplug.from_gnn(gnn, x=ids, layers=["time_enc"], history=events)
    assert len(model.layers([0])) == 3
    gnn.register_forward_pre_hook(lambda *_: passes.append(1))
    model.embed([0])
    assert len(passes) == 1


@pytest.mark.parametrize("kind", [SAGEConv, GCNConv])
def test_a_layer_that_takes_only_nodes_and_edges_needs_no_call(kind):
    conv, shared = kind(NODES, 4), {"x": torch.eye(NODES), "history": stream()}
    called = tgplug.from_gnn(conv, call=lambda gnn, x, edges, *_: gnn(x, edges), **shared)
    assert torch.equal(tgplug.from_gnn(conv, **shared).embed([0, 1]), called.embed([0, 1]))
