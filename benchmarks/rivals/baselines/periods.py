"""What the baselines that carry tensors from one period to the next share."""

import torch
from torch import Tensor

from benchmarks.rivals.baselines.graphs import IdModel
from tgplug.core import TemporalState
from tgplug.graph import Events

Period = dict[str, Tensor]
"""What came before a period, and under `start` the number of its first event."""


class PeriodModel(IdModel):
    """A period is one call of `observe`."""

    looks_back = False

    def __init__(self, num_nodes: int) -> None:
        super().__init__(num_nodes)
        self.stored = Stored(self)
        self.add_state("stored", self.stored)

    def blank(self) -> Period:
        """The tensors before any event."""
        raise NotImplementedError

    def carried(self, period: Period, end: int) -> Period:
        """The tensors that `period` hands on, if it ends before event `end`."""
        raise NotImplementedError

    def period(self, seen: int) -> Period:
        """The one that holds the last of the first `seen` events."""
        previous, newest = self.stored.periods
        return newest if seen > newest["start"] else previous


class Stored(TemporalState):
    """The last two periods. The older answers a query at the very time when the newest began."""

    def __init__(self, model: PeriodModel) -> None:
        self.model = model
        self.reset()

    def append(self, events: Events) -> None:
        t, newest = self.model.history.events.t, self.periods[1]
        start = len(t) - len(events)
        if not start or t[start] > t[start - 1]:
            carried = self.model.carried(newest, start)
            self.periods = newest, carried | {"start": torch.tensor(start)}

    def snapshot(self, nodes: Tensor | None = None) -> dict[str, Tensor]:
        return {f"{k}{age}": v for age in (0, 1) for k, v in self.periods[age].items()}

    def restore(self, state: dict[str, Tensor], *, partial: bool = False) -> None:
        self.periods = tuple({k: state[f"{k}{age}"] for k in self.periods[0]} for age in (0, 1))

    def reset(self) -> None:
        blank = self.model.blank() | {"start": torch.tensor(0)}
        self.periods = blank, blank

    def truncate(self, count: int) -> None:
        self.periods = tuple(p | {"start": p["start"] - count} for p in self.periods)
