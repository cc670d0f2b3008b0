import pytest
import torch
from torch.nn.functional import leaky_relu
from torch_geometric.data import TemporalData

import tgplug
from tests.user_models import stream
from tests.zoo import all_scores, assert_same, built_in, user_tgn, wrap
from tgplug.graph import as_events
from tgplug.models import build_model
from tgplug.models.encoders import AttentiveLayer
from tgplug.models.prior_features import pair_features, walk_features


def edges(*rows):
    return TemporalData(*map(torch.tensor, zip(*rows, strict=True)))


def ranking(name, periods, source, **attributes):
    model = build_model(name, periods[0], num_nodes=14)
    vars(model).update(attributes)
    for period in periods:
        model.observe(period)
    return model.score([source], [[10, 11, 12, 13]])[0]


PERIODS = [
    edges((0, 10, 1), (1, 10, 2), (0, 11, 3), (0, 11, 4), (0, 11, 5)),
    edges((2, 12, 6), (3, 12, 7), (3, 11, 8)),
]


def test_heuristics_on_a_hand_worked_case():
    # Distinct sources, decayed: 10 has 2 * 0.8, 11 has 0.8 + 1, 12 has 2, and 13 none.
    assert ranking("popularity", PERIODS, 0).argsort(descending=True).tolist() == [2, 1, 0, 3]
    assert ranking("recency", PERIODS, 0).argsort(descending=True).tolist() == [1, 0, 2, 3]
    by_time = ranking("recency", PERIODS, 1, by_last_time=True)
    assert by_time.argsort(descending=True).tolist() == [0, 1, 2, 3]
    assert ranking("edgebank", PERIODS, 3).tolist() == [0, 1, 1, 0]


def test_the_attentive_layer_is_equations_5_and_6():
    torch.manual_seed(0)
    layer, h, gaps = AttentiveLayer(4, 2), torch.randn(3, 4), torch.randn(2, 2)
    for parameter in layer.parameters():
        parameter.data.normal_()
    out = layer(h, torch.tensor([[1, 2], [0, 0]]), gaps)
    a = torch.cat([layer.attend_nodes.weight.flatten(), layer.attend_edge.weight[0]])
    q = torch.cat([h[0].expand(2, -1), h[1:], gaps], 1) @ a + layer.attend_nodes.bias.sum()
    heard = leaky_relu(q, 0.2).softmax(0) @ (layer.neighbor(h[1:]) + layer.edge(gaps))
    torch.testing.assert_close(out[0], layer.own(h[0]) + heard)
    torch.testing.assert_close(out[1:], layer.own(h[1:]))


def test_the_prior_starts_as_the_model_itself():
    model = user_tgn().eval()
    model.observe(stream())
    assert_same(all_scores(tgplug.RecencyPrior(model)), all_scores(model))


def test_the_priors_pairs_and_walks_on_a_hand_worked_case():
    prior = tgplug.RecencyPrior(build_model("attentive", PERIODS[0]))
    for period in PERIODS:
        prior.observe(period)
    src, bound = torch.tensor([0]), torch.tensor([8])
    pairs = pair_features(prior.history, src, bound)
    assert pairs.node.tolist() == [10, 11]
    assert pairs.features[:, 8].tolist() == [0.25, 0.75]  # The shares of 0's events.
    reach = walk_features(prior.history, src, bound, pairs)
    assert reach.node.tolist() == [1, 3, 12]  # By 0-10-1, 0-11-3 and 0-11-3-12.
    mass = reach.features[:, :2].expm1() / 3
    torch.testing.assert_close(mass, torch.tensor([[0.5, 0], [0.5, 0], [0, 0.5**1.5]]))


@pytest.mark.parametrize("repeats", [True, False])
def test_the_prior_learns_whether_pairs_repeat(repeats):
    generator = torch.Generator().manual_seed(0)
    orders = torch.stack([torch.randperm(30, generator=generator) for _ in range(20)], 1) + 20
    dst = orders[torch.arange(12) % 2 if repeats else torch.arange(12)].flatten()
    events = as_events(TemporalData(torch.arange(240) % 20, dst, torch.arange(240)))
    base = built_in("attentive", events).requires_grad_(False)
    online = wrap(tgplug.RecencyPrior(base), meta_steps=0).fit(events, periods=12, epochs=3)
    src = torch.arange(20)
    advantage = online.score(src, orders[0]) - online.score(src, orders[-1])
    assert (advantage > 0 if repeats else advantage < 0).all()
