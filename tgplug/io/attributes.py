"""Reads a table of node attributes into a matrix of features."""

import re
import unicodedata
import warnings
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from tgplug._common import require_count
from tgplug.errors import DataError
from tgplug.io.id_map import IdMap, Role
from tgplug.io.parse import cells, column_names
from tgplug.io.parse.formats import Source
from tgplug.io.parse.keyed import KeyedTable, read_keyed
from tgplug.io.parse.table import Column, ReadOptions

ColumnSchema = dict[str, Any]
"""The `column`, its `kind`, and what was learned of it. Stored by users, so keys only get added."""
_CODE_WORDS = frozenset(
    "id code category class type brand genre group zip zipcode postcode label".split()  # noqa: SIM905
)
_WORDS = r"[\W_]+"
_LARGEST_Z = 5.0
_SPARE_FEATURES = 4
_ROWS_TO_JUDGE = 20


@dataclass(frozen=True, eq=False)
class Attributes:
    """The features of the nodes in a table.

    Attributes:
        nodes: `[n]` distinct node numbers, in the table's order.
        x: `[n, F]` their float32 features. A node that the table lacks is best given zeros.
        frame: The same rows before encoding, indexed by node number. Numbers and dates are floats
            with NaN for an empty cell; categories are tuples of lower-case text, or None.
        schema: How each column was encoded, as plain lists and dicts that JSON can store.
        role: Whether the nodes are sources or destinations. It matters only in a bipartite map.
        ids: The map that was given, extended by any id in the table that has no event yet.
        forgotten: How many rows were left out because a deployment has forgotten their id.
    """

    nodes: Tensor
    x: Tensor
    frame: pd.DataFrame
    schema: list[ColumnSchema]
    role: Role
    ids: IdMap
    forgotten: int = 0


def read_attributes(
    file_or_frame: Source,
    ids: IdMap,
    *,
    role: Role | None = None,
    columns: Sequence[Column] | None = None,
    schema: list[ColumnSchema] | None = None,
    max_width: int = 128,
    **spelling: Any,
) -> Attributes:
    """Read a table with your ids in its first column and their attributes beside them.

    A column may hold numbers, dates, categories, several categories (`"drama|comedy"`, or a
    list), free text, or lists of numbers. Cells may be empty. The formats are those of
    `read_events`.

    Args:
        file_or_frame: As in `read_events`.
        ids: The map that came with the events.
        role: In a bipartite map, whether the ids are of sources or destinations. By default the
            first column's name tells, or else the ids do.
        columns: The columns to use, by name or by position from 0. By default, all.
        schema: The `schema` of an earlier table, to encode this one in the same way.
        max_width: The most features that one column of categories or text becomes. Its commonest
            values get a feature each, and the rest share features by a hash.
        **spelling: `dayfirst`, `decimal`, `separator`, `header` and `encoding` of `read_events`.

    Returns:
        The features with their node numbers.

    Raises:
        DataError: The table is broken, knows none of the events' ids, has two different rows for
            one id, or does not fit `schema`.

    Example:
        >>> from tgplug.io import read_events
        >>> _, ids = read_events(pd.DataFrame({"user": ["ann"], "item": ["mug"], "time": [1]}))
        >>> items = pd.DataFrame({"item": ["mug", "pen"], "price": [9, 3], "tags": ["a|b", "b"]})
        >>> first = read_attributes(items, ids)
        >>> first.nodes.tolist(), first.x[0, :3]
        ([1, 2], tensor([1.0000, 0.7071, 0.7071]))
        >>> later = read_attributes(items[1:], first.ids, schema=first.schema)
        >>> torch.equal(later.x[0], first.x[1])
        True
    """
    require_count("max_width", max_width, least=2)
    options = ReadOptions(**spelling)
    table = read_keyed(file_or_frame, ids, role, options, all_new=schema is not None)
    options = replace(options, decimal=options.decimal or _shared_decimal_mark(table))
    if schema is None:
        schema = _fit_schema(table, columns, max_width, options)
    found = []
    for part in schema:
        if (column := table.column(part["column"])) is None:
            had = f"The earlier attributes had the column {part['column']!r}"
            raise DataError(f"{had}. Add it, with empty cells where there is no value.")
        found.append(_read_column(table.columns[column], dict(part), options))
    x = np.hstack([features for features, _ in found])
    codes, nodes = pd.factorize(table.nodes)
    first = np.unique(codes, return_index=True)[1]
    if len(first) < len(x) and len(differing := np.flatnonzero((x != x[first[codes]]).any(axis=1))):
        name = table.ids.decode(table.nodes[differing[:1]])[0]
        cure = "Keep one, and write several values in one cell, as in 'a|b'."
        raise DataError(f"The id {name!r} has two different rows of attributes. {cure}")
    parsed = {name: cells for _, named in found for name, cells in named.items()}
    frame = pd.DataFrame(parsed, index=table.nodes).iloc[first]
    encoded = torch.tensor(nodes), torch.tensor(x[first])
    return Attributes(*encoded, frame, schema, table.role, table.ids, table.forgotten)


def encoded_width(part: ColumnSchema) -> int:
    """How many features one column of a schema becomes."""
    if part["kind"] == "categories":
        return len(part["values"]) + int(part["shared"])
    return int(part["width"] + part["gaps"])


def _fit_schema(
    table: KeyedTable, columns: Sequence[Column] | None, max_width: int, options: ReadOptions
) -> list[ColumnSchema]:
    finder = table.finder
    listed = [columns] if isinstance(columns, str) else columns
    chosen = finder.all[1:] if listed is None else [finder.position(c, "columns") for c in listed]
    named = {finder.label(column): table.columns[column] for column in chosen}
    parts = {name: _fit_column(values, name, max_width, options) for name, values in named.items()}
    schema = list(filter(None, parts.values()))
    unused = [repr(name) for name, part in parts.items() if not part]
    reason = "empty, or holds a different name in every row"
    if not schema:
        raise DataError(f"The table has no attribute: each column is {reason}.")
    if unused:
        warnings.warn(f"Left out {', '.join(unused)}: such a column is {reason}.", stacklevel=3)
    return schema


def _shared_decimal_mark(table: KeyedTable) -> str | None:
    """The mark on which the columns of numbers agree, so that 1.249,99 settles 1.200 beside it."""
    marks = set()
    for text in map(cells.as_text, filter(cells.is_text, table.columns[1:])):
        with suppress(DataError):  # This column proves nothing.
            mark = cells.find_decimal_mark([text])
            if mark and np.isfinite(cells.as_floats(cells.with_marks(text), mark)).all():
                marks.add(mark)
    return marks.pop() if len(marks) == 1 else None


def _fit_column(
    values: pa.Array, column: Column, max_width: int, options: ReadOptions
) -> ColumnSchema | None:
    """How to encode `values`, or None if they say nothing about a node."""
    is_list = cells.is_list(values)
    text = cells.as_text(values.flatten() if is_list else values).to_pylist()
    filled = [cell for cell in text if cell.lower() not in cells.MISSING]
    if not filled:
        return None
    sample = filled[:: 1 + len(filled) // 500]
    width = cells.feature_width(values)
    # Whole numbers are codes if the name says so, or if they come in lists of any length.
    coded = _CODE_WORDS.intersection(column_names.words(str(column))[-1:]) or (
        is_list and len(pc.unique(pc.list_value_length(values).drop_null())) > 1
    )
    for kind, test in (("number", cells.is_amount), ("date", cells.is_date)):
        share = 0 if coded else sum(map(test, sample)) / len(sample)
        if 0.5 <= share < 0.9:
            odd = next(cell for cell in sample if not test(cell))
            cause = f"Column {column!r} was read as categories, since {odd[:60]!r} is no {kind}"
            warnings.warn(f"{cause}. If it holds {kind}s, correct such cells.", stacklevel=5)
        elif share >= 0.9:
            part: ColumnSchema = {"column": column, "kind": kind, "width": width}
            part |= {"decimal": options.decimal, "dayfirst": options.dayfirst}
            return part | _fit_scale(_numbers(values, part, options))
    return _fit_categories(values, filled, column, max_width)


def _read_column(
    values: pa.Array, part: ColumnSchema, options: ReadOptions
) -> tuple[np.ndarray, dict[Column, Any]]:
    """A column's float32 features `[rows, F]`, zero for an empty cell, and its part of `frame`."""
    name = part["column"]
    if part["kind"] == "categories":
        sets = _values_of(values, part["split"])
        return _encode_categories(sets, part), {name: [tuple(sorted(one)) or None for one in sets]}
    numbers = _numbers(values, part, options)
    scaled = ((_signed_log(numbers) if part["log"] else numbers) - part["mean"]) / part["scale"]
    features = [np.nan_to_num(scaled).clip(-_LARGEST_Z, _LARGEST_Z)]
    if part["gaps"]:
        features.append(~np.isnan(numbers[:, :1]))
    named = {f"{name}_{n}" if part["width"] > 1 else name: row for n, row in enumerate(numbers.T)}
    return np.hstack(features, dtype=np.float32), named


def _numbers(values: pa.Array, part: ColumnSchema, options: ReadOptions) -> np.ndarray:
    """`[rows, width]` with NaN for an empty cell. Notes in `part` what spelling the cells prove."""
    text = None if cells.is_list(values) else cells.as_text(values)
    if text is None:
        numbers = cells.as_features(values, None, part["width"]).astype(np.float64)
        empty = np.asarray(pc.list_value_length(values).fill_null(0)) == 0
    else:
        empty = np.asarray(cells.are_missing(text))
        numbers = np.full((len(text), part["width"]), np.nan)
        if part["kind"] == "date":
            dayfirst = part["dayfirst"] if options.dayfirst is None else options.dayfirst
            spelling = ReadOptions(time_format="date", dayfirst=dayfirst)
            times = cells.parse_times(pa.chunked_array([text]), spelling, None)
            numbers[times.valid, 0] = times.values[times.valid]
            part["dayfirst"] = times.options.dayfirst
        elif not cells.is_text(values):
            numbers[:, 0] = cells.as_floats(values, None)
        else:
            decimal = options.decimal or cells.find_decimal_mark([text], part["decimal"])
            numbers[:, 0] = cells.as_floats(text, decimal)
            part["decimal"] = part["decimal"] or decimal
    if len(wrong := np.flatnonzero(~empty & ~np.isfinite(numbers).all(axis=1))):
        wanted = f"a {part['kind']}" if part["width"] == 1 else f"{part['width']} numbers"
        raise DataError(
            f"{str(values[wrong[0]].as_py())[:60]!r} in the attribute column {part['column']!r} is "
            f"not {wanted}, unlike the rest. Correct it, or leave the cell empty."
        )
    return numbers


def _fit_scale(numbers: np.ndarray) -> ColumnSchema:
    present = numbers[~np.isnan(numbers)]
    part = {"gaps": len(present) < numbers.size, "log": False, "mean": 0.0, "scale": 1.0}
    # Flags, shares and embeddings are fine as they are.
    if np.abs(present).max() <= 1:
        return part
    if np.abs(present - present.mean()).max() > _LARGEST_Z * present.std():
        part["log"] = True
        present = _signed_log(present)
    scale = present.std() or np.abs(present).max()
    return part | {"mean": float(present.mean()), "scale": float(scale)}


def _signed_log(numbers: np.ndarray) -> np.ndarray:
    return np.asarray(np.sign(numbers) * np.log1p(np.abs(numbers)))


def _fit_categories(
    values: pa.Array, filled: list[str], column: Column, max_width: int
) -> ColumnSchema | None:
    def counted(split: str) -> Counter[str]:
        return Counter(value for cell in _values_of(values, split) for value in cell)

    split = r"\|"
    counts = counted(split)
    # A comma or a semicolon separates values only if that leaves fewer distinct ones.
    if any("," in cell or ";" in cell for cell in filled) and len(counted("[|;,]")) < len(counts):
        split = "[|;,]"
        counts = counted(split)
    if len(filled) >= _ROWS_TO_JUDGE and len(counts) > 0.9 * counts.total():
        split = _WORDS
        counts = counted(split)
        if len(counts) > 0.9 * counts.total() or not any(" " in cell for cell in filled):
            return None
    commonest = sorted(counts, key=lambda value: (-counts[value], value))
    spare = min(_SPARE_FEATURES, max_width // 2)
    own = commonest if len(counts) + spare <= max_width else commonest[: max_width // 2]
    shared = spare if len(own) == len(counts) else max_width - len(own)
    return {"column": column, "kind": "categories", "split": split, "values": own, "shared": shared}


def _values_of(values: pa.Array, split: str) -> list[set[str]]:
    """Each cell's values, without the differences in spelling that saving a file makes."""
    is_list = cells.is_list(values)
    listed = (values if is_list else cells.as_text(values)).to_pylist()
    texts = ["|".join(map(str, cell or ())) for cell in listed] if is_list else listed
    parsed = {}
    for text in set(texts):
        plain = unicodedata.normalize("NFKC", text).casefold()
        parts = (part.strip(" .[]'\"") for part in re.split(split, plain))
        parsed[text] = {re.sub(r"^(\d+)\.0$", r"\1", part) for part in parts if part}
    return [parsed[text] for text in texts]


def _encode_categories(values: list[set[str]], part: ColumnSchema) -> np.ndarray:
    own = {value: place for place, value in enumerate(part["values"])}
    features = np.zeros((len(values), len(own) + part["shared"]), dtype=np.float32)
    for row, cell in enumerate(values):
        for value in sorted(cell):
            if value in own:
                features[row, own[value]] += 1 / len(cell) ** 0.5
            else:
                # With random signs, values that share a feature cancel out on average.
                code, odd = divmod(zlib.crc32(value.encode()), 2)
                features[row, len(own) + code % part["shared"]] += (2 * odd - 1) / len(cell) ** 0.5
    return features
