"""Gathers the cells in use from a table's blocks, and keeps account of the broken rows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tgplug.errors import DataError
from tgplug.io.id_map import IdMap
from tgplug.io.parse import cells
from tgplug.io.parse.columns import ColumnFinder, Roles
from tgplug.io.parse.id_columns import IdColumn
from tgplug.io.parse.table import Block, ReadOptions, option
from tgplug.io.parse.times import Times, as_integers, joined_date, parse_times

# Like 1.23457E+18, which may stand for several ids.
ROUNDED_ID = r"^\d([.,]\d+)?[eE]\+\d\d$"


class _Fault(NamedTuple):
    line: int
    cause: str
    """What is wrong in that line, and how to correct it."""
    rows: int
    tolerated: float
    """The share of rows up to which the rows are to blame, and not the choice of column."""


class Rows:
    """Takes every block with `add`; then gives the `ids`, the `times` and which rows are usable."""

    def __init__(
        self, finder: ColumnFinder, roles: Roles, head: Block, options: ReadOptions, row_word: str
    ) -> None:
        numeric = sorted({*roles.features, *roles.weight})
        self.skipped = 0
        self.decimal = options.decimal or decimal_mark(head, [*roles.time, *numeric])
        self._finder, self._roles, self._options, self._row_word = finder, roles, options, row_word
        self._widths = {column: cells.feature_width(head.columns[column]) for column in numeric}
        self._parts: dict[int, list[pa.Array]] = {roles.src: [], roles.dst: []}
        self._times: list[pa.Array] = []
        self._numbers: dict[int, list[np.ndarray]] = {column: [] for column in numeric}
        self._lines: list[Sequence[int]] = []
        self._count = 0
        self._broken_rows: list[np.ndarray] = []
        self._faults: dict[int | None, _Fault] = {}

    def add(self, block: Block) -> None:
        self._lines.append(block.lines)
        self.skipped += len(block.broken)
        for line, fault in block.broken[:1]:
            cure = f"Correct it, or the header, or give {option('separator')}"
            self._note(None, _Fault(line, f"{fault}. {cure}", len(block.broken), 0.1))
        for column, parts in self._parts.items():
            parts.append(cells.as_ids(block.columns[column], str(self._finder.label(column))))
        self._times.append(self._time_cells(block))
        for column, parts in self._numbers.items():
            parts.append(self._feature(block, column))
        self._count += len(block.lines)

    def ids(self, role: str, earlier: IdMap | None) -> IdColumn:
        column = getattr(self._roles, role)
        ids = IdColumn.of(*self._parts.pop(column)).tidied(earlier)
        if len(rows := ids.rows_like(f"^$|{ROUNDED_ID}")):
            name, place = ids.names[ids.codes[rows[0]]].as_py(), self._place(column)
            rounded = f"a spreadsheet rounded the id {name!r} in {place}. Export that as text"
            missing = f"the id in {place} is missing. Fill it in, or choose with {option(role)}"
            tolerated = 0 if name else 0.5 if self._finder.names else 0.05
            self._reject(column, rows, rounded if name else missing, tolerated)
        return ids

    def times(self) -> Times:
        if len({part.type for part in self._times}) > 1:
            self._times = list(map(cells.as_text, self._times))
        column, self._times = pa.chunked_array(self._times), []
        times, time = parse_times(column, self._options, self.decimal), self._roles.time[0]
        if len(rows := np.flatnonzero(~times.valid)):
            cause = (
                f"{_quoted(column[rows[0]])} in {self._place(time)} is not a time. Correct it, "
                f"give its spelling as {option('time_format')}, or choose with {option('time')}"
            )
            self._reject(time, rows, cause, 0.1)
        return times

    def numbers(self, columns: list[int], order: np.ndarray) -> np.ndarray:
        return np.hstack([np.concatenate(self._numbers[column])[order] for column in columns])

    def places(self, order: np.ndarray) -> Callable[[int], str]:
        """Tells where the event at a position of `order` stands in the table."""
        word, lines = self._row_word, self._lines
        return lambda event: f"{word} {_line_of(int(order[event]), lines)}"

    def usable(self) -> np.ndarray | None:
        """The positions of the whole rows, or None for all. Raises unless asked to skip."""
        if not self._faults:
            return None
        whole, total = np.ones(self._count, dtype=bool), self._count + self.skipped
        for rows in self._broken_rows:
            whole[rows] = False
        self.skipped += int(np.count_nonzero(~whole))
        faults = sorted(self._faults.values())
        # Leaving out rows is no cure for a wrong column.
        wide = [fault for fault in faults if fault.rows > max(fault.tolerated * total, 1)]
        if self._options.skip_bad_rows and not any(fault.rows == total for fault in wide):
            return np.flatnonzero(whole)
        line, cause, count, _ = (wide or faults)[0]
        also = f" {self.skipped} rows are broken in all." if self.skipped > 1 else ""
        skip = f"You can also leave out such rows with skip_bad_rows=True (--skip-bad-rows).{also}"
        end = f"{count} of the {total} rows have this fault." if wide else skip
        raise DataError(f"In {self._row_word} {line}, {cause}. {end}")

    def _time_cells(self, block: Block) -> pa.Array:
        times = block.columns[self._roles.time[0]]
        if len(self._roles.time) > 1:
            times = joined_date([cells.as_ids(block.columns[c], "time") for c in self._roles.time])
        for clock in self._roles.clock:
            parts = map(cells.as_text, (times, block.columns[clock]))
            return pc.binary_join_element_wise(*parts, " ")
        kind = times.type
        numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        if numeric or (pa.types.is_temporal(kind) and not pa.types.is_time(kind)):
            return times
        plain = cells.is_text(times) and self._options.time_format in (None, "number")
        whole = as_integers(times) if plain else None
        return cells.as_text(times) if whole is None else whole

    def _feature(self, block: Block, column: int) -> np.ndarray:
        width = self._widths[column]
        values = cells.as_features(block.columns[column], self.decimal, width)
        if len(rows := np.flatnonzero(~np.isfinite(values).all(axis=1))):
            wanted = "a finite number" if width == 1 else f"a list of {width} finite numbers"
            role = "weight" if column in self._roles.weight and self._options.weight else "features"
            others = [self._finder.label(c) for c in self._roles.features if c != column]
            example = f", as in features={others}" if role == "features" and len(others) < 9 else ""
            cure = f"Correct it, or leave the column out of {option(role)}{example}"
            if role in self._options.inherited:
                cure = "The earlier events had numbers there, so export it again with numbers"
            cell = _quoted(block.columns[column][rows[0]])
            cause = f"{cell} in {self._place(column)} is not {wanted}. {cure}"
            self._reject(column, self._count + rows, cause, 0.01)
        return values

    def _place(self, column: int) -> str:
        return f"column {self._finder.label(column)!r}"

    def _reject(self, column: int, rows: np.ndarray, cause: str, tolerated: float) -> None:
        self._broken_rows.append(rows)
        self._note(column, _Fault(_line_of(int(rows[0]), self._lines), cause, len(rows), tolerated))

    def _note(self, column: int | None, fault: _Fault) -> None:
        first = self._faults.get(column)
        self._faults[column] = first._replace(rows=first.rows + fault.rows) if first else fault


def without_blank_rows(block: Block) -> Block:
    blank = np.ones(len(block.lines), dtype=bool)
    for column in block.columns:
        if cells.is_text(column):
            empty = np.asarray(pc.binary_length(column).fill_null(0)) == 0
            blank &= empty | np.asarray(pc.ascii_is_space(column).fill_null(False))
        else:
            blank &= np.asarray(column.is_null(nan_is_null=True))
        if not blank.any():
            return block
    columns = [column.filter(~blank) for column in block.columns]
    return Block(columns, np.array(block.lines)[~blank].tolist(), block.broken)


def _line_of(row: int, blocks: list[Sequence[int]]) -> int:
    for lines in blocks:
        if row < len(lines):
            break
        row -= len(lines)
    return lines[row]


def _quoted(cell: pa.Scalar) -> str:
    text = "" if cell.as_py() is None else str(cell.as_py())
    return repr(text[:60]) if text else "the empty cell"


def decimal_mark(head: Block, columns: list[int]) -> str | None:
    text = [head.columns[column] for column in columns if cells.is_text(head.columns[column])]
    marked = (column.filter(pc.match_substring_regex(column, "[.,]"))[:200] for column in text)
    return cells.find_decimal_mark(cell.strip() for part in marked for cell in part.to_pylist())
