"""Topology-aware weight preserving (Liu, Yang and Wang 2021)."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tgplug._common import require_number, without_cudnn
from tgplug.continual.attention import AttentionWatcher
from tgplug.continual.baselines import EWC
from tgplug.continual.known_labels import KnownLabels
from tgplug.continual.reading import embed
from tgplug.continual.strategy import Task
from tgplug.continual.student import Student
from tgplug.continual.subtrees import NEIGHBORS
from tgplug.continual.training import Batch, Penalty
from tgplug.core import HistoryModel, State


@dataclass(frozen=True, kw_only=True)
class TWP(EWC):
    """`EWC` that also holds the weights on which a node's attention to its neighbours depends.

    The attention is the first softmax that the model computes. If it computes none, or hides it in
    a fused kernel, the softmax over a node's newest neighbours of its embedding times the tanh of
    theirs stands in.

    Args:
        topology: The weight of the attention's squared gradient beside the Fisher information.
        sparsity: The weight of the L1 norm of the loss's gradient, which leaves weights free for
            later tasks. It needs second derivatives; at 0 a step costs what `EWC`'s does. The
            other settings are those of `EWC`.

    Example:
        >>> TWP(sparsity=0).topology
        1.0
    """

    topology: float = 1.0
    sparsity: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("topology", self.topology, zero=True)
        require_number("sparsity", self.sparsity, zero=True)

    def learn(self, model: HistoryModel, state: State, task: Task) -> State:
        with without_cudnn():
            return super().learn(model, state, task)

    def objectives(self, student: Student, task: Task) -> list[Penalty]:
        weights = list(student.trainable().values())

        def gradient_norm(batch: Batch) -> Tensor:
            loss = student.loss(batch.logits, batch.y)
            grads = torch.autograd.grad(loss, weights, create_graph=True, allow_unused=True)
            dense = (grad for grad in grads if grad is not None and not grad.is_sparse)
            return self.sparsity * torch.stack([grad.abs().sum() for grad in dense]).sum()

        return [gradient_norm] if self.sparsity else []

    def sensitive(self, student: Student, labels: KnownLabels) -> Iterator[Tensor]:
        yield from super().sensitive(student, labels)
        if not self.topology:
            return
        with AttentionWatcher() as watcher:
            embed(student.model, labels.nodes, labels.t)
        attention = _stand_in(student, labels) if watcher.first is None else watcher.first
        if attention.requires_grad:  # It does not if the whole model is frozen.
            yield self.topology**0.5 * attention.square().sum()


def _stand_in(student: Student, labels: KnownLabels) -> Tensor:
    found = student.model.history.neighbors(labels.nodes, labels.t, NEIGHBORS)
    nodes = torch.cat([labels.nodes.unsqueeze(1), found.n_id * found.mask], dim=1)
    t = None if labels.t is None else labels.t.repeat_interleave(1 + NEIGHBORS)
    z = student.embed(nodes.flatten(), t).unflatten(0, nodes.shape)
    scores = (z[:, :1] * z[:, 1:].tanh()).sum(dim=2)
    return scores.masked_fill(~found.mask, torch.finfo(z.dtype).min).softmax(dim=1) * found.mask
