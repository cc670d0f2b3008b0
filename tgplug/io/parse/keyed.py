"""Reads a table that has one of the user's ids in the first column of each row."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tgplug._common import require_choice
from tgplug.errors import DataError, SettingError
from tgplug.io.id_map import ROLES, IdMap, Role
from tgplug.io.parse import cells, column_names
from tgplug.io.parse.columns import ColumnFinder
from tgplug.io.parse.formats import Source, open_table
from tgplug.io.parse.ids import ROUNDED_ID, tidy_ids
from tgplug.io.parse.rows import without_blank_rows
from tgplug.io.parse.table import Block, Column, Question, ReadOptions, Table, option, place_of
from tgplug.io.parse.text import Layout, are_names, content_rows, is_value, split_head, trimmed

_SOURCE_NAMES = column_names.USER | column_names.SOURCE
_DESTINATION_NAMES = column_names.ITEM | column_names.DESTINATION
_ID_NAMES = _SOURCE_NAMES | _DESTINATION_NAMES | {"id", "node", "nodeid", "name", "key"}
_TOTAL = re.compile(r"((grand |sub-?)?total[es]?|sum|summe|gesamt\w*|average) ?(:|\(.*\))?", re.I)
_ROWS_ABOVE_DATA = 5


@dataclass(frozen=True)
class KeyedTable:
    """A whole table, and the node that each of its rows is about."""

    columns: list[pa.Array]
    finder: ColumnFinder
    nodes: np.ndarray
    role: Role
    ids: IdMap
    """The given map, extended by the ids that it lacked."""
    forgotten: int
    """How many rows were left out because the map bars their id."""

    def column(self, name: Column) -> int | None:
        """The position of a column that an earlier table had, if this one has it too."""
        with suppress(DataError):
            return self.finder.position(name, "columns")
        return None


def read_keyed(
    source: Source, ids: IdMap, role: Role | None, options: ReadOptions, *, all_new: bool
) -> KeyedTable:
    """Read `source`. Unless `all_new` allows it, a table without one known id is refused."""
    if not isinstance(ids, IdMap):
        raise SettingError(f"ids must be the IdMap of the events, not {type(ids).__name__}.")
    require_choice("role", role, (None, *ROLES))
    with open_table(source, replace(options, layout_of=partial(_find_layout, ids=ids))) as table:
        columns, places = _all_rows(table)
        finder = ColumnFinder(table.names, Block(columns, ()))
        keys = tidy_ids(cells.as_ids(columns[0], str(finder.label(0))), ids)
        if (gap := pc.index(keys, "").as_py()) >= 0:
            raise DataError(f"In {places(gap)}, the id is missing. Fill it in.")
        for rounded in keys.filter(cells.matches(keys, ROUNDED_ID))[:1].to_pylist():
            raise DataError(f"A spreadsheet rounded the id {rounded!r}. Export the ids as text.")
        for row in (len(keys) - 1, 0) if len(keys) > 2 else ():
            if not ids.holds_any(keys[row : row + 1]) and _is_total(keys, columns[1:], row):
                raise DataError(
                    f"In {places(row)}, {str(keys[row])!r} looks like a row of totals. Remove it "
                    "and any subtotals or, if it is a node, move it among the other rows."
                )
        side = role or _role_of(finder.label(0), keys.unique().to_pylist(), ids)
        all_rows = len(keys)
        if ids.barred:
            kept = ~_are_barred(keys.to_pylist(), ids, side)
            keys, *columns = (column.filter(kept) for column in (keys, *columns))
        coded = keys.dictionary_encode()
        names = spelled_like(coded.dictionary.to_pylist(), ids.numbers(side))
        extended, nodes = ids.extended(pa.array(names, pa.string()), side)
        if len(ids) and len(nodes) and nodes.min() >= len(ids) and not all_new:
            known = f"among the events' {side if ids.bipartite else 'node'} ids"
            raise DataError(f"No id in the first column, such as {names[0]!r}, is {known}.")
        nodes = nodes[coded.indices.to_numpy()]
        return KeyedTable(columns, finder, nodes, side, extended, all_rows - len(keys))


def beside(layout: Mapping[str, Any], read: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`read` in the encoding of the events' `layout`, which also settles what is ambiguous."""
    read = partial(read, *args, encoding=layout.get("encoding"), **options)
    with suppress(Question):
        return read()
    return read(dayfirst=layout.get("dayfirst"), decimal=layout.get("decimal"))


def _is_total(keys: pa.Array, columns: list[pa.Array], row: int) -> bool:
    """By its name or, in any language, as the exact sum of four or more amounts."""
    sums = (np.nan_to_num(cells.as_floats(cells.as_text(c), None)) for c in columns[:20])
    return bool(_TOTAL.fullmatch(str(keys[row]))) or any(
        (x > 0).sum() > 4 and x[row] > 20 and np.isclose(2 * x[row], x.sum(), 1e-9) for x in sums
    )


def _are_barred(names: list[str], ids: IdMap, role: Role) -> np.ndarray:
    """Also with other leading zeros, since `spelled_like` no longer sees an id that is erased."""
    known = ids.numbers(role)
    barred = ids.bars(names, role)
    for width in {0} | {len(name) for name in known if name.startswith("0")}:
        numbers = (str(int(name)).zfill(width) if name.isdecimal() else name for name in names)
        barred |= ids.bars(numbers, role) & np.array([name not in known for name in names], bool)
    return barred


def _all_rows(table: Table) -> tuple[list[pa.Array], Callable[[int], str]]:
    blocks = list(map(without_blank_rows, table.blocks))
    for block in (block for block in blocks if block.broken):
        raise DataError(f"In {block.place(block.broken[0][0])}, {block.broken[0][1]}. Correct it.")
    columns = []
    for parts in zip(*(block.columns for block in blocks), strict=True):
        alike = len({part.type for part in parts}) == 1
        columns.append(pa.concat_arrays(parts if alike else list(map(cells.as_text, parts))))
    # Saving a DataFrame with its index puts a nameless column before the ids.
    names = table.names or ["id"]
    if names[2:] and column_names.key(names[0]) in ("", "unnamed0") and _names_ids(names[1:]):
        table.names = names[1:]
        columns = columns[1:]
    if len(columns) < 2:
        raise DataError("The table needs a column of ids and at least one more.")
    return columns, partial(place_of, blocks)


def _names_ids(row: list[str]) -> bool:
    return column_names.key(row[0]) in _ID_NAMES or column_names.words(row[0])[-1:] == ["id"]


def _find_layout(lines: list[str], options: ReadOptions, *, ids: IdMap) -> Layout:
    separator, rows, above = split_head(lines, options, 2, _names_ids)
    used = [index for index, row in enumerate(rows) if content_rows([row], 2)]
    filled = [index for index in used if any(rows[index][1:])]
    if not filled:
        raise DataError(f"No row has an id and a value. If one has, give {option('separator')}.")
    width = Counter(len(rows[index]) for index in reversed(filled)).most_common(1)[0][0]
    # What stands above the first known id may be a title or a header.
    known = (index for index in used if any(rows[index][0] in ids.numbers(r) for r in ROLES))
    first_known = next(known, len(rows))
    top = [index for index in filled[:_ROWS_ABOVE_DATA] if index < first_known]
    wide = [index for index in filled if len(rows[index]) >= width]
    headers = [index for index in top if _names_ids(rows[index])]
    headers += [index for index in top if index in wide and _holds_names(rows, index, wide[0])]
    headers += wide[:1] if options.header else []
    if options.header is False or not headers:
        return Layout(separator, None, above[min(first_known, wide[0])], width)
    names = trimmed(rows[headers[0]])
    return Layout(separator, names, above[headers[0] + 1], len(names))


def _holds_names(rows: list[list[str]], index: int, first: int) -> bool:
    """Whether this row is unlike the data: it has no number, and no cell that recurs below."""
    row = rows[index]
    below = [other for other in rows[index + 1 :] if any(other)]
    if is_value(row[0]) or not are_names(row, least=1) or [*filter(is_value, row)] == ["0"]:
        return False
    pairs = (pair for other in below for pair in zip(row, other, strict=False))
    recurs = any(a == b for a, b in pairs if a and not is_value(a))
    return not recurs and (index == first or any(map(is_value, below[0] if below else ())))


def role_named(column: Column) -> Role | None:
    """The role that the name of a column of ids suggests."""
    if column_names.key(column) in _SOURCE_NAMES:
        return "source"
    return "destination" if column_names.key(column) in _DESTINATION_NAMES else None


def _role_of(column: Column, names: list[str], ids: IdMap) -> Role:
    if not ids.bipartite or not names:
        return "source"
    if named := role_named(column):
        return named
    known = [len(side.keys() & spelled_like(names, side)) for side in map(ids.numbers, ROLES)]
    by_count = [count > 2 * min(known) or min(known) < count == len(names) for count in known]
    by_cover = [count == len(ids.nodes(role)) for count, role in zip(known, ROLES, strict=True)]
    for fits in (by_count, by_cover):
        if sum(fits) == 1:
            return ROLES[fits.index(True)]
    raise DataError(
        f"Of the table's {len(names)} ids, {known[0]} are sources and {known[1]} are destinations. "
        "Put the ids first, and call that first column 'source' or 'destination'."
    )


def spelled_like(names: list[str], known: Collection[str]) -> list[str]:
    """Distinct `names` as `known` spells them, where one side was saved as numbers: 007 as 7."""
    if all(name in known for name in names):
        return names
    as_number = partial(re.compile(r"^0*(\d+?)(\.0*)?$").sub, r"\1")
    spellings = {as_number(name): name for name in known}
    given = {as_number(name): name for name in names}
    if len(spellings) < len(known) or len(given) < len(names):
        return names  # the spelling tells them apart here
    return [spellings.get(number, name) for number, name in given.items()]
