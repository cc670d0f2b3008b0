"""Reads a table of node labels."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from tgplug.errors import DataError
from tgplug.io.id_map import IdMap, Role, folded
from tgplug.io.parse import cells, column_names
from tgplug.io.parse.formats import Source
from tgplug.io.parse.ids import tidy_ids
from tgplug.io.parse.keyed import KeyedTable, read_keyed, role_named, spelled_like
from tgplug.io.parse.table import Column, ReadOptions, option, require_within

Schema = Mapping[str, Any]
# These may be classes, as North America or no symptom is. The other spellings of a gap cannot.
_DOUBTFUL = frozenset({"na", "none", "nil", "-", "unknown", "undefined", "missing", "tbd"})
_NO_LABEL = (cells.MISSING - _DOUBTFUL) | {"unlabelled", "unlabeled"}
_LABEL_NAMES = frozenset({"label", "labels", "class", "target"})
_MOST_LONE_CLASSES = 1000
_NAME_IT = f"Name the labels' column with {option('label')}."


@dataclass(frozen=True, eq=False)
class Labels:
    """The labelled rows of a table, in its order and without exact repeats.

    Attributes:
        nodes: `[n]` node numbers.
        labels: The `n` labels, as text.
        t: `[n]` the labels' times, if the table has them, in the form that `read_events` gives.
        role: Whether the nodes are sources or destinations. It matters only in a bipartite map.
        ids: The map that was given, extended by any id in the table that has no event yet.
        schema: The columns and the classes, as a plain dict that JSON can store.
        forgotten: How many rows were left out because the map bars their id.
    """

    nodes: Tensor
    labels: list[str]
    t: Tensor | None
    role: Role
    ids: IdMap
    schema: dict[str, Any]
    forgotten: int


def read_labels(
    file_or_frame: Source,
    ids: IdMap,
    *,
    label: Column | None = None,
    time: Column | None = None,
    unlabelled: str | Sequence[str] | None = None,
    role: Role | None = None,
    schema: Mapping[str, Any] | None = None,
    **spelling: Any,
) -> Labels:
    """Read a table with your ids in its first column and their labels beside them.

    A row whose label is empty, `N/A` or the like is left out. Labels that differ only in spaces
    or, beyond two letters, in case are one class. The formats are those of `read_events`.

    Args:
        file_or_frame: As in `read_events`.
        ids: The map that came with the events.
        label: The label column, by name or by position from 0. By default, the second.
        time: The column of the labels' times. By default, the one named like a time, if any;
            `created_at` and the like count only if a label changes.
        unlabelled: Words such as `"NA"` or `"unknown"` that mean no label here. The other such
            words are classes, so `""` keeps them all.
        role: In a bipartite map, whether the ids are of sources or destinations. By default the
            first column's name tells, or else the ids do.
        schema: The `schema` of an earlier table, to read this one in the same way.
        **spelling: `time_format`, `dayfirst`, `timezone`, `separator`, `header` and `encoding`, as
            in `read_events`.

    Returns:
        The labels with their node numbers.

    Raises:
        DataError: The table is broken or ambiguous, knows none of the events' ids, gives one id
            two labels for one time, or does not fit `schema`.

    Example:
        >>> from tgplug.io import read_events
        >>> _, ids = read_events(pd.DataFrame({"src": ["ann"], "dst": ["bo"], "time": [1]}))
        >>> teams = read_labels(pd.DataFrame({"id": ["bo", "ann"], "team": ["red", "blue"]}), ids)
        >>> teams.nodes.tolist(), teams.labels
        ([1, 0], ['red', 'blue'])
    """
    first = schema or {}
    options = ReadOptions(**spelling)
    if options.dayfirst is None:
        options = replace(options, dayfirst=first.get("dayfirst"))
    table = read_keyed(file_or_frame, ids, role or first.get("role"), options, all_new=False)
    finder = table.finder
    if first and ids.bipartite and (role or role_named(finder.label(0))) not in (None, table.role):
        raise DataError(f"The earlier labels were of {table.role}s, not of {finder.label(0)!r}.")
    label_at, times, guessed = _columns(table, label, time, first)
    classes = first.get("classes", [])
    words = [unlabelled] if isinstance(unlabelled, str) else list(unlabelled or ())
    words = sorted({word.casefold() for word in (*words, *first.get("unlabelled", ()))})
    names = _respelled(table.columns[label_at], classes)
    rows = pd.DataFrame({"node": table.nodes, "label": names, "t": 0})
    labelled = _is_label(rows["label"], words, classes, settled=unlabelled is not None)
    if guessed:
        _check_guess(table, label_at, times, rows[labelled].drop_duplicates(), first)
    time_at = _time_column(table, time, times, rows[labelled], first)
    if time_at is not None:
        found = _times(table, time_at, labelled, options)
        rows["t"] = found.values
        options = found.options
    rows = rows[labelled].drop_duplicates()
    kinds = sorted({*classes, *rows["label"]})
    require_within("classes", len(kinds))
    if len(kinds) - len(classes) > max(len(rows) / 2, _MOST_LONE_CLASSES):
        raise DataError(f"{len(rows):,} labels are too few for {len(kinds):,} classes. {_NAME_IT}")
    clashes = rows[rows.duplicated(["node", "t"], keep=False)].sort_values(["node", "t"])
    if len(clashes):
        cure = "" if first else ", or say when each holds in a column called 'time'"
        raise DataError(
            f"The id {table.ids.decode(clashes['node'][:1])[0]!r} has both the labels "
            f"{' and '.join(map(repr, clashes['label'][:2]))}. Keep one{cure}."
        )
    t = None if time_at is None else torch.tensor(rows["t"].to_numpy())
    nodes = torch.tensor(rows["node"].to_numpy(np.int64))
    schema = {
        "label": finder.label(label_at) if finder.names or not guessed else None,
        "time": None if time_at is None else finder.label(time_at),
        "role": table.role,
        "unlabelled": words,
        "dayfirst": options.dayfirst,
        "classes": kinds,
    }
    return Labels(nodes, rows["label"].tolist(), t, table.role, table.ids, schema, table.forgotten)


def _columns(
    table: KeyedTable, label: Column | None, time: Column | None, first: Schema
) -> tuple[int, list[int], bool]:
    """The labels' column, those that may hold times, and whether the former is only a guess."""
    finder = table.finder

    def place(given: Column | None, role: str) -> int | None:
        earlier = None if first.get(role) is None else table.column(first[role])
        return earlier if given is None else finder.position(given, role)

    label_at = place(label, "label")
    time_at = place(time, "time")
    others = [column for column in finder.all[1:] if column != label_at]
    named = [c for c in others if column_names.key(finder.label(c)) in column_names.TIME]
    times = named if time_at is None else [time_at]
    labels = [c for c in others if c not in named + times] if label_at is None else [label_at]
    if not labels or labels[0] in (0, time_at):
        raise DataError("The labels need a column of their own, beside the ids and any times.")
    return labels[0], times, label_at is None


def _check_guess(
    table: KeyedTable, column: int, times: list[int], rows: pd.DataFrame, first: Schema
) -> None:
    """Refuse a column that was taken for its place alone, if anything speaks against it."""
    finder = table.finder
    name = finder.label(column)
    rivals = [finder.label(c) for c in finder.all[1:] if c not in (column, *times)]
    distinct = set(rows["label"])
    if first:
        renamed = first["label"] is not None and finder.names
        if (rivals or renamed) and 2 * len(distinct & set(first["classes"])) < len(distinct):
            lacks = "" if first["label"] is None else f"There is no column {first['label']!r}. "
            raise DataError(f"{lacks}Column {name!r} holds other labels than before. {_NAME_IT}")
    elif len(rows) >= (3 if rivals else 5) and len(distinct) > 0.9 * len(rows):
        raise DataError(f"Nearly every label in column {name!r} differs from the rest. {_NAME_IT}")
    elif finder.values[column].mostly(cells.is_date):
        raise DataError(f"Column {name!r} holds dates, which are seldom labels. {_NAME_IT}")
    elif column_names.key(name) not in _LABEL_NAMES:
        for rival in (other for other in rivals if column_names.key(other) in _LABEL_NAMES):
            raise DataError(f"The labels could be in column {name!r} or {rival!r}. {_NAME_IT}")


def _time_column(
    table: KeyedTable, time: Column | None, times: list[int], rows: pd.DataFrame, first: Schema
) -> int | None:
    if time is None and first and first["time"] is None:
        return None
    if first and not times:
        raise DataError(f"The earlier labels had times. Add a column called {first['time']!r}.")
    # When a thing was made says nothing of when its label holds.
    plain = [c for c in times if not column_names.key(table.finder.label(c)).startswith("created")]
    if time is not None or first or rows.drop_duplicates()["node"].duplicated().any():
        plain += times
    return next(iter(plain), None)


def _respelled(column: pa.Array, classes: Collection[str]) -> list[str]:
    """Each cell as its class is spelled: in `classes`, or else most often in the column."""

    def plain(label: str) -> str:
        return re.sub(r"^(\d+)\.0$", r"\1", " ".join(label.replace("\0", "").split()))

    labels = tidy_ids(cells.as_ids(column, "label"), None).to_pylist()
    counts = Counter(labels)
    commonest_last = map(plain, sorted(counts, key=lambda label: (counts[label], label)))
    usual = {folded(label): label for label in commonest_last}
    usual = dict(zip(usual, spelled_like(list(usual.values()), classes), strict=True))
    usual |= {folded(plain(label)): label for label in classes}
    spelling = {label: usual[folded(plain(label))] for label in counts} | {c: c for c in classes}
    return [spelling[label] for label in labels]


def _is_label(
    labels: pd.Series, unlabelled: Collection[str], classes: Collection[str], *, settled: bool
) -> np.ndarray:
    distinct = {label for label in set(labels) if label.casefold() not in {*_NO_LABEL, *unlabelled}}
    doubtful = {label for label in distinct - set(classes) if label.casefold() in _DOUBTFUL}
    if doubtful and not settled:
        if not all(map(cells.is_number, distinct.union(classes) - doubtful)):
            raise DataError(
                f"The label {min(doubtful)!r} may be a class, or mean that there is none. Pass "
                f"unlabelled={min(doubtful)!r} (--unlabelled {min(doubtful)}) to leave out its "
                "rows, or unlabelled='' (--unlabelled '') to learn it as a class."
            )
        distinct -= doubtful
    return np.asarray(labels.isin(distinct))


def _times(table: KeyedTable, column: int, needed: np.ndarray, options: ReadOptions) -> cells.Times:
    values = table.columns[column]
    values = cells.as_text(values) if cells.is_text(values) else values
    decimal = cells.find_decimal_mark([values])
    times = cells.parse_times(pa.chunked_array([values]), options, decimal)
    if len(wrong := np.flatnonzero(needed & ~times.valid)):
        raise DataError(
            f"For the id {table.ids.decode(table.nodes[wrong])[0]!r}, {str(values[wrong[0]])!r} "
            f"is not a time. Correct it, or give its spelling as {option('time_format')}."
        )
    return times
