"""Requests on a CPU run over NumPy arrays, and must answer as `score` does with torch."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric.data import TemporalData

from tests.zoo import with_prior, wrap
from tgplug.core import HistoryModel
from tgplug.graph import History
from tgplug.graph.arrays import as_arrays
from tgplug.graph.ragged import distinct, reduce_by
from tgplug.models import NodeAttributes, build_model
from tgplug.models.prior import scorer

TRAITS = ("types", "weights", "attributes", "msg", "baskets", "fractions", "shared ids", "float64")


def served(seed, traits, nodes=60, size=400):
    draw = np.random.default_rng(seed)
    first_item = 0 if "shared ids" in traits else nodes // 2
    src = draw.integers(nodes - first_item, size=size)
    dst = first_item + ((nodes - first_item) * draw.random(size) ** 2).astype(int)
    t = np.arange(size) // (7 if "baskets" in traits else 1)
    columns = {"src": src, "dst": dst, "t": t / 3 if "fractions" in traits else t + 10**18}
    optional = {
        "types": ("edge_type", draw.integers(3, size=size)),
        "weights": ("weight", draw.choice([-1.0, 0, 1, 1, 5], size)),
        "msg": ("msg", 50 * draw.random((size, 2), np.float32)),
    }
    columns |= dict(optional[trait] for trait in optional if trait in traits)
    events = TemporalData(**{name: torch.from_numpy(v) for name, v in columns.items()})
    attributes = None
    if "attributes" in traits:  # The last three items have no events.
        items = np.arange(first_item, nodes + 3)
        table = pd.DataFrame({"brand": (items % 5).astype(str), "price": items * 1.5}, items)
        attributes = NodeAttributes(destinations=table)
    model = with_prior(build_model("attentive", events, attributes=attributes, dim=8, seed=seed))
    online = wrap(model.double() if "float64" in traits else model)
    online.observe(events)
    return online


def assert_answers_as_score_does(online, src, **query):
    catalogue = online.ranker.catalogue()
    full = online.score(src, catalogue.expand(len(src), -1), **query)
    ids, scores = online.recommend(src, len(catalogue), allow_self=True, **query)
    same = {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(scores, full.sort(descending=True).values, **same)
    torch.testing.assert_close(scores, full.gather(1, torch.searchsorted(catalogue, ids)), **same)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.sets(st.sampled_from(TRAITS)), st.sampled_from([3, 40, 400]))
def test_arrays_give_the_scores_of_torch(seed, traits, size):
    online = served(seed, traits, size=size)
    if len(online.ranker.catalogue()):
        query = {"edge_type": seed % 4} if "types" in traits and seed % 2 else {}
        for src in ([0], [seed % 30], [999], [*range(40), 999]):
            assert_answers_as_score_does(online, torch.tensor(src), **query)


def test_they_follow_the_same_peers_where_a_source_has_too_many():
    online = served(0, {"weights"}, nodes=300, size=9000)
    assert_answers_as_score_does(online, torch.arange(20))
    assert_answers_as_score_does(online, torch.tensor([3]))


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, torch.uint8])
def test_features_and_types_in_few_bits_are_read_all_the_same(kind):
    online = served(0, {"msg", "types"})
    events = online.model.history.events.to_pyg()
    events.msg = events.msg.to(kind)
    events.edge_type = events.edge_type.to(kind)
    online.model.reset()
    online.observe(events)
    assert_answers_as_score_does(online, torch.tensor([3]))


@pytest.mark.parametrize("k", [1, 3, 30])
@pytest.mark.parametrize("exclude_seen", [False, True])
@pytest.mark.parametrize("is_spoilt", [False, True])
def test_one_source_gets_its_row_of_a_batch_with_ties_and_nan(k, exclude_seen, is_spoilt):
    online = served(1, {"shared ids"}, nodes=200)
    for weight in online.model.parameters():
        weight.detach().zero_()  # All scores tie.
    if is_spoilt:
        online.model.model.features.weight.detach()[5] = torch.nan
    src = torch.tensor([0, 7, 999])
    together = online.recommend(src, k, exclude_seen=exclude_seen)
    alone = [online.recommend(one, k, exclude_seen=exclude_seen) for one in src]
    torch.testing.assert_close(tuple(map(torch.cat, zip(*alone, strict=True))), together)


def test_a_request_starts_few_tensor_operations():
    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += 1
            return func(*args, **(kwargs or {}))

    online = served(0, set())
    online.ranker.fix()
    online.recommend([1], 5)
    with Counter() as request:
        online.recommend([2], 5)
    with Counter() as by_torch:
        online.score([2], [40])
    assert 0 < request.count < by_torch.count / 10


def test_a_twin_shares_the_memory_of_a_history_and_leaves_it_as_it_was():
    history = served(0, set()).model.history
    twin = as_arrays(history)
    assert isinstance(twin, History) and isinstance(history["t"], torch.Tensor)
    assert np.shares_memory(twin["t"], history["t"].numpy())


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 600), st.sampled_from([5, 2**40, 2**62]))
def test_distinct_keys_and_their_reductions_are_those_of_torch(size, largest):
    keys = torch.randint(-largest, largest, (size,), generator=torch.Generator().manual_seed(0))
    expected, place = keys.unique(return_inverse=True)
    torch.testing.assert_close(distinct(keys), (expected, place))
    for how in ("sum", "amax", "amin"):
        asked = place, keys % 7 - 3, len(expected) + 1, how, -9
        assert reduce_by(*as_arrays(asked)).tolist() == reduce_by(*asked).tolist()


def _add_a_hook(model):
    model.model.gnn.register_forward_hook(lambda gnn, inputs, z: 2 * z)
    model.scorer.pair[0].register_forward_hook(lambda layer, inputs, out: out.relu())


def _prune(model):
    for layer in (model.model.gnn.convs[0].own, model.scorer.reached_source):
        prune.l1_unstructured(layer, "weight", 0.5)


def _parametrise(model):
    for layer in (model.model.gnn.convs[0].own, model.scorer.reached_source):
        parametrizations.weight_norm(layer)


@pytest.mark.parametrize("change", [_add_a_hook, _prune, _parametrise])
def test_what_torch_s_tools_do_to_a_layer_also_holds_for_a_request(change):
    online = served(0, set())
    online.recommend([3], 5)
    change(online.model)
    assert_answers_as_score_does(online, torch.tensor([3]))


def test_a_request_can_be_counted_and_made_in_bfloat16():
    online = served(0, set())
    with FlopCounterMode(display=False) as counter:
        expected = online.recommend([3], 5)[1]
    assert counter.get_total_flops() > 0
    online.model.bfloat16()
    torch.testing.assert_close(online.recommend([3], 5)[1].float(), expected, rtol=0.2, atol=0.2)


def test_arrays_follow_a_history_that_moves_to_shared_memory(monkeypatch):
    online = served(0, {"weights"})
    expected = online.recommend([3], 5)
    twins = []
    monkeypatch.setattr(scorer, "as_arrays", lambda one: twins.append(as_arrays(one)) or twins[-1])
    online.model.history["dst"].share_memory_()
    torch.testing.assert_close(online.recommend([3], 5), expected)
    assert np.shares_memory(twins[0].dst.moment.history["dst"], online.model.history["dst"].numpy())


def test_logits_that_a_user_s_model_keeps_are_left_as_they_are():
    class Fixed(HistoryModel):
        def score_rows(self, src, dst, t):
            return dst.float().expand(len(src), -1) / 60

        def prepare_ranking(self, dst, t):
            row = dst.float() / 60
            return lambda src: row.expand(len(src), -1)

    online = wrap(with_prior(Fixed(60)))
    online.observe(served(0, set()).model.history.events)
    for source in (3, 4):
        assert_answers_as_score_does(online, torch.tensor([source]))


def test_functional_gradients_pass_through_the_distinct_nodes():
    model = served(0, set()).model.model
    query = torch.tensor([3, 3]), torch.tensor([40, 41]), None
    weights = dict(model.named_parameters())
    found = torch.func.grad(lambda w: torch.func.functional_call(model, w, query).sum())(weights)
    expected = torch.autograd.grad(model(*query).sum(), list(weights.values()))
    torch.testing.assert_close(tuple(found.values()), expected)
