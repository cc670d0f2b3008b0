"""Temporal inter-class connectivity regularisation (N-ForGOT, Section 4.1).

First come the terms of Eq. 1–4 on plain tensors, then the regulariser, then its frozen teacher.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch_geometric.data import TemporalData

from tgplug._common import copied, making_state, require_number
from tgplug.continual.inference import embed, embeddings, node_features
from tgplug.continual.losses import ResizableBuffers
from tgplug.core import HistoryModel, State, TemporalModel, pack_model, unpack_model, with_history
from tgplug.core.history_model import float_like, query_nodes
from tgplug.errors import CheckpointError, EventError, ModelError
from tgplug.graph.ragged import Column, where_set
from tgplug.storage import prefixed, section

TEMPERATURE = 2.0
CONNECTIVITY = 0.01
Embed = Callable[[Any], Tensor]
"""Runs the encoder that it is given on a batch, and returns embeddings [B, D]."""


def boundary_loss(
    logits: Tensor, teacher_logits: Tensor, *, temperature: float = TEMPERATURE
) -> Tensor:
    """Eq. 1: the cross-entropy from the teacher's softened softmax to the student's.

    Args:
        logits: `[B, C]` from the student. Columns beyond the teacher's are new classes, and
            take no part.
        teacher_logits: `[B, C_old]`, which get no gradient.
        temperature: τ, by which both are divided.

    Returns:
        A scalar.

    Example:
        >>> round(boundary_loss(torch.zeros(1, 3), torch.zeros(1, 2)).item(), 3)  # log 2
        0.693
    """
    require_number("temperature", temperature)
    student = logits[..., : teacher_logits.size(-1)]
    if student.dim() != 2 or student.shape != teacher_logits.shape:
        raise EventError(
            f"The student's logits {list(logits.shape)} must have the rows of the teacher's "
            f"{list(teacher_logits.shape)}, and at least its columns."
        )
    if not student.numel():
        return student.sum()
    targets = (_at_least_float32(teacher_logits.detach()) / temperature).softmax(dim=1)
    return cross_entropy(_at_least_float32(student) / temperature, targets)


def connectivity_loss(z: Tensor, teacher_z: Tensor, labels: Tensor, prototypes: Tensor) -> Tensor:
    """Eq. 2–4: ‖R − R′‖, how far the batch's classes moved relative to the old prototypes.

    R holds the distance from each class mean of `z` to each prototype, and R′ the same for
    `teacher_z`. The norm is Frobenius's. Where a norm is zero, so is its gradient.

    Args:
        z: `[B, D]` the student's embeddings.
        teacher_z: `[B, D]` the teacher's, which get no gradient.
        labels: `[B]` class numbers; rows with a negative one take no part.
        prototypes: `[C_old, D]` the old classes' means.

    Returns:
        A scalar.

    Example:
        >>> z, origin = torch.tensor([[3.0, 4.0]]), torch.zeros(1, 2)
        >>> round(connectivity_loss(2 * z, z, torch.tensor([0]), origin).item(), 3)
        5.0
    """
    shapes = [list(value.shape) for value in (z, teacher_z, labels, prototypes)]
    if z.dim() != 2 or shapes[1:] != [shapes[0], [len(z)], [len(prototypes), z.size(1)]]:
        raise EventError(
            "z, teacher_z, labels and prototypes must be [B, D], [B, D], [B] and [C, D], "
            f"not {shapes}."
        )
    classes, row, counts = labels.unique(return_inverse=True, return_counts=True)
    both = _at_least_float32(torch.stack([z, teacher_z.detach()]))
    sums = both.new_zeros(2, len(classes), z.size(1)).index_add(1, row, both)
    means = sums / counts.unsqueeze(1)
    exact = "donot_use_mm_for_euclid_dist"
    ours, teachers = torch.cdist(means, prototypes.detach().to(means), compute_mode=exact)
    return torch.linalg.vector_norm((ours - teachers) * (classes >= 0).unsqueeze(1))


def merge_prototypes(
    prototypes: Tensor, counts: Tensor, z: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Class means [C, D] and sizes [C], row c for class c, once `z` [B, D] has joined them."""
    extra = max(int(labels.max()) + 1 - len(counts), 0)
    z = _at_least_float32(z)
    known = prototypes.reshape(len(counts), z.size(1)) * counts.unsqueeze(1)
    sums = pad(known.to(z), (0, 0, 0, extra)).index_add(0, labels, z)
    counts = pad(counts, (0, extra)).index_add(0, labels, torch.ones_like(labels))
    return sums / counts.clamp(min=1).unsqueeze(1), counts


def _at_least_float32(values: Tensor) -> Tensor:
    """At least float32, which autocast's outputs are not."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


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
        self.temperature = temperature
        self.connectivity = connectivity
        # Neither is in the module tree, so `parameters()` and `train()` do not reach them.
        self._student = _module(model, "model"), _module(head, "head")
        self._teacher: _Teacher | None = None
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
        if logits.dim() != 2 or logits.size(1) < len(self.counts):
            raise EventError(
                f"logits must have a column for each of the {len(self.counts)} old classes, "
                f"not shape {list(logits.shape)}."
            )
        y = _class_numbers(labels, logits, may_wait=False)
        if self._teacher is None:
            return z[:0].sum()
        if self.prototypes.device != z.device:
            self.to(z.device)
        teacher_z, teacher_logits = self._teacher(nodes, t)
        old = self.old_classes
        boundaries = boundary_loss(
            logits.index_select(1, old), teacher_logits[:, old], temperature=self.temperature
        )
        new = y.masked_fill(torch.isin(y, old), -1)
        distances = connectivity_loss(z, teacher_z, new, self.prototypes[old])
        return boundaries + self.connectivity * distances

    @making_state()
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
        student = self._student[0]
        head = self._student[1] if head is None else _module(head, "head")
        if callable(nodes):
            teacher = _Teacher(student, head)
            z = teacher.embed_alone(nodes)
        else:
            model = with_history(_temporal(student))
            z = embeddings(model, query_nodes(nodes, "nodes", model.num_nodes, model.device), t)
            teacher = _Teacher(student, head)  # After that call, which may fill lazy layers.
        try:
            logits = teacher.head(z)
        except RuntimeError as error:
            raise ModelError(
                f"The head cannot take the model's embeddings, which are {z.size(1)} wide, of "
                f"{z.dtype} and on {z.device}. Build it for those. It raised: {error}"
            ) from error
        labels = _class_numbers(labels, logits, may_wait=True)
        if not (known := labels >= 0).any():
            raise EventError("The task has no labelled node, so it has no prototype.")
        earlier = self.prototypes.to(z.device), self.counts.to(z.device)
        self.prototypes, self.counts = merge_prototypes(*earlier, z[known], labels[known])
        self.old_classes = where_set(self.counts)
        self._student = student, head
        self._teacher = teacher

    def observe(self, events: TemporalData | Callable[[Any], object]) -> None:
        """Bring the teacher's temporal state along. Before the first `end_task` it does nothing.

        Args:
            events: Those that a `TemporalModel` has just observed; or a function that changes the
                encoder's state, such as `lambda tgn: tgn.memory.update_state(src, dst, t, msg)`.
        """
        if callable(events) and not isinstance(events, TemporalData):
            self._change_teacher(events)
        else:
            self._change_teacher(lambda model: _temporal(model).observe(events))

    def reset(self) -> None:
        """Make the teacher forget every event, as `model.reset()` does the model."""
        self._change_teacher(lambda model: model.reset())

    def snapshot(self) -> State:
        """The teacher's temporal state, to keep beside `model.snapshot()`."""
        return self._teacher.model.snapshot() if self._teacher else {}

    def restore(self, state: State) -> None:
        """Take the teacher back to a snapshot made since the last `end_task`."""
        if self._teacher and not state:
            raise ModelError("This snapshot is older than the teacher. Take one after end_task.")
        self._change_teacher(lambda model: model.restore(state))

    @making_state()
    def _change_teacher(self, change: Callable[[Any], object]) -> None:
        if teacher := self._teacher:
            teacher.follow()
            teacher.memo = None
            change(teacher.model)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> TICRRegularizer:
        if teacher := self._teacher:
            teacher.memo = None
            nn.ModuleList([teacher.model, teacher.head])._apply(fn)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if teacher := self._teacher:
            destination.update(prefixed(f"{prefix}teacher", teacher.pack()))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        teacher = None
        if saved := section(f"{prefix}teacher", state):
            teacher = _Teacher(*self._student)
            teacher.unpack(saved)
        own = {k: v for k, v in state.items() if not k.startswith(f"{prefix}teacher/")}
        super()._load_from_state_dict(own, prefix, *rest)
        self._teacher = teacher


def _module(part: nn.Module, name: str) -> nn.Module:
    if not isinstance(part, nn.Module):
        raise ModelError(
            f"{name} must be a torch.nn.Module to be frozen, not {type(part).__name__}. "
            "Put several modules in an nn.ModuleDict."
        )
    return part


def _class_numbers(labels: Tensor, logits: Tensor, *, may_wait: bool) -> Tensor:
    """Checked `labels`. Comparing those on a GPU with the columns of `logits` has to wait."""
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        raise EventError("labels must be a tensor of class numbers, the columns of the logits.")
    if labels.shape != logits.shape[:1]:
        raise EventError(f"There are {len(logits)} nodes, but labels of shape {[*labels.shape]}.")
    if (may_wait or labels.is_cpu) and (labels.long() >= logits.size(-1)).any():
        raise EventError(
            f"labels has class {int(labels.max())}, but logits has {logits.size(-1)} columns. "
            "Number the classes from 0. If you replaced the head, pass it to end_task as head=."
        )
    return labels.to(logits.device, torch.long)


class _Teacher:
    """A frozen copy of `student` and its head.

    That of a `TemporalModel` has temporal state of its own. Only the user's function knows how to
    run any other.
    """

    def __init__(self, student: Any, head: nn.Module) -> None:
        self.student = student
        self.is_temporal = isinstance(student, TemporalModel)
        self.memo: tuple[Tensor, Column] | None = None
        # In one call, so that weights which the two share stay shared.
        with _DetachedCopies():
            self.model, self.head = copied((student, head))
        with torch.no_grad():  # A `TGNMemory` takes in its waiting messages here.
            nn.ModuleList([self.model, self.head]).requires_grad_(False).eval()

    @torch.no_grad()
    def __call__(self, batch: Any, t: Any) -> tuple[Tensor, Tensor]:
        """Embeddings [B, D] and logits [B, C], for an `Embed` or for nodes at `t`."""
        self.follow()
        if self.is_temporal and _position(self.student) != _position(self.model):
            raise ModelError(
                "The teacher and the model have observed different events. Follow each "
                "model.observe(events) with ticr.observe(events), and likewise reset and restore."
            )
        z = batch(self.model) if callable(batch) else self._embed(batch, t)
        return z, self.head(z)

    def embed_alone(self, run: Embed) -> Tensor:
        """`run` on this copy, after making sure that it leaves the student out."""
        parts = {m for m in self.student.modules() if next(m.parameters(), None) is not None}

        def refuse(module: nn.Module, inputs: Any) -> None:
            if module in parts:
                raise ModelError(
                    f"embed ran your own {type(module).__name__}, and not the frozen copy that it "
                    "was given. Use its argument: lambda encoder: encoder(x, edge_index)[batch]."
                )

        with register_module_forward_pre_hook(refuse), torch.no_grad():
            return run(self.model)

    def follow(self) -> None:
        """Take over the nodes that the student has gained."""
        if self.is_temporal and self.student.num_nodes > self.model.num_nodes:
            table = node_features(self.student)
            rows = table.weight[self.model.num_nodes :] if table and table.table is None else None
            self.model.grow(self.student.num_nodes, rows)
            self.memo = None

    def pack(self) -> State:
        head = prefixed("head", self.head.state_dict())
        if not self.is_temporal:
            return prefixed("model", self.model.state_dict()) | head
        size = {"num_nodes": torch.tensor(self.model.num_nodes, device="cpu")}
        return size | prefixed("model", pack_model(self.model)[1]) | head

    def unpack(self, tensors: State) -> None:
        if self.is_temporal:
            meta = pack_model(self.model)[0] | {"num_nodes": int(tensors["num_nodes"])}
            unpack_model(self.model, meta, section("model", tensors))
        else:
            _load(self.model, section("model", tensors), "model")
        _load(self.head, section("head", tensors), "head")

    @making_state()
    def _embed(self, nodes: Any, t: Any) -> Tensor:
        """Between two events a node's embedding is fixed, so later epochs only look it up."""
        model = with_history(_temporal(self.model))
        nodes = query_nodes(nodes, "nodes", model.id_limit, model.device)
        if t is not None or not len(nodes) or int(nodes.max()) >= model.num_nodes:
            return embed(model, nodes, t)
        places, rows = self.memo or (nodes.new_full((model.num_nodes,), -1), None)
        missing = nodes[places[nodes] < 0].unique()
        if rows is None or len(missing):
            z = model.embed(missing, model.history.now()).to(model.dtype)  # Autocast may end.
            rows = Column(z[:0]) if rows is None else rows
            rows.append(z)
            places[missing] = torch.arange(len(rows) - len(z), len(rows), device=model.device)
            self.memo = places, rows
        return rows.data[places[nodes]]


def _temporal(model: nn.Module) -> Any:
    if isinstance(model, TemporalModel):
        return model
    raise ModelError(
        f"{type(model).__name__} is a plain module, so say how to run it. In place of the nodes or "
        "events, pass a function of the encoder: lambda encoder: encoder(x, edge_index)[batch]."
    )


class _DetachedCopies(TorchFunctionMode):
    """Lets `deepcopy` take state that is still part of a graph, as a TGN's memory is mid-loop."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _load(module: nn.Module, saved: Mapping[str, Tensor], part: str) -> None:
    """The module that this copy was made from may have grown since the teacher was frozen."""
    own = module.state_dict(keep_vars=True)
    for name, value in saved.items():
        if "temporal/" in name:  # A `TemporalModel` inside sizes these itself.
            continue
        if name not in own:
            raise CheckpointError(
                f"The saved teacher's {part} has a weight `{name}`, and this {part} has none. "
                f"Build the {part} as it was built before saving."
            )
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(own[name]):
            own[name].data = own[name].new_empty(value.shape)
    module.load_state_dict(saved, strict=False)


def _position(model: TemporalModel) -> int | float | None:
    return model.history.total if isinstance(model, HistoryModel) else model.last_time
