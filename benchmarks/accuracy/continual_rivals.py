"""Rivals of the default for new classes, with the same labels, graph and features as it has.

    python -m benchmarks continual_rivals

A rival is fitted once, on all that the default holds after its last task. Its settings are those
with the best AP on the validation nodes of the first seed.
"""

import itertools
from functools import cache

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from benchmarks.accuracy.continual import grid, spelled, tgat
from benchmarks.accuracy.continual_graphs import SEEDS, cells, graph_of
from benchmarks.record import record
from tgplug import ContinualClassifier
from tgplug.evaluation.seeds import over_seeds

GRAPHS = ["Newsgroups", "DBLP", "Beauty", "Yelp"]
WITH_FEATURES = {"Newsgroups"}
TRAIN, VALIDATION, TEST = range(3)
PROPAGATION_STEPS = 30
# As `Evidence.balance`: each class's score is divided by its size to this power.
BALANCES = [0, 0.25, 0.5, 1]


@cache
def logistic_probabilities(name, seed):
    graph = graph_of(name, seed)
    train = graph.split == TRAIN
    regression = LogisticRegression(C=0.01, max_iter=200).fit(graph.x[train], graph.y[train])
    return regression.predict_proba(graph.x)


def propagation(name, seed, *, alpha, symmetric, clamp, features):
    """Label propagation (Zhou et al. 2004), from a logistic regression if there are features."""
    graph = graph_of(name, seed)
    ends = graph.events.src.numpy(), graph.events.dst.numpy()
    links = sparse.csr_array((np.ones(len(ends[0])), ends), shape=(graph.num_nodes,) * 2)
    links = links + links.T
    degree = links.sum(axis=1).clip(min=1)
    power = 0.5 if symmetric else 1.0
    step = sparse.diags_array(degree**-power) @ links @ sparse.diags_array(degree ** (power - 1))
    train = (graph.split == TRAIN).numpy()
    start = np.zeros((graph.num_nodes, len(graph.class_names)))
    if features:
        start += features * logistic_probabilities(name, seed)
    start[train] = np.eye(start.shape[1])[graph.y[train]]
    scores = start
    for _ in range(PROPAGATION_STEPS):
        scores = alpha * (step @ scores) + (1 - alpha) * start
        if clamp:
            scores[train] = start[train]
    return scores + 1e-12


def joint(name, seed, **settings):
    """The TGAT and its head, trained on all tasks at once, with the neighbours' labels as input."""
    graph = graph_of(name, seed)
    train = graph.split == TRAIN
    val = graph.split == VALIDATION
    learner = ContinualClassifier(
        tgat(graph, seed), strategy="joint", votes=True, seed=seed, **settings
    )
    learner.learn_task(train, graph.y[train], graph.events, validation=(val, graph.y[val]))
    return learner.predict_proba(torch.arange(graph.num_nodes)).numpy()


def rivals(name):
    features = [0.3, 1, 3] if name in WITH_FEATURES else [0]
    either = [True, False]
    return {
        "label propagation": (
            propagation,
            grid(alpha=[0.3, 0.6, 0.8, 0.95], symmetric=either, clamp=either, features=features),
        ),
        "joint": (joint, grid(lr=[3e-3, 1e-3, 3e-4], dropout=[0.3, 0.6])),
    }


def accuracies(graph, scores, balance, split):
    sizes = graph.y[graph.split == TRAIN].bincount().numpy()
    rows = (graph.split == split).numpy()
    y = graph.y.numpy()[rows]
    right = pd.Series(100.0 * ((scores[rows] / sizes**balance).argmax(axis=1) == y))
    groups = {"ap": graph.node_task.numpy()[rows], "balanced_ap": y}
    return {key: float(right.groupby(by).mean().mean()) for key, by in groups.items()}


def tuned_row(name, rival, fit, candidates):
    first = graph_of(name, SEEDS[0])
    fits = [fit(name, SEEDS[0], **settings) for settings in candidates]
    validation = {
        (index, balance): accuracies(first, fits[index], balance, VALIDATION)["ap"]
        for index, balance in itertools.product(range(len(fits)), BALANCES)
    }
    best, balance = max(validation, key=validation.get)
    scores = [fits[best], *(fit(name, seed, **candidates[best]) for seed in SEEDS[1:])]
    runs = [
        accuracies(graph_of(name, seed), found, balance, TEST)
        for seed, found in zip(SEEDS, scores, strict=True)
    ]
    return {
        "Graph": name,
        "Strategy": rival,
        **cells(over_seeds(runs), ap="AP", balanced_ap="Balanced AP"),
        "Validation AP": round(validation[best, balance], 1),
        "Settings": spelled(candidates[best] | {"balance": balance}),
        "Settings tried": len(validation),
    }


def main():
    torch.set_num_threads(1)
    rows = []
    for name in GRAPHS:
        rows += [tuned_row(name, rival, *plan) for rival, plan in rivals(name).items()]
        print(*rows[-2:], sep="\n", flush=True)
        record("classes_rivals", rows, seeds=SEEDS)


if __name__ == "__main__":
    main()
