"""The default update beside frozen weights, from the same fit, for every log and model.

The default model runs with every seed, and the other models with the first.
"""

import copy
from functools import lru_cache, partial
from itertools import pairwise

import torch

from benchmarks.accuracy.links import (
    DATA,
    PYG_TGN_SETTINGS,
    WITH_ITEMS,
    Runs,
    beauty,
    events_of,
    spread,
    untrained,
)
from benchmarks.record import record
from tgplug import OnlineMetaWrapper, RecencyPrior
from tgplug.evaluation import OnlineResult
from tgplug.evaluation.online import rank_then_update
from tgplug.graph import Events
from tgplug.graph.events import split_periods
from tgplug.models import NodeAttributes, build_model

DEFAULT = "attentive + prior"
OTHERS = ("attentive", "tgat", "tgat + prior", "tgn", "tgn + prior")
PYG = ("PyG TGN", "PyG TGN + prior")
STRATEGIES = {"frozen": {"steps": 0}, "default": {}}
DAY = 86_400
DAY_STARTS = 5 * 3600  # In UTC, when the shops are closed.
TESTED_DAYS = 14


def protocol(data: str) -> tuple[list[Events], int, int]:
    """The periods, and how many of them fit and validate. Groceries go by the day."""
    events = events_of(data)
    if data != "Groceries":
        return split_periods(events, 40), 30, 2
    day = (events.t - DAY_STARTS) // DAY
    starts = torch.searchsorted(day, torch.arange(day[0], day[-1] + 2)).tolist()
    days = [events[first:end] for first, end in pairwise(starts)]
    return days, len(days) - TESTED_DAYS, 0


@lru_cache(maxsize=1)
def fitted(data: str, name: str, seed: int) -> OnlineMetaWrapper:
    periods, offline, _ = protocol(data)
    past = Events.cat(periods[:offline])
    backbone = name.removesuffix(" + prior")
    if name in PYG:
        model = untrained(backbone, data, seed)
    else:
        items = NodeAttributes(destinations=beauty()[1]) if data == WITH_ITEMS else None
        size = events_of(data).num_nodes
        model = build_model(backbone, past, num_nodes=size, attributes=items, seed=seed)
    model = model if name == backbone else RecencyPrior(model)
    settings = PYG_TGN_SETTINGS if name in PYG else {}
    return OnlineMetaWrapper(model, seed=seed, **settings).fit(past, periods=offline)


def run(data: str, name: str, strategy: str, seed: int) -> OnlineResult:
    online = copy.deepcopy(fitted(data, name, seed))
    for option, value in STRATEGIES[strategy].items():
        setattr(online, option, value)
    return OnlineResult(name=strategy, periods=list(rank_then_update(online, *protocol(data))))


def main() -> None:
    runs = Runs(__doc__)
    first = runs.seeds[0]
    logs = [*DATA, "Groceries", "Beauty", WITH_ITEMS]
    wanted = [(data, DEFAULT, seed) for data in logs for seed in runs.seeds]
    wanted += [(data, name, first) for data in DATA for name in OTHERS]
    wanted += [("Wikipedia", name, first) for name in PYG]
    results: dict[tuple[str, str, str], list[OnlineResult]] = {}
    for data, name, seed in wanted:
        for strategy in STRATEGIES:
            key = data, name, strategy
            result = runs.get((*key, seed), partial(run, *key, seed))
            results.setdefault(key, []).append(result)
    rows = [
        {"data": data, "model": name, "strategy": strategy, **spread(found, "recall@20", "ndcg@20")}
        for (data, name, strategy), found in results.items()
    ]
    record("updates", rows, seeds=runs.seeds)


if __name__ == "__main__":
    main()
