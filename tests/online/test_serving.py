import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch_geometric.data import TemporalData

import tgplug
from tests.user_models import stream
from tests.zoo import NODES, assert_same, built_in, every_model_and_own, user_tgn, with_prior, wrap
from tgplug.core import history_model
from tgplug.errors import EventError
from tgplug.online import serving

EVENTS = stream(60)


@every_model_and_own
@pytest.mark.parametrize(("exclude_seen", "own_times"), [(False, True), (True, False)])
def test_blocks_give_the_top_of_the_full_ranking(make, exclude_seen, own_times, monkeypatch):
    monkeypatch.setattr(serving, "_SOURCES_AT_ONCE", 5)
    monkeypatch.setattr(history_model, "NODES_AT_ONCE", 5)
    online, src = wrap(make()), torch.arange(12)
    online.observe(EVENTS)
    t = EVENTS.t[-1] + 1 + src * own_times
    full = online.score(src, torch.arange(NODES).expand(12, -1), t)
    full[:, :12] = -torch.inf
    if exclude_seen:
        full[EVENTS.src, EVENTS.dst] = -torch.inf
    ids, scores = online.recommend(src, 4, t=t, exclude_seen=exclude_seen)
    torch.testing.assert_close(scores, full.topk(4).values)
    torch.testing.assert_close(full.gather(1, ids.clamp(min=0)), scores)


@pytest.mark.parametrize("width", [5119, 5120, 5151])
def test_the_top_through_groups_is_the_top(width):
    scores = torch.randn(3, width, generator=torch.Generator().manual_seed(0))
    scores[0, -1], scores[1, ::160] = 9, scores[1, ::160] + 9
    assert_same(serving.largest(scores, 4), tuple(scores.topk(4)))


def test_rows_that_run_out_are_padded_and_k_is_capped():
    online = wrap(built_in("recency"))
    with pytest.raises(EventError, match="history is empty"):
        online.recommend([0], 5)
    online.observe(EVENTS)
    seen = int(EVENTS.dst[EVENTS.src == 0][0])
    ids, scores = online.recommend([0], 5, candidates=[seen, 3, 3], exclude_seen=True)
    assert ids.tolist() == [[3, -1]] and scores[0, 1] == -torch.inf
    with pytest.raises(EventError, match="id map"):
        online.recommend([10**12], 5)


def test_a_stranger_whom_the_model_cannot_rank_gets_the_most_visited():
    class Plain(torch.nn.Module):
        def forward(self, x, edge_index, rel_t, msg):
            return x

    online = wrap(tgplug.from_gnn(Plain(), x=torch.eye(NODES), history=EVENTS))
    visits = torch.bincount(EVENTS.dst)
    assert visits[online.recommend([999], 3)[0][0]].tolist() == visits.topk(3).values.tolist()


def test_a_source_is_not_offered_to_itself():
    online = wrap(built_in("popularity"))
    online.observe(TemporalData(*torch.tensor([[0, 2, 1], [1, 1, 2], [1, 2, 3]])))
    assert online.recommend([1, 0], 2)[0].tolist() == [[2, -1], [1, 2]]
    assert online.recommend([1], 2, allow_self=True)[0].tolist() == [[1, 2]]


def _write_a_row(online):
    online.model.model.features.weight.detach()[13] += 1


def _write_through_data(online):
    online.model.scorer.trust.data += 1


def _replace_the_newest_events(online):
    online.model.reset()
    online.observe(EVENTS[20:])


@pytest.mark.parametrize(
    "change",
    [
        _write_a_row,
        _write_through_data,
        _replace_the_newest_events,
        lambda online: online.update(stream(80)[60:]),
        lambda online: setattr(online.model.model, "num_neighbors", 1),
    ],
)
def test_destinations_are_prepared_once_for_each_state(change, monkeypatch):
    online, calls = wrap(with_prior(built_in("attentive")), late="clamp"), []
    online.observe(EVENTS)
    before = online.recommend([0, 1], 8)[1]
    with monkeypatch.context() as patch:
        patch.setattr(tgplug.RecencyPrior, "prepare_ranking", lambda *_: calls.append(1))
        online.recommend([2], 3, exclude_seen=True)
    assert not calls
    change(online)
    after = online.recommend([0, 1], 8)[1]
    assert torch.equal(after, copy.deepcopy(online).recommend([0, 1], 8)[1])
    assert not torch.equal(after, before)


@every_model_and_own
def test_what_one_ranker_exports_gives_another_the_same_answers(make):
    online, other = wrap(make()), wrap(make())
    online.observe(EVENTS)
    other.load_state_dict(online.state_dict())
    exported = online.ranker.export()
    other.ranker.adopt(exported)
    assert_same(other.recommend([0, 1], 5), online.recommend([0, 1], 5))
    assert all(value is exported[name] for name, value in other.ranker.export().items())


def test_a_subclass_of_the_prior_is_ranked_by_its_own_scores():
    class Reversed(tgplug.RecencyPrior):
        def score_rows(self, src, dst, t):
            return -super().score_rows(src, dst, t)

    online = wrap(Reversed(built_in("attentive")))
    online.observe(EVENTS)
    ids, scores = online.recommend([0], 3)
    torch.testing.assert_close(scores, online.score([0], ids))


def test_a_reader_that_outlasts_another_gets_no_dropout_and_leaves_the_generator_alone():
    online = wrap(with_prior(user_tgn()).train())
    online.observe(EVENTS)
    expected = online.recommend([0, 1], 4)
    entered, other_left, state = threading.Event(), threading.Event(), torch.get_rng_state()

    def pause(*_):
        entered.set()
        assert other_left.wait(60)

    with online.model.model.gnn.register_forward_pre_hook(pause), ThreadPoolExecutor() as pool:
        with online.ranker.reading():
            late = pool.submit(online.recommend, [0, 1], 4)
            assert entered.wait(60)
        other_left.set()
        torch.testing.assert_close(late.result(), expected, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())
    assert all(module.training for module in online.model.modules())


def test_a_type_of_link_is_asked_for_among_the_destinations_that_had_it():
    class Plain(torch.nn.Module):
        def forward(self, x, edge_index, rel_t, msg):
            return x

    def link_pred(z_src, z_dst, edge_type):
        return z_dst.sum(-1) * (1 - 2 * edge_type)

    events = TemporalData(*torch.tensor([[0, 0, 1, 1], [2, 3, 4, 5], [1, 2, 3, 4]]))
    events.edge_type = torch.tensor([0, 0, 1, 1])
    online = wrap(tgplug.from_gnn(Plain(), link_pred, x=torch.arange(6.0), history=events))
    ids, _ = online.recommend([0, 0], 3, edge_type=[0, 1])
    assert ids.tolist() == [[3, 2, -1], [4, 5, -1]]


def test_ranking_stays_on_the_device(device):
    online = wrap(with_prior(built_in("attentive")))
    online.observe(EVENTS)
    expected = online.recommend([0, 1], 3, exclude_seen=True)
    online.model.to(device)
    ids, scores = online.recommend([0, 1], 3, exclude_seen=True)
    assert ids.device.type == scores.device.type == device.type
    torch.testing.assert_close((ids.cpu(), scores.cpu()), expected)
