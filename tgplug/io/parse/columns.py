"""Decides which columns hold the source, the destination, the time and the features.

A name proposes a role, and the values must fit it. Where two readings remain, the reader asks.
"""

import re
from collections.abc import Callable, Collection
from functools import cached_property
from itertools import takewhile
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tgplug.errors import DataError
from tgplug.io.parse import cells
from tgplug.io.parse import column_names as usual
from tgplug.io.parse.table import Block, Column, Question, ReadOptions, option

Roles = dict[str, list[int]]
"""The positions of the columns for each option, and of a "clock" that has a column of its own."""
_ROLE_WORDS = {"src": "source", "dst": "destination", "features": "feature"}
_TAOBAO_BEHAVIOURS = {"pv", "buy", "cart", "fav"}
_COMPACT_DATE = re.compile(cells.COMPACT_DATE)
# Long numbers of one length, or with leading zeros, are codes and not amounts.
_CODE = re.compile(r"\d{7,}|0\d+")
_WITH_UNIT = re.compile(r"([A-Z]{0,3}\W ?)?-?\d[\d.,]*( ?[a-z]{1,4}| [A-Z]{1,3}| ?\W\w?)?")
# The reasons for leaving a column out that could be wrong.
_DOUBTFUL = re.compile("numbers|flag|often empty")
_USE_IT = f"If it is a feature, fill it with plain numbers and list it in {option('features')}"
_CHOOSE_TIME = f"Choose with {option('time')}: one column, or a list of year, month, day and so on."
_DOUBT = "Column {!r} was taken as the time, but {}. " + _CHOOSE_TIME
_CHOOSE_ENDS = (
    f"Choose with {option('src')} and {option('dst')}. Add bipartite=True (--bipartite) for two "
    f"kinds of node, such as users and items, and {option('edge_type')} for a column of relations."
)
_SAMPLE_ROWS = 200
_SPREAD_ROWS = 5000
_EXPONENT = re.compile(r"\d(\.\d+)?[eE]\+?\d+$")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d*[1-9]\d*")


class ColumnValues:
    """A column, judged by its first rows and by some from all over the first block."""

    def __init__(self, column: pa.Array) -> None:
        spread = np.arange(_SAMPLE_ROWS, len(column), 1 + len(column) // _SPREAD_ROWS)
        first = column[:_SAMPLE_ROWS]
        parts = [first.flatten()] if cells.is_list(column) else [first, column.take(spread)]
        text = pa.concat_arrays(list(map(cells.as_text, parts)))
        self._column = column
        filled = text.filter(pc.invert(cells.are_missing(text)))
        self._filled = pc.utf8_slice_codeunits(filled, 0, 200)
        self.sample: list[str] = self._filled[:_SAMPLE_ROWS].to_pylist()
        self.gaps = 1 - len(filled) / max(len(text), 1)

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

    def never_repeats(self, *, least: int) -> bool:
        return least <= len(self._column) == pc.count_distinct(cells.as_text(self._column)).as_py()

    def counts_rows(self, *, least: int) -> bool:
        return len(self.sample) >= least and bool((self.steps[: _SAMPLE_ROWS - 1] == 1).all())

    def overlap(self, other: "ColumnValues") -> float:
        """The share of the two columns' distinct values that both have."""
        return len(self.distinct & other.distinct) / max(len(self.distinct | other.distinct), 1)


class ColumnFinder:
    """Finds the roles from a table's names and its first rows, and notes each doubt."""

    def __init__(self, names: list[str] | None, head: Block, partitions: Collection[str] = ()):
        self.names = names
        self.all = range(len(head.columns))
        self.values = list(map(ColumnValues, head.columns))
        self.warnings: list[str] = []
        self._partitions = self.all[len(self.all) - len(partitions) :]

    def label(self, column: int) -> Column:
        """How options and messages refer to a column."""
        named = self.names and self.names[column] and self.names.count(self.names[column]) == 1
        return self.names[column] if self.names and named else column

    def find(self, options: ReadOptions) -> Roles:
        given = ("src", "dst", "time", "features", "weight", "edge_type", "split")
        src, dst, time, features, weight, kind, split = (self._given(r, options) for r in given)
        if options.edge_type is None:
            named = self._called(usual.EDGE_TYPE, self._others(*src, *dst, *features, *weight))
            kind = [c for c in named if not (self.values[c].gaps or self.values[c].fractions)][:1]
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
                f"Column {self.label(c)!r} was left out ({reason}). {_USE_IT}."
                for c, reason in rest.items()
                if _DOUBTFUL.search(reason or "") and c not in weight and self._varying([c])
            ][:5]
        found = (ends[:1], ends[1:], time, features, weight, kind, split)
        return dict(zip(given, found, strict=True), clock=clock)

    def position(self, given: Column, role: str, *, inherited: bool = False) -> int:
        exact = [c for c, name in enumerate(self.names or []) if name == given]
        found = exact or self._called([usual.key(given)] * isinstance(given, str), self.all)
        if len(found) > 1:
            raise DataError(f"Columns {found} are all called {given!r}. Choose one by position.")
        if found:
            return found[0]
        if (isinstance(given, Integral) or str(given).isdecimal()) and int(given) in self.all:
            return int(given)
        cause = f"There is no column {given!r} for {option(role)}"
        if inherited:
            had = f"The earlier events had the {_ROLE_WORDS.get(role, role)} column {given!r}"
            cause = f"{had}, and this table lacks it. Export it again with that column"
        raise DataError(f"{cause}. {self._listing()}")

    def no_feature(self, column: int) -> str | None:
        """Why the column is not a feature by default, or None if it is."""
        values = self.values[column]
        name = self.names[column] if self.names else None
        if not values.sample:
            return "empty"
        if column in self._partitions:
            return "a folder's name"
        units = {unit for cell in values.sample for unit in cells.UNIT.findall(cell)}
        numeric = len(units) < 2 and values.mostly(cells.is_amount)
        if not numeric and not values.mostly(_WITH_UNIT.fullmatch):
            return "text"
        plain = name is not None and usual.is_feature(name)
        if not plain and values.counts_rows(least=5):
            return "counter"
        if name is not None and not plain and not usual.may_be_feature(name):
            return "label, id or time by its name"
        if not numeric or values.gaps > 0.1:
            return "often empty" if numeric else "numbers with units"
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
        is_old = role in options.inherited
        return [] if given is None else [self.position(c, role, inherited=is_old) for c in listed]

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
        own = [column for column in free if column not in self._partitions]
        free = own if any(usual.hints_at_time(str(self.label(c))) for c in own) else free
        filled = [column for column in free if self.values[column].gaps <= 0.5]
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
        parts = [self._called(names, numbers + free)[:1] for names in usual.DATE_PARTS]
        if not fitting and not evident and all(parts[:2]):
            return [column for (column,) in takewhile(bool, parts)]
        found = self._varying(fitting) or self._varying(evident) or fitting or evident or named
        if len(found) != 1:
            raise self._question(time=found or numbers[::-1] + dates)
        time = found[0]
        rivals = [] if time in named and time in evident else self._varying(evident) + fitting
        for rival in [column for column in rivals if column != time][:1]:
            self.warnings.append(_DOUBT.format(self.label(time), f"{self.label(rival)!r} could be"))
        return [time]

    def _unnamed_time(self, dates: list[int], unix: list[int], numbers: list[int]) -> int:
        kinds = [*map(self._varying, (dates, unix)), dates, unix, self._varying(numbers), numbers]
        alike = next(filter(None, kinds), [])
        in_order = [c for c in self._varying(alike) if (self.values[c].steps >= 0).all()]
        # By convention the time follows the two ends.
        time, *others = [column for column in alike if column >= 2 or dates] or alike or [-1]
        if alike and not others and (in_order == [time] or time in dates):
            return time
        is_out_of_place = time < 2 and not (time in unix and max(numbers) < 2)
        if others or is_out_of_place or (in_order and time not in in_order):
            raise self._question(time=in_order[::-1] + (alike if others else numbers))
        if time not in unix or (len(alike) > 1 and not in_order):
            self.warnings.append(_DOUBT.format(time, "no header says so"))
        return time

    def _varying(self, columns: list[int]) -> list[int]:
        return [column for column in columns if len(self.values[column].distinct) > 1]

    def _ends(self, src: list[int], dst: list[int], free: list[int]) -> list[int]:
        free = [c for c in free if self.names or not self.values[c].mostly(cells.is_date)]
        free = [c for c in free if self._may_hold_ids(c, free)]

        def called(*names: Collection[str]) -> list[list[int]]:
            ends = src or self._called(names[0], free), dst or self._called(names[1], free)
            return [self._likeliest(end) if end[1:] else end for end in ends]

        # A whole pair wins, so that "source" or "target" beside user and item is no end.
        pairs = [called(usual.SOURCE, usual.DESTINATION), called(usual.USER, usual.ITEM)]
        whole = [*filter(all, pairs)] or [*filter(all, [called(usual.SUBJECT, usual.OBJECT)])]
        found = called(usual.SOURCE | usual.USER, usual.DESTINATION | usual.ITEM)
        if not self.names:
            first = [c for c in free if self.values[c].sample] or free
            found = [src or first[:1], dst or first[not src :][:1]]
        found = whole[0] if len(whole) == 1 else found
        if [*map(len, found)] == [1, 1]:
            ends = [*found[0], *found[1]]
            known = bool(whole or self.bipartite(*ends))
            rest = [column for column in free if column not in ends]
            found = [
                [*(c for c in rest if end in free and self._beats(c, end, ends, known)), end]
                for end in ends
            ]
        if [*map(len, found)] != [1, 1]:
            raise self._question(src=found[0] or free, dst=found[1] or free)
        return [*found[0], *found[1]]

    def _likeliest(self, named: list[int]) -> list[int]:
        named = [c for c in named if not self.values[c].never_repeats(least=20)] or named
        return [c for c in named if usual.key(self.label(c)).endswith("id")] or named

    def _beats(self, rival: int, end: int, ends: list[int], known: bool) -> bool:
        """Whether `rival` looks more like ids than `end`, as an object does beside a relation."""
        theirs, mine, sources, targets = (self.values[c] for c in (rival, end, *ends))
        if theirs.counts_rows(least=20) or usual.is_feature(str(self.label(rival))):
            return False
        if mine is sources and mine.never_repeats(least=200 if self.bipartite(*ends) else 20):
            return len(theirs.distinct) > 1 and not mine.overlap(targets)  # It names the events.
        shares_more = theirs.overlap(sources) > 2 * mine.overlap(sources)
        # Small numbers, such as ratings, equal some ids by accident.
        least = theirs.mostly(cells.is_number) if shares_more else 2
        is_richer = len(theirs.distinct) > least * len(mine.distinct)
        return not known and (is_richer or mine.counts_rows(least=5))

    def _may_hold_ids(self, column: int, free: list[int]) -> bool:
        values = self.values[column]
        grouped = self.names and all(map(cells.THOUSANDS_OR_FRACTION.fullmatch, values.fractions))
        # Numbers such as arXiv's 0704.0001 are ids if the other end has them too.
        twins = (self.values[c] for c in free[:9] if c != column and self.values[c].fractions)
        return not values.fractions or bool(grouped) or any(values.overlap(t) > 0.1 for t in twins)

    def bipartite(self, src: int, dst: int) -> bool | None:
        """Whether these ends are two kinds of node; None where the ids themselves must tell."""
        if not self.names:
            taobao = len(self.all) >= 5 and self.values[3].mostly(_TAOBAO_BEHAVIOURS.__contains__)
            return taobao or None
        ends = usual.key(self.names[src]), usual.key(self.names[dst])
        items = sum(end in usual.ITEM for end in ends)
        # TGN's and DyGLib's files have "u" and "i" for both kinds of graph.
        directed = ends != ("u", "i") and set(ends) <= usual.ONE_KIND
        return items == 1 if items or directed else None

    def _question(self, **roles: list[int]) -> Question:
        """Asks for the `roles`, whose candidates come with the likeliest first."""
        causes = []
        answer: dict[str, int] = {}
        for role, columns in roles.items():
            others = [c for c in columns if c not in answer.values()]
            answer |= {role: others[0]} if others else {}
            listed = " or ".join(repr(self.label(c)) for c in sorted(set(columns))[:8])
            cause = f"could be {listed}" if columns else "cannot be told"
            causes.append(f"The {_ROLE_WORDS.get(role, role)} column {cause}.")
        cure = _CHOOSE_TIME if "time" in roles else _CHOOSE_ENDS
        return Question(f"{' '.join(causes)} {cure}\n{self._listing()}", **answer)

    def _listing(self) -> str:
        if not self.names:
            return f"There is no header, so columns go by position, 0 to {len(self.all) - 1}."
        more = ", ..." if len(self.names) > 12 else "."
        return f"The columns are {', '.join(repr(name[:40]) for name in self.names[:12])}{more}"


def is_unix_time(cell: str) -> bool:
    """Whether this is a time from 1973 to 2100, in seconds or a finer unit."""
    whole = re.match(r"(\d{1,3}([.,\s']\d{3}){2,}|\d{9,})(?=([.,]\d*)?$)", cell)
    value = float(re.sub(r"\D", "", whole[0]) if whole else cell if _EXPONENT.match(cell) else 0)
    return any(1e8 <= value / 1000**unit <= 4.1e9 for unit in range(4))
