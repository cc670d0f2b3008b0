"""Gathers the cells in use from a table's blocks, and keeps account of the broken rows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tgplug.datasets import cells
from tgplug.datasets.columns import ColumnFinder, Roles
from tgplug.datasets.table import Block, ReadOptions, option
from tgplug.errors import DataError


class Rows:
    def __init__(
        self, finder: ColumnFinder, roles: Roles, head: Block, options: ReadOptions, row_word: str
    ) -> None:
        self.skipped = 0
        self.decimal = options.decimal or _decimal_mark(head, [roles.time, *roles.features])
        self._label, self._roles, self._row_word = finder.label, roles, row_word
        self._skip = options.skip_bad_rows
        self._widths = {c: cells.feature_width(head.columns[c]) for c in roles.features}
        self._cells: dict[str, list[pa.Array]] = {"src": [], "dst": [], "time": []}
        self._features: list[np.ndarray] = []
        self._lines: list[np.ndarray] = []
        self._whole: list[np.ndarray] = []
        self._first_fault: tuple[int, str] | None = None

    def add(self, block: Block) -> None:
        self.skipped += len(block.broken)
        for line, fault in block.broken[:1]:
            self._note(line, f"{fault}. Correct it")
        whole = np.ones(len(block.lines), dtype=bool)
        for role, column in (("src", self._roles.src), ("dst", self._roles.dst)):
            names = cells.as_ids(block.columns[column], str(self._label(column)))
            self._cells[role].append(names)
            missing = pc.binary_length(names).to_numpy() == 0
            if missing.any():
                fault = f"the id in column {self._label(column)!r} is missing. Fill it in"
                self._note(block.lines[missing][0], fault)
                whole &= ~missing
            if (rounded := cells.rounded_ids(names)).any():
                cell = _quoted(names[int(rounded.argmax())])
                fault = f"the id {cell} was rounded by a spreadsheet. Export its column as text"
                self._note(block.lines[rounded][0], fault)
                whole &= ~rounded
        self._cells["time"].append(self._times(block))
        if self._roles.features:
            parts = [self._feature(block, column, whole) for column in self._roles.features]
            self._features.append(np.hstack(parts))
        self._lines.append(block.lines)
        self._whole.append(whole)

    def column(self, role: str) -> pa.ChunkedArray:
        return pa.chunked_array(self._cells[role])

    def features(self, order: np.ndarray) -> np.ndarray:
        joined = np.concatenate(self._features)
        self._features.clear()
        return joined[order]

    def usable(self, has_time: np.ndarray) -> np.ndarray:
        """The positions of the whole rows. Raises at the first broken one, unless skipping."""
        if not has_time.all():
            row = int(has_time.argmin())
            cell = _quoted(self.column("time")[row])
            self._note(
                np.concatenate(self._lines)[row],
                f"{cell} in column {self._label(self._roles.time)!r} is not a time. Correct it, "
                f"give its spelling as {option('time_format')}",
            )
        whole = np.concatenate(self._whole) & has_time
        self.skipped += int(np.count_nonzero(~whole))
        if self._first_fault and not self._skip:
            line, fault = self._first_fault
            count = f" {self.skipped} rows are broken in all." if self.skipped > 1 else ""
            raise DataError(
                f"In {self._row_word} {line}, {fault}, or leave out such rows with "
                f"skip_bad_rows=True (--skip-bad-rows).{count}"
            )
        return np.flatnonzero(whole)

    def _times(self, block: Block) -> pa.Array:
        times = block.columns[self._roles.time]
        if self._roles.clock is not None:
            clock = cells.as_text(block.columns[self._roles.clock])
            return pc.binary_join_element_wise(cells.as_text(times), clock, " ")
        kind = times.type
        typed = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        typed = typed or (pa.types.is_temporal(kind) and not pa.types.is_time(kind))
        return times if typed else cells.as_text(times)

    def _feature(self, block: Block, column: int, whole: np.ndarray) -> np.ndarray:
        width = self._widths[column]
        values = cells.as_features(block.columns[column], self.decimal, width)
        finite = np.isfinite(values).all(axis=1)
        if not finite.all():
            row = int(finite.argmin())
            wanted = "a finite number" if width == 1 else f"a list of {width} finite numbers"
            self._note(
                block.lines[row],
                f"{_quoted(block.columns[column][row])} in column {self._label(column)!r} is not "
                f"{wanted}. Correct it, choose other columns with {option('features')}",
            )
            whole &= finite
        return values

    def _note(self, line: int, fault: str) -> None:
        if self._first_fault is None or line < self._first_fault[0]:
            self._first_fault = int(line), fault


def _quoted(cell: pa.Scalar) -> str:
    text = "" if cell.as_py() is None else str(cell.as_py())
    return repr(text[:60]) if text else "the empty cell"


def _decimal_mark(head: Block, columns: list[int]) -> str | None:
    text = [head.columns[column] for column in columns if cells.is_text(head.columns[column])]
    marked = (column.filter(pc.match_substring_regex(column, "[.,]"))[:200] for column in text)
    return cells.find_decimal_mark(cell.strip() for part in marked for cell in part.to_pylist())


def without_blank_rows(block: Block) -> Block:
    blank = np.ones(len(block.lines), dtype=bool)
    for column in block.columns:
        empty = pc.equal(cells.as_text(column), "") if cells.is_text(column) else None
        blank &= np.asarray(column.is_null(nan_is_null=True) if empty is None else empty)
        if not blank.any():
            return block
    return Block(
        [column.filter(~blank) for column in block.columns], block.lines[~blank], block.broken
    )
