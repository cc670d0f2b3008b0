"""What a column's values say about the roles that it can have."""

import re
from collections.abc import Callable
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tgplug.io.parse import cells

_SAMPLE_ROWS = 200
_SPREAD_ROWS = 5000
_GROUPED = re.compile(r"\d{1,3}([.,\s']\d{3}){2}")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d*[1-9]\d*")


class Profile:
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
    def ticks(self) -> bool:
        """Whether the numbers rise by multiples of one step above 1, as a sensor's clock does."""
        rises = self.steps[self.steps > 0]
        return len(rises) > 3 and rises.min() > 1 and not (rises % rises.min()).any()

    def counts_rows(self, *, least: int) -> bool:
        return len(self.sample) >= least and bool((self.steps[: _SAMPLE_ROWS - 1] == 1).all())

    def overlap(self, other: "Profile") -> float:
        """The share of the two columns' distinct values that both have."""
        return len(self.distinct & other.distinct) / max(len(self.distinct | other.distinct), 1)


def is_unix_time(cell: str) -> bool:
    """Whether this is a time from 1973 to 2100, in seconds or a finer unit."""
    digits = re.sub(r"(?<=\d)[.,\s'](?=\d{3}(\D|$))", "", cell) if _GROUPED.match(cell) else cell
    try:
        value = float(digits.replace(",", "."))
    except ValueError:
        return False
    return any(1e8 <= value / 1000**unit <= 4.1e9 for unit in range(4))
