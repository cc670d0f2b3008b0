"""Decides which columns hold the source, the destination, the time and the features.

A name proposes a role, and the values must fit it. Where two readings remain, the conventional one
is taken with a warning, or the table is refused if the values speak against that one.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from numbers import Integral
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tgplug.errors import DataError
from tgplug.io.parse import cells
from tgplug.io.parse import column_names as usual
from tgplug.io.parse.table import Block, Column, ReadOptions, option
from tgplug.io.parse.times import COMPACT_DATE

_ROLE_WORDS = {"src": "source", "dst": "destination", "features": "feature"}
_TAOBAO_BEHAVIOURS = {"pv", "buy", "cart", "fav"}
_COMPACT_DATE = re.compile(COMPACT_DATE)
_DATE_PARTS = ("year", "month", "day", "hour", "minute", "second")
# Long numbers of one length, or with leading zeros, are codes and not amounts.
_CODE = re.compile(r"\d{7,}|0\d+")
_WITH_UNIT = re.compile(r"([A-Z]{0,3}\W ?)?-?\d[\d.,]*( ?[a-z]{1,4}| [A-Z]{1,3}| ?\W\w?)?")
# Reasons for leaving a column out that could be wrong, each with its cure.
_USE_IT = f"If it is a feature, list it in {option('features')}"
_DOUBTFUL = {
    "unnamed whole numbers": _USE_IT,
    "numbers that look like ids": _USE_IT,
    "a flag that may be the label": _USE_IT,
    "mostly empty": "To use it as a feature, fill it in",
    "numbers with units": "To use it as a feature, convert it to one unit and remove that",
}
_SAMPLE_ROWS = 200
_SPREAD_ROWS = 5000
_GROUPED = re.compile(r"\d{1,3}([.,\s']\d{3}){2}")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d*[1-9]\d*")


@dataclass
class Roles:
    """Positions of the columns in use."""

    src: int
    dst: int
    time: list[int]
    """One column, or the year, the month and so on."""
    clock: list[int]
    """The time of day, where it has a column of its own."""
    features: list[int]
    weight: list[int]
    edge_type: list[int]
    bipartite: bool | None
    """None where the ids themselves must tell."""


class ColumnValues:
    """A column, judged by its first rows and by some from all over the first block."""

    def __init__(self, column: pa.Array) -> None:
        spread = np.arange(_SAMPLE_ROWS, len(column), 1 + len(column) // _SPREAD_ROWS)
        first = column[:_SAMPLE_ROWS]
        parts = [first.flatten()] if cells.is_list(column) else [first, column.take(spread)]
        text = pa.concat_arrays(list(map(cells.as_text, parts)))
        self._filled = text.filter(pc.invert(cells.are_missing(text)))
        self.sample: list[str] = self._filled[:_SAMPLE_ROWS].to_pylist()
        self.is_sparse = 2 * len(self._filled) < len(text)

    def mostly(self, test: Callable[[str], object]) -> bool:
        return bool(self.sample) and 2 * sum(bool(test(c)) for c in self.sample) >= len(self.sample)

    @cached_property
    def distinct(self) -> set[str]:
        return set(pc.unique(self._filled).to_pylist())

    @cached_property
    def fractions(self) -> list[str]:
        """The sample's numbers that are not whole, if it holds nothing but numbers."""
        numeric = all(map(cells.is_number, self.sample))
        return list(filter(_FRACTION.fullmatch, self.sample)) if numeric else []

    @cached_property
    def steps(self) -> np.ndarray:
        """The differences between neighbouring numbers; NaN beside text."""
        return np.diff(cells.as_floats(self._filled, None))

    @property
    def is_sorted(self) -> bool:
        return bool((self.steps >= 0).all() and self.steps.any())

    @property
    def rises_like_a_clock(self) -> bool:
        """Whether the numbers rise by multiples of one step above 1, as a sensor's clock does."""
        rises = self.steps[self.steps > 0]
        return len(rises) > 3 and rises.min() > 1 and not (rises % rises.min()).any()

    def counts_rows(self, *, least: int) -> bool:
        return len(self.sample) >= least and bool((self.steps[: _SAMPLE_ROWS - 1] == 1).all())

    def overlap(self, other: "ColumnValues") -> float:
        """The share of the two columns' distinct values that both have."""
        return len(self.distinct & other.distinct) / max(len(self.distinct | other.distinct), 1)


class ColumnFinder:
    """Finds the roles from a table's names and its first rows, and notes each doubt."""

    def __init__(self, names: list[str] | None, head: Block) -> None:
        self.names = names
        self.all = range(len(head.columns))
        self.values = list(map(ColumnValues, head.columns))
        self.warnings: list[str] = []

    def label(self, column: int) -> Column:
        """How options and messages refer to a column."""
        named = self.names and self.names[column] and self.names.count(self.names[column]) == 1
        return self.names[column] if self.names and named else column

    def find(self, options: ReadOptions) -> Roles:
        src, dst, time, features, weight = (
            self._given(role, options) for role in ("src", "dst", "time", "features", "weight")
        )
        kind = self._given("edge_type", options)
        if options.edge_type is None:
            kind = self._called(usual.EDGE_TYPE, self._others(*src, *dst, *features, *weight))
            kind = [c for c in kind if not (self.values[c].is_sparse or self.values[c].fractions)]
        time = time or self._time(self._others(*src, *dst, *weight, *kind))
        clock = self._clock_of(time)
        free = self._others(*src, *dst, *time, *clock, *weight, *kind)
        ends = [*src, *dst] if src and dst else self._ends(src, dst, free)
        if len({*ends, *time}) != 2 + len(time):
            raise DataError("src, dst and time must be three different columns.")
        if options.features is None:
            rest = {c: self.no_feature(c) for c in self._others(*ends, *time, *clock, *kind)}
            features = [column for column, reason in rest.items() if not reason]
            self.warnings += [
                f"Column {self.label(c)!r} was left out ({reason}). {_DOUBTFUL[reason]}."
                for c, reason in rest.items()
                if reason in _DOUBTFUL and c not in weight and len(self.values[c].distinct) > 1
            ][:5]
        kind = kind[:1]
        return Roles(ends[0], ends[1], time, clock, features, weight, kind, self._bipartite(*ends))

    def position(self, given: Column, role: str, options: ReadOptions) -> int:
        exact = [c for c, name in enumerate(self.names or []) if name == given]
        found = exact or (
            self._called({usual.key(given)}, self.all) if isinstance(given, str) else []
        )
        if len(found) > 1:
            raise DataError(
                f"{len(found)} columns are called {given!r}. Give {option(role)} the position of "
                f"one: {' or '.join(map(str, found))}."
            )
        if found:
            return found[0]
        if (isinstance(given, Integral) or str(given).isdecimal()) and int(given) in self.all:
            return int(given)
        if role in options.inherited:
            raise DataError(
                f"The earlier events had the {_ROLE_WORDS.get(role, role)} column {given!r}, and "
                f"this table lacks it. Export it again with that column. {self._listing()}"
            )
        raise DataError(f"There is no column {given!r} for {option(role)}. {self._listing()}")

    def no_feature(self, column: int) -> str | None:
        """Why the column is not a feature by default, or None if it is."""
        values = self.values[column]
        name = self.names[column] if self.names else None
        if not values.sample:
            return "empty"
        units = {unit for cell in values.sample for unit in cells.UNIT.findall(cell)}
        numeric = len(units) < 2 and values.mostly(cells.is_amount)
        if not numeric and not values.mostly(_WITH_UNIT.fullmatch):
            return "text"
        plain = name is not None and usual.is_feature(name)
        if not plain and values.counts_rows(least=5):
            return "counter"
        if name is not None and not plain and not usual.may_be_feature(name):
            return "label, id or time by its name"
        if not numeric or values.is_sparse:
            return "mostly empty" if numeric else "numbers with units"
        if plain or any(re.search(r"[.,]0*[1-9]", cell) for cell in values.sample):
            return None
        if name is None:
            return "unnamed whole numbers"  # they may as well be labels or categories
        if len(values.distinct) <= 2 and usual.hints_at_label(name):
            return "a flag that may be the label"
        coded = all(map(_CODE.fullmatch, values.sample)) and len(set(map(len, values.sample))) == 1
        return "numbers that look like ids" if coded or usual.hints_at_id(name) else None

    def _given(self, role: str, options: ReadOptions) -> list[int]:
        given = getattr(options, role)
        if role == "time" and "," in str(given) and given not in (self.names or []):
            given = given.split(",") if isinstance(given, str) else given
        listed: Any = [given] if isinstance(given, str | Integral) else given
        return [] if given is None else [self.position(one, role, options) for one in listed]

    def _others(self, *taken: int) -> list[int]:
        return [column for column in self.all if column not in taken]

    def _called(self, keys: Collection[str], among: Collection[int]) -> list[int]:
        return [c for c in among if self.names and usual.key(self.names[c]) in keys]

    def _clock_of(self, time: list[int]) -> list[int]:
        dates = self.values[time[0]]
        is_day = dates.mostly(cells.is_date) and not any(":" in date for date in dates.sample)
        near = self._called(usual.TIME, self.all) if self.names else self.all[time[-1] + 1 :][:1]
        clocks = [column for column in near if self.values[column].mostly(cells.is_clock)]
        return clocks[:1] if len(time) == 3 or (len(time) == 1 and is_day) else []

    def _time(self, free: list[int]) -> list[int]:
        free = [column for column in free if not self.values[column].mostly(cells.is_clock)]
        filled = [column for column in free if not self.values[column].is_sparse]
        dates, unix, numbers = (
            [column for column in filled if self.values[column].mostly(test)]
            for test in (cells.is_date, is_unix_time, cells.is_number)
        )
        if not self.names:
            return [self._unnamed_time(dates, unix, numbers)]
        named = self._called(usual.TIME, free)
        stamps = [c for c in numbers if c in unix or self.values[c].mostly(_COMPACT_DATE.match)]
        evident = dates + [column for column in stamps if usual.hints_at_time(self.names[column])]
        fitting = [column for column in named if column in dates + numbers]
        parts = [self._called(usual.date_part(part), numbers + free)[:1] for part in _DATE_PARTS]
        if not fitting and not evident and all(parts[:2]):
            return [column for (column,) in takewhile(bool, parts)]
        varying = self._varying(fitting) or self._varying(evident)
        time = self._only(varying or fitting or evident or named, "time")
        rivals = [] if time in named and time in evident else self._varying(evident) + fitting
        for rival in [column for column in rivals if column != time][:1]:
            self._doubt("time", time, f"column {self.label(rival)!r} could be it too")
        return [time]

    def _unnamed_time(self, dates: list[int], unix: list[int], numbers: list[int]) -> int:
        kinds = [*map(self._varying, (dates, unix)), dates, unix, self._varying(numbers), numbers]
        alike = next(filter(None, kinds), [])
        # By convention the time follows the two ends.
        usual_place = [column for column in alike if column >= 2 or dates] or alike
        if len(usual_place) != 1:
            self._refuse("time", alike)
        time = usual_place[0]
        evident = alike[0] in dates + unix
        in_order = [column for column in alike if self.values[column].is_sorted]
        if in_order == [time] or time in dates:
            return time
        if time < 2 and not (evident and max(numbers) < 2):
            self._refuse("time", numbers)
        rivals = [] if time in in_order else in_order
        for rival in rivals:
            # A column that shares its values with an end is the other end, and a clock ticks.
            end = self.values[self._others(time, rival)[0]]
            mine, theirs = (self.values[column].overlap(end) for column in (time, rival))
            if mine > max(2 * theirs, 0.1) or (
                self.values[rival].rises_like_a_clock and theirs < 0.1
            ):
                self._refuse("time", [rival, time])
        if not evident or (len(alike) > 1 and time not in in_order):
            why = f"it is column {rivals[0]} that is in order" if rivals else "no header says so"
            self._doubt("time", time, why)
        return time

    def _varying(self, columns: list[int]) -> list[int]:
        return [column for column in columns if len(self.values[column].distinct) > 1]

    def _ends(self, src: list[int], dst: list[int], free: list[int]) -> list[int]:
        free = [column for column in free if self._may_hold_ids(column, free)]

        def called(sources: Collection[str], destinations: Collection[str]) -> list[list[int]]:
            return [
                src or self._ids_called(sources, free),
                dst or self._ids_called(destinations, free),
            ]

        # A whole pair wins, so that "source" or "target" beside user and item is no end.
        pairs = [called(usual.SOURCE, usual.DESTINATION), called(usual.USER, usual.ITEM)]
        whole = [*filter(all, pairs)] or [*filter(all, [called(usual.SUBJECT, usual.OBJECT)])]
        found = called(usual.SOURCE | usual.USER, usual.DESTINATION | usual.ITEM)
        if not self.names:
            free = [c for c in free if not self.values[c].mostly(cells.is_date)]
            counted = len(src + dst + free) > 2 and self.values[free[0]].counts_rows(least=20)
            first = [] if counted else [c for c in free if self.values[c].sample] or free
            found = [src or first[:1], dst or first[not src :][:1]]
        sources, destinations = whole[0] if len(whole) == 1 else found
        ends = [self._only(sources, "src"), self._only(destinations, "dst")]
        known = whole or self._bipartite(*ends)
        for role, end in zip(("src", "dst"), ends, strict=True):
            rivals = [c for c in free if c not in ends and self._beats(c, end, ends[0])]
            if rivals and end in free and not known:
                self._refuse(role, [end, *rivals])
        return ends

    def _beats(self, rival: int, end: int, src: int) -> bool:
        """Whether `rival` looks more like ids than `end`, as an object does beside a relation."""
        theirs, mine, sources = (self.values[column] for column in (rival, end, src))
        if theirs.counts_rows(least=20) or usual.is_feature(str(self.label(rival))):
            return False
        shares_more = theirs.overlap(sources) > 2 * mine.overlap(sources)
        # Small numbers, such as ratings, equal some ids by accident.
        least = theirs.mostly(cells.is_number) if shares_more else 2
        return len(theirs.distinct) > least * len(mine.distinct) or mine.counts_rows(least=5)

    def _may_hold_ids(self, column: int, free: list[int]) -> bool:
        values = self.values[column]
        grouped = self.names and all(map(cells.THOUSANDS_OR_FRACTION.fullmatch, values.fractions))
        # Numbers such as arXiv's 0704.0001 are ids if the other end has them too.
        twins = (self.values[c] for c in free[:9] if c != column and self.values[c].fractions)
        return not values.fractions or bool(grouped) or any(values.overlap(t) > 0.1 for t in twins)

    def _ids_called(self, keys: Collection[str], free: list[int]) -> list[int]:
        found = self._called(keys, free)
        return [c for c in found if usual.key(self.label(c)).endswith("id")] or found

    def _bipartite(self, src: int, dst: int) -> bool | None:
        if not self.names:
            taobao = len(self.all) >= 5 and self.values[3].mostly(_TAOBAO_BEHAVIOURS.__contains__)
            return taobao or None
        ends = usual.key(self.names[src]), usual.key(self.names[dst])
        items = sum(end in usual.ITEM for end in ends)
        # TGN's and DyGLib's files have "u" and "i" for both kinds of graph.
        directed = ends != ("u", "i") and set(ends) <= usual.ONE_KIND
        return items == 1 if items or directed else None

    def _doubt(self, role: str, column: int, why: str) -> None:
        options = option(role) if role == "time" else f"{option('src')} and {option('dst')}"
        self.warnings.append(
            f"Column {self.label(column)!r} was taken as the {_ROLE_WORDS.get(role, role)}, but "
            f"{why}. Confirm it, or choose another, with {options}."
        )

    def _only(self, candidates: list[int], role: str) -> int:
        return candidates[0] if len(candidates) == 1 else self._refuse(role, candidates)

    def _refuse(self, role: str, candidates: Sequence[int]) -> NoReturn:
        listed = " or ".join(repr(self.label(column)) for column in candidates[:8])
        cause = f"could be {listed}" if len(candidates) > 1 else "cannot be told"
        cure = (
            f"{option('time')}, as one column or as a list of year, month, day and so on. A table "
            "without times cannot be used"
            if role == "time"
            else f"{option('src')} and {option('dst')}, and add bipartite=True (--bipartite) if "
            "they are two kinds of node, such as users and items. A column of relations is "
            f"{option('edge_type')}"
        )
        raise DataError(
            f"The {_ROLE_WORDS.get(role, role)} column {cause}. Choose with {cure}. "
            + self._listing()
        )

    def _listing(self) -> str:
        if not self.names:
            return f"There is no header, so columns go by position, 0 to {len(self.all) - 1}."
        more = ", ..." if len(self.names) > 12 else "."
        return f"The columns are {', '.join(repr(name[:40]) for name in self.names[:12])}{more}"


def is_unix_time(cell: str) -> bool:
    """Whether this is a time from 1973 to 2100, in seconds or a finer unit."""
    digits = re.sub(r"(?<=\d)[.,\s'](?=\d{3}(\D|$))", "", cell) if _GROUPED.match(cell) else cell
    try:
        value = float(digits.replace(",", "."))
    except ValueError:
        return False
    return any(1e8 <= value / 1000**unit <= 4.1e9 for unit in range(4))
