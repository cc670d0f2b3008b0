"""The newest periods, the way back to the start of each, and what arrives for them out of order.

Repeated rows are left out. For late events and labels, the model goes back to their period.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, count, pairwise, takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug.adapters.step.model import FIRST, TARGET, StepModel, whole_rows
from tgplug.core import HistoryModel, State
from tgplug.core.contract import PARTIAL
from tgplug.errors import EventError, LateEventError, ModelError
from tgplug.graph import History
from tgplug.graph.events import (
    WEIGHT,
    Events,
    already_in,
    checked_rows,
    in_time_order,
    refuse_rows,
    require_alike,
    row_kinds,
)
from tgplug.graph.ragged import where_set
from tgplug.online.train.loop import history_alone
from tgplug.storage import prefixed, section
from tgplug.storage.migrations import with_older_periods

_MOST_PERIODS = 64  # What came before them is observed again in one piece.
LOOKBACK = 2
"""How many periods before the support set the reducer looks at."""

_CLAMPED = "clamped"
"""The attribute [E, 2] that says by how much an event's time was moved, and what it was."""
_FEW_ROWS = 2  # So few rows may equal the history's last ones by chance.
_UNLIKELY = 0.05
_INSTEAD = 'Pass late="clamp" (--late clamp) to take them at the newest time, or late="drop".'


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


class Arrival(NamedTuple):
    """The `events` to take, the counts of `UpdateReport`, and the `e_id`s that they replace."""

    events: Events
    late: int = 0
    known: int = 0
    replaced: Tensor = torch.zeros(0, dtype=torch.long, device="cpu")


class Overlap:
    """Events beside those that the history holds for their span of time.

    Attributes:
        rows: The events, which are in time order, with all their values in `msg`.
        held: Likewise the history's, at the times with which they were sent.
        known: [rows] Which of the rows are held. One that is held n times marks at most n.
        missing: [held] Which of the held events are not among the rows.
        e_id: [held] Where those are in the history.
    """

    def __init__(self, events: Events, history: History) -> None:
        first = int(history.bound(events.t[:1]))
        tail = as_sent(history.events[first:])
        inside = where_set((tail.t >= events.t[0]) & (tail.t <= events.t[-1]))
        inside = inside[tail.t[inside].argsort(stable=True)]
        self.rows = _with_values(events)
        self.held = _with_values(tail[inside])
        self.known = already_in(self.rows, self.held)
        self.missing = ~already_in(self.held, self.rows)
        self.e_id = first + inside


def settle(model: HistoryModel, data: TemporalData | Events, policy: str) -> Arrival:
    """The events that `model` admits under `policy`, a value of `late` or `"replace"`."""
    newest = model.newest()
    history = model.history
    if policy == "refuse" or newest is None or (policy != "drop" and not len(history)):
        return Arrival(model.validate(data))
    rows = in_time_order(history.conform(checked_rows(data)))
    if not len(rows):
        return Arrival(rows)
    overlap = Overlap(rows, history)
    late = rows.t < newest
    known = overlap.known if policy == "replace" or late.any() else _sent_twice(overlap)
    if policy == "drop":
        taken = model.validate(rows[~known & ~late])
        return Arrival(taken, int(late.sum()), int((known & ~late).sum()))
    counts = int((late & ~known).sum()), int(known.sum())
    rows = rows[~known]
    clamped = model.validate(replace(rows, t=rows.t.maximum(newest)))
    if policy == "merge":
        return Arrival(rows, *counts)
    if policy == "replace":
        return Arrival(rows, *counts, overlap.e_id[overlap.missing])
    if counts[0]:
        moved = torch.stack([(clamped.t - rows.t).double(), rows.t.double()], dim=1)
        clamped = replace(clamped, attributes={**clamped.attributes, _CLAMPED: moved})
    return Arrival(clamped, *counts)


def as_sent(events: Events) -> Events:
    """`events` with the times that they had before any was clamped, and so in no order."""
    if _CLAMPED not in events.attributes:
        return events
    shift, own = events.attributes[_CLAMPED].unbind(1)
    # Each way is exact for its type of time.
    t = own.where(shift > 0, events.t) if events.t.is_floating_point() else events.t - shift.long()
    return replace(events, t=t)


def chance_of_twins(found: int, among: int, *samples: Events) -> float:
    """How likely it is that `found` or more of `among` rows equal another row by accident.

    The rate of accidents is the highest share of rows with a twin inside one of the `samples`.
    """
    from scipy.special import bdtrc

    sizes = (np.bincount(row_kinds(sample)) for sample in samples if len(sample))
    rate = max(size[size > 1].sum() / size.sum() for size in sizes)
    return float(bdtrc(found - 1, among, rate))


def _sent_twice(overlap: Overlap) -> Tensor:
    """Which known rows were sent before, where none is late, as happens with whole dates.

    A row can also truly occur twice in a day. That is believed of a table that goes on with the
    history's last day, if no more of its rows match than the twins within either one explain.
    """
    known = overlap.known
    held = overlap.held
    is_a_day = len(held.src.unique()) > _FEW_ROWS  # Or else it is one basket or one message.
    if not (is_a_day and known.any() and overlap.missing.any()):
        return known
    rows = overlap.rows[overlap.rows.t == held.t[-1]]
    found = int(known.sum())
    if found == len(rows):
        return known
    is_last = (overlap.rows.src == held.src[-1]) & (overlap.rows.dst == held.dst[-1])
    for length in reversed((where_set(known.cumprod(0).bool() & is_last) + 1).tolist()):
        if length > _FEW_ROWS and torch.equal(rows[:length].nodes, held[-length:].nodes):
            return torch.arange(len(known), device=known.device) < length
    is_accident = chance_of_twins(found, len(rows), rows, held) >= _UNLIKELY
    return torch.zeros_like(known) if is_accident else known


def _with_values(events: Events) -> Events:
    ones = torch.ones_like(events.src)
    others = events.attributes.get(WEIGHT, ones), events.attributes.get("edge_type", ones - 1)
    values = torch.column_stack([part.float() for part in (events.msg, *others)])
    return Events(events.src, events.dst, events.t, values)


class Merge:
    """Goes back to the first period that `arrival` changes, and observes the periods again.

    Attributes:
        late: The events that join periods of the past.
        on_time: The others, which are left for an update.
        depth: How many of the history's newest events `run` takes back.
    """

    def __init__(self, model: HistoryModel, window: Window, arrival: Arrival) -> None:
        history = model.history
        self.model = model
        self.window = window
        self.replaced = arrival.replaced.to(model.device)
        late = self._number_of_late(arrival.events) if arrival.late or len(self.replaced) else 0
        self.late = arrival.events[:late]
        self.on_time = arrival.events[late:]
        self.depth = 0
        if not late and not len(self.replaced):
            return
        if history.forgotten and late and self.late.t[0] <= history["t"][0]:
            raise LateEventError(
                "Some events are older than all that max_history has kept, so they cannot be told "
                f"from repeats. {_INSTEAD}"
            )
        self.cuts = window.cuts(model) + [len(history)] * bool(window.waiting)
        self._first_rewindable = len(self.cuts) - 1 - len(window.snapshots) - bool(window.waiting)
        self.period_of_late = self._periods_of(self.late.t)
        changed = self.period_of_late[:1].tolist()
        if len(self.replaced):
            changed.append(bisect_right(self.cuts, int(self.replaced.min())) - 1)
        self.first = self._reachable(min(changed))
        self.depth = len(history) - self.cuts[self.first]

    def periods(self) -> list[Events]:
        """What those events become, by period. Any that wait for training are the last one."""
        return [self._merged(period) for period in range(self.first, len(self.cuts) - 1)]

    def run(self, kept: int) -> Window:
        """Gives the new window, of `kept` periods. The caller undoes a failure."""
        periods = self.periods()
        waiting = periods.pop() if self.window.waiting else self.late[:0]
        return self._go_back(len(periods)).observing(self.model, periods, waiting, kept)

    def _number_of_late(self, events: Events) -> int:
        history = self.model.history
        if not len(history):
            return 0
        newest = history["t"][-1]
        late = int((events.t <= newest if len(self.replaced) else events.t < newest).sum())
        # Another store's file for the same day also ends a little later than the first one did.
        return len(events) if 4 * late >= 3 * len(events) else late

    def _periods_of(self, t: Tensor) -> Tensor:
        """Between two periods a time joins the later one, unless no time reaches into that."""
        times = self.model.history["t"].to(t.dtype)
        cuts = torch.tensor(self.cuts, device=t.device)
        ending_after = torch.searchsorted(times[cuts[1:] - 1], t.contiguous())
        last_begun = torch.searchsorted(times[cuts[:-1]], t[-1:], right=True) - 1
        return ending_after.minimum(last_begun).clamp(min=0)

    def _reachable(self, period: int) -> int:
        """The newest period up to `period` to whose start the model can go back."""
        if period >= self._first_rewindable or history_alone(self.model):
            return period
        model = self.model
        if model.history.forgotten or self.window.follows_unlogged_past or not model.can_reset:
            reach = len(model.history) - self.cuts[self._first_rewindable]
            raise LateEventError(
                f"The model's state can go back {reach:,} events, and some of these are older. It "
                f"cannot be built anew, since the history lacks its oldest events. {_INSTEAD}"
            )
        return 0

    def _go_back(self, periods: int) -> Window:
        """Take the model back by the waiting events and `periods`, and give the window of then."""
        model = self.model
        window = self.window
        end = model.history.total - self.depth
        if self.first >= self._first_rewindable:
            window.rewind_waiting(model)
            window.rewind(model, periods)
        elif state := history_alone(model):
            start = {"history/start": torch.tensor(end, device="cpu")}
            model.restore(state | start)
        else:
            model.reset()
        sizes = tuple(last - first for first, last in pairwise(self.cuts[: self.first + 1]))
        snapshots = window.snapshots[: max(len(window.snapshots) - periods, 0)]
        return replace(
            window, sizes=sizes, snapshots=snapshots, end=end, waiting=0, waiting_snapshot={}
        )

    def _merged(self, period: int) -> Events:
        e_id = torch.arange(*self.cuts[period : period + 2], device=self.model.device)
        staying = self.model.history.events[e_id[~torch.isin(e_id, self.replaced)]]
        joining = self.late[self.period_of_late == period]
        return in_time_order(Events.cat([staying, joining])) if len(self.late) else staying


class LateLabels:
    """The events of `data` are in the history of `model`, and their attributes are new.

    Attributes:
        recent: The events that the state can go back over, with the new attributes.
        rows: Where the labelled events are among them.
    """

    def __init__(self, model: HistoryModel, window: Window, data: TemporalData | Events) -> None:
        if not isinstance(model, StepModel):
            raise ModelError("Only a model from from_step has labels to learn. Call update.")
        self.model = model
        self.window = window
        labelled = whole_rows(data).to(model.device)
        history = model.history
        self.recent = Events.cat([history.events[len(history) - window.depth - window.waiting :]])
        self.rows = self._find(labelled)
        if len(labelled) and not labelled.attributes:
            raise EventError("The events have no labels. Pass them as `y`.")
        for name, values in labelled.attributes.items():
            if name not in self.recent.attributes:
                raise EventError(
                    f"The history has no `{name}`. Give events one when they arrive, with NaN for "
                    "a label that is not known yet."
                )
            column = self.recent.attributes[name]
            require_alike(name, values, column)
            column[self.rows] = values.to(column.dtype)

    def present(self) -> State:
        """A snapshot of the model as it is, but with the labels in its history."""
        columns = {f"history/attributes/{n}": v for n, v in self.recent.attributes.items()}
        return self.model.snapshot(self.recent.nodes, len(self.recent)) | columns

    def go_back(self) -> tuple[Window, Events]:
        """To the first period that has labels. Gives the window of then, and what follows it."""
        window = self.window
        sizes = window.rewindable_sizes
        starts = np.cumsum([0, *sizes]).tolist()
        period = bisect_right(starts, int(self.rows.min())) - 1
        undone = len(sizes) - period
        window.rewind_waiting(self.model)
        window.rewind(self.model, undone)
        place = torch.arange(len(self.recent), device=self.model.device)
        marks = {
            TARGET: torch.isin(place, self.rows),
            FIRST: torch.isin(place, place.new_tensor(starts)),
        }
        events = replace(self.recent, attributes={**self.recent.attributes, **marks})
        sizes = window.sizes[: len(window.sizes) - undone]
        earlier = Window(sizes, window.snapshots[:period], self.model.history.total)
        return earlier, events[starts[period] :]

    def _find(self, labelled: Events) -> Tensor:
        """By ends and time, and by `msg` if it is given. Equal rows are matched in their order."""
        held = replace(as_sent(self.recent), attributes={})
        if not labelled.msg.size(1) or not len(held):
            held = replace(held, msg=labelled.msg.new_zeros(len(held), labelled.msg.size(1)))
        else:
            labelled = self.model.history.conform(labelled)
        kinds = row_kinds(Events.cat([held, replace(labelled, attributes={})]))
        places: dict[int, list[int]] = {}
        for row in reversed(range(len(held))):
            places.setdefault(kinds[row], []).append(row)
        found = [places[kind].pop() if places.get(kind) else -1 for kind in kinds[len(held) :]]
        rows = torch.tensor(found, dtype=torch.long, device=self.model.device)
        if len(held) < self.model.history.total:
            is_old = labelled.t <= (held.t[0] if len(held) else self.model.history["t"][-1])
            rule = (
                f"the state can go back only {len(self.window.snapshots)} periods. Set label_delay "
                "to the number of periods that labels take, before their events arrive"
            )
            refuse_rows(is_old & (rows < 0), labelled.t, "t", rule, LateEventError)
        rule = "the history has no such event. Pass it to `update` or `observe` first"
        refuse_rows(rows < 0, labelled.t, "t", rule)
        return rows
