"""TGOnline's Table 3 with `attentive` and no prior, with frozen weights and ROLAND added."""

from functools import cache, partial
from itertools import product

from benchmarks.accuracy.links import DATA, Runs, events_of, spread, trained, untrained
from benchmarks.record import record
from tgplug import EdgeReducer
from tgplug.evaluation import OnlineResult, evaluate_online

ROWS = {
    "frozen": {"strategy": "frozen"},
    "retrain": {"strategy": "retrain"},
    "finetune": {"strategy": "finetune"},
    "roland": {"strategy": "roland"},
    "tgonline": {},
    "tgonline, no PAC-Bayes term": {"sigma": None},
    "tgonline, no meta-training in fit": {"meta_steps": 0},
    "tgonline, no outer steps in updates": {"restart": "average"},
    "tgonline, edge reduction": {"reducer": EdgeReducer()},
    "tgonline, random reduction": {"reducer": EdgeReducer(random=True)},
    "tgonline-paper": {"strategy": "tgonline-paper"},
}
start = cache(trained)


def run(data: str, name: str, seed: int) -> OnlineResult:
    if name == "retrain":
        model, options = untrained("attentive", data, seed), {}
    else:
        model, options = start(data, seed), {"epochs": 0}
    options["strategy"] = "tgonline"
    return evaluate_online(model, events_of(data), seed=seed, **options | ROWS[name])


def main() -> None:
    runs, results = Runs(__doc__), {}
    for seed, data, name in product(runs.seeds, DATA, ROWS):
        result = runs.get((data, name, seed), partial(run, data, name, seed))
        results.setdefault((data, name), []).append(result)
    rows = [
        {"data": data, "strategy": name, **spread(found, "recall@20", "ndcg@20")}
        for (data, name), found in results.items()
    ]
    record("ablation", rows, seeds=runs.seeds)


if __name__ == "__main__":
    main()
