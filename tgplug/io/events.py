"""The one reader of event tables."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch_geometric.data import TemporalData

from tgplug.errors import DataError, SettingError
from tgplug.io.id_map import ROLES, IdMap, Role, fingerprint
from tgplug.io.parse import column_names
from tgplug.io.parse.columns import ColumnFinder, Roles, is_unix_time
from tgplug.io.parse.formats import Source, read_source
from tgplug.io.parse.rows import (
    IdColumn,
    Rows,
    may_be_two_kinds,
    number_nodes,
    number_types,
    without_blank_rows,
)
from tgplug.io.parse.table import READ_OPTIONS, Column, ReadOptions, Table, option
from tgplug.io.parse.times import Times

_TWO_KINDS_OR_ONE = (
    "Some numbers occur at both ends, and nothing tells whether source 7 and destination 7 are one "
    "node. If they are two kinds, such as users and items, pass bipartite=True (--bipartite); "
    "if they share their ids, bipartite=False (--no-bipartite)."
)
_DROP_OR_KEEP = (
    'pass placeholders="drop" (--placeholders drop); if not, placeholders="keep" '
    "(--placeholders keep)."
)


@dataclass(frozen=True)
class Reading:
    """Events, and what was understood of the table that they came from."""

    events: TemporalData
    ids: IdMap
    options: dict[str, Any]
    """JSON-able `ReadOptions` with which a later file of the same layout is read the same way."""
    description: str
    ignored: dict[Column, str]
    """The columns left unused, each with the reason."""
    skipped: int
    place: Callable[[int], str] = str
    """Where an event, given by its position in `events`, stands in the table: "line 17"."""
    warnings: Sequence[str] = ()
    """The guesses that could be wrong, each with the option that settles it."""
    unsettled: Sequence[str] = ()
    """Those of them that a deployment must not build on."""
    forgotten: int = 0
    """How many rows were left out because the id map bars one of their ids."""
    guessed_shared: bool = False
    """Whether both ends share their ids only because nothing said otherwise."""

    def warn(self, *, stacklevel: int) -> None:
        skipped = [f"Skipped {self.skipped} broken row(s)."] if self.skipped else []
        for text in (*self.warnings, *skipped):
            warnings.warn(text, stacklevel=stacklevel + 1)


def read_events(
    file_or_frame: Source,
    *,
    src: Column | None = None,
    dst: Column | None = None,
    time: Column | Sequence[Column] | None = None,
    features: Sequence[Column] | None = None,
    weight: Column | None = None,
    edge_type: Column | Sequence[Column] | None = None,
    bipartite: bool | None = None,
    time_format: str | None = None,
    dayfirst: bool | None = None,
    timezone: str | None = None,
    decimal: str | None = None,
    separator: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    placeholders: str | None = None,
    skip_bad_rows: bool = False,
    ids: IdMap | None = None,
) -> tuple[TemporalData, IdMap]:
    """Read a table of events: delimited text, JSON lines, Parquet or a DataFrame.

    Args:
        file_or_frame: A file, compressed or not, or a pandas DataFrame.
        src: The source column, by name or by position from 0. Found if left out.
        dst: The destination column.
        time: The time column, or a list of the columns of year, month, day and so on.
        features: The columns of `msg`; `[]` for none. By default, those that `ids` was first
            read with, in that order; else the numeric ones that are not labels, ids or counters.
        weight: A column of numbers, such as ratings, that becomes the events' float32 `weight`.
        edge_type: A column of types, such as view and purchase, that becomes the events' int64
            `edge_type`; `[]` for none. By default, one called `edge_type` or `relation`.
        bipartite: Whether sources and destinations are separate id spaces. By default they are
            if the columns are named like user and item.
        time_format: `"number"`, `"date"` or a strptime pattern.
        dayfirst: Whether 01/02/2024 is in February. Needed only if no date in the file tells.
        timezone: The zone of the dates that name none, such as `"Europe/Berlin"`. By default UTC.
            `"stated"` refuses them.
        decimal: The decimal mark, `"."` or `","`. Needed only if no number in the file tells.
        separator: The text between cells.
        header: Whether a text table has a row of names.
        encoding: The text encoding, if it is not UTF-8 and no byte-order mark tells it.
        placeholders: `"drop"` or `"keep"` the rows of an id such as `guest` that has many.
        skip_bad_rows: Leave out broken rows, with a warning that counts them, instead of raising.
        ids: The map of earlier events. Its ids keep their numbers in the map that is returned.

    Returns:
        The events, sorted stably by time, and the map between their node numbers and your ids.
        Numeric times stay as written and dates become Unix seconds: int64 if all are whole,
        else float64.

    Raises:
        DataError: The table is missing, broken or ambiguous.

    Warns:
        UserWarning: A guess could be wrong. The warning names the option that settles it.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"user": ["ann", "bo"], "item": ["mug", "mug"], "time": [9, 5]})
        >>> events, ids = read_events(table)
        >>> events.t.tolist(), ids.decode(events.src)
        ([5, 9], ['bo', 'ann'])
    """
    options = {name: value for name, value in locals().items() if name in READ_OPTIONS}
    reading = read_table(file_or_frame, ReadOptions(**options), ids=ids)
    reading.warn(stacklevel=2)
    return reading.events, reading.ids


def read_table(source: Source, options: ReadOptions, *, ids: IdMap | None = None) -> Reading:
    """`read_events`, with an account of what was understood."""
    if ids is not None and not isinstance(ids, IdMap):
        raise SettingError(
            f"ids must be an IdMap, not {type(ids).__name__}. It is the second result of an "
            "earlier call: `events, ids = read_events(file)`."
        )
    if ids is not None and options.features is None and ids.feature_columns is not None:
        inherited = (*options.inherited, "features")
        options = replace(options, features=ids.feature_columns, inherited=inherited)
    if ids is not None and options.edge_type in (None, []):
        column = ids.edge_type_column if ids.edge_types else []
        options = replace(options, edge_type=column, inherited=(*options.inherited, "edge_type"))
    if ids is not None and options.bipartite not in (None, ids.bipartite):
        raise SettingError(
            f"bipartite={options.bipartite} contradicts the earlier ids, which have "
            f"bipartite={ids.bipartite}. Leave the option out."
        )
    return read_source(source, options, lambda table: _read(table, options, ids))


def _read(table: Table, options: ReadOptions, ids: IdMap | None) -> Reading:
    blocks = map(without_blank_rows, table.blocks)
    head = next((block for block in blocks if block.lines or block.broken), None)
    if head is None:
        return _no_events(table, options, ids)
    if not head.lines and not options.skip_bad_rows:
        line, fault = head.broken[0]
        raise DataError(f"In {table.row_word} {line}, {fault}. Correct it, or the header.")
    finder = ColumnFinder(table.names, head)
    roles = finder.find(options)
    rows = Rows(finder, roles, head, options, table.row_word)
    for block in chain([head], blocks):
        rows.add(block)
    ends = [rows.ids("src", roles.src, ids), rows.ids("dst", roles.dst, ids)]
    types = [rows.ids("edge_type", column, None) for column in roles.edge_type]
    times = rows.times()
    t, order = _in_time_order(times.values, rows.usable())
    ends = [replace(end, codes=end.codes[order]) for end in ends]
    said = (options.bipartite, table.bipartite, roles.bipartite)
    bipartite = next((answer for answer in said if answer is not None), None)
    earlier = IdMap(bipartite=bool(bipartite)) if ids is None else ids
    doubts, unsettled, dropped = _judge_placeholders(finder, roles, ends, earlier, options)
    earlier = earlier.barring(dropped)
    whole_rows = len(order)
    if earlier.barred:
        kept = ~np.logical_or(*map(_are_barred, ends, ROLES, (earlier, earlier)))
        t = t[kept]
        order = order[kept]
        ends = [replace(end, codes=end.codes[kept]) for end in ends]
    is_first = ids is None
    ids, src, dst = number_nodes(earlier, *ends)
    if is_first:
        if not len(order):
            raise DataError("No row is a whole event. Read it without skipping to see why.")
        if options.time is None and len(t) > 2 and t[0] == t[-1]:
            doubts.append(_constant_time_warning(finder, roles.time[0], times))
        labels = [column_names.key(finder.label(end)) for end in (roles.src, roles.dst)]
        # TGN's and DyGLib's files, which also have "idx", number two kinds of node apart.
        is_prepared = labels == ["u", "i"] and "idx" in (table.names or ())
        if bipartite is None and labels == ["u", "i"] and not np.isin(src, dst).any():
            ids, src, dst = number_nodes(IdMap(bipartite=True).barring(dropped), *ends)
        elif bipartite is None and not is_prepared and may_be_two_kinds(ids, src, dst):
            unsettled.append(_TWO_KINDS_OR_ONE)
    fields = {"src": src, "dst": dst, "t": t}
    if roles.features:
        fields["msg"] = rows.numbers(roles.features, order)
    if roles.weight:
        fields["weight"] = rows.numbers(roles.weight, order)[:, 0]
    for column, kinds in zip(roles.edge_type, types, strict=True):
        # Earlier events without types count as type 0.
        known = ids.edge_types or ([] if is_first else [""])
        names, fields["edge_type"] = number_types(replace(kinds, codes=kinds.codes[order]), known)
        ids = ids.with_edge_types(names, finder.label(column))
    time, features = (list(map(finder.label, part)) for part in (roles.time, roles.features))
    understood = replace(
        options,
        src=finder.label(roles.src),
        dst=finder.label(roles.dst),
        time=time if len(time) > 1 else time[0],
        features=features,
        weight=finder.label(roles.weight[0]) if roles.weight else None,
        edge_type=finder.label(roles.edge_type[0]) if types else [],
        bipartite=ids.bipartite,
        time_format=times.time_format,
        dayfirst=times.dayfirst,
        timezone=times.timezone,
        decimal=rows.decimal,
        header=options.header if table.names else False,
    )
    used = {roles.src, roles.dst, *roles.time, *roles.clock, *roles.weight, *roles.features}
    unused = [column for column in finder.all if column not in (*used, *roles.edge_type)]
    return Reading(
        TemporalData(**{name: torch.from_numpy(value) for name, value in fields.items()}),
        ids.with_feature_columns(features),
        _options_to_store(understood),
        table.description,
        {finder.label(c): finder.no_feature(c) or "not among the features" for c in unused},
        rows.skipped,
        rows.places(order),
        [*finder.warnings, *doubts, *unsettled],
        unsettled,
        forgotten=whole_rows - len(order),
        guessed_shared=is_first and bipartite is None and not ids.bipartite,
    )


def _judge_placeholders(
    finder: ColumnFinder, roles: Roles, ends: list[IdColumn], ids: IdMap, options: ReadOptions
) -> tuple[list[str], list[str], list[str]]:
    """Warnings, graver ones, and the fingerprints of the ids to drop."""
    doubts: list[str] = []
    unsettled: list[str] = []
    dropped: list[str] = []
    for name, role, end in zip(("src", "dst"), ROLES, ends, strict=True):
        column = finder.label(getattr(roles, name))
        spelled = end.placeholders()
        found = spelled | end.outsized(are_customers=ids.bipartite and role == "source")
        # One row of `guest` in an earlier table decided nothing, if that left the option open.
        reopened = spelled if "placeholders" in options.inherited or options.placeholders else {}
        for suspect, count in (end.giant() | found).items():
            cause = (
                f"The id {suspect!r} in column {column!r} is one node with {count} of the "
                f"{len(end.codes)} events. If it stands for an unknown id, choose another "
                f"column with {option(name)}, or "
            )
            is_known = suspect in ids.numbers(role) and suspect not in reopened
            if is_known or ids.bars([suspect], role)[0] or options.placeholders == "keep":
                continue
            if suspect not in found:
                doubts.append(f"{cause}remove those events.")
            elif options.placeholders == "drop":
                dropped.append(fingerprint(suspect, role))
            else:
                unsettled.append(cause + _DROP_OR_KEEP)
    return doubts, unsettled, dropped


def _are_barred(end: IdColumn, role: Role, ids: IdMap) -> np.ndarray:
    return ids.bars(end.names.to_pylist(), role)[end.codes]


def _constant_time_warning(finder: ColumnFinder, column: int, times: Times) -> str:
    """The warning about a time column that never changes. Raises if nothing says it is one."""
    cause = f"Column {finder.label(column)!r} has the same value in every row"
    if finder.names or times.time_format == "date" or is_unix_time(str(times.values[0])):
        return f"{cause}, and was taken as the time. Confirm it with {option('time')}."
    raise DataError(f"{cause}, so the table has no times. If that is one, say {option('time')}.")


def _no_events(table: Table, options: ReadOptions, ids: IdMap | None) -> Reading:
    """A quiet day is fine once there are earlier events."""
    if ids is None:
        raise DataError("The table holds no event. Export it again with its rows.")
    events = TemporalData(*(torch.zeros(0, dtype=torch.long) for _ in range(3)))
    if options.features:
        events.msg = torch.zeros(0, len(options.features))
    if options.weight is not None:
        events.weight = torch.zeros(0)
    if ids.edge_types:
        events.edge_type = torch.zeros(0, dtype=torch.long)
    return Reading(events, ids, _options_to_store(options), table.description, {}, 0)


def _options_to_store(options: ReadOptions) -> dict[str, Any]:
    # Leaving rows out is a choice to make for each file.
    passing = ("skip_bad_rows", "inherited")
    return {name: value for name, value in asdict(options).items() if name not in passing}


def _in_time_order(t: np.ndarray, rows: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The times of `rows` (None for all) in stable order, and those rows in that order."""
    if rows is not None:
        t = t[rows]
        t, order = _in_time_order(t if (t % 1).any() else t.astype(np.int64), None)
        return t, rows[order]
    order = np.arange(len(t))
    if not (t[1:] < t[:-1]).any():
        return t.copy(), order
    bits = len(t).bit_length()
    first = t.min()
    if t.dtype.kind == "f" or (int(t.max()) - int(first)).bit_length() + bits > 63:
        order = np.argsort(t, kind="stable")
        return t[order], order
    # Sorting time and position packed in one integer is several times faster than argsort.
    packed = t - first
    packed <<= bits
    packed |= order
    packed.sort()
    np.bitwise_and(packed, (1 << bits) - 1, out=order)
    packed >>= bits
    packed += first
    return packed, order
