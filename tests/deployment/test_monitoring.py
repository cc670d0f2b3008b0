import pytest
import torch
from scipy import stats
from torch_geometric.data import TemporalData

from tests.deployment.support import DAYS
from tgplug import OnlineMetaWrapper
from tgplug.deployment.folder import compared, concerns, leads, overall_leads
from tgplug.deployment.links import rules
from tgplug.evaluation.online import rank_sources
from tgplug.graph import as_events
from tgplug.models import build_model
from tgplug.online.update.arrival import Arrival


def entry(generator, cases, lead):
    shared, noise = torch.randn(2, cases, generator=generator, dtype=torch.float64)
    scores = {"model": {"hit": shared + lead + 0.1 * noise}, "rule": {"hit": shared}}
    return {"new_events": cases, **compared(scores)}, scores


@pytest.mark.parametrize("cases", [2, 8, 9, 40])
def test_one_updates_interval_is_that_of_a_paired_t_test(cases):
    logged, scores = entry(torch.Generator().manual_seed(0), cases, 0.05)
    low, high = stats.ttest_rel(scores["model"]["hit"], scores["rule"]["hit"]).confidence_interval()
    lead = leads(logged)["rule"]
    assert lead["mean"] == pytest.approx((low + high) / 2)
    assert lead["margin"] == pytest.approx((high - low) / 2, rel=1e-6)


@pytest.mark.parametrize("daily_swing", [0.0, 0.1])
def test_the_overall_interval_holds_the_true_lead(daily_swing):
    generator, hits, margins = torch.Generator().manual_seed(0), 0, []
    for _ in range(200):
        days = 0.05 + daily_swing * torch.randn(8, generator=generator)
        lead = overall_leads([entry(generator, 20, float(day))[0] for day in days])["rule"]
        hits += abs(lead["mean"] - 0.05) <= lead["margin"]
        margins.append(lead["margin"])
    assert hits >= 184 and sum(margins) / 200 < 0.025 + daily_swing


def test_one_case_has_no_interval_and_none_no_lead():
    single = entry(torch.Generator().manual_seed(0), 1, 0.0)[0]
    assert overall_leads([single])["rule"]["margin"] is None
    assert overall_leads([{"new_events": 3, "before": {}}]) == {}


@pytest.mark.parametrize(
    ("days", "is_gone"),
    [
        ([0.1] * 30, False),
        ([0.1] * 5 + [-0.2], False),
        ([0.1] * 26 + [-0.1] * 4, True),
        ([-0.5], True),
        ([0.2, -0.3], False),
        ([0.2, -0.3, -0.1], True),
    ],
)
def test_a_lead_that_is_gone_is_a_concern_and_one_bad_day_is_not(days, is_gone):
    generator = torch.Generator().manual_seed(0)
    assert len(concerns([entry(generator, 50, day)[0] for day in days])) == is_gone


def test_only_a_run_of_rejections_is_a_concern():
    accepted = {"reason": None, "lr": 0.01}
    rejected = {"reason": "it diverged"}
    waiting = {"reason": None, "lr": None}
    benched = {"reason": "it has not yet beaten the reference", "discarded": False, "lr": 0.01}
    assert not concerns([benched] * 30)
    assert not concerns([rejected] * 9 + [accepted, rejected, rejected])
    (found,) = concerns([accepted, *[rejected] * 5, waiting])
    assert "last 5 updates were rejected" in found and "it diverged" in found


def test_a_large_update_is_scored_on_a_sample_of_its_sources(rule, monkeypatch):
    assert rule.update(DAYS[0], dry_run=True)["scored"] == DAYS[0]["user"].nunique()
    monkeypatch.setattr(rules, "_MOST_PAIRS", 5 * 8)
    monkeypatch.setattr(rules, "_LEAST_SOURCES", 1)
    result = rule.update(DAYS[0])
    assert (result["scored"], result["sources"]) == (5, DAYS[0]["user"].nunique())


@pytest.mark.parametrize("weighted", [False, True])
def test_the_rules_score_as_the_built_in_ones_without_observing_the_history(weighted, monkeypatch):
    draw = torch.rand(3, 3300, generator=torch.Generator().manual_seed(0))
    src, dst = (40 * draw[0]).long(), 40 + (200 * draw[1] ** 3).long()
    more = {"weight": 2 * draw[2] - 0.5} if weighted else {}
    events = as_events(TemporalData(src=src, dst=dst, t=torch.arange(3300) // 3, **more))
    past, new, expected = events[:3000], events[3000:], {}
    for name in ("recency", "popularity"):
        online = OnlineMetaWrapper(build_model(name, past)).fit(past)
        scores = rank_sources(online.ranker, new, events.dst.unique())
        expected[name] = {key: float(values.double().mean()) for key, values in scores.items()}
    online = OnlineMetaWrapper(build_model("edgebank", past)).fit(past)
    monkeypatch.delattr(type(online.history_model.history), "append")
    found = rules.score_before(online, Arrival(new))["before"]
    assert all(found[name] == pytest.approx(scores) for name, scores in expected.items())


def test_a_destination_that_could_not_be_offered_is_a_miss(rule):
    day = DAYS[0].drop_duplicates("user")[:4].assign(item=["i1", "new", "i2", "newer"])
    assert {one["recall@20"] for one in rule.update(day)["before"].values()} == {0.5}
