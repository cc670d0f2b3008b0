"""Refuses a time that is too far from all the others to be meant."""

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
_SPANS_IN_UNKNOWN_UNITS = 10
# The last few rows of a table are strays if they follow a pause several times the stream's longest.
_ROWS_FOR_A_STRAY = 40
_LEAST_ROWS = 10
_PAUSES = 3
_CURE = (
    "Correct the time or its unit or, if it is right, pass allow_time_jump=True "
    "(--allow-time-jump)."
)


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
    second = _second(newest, reading)
    longest = _longest_pauses(start, before, later, second, new_table=first == 0)
    settled = t[:first] if past is None or not len(past) else past.numpy()
    few = 1 + len(t) // _ROWS_FOR_A_STRAY
    if past is None:  # A whole history may well end on the first day after a holiday.
        few = min(few, _LEAST_ROWS)
    strays = np.arange(first, len(t)) >= max(len(t) - few, _LEAST_ROWS)
    longest[strays] = np.minimum(longest, _usual_pause(settled, later[~strays], second))[strays]
    jumps = np.flatnonzero(later - before > longest)
    if len(jumps):
        row = first + int(jumps[0])
        more = f", with {len(t) - row - 1:,} more after it" if row + 1 < len(t) else ""
        raise EventError(
            f"The event in {reading.place(row)} is at {shown_time(t[row], reading)}{more}, but "
            f"the events before it run only from {shown_time(start, reading)} to "
            f"{shown_time(before[jumps[0]], reading)}. {_CURE}"
        )


def refuse_distant_past(reading: Reading, past: Tensor) -> None:
    """Raise if events lie as far before the sorted times `past` as a mistyped year would."""
    start, newest = past[[0, -1]].tolist()
    t = reading.events.t.double().numpy()
    second = _second(newest, reading)
    span = newest - start
    longest = max(span, _WITHIN_A_TABLE * second) if second else _SPANS_IN_UNKNOWN_UNITS * span
    for row in np.flatnonzero(np.diff(t[t < start], append=start) > (longest or np.inf))[-1:]:
        raise EventError(
            f"The event in {reading.place(row)} is at {shown_time(t[row], reading)}, but the "
            f"history starts only at {shown_time(start, reading)}. {_CURE}"
        )


def shown_time(t: float, reading: Reading) -> str:
    if reading.options.get("time_format") != "number" and abs(t) < 1e10:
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
    # Nothing vouches for a time in the future. A day allows for any zone.
    tomorrow = (time.time() + _DAY) * second
    leaves_the_present = (before <= tomorrow) & (later > tomorrow)
    return np.where(leaves_the_present, 0, np.maximum(span, believed))


def _usual_pause(settled: np.ndarray, later: np.ndarray, second: float | None) -> float:
    """The longest gap that is believed of a few rows, after the sorted times `settled`, `later`."""
    recent = settled[len(settled) // 2 :]
    pause = max(np.diff(part).max(initial=0) for part in (recent, later))
    if second is None:
        return float(_SPANS_IN_UNKNOWN_UNITS * pause or np.inf)
    return float(max(_PAUSES * pause, _DAY * second))


def _second(t: float, reading: Reading) -> float | None:
    """How long a second is, for dates and if `t` looks like a Unix time between 1985 and 2100."""
    if reading.options.get("time_format") != "number":
        return 1.0
    return next((unit for unit in (1, 1e3, 1e6, 1e9) if 5e8 <= t / unit < 4.1e9), None)
