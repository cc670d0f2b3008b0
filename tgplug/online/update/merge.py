"""Rewrites the newest part of a model's past, so that late events stand at their own times."""

from bisect import bisect_right
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from tgplug.core import HistoryModel, State
from tgplug.core.contract import PARTIAL
from tgplug.errors import LateEventError
from tgplug.graph.events import Events, in_time_order
from tgplug.online.update.arrival import Arrival
from tgplug.online.update.window import Window

_INSTEAD = 'Pass late="clamp" (--late clamp) to take them at the newest time, or late="drop".'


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
        self.period_of_late = self._periods_of(self.late.t)
        changed = self.period_of_late[:1].tolist()
        changed += [
            bisect_right(self.cuts, e_id) - 1 for e_id in self.replaced.sort()[0][:1].tolist()
        ]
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
        if period >= self._first_with_snapshot or history_alone(self.model):
            return period
        if (
            self.model.history.forgotten
            or self.window.follows_unlogged_past
            or not self.model.can_reset
        ):
            reach = len(self.model.history) - self.cuts[self._first_with_snapshot]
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
        if self.first >= self._first_with_snapshot:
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

    @property
    def _first_with_snapshot(self) -> int:
        return len(self.cuts) - 1 - len(self.window.snapshots) - bool(self.window.waiting)


def history_alone(model: HistoryModel) -> State | None:
    """A partial snapshot that holds for any events, if the history is all the model's state."""
    state = model.snapshot(model.history["src"][:0])
    return state if all(name == PARTIAL or name.startswith("history/") for name in state) else None
