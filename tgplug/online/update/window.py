"""The newest periods, the way back to the start of each, and the events that come too late."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, count, pairwise, takewhile
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug.core import HistoryModel, State
from tgplug.core.contract import PARTIAL
from tgplug.graph.events import Events, already_in, checked_rows
from tgplug.storage import prefixed, section

FEW_ROWS = 2
"""So few rows may equal the history's last ones by chance."""


class Arrival(NamedTuple):
    """The `events` to take, and the counts of `UpdateReport`."""

    events: Events
    late: int = 0
    known: int = 0


def settle_late(model: HistoryModel, data: TemporalData | Events, policy: str) -> Arrival:
    """The events that `model` admits under `policy`."""
    newest = model.newest()
    if policy == "refuse" or newest is None:
        return Arrival(model.validate(data))
    rows = model.history.conform(checked_rows(data))
    late = rows.t < newest
    known = already_in(rows, model.history.events)
    if not late.any():
        known = _overlap_at_one_time(rows, known, model.history.events)
    if policy == "drop":
        known, taken = known & ~late, rows[~known & ~late]
    else:
        late, taken = late & ~known, replace(rows, t=rows.t.maximum(newest))[~known]
    return Arrival(model.validate(taken), int(late.sum()), int(known.sum()))


def _overlap_at_one_time(rows: Events, known: Tensor, log: Events) -> Tensor:
    """Which `known` rows were sent twice, where none is late, as happens with whole dates.

    A pair can also occur twice in a day. So the rows must hold all the events of the log's last
    time, or begin as the log ends.
    """
    if not known.any():
        return known
    last = log[int(torch.searchsorted(log.t, log.t[-1])) :]
    if int(known.sum()) == len(last):
        return known
    ends_alike = known.cumprod(0).bool() & (rows.src == last.src[-1]) & (rows.dst == last.dst[-1])
    for length in reversed((ends_alike.nonzero().flatten() + 1).tolist()):
        if length > FEW_ROWS and torch.equal(rows[:length].nodes, last[-length:].nodes):
            return torch.arange(len(rows), device=known.device) < length
    return torch.zeros_like(known)


_LEAST_PERIODS = 2  # Trained weights are also tested on the period before their own.
LOOKBACK = 2
"""How many periods before the support set the reducer looks at."""


@dataclass(frozen=True)
class Window:
    """Oldest first: the last periods' `sizes`, and `snapshots` at the starts of the very last."""

    sizes: tuple[int, ...] = ()
    snapshots: tuple[State, ...] = ()
    end: int = 0
    """The history's total length after the last period."""
    waiting: int = 0
    """How many newer events are too few for a period. `waiting_snapshot` is at their start."""
    waiting_snapshot: State = field(default_factory=dict)

    def of(self, model: HistoryModel, support: int) -> Window:
        """This window within `support` periods, or an empty one if `model` was moved without it."""
        if self.end + self.waiting != model.history.total:
            return Window(end=model.history.total)
        return self.within(max(support, _LEAST_PERIODS))

    def with_period(self, size: int, snapshot: State, support: int) -> Window:
        """The window that ends with one more period, which includes any waiting events."""
        return Window((*self.sizes, size), (*self.snapshots, snapshot), self.end + size).within(
            max(support, _LEAST_PERIODS)
        )

    def within(self, support: int) -> Window:
        snapshots = self.snapshots[max(len(self.snapshots) - support + 1, 0) :]
        return replace(self, sizes=self.sizes[-(support - 1 + LOOKBACK) :], snapshots=snapshots)

    def with_waiting(self, model: HistoryModel, new: Events) -> Events:
        """All events since the last period: the waiting ones and `new`."""
        return Events.cat([model.history.events[-self.waiting :], new]) if self.waiting else new

    def rewind_waiting(self, model: HistoryModel) -> None:
        """Take `model` back to the end of the last period."""
        if self.waiting:
            model.restore(self.waiting_snapshot)

    def rewind(self, model: HistoryModel, periods: int) -> None:
        """Take `model` back from there to the start of so many `periods`."""
        for snapshot in reversed(self.snapshots[len(self.snapshots) - periods :]):
            model.restore(snapshot)

    @property
    def depth(self) -> int:
        """How many observed events belong to the next support set."""
        return sum(self._rewindable_sizes)

    @property
    def _rewindable_sizes(self) -> tuple[int, ...]:
        return self.sizes[len(self.sizes) - len(self.snapshots) :]

    def events(self, model: HistoryModel) -> Events:
        """The observed events that belong to the next support set."""
        return model.history.events[len(model.history) - self.depth :]

    def periods(self, model: HistoryModel) -> list[Events]:
        """Those events by period, as copies, since going back overwrites the history's rows."""
        events, cuts = (
            Events.cat([self.events(model)]),
            accumulate(self._rewindable_sizes, initial=0),
        )
        return [events[first:end] for first, end in pairwise(cuts)]

    def lookback(self, model: HistoryModel, new: Events) -> Events:
        """The periods before the support set. An adopted history's count as the size of `new`."""
        known = self.sizes[: len(self.sizes) - len(self.snapshots)][-LOOKBACK:]
        size = sum(known) + (LOOKBACK - len(known)) * len(new)
        end = len(model.history) - self.depth
        return model.history.events[max(end - size, 0) : end]

    def to_state(self) -> State:
        state = {"sizes": torch.tensor([*self.sizes, self.end], device="cpu")}
        for index, snapshot in enumerate(self.snapshots):
            state |= prefixed(str(index), snapshot)
        if self.waiting:
            state["waiting"] = torch.tensor(self.waiting, device="cpu")
        return state | prefixed("waiting_mark", self.waiting_snapshot)

    @staticmethod
    def from_state(state: Mapping[str, Tensor]) -> Window:
        *sizes, end = state["sizes"].tolist()
        snapshots = takewhile(bool, (section(str(index), state) for index in count()))
        # Format 1 does not say that they are partial.
        flag = {PARTIAL: torch.tensor(True, device="cpu")}
        waiting = int(state.get("waiting", 0)), section("waiting_mark", state)
        return Window(tuple(sizes), tuple(snapshot | flag for snapshot in snapshots), end, *waiting)
