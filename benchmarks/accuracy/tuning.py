"""Each strategy's settings on validation data: fit on periods 1-24, then validate on 25-32."""

from functools import cache, partial
from itertools import product
from statistics import mean

from benchmarks.accuracy.links import DATA, Runs, first_periods, trained
from benchmarks.record import record
from tgplug.evaluation import OnlineResult, evaluate_online

OFFLINE = 24
SPLIT = {"periods": 32, "offline": OFFLINE, "validation": 8, "epochs": 0, "meta_steps": 0}
STEPS = [{"steps": 20, "lr": 3e-4}, {"steps": 20, "lr": 1e-3}, {"steps": 6, "lr": 1e-3}]
SHARED = [steps | {"support": support} for steps, support in product(STEPS, (1, 2))]
GRID = {
    **dict.fromkeys(("finetune", "roland", "tgonline"), SHARED),
    "tgonline-paper": [{"lr": lr, "sigma": s} for lr, s in product((0.1, 0.3, 1), (0.1, 1))],
}
start = cache(partial(trained, offline=OFFLINE))


def run(data: str, strategy: str, settings: dict, seed: int) -> OnlineResult:
    events = first_periods(data, SPLIT["periods"])
    return evaluate_online(
        start(data, seed), events, strategy=strategy, seed=seed, **SPLIT, **settings
    )


def main() -> None:
    runs, rows = Runs(__doc__, seeds=[0, 1]), []
    for strategy, grid in GRID.items():
        for settings in grid:
            label = ", ".join(f"{name}={value}" for name, value in settings.items())
            row = {"strategy": strategy, "settings": label}
            for data in DATA:
                found = (
                    runs.get((data, strategy, label, s), partial(run, data, strategy, settings, s))
                    for s in runs.seeds
                )
                means = [result.validation for result in found]
                row[data] = mean(one[key] for one in means for key in ("recall@20", "ndcg@20"))
            rows.append(row | {"mean": mean(row[data] for data in DATA)})
    record("tuning", rows, seeds=runs.seeds)


if __name__ == "__main__":
    main()
