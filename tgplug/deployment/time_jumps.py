"""Refuses a time so far ahead that every later event would count as late."""

import time
from datetime import datetime, timedelta

import numpy as np
from torch import Tensor

from tgplug.errors import EventError
from tgplug.io.events import Reading

_DAY = 86_400
# Pauses in a dated stream that need no explanation. Within a table, one mistyped year is too long.
_WITHIN_A_TABLE = 300 * _DAY
_BETWEEN_TABLES = 3 * 365 * _DAY
_INTO_THE_FUTURE = 7 * _DAY
_SPANS_IN_UNKNOWN_UNITS = 10


def refuse_time_jump(reading: Reading, past: Tensor | None = None) -> None:
    """Raise if the events of `reading` leap ahead of each other, or of the sorted times `past`.

    Without a past, only the later half of the events is checked, since streams start sparsely.
    """
    t = reading.events.t.double().numpy()
    if past is not None and len(past):
        start, newest = past[[0, -1]].tolist()
        first = int(np.searchsorted(t, newest, side="right"))
    elif len(t) > 2:
        first = len(t) // 2 + 1
        start, newest = t[[0, first - 1]]
    else:
        return
    later = t[first:]
    before = np.concatenate([[newest], later])[:-1]
    dated = reading.options.get("time_format") != "number"
    second = 1.0 if dated else _second_in_unix_time(newest)
    longest = _longest_pauses(start, before, later, second, new_table=first == 0)
    jumps = np.flatnonzero(later - before > longest)
    if len(jumps):
        row = first + int(jumps[0])
        more = f", with {len(t) - row - 1:,} more after it" if row + 1 < len(t) else ""
        raise EventError(
            f"The event in {reading.place(row)} is at {shown_time(t[row], dated=dated)}{more}, but "
            f"the events before it run only from {shown_time(start, dated=dated)} to "
            f"{shown_time(before[jumps[0]], dated=dated)}. After such a jump, all further events "
            "would be late. Correct the time or its unit or, if it is right, pass "
            "allow_time_jump=True (--allow-time-jump)."
        )


def shown_time(t: float, *, dated: bool) -> str:
    if dated and abs(t) < 1e10:
        return f"{datetime(1970, 1, 1) + timedelta(seconds=float(t))} UTC"
    return str(int(t) if t == int(t) else t)


def _longest_pauses(
    start: float, before: np.ndarray, later: np.ndarray, second: float | None, *, new_table: bool
) -> np.ndarray:
    """How long a gap from each of `before` to each of `later` may be."""
    span = before - start
    if second is None:
        return _SPANS_IN_UNKNOWN_UNITS * np.where(span > 0, span, np.maximum(abs(before), 1))
    believed = np.full_like(span, _WITHIN_A_TABLE * second)
    believed[: int(new_table)] = _BETWEEN_TABLES * second
    # However long the history is, it does not vouch for a leap into the future.
    tomorrow = (time.time() + _DAY) * second
    leaves_the_present = (before <= tomorrow) & (later > tomorrow)
    return np.where(leaves_the_present, _INTO_THE_FUTURE * second, np.maximum(span, believed))


def _second_in_unix_time(t: float) -> float | None:
    """How long a second is, if `t` looks like a Unix time between 1985 and 2100."""
    return next((unit for unit in (1, 1e3, 1e6, 1e9) if 5e8 <= t / unit < 4.1e9), None)
