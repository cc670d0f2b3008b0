"""Turns columns of cells into ids, numbers and times. A cell that does not convert is marked.

Times that are numbers stay as written, and dates become Unix seconds.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from tgplug.errors import DataError, SettingError
from tgplug.io.parse.table import Question, ReadOptions, option

_PLAIN_NUMBER = r"^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_GROUP_GAPS = " '’\u00a0\u202f"
_NUMBER = re.compile(rf"[-+−]?[.,]?\d[\d.,{_GROUP_GAPS}]*([eE][-+]?\d+)?")
MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    rf"\d{{1,4}}([-/.]) ?\d{{1,2}}\1 ?\d{{1,4}}(?!\.?\d)|\d{{8}}T\d|\d{{4}}年"
    rf"|(?=.*\d\d).{{0,16}}\b{MONTH}\b.*\d",
    re.IGNORECASE,
)
_CLOCK = re.compile(r"\d{1,2}:\d\d(:\d\d([.,]\d+)?)? ?([ap]m)? ?(z|utc|[-+][\d:]+)?", re.IGNORECASE)
THOUSANDS_OR_FRACTION = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
UNIT = re.compile("[$€£¥₹₽₩%]")
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "nil", "\\n", "?", "-", "<na>"}
MISSING |= {"#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"}
"""How files spell a value that is not there, in lower case."""

_NO_DATE = np.iinfo(np.int64).min
_YEAR_LAST = r"^(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4}|\d\d)(?:[ ,T]+(.*))?$"
_ONLY_A_DAY = "(1[3-9]|2[0-9]|3[01])"
_A_MONTH = "(0?[0-9]|1[0-2])"
_UNSURE = re.compile(rf"0?([1-9]|1[0-2])\D+(?!0?\1\D){_A_MONTH}\D")
COMPACT_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d){2})?$"
_WITH_ZONE = r"(:\d\d|T\d{4})([.,]?\d+)? ?([AaPp][Mm])? ?(Z|UTC|GMT|[-+]\d)"
_RESPELLINGS = {
    r"[\s\pZ]+": " ",
    r"(:\d\d),(\d)": r"\1.\2",
    r"^(\d{4})年 ?(\d+)月 ?(\d+)日": r"\1-\2-\3",
    r"^(\d{8})(\d{6})$": r"\1T\2",
    r" ?(?:UTC|GMT)([-+]\d+(?::\d\d)?)( \(.*\))?$": r" \1",  # Or GMT+2 is two hours behind.
    r" ?(UTC|GMT)\b": "Z",
}
STATED = "stated"
_ZONES = "as in UTC, +02:00 or Europe/Berlin"
# Pandas would complete a partial date, swap an impossible month with the day, and guess at a zone.
_WHOLE_DATE = (
    rf"^\d{{4}}(\d{{4}}(t|$)|[-/.](0?[1-9]|1[0-2])[-/.]\d|\W{MONTH}\W\d)"
    rf"|\b\d\d?[a-z ]{{0,5}}\W?{MONTH}\W*(\d{{4}}|\d\d([^\d:]|$))"
    rf"|{MONTH}\W*\d\d?([a-z]{{2}})?([-/ ,]+\d\d([^\d:]|$)|(\W.*)?[-/ ,]\d{{4}}\b)"
)
_NAMED_ZONE = r"(?i):\d\d.*[b-ln-oq-y]"
# Pandas reads these at speed, and any other spelling one value at a time.
_QUICK_FORMATS = ("ISO8601", "%Y-%m-%d %I:%M %p", "%Y-%m-%d %I:%M:%S %p")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) and not is_date(cell)


def is_amount(cell: str) -> bool:
    """Whether this is a number, perhaps with a currency or percent sign."""
    return is_number(UNIT.sub("", cell).strip())


def are_missing(text: pa.Array) -> pa.Array:
    return pc.is_in(pc.ascii_lower(text), pa.array(MISSING))


def matches(text: pa.Array | pa.ChunkedArray, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))


def is_date(cell: str) -> bool:
    return len(cell) < 64 and bool(_DATE.match(cell))


def is_clock(cell: str) -> bool:
    return bool(_CLOCK.fullmatch(cell))


def is_text(column: pa.Array | pa.ChunkedArray) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def is_list(column: pa.Array) -> bool:
    return isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def plain(column: pa.Array) -> pa.Array:
    """`column` without dictionaries and views, on which few of Arrow's functions work."""
    if pa.types.is_dictionary(column.type):
        return plain(column.dictionary).take(column.indices)
    if is_list(column) and re.match("(dict.*=)?string_view", str(column.type.value_type)):
        return pa.array(column.to_pylist(), pa.list_(pa.string()))
    return as_text(column) if pa.types.is_string_view(column.type) else column


def as_text(column: pa.Array) -> pa.Array:
    """The cells as trimmed text, with "" for a missing one."""
    try:
        text = column.cast(pa.string())
    except pa.ArrowException:
        text = pa.array([None if c is None else str(c) for c in column.to_pylist()], pa.string())
    return pc.utf8_trim_whitespace(text.fill_null(""))


def as_ids(column: pa.Array, name: str) -> pa.Array:
    """The cells as ids. Pandas makes floats of whole numbers beside a gap, so 7.0 is id "7"."""
    if not pa.types.is_floating(column.type):
        return as_text(column)
    values = column.to_numpy(zero_copy_only=False)
    missing = np.isnan(values)
    if (np.abs(values) > 2.0 ** (np.finfo(values.dtype).nmant + 1)).any():
        raise DataError(f"The ids in column {name!r} are floats too long to be exact. Use text.")
    whole = as_text(pa.array(np.nan_to_num(values).astype(np.int64), mask=missing))
    return pc.if_else(pa.array(missing | (values % 1 == 0)), whole, as_text(column))


def with_marks(text: pa.Array) -> pa.Array:
    """The first cells that hold a point or a comma."""
    return text.filter(matches(text, "[.,]"))[:200]


def find_decimal_mark(columns: Iterable[pa.Array], usual: str | None = None) -> str | None:
    """The decimal mark that these columns prove, else `usual`; None if it makes no difference."""
    unsure = []
    for column in filter(is_text, columns):
        amounts = (UNIT.sub("", cell).strip() for cell in with_marks(column).to_pylist())
        # 1.200 is hardly a fraction beside a 45 without places.
        has_whole = matches(column[:1000], r"^\D?\d+$").any()
        for cell in filter(is_number, amounts):
            last = re.findall("[.,]", cell)[-1]
            if not THOUSANDS_OR_FRACTION.fullmatch(cell):
                return last if cell.count(last) == 1 else ".,".replace(last, "")
            unsure += [cell] if last == "," or (has_whole and cell.endswith("0")) else []
    if usual or not unsure:
        return usual
    cure = f"Give the decimal mark, ',' or '.', with {option('decimal')}."
    raise Question(f"{unsure[0]!r} may have decimals or thousands. {cure}", decimal=".")


def plain_numbers(text: pa.Array, decimal: str | None) -> pa.Array:
    """Numbers respelled as Arrow parses them; null for a cell that is no number."""
    text = pc.replace_substring_regex(text, rf"\pZ?{UNIT.pattern}\pZ?", "")
    text = pc.replace_substring(pc.utf8_ltrim(text, "+"), "−", "-")
    point = re.escape(decimal or ".")
    group = "[" + _GROUP_GAPS + {".": ",", ",": ".", None: ""}[decimal] + "]"
    grouped = pc.match_substring_regex(text, rf"^-?[1-9]\d{{0,2}}({group}\d{{3}})+({point}\d*)?$")
    text = pc.if_else(grouped, pc.replace_substring_regex(text, group, ""), text)
    if decimal == ",":
        text = pc.replace_substring(text, ",", ".")
    return pc.if_else(pc.match_substring_regex(text, _PLAIN_NUMBER), text, None)


def as_floats(column: pa.Array, decimal: str | None) -> np.ndarray:
    """The cells as float64, with NaN for one that is no number."""
    if decimal != "," or not is_text(column):
        with suppress(pa.ArrowException):
            return np.asarray(column.cast(pa.float64(), safe=False))
    return np.asarray(plain_numbers(as_text(column), decimal).cast(pa.float64()))


def as_features(column: pa.Array, decimal: str | None, width: int) -> np.ndarray:
    """A column of numbers, or of lists of `width` numbers, as float32 `[rows, width]`."""
    features = np.full((len(column), width), np.nan, dtype=np.float32)
    with np.errstate(over="ignore"):  # what overflows becomes infinite and is reported
        if is_list(column):
            fits = pc.equal(pc.list_value_length(column), width).fill_null(False)
            values = as_floats(column.filter(fits).flatten(), decimal)
            features[np.asarray(fits)] = values.reshape(-1, width)
        elif width == 1:
            features[:, 0] = as_floats(column, decimal)
    return features


def feature_width(column: pa.Array) -> int:
    """How many numbers a cell of this column usually holds."""
    usual = pc.mode(pc.list_value_length(column)) if is_list(column) else []
    return max(usual[0]["mode"].as_py(), 1) if len(usual) else 1


@dataclass
class Times:
    values: np.ndarray
    """int64 when every valid time is whole, else float64."""
    valid: np.ndarray
    options: ReadOptions
    """Those that were given, with the spellings that these times have shown."""


def parse_times(column: pa.ChunkedArray, options: ReadOptions, decimal: str | None) -> Times:
    if pa.types.is_duration(column.type):
        ticks = column.cast(pa.duration("ns")).cast(pa.int64()).fill_null(_NO_DATE).to_numpy()
        return Times(*_seconds(ticks), replace(options, time_format="number", dayfirst=None))
    is_parsed = pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)
    time_format = options.time_format or ("date" if is_parsed else _kind_of(column))
    options = replace(options, time_format=time_format)
    if is_parsed:
        return _in_zone(_nanoseconds(column.to_pandas()), column, options)
    if time_format in (None, "number"):
        return Times(*_numbers(column, decimal), options)
    text = column.cast(pa.large_string()).fill_null("")
    ticks, dayfirst = _dates(text, str(time_format), options.dayfirst)
    return _in_zone(ticks, column, replace(options, dayfirst=dayfirst))


def _in_zone(nanoseconds: np.ndarray, column: pa.ChunkedArray, options: ReadOptions) -> Times:
    """These times, of which those that `column` gives without a zone are in `options.timezone`."""
    times = Times(*_seconds(nanoseconds), options)
    zone = options.timezone
    if zone is None:
        is_stated = _have_zones(column[:1000]).all()
        leaves_utc = matches(column[:1000].cast(pa.string()), r":\d\d.*[-+][0:]*[1-9]").any()
        if is_stated and "timezone" in options.inherited and leaves_utc:
            raise DataError(
                "These times have a zone, but the earlier ones had none and were taken as UTC. If "
                'they were, pass timezone="stated" (--timezone stated). If they were local, fit '
                f"again with their {option('timezone')}."
            )
        return replace(times, options=replace(options, timezone=STATED)) if is_stated else times
    local = times.valid & ~_have_zones(column)
    if zone == STATED and local.any():
        cause = f"The time {str(column[int(local.argmax())])!r} has no zone, but earlier ones had"
        raise Question(f"{cause}. Give {option('timezone')}, {_ZONES}.", timezone="UTC")
    if local.any():
        times.values[local] -= _offsets(times.values[local], zone)
    return times


def _have_zones(column: pa.ChunkedArray) -> np.ndarray:
    if is_text(column):
        return matches(column, _WITH_ZONE)
    return np.full(len(column), getattr(column.type, "tz", None) is not None)


def _offsets(seconds: np.ndarray, zone: str) -> np.ndarray:
    """Seconds ahead of UTC. The hour that occurs twice in autumn is taken as the first."""
    local = pd.to_datetime(seconds.astype(np.int64), unit="s")
    try:
        placed = local.tz_localize(zone, np.ones(len(local), dtype=bool), "shift_forward")
    except (KeyError, ValueError) as error:
        raise SettingError(f"timezone {zone!r} is unknown. Write it {_ZONES}.") from error
    return np.asarray((local - placed.tz_convert(None)).total_seconds(), dtype=np.int64)


def joined_date(parts: list[pa.Array]) -> pa.Array:
    """ISO dates from columns of years, months and, as far as given, days, hours and so on."""
    padded = [pc.utf8_lpad(as_ids(part, "time"), 2, "0") for part in parts]
    year, month, day, *clock = padded + ["01", "00", "00", "00"][len(padded) - 2 :]
    date = pc.binary_join_element_wise(year, month, day, "-")
    clock = pc.binary_join_element_wise(*clock[:3], ":")
    return pc.binary_join_element_wise(date, clock, " ") if padded[3:] else date


def _kind_of(column: pa.ChunkedArray) -> str | None:
    spread = np.linspace(0, len(column) - 1, min(len(column), 500)).astype(np.int64)
    sample = [str(cell) for row in spread if (cell := column[row].as_py()) not in (None, "")]
    numbers = [cell for cell in sample if is_number(cell)]
    compact = sum(bool(re.match(COMPACT_DATE, cell)) for cell in numbers)
    is_date = 2 * len(numbers) < len(sample) or compact > 0.9 * len(numbers)
    return "date" if is_date else "number" if len(column) else None


def _numbers(column: pa.ChunkedArray, decimal: str | None) -> tuple[np.ndarray, np.ndarray]:
    with suppress(pa.ArrowInvalid):
        column[:100].cast(pa.int64())  # A failing cast is slow, so a few cells try it first.
        return column.cast(pa.int64()).fill_null(0).to_numpy(), np.asarray(column.is_valid())
    values = as_floats(column, decimal)
    valid = np.abs(values) < 2.0**63
    values = np.where(valid, values, 0)
    if is_text(column) and np.abs(values).max(initial=0) >= 2.0**53:
        digits = pc.if_else(valid, plain_numbers(column, decimal), "0")
        with suppress(pa.ArrowInvalid):  # Too long for float64, so go by the digits.
            return np.asarray(pc.replace_substring_regex(digits, r"\.0*$", "").cast("int64")), valid
    return (values if (values != np.floor(values)).any() else values.astype(np.int64)), valid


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


def _dates(text: Any, time_format: str, dayfirst: bool | None) -> tuple[np.ndarray, bool | None]:
    for zone in (None, "UTC") if time_format == "date" else ():
        with suppress(pa.ArrowInvalid):  # Arrow is the fastest, if all dates are ISO's.
            return _nanoseconds(text.cast(pa.timestamp("us", zone)).to_pandas()), dayfirst
    coded = text.combine_chunks().dictionary_encode()
    text = coded.dictionary
    if time_format != "date":
        return _with_format(text.to_pandas(), time_format)[coded.indices.to_numpy()], dayfirst
    for pattern, usual in _RESPELLINGS.items():
        text = pc.replace_substring_regex(text, pattern, usual)
    if dayfirst is None:
        dayfirst = _find_dayfirst(text.filter(matches(text, _YEAR_LAST)))
    spelled = _year_first(text, dayfirst)
    ticks = np.full(len(text), _NO_DATE)
    is_whole = matches(spelled, f"(?i){_WHOLE_DATE}") & ~matches(spelled, _NAMED_ZONE)
    # Apart, since pandas 2 gives a time without a zone the zone of the row before it.
    zoned = matches(spelled, r"(:|T\d)\d.*[-+Z]")
    worded = spelled.filter(is_whole & matches(spelled, f"(?i){MONTH}"))[:1]
    guessed = filter(None, map(guess_datetime_format, worded.to_pylist()))
    for pattern, alike in product((*_QUICK_FORMATS, *guessed, "mixed"), (zoned, ~zoned)):
        pending = is_whole & alike & (ticks == _NO_DATE)
        ticks[pending] = _with_format(spelled.filter(pending).to_pandas(), pattern)
    return ticks[coded.indices.to_numpy()], dayfirst


def _year_first(text: pa.Array, dayfirst: bool | None) -> pa.Array:
    """Respell dates such as 31/01/24 as 2024-01-31."""
    order = r"\3-\2-\1 \4" if dayfirst else r"\3-\1-\2 \4"
    text = pc.utf8_rtrim(pc.replace_substring_regex(text, _YEAR_LAST, order), " ")
    text = pc.replace_substring_regex(text, r"^(69|[7-9]\d)-\d", r"19\0")
    return pc.replace_substring_regex(text, r"^\d\d-\d", r"20\0")


def _find_dayfirst(dates: pa.Array) -> bool | None:
    """One order for the whole column, or None if no date needs one."""

    def example(pattern: str) -> str | None:
        return next((repr(str(cell)) for cell in dates.filter(matches(dates, pattern))), None)

    day_first = example(rf"^{_ONLY_A_DAY}\D+{_A_MONTH}\D")
    month_first = example(rf"^{_A_MONTH}\D+{_ONLY_A_DAY}\D")
    if short := example(r"^\d\d-\d+-\d\d\b"):
        cause = f"Day, month and year cannot be told apart in {short}"
    elif day_first and month_first:
        cause = f"{day_first} has the day first and {month_first} the month"
    elif day_first or month_first:
        return bool(day_first)
    elif unsure := next(filter(_UNSURE.match, dates.to_pylist()), None):
        cause = f"Day and month cannot be told apart in {unsure!r}"
    else:
        return None
    cure = "Pass dayfirst=True or dayfirst=False (--dayfirst or --monthfirst), or a pattern as"
    raise Question(f"{cause}. {cure} {option('time_format')}.", dayfirst=True)
