"""What the MMD estimators and the two penalties cost.

python -m benchmarks continual_speed
"""

import statistics
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks.accuracy.continual import BACKBONES, newsgroups
from benchmarks.record import record
from benchmarks.timing import timed
from tgplug import LTDOLoss, TICRRegularizer
from tgplug._common import silent
from tgplug.continual import linear_mmd, quadratic_mmd
from tgplug.continual.classifier import extend_graph
from tgplug.continual.strategies import build_strategy
from tgplug.continual.strategies.finetune import train_step
from tgplug.continual.strategy import Task

SIZES = (1_000, 3_000, 10_000, 30_000, 100_000)
QUADRATIC_LIMIT = 30_000
WIDTH = 100
BATCH = 128
EPOCHS = 4
STEPS = ("plain", "penalised")


def mmd_rows() -> list[dict]:
    rows = []
    for size in SIZES:
        x = torch.randn(size, WIDTH)
        y = torch.randn(size, WIDTH) + 0.5
        linear = statistics.median(timed(partial(linear_mmd, x, y))[0] for _ in range(9))
        row = {
            "Samples a side": size,
            "Linear (ms)": round(1e3 * linear, 2),
            "Linear, a sample (µs)": round(1e6 * linear / size, 2),
            "Linear estimate": round(float(linear_mmd(x, y)), 4),
            "Quadratic (ms)": "not run",
            "Quadratic estimate": "not run",
        }
        if size <= QUADRATIC_LIMIT:
            seconds, estimate = timed(partial(quadratic_mmd, x, y))
            row["Quadratic estimate"] = round(float(estimate), 4)
            row["Quadratic (ms)"] = round(1e3 * seconds, 1)
        rows.append(row)
    return rows


def first_tasks(graph) -> list[Task]:
    tasks = []
    for number in range(2):
        nodes = graph.mask(number, "train").nonzero().squeeze(1)
        old = 4 * number
        tasks.append(Task(nodes, graph.y[nodes], nodes[:0], nodes[:0], old, old + 4, silent))
    return tasks


def learner_steps(graph, backbone: str) -> dict[str, Callable]:
    """`ContinualClassifier`'s step, with the teacher's one pass a task timed apart."""
    model = BACKBONES[backbone](graph, 0)
    (first, second) = first_tasks(graph)
    strategy = build_strategy("nforgot", {"epochs": 1})
    extend_graph(model, graph.task_events(0), None)
    state = strategy.learn(model, {}, first)
    extend_graph(model, graph.task_events(1), None)
    student = strategy.student(model, state, second).train()
    optimizer = torch.optim.Adam(student.trainable().values(), lr=strategy.lr)
    step = partial(train_step, student, optimizer, second)
    prepare = partial(strategy.penalties, student, state, second)
    return {
        "plain": partial(step, penalties=[]),
        "penalised": partial(step, penalties=prepare()),
        "once a task": prepare,
    }


def own_loop_steps(graph, backbone: str) -> dict[str, Callable]:
    """The loop of the examples, with both modules."""
    model = BACKBONES[backbone](graph, 0)
    (first, second) = first_tasks(graph)
    head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Dropout(0.3), nn.Linear(WIDTH, 8))
    ticr = TICRRegularizer(model, head)
    ltdo = LTDOLoss(model)
    extend_graph(model, graph.events[graph.event_task <= 1], None)
    ticr.end_task(first.nodes, first.y)
    ltdo.end_task(first.nodes)
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], lr=1e-3)

    def step(rows: torch.Tensor, penalised: bool) -> None:
        nodes = second.nodes[rows]
        y = second.y[rows]
        layers = model.layers(nodes)
        logits = head(layers[-1])
        loss = cross_entropy(logits, y)
        if penalised:
            loss = loss + ticr(nodes, layers[-1], logits, y) + ltdo(nodes, layers)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return {"plain": partial(step, penalised=False), "penalised": partial(step, penalised=True)}


def step_row(graph, backbone: str, loop: str, steps: dict[str, Callable]) -> dict:
    """Both steps take turns on the same batches of the second task; each epoch gives a median."""
    epochs = []
    for _ in range(EPOCHS):
        batches = torch.randperm(int(graph.mask(1, "train").sum())).split(BATCH)[:-1]
        times = [[timed(partial(steps[name], rows))[0] for name in STEPS] for rows in batches]
        epochs.append(np.median(times, axis=0))
    if "once a task" in steps:
        epochs[0][1] += timed(steps["once a task"])[0] / len(batches)
    means = (np.mean(part, axis=0).tolist() for part in (epochs[:1], epochs[1:], epochs))
    first, later, (plain, penalised) = means
    return {
        "Model": backbone,
        "Loop": loop,
        "Fine-tuning (ms)": round(1e3 * plain, 2),
        "With TICR and LTDO (ms)": round(1e3 * penalised, 2),
        f"Ratio over {EPOCHS} epochs": round(penalised / plain, 2),
        "First epoch": round(first[1] / first[0], 2),
        "Later epochs": round(later[1] / later[0], 2),
    }


def main() -> None:
    torch.manual_seed(0)
    graph = newsgroups(0)
    loops = {"ContinualClassifier": learner_steps, "your own": own_loop_steps}
    steps = [
        step_row(graph, backbone, loop, make(graph, backbone))
        for backbone in BACKBONES
        for loop, make in loops.items()
    ]
    for name, rows in (("continual_step", steps), ("mmd_scaling", mmd_rows())):
        print(*rows, sep="\n")
        record(name, rows, seeds=[0])


if __name__ == "__main__":
    main()
