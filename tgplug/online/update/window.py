"""The newest periods, and the way back to the start of each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, count, pairwise, takewhile

import torch
from torch import Tensor

from tgplug.core import HistoryModel, State
from tgplug.core.contract import PARTIAL
from tgplug.graph.events import Events
from tgplug.storage import prefixed, section
from tgplug.storage.migrations import with_older_periods

_MOST_PERIODS = 64  # What came before them is observed again in one piece.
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
    follows_unlogged_past: bool = False
    """Whether the model came with a state whose events the history lacks."""

    def of(self, model: HistoryModel, support: int) -> Window:
        """This window within `support` periods, or an empty one if `model` was moved without it."""
        if self.end + self.waiting != model.history.total:
            return Window(end=model.history.total)
        if not model.history.total:
            return Window(follows_unlogged_past=model.newest() is not None)
        return self.within(support)

    def with_period(self, size: int, snapshot: State, support: int) -> Window:
        """The window that ends with one more period, which includes any waiting events."""
        longer = Window((*self.sizes, size), (*self.snapshots, snapshot), self.end + size)
        longer = replace(longer, follows_unlogged_past=self.follows_unlogged_past)
        return longer.within(support)

    def observing(
        self, model: HistoryModel, periods: Sequence[Events], waiting: Events, support: int
    ) -> Window:
        """Append `periods` and then the `waiting` events to `model`, and give the window after."""
        window = self
        for period in filter(len, periods):
            window = window.with_period(len(period), model.snapshot(period.nodes), support)
            model.append(period)
        if len(waiting):
            start = model.snapshot(waiting.nodes)
            window = replace(window, waiting=len(waiting), waiting_snapshot=start)
            model.append(waiting)
        return window

    def within(self, support: int) -> Window:
        snapshots = self.snapshots[max(len(self.snapshots) - support + 1, 0) :]
        sizes = self.sizes[-max(_MOST_PERIODS, support - 1 + LOOKBACK) :]
        return replace(self, sizes=sizes, snapshots=snapshots)

    def cuts(self, model: HistoryModel) -> list[int]:
        """The `e_id` at which each period starts, and last the one at which they all end."""
        end = len(model.history) - self.waiting
        starts = (max(end - size, 0) for size in accumulate(reversed(self.sizes)))
        return sorted({0, *starts, end})

    def needed(self, support: int) -> int:
        """How many of the newest events the next update reads or takes back."""
        periods = max(len(self.snapshots), support - 1 + LOOKBACK)
        return sum(self.sizes[-periods:]) + self.waiting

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
        return sum(self.rewindable_sizes)

    @property
    def rewindable_sizes(self) -> tuple[int, ...]:
        return self.sizes[len(self.sizes) - len(self.snapshots) :]

    def periods(self, model: HistoryModel) -> list[Events]:
        """Those of the next support set, as copies, since going back overwrites the history."""
        events = Events.cat([model.history.events[len(model.history) - self.depth :]])
        cuts = accumulate(self.rewindable_sizes, initial=0)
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
        state["follows_unlogged_past"] = torch.tensor(self.follows_unlogged_past, device="cpu")
        return state | prefixed("waiting_mark", self.waiting_snapshot)

    @staticmethod
    def from_state(state: Mapping[str, Tensor]) -> Window:
        *sizes, end = state["sizes"].tolist()
        if "follows_unlogged_past" not in state:
            sizes = with_older_periods(sizes, end, _MOST_PERIODS)
        snapshots = takewhile(bool, (section(str(index), state) for index in count()))
        # Format 1 does not say that they are partial.
        flag = {PARTIAL: torch.tensor(True, device="cpu")}
        return Window(
            tuple(sizes),
            tuple(snapshot | flag for snapshot in snapshots),
            end,
            int(state.get("waiting", 0)),
            section("waiting_mark", state),
            bool(state.get("follows_unlogged_past", False)),
        )
