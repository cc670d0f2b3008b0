"""Reads a table of node attributes into a matrix of features."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from tgplug._common import require_count
from tgplug.errors import DataError
from tgplug.io.id_map import IdMap, Role
from tgplug.io.parse.attribute_columns import ColumnSchema, encode_column, fit_column, parse_column
from tgplug.io.parse.formats import Source
from tgplug.io.parse.keyed import KeyedTable, read_keyed
from tgplug.io.parse.table import Column, ReadOptions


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
    """

    nodes: Tensor
    x: Tensor
    frame: pd.DataFrame
    schema: list[ColumnSchema]
    role: Role
    ids: IdMap


def read_attributes(
    file_or_frame: Source,
    ids: IdMap,
    *,
    role: Role | None = None,
    columns: Sequence[Column] | None = None,
    schema: list[ColumnSchema] | None = None,
    max_width: int = 128,
    dayfirst: bool | None = None,
    decimal: str | None = None,
    separator: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
) -> Attributes:
    """Read a table with your ids in its first column and their attributes beside them.

    A column may hold numbers, dates, categories, several categories (`"drama|comedy"`, or a
    list), free text, or lists of numbers. Cells may be empty. The formats are those of
    `read_events`.

    Args:
        file_or_frame: A file, compressed or not, or a pandas DataFrame.
        ids: The map that came with the events.
        role: In a bipartite map, whether the ids are of sources or destinations. By default the
            first column's name tells, or else the ids do.
        columns: The columns to use, by name or by position from 0. By default, all.
        schema: The `schema` of an earlier table, to encode this one in the same way.
        max_width: The most features that one column of categories or text becomes. Its commonest
            values get a feature each, and the rest share features by a hash.
        dayfirst: As in `read_events`.
        decimal: As in `read_events`.
        separator: As in `read_events`.
        header: As in `read_events`.
        encoding: As in `read_events`.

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
    options = ReadOptions(
        dayfirst=dayfirst, decimal=decimal, separator=separator, header=header, encoding=encoding
    )
    table = read_keyed(file_or_frame, ids, role, options, all_new=schema is not None)
    if schema is None:
        schema = _fit(table, columns, max_width, options)
    given = [(_cells(table, part), dict(part), options) for part in schema]
    x = np.hstack([encode_column(*column) for column in given])
    codes, nodes = pd.factorize(table.nodes)
    first = np.unique(codes, return_index=True)[1]
    if len(first) < len(x) and len(differing := np.flatnonzero((x != x[first[codes]]).any(axis=1))):
        raise DataError(
            f"The id {table.ids.decode(table.nodes[differing[:1]])[0]!r} has two different rows "
            "of attributes. Keep one, and write several values in one cell, as in 'a|b'."
        )
    parsed = {name: cells for column in given for name, cells in parse_column(*column).items()}
    frame = pd.DataFrame(parsed, index=table.nodes).iloc[first]
    return Attributes(
        torch.tensor(nodes), torch.tensor(x[first]), frame, schema, table.role, table.ids
    )


def _fit(
    table: KeyedTable, columns: Sequence[Column] | None, max_width: int, options: ReadOptions
) -> list[ColumnSchema]:
    finder = table.finder
    listed = [columns] if isinstance(columns, str) else columns
    chosen = [finder.position(column, "columns", options) for column in listed or ()]
    schema, unused = [], []
    for column in finder.all[1:] if columns is None else chosen:
        part = fit_column(table.rows.columns[column], finder.label(column), max_width, options)
        schema += [part] if part else []
        unused += [] if part else [repr(finder.label(column))]
    reason = "empty, or holds a different name in every row"
    if not schema:
        raise DataError(f"The table has no attribute: each column is {reason}.")
    if unused:
        warnings.warn(f"Left out {', '.join(unused)}: such a column is {reason}.", stacklevel=3)
    return schema


def _cells(table: KeyedTable, part: ColumnSchema) -> pa.Array:
    try:
        return table.rows.columns[table.finder.position(part["column"], "columns", ReadOptions())]
    except DataError:
        raise DataError(
            f"The earlier attributes had the column {part['column']!r}, and this table lacks it. "
            "Add it, with empty cells where there is no value."
        ) from None
