"""Reads many nodes from a model: in eval mode, without gradients and in bounded memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tgplug._common import mode
from tgplug.core import HistoryModel
from tgplug.core.features import NodeFeatures

READ_ROWS = 2048
When = Tensor | None
"""The times [B or 1] at which nodes are read, or `None` for the present."""
Read = Callable[[Tensor, When], Tensor]
"""From nodes [B] and their times to rows [B, ...]."""


@contextmanager
def reading(module: nn.Module) -> Iterator[None]:
    with torch.no_grad(), mode(module, training=False):
        yield


def batches(nodes: Tensor, t: When, size: int = READ_ROWS) -> Iterator[tuple[Tensor, When]]:
    """`nodes` [N] and their times [N or 1], if any, `size` at a time."""
    parts = nodes.split(size)
    times = [None] * len(parts) if t is None else t.expand(len(nodes)).split(size)
    return zip(parts, times, strict=True)


def read_rows(module: nn.Module, read: Read, nodes: Tensor, t: When) -> Tensor:
    """`read(nodes, t)` [N, ...], a few thousand rows at a time."""
    with reading(module):
        return torch.cat([read(*part) for part in batches(nodes, t)])


def or_now(model: HistoryModel, t: When) -> Tensor:
    return model.history.now() if t is None else t


def embed(model: HistoryModel, nodes: Tensor, t: When) -> Tensor:
    return model.embed(nodes, or_now(model, t))


def own_inputs(model: HistoryModel, nodes: Tensor, t: When) -> Tensor:
    """[B, F] the nodes' features or ids, or else the first of the model's layers."""
    if (table := node_features(model)) is not None:
        return table(nodes)
    return model.layers(nodes, or_now(model, t))[0]


def embeddings(model: HistoryModel, nodes: Tensor, t: Any = None) -> Tensor:
    return read_rows(model, partial(embed, model), nodes, model.read_times(t, len(nodes)))


def node_features(model: nn.Module) -> NodeFeatures | None:
    """The table of node inputs that one of tgplug's adapters holds."""
    return next((part for part in model.modules() if isinstance(part, NodeFeatures)), None)
