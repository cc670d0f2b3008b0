import copy
from functools import partial

import pytest
import torch
from torch_geometric.data import TemporalData

from tests.continual.support import GRAPH, MODELS, DegreeModel, nodes_of, tgat, tgn
from tgplug import LTDOLoss
from tgplug.continual import quadratic_mmd
from tgplug.continual.inference import own_inputs
from tgplug.continual.losses.ltdo import subtree_features
from tgplug.continual.strategies.analytic import neighborhood_means
from tgplug.core import with_history
from tgplug.errors import EventError, SettingError

each_model = pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)


def path_model():
    """Node 0 meets 1 on day 4 and 2 on day 6; 1 meets 3 on days 1 and 5; node 4 is alone."""
    model = tgat(torch.tensor([[1.0], [2], [4], [8], [16]]))
    src, dst, day = torch.tensor([[1, 0, 3, 2], [3, 1, 1, 0], [1, 4, 5, 6]])
    model.observe(TemporalData(src=src, dst=dst, t=day * 86_400))
    return model


def second_task(make, **settings):
    model = make().eval()
    ltdo = LTDOLoss(model, **settings)
    model.observe(GRAPH.task_events(0))
    ltdo.end_task(nodes_of(0))
    model.observe(GRAPH.task_events(1))
    return model, ltdo


def penalty(model, ltdo, nodes=None, **options):
    nodes = nodes_of(1) if nodes is None else nodes
    return ltdo(nodes, with_history(model).layers(nodes), **options)


def features(model, nodes):
    return subtree_features(model, nodes, model.history.now(), model.layers(nodes), num_neighbors=5)


def test_subtree_features_by_hand():
    nodes, t = torch.tensor([0, 0, 4]), torch.tensor([10, 6, 10]) * 86_400
    layers = [torch.full((3, 1), float(depth)) for depth in range(3)]
    found = subtree_features(
        path_model(), nodes, t, layers, num_neighbors=2, time_encoder=lambda gap: gap[:, None]
    )
    # On day 10 node 0's events are 6 and 4 days old, and the one before node 1's is 9 days old.
    # On day 6 that day's event is not yet there.
    assert found[0].tolist() == [[0], [0], [0]]
    assert found[1].tolist() == [[1, 5], [1, 2], [1, 0]]
    torch.testing.assert_close(found[2], torch.tensor([[2, 19 / 3], [2, 7 / 2], [2, 0]]))


def test_neighborhood_means_by_hand():
    model = path_model()
    means = neighborhood_means(model, partial(own_inputs, model), torch.tensor([0, 4]), None, 2, 2)
    # Node 1's two newest neighbours are 3 and 0, and node 2's only one is 0.
    assert means.tolist() == [[1, (2 + 4) / 2, ((8 + 1) / 2 + 1) / 2], [16, 16, 16]]


@each_model
def test_zero_on_the_first_task_and_for_a_batch_of_one(make):
    model, ltdo = second_task(make)
    for loss in (penalty(model, LTDOLoss(model)), penalty(model, ltdo, nodes_of(1)[:1])):
        loss.backward()
        assert loss == 0


@each_model
def test_batch_i_meets_batch_i_of_the_last_task_summed_over_depths(make):
    model = make().eval()
    ltdo = LTDOLoss(model, estimator="quadratic", cache_size=16)
    model.observe(GRAPH.task_events(0))
    kept = features(model, nodes_of(0)[::2])
    ltdo.end_task(nodes_of(0))
    assert len(ltdo.cache) == 16
    model.observe(GRAPH.task_events(1))
    batch = nodes_of(1)[:8]
    pairs = list(zip(features(model, batch), kept, strict=True))
    expected = [sum(quadratic_mmd(x, y[i : i + 8]) for x, y in pairs) for i in (0, 8, 0)]
    torch.testing.assert_close([penalty(model, ltdo, batch) for _ in range(3)], expected)
    torch.testing.assert_close(penalty(model, ltdo, batch, batch=4), expected[0])


def test_shuffled_pairs_average_to_the_quadratic_estimate_and_leave_the_global_stream():
    model, linear = second_task(tgat)
    layers, before = model.layers(nodes_of(1)), torch.get_rng_state()
    draws = torch.stack([linear(nodes_of(1), layers) for _ in range(150)])
    assert torch.equal(torch.get_rng_state(), before)
    expected = penalty(*second_task(tgat, estimator="quadratic"))
    assert draws.std() > 0 and draws.mean().item() == pytest.approx(expected.item(), rel=0.15)


@pytest.mark.parametrize("make", [tgat, tgn, DegreeModel])
@pytest.mark.parametrize("reembed", [False, True])
def test_steps_on_it_alone_move_the_encoder_and_shrink_the_shift(make, reembed):
    model, ltdo = second_task(make, estimator="quadratic", reembed=reembed)
    assert not list(ltdo.parameters()) and bool(ltdo.cache.numel()) != reembed
    optimizer, before = torch.optim.Adam(model.parameters(), lr=0.02), penalty(model, ltdo)
    for _ in range(10):
        optimizer.zero_grad()
        penalty(model, ltdo).backward()
        optimizer.step()
    assert penalty(model, ltdo) < 0.8 * before


@each_model
@pytest.mark.parametrize("reembed", [False, True])
def test_state_dict_round_trip_carries_on_the_same_pairing(make, reembed):
    model, ltdo = second_task(make, reembed=reembed)
    penalty(model, ltdo)
    fresh = LTDOLoss(model, reembed=reembed)
    fresh.load_state_dict(copy.deepcopy(ltdo.state_dict()))
    assert penalty(model, fresh) == penalty(model, ltdo) != 0


@each_model
def test_to(make, to):
    model, ltdo = second_task(make)
    before = penalty(model, ltdo.eval()).item()
    assert penalty(model.to(to), ltdo.to(to)).item() == pytest.approx(before, rel=1e-3)


def test_bad_input():
    model, ltdo = second_task(tgat)
    nodes = nodes_of(1)
    layers = model.layers(nodes)
    for wrong in (layers[-1], layers[1:], [depth[1:] for depth in layers]):
        with pytest.raises(EventError, match=r"model\.layers"):
            ltdo(nodes, wrong)
    with pytest.raises(EventError, match="no node"):
        ltdo.end_task(nodes[:0])
    with pytest.raises(SettingError, match="estimator"):
        LTDOLoss(model, estimator="cubic")
