"""Checked events, their periods and their clock. All ids, times and features enter here."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import os
import re
import warnings
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug._common import require_count, require_number
from tgplug.errors import EventError, SettingError
from tgplug.graph.ragged import where_set

WEIGHT = "weight"
_NEEDED = ("src", "dst", "t")
# `TemporalDataLoader` adds the last two to its batches. They describe no event.
_NOT_ATTRIBUTES = (*_NEEDED, "msg", "n_id", "neg_dst")


@dataclass(frozen=True)
class Events:
    """Valid events in time order.

    Attributes:
        src: Source ids [E], int64.
        dst: Destination ids [E], int64.
        t: Times [E], int64 or float64.
        msg: Features [E, F].
        attributes: Any other per-event tensors [E, ...] by name, such as `edge_type`.

    Example:
        >>> src, dst, t = torch.tensor([[0, 0], [2, 3], [10, 20]])
        >>> Events(src, dst, t, torch.zeros(2, 0))[1:].nodes
        tensor([0, 3])
    """

    src: Tensor
    dst: Tensor
    t: Tensor
    msg: Tensor
    attributes: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return self.src.size(0)

    def __getitem__(self, rows: slice | Tensor) -> Events:
        if isinstance(rows, Tensor) and rows.dtype == torch.bool:
            rows = where_set(rows)
        return self._map(lambda values: values[rows])

    @property
    def nodes(self) -> Tensor:
        """Both ends of every event [2E]."""
        return torch.cat([self.src, self.dst])

    @property
    def weight(self) -> Tensor | None:
        """How much each event [E] counts as a target, if given. At 0 or less it is only history."""
        return self.attributes.get(WEIGHT)

    @property
    def num_nodes(self) -> int:
        return int(self.nodes.max()) + 1 if len(self) else 0

    def picked(self, names: Collection[str]) -> dict[str, Tensor]:
        """The attributes that are among `names`."""
        return {name: values for name, values in self.attributes.items() if name in names}

    def to(self, device: torch.device) -> Events:
        return self._map(lambda values: values.to(device))

    def _map(self, change: Callable[[Tensor], Tensor]) -> Events:
        attributes = {name: change(values) for name, values in self.attributes.items()}
        src, dst, t, msg = map(change, (self.src, self.dst, self.t, self.msg))
        return Events(src, dst, t, msg, attributes)

    def fingerprint(self, *, attributes: bool = False) -> str:
        """Equal for equal events, wherever they were read from."""
        digest = hashlib.sha256()
        others = [v.double() for _, v in sorted(self.attributes.items())] if attributes else []
        for field in (self.src, self.dst, self.t, self.msg.float(), *others):
            digest.update(field.cpu().numpy().tobytes())
        return digest.hexdigest()

    def to_pyg(self) -> TemporalData:
        return TemporalData(src=self.src, dst=self.dst, t=self.t, msg=self.msg, **self.attributes)

    @staticmethod
    def cat(parts: Sequence[Events]) -> Events:
        fields = zip(*((part.src, part.dst, part.t, part.msg) for part in parts), strict=True)
        src, dst, t, msg = (torch.cat(field) for field in fields)
        attributes = {}
        for name, like in {k: v for part in parts for k, v in part.attributes.items()}.items():
            attributes[name] = torch.cat([part._or_blank(name, like) for part in parts])
        return Events(src, dst, t, msg, attributes)

    def _or_blank(self, name: str, like: Tensor) -> Tensor:
        return self.attributes[name] if name in self.attributes else blank(name, like, len(self))


def as_events(data: TemporalData | Events) -> Events:
    """Check `data` and sort it by time, keeping the order of equal times."""
    return data if isinstance(data, Events) else in_time_order(checked_rows(data))


def checked_rows(data: TemporalData | Events) -> Events:
    """Check `data`, and leave its rows in the order given."""
    if isinstance(data, Events):
        return data
    _refuse_unread(data)
    for field in _NEEDED:
        if getattr(data, field, None) is None:
            raise EventError(
                f"The events ({type(data).__name__}) have no `{field}`. "
                "Pass TemporalData(src=..., dst=..., t=...)."
            )
    src = as_ids(data.src, "src")
    dst = as_ids(data.dst, "dst")
    t = as_times(data.t)
    for field, value in (("src", src), ("dst", dst), ("t", t)):
        if value.dim() != 1:
            raise EventError(f"`{field}` must have one dimension, not shape {list(value.shape)}.")
    given = getattr(data, "msg", None)
    msg = src.new_zeros(len(src), 0).float() if given is None else as_features(given, "msg")
    for field, value in (("dst", dst), ("t", t), ("msg", msg)):
        if len(value) != len(src):
            raise EventError(f"`{field}` has {len(value)} rows, but `src` has {len(src)}.")
    return Events(src, dst, t, msg, _attributes(data, len(src))).to(src.device)


def in_time_order(events: Events) -> Events:
    if bool((events.t[1:] >= events.t[:-1]).all()):
        return events
    return events[events.t.argsort(stable=True)]


def already_in(events: Events, log: Events) -> Tensor:
    """Which of `events` [E] are in `log`, with equal ends, time and features.

    A row that `log` holds n times marks at most n of `events`. `log` is in time order, and
    `events` are conformed to it.
    """
    if not len(events) or not len(log):
        return torch.zeros_like(events.src, dtype=torch.bool)
    first = torch.searchsorted(log.t, events.t.min().to(log.t.dtype))
    last = torch.searchsorted(log.t, events.t.max().to(log.t.dtype), right=True)
    if first == last:
        return torch.zeros_like(events.src, dtype=torch.bool)
    both = Events.cat([events, log[int(first) : int(last)]])
    kinds = row_kinds(both)
    own = kinds[: len(events)]
    held = np.bincount(kinds[len(events) :], minlength=len(both))
    order = own.argsort(kind="stable")
    earlier_twins = np.empty_like(own)
    earlier_twins[order] = np.arange(len(own)) - np.searchsorted(own[order], own[order])
    return torch.from_numpy(earlier_twins < held[own]).to(events.src.device)


def row_kinds(events: Events) -> np.ndarray:
    """A number [E] from 0 that is equal for events with equal ends, time and features."""
    fields = events.src[:, None], events.dst[:, None], events.t[:, None], events.msg.float()
    rows = np.hstack([np.ascontiguousarray(f.cpu().numpy()).view(np.uint8) for f in fields])
    return np.unique(rows.view(f"V{rows.shape[1]}").ravel(), return_inverse=True)[1]


def as_ids(values: Any, field: str) -> Tensor:
    ids = as_tensor(values, field, "Turn your own ids into node numbers with `ids.encode`.")
    if ids.numel() and (ids.is_floating_point() or ids.dtype == torch.bool):
        raise EventError(f"`{field}` must hold integer node ids, not {ids.dtype}.")
    ids = ids.long()
    refuse_rows(ids < 0, ids, field, "node ids start at 0")
    return ids


def as_times(values: Any) -> Tensor:
    t = as_tensor(values, "t", "Give dates as Unix seconds, as `read_events` does.")
    if not t.is_floating_point():
        return t.long()
    refuse_rows(~t.isfinite(), t, "t", "times must be finite")
    return t.double()


def as_features(values: Any, field: str) -> Tensor:
    rows = as_tensor(values, field, "Encode it as numbers first.")
    if rows.dim() not in (1, 2):
        raise EventError(f"`{field}` must have shape [rows, features], not {list(rows.shape)}.")
    rows = rows if rows.is_floating_point() else rows.float()
    refuse_rows(~rows.float().isfinite(), rows, field, "features must be finite in float32")
    return rows.unsqueeze(1) if rows.dim() == 1 else rows


def refuse_rows(
    bad: Tensor, values: Tensor, field: str, rule: str, error: type[EventError] = EventError
) -> None:
    """Raise an error that names the first row where `bad` is set."""
    if bool(bad.any()):
        row = int(torch.atleast_1d(bad).nonzero()[0, 0])
        raise error(f"`{field}` is {values[bad][0].item()} in row {row}, but {rule}.")


def _attributes(data: Any, count: int) -> dict[str, Tensor]:
    found = {}
    for name, values in data.to_dict().items() if isinstance(data, TemporalData) else ():
        if name in _NOT_ATTRIBUTES:
            continue
        if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
            values = torch.tensor(values)
        if not isinstance(values, Tensor) or values.shape[:1] != (count,):
            why = "it is not a tensor with one row for each event"
            warnings.warn(f"The events' `{name}` is not used, since {why}.", stacklevel=2)
        elif name == WEIGHT and values.numel() == count:
            found[name] = as_features(values, name).flatten().float()
        elif name == WEIGHT:
            raise EventError(f"`weight` must be one number an event, not {list(values.shape)}.")
        else:
            found[name] = values.detach()
    return found


def _refuse_unread(data: Any) -> None:
    """What goes into `read_events`, or all that comes out, is easily taken for events."""
    if isinstance(data, tuple) and len(data) == 2 and isinstance(data[0], TemporalData):
        raise EventError(
            "The events are a tuple, as `read_events` returns. Unpack it, "
            "`events, ids = read_events(...)`, and pass `events`."
        )
    # By name, so as not to import pandas. A frame with numeric `src`, `dst` and `t` will do.
    is_frame = type(data).__name__ == "DataFrame"
    numbered = (name in data and np.asarray(data[name]).dtype.kind in "iuf" for name in _NEEDED)
    if isinstance(data, str | os.PathLike) or (is_frame and not all(numbered)):
        raise EventError(
            f"The events are a {'DataFrame' if is_frame else 'path'}. Read it first: "
            "`events, ids = tgplug.io.read_events(...)`, with `ids=` if there is a history."
        )


def as_tensor(values: Any, field: str, cure_for_text: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    try:
        # Through NumPy, which keeps Python floats at 64 bits where torch would round them.
        return torch.from_numpy(np.array(values))
    except (TypeError, ValueError) as error:
        cells: Any = ()
        with suppress(TypeError, ValueError):
            cells = np.array(values, dtype=object).flat
        if any(isinstance(cell, str | bytes) for cell in cells):
            raise EventError(f"`{field}` holds text, not numbers. {cure_for_text}") from None
        raise EventError(f"`{field}` must be numbers, not {type(values).__name__}.") from error


def blank(name: str, like: Tensor, count: int) -> Tensor:
    """The attribute of `count` events that came without it: a weight of 1, anything else 0."""
    return like.new_full((count, *like.shape[1:]), int(name == WEIGHT))


def require_alike(name: str, new: Tensor, old: Tensor) -> None:
    """Refuse `new` values that the column `old` cannot hold."""
    if new.shape[1:] != old.shape[1:] or not torch.can_cast(new.dtype, old.dtype):
        raise EventError(
            f"`{name}` is {new.dtype} with shape {list(new.shape[1:])} an event from row 0 on; "
            f"the history has {old.dtype} with shape {list(old.shape[1:])}."
        )


def split_periods(events: Events, periods: int | str) -> list[Events]:
    """So many `periods` of equal size, or those of a length such as `"1d"` that hold events.

    Among periods of equal size, a cut inside a tie moves to its end, and may empty one.
    """
    if isinstance(periods, str):
        ends = torch.searchsorted(events.t.contiguous(), _starts(events.t, periods)).tolist()
        return [events[first:end] for first, end in pairwise(sorted({0, *ends, len(events)}))]
    require_count("periods", periods)
    if len(events) < periods:
        raise EventError(
            f"{len(events)} events are too few for {periods} periods. "
            "Give more events or fewer periods."
        )
    last_rows = torch.arange(1, periods + 1, device=events.t.device) * len(events) // periods - 1
    ends = torch.searchsorted(events.t.contiguous(), events.t[last_rows], right=True).tolist()
    return [events[first:end] for first, end in pairwise([0, *ends])]


def in_zone(periods: int | str, zone: str | None) -> int | str:
    """`periods` that start at midnight in the zone that a table was read in."""
    is_local = isinstance(periods, str) and zone not in (None, "stated")
    return f"{periods} {zone}" if is_local else periods


def _starts(t: Tensor, length: str) -> Tensor:
    """When each day, week from Monday or the like starts, in Unix seconds, ms, µs or ns as `t`."""
    import pandas as pd  # Here, since nothing else about events needs it.

    if not (found := re.fullmatch(r"([1-9]\d{0,3})([hdw])(?: (.+))?", length)):
        raise SettingError(f"A period's length is one such as 6h, 1d or 1w, not {length!r}.")
    count, unit, zone = found.groups("UTC")
    if not len(t):
        return t
    ticks = 1000 ** sum(abs(t[-1].item()) >= 10**digits for digits in (11, 14, 17))
    span = pd.to_datetime((t[[0, -1]] // ticks).long().tolist(), unit="s", utc=True)
    first, last = span.tz_convert(zone).tz_localize(None)
    first = first.normalize() - pd.Timedelta(days=first.weekday() * (unit == "w"))
    clock = pd.date_range(first, last, freq=f"{int(count) * {'h': 1, 'd': 24, 'w': 168}[unit]}h")
    starts = clock.tz_localize(zone, np.ones(len(clock), dtype=bool), "shift_forward")
    return torch.tensor(starts.as_unit("s").asi8 * ticks).to(t)


def split_chunks(events: Events, size: int) -> list[Events]:
    """Runs of `size` events, each lengthened to the end of its last timestamp."""
    if len(events) <= size or events.t[size - 1] == events.t[-1]:
        return [events] if len(events) else []
    tie_ends = events.t.unique_consecutive(return_counts=True)[1].cumsum(0).cpu().numpy()
    cuts = [0]
    while cuts[-1] < len(events):
        cuts.append(int(tie_ends[bisect_left(tie_ends, min(cuts[-1] + size, len(events)))]))
    return [events[first:end] for first, end in pairwise(cuts)]


def just_after(t: Tensor) -> Tensor:
    """The next time that the type of `t` can hold."""
    return t.nextafter(torch.full_like(t, torch.inf)) if t.is_floating_point() else t + 1


@dataclass(frozen=True)
class Clock:
    """Subtracts in the times' own type, which is exact, and only then divides by `unit`."""

    origin: int | float = 0
    unit: int | float = 1

    def __post_init__(self) -> None:
        for name, value in dict(vars(self)).items():  # Either may be a tensor, as `data.t[0]` is.
            object.__setattr__(self, name, value.item() if hasattr(value, "item") else value)
        require_number("time_unit", self.unit)
        if not isinstance(self.origin, int | float) or not math.isfinite(self.origin):
            raise SettingError(f"time_origin must be a finite number, not {self.origin!r}.")

    @staticmethod
    def fitted(t: Tensor) -> Clock:
        """Starts at the first of the sorted times `t`, and counts in mean gaps between them."""
        if not len(t):
            return Clock()
        return Clock(t[0].item(), (t[-1] - t[0]).item() / len(t) or 1)

    def origin_like(self, t: Tensor) -> int | float:
        """The origin as a number that does not turn integer times `t` into floats."""
        return self.origin if t.is_floating_point() else math.floor(self.origin)

    def gap(self, later: Tensor, earlier: Tensor | int | float) -> Tensor:
        """`(later - earlier) / unit` in float64."""
        return (later - earlier).double() / self.unit

    def elapsed(self, t: Tensor) -> Tensor:
        """Time since the origin. Integers stay integers if the unit is 1."""
        origin = self.origin_like(t)
        return t - origin if self.unit == 1 else self.gap(t, origin)
