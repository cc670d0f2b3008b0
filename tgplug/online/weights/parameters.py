"""Which weights learn, which stay fixed, and where each update starts from."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tgplug._common import mode, overridden
from tgplug.core import HistoryModel, TemporalModel
from tgplug.core.freezing import time_encoder_weights
from tgplug.errors import SettingError
from tgplug.graph import Events
from tgplug.graph.ragged import find, where_set
from tgplug.online.settings import Settings

Weights = dict[str, nn.Parameter]


class Values(NamedTuple):
    """Values of a parameter: of its distinct `rows` if it is an id table, else of all of it."""

    rows: Tensor | None
    data: Tensor

    @staticmethod
    def read(parameter: Tensor, rows: Tensor | None) -> Values:
        whole = parameter.detach()
        if rows is None:
            return Values(None, whole.clone())
        rows = rows.to(whole.device)
        return Values(rows, whole.index_select(0, rows))

    def write(self, parameter: Tensor) -> None:
        torch.clear_autocast_cache()
        whole = parameter.detach()
        if self.rows is None:
            whole[tuple(map(slice, self.data.shape))] = self.data  # It may have grown since.
        else:
            whole[self.rows.to(whole.device)] = self.data.to(whole)


Overlay = Mapping[str, Values]
"""Another set of weights, given by name where it differs from those in the model."""


def read_like(model: nn.Module, overlay: Overlay) -> Overlay:
    """The model's own weights in the places that `overlay` covers."""
    return {name: Values.read(model.get_parameter(name), at.rows) for name, at in overlay.items()}


def stacked(top: Overlay, bottom: Overlay) -> Overlay:
    """`top`, filled in from `bottom`. Its rows keep their places, so a version stores few anew."""
    both = {**bottom, **top}
    for name in top.keys() & bottom.keys():
        rows, data = top[name]
        more_rows, more_data = bottom[name]
        if rows is not None and more_rows is not None and rows is not more_rows:
            rows = rows.to(more_rows.device)
            added = where_set(~find(rows.sort().values, more_rows)[1]) if len(rows) else slice(None)
            data = torch.cat([data.to(more_data), more_data[added]])
            both[name] = Values(torch.cat([rows, more_rows[added]]), data)
    return both


class Trial:
    """The one way back. It remembers what is overwritten in a model's weights."""

    def __init__(self, model: HistoryModel, overwritten: list[Overlay] | None = None) -> None:
        self.model = model
        self.overwritten = [] if overwritten is None else overwritten
        """Oldest first. Training adds one, and fills it before it moves a weight."""
        self._first = len(self.overwritten)

    @contextmanager
    def attempt(
        self, nodes: Tensor | None = None, depth: int = 0, *, keep: bool = False
    ) -> Iterator[Trial]:
        """Undo the block's changes, or with `keep` only if it fails.

        That covers weights that are written through any of the nested trials, even if Ctrl-C hits
        an inner one while it undoes. With `nodes`, it also covers the size and the temporal state,
        as far as `HistoryModel.snapshot` does for `nodes` and `depth`.
        """
        with nullcontext() if nodes is None else self.model.transaction(nodes, depth, commit=keep):
            inner = Trial(self.model, self.overwritten)
            is_kept = False
            try:
                yield inner
                is_kept = keep
            finally:
                if not is_kept:
                    inner.undo()

    def write(self, overlay: Overlay) -> Overlay:
        """Put `overlay` into the model, and give the weights that were there."""
        before = read_like(self.model, overlay)
        self.overwritten.append(before)
        _write(self.model, overlay)
        return before

    def result(self) -> Overlay:
        """The present weights, as an overlay on those from before this trial."""
        return read_like(self.model, reduce(stacked, self.overwritten[self._first :], {}))

    def undo(self) -> None:
        while len(self.overwritten) > self._first:
            _write(self.model, self.overwritten[-1])
            self.overwritten.pop()


def _write(model: nn.Module, overlay: Overlay) -> None:
    for name, values in overlay.items():
        values.write(model.get_parameter(name))


def trainable(model: nn.Module) -> Weights:
    """By name; a tied parameter appears once."""
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def grouped(model: TemporalModel) -> dict[tuple[bool, float], Weights]:
    """The trainable weights by their group's `by_row` and `lr_scale`. The first mention counts."""
    groups = reversed(model.parameter_groups())
    kinds = {p: (group.by_row, group.lr_scale) for group in groups for p in group.parameters}
    found: dict[tuple[bool, float], Weights] = {}
    for name, weight in trainable(model).items():
        found.setdefault(kinds.get(weight, (False, 1.0)), {})[name] = weight
    return found


def tables(model: TemporalModel) -> Weights:
    """The trainable weights of which a batch touches only a few rows."""
    groups = (weights for (by_row, _), weights in grouped(model).items() if by_row)
    return {name: weight for weights in groups for name, weight in weights.items()}


def ids_and_shared(model: TemporalModel, settings: Settings) -> tuple[Weights, Weights]:
    """What `Restart(ids_only=True)` keeps apart: the tables with a row per node, and the rest.

    Both are empty under another restart, or if the model lacks either kind.
    """
    ids = {name: table for name, table in tables(model).items() if len(table) == model.num_nodes}
    shared = {name: weight for name, weight in trainable(model).items() if name not in ids}
    ids_only = getattr(_restart_rule(settings), "ids_only", False)
    return (ids, shared) if ids_only and ids and shared else ({}, {})


@contextmanager
def learning(model: nn.Module, *, statistics: bool, sparse: bool = True) -> Iterator[None]:
    """Train mode, with gradients on, and with sparse (or dense) gradients for every id table.

    Without `statistics`, normalisation layers keep their running means.
    """
    ids = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    by_rows = [table for table in ids if sparse and not table.scale_grad_by_freq]
    norms = (m for m in model.modules() if getattr(m, "track_running_stats", False))
    # Autocast would go on using its low-precision copies of weights that have since moved.
    caches_casts = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        torch.clear_autocast_cache()
        with (
            overridden(ids, "sparse", False),
            overridden(by_rows, "sparse", True),
            torch.inference_mode(False),
            torch.enable_grad(),
            mode(model, training=True),
            mode(nn.ModuleList([] if statistics else norms), training=False),
        ):
            yield
    finally:
        torch.set_autocast_cache_enabled(caches_casts)


@contextmanager
def standing_in(model: nn.Module, stand_ins: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Run `model` with other tensors in place of some parameters, wherever those are tied.

    `functional_call` only calls `forward`, and leaves a module that is used twice swapped.
    """
    slots: list[tuple[dict[str, Any], str, Tensor]] = [
        (module._parameters, name, parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if parameter in stand_ins
    ]
    try:
        for owner, name, parameter in slots:
            owner[name] = stand_ins[parameter]
        yield
    finally:
        for owner, name, parameter in slots:
            owner[name] = parameter


def row_gradient(gradient: Tensor) -> Tensor:
    """A table's gradient by rows. It arrives dense if the table is also used as a matrix."""
    if gradient.is_sparse:
        return gradient.coalesce()
    # `to_sparse(1)` gives the same, but is far slower on a CPU.
    rows = where_set(gradient.any(1))
    return torch.sparse_coo_tensor(
        rows.unsqueeze(0),
        gradient[rows],
        gradient.shape,
        device=gradient.device,
        is_coalesced=True,
        check_invariants=False,
    )


_SAMPLE = 200


class FixedWeights:
    """Looks for time encoders once, and again only if other weights have become trainable."""

    def __init__(self, model: HistoryModel) -> None:
        self.model = model
        self._encoders: dict[tuple[str, ...], list[str]] = {}

    def in_updates(self, settings: Settings, coming: Events) -> list[Tensor]:
        may_have_any = settings.freeze != () and not self.model.is_built_in
        weights = trainable(self.model) if may_have_any else {}
        if weights and tuple(weights) not in self._encoders:
            found = time_encoder_weights(self.model, coming[:_SAMPLE])
            self._encoders[tuple(weights)] = [name for name, w in weights.items() if w in found]
        names = [*(settings.freeze or ()), *self._encoders.get(tuple(weights), ())]
        return [self.model.get_parameter(name) for name in names]

    def in_fit(self, settings: Settings, events: Events) -> list[Tensor]:
        """Time encoders learn only where no step of Adam can turn a wave half way round."""
        span = float(self.model.clock.gap(events.t[-1], events.t[0]))
        if settings.fit_lr * span > math.pi:
            return self.in_updates(settings, events)
        return [self.model.get_parameter(name) for name in settings.freeze or ()]


@dataclass(frozen=True, kw_only=True)
class Restart:
    """Moves the *global weights*, from which every update starts, after an accepted update.

    Subclass it, or pass any function with the signature of `__call__`, for a rule of your own.

    Args:
        follow: How far they move towards the update's result: 0 keeps the weights of `fit`
            (TGOnline's Algorithm 2), 1 goes on from the result, and between is ROLAND's average.
        ids_only: Restart only the id embeddings. The other weights then train first, on the new
            period with the ids fixed. It has no effect on a model without both kinds.

    Raises:
        SettingError: If `follow` is outside [0, 1].

    Example:
        >>> import torch
        >>> Restart(follow=0.25)(torch.zeros(2), torch.ones(2))
        tensor([0.2500, 0.2500])
    """

    follow: float = 0.5
    ids_only: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.follow <= 1:
            raise SettingError(f"follow must be between 0 and 1, not {self.follow!r}.")

    def __call__(self, start: Tensor, trained: Tensor) -> Tensor | None:
        """One weight's next start, shaped like `start` and `trained`; `None` to keep `trained`.

        Of an embedding table, both hold only the rows that the update touched.
        """
        return None if self.follow == 1 else start.lerp(trained, self.follow)


_RESTARTS = {
    "meta": Restart(ids_only=True),
    "global": Restart(follow=0.0),
    "previous": Restart(follow=1.0),
    "average": Restart(),
}


def _restart_rule(settings: Settings) -> Callable[[Tensor, Tensor], Tensor | None]:
    return settings.restart if callable(settings.restart) else _RESTARTS[settings.restart]


def restarted(model: HistoryModel, start: Overlay, fitted: Tensor, settings: Settings) -> Overlay:
    """The global weights once an update that began at `start` is accepted.

    Only the embeddings of the nodes that are `fitted` [N] ever restart.
    """
    values = {}
    for name, (rows, began) in start.items():
        parameter = model.get_parameter(name)
        data = _restart_rule(settings)(began.clone(), Values.read(parameter, rows).data)
        if data is None:
            continue
        if not isinstance(data, Tensor) or data.shape != began.shape:
            raise SettingError(f"restart must return None or shape {list(began.shape)}.")
        if rows is not None and len(parameter) == model.num_nodes:
            fitted = fitted.to(rows.device)
            known = where_set((rows < len(fitted)) & fitted[rows.clamp(max=len(fitted) - 1)])
            rows, data = rows[known], data[known]
        values[name] = Values(rows, data)
    return values
