import torch
from torch.nn.functional import leaky_relu
from torch_geometric.data import TemporalData

from tgplug.models import build_model
from tgplug.models.catalog import AttentiveLayer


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


def test_heuristics_count_events_by_their_weight():
    first, second = (period.clone() for period in PERIODS)
    first.weight, second.weight = torch.tensor([0.5, 0.1, -1, 0, 0]), torch.tensor([0.0, 0, 3])
    periods = [first, second]
    # 10 has 0.6 * 0.8 and 11 has 3. Nobody wanted 12, so it ties with 13, which nobody met.
    popularity = ranking("popularity", periods, 0)
    assert popularity[1] > popularity[0] > popularity[2] == popularity[3]
    assert ranking("recency", periods, 0).argmax() == 0
    assert ranking("edgebank", periods, 0).tolist() == [1, 0, 0, 0]
