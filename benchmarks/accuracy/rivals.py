"""The rivals of the default model: simple rules, the prior alone and a boosted ranker."""

from functools import lru_cache, partial

import torch

from benchmarks.accuracy.links import (
    DATA,
    WITH_ITEMS,
    Runs,
    beauty,
    events_of,
    first_periods,
    spread,
)
from benchmarks.record import record
from benchmarks.rivals.boosted import GRID, BoostedRanker
from benchmarks.tables import load
from tgplug import RecencyPrior
from tgplug.core import HistoryModel
from tgplug.evaluation import OnlineResult, PeriodResult, evaluate_online
from tgplug.graph.events import split_periods
from tgplug.models import NodeAttributes, build_model

ALONE = "prior alone"
BOOSTED = "boosted"
# Recency where pairs repeat, and popularity where they do not.
RULES = {
    "Wikipedia": "recency",
    "CollegeMsg": "recency",
    "Bitcoin-OTC": "popularity",
    "Beauty": "popularity",
    WITH_ITEMS: None,
}


class Zeros(HistoryModel):
    def score_rows(self, src: torch.Tensor, dst: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        return torch.zeros(len(src), dst.size(1))


@lru_cache(maxsize=1)
def trees(data: str) -> BoostedRanker:
    items = beauty()[1] if data == WITH_ITEMS else None
    return BoostedRanker(split_periods(events_of(data), 40), items)


def boosted(data: str, seed: int) -> OnlineResult:
    """Fitted just before the first test period, and again four periods later."""
    tried = load("boosted_tuning")["rows"]
    if data not in DATA:  # Beauty's proposals for more periods would take over 10 GB.
        tried = [row for row in tried if row["periods"] == min(GRID["periods"])]
    best = max(tried, key=lambda row: row[data if data in DATA else "mean"])
    settings = {name: best[name] for name in GRID}
    periods = [
        PeriodResult(period=index, is_test=True, metrics=metrics, update_seconds=0)
        for index, metrics in enumerate(trees(data).evaluate(32, 40, seed, **settings), start=32)
    ]
    return OnlineResult(name=BOOSTED, periods=periods)


def run(data: str, name: str, seed: int) -> OnlineResult:
    if name == BOOSTED:
        return boosted(data, seed)
    events, past = events_of(data), first_periods(data, 30)
    attributes = NodeAttributes(destinations=beauty()[1]) if data == WITH_ITEMS else None
    if name == RULES[data]:
        model = build_model(name, past)
    else:
        model = RecencyPrior(Zeros(events.num_nodes), attributes=attributes)
    return evaluate_online(model, events, strategy="frozen", seed=seed)


def main() -> None:
    runs, rows = Runs(__doc__), []
    for data, rule in RULES.items():
        for name in filter(None, (rule, ALONE, BOOSTED)):
            found = [runs.get((data, name, s), partial(run, data, name, s)) for s in runs.seeds]
            rows.append({"data": data, "model": name, **spread(found, "recall@20", "ndcg@20")})
    record("rivals", rows, seeds=runs.seeds)


if __name__ == "__main__":
    main()
