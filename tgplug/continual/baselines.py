"""The references that N-ForGOT is measured against."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from tgplug._common import mode, require_count, require_number, without_cudnn
from tgplug.continual.known_labels import KnownLabels
from tgplug.continual.strategy import Task
from tgplug.continual.student import Student
from tgplug.continual.ticr_terms import TEMPERATURE, boundary_loss, merge_prototypes
from tgplug.continual.training import Batch, Finetune, Penalty, teacher_outputs
from tgplug.core import HistoryModel, State
from tgplug.storage import prefixed, section

FISHER_BATCHES = 32
FISHER_BATCH_SIZE = 16


@dataclass(frozen=True, kw_only=True)
class Joint(Finetune):
    """The upper reference: keeps every labelled node, and trains on them all at each task.

    Its settings are those of `Finetune`.

    Example:
        >>> Joint(epochs=20).epochs
        20
    """

    lr: float = 3e-4

    def learn(self, model: HistoryModel, state: State, task: Task) -> State:
        train = task.labels.after(KnownLabels.of(state, "kept/"))
        val = task.val_labels.after(KnownLabels.of(state, "kept/val_"))
        seen = replace(task, nodes=train.nodes, y=train.y, t=train.t)
        seen = replace(seen, val_nodes=val.nodes, val_y=val.y, val_t=val.t)
        kept = train.to_state("kept/") | val.to_state("kept/val_")
        return super().learn(model, state, seen) | kept


@dataclass(frozen=True, kw_only=True)
class EWC(Finetune):
    """Elastic weight consolidation (Kirkpatrick et al. 2017), with one running Fisher diagonal.

    The anchor is the weights that the last task left, so only the diagonal is stored.

    Args:
        strength: The weight of the penalty. The other settings are those of `Finetune`.

    Example:
        >>> EWC(strength=10).strength
        10
    """

    lr: float = 1e-3
    strength: float = 30.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("strength", self.strength, zero=True)

    def penalties(self, student: Student, state: State, task: Task) -> list[Penalty]:
        fisher = section("fisher", state)
        anchored = [
            (weight, weight.detach().clone(), _padded_like(weight, fisher.get(name)))
            for name, weight in student.trainable().items()
        ]

        def stiffness(batch: Batch) -> Tensor:
            terms = [(f * (weight - anchor).square()).sum() for weight, anchor, f in anchored]
            return self.strength / 2 * torch.stack(terms).sum()

        return [stiffness]

    def remember(self, student: Student, state: State, task: Task) -> State:
        weights, earlier = student.trainable(), section("fisher", state)
        fisher = {name: _padded_like(weight, earlier.get(name)) for name, weight in weights.items()}
        order = torch.randperm(len(task.nodes), device=task.nodes.device)
        batches = order.split(FISHER_BATCH_SIZE)[:FISHER_BATCHES]
        with mode(student, training=False), without_cudnn():
            for rows in batches:
                for value in self.sensitive(student, task.labels[rows]):
                    grads = torch.autograd.grad(value, [*weights.values()], materialize_grads=True)
                    for total, grad in zip(fisher.values(), grads, strict=True):
                        total += grad.detach().to_dense().square() / (len(rows) * len(batches))
        return prefixed("fisher", fisher)

    def sensitive(self, student: Student, labels: KnownLabels) -> Iterator[Tensor]:
        """Scalars of one batch. A weight is as important as their squared gradients are large."""
        logits = student(labels.nodes, labels.t).masked_fill(student.left_out, -torch.inf)
        # Under labels drawn from the model, the rows' gradients have mean zero and are
        # independent, so the square of their sum estimates the sum of their squares.
        drawn = logits.detach().softmax(dim=1).multinomial(1).squeeze(1)
        yield cross_entropy(logits, drawn, reduction="sum")


@dataclass(frozen=True, kw_only=True)
class LwF(Finetune):
    """Learning without forgetting (Li and Hoiem 2016): distillation on the new task's nodes.

    Args:
        alpha: The weight of the distillation. The other settings are those of `Finetune`.
        temperature: What the old and the new logits are divided by.

    Example:
        >>> LwF(alpha=1).temperature
        2.0
    """

    lr: float = 3e-4
    alpha: float = 3.0
    temperature: float = TEMPERATURE

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("alpha", self.alpha, zero=True)
        require_number("temperature", self.temperature)

    def penalties(self, student: Student, state: State, task: Task) -> list[Penalty]:
        _, targets = teacher_outputs(student, state, task)

        def distillation(batch: Batch) -> Tensor:
            loss = boundary_loss(batch.logits, targets[batch.rows], temperature=self.temperature)
            return self.alpha * loss

        return [distillation]


@dataclass(frozen=True, kw_only=True)
class ERGNN(Finetune):
    """ER-GNN (Zhou and Cao 2021): replays the nodes nearest to each class's mean embedding.

    Args:
        per_class: How many nodes of a class are kept. The other settings are those of `Finetune`.
        strength: The weight of their loss.

    Example:
        >>> ERGNN(per_class=50).per_class
        50
    """

    lr: float = 3e-4
    loss_over: Literal["task", "seen"] = "seen"
    per_class: int = 20
    strength: float = 10.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("per_class", self.per_class)
        require_number("strength", self.strength, zero=True)

    def penalties(self, student: Student, state: State, task: Task) -> list[Penalty]:
        kept = KnownLabels.of(state, "kept/")
        if not kept:
            return []

        def replay(batch: Batch) -> Tensor:
            drawn = kept[torch.randperm(len(kept), device=kept.y.device)[: self.batch_size]]
            return self.strength * cross_entropy(student(drawn.nodes, drawn.t), drawn.y)

        return [replay]

    def remember(self, student: Student, state: State, task: Task) -> State:
        labels = task.labels.after(KnownLabels.of(state, "kept/"))
        return self.typical(student.read(labels), labels).to_state("kept/")

    def typical(self, z: Tensor, labels: KnownLabels) -> KnownLabels:
        """The `per_class` rows of each class whose embeddings `z` [N, D] are nearest its mean."""
        y = labels.y
        means, counts = merge_prototypes(z[:0], y[:0], z, y)
        nearest = (z - means[y]).norm(dim=1).argsort(stable=True)
        by_class = nearest[y[nearest].argsort(stable=True)]
        rank = torch.arange(len(y), device=y.device) - (counts.cumsum(0) - counts)[y[by_class]]
        return labels[by_class[rank < self.per_class]]


def _padded_like(weight: Tensor, values: Tensor | None) -> Tensor:
    """`values`, with zeros for the rows that `weight` has gained."""
    padded = torch.zeros_like(weight)
    if values is not None:
        padded[tuple(map(slice, values.shape))] = values
    return padded
