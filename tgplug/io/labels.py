"""Reads a table of node labels."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from tgplug.errors import DataError
from tgplug.io.id_map import IdMap, Role
from tgplug.io.parse import cells, column_names
from tgplug.io.parse.formats import Source
from tgplug.io.parse.keyed import KeyedTable, read_keyed
from tgplug.io.parse.rows import decimal_mark, tidy_ids
from tgplug.io.parse.table import Column, ReadOptions, option
from tgplug.io.parse.times import parse_times


@dataclass(frozen=True, eq=False)
class Labels:
    """The labelled rows of a table, in its order and without exact repeats.

    Attributes:
        nodes: `[n]` node numbers.
        labels: The `n` labels, as text.
        t: `[n]` the labels' times, if the table has them, in the form that `read_events` gives.
        role: Whether the nodes are sources or destinations. It matters only in a bipartite map.
        ids: The map that was given, extended by any id in the table that has no event yet.
    """

    nodes: Tensor
    labels: list[str]
    t: Tensor | None
    role: Role
    ids: IdMap


def read_labels(
    file_or_frame: Source,
    ids: IdMap,
    *,
    label: Column | None = None,
    time: Column | None = None,
    role: Role | None = None,
    time_format: str | None = None,
    dayfirst: bool | None = None,
    separator: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
) -> Labels:
    """Read a table with your ids in its first column and their labels beside them.

    A row with an empty label is left out. The formats are those of `read_events`.

    Args:
        file_or_frame: A file, compressed or not, or a pandas DataFrame.
        ids: The map that came with the events.
        label: The label column, by name or by position from 0. By default, the second.
        time: The column of the labels' times. By default, the one named like a time, if any.
        role: In a bipartite map, whether the ids are of sources or destinations. By default the
            first column's name tells, or else the ids do.
        time_format: As in `read_events`.
        dayfirst: As in `read_events`.
        separator: As in `read_events`.
        header: As in `read_events`.
        encoding: As in `read_events`.

    Returns:
        The labels with their node numbers.

    Raises:
        DataError: The table is broken, knows none of the events' ids, or gives one id two labels
            for one time.

    Example:
        >>> from tgplug.io import read_events
        >>> _, ids = read_events(pd.DataFrame({"src": ["ann"], "dst": ["bo"], "time": [1]}))
        >>> teams = read_labels(pd.DataFrame({"id": ["bo", "ann"], "team": ["red", "blue"]}), ids)
        >>> teams.nodes.tolist(), teams.labels
        ([1, 0], ['red', 'blue'])
    """
    options = ReadOptions(
        time_format=time_format,
        dayfirst=dayfirst,
        separator=separator,
        header=header,
        encoding=encoding,
    )
    table = read_keyed(file_or_frame, ids, role, options, all_new=False)
    label_at, time_at = _columns(table, label, time, options)
    names = tidy_ids(cells.as_ids(table.rows.columns[label_at], "label"), None)
    rows = pd.DataFrame({"node": table.nodes, "label": names.to_pylist(), "t": 0})
    labelled = _is_label(rows["label"])
    if time_at is not None:
        rows["t"] = _times(table, time_at, labelled, options)
    rows = rows[labelled].drop_duplicates()
    clashes = rows[rows.duplicated(["node", "t"], keep=False)].sort_values(["node", "t"])
    if len(clashes):
        raise DataError(
            f"The id {table.ids.decode(clashes['node'][:1])[0]!r} has both the labels "
            f"{' and '.join(map(repr, clashes['label'][:2]))}. Keep one, or say when each holds "
            "in a column called 'time'."
        )
    t = None if time_at is None else torch.tensor(rows["t"].to_numpy())
    nodes = torch.tensor(rows["node"].to_numpy(np.int64))
    return Labels(nodes, rows["label"].tolist(), t, table.role, table.ids)


def _columns(
    table: KeyedTable, label: Column | None, time: Column | None, options: ReadOptions
) -> tuple[int, int | None]:
    finder = table.finder
    labels = [] if label is None else [finder.position(label, "label", options)]
    others = [column for column in finder.all[1:] if column not in labels]
    times = [c for c in others if column_names.key(finder.label(c)) in column_names.TIME]
    if time is not None:
        times = [finder.position(time, "time", options)]
    labels += [column for column in others if column not in times[:1]]
    if not labels or labels[0] == 0:
        raise DataError("The labels need a column of their own, beside the ids and any times.")
    return labels[0], times[0] if times else None


def _is_label(labels: pd.Series) -> np.ndarray:
    distinct = set(labels) - {""}
    doubtful = sorted(label for label in distinct if label.lower() in cells.MISSING)
    if all(map(cells.is_number, distinct.difference(doubtful))):
        distinct.difference_update(doubtful)
    elif doubtful:
        warnings.warn(
            f"The label {doubtful[0]!r} counts as a class. If it means that there is no label, "
            "leave those cells empty.",
            stacklevel=3,
        )
    if len({label.casefold() for label in distinct}) < len(distinct):
        warnings.warn("Labels that differ only in letter case count as two classes.", stacklevel=3)
    return np.asarray(labels.isin(distinct))


def _times(table: KeyedTable, column: int, needed: np.ndarray, options: ReadOptions) -> np.ndarray:
    values = table.rows.columns[column]
    values = cells.as_text(values) if cells.is_text(values) else values
    times = parse_times(pa.chunked_array([values]), options, decimal_mark(table.rows, [column]))
    if len(wrong := np.flatnonzero(needed & ~times.valid)):
        raise DataError(
            f"In row {table.rows.lines[wrong[0]]} of the labels, {values[wrong[0]].as_py()!r} is "
            f"not a time. Correct it, or give its spelling as {option('time_format')}."
        )
    return times.values
