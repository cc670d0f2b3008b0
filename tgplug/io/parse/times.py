"""Reads a column of times: numbers stay as written, and dates become Unix seconds."""

import re
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser
from pandas.tseries.api import guess_datetime_format

from tgplug.errors import DataError, SettingError
from tgplug.io.parse import cells
from tgplug.io.parse.table import ReadOptions, option

_NO_DATE = np.iinfo(np.int64).min
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_YEAR_LAST = (
    r"^(?P<first>\d{1,2})[-/.] ?(?P<second>\d{1,2})[-/.] ?(?P<year>\d{4}|\d\d)"
    r"(?:[ ,T]+(?P<clock>.*))?$"
)
COMPACT_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d){2})?$"
_WITH_ZONE = r"(:\d\d|T\d{4})([.,]?\d+)? ?([AaPp][Mm])? ?(Z|UTC|GMT|[-+]\d)"
STATED = "stated"
# Pandas reads these at speed; any other spelling goes to dateutil, one value at a time.
_QUICK_FORMATS = ("ISO8601", "%Y-%m-%d %I:%M %p", "%Y-%m-%d %I:%M:%S %p")


@dataclass
class Times:
    values: np.ndarray
    """int64 when every valid time is whole, else float64."""
    valid: np.ndarray
    time_format: str | None
    dayfirst: bool | None = None
    timezone: str | None = None


def parse_times(column: pa.ChunkedArray, options: ReadOptions, decimal: str | None) -> Times:
    return _in_zone(_as_written(column, options, decimal), column, options)


def _as_written(column: pa.ChunkedArray, options: ReadOptions, decimal: str | None) -> Times:
    time_format = options.time_format
    dayfirst = options.dayfirst
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return Times(*_seconds(_nanoseconds(column.to_pandas())), time_format or "date", dayfirst)
    if pa.types.is_duration(column.type):
        ticks = column.cast(pa.duration("ns")).cast(pa.int64()).fill_null(_NO_DATE).to_numpy()
        return Times(*_seconds(ticks), "number")
    time_format = time_format or _kind_of(column)
    if time_format in (None, "number"):
        return Times(*_numbers(column, decimal), time_format, dayfirst)
    text = column.cast(pa.large_string()).fill_null("")
    if time_format == "date" and _years_fit(text):
        for zone in (None, "UTC"):
            try:
                ticks = text.cast(pa.timestamp("ns", zone)).cast(pa.int64()).to_numpy()
                return Times(*_seconds(ticks), time_format, dayfirst)
            except pa.ArrowInvalid:
                continue
    encoded = text.combine_chunks().dictionary_encode()
    if time_format == "date":
        ticks, dayfirst = _dates(encoded.dictionary, dayfirst)
    else:
        ticks = _with_format(encoded.dictionary.to_pandas(), str(time_format))
    return Times(*_seconds(ticks[encoded.indices.to_numpy()]), time_format, dayfirst)


def _in_zone(times: Times, column: pa.ChunkedArray, options: ReadOptions) -> Times:
    """`times`, of which those that `column` gives without a zone are in `options.timezone`."""
    zone = options.timezone
    if times.time_format in (None, "number"):
        return replace(times, timezone=zone)
    if zone is None:
        is_stated = _have_zones(column[:1000]).all()
        if is_stated and "timezone" in options.inherited and _leaves_utc(column[:1000]):
            raise DataError(
                "These times have a zone, but the earlier ones had none and were taken as UTC. If "
                'they were, pass timezone="stated" (--timezone stated). If they were local, fit '
                f"again with their {option('timezone')}."
            )
        return replace(times, timezone=STATED if is_stated else None)
    local = times.valid & ~_have_zones(column)
    if zone == STATED and local.any():
        raise DataError(
            f"The time {str(column[int(local.argmax())])!r} has no zone, but the earlier times had "
            f"one. Say which it is with {option('timezone')}, as in UTC, +02:00 or Europe/Berlin."
        )
    values = times.values.copy()
    if local.any():
        values[local] -= _offsets(values[local], zone)
    return replace(times, values=values, timezone=zone)


def _have_zones(column: pa.ChunkedArray) -> np.ndarray:
    if cells.is_text(column):
        return np.asarray(pc.match_substring_regex(column, _WITH_ZONE).fill_null(False))
    return np.full(len(column), getattr(column.type, "tz", None) is not None)


def _leaves_utc(column: pa.ChunkedArray) -> bool:
    offsets = pc.match_substring_regex(column.cast(pa.string()), r":\d\d.*[-+][0:]*[1-9]")
    return bool(pc.any(offsets).as_py())


def _offsets(seconds: np.ndarray, zone: str) -> np.ndarray:
    """Seconds ahead of UTC. The hour that occurs twice in autumn is taken as the first."""
    local = pd.to_datetime(seconds.astype(np.int64), unit="s")
    try:
        placed = local.tz_localize(zone, np.ones(len(local), dtype=bool), "shift_forward")
    except (KeyError, ValueError) as error:
        raise SettingError(
            f"timezone {zone!r} is unknown. Use a name such as UTC, +02:00 or Europe/Berlin."
        ) from error
    return np.asarray((local - placed.tz_convert(None)).total_seconds(), dtype=np.int64)


def joined_date(parts: list[pa.Array]) -> pa.Array:
    """ISO dates from columns of years, months and, as far as given, days, hours and so on."""
    padded = [pc.utf8_lpad(cells.as_text(part), 2, "0") for part in parts]
    date = pc.binary_join_element_wise(*[*padded, "01"][:3], "-")
    if not padded[3:]:
        return date
    clock = [*padded[3:], "00", "00"][:3]
    return pc.binary_join_element_wise(date, pc.binary_join_element_wise(*clock, ":"), " ")


def _years_fit(text: pa.ChunkedArray) -> bool:
    """Whether ISO dates would all fit in nanoseconds. An older Arrow lets the others wrap round."""
    ends = pc.min_max(text).as_py().values()
    return all("1678" <= (end or "") < "2262" for end in ends)


def _kind_of(column: pa.ChunkedArray) -> str | None:
    if not len(column):
        return None
    spread = np.linspace(0, len(column) - 1, min(len(column), 500)).astype(np.int64)
    sample = [str(cell) for row in spread if (cell := column[row].as_py()) not in (None, "")]
    numbers = [cell for cell in sample if cells.is_number(cell)]
    compact = sum(bool(re.match(COMPACT_DATE, cell)) for cell in numbers)
    if 2 * len(numbers) < len(sample) or compact > 0.9 * len(numbers):
        return "date"
    return "number"


def _numbers(column: pa.ChunkedArray, decimal: str | None) -> tuple[np.ndarray, np.ndarray]:
    if not (cells.is_text(column) or pa.types.is_floating(column.type)):
        column = column.cast(pa.string()) if column.type != pa.int64() else column
    if cells.is_text(column) and (whole := as_integers(column)) is not None:
        column = whole
    if column.type == pa.int64():
        return column.fill_null(0).to_numpy(), np.asarray(column.is_valid())
    values = cells.as_floats(column, decimal)
    valid = np.abs(values) < 2.0**63
    values = np.where(valid, values, 0)
    if cells.is_text(column) and np.abs(values).max(initial=0) >= 2.0**53:
        # Too long for float64, so go by the digits.
        plain = pc.if_else(valid, cells.plain_numbers(column, decimal), "0")
        if (whole := as_integers(pc.replace_substring_regex(plain, r"\.0*$", ""))) is not None:
            return whole.fill_null(0).to_numpy(), valid
    return (values if (values != np.floor(values)).any() else values.astype(np.int64)), valid


def as_integers(text: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray | None:
    try:
        # A failing cast is slow, so a few cells try it first.
        text[:100].cast(pa.int64())
        return text.cast(pa.int64())
    except pa.ArrowInvalid:
        return None


def _seconds(nanoseconds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    valid = nanoseconds != _NO_DATE
    seconds, rest = np.divmod(np.where(valid, nanoseconds, 0), 10**9)
    return (seconds + rest / 1e9 if rest.any() else seconds), valid


def _nanoseconds(dates: pd.Series) -> np.ndarray:
    naive = pd.to_datetime(dates, utc=True).dt.tz_localize(None)
    fits = naive.dt.year.between(1678, 2261)
    return np.array(naive.where(fits).to_numpy("datetime64[ns]").view(np.int64))


def _with_format(text: pd.Series, pattern: str) -> np.ndarray:
    # Pandas would read "now" and "today" off the clock.
    text = text.where(text.str.contains(r"\d"), "")
    try:
        return _nanoseconds(pd.to_datetime(text, format=pattern, utc=True, errors="coerce"))
    except (ValueError, re.error) as error:
        raise SettingError(f"time_format {pattern!r} is no strptime pattern: {error}") from error


def _dates(distinct: pa.Array, dayfirst: bool | None) -> tuple[np.ndarray, bool | None]:
    text = pc.replace_substring_regex(distinct, r"[\s\pZ]+", " ")
    text = pc.replace_substring_regex(text, r"(:\d\d),(\d)", r"\1.\2")
    text = pc.replace_substring_regex(text, r"^(\d{4})年 ?(\d+)月 ?(\d+)日", r"\1-\2-\3")
    text = pc.replace_substring_regex(text, r"^(\d{8})(\d{6})$", r"\1T\2")
    # dateutil takes GMT+2 the POSIX way, as two hours behind.
    text = pc.replace_substring_regex(text, r" ?(?:UTC|GMT)([-+]\d+(?::\d\d)?)( \(.*\))?$", r" \1")
    text = pc.replace_substring_regex(text, r" (UTC|GMT)$", "Z")
    spelled, dayfirst = _year_first(text, dayfirst)
    ticks = np.full(len(spelled), _NO_DATE)
    numeric = spelled.str.match(r"\d{4}[-/.]\d{1,2}[-/.]\d|\d{8}(T|$)").to_numpy(bool)
    # Apart, since pandas 2 gives a time without a zone the zone of the row before it.
    zoned = spelled.str.contains(r"\d[T ]\d.*[-+Z]").to_numpy(bool)
    for pattern, alike in product(_QUICK_FORMATS, (zoned, ~zoned)):
        pending = numeric & alike & (ticks == _NO_DATE)
        ticks[pending] = _with_format(spelled[pending], pattern)
    pending = ticks == _NO_DATE
    if pending.any() and (pattern := _month_name_format(spelled.iloc[pending.argmax()])):
        ticks[pending] = _with_format(spelled[pending], pattern)
    pending = ticks == _NO_DATE
    ticks[pending] = [_free_form(cell) for cell in spelled[pending]]
    return ticks, dayfirst


def _year_first(text: pa.Array, dayfirst: bool | None) -> tuple[pd.Series, bool | None]:
    """Respell dates such as 31/01/2024 as 2024-01-31, with one order for the whole column."""
    matches = pc.extract_regex(text, _YEAR_LAST)
    parts = matches.drop_null()
    if not len(parts):
        return text.to_pandas(), dayfirst
    if dayfirst is None:
        dayfirst = _find_dayfirst(text.filter(matches.is_valid()), parts)
    first, second = (pc.utf8_lpad(parts.field(name), 2, "0") for name in ("first", "second"))
    year = pc.replace_substring_regex(parts.field("year"), r"^(69|[7-9]\d)$", r"19\1")
    year = pc.replace_substring_regex(year, r"^(\d\d)$", r"20\1")
    dash, space = (pa.scalar(mark, text.type) for mark in "- ")
    month_and_day = (second, first) if dayfirst else (first, second)
    date = pc.binary_join_element_wise(year, *month_and_day, dash)
    spelled = pc.utf8_rtrim(pc.binary_join_element_wise(date, parts.field("clock"), space), " ")
    return pc.replace_with_mask(text, matches.is_valid(), spelled).to_pandas(), dayfirst


def _find_dayfirst(dates: pa.Array, parts: pa.StructArray) -> bool | None:
    first, second = (parts.field(name).cast(pa.int64()).to_numpy() for name in ("first", "second"))

    def example(rows: np.ndarray) -> str:
        return repr(dates[int(rows.argmax())].as_py())

    cure = (
        "Pass dayfirst=True or dayfirst=False (--dayfirst or --monthfirst), "
        f"or a pattern as {option('time_format')}."
    )
    short = np.asarray(pc.match_substring_regex(dates, r"^\d\d-\d+-\d\d\b"))
    if short.any():
        raise DataError(f"Day, month and year cannot be told apart in {example(short)}. {cure}")
    day_first = (first > 12) & (first <= 31) & (second <= 12)
    month_first = (second > 12) & (second <= 31) & (first <= 12)
    if day_first.any() and month_first.any():
        raise DataError(
            f"{example(day_first)} has the day first and {example(month_first)} the month. "
            f"Spell all dates one way. {cure}"
        )
    if day_first.any() or month_first.any():
        return bool(day_first.any())
    unsure = (first != second) & (first <= 12) & (second <= 12)
    if unsure.any():
        raise DataError(f"Day and month cannot be told apart in {example(unsure)}. {cure}")
    return None


def _month_name_format(cell: str) -> str:
    """The strptime pattern of a date that spells out its month and its year, or ""."""
    if not re.search("[A-Za-z]{3}", cell) or _free_form(cell) == _NO_DATE:
        return ""
    pattern = guess_datetime_format(cell) or ""
    whole = "%b" in pattern.lower() and "%Y" in pattern and "%Z" not in pattern
    agrees = whole and _with_format(pd.Series([cell]), pattern)[0] == _free_form(cell)
    return pattern if agrees else ""


def _free_form(cell: str) -> int:
    # dateutil would swap an impossible month with the day.
    if not cells.is_date(cell) or re.match(r"\d{4}\D(1[3-9]|[2-9]\d)\D|\d{1,3}\W+\d", cell):
        return _NO_DATE
    try:
        # What a date leaves out comes from the default, so two defaults expose a partial one.
        date, again = (
            parser.parse(cell, default=datetime(year, month, month), tzinfos=_known_zone)
            for year, month in ((2000, 1), (2004, 3))
        )
    except (ValueError, OverflowError):
        return _NO_DATE
    if date != again or not 1678 <= date.year <= 2261:
        return _NO_DATE
    since = date.replace(tzinfo=date.tzinfo or timezone.utc) - _EPOCH
    return since // timedelta(microseconds=1) * 1000


def _known_zone(name: str | None, offset: int | None) -> timezone:
    if name and offset is None:
        raise ValueError(f"{name} stands for several zones")
    return timezone(timedelta(seconds=offset or 0))
