"""The base of tgplug's own models: input checks, an event log, and cheap ways back in time."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import TemporalData

from tgplug.adapters.contract import State, TemporalModel
from tgplug.adapters.queries import (
    query_ids,
    query_nodes,
    query_times,
    refuse_large_ids,
    shared_row,
)
from tgplug.errors import EventError, LateEventError
from tgplug.graph.clock import Clock
from tgplug.graph.events import Events, as_features, checked_rows, in_time_order, refuse_rows
from tgplug.graph.history import History
from tgplug.storage import prefixed, section


class HistoryModel(TemporalModel):
    """A `TemporalModel` whose state is a `History`, and whatever a subclass adds to it.

    Reads treat an id beyond `num_nodes` as a node without events or features; only `observe` and
    `grow` allocate.
    """

    looks_back = True
    """Whether it can score a time in its past. A memory model cannot."""
    saved_settings: tuple[str, ...] = ()
    """Attributes that shape the state or the scores, and so belong in a checkpoint."""
    _like: Tensor

    def __init__(self, num_nodes: int, *, like: Tensor, clock: Clock | None = None) -> None:
        super().__init__()
        self.register_buffer("_like", like.detach().new_empty(0), persistent=False)
        self.history = History(like.device)
        self.clock = clock or Clock()
        self._num_nodes = num_nodes

    @property
    def num_nodes(self) -> int:
        return self._num_nodes

    @property
    def last_time(self) -> int | float | None:
        newest = self.newest()
        return None if newest is None else newest.item()

    def newest(self) -> Tensor | None:
        """`last_time` as a tensor."""
        return self.history["t"][-1] if len(self.history) else None

    @property
    def device(self) -> torch.device:
        return self._like.device

    @property
    def dtype(self) -> torch.dtype:
        return self._like.dtype

    @property
    def id_limit(self) -> int:
        return min(max(self.max_nodes, self.num_nodes), 2**31)

    def score(self, src: Any, dst: Any, t: Any = None) -> Tensor:
        src = query_nodes(src, "src", self.id_limit, self.device)
        shared = isinstance(dst, Tensor) and dst.dim() == 2 and len(dst) == len(src)
        ids = query_ids(shared_row(dst) if shared else dst, "dst", self.id_limit, self.device)
        shape = dst.shape if shared else ids.shape
        if len(shape) > 2 or shape[0] != len(src):
            wanted = f"[{len(src)}] or [{len(src)}, K]"
            raise EventError(f"`dst` must have shape {wanted}, as `src` does, not {list(shape)}.")
        times = self.read_times(t, len(src))
        if not shape.numel():
            return self._like.new_zeros(shape)
        return self.score_rows(src, ids.reshape(len(ids), -1), times).reshape(shape)

    @abstractmethod
    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        """Logits [B, K] for checked `src` [B], `dst` [B or 1, K] and `t` [B or 1]."""

    def read_times(self, t: Any, rows: int) -> Tensor:
        """Checked query times, [rows] or [1]."""
        times = query_times(t, rows, self.history)
        if not self.looks_back and t is not None and len(self.history):
            rule = f"this model has observed up to {self.last_time} and cannot look back"
            refuse_rows(times < self.history["t"][-1], times, "t", rule, LateEventError)
        return times

    def observe(self, events: TemporalData | Events) -> None:
        with torch.inference_mode(False), torch.no_grad():
            events = self.admit(events)
            if len(events):
                with self.undone_on_failure(events.nodes):
                    self.advance(events)

    def admit(self, data: TemporalData | Events) -> Events:
        """`data` checked against this model and its history, in time order. Changes nothing."""
        rows = checked_rows(data)
        refuse_large_ids(rows.src, "src", self.id_limit)
        refuse_large_ids(rows.dst, "dst", self.id_limit)
        rows = self.history.conform(rows)
        if (newest := self.newest()) is not None:
            rule = f"the history has reached {self.last_time}, and events may not be older"
            refuse_rows(rows.t < newest, rows.t, "t", rule, LateEventError)
        return in_time_order(rows)

    def advance(self, events: Events) -> None:
        """`observe` for admitted, non-empty events, without its checks and its safety net."""
        self.grow(events.num_nodes)
        self._absorb(events)

    def _absorb(self, events: Events) -> None:
        self.history.append(events)

    def grow(self, num_nodes: int, x: Tensor | None = None) -> None:
        added = max(num_nodes - self.num_nodes, 0)
        if added:
            refuse_large_ids(torch.tensor(num_nodes - 1, device="cpu"), "id", self.id_limit)
        if x is not None:
            x = as_features(x, "x")
            if len(x) != added:
                raise EventError(f"`x` has {len(x)} rows, but {added} nodes are being added.")
        if added:
            self.resize(num_nodes, x)

    def resize(self, num_nodes: int, x: Tensor | None = None) -> None:
        """Grow, or undo growth."""
        self._num_nodes = num_nodes

    def snapshot(self) -> State:
        return prefixed("history", self.history.snapshot())

    def restore(self, state: State) -> None:
        self.history.restore(section("history", state))
        self.grow(self.history.events.num_nodes)

    def reset(self) -> None:
        self.history.restore(History(self.device).snapshot())

    def bookmark(self, nodes: Tensor, depth: int = 0) -> State:
        """A way back to the present, at a cost that follows `nodes` and `depth` alone.

        It holds while only events among `nodes` are observed or undone, and at most the `depth`
        newest of today's events are undone.
        """
        return prefixed("history", self.history.bookmark(depth))

    def rewind(self, mark: State) -> None:
        self.history.rewind(section("history", mark))

    @contextmanager
    def undone_on_failure(self, nodes: Tensor, depth: int = 0) -> Iterator[None]:
        """If the block fails, come back to the present and to today's number of nodes."""
        size, mark = self.num_nodes, self.bookmark(nodes, depth)
        try:
            yield
        except BaseException:
            self.rewind(mark)
            self.resize(size)
            raise

    @contextmanager
    def excursion(self, nodes: Tensor, depth: int = 0) -> Iterator[None]:
        """Come back to the present after the block."""
        mark = self.bookmark(nodes, depth)
        try:
            yield
        finally:
            self.rewind(mark)

    def forget(self, count: int) -> None:
        """Drop the `count` oldest events from the history."""
        self.history.forget(count)

    def settings(self) -> dict[str, Any]:
        named = {name: getattr(self, name) for name in self.saved_settings}
        return named | {"clock": [self.clock.origin, self.clock.unit], "max_nodes": self.max_nodes}

    def configure(self, settings: Mapping[str, Any]) -> None:
        """Adopt the `settings` of a checkpoint."""
        self.clock = Clock(*settings["clock"])
        for name in (*self.saved_settings, "max_nodes"):
            setattr(self, name, settings[name])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "HistoryModel":
        # The state is not made of buffers, so `.to()` would leave it behind.
        super()._apply(fn, recurse)
        if self.history.device != self.device:
            self.history.device = self.device
            self.history.restore(self.history.snapshot())
        return self


def float_like(*modules: nn.Module | None) -> Tensor:
    """A tensor with the device and the float type of the first weights among `modules`."""
    tensors = (t for m in modules if m is not None for t in (*m.parameters(), *m.buffers()))
    first = next((t for t in tensors if t.is_floating_point()), torch.empty(0, device="cpu"))
    return torch.empty(0, dtype=first.dtype, device=first.device)  # `first` may be lazy.
