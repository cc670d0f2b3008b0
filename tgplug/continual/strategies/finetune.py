"""The network, the step and the loop of every strategy that follows gradients."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, dropout, linear
from torch.optim import Adam

from tgplug._common import mode
from tgplug.continual.inference import Read, When, embed, embeddings, or_now, read_rows
from tgplug.continual.labels import KnownLabels
from tgplug.continual.strategies.evidence import lacks_features
from tgplug.continual.strategy import BuiltInStrategy, Count, CountOrZero, NonNegative, Task
from tgplug.continual.votes import Neighborhood, VoteCounter
from tgplug.core import EpochReport, HistoryModel, State, StepReport
from tgplug.errors import SettingError
from tgplug.graph.ragged import find
from tgplug.storage import prefixed, section

VOTE_HOPS = 2
VOTE_WIDTH = 64


class Head(nn.Module):
    """A trainable copy of the weights that a strategy's `state` holds under `head/`."""

    def __init__(self, state: Mapping[str, Tensor], dropout: float = 0.0) -> None:
        super().__init__()
        # By name, because a checkpoint does not keep the order of its tensors.
        saved = sorted(section("head", state).items())
        self.weights = nn.ParameterDict({name: value.clone() for name, value in saved})
        self.dropout = dropout

    def forward(self, z: Tensor) -> Tensor:
        # Even a dropout of 0 in training mode would make a reader wait for the random generator.
        hidden = dropout(self.hidden(z), self.dropout, self.training and self.dropout > 0)
        return linear(hidden, self.weights["class_weight"], self.weights["class_bias"])

    def hidden(self, z: Tensor) -> Tensor:
        return linear(z, self.weights["hidden_weight"], self.weights["hidden_bias"]).relu()


def grown_head(state: State, like: Tensor, hidden: int, num_classes: int, *, votes: bool) -> State:
    """The head of `state` with room for `num_classes`, for embeddings such as `like` [B, D]."""
    weights = section("head", state) or {
        "hidden_weight": _fresh_rows(like, hidden, like.size(1) + hidden * votes),
        "hidden_bias": like.new_zeros(hidden),
        "class_weight": like.new_zeros(0, hidden),
        "class_bias": like.new_zeros(0),
    }
    if votes and "vote_weight" not in weights:
        weights["vote_weight"] = like.new_zeros(0, 4, hidden)
        # The embedding is noise until the model has learned something, so it starts unheard.
        weights["hidden_weight"][:, : like.size(1)] = 0
    added = num_classes - len(weights["class_bias"])
    rows = {"class_weight": _fresh_rows(like, added, hidden), "class_bias": like.new_zeros(added)}
    if votes:
        rows["vote_weight"] = like.new_empty(added, 4, hidden).normal_()
    wider = {name: torch.cat([weights[name], new]) for name, new in rows.items()}
    return prefixed("head", weights | wider)


def _fresh_rows(like: Tensor, rows: int, width: int) -> Tensor:
    """He's initialisation: a class whose row starts smaller loses to the trained ones."""
    bound = (6 / width) ** 0.5
    return like.new_empty(rows, width).uniform_(-bound, bound)


class Student(nn.Module):
    """`model` under the head in `state`, whose labels its votes count, if it has any.

    Its loss ignores the classes `left_out` [C].
    """

    def __init__(self, model: HistoryModel, state: State, dropout: float = 0.0) -> None:
        super().__init__()
        self.model = model
        self.head = Head(state, dropout)
        self.known = KnownLabels.from_state(state)
        self.has_votes = "head/vote_weight" in state
        self.left_out = torch.zeros_like(state["head/class_bias"], dtype=torch.bool)
        self._counted: tuple[Tensor, Tensor] | None = None

    def forward(self, nodes: Tensor, t: When = None) -> Tensor:
        return self.head(self.embed(nodes, t))

    def layers(self, nodes: Tensor, t: When = None) -> list[Tensor]:
        """The model's layers. With votes, what the head makes of them joins the last."""
        *inner, z = self.model.layers(nodes, or_now(self.model, t))
        return [*inner, self._with_votes(z, nodes, t)]

    def embed(self, nodes: Tensor, t: When = None) -> Tensor:
        return self._with_votes(embed(self.model, nodes, t), nodes, t)

    def read(self, labels: KnownLabels, read: Read | None = None) -> Tensor:
        """The embeddings of many nodes, or what `read` makes of them, outside training."""
        return read_rows(self, read or self.embed, labels.nodes, labels.t)

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(logits.masked_fill(self.left_out, -math.inf), y)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: value for name, value in self.named_parameters() if value.requires_grad}

    def count_votes_once(self, nodes: Tensor) -> None:
        """Labels without times vote alike in every epoch."""
        if self.has_votes and self.known.t is None:
            nodes = nodes.unique()
            self._counted = nodes, read_rows(self, self._votes, nodes, None)

    def _with_votes(self, z: Tensor, nodes: Tensor, t: When) -> Tensor:
        """`z` beside a layer on the votes, which counts as part of the encoder."""
        if not self.has_votes:
            return z
        weight = self.head.weights["vote_weight"].flatten(0, 1)
        return torch.cat([z, (self._votes(nodes, t).flatten(1).to(weight) @ weight).relu()], dim=1)

    def _votes(self, nodes: Tensor, t: When = None) -> Tensor:
        """[B, C, 4] each class's share one hop away and two, and the shares' square roots."""
        if self._counted is not None and t is None:
            place, found = find(self._counted[0], nodes)
            if found.all():
                return self._counted[1][place]
        around = Neighborhood(self.model.history, nodes, t, hops=VOTE_HOPS, width=VOTE_WIDTH)
        counter = VoteCounter(around, self.known, len(self.left_out))
        shares = torch.stack([counter.tally(walks).shares() for walks in around.hops[1:]], dim=2)
        return torch.cat([shares, shares.sqrt()], dim=2)


class Batch(NamedTuple):
    """One forward pass of the student. `rows` [B] are positions among the task's nodes."""

    rows: Tensor
    nodes: Tensor
    y: Tensor
    layers: list[Tensor]
    logits: Tensor
    t: When = None


Penalty = Callable[[Batch], Tensor]


@dataclass(frozen=True, kw_only=True)
class Finetune(BuiltInStrategy):
    """Trains the model and an MLP head on each task with Adam, and does nothing against forgetting.

    The other strategies that train the model add to it, and share its settings.

    Args:
        lr: The learning rate.
        epochs: The most passes over a task.
        patience: With validation nodes, stop after this many epochs without a lower loss, and go
            back to the best.
        batch_size: Nodes a step.
        hidden: The head's width.
        dropout: The head's dropout.
        loss_over: Whether the cross-entropy spans the task's classes, or all seen so far.
        votes: Whether the labels around a node are among its inputs, which means keeping them. By
            default they are if the inputs say next to nothing of the first task's labels.

    Raises:
        SettingError: If a setting is out of range.

    Example:
        >>> import tgplug
        >>> graph = tgplug.datasets.synthetic_open_graph(num_tasks=1)
        >>> model = tgplug.models.build_model("tgat", graph.events, x=graph.x)
        >>> learner = tgplug.ContinualClassifier(model, strategy=Finetune(lr=0.01, epochs=3))
        >>> learner.learn_task(range(600), graph.y, graph.events).accuracy > 0.9
        True
    """

    lr: NonNegative = 1e-4
    epochs: CountOrZero = 10
    patience: Count = 2
    batch_size: Count = 128
    hidden: Count = 100
    dropout: NonNegative = 0.3
    loss_over: Literal["task", "seen"] = "task"
    votes: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropout >= 1:
            raise SettingError(f"dropout must be below 1, not {self.dropout}.")

    def objectives(self, student: Student, task: Task) -> list[Penalty]:
        """Terms to add to each batch's loss in every task, the first included."""
        return []

    def penalties(self, student: Student, state: State, task: Task) -> list[Penalty]:
        """Terms to add to each batch's loss. Asked before training, from the second task on."""
        return []

    def remember(self, student: Student, state: State, task: Task) -> State:
        """What to store for later tasks. Asked after training."""
        return {}

    def learn(self, model: HistoryModel, state: State, task: Task) -> State:
        student = self.student(model, state, task)
        later = self.penalties(student, state, task) if state else []
        self._fit(student, task, [*self.objectives(student, task), *later])
        head = prefixed("head", dict(student.head.weights.state_dict()))
        labels = student.known.to_state() if student.has_votes else {}
        return head | labels | self.remember(student, state, task)

    def logits(self, model: HistoryModel, state: State, nodes: Tensor, t: When = None) -> Tensor:
        return Student(model, state)(nodes, t)

    def student(self, model: HistoryModel, state: State, task: Task) -> Student:
        """The network that is about to learn `task`."""
        votes = "head/vote_weight" in state if state else self.votes
        votes = lacks_features(model, task) if votes is None else votes
        like = embeddings(model, task.nodes[:1])
        grown = grown_head(state, like, self.hidden, task.num_classes, votes=votes)
        if votes:
            grown |= task.labels.after(KnownLabels.from_state(state)).distinct().to_state()
        student = Student(model, grown, self.dropout)
        if self.loss_over == "task":
            student.left_out = task.y.bincount(minlength=task.num_classes) == 0
        replayed = state.get("kept/nodes", task.nodes[:0])
        student.count_votes_once(torch.cat([task.nodes, task.val_nodes, replayed]))
        return student

    def _fit(self, student: Student, task: Task, penalties: Sequence[Penalty]) -> None:
        weights = list(student.trainable().values())
        optimizer = Adam(weights, lr=self.lr)
        best_loss = math.inf
        best_epoch = 0
        best = None
        steps = itertools.count()
        try:
            for epoch in range(self.epochs):
                order = torch.randperm(len(task.nodes), device=task.nodes.device)
                losses = []
                with mode(student, training=True):
                    for rows in order.split(self.batch_size):
                        losses.append(train_step(student, optimizer, task, rows, penalties))
                        step = StepReport(phase="task", step=next(steps), loss=losses[-1])
                        task.callbacks.tell("on_step", step)
                if not torch.stack([weight.isfinite().all() for weight in weights]).all():
                    raise SettingError(f"Training diverged at lr={self.lr}. Use a lower one.")
                task.progress("epochs", epoch + 1, self.epochs)
                loss = _validation_loss(student, task)
                if loss is not None and loss < best_loss:
                    best_loss = loss
                    best_epoch = epoch
                    best = [weight.detach().clone() for weight in weights]
                done = EpochReport(epoch=epoch, loss=float(torch.stack(losses).mean()))
                stalled = loss is not None and epoch - best_epoch >= self.patience
                if task.callbacks.tell("on_epoch_end", done) or stalled:
                    break
        finally:
            optimizer.zero_grad()
        with torch.no_grad():
            for weight, value in zip(weights, best or (), strict=False):
                weight.copy_(value)


def train_step(
    student: Student, optimizer: Adam, task: Task, rows: Tensor, penalties: Sequence[Penalty]
) -> Tensor:
    """One step on Eq. 9: the cross-entropy of the task's `rows` [B], plus the penalties."""
    labels = task.labels[rows]
    layers = student.layers(labels.nodes, labels.t)
    batch = Batch(rows, labels.nodes, labels.y, layers, student.head(layers[-1]), labels.t)
    loss = sum((penalty(batch) for penalty in penalties), student.loss(batch.logits, batch.y))
    optimizer.zero_grad()
    loss.backward()
    for weight in optimizer.param_groups[0]["params"]:
        if weight.grad is not None and weight.grad.is_sparse:
            weight.grad = weight.grad.to_dense()  # Adam takes no sparse gradient.
    optimizer.step()
    return loss.detach()


def teacher_outputs(student: Student, state: State, task: Task) -> tuple[Tensor, Tensor]:
    """The teacher's embeddings [N, D] and logits [N, C_old] of the task's nodes.

    Before the first step the student is the teacher, in weights and in temporal state, and no
    event arrives during a task. So one pass now replaces a frozen copy and a pass per batch.
    """
    z = student.read(task.labels)
    return z, Head(state)(z).detach()


def _validation_loss(student: Student, task: Task) -> float | None:
    scored = task.val_labels[~student.left_out[task.val_y]]
    return float(student.loss(student.read(scored, student), scored.y)) if scored else None
