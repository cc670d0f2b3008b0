"""Class-incremental accuracy on real graphs, and what TICR and LTDO add to it.

    python -m benchmarks continual_graphs

A seed changes the order of the classes, where the graph has none of its own, and the weights. It
does not change the split, so no node that helped to choose a setting is ever a test node. Set
TGPLUG_BENCHMARK_CACHE to a folder to keep finished runs across interruptions.
"""

import os
import time
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import torch
from joblib import Memory
from torch_geometric.data import TemporalData

from benchmarks.record import data_file, record
from tgplug import ContinualClassifier
from tgplug.continual import Evidence
from tgplug.continual.strategies import DEFAULT_STRATEGY, setting_names
from tgplug.datasets import build_open_graph, load_newsgroups, load_otgnet
from tgplug.evaluation import evaluate_continual
from tgplug.evaluation.seeds import over_seeds, with_deviation
from tgplug.models import build_model

SEEDS = [0, 1, 2]
DIM = 100
NEIGHBORS = 5
# Every strategy that trains the encoder gets these, and otherwise its defaults.
TRAINING = {"lr": 3e-3, "epochs": 4, "batch_size": 256}
RULES = ["majority", "vote"]
TRAINED = {
    "Yelp": ["joint", "finetune", "ewc", "twp", "lwf", "er-gnn", "otgnet", "nforgot"],
    "Beauty": ["joint", "finetune", "ewc", "twp", "lwf", "er-gnn", "nforgot", "rebalanced"],
}
MODULES = {"neither": (0, 0), "both": (1, 1)}
ABLATIONS = [
    ("Newsgroups", "nforgot"),
    ("Yelp", "nforgot"),
    ("Beauty", "nforgot"),
    ("Beauty", "rebalanced"),
]
BALANCES = [0, 0.25, 0.5, 1]


def events_of(src, dst, t):
    return TemporalData(*(torch.tensor(column.to_numpy()) for column in (src, dst, t)))


def dblp(seed):
    edges, nodes = (pd.read_csv(data_file(f"dblp/{name}.csv.gz")) for name in ("edges", "nodes"))
    events = events_of(edges.src, edges.dst, edges.time)
    return build_open_graph(events, nodes.label, tasks=2, order="random", seed=seed)


def beauty(seed):
    log, items = (pd.read_csv(data_file(f"beauty/{name}.csv.gz")) for name in ("events", "items"))
    first_item = log.user.max() + 1
    labels = np.full(first_item + items.item.max() + 1, None)
    labels[first_item + items.item] = items.category
    events = events_of(log.user, first_item + log.item, log.time)
    return build_open_graph(events, labels, tasks=2, order="random", seed=seed)


LOADERS = {
    "Yelp": lambda seed: load_otgnet(data_file("otgnet/yelp.csv"), seed=seed),
    "DBLP": dblp,
    "Beauty": beauty,
    "Newsgroups": lambda seed: load_newsgroups(data_file("20_newsgroups.tar.gz"), seed=seed),
}


@cache
def graph_of(name, seed):
    graph = LOADERS[name](seed)
    return replace(graph, split=graph_of(name, 0).split) if seed else graph


@Memory(os.environ.get("TGPLUG_BENCHMARK_CACHE"), verbose=0).cache
def run(name, strategy, settings, seed):
    graph = graph_of(name, seed)
    model = build_model(
        "tgat", graph.events, x=graph.x, dim=DIM, num_neighbors=NEIGHBORS, seed=seed
    )
    learner = ContinualClassifier(model, strategy=strategy, seed=seed, **settings)
    started = time.process_time()
    result = evaluate_continual(learner, graph)
    figures = result.metrics() | {"cpu": time.process_time() - started}
    figures |= {"kB": result.stored_bytes / 1000, "shift": float(result.shift.mean())}
    print(name, strategy, settings, seed, {k: round(v, 1) for k, v in figures.items()}, flush=True)
    return figures | ({"balances": balances(learner, graph)} if strategy == "evidence" else {})


def balances(learner, graph):
    """Validation accuracies. `balance` only rescales the probabilities, so one fit serves all."""
    val = graph.split == 1
    classes = torch.tensor(learner.classes)
    p = learner.predict_proba(val)
    sizes = graph.y[graph.split == 0].bincount()[classes]
    found = []
    for balance in BALANCES:
        choice = classes[(p * sizes ** (Evidence.balance - balance)).argmax(dim=1)]
        right = pd.Series(100.0 * (choice == graph.y[val]).numpy())
        groups = {"ap": graph.node_task[val], "balanced_ap": graph.y[val]}
        means = {key: right.groupby(by.numpy()).mean().mean() for key, by in groups.items()}
        found.append(means | {"accuracy": right.mean()})
    return found


def measured(name, strategy, **settings):
    if strategy == "nforgot" and settings == {"alpha": 0, "beta": 0}:
        strategy = "finetune"
        settings = {}
    settings = {key: value for key, value in settings.items() if value != 1}  # 1 is the default.
    settings |= TRAINING if "lr" in setting_names(strategy) else {}
    return over_seeds([run(name, strategy, settings, seed) for seed in SEEDS])


def cells(figures, **columns):
    return {title: with_deviation(figures, key, 1) for key, title in columns.items()}


def accuracy_row(name, strategy):
    figures = measured(name, strategy)
    return {
        "Graph": name,
        "Strategy": f"{strategy} (default)" if strategy == DEFAULT_STRATEGY else strategy,
        **cells(figures, ap="AP", balanced_ap="Balanced AP", ap_task_aware="Task-aware AP"),
        "AF": round(figures["af"], 1),
        "CPU s": round(figures["cpu"]),
        "Stored kB": round(figures["kB"]),
    }


def ablation_rows(name, strategy):
    head = {"nforgot": "MLP", "rebalanced": "ridge"}[strategy]
    for variant in MODULES:
        figures = measured(
            name, strategy, **dict(zip(("alpha", "beta"), MODULES[variant], strict=True))
        )
        yield {
            "Graph": name,
            "Head": head,
            "Modules": variant,
            **cells(figures, ap="AP", balanced_ap="Balanced AP", ap_task_aware="Task-aware AP"),
            "Task-aware AF": round(figures["af_task_aware"], 1),
            "MMD between tasks": round(figures["shift"], 3),
        }


def balance_rows(name):
    for balance, figures in zip(BALANCES, measured(name, "evidence")["balances"], strict=True):
        columns = {"Accuracy": "accuracy", "AP": "ap", "Balanced AP": "balanced_ap"}
        rounded = {title: round(figures[key], 1) for title, key in columns.items()}
        yield {"Graph": name, "balance": balance, **rounded}


def main():
    torch.set_num_threads(1)
    untrained = [accuracy_row(g, s) for g in LOADERS for s in (*RULES, "evidence", "analytic")]
    record("classes", untrained, seeds=SEEDS)
    record("classes_balance", [row for name in LOADERS for row in balance_rows(name)], seeds=SEEDS)
    trained = [accuracy_row(g, s) for g, names in TRAINED.items() for s in (*RULES, *names)]
    record("classes_trained", trained, seeds=SEEDS)
    record("classes_ablation", [row for a in ABLATIONS for row in ablation_rows(*a)], seeds=SEEDS)


if __name__ == "__main__":
    main()
