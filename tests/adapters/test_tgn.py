"""Parity with the stock PyG loop where that is right, and none of its traps where it is not."""

import pytest
import torch
from torch import nn
from torch_geometric.data import TemporalData
from torch_geometric.nn import TGNMemory
from torch_geometric.nn.models.tgn import IdentityMessage, LastAggregator

import tgplug
from tests.user_models import stock_tgn, stream
from tests.zoo import NODES, all_scores, assert_same, user_tgn
from tgplug.errors import ModelError


class CorrectLast(nn.Module):
    """What PyG's LastAggregator computes when torch_scatter is installed."""

    def forward(self, msg, index, t, dim_size):
        out = msg.new_zeros(dim_size, msg.size(1))
        for row in t.argsort(stable=True):
            out[index[row]] = msg[row]
        return out


def stock_scores(parts, events, batch):
    memory, gnn, link_pred, loader = parts
    n_id, edge_index, e_id = loader(torch.cat([batch.src, batch.dst]).unique())
    z = gnn(*memory(n_id), edge_index, events.t[e_id], events.msg[e_id])
    return link_pred(*(z[torch.searchsorted(n_id, end)] for end in (batch.src, batch.dst))).view(-1)


@pytest.mark.parametrize("mean", [False, True])
@pytest.mark.parametrize("bipartite", [False, True])
def test_scores_and_gradients_equal_the_stock_loop_through_training(mean, bipartite):
    events = stream(120, ties=False, bipartite=bipartite)
    stock, ours = (stock_tgn(NODES, 2, mean=mean, dropout=0.0) for _ in range(2))
    if not mean:
        stock[0].aggr_module = CorrectLast()
    model = tgplug.from_tgn(*ours)
    weights = [list(nn.ModuleList(parts[:3]).parameters()) for parts in (stock, ours)]
    for first in range(0, 120, 8):
        batch = events[first : first + 8]
        scores = stock_scores(stock, events, batch), model.score(batch.src, batch.dst, batch.t)
        torch.testing.assert_close(*scores)
        gradients = [
            torch.autograd.grad(score.sum(), own, allow_unused=True, materialize_grads=True)
            for score, own in zip(scores, weights, strict=True)
        ]
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
        stock[0].update_state(batch.src, batch.dst, batch.t, batch.msg)
        stock[0].detach()
        stock[3].insert(batch.src, batch.dst)
        model.observe(batch)
        for own in weights:
            for weight, gradient in zip(own, gradients[0], strict=True):
                weight.data -= 1e-3 * gradient


def test_the_recurrent_cell_gets_a_gradient_in_eval_mode():
    parts = stock_tgn(NODES, 2)
    model = tgplug.from_tgn(*parts, history=stream()).eval()
    model.score([0], [13]).backward()
    assert parts[0].gru.weight_ih.grad.abs().sum() > 0


def test_the_users_own_eval_and_train_do_not_reach_our_state():
    parts = stock_tgn(NODES, 2)
    model = tgplug.from_tgn(*parts, history=stream()).eval()
    before = all_scores(model)
    parts[0].eval()
    parts[0].train()
    assert_same(all_scores(model), before)


def test_a_node_without_messages_does_not_get_another_nodes():
    model = user_tgn().eval()
    blank = model.embed([19], 0)
    model.observe(stream(items=4))
    torch.testing.assert_close(model.embed([0, 1, 13, 19])[3:], blank)


def test_a_hub_keeps_its_newest_neighbours_and_their_own_features():
    seen = {}

    def spy(gnn, z, last_update, edge_index, t, msg):
        seen.update(t=t, msg=msg)
        return z

    t = torch.arange(200)
    events = TemporalData(torch.zeros_like(t), t % 19 + 1, t, t.float().unsqueeze(1))
    model = tgplug.from_tgn(*stock_tgn(NODES, 1), call=spy, history=events[:20])
    start = model.snapshot()
    model.observe(events[20:60])
    model.restore(start)
    model.observe(events[100:])  # Replaying and skipping shift PyG's e_id.
    model.embed([0])
    assert seen["t"].tolist() == seen["msg"].view(-1).tolist() == list(range(190, 200))


def test_adopting_a_history_equals_observing_it():
    adopted = tgplug.from_tgn(*stock_tgn(NODES, 2), history=stream(500)).eval()
    stepped = tgplug.from_tgn(*stock_tgn(NODES, 2)).eval()
    for chunk in tgplug.graph.events.split_chunks(tgplug.graph.as_events(stream(500)), 200):
        stepped.observe(chunk)
    assert_same(all_scores(adopted), all_scores(stepped))


def test_tgbs_names_and_its_decoder_that_returns_probabilities():
    memory, gnn, link_pred, loader = stock_tgn(NODES, 2)
    link_pred.out.weight.data *= 1e4  # Far into the sigmoid's saturation.
    logits = all_scores(tgplug.from_tgn(memory, gnn, link_pred, loader, history=stream()).eval())
    memory.memory_updater = memory.gru
    del memory.gru
    squashed = tgplug.from_tgn(
        memory, gnn, lambda a, b: link_pred(a, b).sigmoid(), history=stream()
    )
    assert_same(all_scores(squashed.eval()), logits)


def test_a_decoder_that_cannot_broadcast_gets_one_row_per_pair():
    memory, gnn, *_ = stock_tgn(NODES, 2)

    def link_pred(a, b):
        return (a * b).sum(dim=1)

    flat, dot = (
        tgplug.from_tgn(memory, gnn, d, history=stream()).eval() for d in (link_pred, None)
    )
    torch.testing.assert_close(all_scores(flat), all_scores(dot))


@pytest.mark.parametrize(("x_dim", "extra_inputs"), [(3, 3), (8, 8), (8, 0)])
def test_node_features_are_concatenated_or_added_as_the_gnn_needs(x_dim, extra_inputs):
    x = torch.arange(NODES * x_dim).view(NODES, x_dim).float()
    with_x = tgplug.from_tgn(*stock_tgn(NODES, 2, x_dim=extra_inputs), x=x, history=stream())
    memory = tgplug.from_tgn(*stock_tgn(NODES, 2), history=stream()).layers([4])[0]
    expected = torch.cat([memory, x[4:5]], 1) if extra_inputs else memory + x[4]
    torch.testing.assert_close(with_x.layers([4])[0], expected)


def test_what_does_not_fit_is_pointed_to_the_cure():
    class Decaying(TGNMemory):
        def update_state(self, src, dst, t, raw_msg):
            self.memory *= 0.9

    memory, gnn, link_pred, _ = stock_tgn(NODES, 2)
    own = Decaying(NODES, 2, 8, 8, IdentityMessage(2, 8, 8), LastAggregator())
    with pytest.raises(ModelError, match=r"`update_state`.*TemporalModel"):
        tgplug.from_tgn(own, gnn, link_pred)
    with pytest.raises(ModelError, match=r"The order is from_tgn\(memory, gnn"):
        tgplug.from_tgn(gnn, memory)
    with pytest.raises(ModelError, match="call=lambda gnn"):
        tgplug.from_tgn(memory, link_pred)
    with pytest.raises(ModelError, match="must take 11 input channels"):
        tgplug.from_tgn(memory, gnn, x=torch.zeros(NODES, 3))


@pytest.mark.parametrize("mean", [False, True])
def test_forgetting_a_nodes_events_keeps_its_memory(mean):
    events, model = stream(), user_tgn(mean=mean).eval()
    events.dst[:3] = NODES
    model.observe(events)
    before = model.layers([NODES])[0]
    for _ in range(2):
        model.truncate(50)
        torch.testing.assert_close(model.layers([NODES])[0], before)


def test_tiles_give_the_scores_of_the_whole_grid(monkeypatch):
    model = tgplug.from_tgn(*stock_tgn(NODES, 2), history=stream()).eval()
    whole = all_scores(model)
    monkeypatch.setattr("tgplug.adapters.encoder_model._LARGE", 0)
    monkeypatch.setattr("tgplug.adapters.encoder_model._TILE", 500)
    torch.testing.assert_close(all_scores(model), whole)
