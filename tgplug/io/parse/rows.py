"""Gathers a table's rows from its blocks, numbers their ids, and keeps account of broken rows."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tgplug.errors import DataError
from tgplug.io.id_map import IdMap, composed
from tgplug.io.parse import cells
from tgplug.io.parse.columns import ColumnFinder, Roles
from tgplug.io.parse.table import Block, ReadOptions, option
from tgplug.io.parse.times import Times, as_integers, joined_date, parse_times

# Like 1.23457E+18, which may stand for several ids.
ROUNDED_ID = r"^\d([.,]\d+)?[eE]\+\d\d$"
_GROUPED_ID = r"^[1-9]\d{0,2}([,.'’\pZ]\d{3})+$"
_PLACEHOLDER = re.compile(
    r"-1|\W?(unknown|undefined|deleted|guest|anon|anonymous|unregistered|not.set|walk.?in)"
    r"([ _-]?(user|customer))?\W?"
)
_ZEROS_OR_NINES = re.compile(r"[0-]+|-?9+")
_SMALL_NUMBER = re.compile(r"0|[1-9][0-9]{0,2}")
_EVENTS_TO_JUDGE = 200_000


@dataclass(frozen=True)
class IdColumn:
    """Row `r` has the id `names[codes[r]]`. The names are distinct; some may have no row."""

    names: pa.Array
    codes: np.ndarray

    @classmethod
    def of(cls, *parts: pa.Array) -> "IdColumn":
        coded = pa.chunked_array(part.cast(pa.large_string()) for part in parts).dictionary_encode()
        whole = coded.combine_chunks()
        return cls(whole.dictionary, whole.indices.to_numpy())

    def placeholders(self) -> dict[str, int]:
        """The ids that are spelled like "unknown" and have many rows, with their numbers."""
        counts = np.bincount(self.codes, minlength=1)
        many = (counts >= max(counts.max(), 2)) | (counts > max(len(self.codes) / 100, 2))
        found = {self.names[code].as_py(): int(counts[code]) for code in np.flatnonzero(many)}
        return {
            name: count
            for name, count in found.items()
            if name.lower() in cells.MISSING or _PLACEHOLDER.fullmatch(name.lower())
        }

    def outsized(self, *, are_customers: bool) -> dict[str, int]:
        """The id with over ten times the rows of any other, if it is 0 or 999, or no one person."""
        counts = np.bincount(self.codes, minlength=2)
        second, most = np.partition(counts, -2)[-2:]
        if not most > 10 * second > 0:
            return {}
        name = self.names[counts.argmax()].as_py()
        is_a_crowd = are_customers and len(counts) > 10 and most >= max(len(self.codes) / 4, 100)
        return {name: int(most)} if is_a_crowd or _ZEROS_OR_NINES.fullmatch(name) else {}

    def giant(self) -> dict[str, int]:
        """The id that has most of the rows although there are many ids, with its number."""
        counts = np.bincount(self.codes, minlength=1)
        name = self.names[counts.argmax()].as_py() if len(self.codes) else ""
        odd = len(counts) > 10 or (len(counts) > 1 and _ZEROS_OR_NINES.fullmatch(name))
        most = int(counts.max())
        return {name: most} if odd and most > max(len(self.codes) / 2, 2) else {}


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
        amounts = (head.columns[column] for column in (*roles.time, *numeric))
        self.decimal = options.decimal or cells.find_decimal_mark(amounts)
        self._finder = finder
        self._roles = roles
        self._options = options
        self._row_word = row_word
        self._widths = {column: cells.feature_width(head.columns[column]) for column in numeric}
        self._parts: dict[int, list[pa.Array]] = {
            column: [] for column in (roles.src, roles.dst, *roles.edge_type)
        }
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

    def ids(self, role: str, column: int, earlier: IdMap | None) -> IdColumn:
        ids = IdColumn.of(*self._parts.pop(column))
        if not (tidy := tidy_ids(ids.names, earlier)).equals(ids.names):
            merged = IdColumn.of(tidy)
            ids = IdColumn(merged.names, merged.codes[ids.codes])
        is_bad = np.asarray(pc.match_substring_regex(ids.names, f"^$|{ROUNDED_ID}"))
        if is_bad.any() and len(rows := np.flatnonzero(is_bad[ids.codes])):
            name = ids.names[ids.codes[rows[0]]].as_py()
            place = self._place(column)
            rounded = f"a spreadsheet rounded the id {name!r} in {place}. Export that as text"
            missing = f"the id in {place} is missing. Fill it in, or choose with {option(role)}"
            tolerated = 0 if name else 0.5 if self._finder.names else 0.05
            self._reject(column, rows, rounded if name else missing, tolerated)
        return ids

    def times(self) -> Times:
        if len({part.type for part in self._times}) > 1:
            self._times = list(map(cells.as_text, self._times))
        column = pa.chunked_array(self._times)
        self._times = []
        times = parse_times(column, self._options, self.decimal)
        time = self._roles.time[0]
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
        # Not `self`, which would keep every cell alive.
        word = self._row_word
        lines = self._lines
        return lambda event: f"{word} {_line_of(int(order[event]), lines)}"

    def usable(self) -> np.ndarray | None:
        """The positions of the whole rows, or None for all. Raises unless asked to skip."""
        if not self._faults:
            return None
        whole = np.ones(self._count, dtype=bool)
        total = self._count + self.skipped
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


def tidy_ids(names: pa.Array, earlier: IdMap | None) -> pa.Array:
    """`names` without the differences between ids that saving a file makes."""
    names = pc.utf8_trim_whitespace(names)
    accented = pc.invert(pc.string_is_ascii(names))
    if pc.any(accented).as_py():
        respelled = pa.array(map(composed, names.filter(accented).to_pylist()), names.type)
        names = pc.replace_with_mask(names, accented, respelled)
    # A spreadsheet may have written the earlier id 1001 as "1,001".
    if earlier and pc.any(grouped := pc.match_substring_regex(names, _GROUPED_ID)).as_py():
        digits = pc.replace_substring_regex(names.filter(grouped), r"\D", "")
        if earlier.holds_any(digits) and not earlier.holds_any(names.filter(grouped)):
            return pc.replace_with_mask(names, grouped, digits)
    # A column that is all "7.0", "12.0" and so on held whole numbers before it was saved.
    floats = (pc.match_substring_regex(part, r"^(\d+\.0)?$") for part in (names[:100], names))
    if all(pc.all(part).as_py() for part in floats) and not (earlier and earlier.holds_any(names)):
        return pc.utf8_slice_codeunits(names, 0, -2)
    return names


def number_nodes(
    ids: IdMap, sources: IdColumn, destinations: IdColumn
) -> tuple[IdMap, np.ndarray, np.ndarray]:
    """Extend `ids` in order of first appearance; in a bipartite map, by the sources first."""
    if ids.bipartite:
        (src, first_src), (dst, first_dst) = map(pd.factorize, (sources.codes, destinations.codes))
        ids, source_numbers = ids.extended(sources.names.take(first_src), "source")
        ids, numbers = ids.extended(destinations.names.take(first_dst), "destination")
        return ids, source_numbers[src], numbers[dst]
    both = IdColumn.of(sources.names, destinations.names)
    pairs = both.codes[sources.codes], both.codes[len(sources.names) + destinations.codes]
    ranks, firsts = pd.factorize(np.stack(pairs, axis=1).ravel())
    ids, numbers = ids.extended(both.names.take(firsts), "source")
    return ids, numbers[ranks[0::2]], numbers[ranks[1::2]]


def number_types(kinds: IdColumn, known: list[str]) -> tuple[list[str], np.ndarray]:
    """The `known` names of types followed by the new ones, and the number of each row's type."""
    codes, firsts = pd.factorize(kinds.codes)
    given = kinds.names.take(firsts).to_pylist()
    names = list(dict.fromkeys(known + given))
    if all(map(_SMALL_NUMBER.fullmatch, names)):  # These keep their numbers.
        names = list(map(str, range(max(map(int, names), default=-1) + 1)))
    return names, pd.Index(names).get_indexer(given)[codes]


def may_be_two_kinds(ids: IdMap, src: np.ndarray, dst: np.ndarray) -> bool:
    """Whether the ids that both ends have could be user 7 and item 7, equal by accident.

    Among nodes of one kind, pairs are returned more often than chance has it, or nodes avoid
    themselves.
    """
    shared = np.flatnonzero(np.isin(np.arange(len(ids)), src) & np.isin(np.arange(len(ids)), dst))
    if not any(map(str.isdecimal, ids.decode(shared[:100]))):
        return False
    src, dst = np.divmod(pd.unique((src * len(ids) + dst)[:_EVENTS_TO_JUDGE]), len(ids))

    def loops_and_returns(dst: np.ndarray) -> tuple[int, int]:
        returned = np.isin(dst * len(ids) + src, src * len(ids) + dst) & (src != dst)
        return int((src == dst).sum()), int(returned.sum())

    loops, returns = loops_and_returns(dst)
    chance_loops, chance_returns = loops_and_returns(np.random.default_rng(0).permutation(dst))
    return returns < 2 * chance_returns + 20 and (loops > 0 or chance_loops < 10)
