"""A tiny stream, and a user's models on it."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch import nn

from tests.user_models import TGAT, stock_tgn
from tgplug import TemporalModel, from_gnn, from_tgn
from tgplug.continual.strategies import STRATEGIES, setting_names
from tgplug.core import pack_model
from tgplug.datasets import synthetic_open_graph

GRAPH = synthetic_open_graph(num_tasks=3, classes_per_task=2, nodes_per_class=20)
# Each strategy that is left out runs whole inside a subclass that is not.
DISTINCT = [name for name in STRATEGIES if name not in ("finetune", "ewc", "nforgot")]
DIM = 8
CLOCK = {"time_unit": 86_400}


def tgat(x=GRAPH.x, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        gnn = TGAT(x.size(1), DIM, 0)
    return from_gnn(gnn, x=x.clone(), num_neighbors=3, layers=["conv1", "conv2"], **CLOCK)


def tgn(x=GRAPH.x, seed=0):
    memory, gnn, _, loader = stock_tgn(len(x), 1, dim=DIM, x_dim=x.size(1), size=3, seed=seed)
    return from_tgn(memory, gnn, None, loader, x=x.clone(), **CLOCK)


class DegreeModel(TemporalModel):
    """A user's own subclass: features and degree through one linear layer."""

    def __init__(self, x=GRAPH.x, seed=0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.linear = nn.Linear(x.size(1) + 1, DIM)
        self.x, self.num_nodes = x, len(x)
        self.reset()

    def embed(self, nodes, t):
        return self.linear(torch.cat([self.x[nodes], self.degree[nodes, None].log1p()], dim=1))

    def score(self, src, dst, t):
        raise NotImplementedError

    def observe(self, events):
        ends = torch.cat([events.src, events.dst])
        self.degree = self.degree + ends.bincount(minlength=self.num_nodes)
        self.last_time = int(events.t[-1])

    def snapshot(self):
        last = -1 if self.last_time is None else self.last_time
        return {"degree": self.degree, "last": torch.tensor(last)}

    def restore(self, state):
        self.degree, self.last_time = state["degree"], int(state["last"])
        self.last_time = None if self.last_time < 0 else self.last_time

    def reset(self):
        self.degree, self.last_time = torch.zeros(self.num_nodes), None


MODELS = {"tgat": tgat, "tgn": tgn}


def nodes_of(task, split="train"):
    return GRAPH.mask(task, split).nonzero().squeeze(1)


def learn(learner, *tasks):
    for task in tasks:
        nodes, val = nodes_of(task), nodes_of(task, "val")
        events = GRAPH.task_events(task)
        learner.learn_task(nodes, GRAPH.y[nodes], events, validation=(val, GRAPH.y[val]))
    return learner


def trains(strategy):
    return "epochs" in setting_names(strategy)


@contextmanager
def few_inner_steps(steps=2):
    """Shortens the two loops that have no setting, for tests that need no full accuracy."""
    with (
        patch("tgplug.continual.strategies.evidence.STEPS", steps),
        patch("tgplug.continual.strategies.otgnet.MOST_STEPS", steps),
    ):
        yield


@pytest.fixture(autouse=True)
def briefly():
    """A module that imports this has `few_inner_steps` in all its tests."""
    with few_inner_steps():
        yield


def quick(strategy):
    return {"strategy": strategy} | ({"epochs": 2, "hidden": 8} if trains(strategy) else {})


def everything(learner):
    """A copy of all that the learner and its model hold."""
    tensors = pack_model(learner._model)[1] | learner._state
    return learner.classes, learner.num_tasks, {k: v.clone() for k, v in tensors.items()}


def assert_same(first, second):
    assert first[:2] == second[:2]
    torch.testing.assert_close(first[2], second[2], rtol=0, atol=0)
