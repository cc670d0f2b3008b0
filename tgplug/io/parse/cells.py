"""Turns columns of cells into ids and numbers. A cell that does not convert is marked, not lost."""

import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tgplug.errors import DataError
from tgplug.io.parse.table import Question, option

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
