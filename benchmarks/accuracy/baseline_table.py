"""The Wikipedia column of TGOnline's Table 2: each baseline alone, and with tgplug's parts."""

import statistics
import time
from functools import cache, partial
from unittest import mock

import torch

import tgplug
from benchmarks.accuracy.links import Runs, events_of, first_periods, spread
from benchmarks.record import record
from benchmarks.rivals import baselines
from benchmarks.tables import with_spread
from tgplug.evaluation import OnlineResult, evaluate_online

DATA, OFFLINE, VALIDATED = "Wikipedia", 30, 32
RATES = (3e-4, 3e-3, 3e-2)
PUBLISHED = {
    "MF": (0.662, 0.319),
    "MF, retrained": (0.662, 0.319),
    "GAE": (0.481, 0.221),
    "GAT": (0.540, 0.328),
    "GIN": (0.409, 0.193),
    "LightGCN": (0.698, 0.503),
    "GRU4Rec": (0.080, 0.046),
    "JODIE": (0.239, 0.198),
    "EvolveGCN-O": (0.089, 0.039),
    "VGRNN": (0.048, 0.025),
    "Euler": (0.040, 0.018),
    "DySAT": (0.442, 0.224),
    "DIDA": (0.601, 0.510),
    "TGAT": (0.664, 0.529),
    "SPMF": (0.585, 0.358),
    "SML": (0.374, 0.190),
    "IGC": (0.685, 0.526),
    "MetaDyGNN": (0.667, 0.510),
}
"""Recall@20 and NDCG@20 in Wang et al., SIGIR 2024."""
UPDATE_RULES = {"SPMF": ("MF", "spmf"), "MF, retrained": ("MF", "retrain")}
STARTS_FROM = {"IGC": "LightGCN", "SML": "MF"}
"""Their authors begin with this trained model's vectors."""
# Retraining replaces the wrapper's updates, so it has no row with them.
WITH_PRIOR = [row for row in PUBLISHED if row != "MF, retrained"]
SETTINGS = {
    "MetaDyGNN": {"negatives": 64, "batch_size": 128},  # An MLP head pays for each negative.
    "SPMF": {"replay": "reservoir"},
}


def untrained(name: str, seed: int) -> tgplug.TemporalModel:
    past = first_periods(DATA, OFFLINE).to_pyg()
    return baselines.build(name, past, events_of(DATA).num_nodes, OFFLINE, seed)


@cache
def trained(name: str, seed: int) -> tgplug.TemporalModel:
    model, first = untrained(name, seed), STARTS_FROM.get(name)
    if first:
        model.ids.load_state_dict(trained(first, seed).ids.state_dict())
    if name == "IGC":  # Its own few weights begin where it equals LightGCN.
        return model
    online = tgplug.OnlineMetaWrapper(model, seed=seed, **SETTINGS.get(name, {}))
    return online.fit(first_periods(DATA, OFFLINE), periods=OFFLINE, fresh_ids=not first).model


# Updates are timed in this process's CPU seconds, which other work on the machine cannot inflate.
in_cpu_seconds = mock.patch("time.perf_counter", time.process_time)


@in_cpu_seconds
def alone(row: str, seed: int, lr: float, periods: int) -> OnlineResult:
    """Plain fine-tuning with Adam, or the row's own rule, on the first `periods`."""
    name, strategy = UPDATE_RULES.get(row, (row, "finetune"))
    events = first_periods(DATA, periods)
    run = partial(evaluate_online, events=events, strategy=strategy, periods=periods, seed=seed)
    if strategy == "retrain":
        return run(untrained(name, seed), fit_lr=lr)
    settings = {"optimizer": torch.optim.Adam, "lr": lr, "guard": False, **SETTINGS.get(row, {})}
    return run(trained(name, seed), epochs=0, **settings)


@in_cpu_seconds
def plugged(row: str, seed: int) -> OnlineResult:
    """One run with the prior under `tgonline`, with no search."""
    model = tgplug.RecencyPrior(untrained(UPDATE_RULES.get(row, (row,))[0], seed))
    settings = SETTINGS.get(row, {})
    return evaluate_online(model, events_of(DATA), strategy="tgonline", seed=seed, **settings)


def tuned(runs: Runs, row: str) -> tuple[float, list[OnlineResult]]:
    """The rate with the best validation Recall@20 under the first seed, and each seed's run."""

    def run(seed: int, lr: float, periods: int) -> OnlineResult:
        return runs.get((row, seed, lr, periods), partial(alone, row, seed, lr, periods))

    lr = max(RATES, key=lambda lr: run(runs.seeds[0], lr, VALIDATED).validation["recall@20"])
    return lr, [run(seed, lr, 40) for seed in runs.seeds]


def with_prior(runs: Runs, name: str) -> list[OnlineResult]:
    return [runs.get((name, "prior", seed), partial(plugged, name, seed)) for seed in runs.seeds]


def cells(results: list[OnlineResult]) -> dict[str, str]:
    figures = spread(results, "recall@20", "ndcg@20")
    seconds = statistics.mean(result.test["update_seconds"] for result in results)
    shown = {key: with_spread(*value).removesuffix(" (one seed)") for key, value in figures.items()}
    return {"Recall@20": shown["recall@20"], "NDCG@20": shown["ndcg@20"], "CPU s": f"{seconds:.1f}"}


def main() -> None:
    runs, own = Runs(__doc__, seeds=[0]), []
    for row, (recall, ndcg) in PUBLISHED.items():
        lr, results = tuned(runs, row)
        published = {"Published Recall@20": f"{recall:.3f}", "Published NDCG@20": f"{ndcg:.3f}"}
        own.append({"baseline": row, **published, **cells(results), "rate": lr})
    record("baselines", own, seeds=runs.seeds)
    improved = [{"baseline": row, **cells(with_prior(runs, row))} for row in WITH_PRIOR]
    record("baselines_with_prior", improved, seeds=runs.seeds)


if __name__ == "__main__":
    main()
