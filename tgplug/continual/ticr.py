"""Temporal inter-class connectivity regularisation (N-ForGOT, Section 4.1)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import TemporalData

from tgplug._common import require_number
from tgplug.continual.buffers import ResizableBuffers
from tgplug.continual.reading import embeddings
from tgplug.continual.teacher import Embed, Teacher, frozen_copy, needs_function
from tgplug.continual.ticr_terms import (
    CONNECTIVITY,
    TEMPERATURE,
    boundary_loss,
    connectivity_loss,
    merge_prototypes,
)
from tgplug.core import State, TemporalModel, with_history
from tgplug.core.history_model import float_like, query_nodes
from tgplug.errors import EventError, ModelError
from tgplug.graph.ragged import where_set
from tgplug.storage import prefixed, section


@dataclass
class _Cast:
    """Kept out of the module tree, so that `parameters()` and `train()` reach none of them."""

    student: Any
    head: nn.Module
    teacher: Teacher | None = None


class TICRRegularizer(ResizableBuffers):
    """A penalty that keeps a model's old decision boundaries and its distances between classes.

    It is `L_DB + connectivity * L_IC` (Eq. 1–4) against a teacher: the model and its head, frozen
    by `end_task`. Until then it is zero.

    For any module, say how to run it with a function such as
    `embed = lambda encoder: encoder(x, edge_index)[batch]`, which is then also run on the teacher.
    For a `TemporalModel` you may pass nodes instead. The teacher has temporal state of its own, so
    repeat here each `observe`, `reset`, `snapshot` and `restore` of the model.

    Args:
        model: The encoder being trained, any module. It is borrowed, and no part of `state_dict()`.
        head: Turns embeddings `[B, D]` into logits `[B, C]`, with column `c` for class `c`.
        temperature: τ of Eq. 1.
        connectivity: The weight of Eq. 4 beside Eq. 1.

    Attributes:
        prototypes: `[C, D]` the mean embedding of each class, from when its task ended.

    Raises:
        ModelError: If `model` or `head` is no module.
        SettingError: If a setting is out of range.

    Example:
        >>> encoder, head, x = nn.Linear(4, 8), nn.Linear(8, 3), torch.eye(4)
        >>> ticr, embed = TICRRegularizer(encoder, head), lambda encoder: encoder(x)
        >>> ticr.end_task(embed, torch.tensor([0, 0, 1, 1]))
        >>> z = embed(encoder)
        >>> bool(ticr(embed, z, head(z), torch.tensor([2, 2, 2, 2])) > 0)
        True
    """

    prototypes: Tensor
    counts: Tensor
    old_classes: Tensor

    def __init__(
        self,
        model: nn.Module,
        head: nn.Module,
        *,
        temperature: float = TEMPERATURE,
        connectivity: float = CONNECTIVITY,
    ) -> None:
        super().__init__()
        require_number("temperature", temperature)
        require_number("connectivity", connectivity, zero=True)
        self.temperature, self.connectivity = temperature, connectivity
        self._cast = _Cast(_module(model, "model"), _module(head, "head"))
        device = float_like(model, head).device
        self.register_buffer("prototypes", torch.zeros(0, 0, device=device))
        for name in ("counts", "old_classes"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.long, device=device))

    def forward(
        self, nodes: Tensor | Embed, z: Tensor, logits: Tensor, labels: Tensor, t: Any = None
    ) -> Tensor:
        """The penalty of one batch.

        Args:
            nodes: The function that made `z` from the encoder; or the batch's nodes `[B]`.
            z: `[B, D]` the embeddings that the model has just made of them.
            logits: `[B, C]` the head's output for `z`.
            labels: `[B]` class numbers, negative for no label.
            t: The times that `z` was made for; `None` is just after everything observed.

        Returns:
            A scalar.

        Raises:
            EventError: If the labels or the logits do not fit the batch and the old classes.
            ModelError: If the teacher and the model have observed different events.
        """
        rows = len(z if callable(nodes) else nodes)
        given, labels = labels, _class_numbers(labels, rows, z.device)
        self._require_columns(logits, given)
        teacher = self._cast.teacher
        if teacher is None:
            return z[:0].sum()
        teacher.follow(self._cast.student)
        teacher.require_in_step(self._cast.student)
        if self.prototypes.device != z.device:
            self.to(z.device)
        teacher_z, teacher_logits = teacher(nodes, t)
        old = self.old_classes
        boundaries = boundary_loss(
            logits.index_select(1, old), teacher_logits[:, old], temperature=self.temperature
        )
        new = labels.masked_fill(torch.isin(labels, old), -1)
        distances = connectivity_loss(z, teacher_z, new, self.prototypes[old])
        return boundaries + self.connectivity * distances

    def end_task(
        self, nodes: Tensor | Embed, labels: Tensor, t: Any = None, *, head: nn.Module | None = None
    ) -> None:
        """Store the prototypes of the task's classes, and freeze a copy of the model as teacher.

        Args:
            nodes: A function from the encoder to the embeddings `[N, D]` of the task's training
                nodes, or of a sample of them; or those nodes `[N]`.
            labels: `[N]` class numbers, negative for no label.
            t: The times at which to embed them; `None` is just after everything observed.
            head: The present head, if it has been replaced by a wider one.

        Raises:
            EventError: If there is no label, or one beyond the head.
            ModelError: If the head does not fit, or the function ignores its argument.
        """
        student = self._cast.student
        head = self._cast.head if head is None else _module(head, "head")
        if callable(nodes):
            teacher = frozen_copy(student, head)
            z = teacher.embed_alone(nodes, student)
        elif isinstance(student, TemporalModel):
            model = with_history(student)
            z = embeddings(model, query_nodes(nodes, "nodes", model.num_nodes, model.device), t)
            teacher = frozen_copy(student, head)
        else:
            raise needs_function(student)
        labels = _class_numbers(labels, len(z), z.device)
        if not (labelled := labels >= 0).any():
            raise EventError("The task has no labelled node, so it has no prototype.")
        z = z[labelled]
        try:
            width = teacher.head(z[:1]).size(-1)
        except RuntimeError as error:
            raise ModelError(
                f"The head cannot take the model's embeddings, which are {z.size(1)} wide, of "
                f"{z.dtype} and on {z.device}. Build it for those. It raised: {error}"
            ) from error
        if int(labels.max()) >= width:
            raise EventError(
                f"labels has class {int(labels.max())}, but the head has {width} columns. "
                "If you replaced the head, pass the new one as head=."
            )
        merged = merge_prototypes(
            self.prototypes.to(z.device), self.counts.to(z.device), z, labels[labelled]
        )
        self.old_classes = where_set(merged[1])
        self.prototypes, self.counts = merged
        self._cast = _Cast(self._cast.student, head, teacher)

    def observe(self, events: TemporalData | Callable[[Any], object]) -> None:
        """Bring the teacher's temporal state along. Before the first `end_task` it does nothing.

        Args:
            events: Those that a `TemporalModel` has just observed; or a function that changes the
                encoder's state, such as `lambda tgn: tgn.memory.update_state(src, dst, t, msg)`.
        """
        if teacher := self._cast.teacher:
            teacher.follow(self._cast.student)
            if callable(events) and not isinstance(events, TemporalData):
                with torch.no_grad():
                    events(teacher.changing())
            elif hasattr(teacher.model, "observe"):
                teacher.changing().observe(events)
            else:
                raise needs_function(teacher.model)

    def reset(self) -> None:
        """Make the teacher forget every event, as `model.reset()` does the model."""
        if teacher := self._cast.teacher:
            teacher.changing().reset()

    def snapshot(self) -> State:
        """The teacher's temporal state, to keep beside `model.snapshot()`."""
        return self._cast.teacher.model.snapshot() if self._cast.teacher else {}

    def restore(self, state: State) -> None:
        """Take the teacher back to a snapshot made since the last `end_task`."""
        if teacher := self._cast.teacher:
            if not state:
                raise ModelError(
                    "This snapshot is older than the teacher. Take one after end_task."
                )
            teacher.changing().restore(state)

    def _require_columns(self, logits: Tensor, labels: Tensor) -> None:
        if logits.dim() != 2 or logits.size(1) < len(self.counts):
            raise EventError(
                f"logits must have a column for each of the {len(self.counts)} old classes, "
                f"not shape {list(logits.shape)}."
            )
        # On a GPU, reading the labels would make every batch wait; `end_task` checks them there.
        if labels.is_cpu and len(labels) and int(labels.max()) >= logits.size(1):
            raise EventError(
                f"labels has class {int(labels.max())}, but logits has {logits.size(1)} columns. "
                "Number the classes from 0, and give the head a column for each."
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "TICRRegularizer":
        if teacher := self._cast.teacher:
            teacher.changing()
            teacher._apply(fn)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if teacher := self._cast.teacher:
            destination.update(prefixed(f"{prefix}teacher", teacher.pack()))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        teacher = None
        if saved := section(f"{prefix}teacher", state):
            teacher = frozen_copy(self._cast.student, self._cast.head)
            teacher.unpack(saved)
        own = {k: v for k, v in state.items() if not k.startswith(f"{prefix}teacher/")}
        super()._load_from_state_dict(own, prefix, *rest)
        self._cast.teacher = teacher


def _module(part: nn.Module, name: str) -> nn.Module:
    if not isinstance(part, nn.Module):
        raise ModelError(
            f"{name} must be a torch.nn.Module to be frozen, not {type(part).__name__}. "
            "Put several modules in an nn.ModuleDict."
        )
    return part


def _class_numbers(labels: Tensor, rows: int, device: torch.device) -> Tensor:
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        raise EventError("labels must be a tensor of class numbers, the columns of the logits.")
    if labels.shape != (rows,):
        raise EventError(f"There are {rows} nodes, but labels has shape {list(labels.shape)}.")
    return labels.to(device, torch.long)
