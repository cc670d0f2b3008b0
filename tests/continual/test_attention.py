import pytest
import torch
from torch import nn
from torch_geometric.nn import GATConv, SAGEConv, TransformerConv

from tests.continual.support import GRAPH, learn, quick
from tgplug import ContinualClassifier, from_gnn
from tgplug.continual.strategies.nforgot import AttentionWatcher

X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
EDGES = torch.tensor([[1, 2, 3, 2, 3], [0, 0, 0, 1, 1]])


@pytest.mark.parametrize("kind", [GATConv, TransformerConv])
def test_it_is_the_first_layers_own_attention(kind):
    first, second = kind(6, 3, heads=2), kind(6, 3, heads=2)
    with AttentionWatcher() as watcher:
        second(first(X, EDGES), EDGES)
    assert torch.equal(watcher.first, first(X, EDGES, return_attention_weights=True)[1][1])


def test_dense_attention_counts_and_a_decay_does_not():
    layer, rate = nn.MultiheadAttention(6, 2), torch.ones(4, 1, requires_grad=True)
    with AttentionWatcher() as watcher:
        x = X.softmax(dim=1) * (-rate).exp() / 2 * (rate.exp() / 3)
        _, weights = layer(x, x, x)
    assert watcher.first is weights


def importance(conv):
    """What the attention adds to each weight's Fisher information."""
    states = []
    for topology in (0, 1):
        model = from_gnn(conv, x=GRAPH.x, num_layers=1, call=lambda conv, x, e, *_: conv(x, e))
        learner = ContinualClassifier(model, **quick("twp"), lr=0, topology=topology)
        states.append(learn(learner, 0)._state)
    return {name for name, value in states[0].items() if not torch.equal(value, states[1][name])}


def test_twp_holds_the_weights_of_the_attention_and_not_those_of_the_values():
    held = importance(TransformerConv(GRAPH.x.size(1), 4))
    assert {name.split(".")[-2] for name in held} == {"lin_key", "lin_query"}


def test_a_model_without_attention_gets_the_stand_in():
    assert "fisher/model.gnn.lin_l.weight" in importance(SAGEConv(GRAPH.x.size(1), 4))
