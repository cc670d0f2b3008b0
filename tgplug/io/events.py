"""The one reader of event tables."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch_geometric.data import TemporalData

from tgplug.errors import DataError, SettingError
from tgplug.io.id_map import ROLES, IdMap, fingerprint
from tgplug.io.parse import column_names
from tgplug.io.parse import ids as id_columns
from tgplug.io.parse.columns import ColumnFinder, is_unix_time
from tgplug.io.parse.formats import Source, open_table
from tgplug.io.parse.ids import IdColumn, number_nodes, one_id_a_row
from tgplug.io.parse.rows import Rows, without_blank_rows
from tgplug.io.parse.table import READ_OPTIONS, Column, Question, ReadOptions, Table, option

_TWO_KINDS_OR_ONE = (
    "Some numbers occur at both ends, and nothing tells whether source 7 and destination 7 are one "
    "node. If they are two kinds, such as users and items, pass bipartite=True (--bipartite); "
    "if they share their ids, bipartite=False (--no-bipartite)."
)
_DROP_OR_KEEP = f"pass {option('placeholders', 'drop')}; if not, {option('placeholders', 'keep')}."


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
        for text in self.warnings:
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
    split: Column | Sequence[Column] | None = None,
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
    """Read a table of events: delimited text, JSON lines, Parquet, a workbook or one in memory.

    Args:
        file_or_frame: A file, a folder or list of files, a DataFrame, or an Arrow stream.
        src: The source column, by name or by position from 0. Found if left out.
        dst: The destination column.
        time: The time column, or a list of the columns of year, month, day and so on.
        features: The columns of `msg`; `[]` for none. By default, those that `ids` was first
            read with, in that order; else the numeric ones that are not labels, ids or counters.
        weight: A column of numbers, such as ratings, that becomes the events' float32 `weight`.
        edge_type: A column of types, such as view and purchase, that becomes the events' int64
            `edge_type`; `[]` for none. By default, one called `edge_type` or `relation`.
        split: An end whose cells list several ids, as in `"ann; bo"`, each an event; `[]` for none.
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
        cure = "It is the second result of an earlier call: `events, ids = read_events(file)`."
        raise SettingError(f"ids must be an IdMap, not {type(ids).__name__}. {cure}")
    if ids is not None and options.features is None and ids.feature_columns is not None:
        inherited = (*options.inherited, "features")
        options = replace(options, features=ids.feature_columns, inherited=inherited)
    if ids is not None and options.edge_type in (None, []):
        column: Any = ids.edge_type_column if ids.edge_types else []
        options = replace(options, edge_type=column, inherited=(*options.inherited, "edge_type"))
    if ids is not None and options.bipartite not in (None, ids.bipartite):
        raise SettingError(f"bipartite={options.bipartite} contradicts the earlier ids. Omit it.")
    try:
        with open_table(source, options) as table:
            return _read(table, options, ids)
    except Question as question:
        further = _further_questions(question, source, replace(options, rehearsal=True), ids)
        lines = dict.fromkeys("\n".join([str(question), *further]).split("\n"))
        raise DataError("\n".join(lines)) from None


def _further_questions(
    last: Question, source: Source, options: ReadOptions, ids: IdMap | None
) -> Iterator[str]:
    """What would be asked after `last` is answered, so that one more run is enough."""
    while options != (options := replace(options, **last.answer)):
        try:
            with open_table(source, options) as table:
                table.blocks = islice(table.blocks, 2)
                yield from _read(table, options, ids).unsettled
        except Question as question:
            last = question
            yield str(question).removeprefix(f"{source}: ")
        except DataError:
            return  # The guess was wrong.


def _read(table: Table, options: ReadOptions, earlier: IdMap | None) -> Reading:
    blocks = map(without_blank_rows, table.blocks)
    head = next((block for block in blocks if len(block.lines) or block.broken), None)
    if head is None:
        return _no_events(table, options, earlier)
    if not len(head.lines):
        line, fault = head.broken[0]
        raise DataError(f"In {head.place(line)}, {fault}. Correct it, or the header.")
    finder = ColumnFinder(table.names, head, table.partitions)
    roles = finder.find(options)
    rows = Rows(finder, roles, head, options)
    columns = roles["src"] + roles["dst"]
    labels = list(map(finder.label, columns))
    for block in chain([head], blocks):
        for end in columns:
            block = one_id_a_row(block, end, split=end in roles["split"])
        rows.add(block)
    t = rows.times()
    ends = [rows.ids("src", earlier), rows.ids("dst", earlier)]
    types = [rows.ids("edge_type", None) for _ in roles["edge_type"][:1]]
    if options.split is None:
        _refuse_lists(ends, labels)
    order = np.flatnonzero(rows.whole())
    t, ranks = (part.numpy() for part in torch.from_numpy(t[order]).sort(stable=True))
    t = t.astype(np.int64) if rows.skipped and not (t % 1).any() else t
    order = order[ranks]
    ends = [end[order] for end in ends]
    said = (options.bipartite, table.bipartite, finder.bipartite(*columns))
    bipartite = next((answer for answer in said if answer is not None), None)
    ids = IdMap(bipartite=bool(bipartite)) if earlier is None else earlier
    doubts, unsettled, dropped = _judge_placeholders(ends, labels, ids, options)
    ids = ids.barring(dropped)
    whole_rows = len(order)
    if ids.barred:
        barred = [ids.bars(e.names.to_pylist(), ROLES[n])[e.codes] for n, e in enumerate(ends)]
        kept = ~(barred[0] | barred[1])
        t = t[kept]
        order = order[kept]
        ends = [end[kept] for end in ends]
    ids, src, dst = number_nodes(ids, *ends)
    if earlier is None and not len(order):
        raise DataError("No row is left once the placeholders are dropped. Keep them.")
    if earlier is None and options.time is None and len(t) > 2 and t[0] == t[-1]:
        cause = f"Column {finder.label(roles['time'][0])!r} has the same value in every row"
        if not (finder.names or rows.options.time_format == "date" or is_unix_time(str(t[0]))):
            raise DataError(f"{cause}, so the table has no times. If it has, say {option('time')}.")
        doubts.append(f"{cause}, and was taken as the time. Confirm it with {option('time')}.")
    if earlier is None and bipartite is None:
        is_tgn = list(map(column_names.key, labels)) == ["u", "i"]
        if is_tgn and not np.isin(src, dst).any():
            ids, src, dst = number_nodes(IdMap(bipartite=True).barring(dropped), *ends)
        # TGN's and DyGLib's own files, which also have "idx", number two kinds of node apart.
        elif not (is_tgn and "idx" in (table.names or ())):
            unsettled += [_TWO_KINDS_OR_ONE] * id_columns.may_be_two_kinds(ids, src, dst)
    fields = {"src": src, "dst": dst, "t": t}
    fields |= {"msg": rows.numbers("features", order)} if roles["features"] else {}
    fields |= {"weight": rows.numbers("weight", order)[:, 0]} if roles["weight"] else {}
    named = {role: list(map(finder.label, found)) for role, found in roles.items() if found}
    for kinds in types:
        known = ids.edge_types or ([""] if earlier else [])  # Earlier events count as type 0.
        names, fields["edge_type"] = id_columns.number_types(kinds[order], known)
        ids = ids.with_edge_types(names, named["edge_type"][0])
    for column, count in rows.blanks.items():
        doubts.append(f"Read {count} empty cell(s) of the feature {finder.label(column)!r} as 0.")
    doubts += [f"Skipped {rows.skipped} broken row(s)."] if rows.skipped else []
    features = named.get("features", [])
    understood = {role: found if found[1:] else found[0] for role, found in named.items()}
    understood |= {"features": features, "bipartite": ids.bipartite}
    unused = sorted(set(finder.all).difference(*roles.values()))
    place = rows.place  # Not `rows`, which would keep every cell alive.
    return Reading(
        TemporalData(**{name: torch.from_numpy(value) for name, value in fields.items()}),
        ids.with_feature_columns(features),
        _to_store(rows.options, **understood, header=options.header if table.names else False),
        table.description,
        {finder.label(c): finder.no_feature(c) or "not among the features" for c in unused},
        rows.skipped,
        lambda event: place(order[event]),
        [*finder.warnings, *doubts, *unsettled],
        unsettled,
        forgotten=whole_rows - len(order),
        guessed_shared=earlier is None and bipartite is None and not ids.bipartite,
    )


def _refuse_lists(ends: list[IdColumn], labels: list[Column]) -> None:
    for end, column in zip(ends, labels, strict=True):
        if cell := id_columns.several_in_one(end.names):
            cure = f"For an event with each id, pass {option('split', column)}"
            if re.match(r"\[?\{.*:", cell):
                cure = "Export the id in a column of its own"
            cause = f"{cell[:60]!r} in column {column!r} looks like a list or an object. {cure}"
            raise Question(f"{cause}. If it is one id, pass {option('split', [])}.", split=[])


def _judge_placeholders(
    ends: list[IdColumn], labels: list[Column], ids: IdMap, options: ReadOptions
) -> tuple[list[str], list[str], list[str]]:
    """Warnings, graver ones, and the fingerprints of the ids to drop."""
    doubts = []
    unsettled = []
    dropped = []
    # One row of `guest` in an earlier table decided nothing, if that left the option open.
    is_open = "placeholders" in options.inherited or options.placeholders
    for name, role, end, column in zip(("src", "dst"), ROLES, ends, labels, strict=True):
        for suspect, count, sign in end.suspects(are_customers=ids.bipartite and name == "src"):
            cause = (
                f"The id {suspect!r} in column {column!r} is one node with {count} of the "
                f"{len(end.codes)} events. If it stands for an unknown id, choose another "
                f"column with {option(name)}, or "
            )
            is_known = suspect in ids.numbers(role) and not (is_open and sign == "word")
            if is_known or ids.bars([suspect], role)[0] or options.placeholders == "keep":
                continue
            if sign == "share":
                doubts.append(f"{cause}remove those events.")
            elif options.placeholders == "drop":
                dropped.append(fingerprint(suspect, role))
            else:
                unsettled.append(cause + _DROP_OR_KEEP)
    return doubts, unsettled, dropped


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
    return Reading(events, ids, _to_store(options), table.description, {}, 0)


def _to_store(options: ReadOptions, **found: Any) -> dict[str, Any]:
    kept = READ_OPTIONS - {"skip_bad_rows"}  # Leaving rows out is a choice to make for each file.
    return {name: value for name, value in (asdict(options) | found).items() if name in kept}
