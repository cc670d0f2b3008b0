"""Gathers a table's rows from its blocks as numbers, and keeps account of the broken ones."""

from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tgplug.io.id_map import IdMap
from tgplug.io.parse import cells
from tgplug.io.parse.columns import ColumnFinder, Roles
from tgplug.io.parse.ids import ROUNDED_ID, IdColumn, tidy_ids
from tgplug.io.parse.table import Block, Question, ReadOptions, option, place_of, require_within

ROWS_HELD_AS_TEXT = 1_000_000


class Rows:
    """Takes every block with `add`; then gives the `times`, the `ids` and which rows are whole."""

    def __init__(self, finder: ColumnFinder, roles: Roles, head: Block, options: ReadOptions):
        numeric = sorted({*roles["features"], *roles["weight"]})
        amounts = (head.columns[column] for column in (*roles["time"], *numeric))
        decimal = options.decimal or cells.find_decimal_mark(amounts)
        self.options = replace(options, decimal=decimal)
        """With the spellings that the rows have shown so far."""
        self._blocks: list[Block] = []  # Without their cells.
        self.place = partial(place_of, self._blocks)
        self.skipped = 0
        self.blanks: Counter[int] = Counter()
        """By column, the empty cells that were read as 0."""
        self._finder = finder
        self._roles = roles
        self._widths = {column: cells.feature_width(head.columns[column]) for column in numeric}
        self._numbers: dict[int, list[np.ndarray]] = {column: [] for column in numeric}
        # Each column of ids is held as its distinct names so far, followed by the newest cells.
        named = roles["src"] + roles["dst"] + roles["edge_type"]
        self._text = {column: [pa.array([], pa.string())] for column in named}
        self._codes: dict[int, list[np.ndarray]] = {column: [] for column in self._text}
        self._time_cells: list[pa.Array] = []
        self._times: list[np.ndarray] = []
        self._count = 0
        self._broken_rows: list[np.ndarray] = []
        self._faults: dict[int | None, str] = {}

    def add(self, block: Block) -> None:
        names, *newest = max(self._text.values(), key=lambda parts: len(parts[0]))
        if len(block.lines) and sum(map(len, newest)) > max(ROWS_HELD_AS_TEXT, 2 * len(names)):
            self._condense(is_last=False)
        self._blocks.append(replace(block, columns=[], broken=[]))
        self.skipped += len(block.broken)
        for line, fault in block.broken[:1]:
            cure = f"Correct it, or the header, or give {option('separator')}"
            self._faults.setdefault(None, f"In {block.place(line)}, {fault}. {cure}.")
        for column, parts in self._text.items():
            parts.append(cells.as_ids(block.columns[column], str(self._finder.label(column))))
        self._time_cells.append(self._time_of(block))
        for column, parts in self._numbers.items():
            parts.append(self._feature(block, column))
        self._count += len(block.lines)
        require_within("rows", self._count)

    def times(self) -> np.ndarray:
        """To be asked first, after the last block."""
        self._condense(is_last=True)
        return np.concatenate(self._times)

    def ids(self, role: str, earlier: IdMap | None) -> IdColumn:
        column = self._roles[role][0]
        ids = IdColumn(self._text[column][0], np.concatenate(self._codes.pop(column)))
        ids = IdColumn.of(tidy_ids(ids.names, earlier))[ids.codes]
        is_bad = cells.matches(ids.names, f"^$|{ROUNDED_ID}")
        if is_bad.any() and len(rows := np.flatnonzero(is_bad[ids.codes])):
            name = ids.names[ids.codes[rows[0]]].as_py()
            rounded = f"a spreadsheet rounded the id {name!r}. Export the column as text"
            missing = f"the cell is missing. Fill it in, or choose with {option(role)}"
            self._reject(column, rows, rounded if name else missing)
        return ids

    def numbers(self, role: str, order: np.ndarray) -> np.ndarray:
        return np.hstack([np.concatenate(self._numbers[c])[order] for c in self._roles[role]])

    def whole(self) -> np.ndarray:
        """Which rows are whole. Raises for all faults at once, unless asked to skip them."""
        whole = np.ones(self._count, dtype=bool)
        total = self._count + self.skipped
        for rows in self._broken_rows:
            whole[rows] = False
        self.skipped += int(np.count_nonzero(~whole))
        if not self._faults or (self.options.skip_bad_rows and whole.any()):
            return whole
        said = [*list(self._faults.values())[:10], f"{self.skipped} of {total} rows are broken."]
        good = [self._finder.label(c) for c in self._roles["features"] if c not in self._faults]
        if len(good) < len(self._roles["features"]) and "features" not in self.options.inherited:
            said.append(f"To do without those features, pass {option('features', good)}.")
        if whole.any() and self.skipped <= max(total / 10, 1):  # It is no cure for a wrong column.
            said.append("To leave such rows out, pass skip_bad_rows=True (--skip-bad-rows).")
        raise Question(" ".join(said), **{"skip_bad_rows": True} if whole.any() else {})

    def _condense(self, *, is_last: bool) -> None:
        """Turn the text that is held into numbers, which take a fraction of its memory."""
        for column, parts in self._text.items():
            coded = IdColumn.of(*parts)
            self._codes[column].append(coded.codes[len(parts[0]) :].copy())
            parts[:] = [coded.names]
        parts = self._time_cells
        is_mixed = len({part.type for part in parts}) > 1
        column = pa.chunked_array(map(cells.as_text, parts) if is_mixed else parts)
        try:
            times = cells.parse_times(column, self.options, self.options.decimal)
        except Question:
            if is_last:
                raise
            return  # A later date may tell days from months.
        self._times.append(times.values)
        self._time_cells = []
        self.options = times.options
        if len(rows := np.flatnonzero(~times.valid)):
            cure = f"Correct it, give its {option('time_format')}, or choose with {option('time')}"
            cause = f"{_quoted(column[rows[0]])} is not a time. {cure}"
            self._reject(self._roles["time"][0], self._count - len(column) + rows, cause)

    def _time_of(self, block: Block) -> pa.Array:
        parts = [block.columns[column] for column in self._roles["time"]]
        times = cells.joined_date(parts) if parts[1:] else parts[0]
        for clock in self._roles["clock"]:
            text = map(cells.as_text, (times, block.columns[clock]))
            return pc.binary_join_element_wise(*text, " ")
        is_typed = pa.types.is_primitive(times.type) and not pa.types.is_time(times.type)
        return times if is_typed and times.type != pa.null() else cells.as_text(times)

    def _feature(self, block: Block, column: int) -> np.ndarray:
        width = self._widths[column]
        values = cells.as_features(block.columns[column], self.options.decimal, width)
        rows = np.flatnonzero(~np.isfinite(values).all(axis=1))
        is_guess = self.options.features is None or "features" in self.options.inherited
        if len(rows) and is_guess and column not in self._roles["weight"]:
            blank = np.asarray(cells.are_missing(cells.as_text(block.columns[column].take(rows))))
            values[rows[blank]] = 0
            self.blanks += Counter({column: int(blank.sum())})
            rows = rows[~blank]
        if len(rows):
            wanted = "a finite number" if width == 1 else f"a list of {width} finite numbers"
            cause = f"{_quoted(block.columns[column][rows[0]])} is not {wanted}. Correct it"
            self._reject(column, self._count + rows, cause)
        return values

    def _reject(self, column: int, rows: np.ndarray, cause: str) -> None:
        self._broken_rows.append(rows)
        place = f"{self.place(rows[0])}, column {self._finder.label(column)!r}"
        self._faults.setdefault(column, f"In {place}, {cause}.")


def without_blank_rows(block: Block) -> Block:
    blank = np.ones(len(block.lines), dtype=bool)
    for column in block.columns:
        is_text = cells.is_text(column)
        empty = pc.equal(cells.as_text(column), "") if is_text else column.is_null(nan_is_null=True)
        blank &= np.asarray(empty)
        if not blank.any():
            return block
    columns = [column.filter(~blank) for column in block.columns]
    return replace(block, columns=columns, lines=np.asarray(block.lines)[~blank])


def _quoted(cell: pa.Scalar) -> str:
    return "the empty cell" if cell.as_py() in (None, "") else repr(str(cell)[:60])
