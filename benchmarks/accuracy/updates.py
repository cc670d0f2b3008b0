"""The default update beside frozen weights, from the same fit, for every log and model.

The default model runs with every seed, and the other models with the first. Where there is a table
of items, the same run also ranks the items that have no events yet.
"""

import argparse
import copy
from functools import lru_cache, partial

from benchmarks.accuracy.links import (
    DATA,
    GROCERIES_WITH_ITEMS,
    PYG_TGN_SETTINGS,
    WITH_ITEMS,
    Runs,
    events_of,
    items_of,
    protocol,
    spread,
    untrained,
)
from benchmarks.record import record
from benchmarks.shapes import cold_items
from tgplug import OnlineMetaWrapper, RecencyPrior
from tgplug.evaluation import OnlineResult
from tgplug.evaluation.online import rank_sources, rank_then_update
from tgplug.graph import Events
from tgplug.models import NodeAttributes, build_model

DEFAULT = "attentive + prior"
OTHERS = ("attentive", "tgat", "tgat + prior", "tgn", "tgn + prior")
PYG = ("PyG TGN", "PyG TGN + prior")
STRATEGIES = {"frozen": {"steps": 0}, "default": {}}
LOGS = [*DATA, "MovieLens", "Groceries", GROCERIES_WITH_ITEMS, "Beauty", WITH_ITEMS]


@lru_cache(maxsize=1)
def fitted(data: str, name: str, seed: int) -> OnlineMetaWrapper:
    periods, offline, _ = protocol(data)
    past = Events.cat(periods[:offline])
    backbone = name.removesuffix(" + prior")
    if name in PYG:
        model = untrained(backbone, data, seed)
    else:
        table = items_of(data)
        items = None if table is None else NodeAttributes(destinations=table)
        size = events_of(data).num_nodes
        model = build_model(backbone, past, num_nodes=size, attributes=items, seed=seed)
    model = model if name == backbone else RecencyPrior(model)
    settings = PYG_TGN_SETTINGS if name in PYG else {}
    return OnlineMetaWrapper(model, seed=seed, **settings).fit(past, periods=offline)


def run(data: str, name: str, strategy: str, seed: int) -> OnlineResult:
    online = copy.deepcopy(fitted(data, name, seed))
    for option, value in STRATEGIES[strategy].items():
        setattr(online, option, value)
    periods, offline, validation = protocol(data)
    tested = rank_then_update(online, periods, offline, validation)
    if items_of(data) is None:
        return OnlineResult(name=strategy, periods=list(tested))
    results = []
    for index in range(offline, len(periods)):
        # Before `next`, which ends with the update on this period.
        cold = cold_items.recalls(partial(rank_sources, online.ranker), periods, index)
        results.append(next(tested))
        results[-1].metrics.update(cold)
    return OnlineResult(name=strategy, periods=results)


def figures(data: str, results: list[OnlineResult]) -> dict[str, list[float]]:
    cold = () if items_of(data) is None else cold_items.METRICS
    return spread(results, "recall@20", "ndcg@20", *cold)


def main() -> None:
    options = argparse.ArgumentParser(add_help=False)
    options.add_argument("--data", choices=LOGS, help="Only print the default model's rows on it.")
    runs = Runs(__doc__, options=[options])
    only = runs.arguments.data
    first = runs.seeds[0]
    wanted = [(data, DEFAULT, seed) for data in LOGS for seed in runs.seeds]
    wanted += [(data, name, first) for data in DATA for name in OTHERS]
    wanted += [("Wikipedia", name, first) for name in PYG]
    if only:
        wanted = [(only, DEFAULT, seed) for seed in runs.seeds]
    results: dict[tuple[str, str, str], list[OnlineResult]] = {}
    for data, name, seed in wanted:
        for strategy in STRATEGIES:
            key = data, name, strategy
            result = runs.get((*key, seed), partial(run, *key, seed))
            results.setdefault(key, []).append(result)
    rows = [
        {"data": data, "model": name, "strategy": strategy, **figures(data, found)}
        for (data, name, strategy), found in results.items()
    ]
    if only:
        print(*rows, sep="\n")
    else:
        record("updates", rows, seeds=runs.seeds)


if __name__ == "__main__":
    main()
