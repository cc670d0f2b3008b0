"""Every backbone under `tgonline`, with and without the prior, beside the heuristics."""

from functools import partial
from itertools import product

from benchmarks.accuracy.links import DATA, PYG_TGN_SETTINGS, Runs, events_of, spread, untrained
from benchmarks.record import record
from tgplug import RecencyPrior
from tgplug.evaluation import OnlineResult, evaluate_online

HEURISTICS = ("edgebank", "popularity", "recency")
LEARNED = ("attentive", "tgat", "tgn", "PyG TGN")
GROUPS = [f"{group}/recall@20" for group in ("repeat", "novel", "q1", "q2", "q3", "q4")]
KEPT_AS = {"attentive": "tgonline"}
"""The ablation makes the same run under this name."""


def run(data: str, name: str, seed: int) -> OnlineResult:
    model = untrained(name.removesuffix(" + prior"), data, seed)
    settings = PYG_TGN_SETTINGS if name.startswith("PyG") else {}
    model = RecencyPrior(model) if name.endswith("prior") else model
    return evaluate_online(model, events_of(data), strategy="tgonline", seed=seed, **settings)


def main() -> None:
    runs = Runs(__doc__)
    names = [*HEURISTICS, *(name + prior for name in LEARNED for prior in ("", " + prior"))]
    results = {}
    for seed, name, data in product(runs.seeds, names, DATA):
        if name.startswith("PyG") and data != "Wikipedia":
            continue
        result = runs.get((data, KEPT_AS.get(name, name), seed), partial(run, data, name, seed))
        results.setdefault((data, name), []).append(result)
    order = sorted(results, key=lambda key: list(DATA).index(key[0]))
    extra = {data: GROUPS if data == "Wikipedia" else [] for data in DATA}
    rows = [
        {
            "data": data,
            "model": name,
            **spread(results[data, name], "recall@20", "ndcg@20", *extra[data]),
        }
        for data, name in order
    ]
    record("backbones", rows, seeds=runs.seeds)


if __name__ == "__main__":
    main()
