"""Labels: the user's own as columns of a head, and those that a strategy keeps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tgplug.core import State
from tgplug.errors import EventError
from tgplug.graph.events import just_after
from tgplug.graph.ragged import pair_key, where_set

Label = str | int
# Where the built-in strategies may keep labels in their state, the fullest table first.
TABLES = ("labels/", "training/labels/", "classes/", "kept/", "kept/val_")
_NOTHING = torch.zeros(0, dtype=torch.long, device="cpu")


def encode_labels(
    labels: Any, rows: int, classes: Sequence[Label], device: torch.device
) -> tuple[Tensor, list[Label]]:
    """Each label's column [rows], -1 for none, and `classes` followed by the new ones, sorted."""
    values = np.asarray(labels.numpy(force=True) if isinstance(labels, Tensor) else labels, object)
    if values.shape != (rows,):
        raise EventError(f"There are {rows} nodes, but the labels have shape {list(values.shape)}.")
    try:
        codes, distinct = pd.factorize(values)
    except TypeError as error:
        raise EventError("Each label must be one string or one integer.") from error
    found = [_plain(value) for value in distinct]
    new = sorted(set(found) - set(classes), key=lambda label: (isinstance(label, str), label))
    column = {label: index for index, label in enumerate([*classes, *new])}
    # The last entry answers for the code -1.
    columns = np.array([*(column[label] for label in found), -1], dtype=np.int64)
    return torch.from_numpy(columns[codes]).to(device), list(column)


def _plain(value: Any) -> Label:
    value = value.item() if isinstance(value, Tensor | np.generic) else value
    if isinstance(value, str):
        return str(value)
    # Whole floats are what integers become in a column that also holds NaN.
    if isinstance(value, Integral) or (isinstance(value, Real) and float(value).is_integer()):
        return int(value)  # type: ignore[call-overload]
    raise EventError(f"A label must be a string or an integer, or None for no label: {value!r}.")


@dataclass(frozen=True)
class KnownLabels:
    """Nodes [L] and their classes [L]. With times [L], each holds until the node's next."""

    nodes: Tensor = _NOTHING
    y: Tensor = _NOTHING
    t: Tensor | None = None

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, rows: Tensor | slice) -> KnownLabels:
        return KnownLabels(self.nodes[rows], self.y[rows], None if self.t is None else self.t[rows])

    @staticmethod
    def from_state(state: State, prefix: str = "labels/") -> KnownLabels:
        """What `to_state` wrote, or else no labels."""
        names = (prefix + column for column in ("nodes", "y", "t"))
        return KnownLabels(*(state[name] for name in names if name in state))

    def to_state(self, prefix: str = "labels/") -> State:
        columns = {"nodes": self.nodes, "y": self.y, "t": self.t}
        return {prefix + name: v.clone() for name, v in columns.items() if v is not None}

    def after(self, earlier: KnownLabels) -> KnownLabels:
        """`earlier`, followed by these."""
        if not earlier or not self:
            return earlier or self
        times = [t for t in (earlier.t, self.t) if t is not None]
        if len(times) == 1:
            raise EventError("Some labels have times and some have none. Give all a time, or none.")
        t = torch.cat(_same_dtype(*times)) if times else None
        nodes = torch.cat([earlier.nodes, self.nodes])
        return KnownLabels(nodes, torch.cat([earlier.y, self.y]), t)

    def distinct(self) -> KnownLabels:
        """Without the rows that repeat an earlier row's node and time."""
        keys, order = self._sorted
        return self[order[keys.diff(prepend=keys.new_full((1,), -1)) != 0].sort().values]

    def few(self, most: int) -> KnownLabels:
        """Up to `most`, evenly spaced."""
        return self[:: -(-len(self) // most)]

    def without(self, nodes: Tensor) -> KnownLabels:
        return self[where_set(~torch.isin(self.nodes, nodes))]

    def without_contradicted(self, later: KnownLabels) -> KnownLabels:
        """Without the rows for whose node and time `later` has another class."""
        both = later.after(self)
        _, group = pair_key(both.nodes, both._times[1]).unique(return_inverse=True)
        newest = both.y.new_full((len(both),), -1).index_put((group[len(self) :],), later.y)
        opposed = newest[group[: len(self)]]
        return self[where_set((opposed < 0) | (opposed == self.y))]

    def conflict(self) -> tuple[int, int, int] | None:
        """A node that has two classes at once, and those two, if there is one."""
        keys, order = self._sorted
        clashes = where_set((keys.diff() == 0) & (self.y[order].diff() != 0))
        if not len(clashes):
            return None
        first, second = order[clashes[0] :][:2]
        return int(self.nodes[first]), int(self.y[first]), int(self.y[second])

    def now(self, graph_now: Tensor) -> Tensor:
        """[1] the first time after every label, or `graph_now` [1] if that is later."""
        if self.t is None or not len(self):
            return graph_now
        return torch.maximum(*_same_dtype(just_after(self.t.max().view(1)), graph_now))

    def moment(self, t: Tensor | None, *, inclusive: bool) -> Tensor:
        """How many of the labels' distinct times are before each of `t`, or at it too."""
        if self.t is None or t is None:
            return self.nodes.new_full((1,), 2**31)
        times, t = _same_dtype(self._times[0], t)
        return torch.searchsorted(times, t.contiguous(), right=inclusive)

    def at(self, nodes: Tensor, moment: Tensor) -> Tensor:
        """The class of each of `nodes` [M] at a `moment` [M or 1], or -1 if it had none."""
        if not len(self):
            return torch.full_like(nodes, -1)
        if self.t is None:
            return self._table[nodes.clamp(max=len(self._table) - 1)]
        keys, order = self._sorted
        place = torch.searchsorted(keys, pair_key(nodes, moment)) - 1
        row = order[place]
        return self.y[row].where((place >= 0) & (self.nodes[row] == nodes), -1)

    @cached_property
    def _table(self) -> Tensor:
        return self.y.new_full((int(self.nodes.max()) + 2,), -1).index_put((self.nodes,), self.y)

    @cached_property
    def _times(self) -> tuple[Tensor, Tensor]:
        t = torch.zeros_like(self.nodes) if self.t is None else self.t
        return t.unique(return_inverse=True)

    @cached_property
    def _sorted(self) -> tuple[Tensor, Tensor]:
        return pair_key(self.nodes, self._times[1]).sort(stable=True)


def kept_labels(state: State) -> KnownLabels:
    """The fullest table of labels in the `state` of a built-in strategy."""
    return next(filter(None, (KnownLabels.from_state(state, t) for t in TABLES)), KnownLabels())


def thinned(state: State, keep: Callable[[KnownLabels], KnownLabels]) -> State:
    """That `state`, with only what `keep` leaves of each table."""
    for table in TABLES:
        if known := KnownLabels.from_state(state, table):
            state = state | keep(known).to_state(table)
    return state


def _same_dtype(first: Tensor, second: Tensor) -> list[Tensor]:
    return [first, second] if first.dtype == second.dtype else [first.double(), second.double()]
