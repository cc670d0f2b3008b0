"""Class-incremental accuracy on the newsgroups graph: six settings a strategy, then three seeds.

    python -m benchmarks continual

Settings are chosen by AP on validation nodes. A seed changes the order of classes and the initial
weights but not the split, so no node that helped to choose a setting is ever a test node.
"""

import itertools
import statistics
import time
from dataclasses import replace
from functools import cache

import torch

from benchmarks.record import data_file, record
from tests.user_models import stock_tgn
from tgplug import ContinualClassifier, from_tgn
from tgplug.continual.strategies import RULES
from tgplug.datasets import load_newsgroups
from tgplug.evaluation import evaluate_continual
from tgplug.models import build_model

SEEDS = [0, 1, 2]
DIM = 100
NEIGHBORS = 5
DAY = 86_400


def grid(**options):
    return [dict(zip(options, row, strict=True)) for row in itertools.product(*options.values())]


RATES = [1e-3, 3e-4]
WEIGHTS = [(1, 1), (1, 0.1), (0.1, 0.1)]
# A row's name, its strategy, and the settings that it may choose from.
GRIDS = {
    "joint": ("joint", grid(lr=[3e-3, *RATES], dropout=[0.3, 0.6])),
    "finetune": ("finetune", grid(lr=[*RATES, 1e-4], loss_over=["task", "seen"])),
    "ewc": ("ewc", grid(lr=RATES, strength=[3, 30, 300])),
    "lwf": ("lwf", grid(lr=RATES, alpha=[0.1, 1, 3])),
    "er-gnn": ("er-gnn", grid(lr=RATES, strength=[1, 3, 10])),
    "nforgot": ("nforgot", [{"lr": lr, "alpha": a, "beta": b} for lr in RATES for a, b in WEIGHTS]),
    "nforgot without TICR": ("nforgot", grid(lr=RATES, alpha=[0], beta=[0.01, 0.1, 1])),
    "nforgot without LTDO": ("nforgot", grid(lr=RATES, alpha=[0.1, 1, 3], beta=[0])),
    "rebalanced": ("rebalanced", grid(lr=RATES, ridge=[0.1, 0.3, 1])),
    "analytic": ("analytic", grid(hops=[1, 2], ridge=[0.1, 0.3, 1])),
}
# Rows that take a tuned row's settings, with these changes.
VARIANTS = {
    "nforgot, loss over all classes": ("nforgot", {"loss_over": "seen"}),
    "analytic, one hop of 5 as the TGAT": ("analytic", {"hops": 1, "num_neighbors": NEIGHBORS}),
}
ON_TGN = ["joint", "finetune", "nforgot", "analytic"]


@cache
def newsgroups(seed):
    graph = load_newsgroups(data_file("20_newsgroups.tar.gz"), seed=seed)
    return replace(graph, split=newsgroups(0).split) if seed else graph


def tgat(graph, seed):
    return build_model("tgat", graph.events, x=graph.x, dim=DIM, num_neighbors=NEIGHBORS, seed=seed)


def pyg_tgn(graph, seed):
    memory, gnn, _, neighbors = stock_tgn(
        graph.num_nodes, 1, dim=DIM, x_dim=graph.x.size(1), size=NEIGHBORS, seed=seed
    )
    clock = {"time_origin": graph.events.t[0], "time_unit": DAY}
    return from_tgn(memory, gnn, None, neighbors, x=graph.x, **clock)


BACKBONES = {"TGAT": tgat, "PyG TGN": pyg_tgn}


def run(backbone, strategy, settings, seed, split):
    graph = newsgroups(seed)
    model = BACKBONES[backbone](graph, seed)
    learner = ContinualClassifier(model, strategy=strategy, seed=seed, **settings)
    started = time.process_time()
    result = evaluate_continual(learner, graph, split=split)
    figures = result.metrics() | {"cpu": time.process_time() - started}
    masks = [graph.mask(task, "val") for task in range(graph.num_tasks)]
    right = [(learner.predict(mask) == graph.y[mask].numpy()).mean() for mask in masks]
    figures |= {"val_ap": 100 * statistics.mean(right), "bytes": result.stored_bytes}
    print(backbone, strategy, spelled(settings), seed, split, f"{figures['ap']:.1f}", flush=True)
    return figures, result.shift


def spelled(settings):
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def tune():
    rows = []
    chosen = {}
    for name, (strategy, candidates) in GRIDS.items():
        scores = [run("TGAT", strategy, settings, 0, "val")[0]["ap"] for settings in candidates]
        chosen[name] = strategy, candidates[scores.index(max(scores))]
        rows += [
            {
                "Strategy": name,
                "Settings": spelled(settings),
                "Validation AP": round(score, 1),
                "Chosen": "yes" if settings is chosen[name][1] else "",
            }
            for settings, score in zip(candidates, scores, strict=True)
        ]
    record("continual_tuning", rows, seeds=[0])
    return chosen


def result_row(backbone, name, settings, runs):
    def mean(key):
        return statistics.mean(figures[key] for figures in runs)

    return {
        "Model": backbone,
        "Strategy": name,
        "AP": round(mean("ap"), 1),
        "AP, standard deviation": round(statistics.stdev(figures["ap"] for figures in runs), 1),
        "AF": round(mean("af"), 1),
        "BWT": round(mean("bwt"), 1),
        "Just learned": round(mean("just_learned"), 1),
        "Task-aware AP": round(mean("ap_task_aware"), 1),
        "Validation AP": round(mean("val_ap"), 1),
        "CPU seconds, one thread": round(mean("cpu"), 1),
        "Stored bytes": round(mean("bytes")),
        "Settings": spelled(settings),
    }


def main():
    torch.set_num_threads(1)
    chosen = tune()
    chosen |= {rule: (rule, {}) for rule in RULES}
    for name, (base, changes) in VARIANTS.items():
        chosen[name] = chosen[base][0], chosen[base][1] | changes
    rows = []
    shifts = []
    for backbone, names in (("TGAT", [*RULES, *GRIDS, *VARIANTS]), ("PyG TGN", ON_TGN)):
        for name in names:
            strategy, settings = chosen[name]
            runs = [run(backbone, strategy, settings, seed, "test") for seed in SEEDS]
            rows.append(result_row(backbone, name, settings, [figures for figures, _ in runs]))
            shift = sum(shift for _, shift in runs) / len(runs)
            steps = {f"Tasks {k + 1}–{k + 2}": round(float(s), 3) for k, s in enumerate(shift)}
            if name not in RULES:  # They leave the model as `analytic` does.
                shifts.append({"Model": backbone, "Strategy": name, **steps})
    record("continual", rows, seeds=SEEDS)
    record("continual_shift", shifts, seeds=SEEDS)


if __name__ == "__main__":
    main()
