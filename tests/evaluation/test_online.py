import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score
from torch_geometric.data import TemporalData

from tests.user_models import stream
from tests.zoo import NODES, Counting, assert_same, built_in, everything, wrap
from tgplug.errors import EventError, SettingError
from tgplug.evaluation import evaluate_online, tune_online
from tgplug.evaluation.online import rank_period, rank_sources, recall_and_ndcg, target_ranks
from tgplug.graph import as_events
from tgplug.io import read_events
from tgplug.models import build_model
from tgplug.online import OnlineMetaWrapper
from tgplug.online.settings import PRESETS

SMALL = {"periods": 10, "offline": 6, "validation": 1, "epochs": 1}


def ranks_of(scores, columns):
    row = torch.zeros(len(columns), dtype=torch.long)
    return target_ranks(torch.tensor([scores]), row, torch.tensor(columns), 20).tolist()


def test_ties_and_nan_never_favour_the_target():
    assert ranks_of([3.0, 1.0, 2.0, 0.0], [1, 0]) == [3, 1]
    assert sorted(ranks_of([1.0, 1.0, 1.0, 1.0], [0, 1])) == [3, 4]
    assert ranks_of([math.nan, 1.0, 0.0], [0, 1])[0] > 20
    assert ranks_of([math.nan, 1.0, 0.0], [1]) == [2]
    assert ranks_of([-math.inf] * 3, [0]) == [3]


def test_metrics_on_a_hand_worked_case():
    recall, ndcg = recall_and_ndcg(torch.tensor([1, 3, 9, 7]), torch.tensor([0, 0, 0, 1]), k=5)
    assert recall.tolist() == pytest.approx([2 / 3, 0])
    assert ndcg.tolist() == pytest.approx([(1 + 1 / 2) / (1 + 1 / math.log2(3) + 1 / 2), 0])


@given(seed=st.integers(0, 999), k=st.sampled_from([5, 10, 20]))
def test_ndcg_equals_scikit_learns(seed, k):
    random = np.random.default_rng(seed)
    scores, truth = random.normal(size=(6, 50)), random.random((6, 50)) < 0.3
    row, column = torch.from_numpy(truth).nonzero().unbind(1)
    _, ndcg = recall_and_ndcg(target_ranks(torch.from_numpy(scores), row, column, 20), row, k)
    assert ndcg.mean().item() == pytest.approx(ndcg_score(truth, scores, k=k))


def test_groups_on_a_hand_worked_period():
    def events(src, dst, t):
        return as_events(TemporalData(*map(torch.tensor, (src, dst, [t] * len(src)))))

    past, period = (
        events([0, 0, 0, 1, 1, 2], [9] * 6, 1),
        events([0, 0, 0, 1, 2, 3], [9, 9, 8, 9, 8, 8], 2),
    )
    online = wrap(build_model("edgebank", past))
    online.observe(past)
    metrics = rank_period(online, period, past, torch.arange(8, 48))
    assert metrics["recall@20"] == (0.5 + 1 + 0 + 0) / 4
    assert (metrics["repeat/recall@20"], metrics["novel/recall@20"]) == (1, 0)
    assert [metrics[f"q{q}/recall@20"] for q in (1, 2, 3, 4)] == [0, 0, 1, 0.5]


@pytest.mark.parametrize("value", [0.0, math.nan])
def test_a_constant_or_nan_scorer_gets_nothing(value):
    class Constant(Counting):
        def score(self, src, dst, t):
            return torch.full(dst.shape, value)

    events = stream(600, items=80)
    result = evaluate_online(Constant(92).requires_grad_(False), events, **SMALL)
    assert result.test["recall@20"] == result.test["ndcg@20"] == 0


@pytest.mark.parametrize("strategy", PRESETS)
def test_no_strategy_sees_a_period_before_it_is_tested(strategy):
    events, model = stream(300, ties=False), built_in("attentive")
    before, altered = everything(model), events.clone()
    altered.dst[240:] = altered.dst[240:].flip(0)
    options = SMALL | ({} if strategy == "frozen" else {"steps": 2, "meta_steps": 1})
    first, second = (
        evaluate_online(model, e, strategy=strategy, **options) for e in (events, altered)
    )
    assert [(p.period, p.is_test) for p in first.periods] == [
        (6, False),
        (7, True),
        (8, True),
        (9, True),
    ]
    ndcg = [[period.metrics["ndcg@5"] for period in result.periods] for result in (first, second)]
    assert ndcg[0][:2] == ndcg[1][:2] and ndcg[0][2:] != ndcg[1][2:]
    assert first.test["ndcg@5"] == pytest.approx(sum(ndcg[0][1:]) / 3)
    assert_same(everything(model), before)


def test_tuning_prefers_the_rate_that_learns():
    grid = {"lr": (0, 0.01), "sigma": (None,), "restart": ("previous",)}
    best = tune_online(Counting(NODES), stream(600), periods=8, epochs=0, meta_steps=0, **grid)
    assert best == {"lr": 0.01, "sigma": None, "restart": "previous"}
    with pytest.raises(SettingError, match="must leave some"):
        evaluate_online(Counting(NODES), stream(), periods=10)
    three_days = stream()
    three_days.t = torch.arange(240) // 80
    with pytest.raises(EventError, match="too few distinct times"):
        evaluate_online(Counting(NODES), three_days)


def test_recency_on_wikipedia(real_data):
    events, _ = read_events(real_data / "wikipedia.csv")
    result = evaluate_online(build_model("recency", events), events).test
    assert (result["recall@20"], result["ndcg@20"]) == pytest.approx((0.690, 0.596), abs=0.001)


def test_a_link_without_weight_is_no_target():
    past = TemporalData(*torch.tensor([[0, 1], [2, 3], [1, 2]]))
    online = OnlineMetaWrapper(build_model("recency", past))
    online.observe(past)
    period = TemporalData(*torch.tensor([[0, 0, 1], [2, 3, 3], [3, 4, 5]]))
    period.weight = torch.tensor([0.0, 1.0, -1.0])
    found = rank_sources(online.ranker, as_events(period), torch.tensor([2, 3]))
    assert found["ndcg@20"].tolist() == pytest.approx([0.6309], abs=1e-4)  # Second, after 2.
