"""Ragged ranges, joins, sums and look-ups without Python loops, and a tensor that grows by rows.

Those that reading needs also take arrays. See `arrays`.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from tgplug.graph.arrays import cast, is_on_host, library

_MANY = 1 << 8
_REDUCTIONS: dict[str, Any] = {"sum": np.add, "amax": np.maximum, "amin": np.minimum}


def positions(values: Tensor) -> Tensor:
    """0, 1, 2, ... for the rows of `values`."""
    return library(values).arange(len(values), device=values.device)


def spread(first: Tensor, count: Tensor, size: int | None = None) -> tuple[Tensor, Tensor]:
    """Every member of the ranges `[first, first + count)`: its range's row [M] and itself [M].

    Given their number M as `size`, the host need not wait for a GPU to count them.
    """
    if isinstance(count, np.ndarray):
        row = positions(count).repeat(count)
    else:
        row = torch.repeat_interleave(count, output_size=size)
    shift = first - (count.cumsum(0) - count)
    return row, positions(row) + gather(shift, row)


def gather(values: Tensor, places: Tensor) -> Tensor:
    """`values[places]`, but faster. No place is negative, and one of the two is flat."""
    if isinstance(values, np.ndarray):
        return values.take(places, 0)
    if places.dim() == 1:
        return values.index_select(0, places)
    return values.index_select(0, places.flatten()).view(places.shape)


def where_set(mask: Tensor, count: int | None = None) -> Tensor:
    """The positions in `mask` [M].

    Indexing by a mask waits for a GPU each time. This waits once, or never, given their `count`.
    """
    if count is None or is_on_host(mask):
        return library(mask).where(mask)[0]
    return torch.searchsorted(mask.cumsum(0), torch.arange(count, device=mask.device), right=True)


def where_each(*masks: Tensor) -> list[Tensor]:
    """`where_set` of several `masks`, for one wait in all."""
    if is_on_host(masks[0]):
        return [where_set(mask) for mask in masks]
    counts = numbers(*(mask.sum() for mask in masks))
    return list(map(where_set, masks, counts))


def numbers(*scalars: Tensor) -> list[int]:
    """Whole `scalars` on the host, for one wait in all."""
    return torch.stack(scalars).tolist()


def find(table: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Where each of `keys` stands in the sorted `table` (anywhere if absent), and if it does."""
    xp = library(keys)
    if not len(table):
        return xp.zeros_like(keys), xp.zeros_like(keys, dtype=xp.bool)
    place = xp.searchsorted(table, keys.ravel()).reshape(keys.shape).clip(max=len(table) - 1)
    return place, table[place] == keys


def sort_by(keys: Tensor, rising: Tensor) -> tuple[Tensor, Tensor]:
    """`keys` [M] sorted stably, and `rising` [M], ascending and not negative, in that order."""
    if is_on_host(keys) and len(keys) > _MANY:
        bits = int(rising[-1]).bit_length()
        if int(abs(keys).max()).bit_length() + bits < 64:
            # NumPy sorts the two packed into one integer many times faster than torch sorts one.
            packed = keys << bits
            packed |= rising
            np.asarray(packed).sort()
            keys = packed >> bits
            packed &= (1 << bits) - 1
            return keys, packed
    order = keys.argsort(stable=True)
    return keys[order], rising[order]


def distinct(keys: Any) -> tuple[Any, ...]:
    """The distinct `keys` [M], sorted, and the place of each key among them."""
    if isinstance(keys, Tensor):
        if not keys.is_cpu or torch._C._are_functorch_transforms_active():  # Those hide memory.
            return keys.unique(return_inverse=True)
        return tuple(map(torch.from_numpy, distinct(keys.numpy())))
    keys, order = sort_by(keys, positions(keys))
    is_first = np.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    place = np.empty(len(keys), int)
    place[order] = is_first.cumsum() - 1
    return keys[is_first], place


def pair_key(left: Tensor, right: Tensor) -> Tensor:
    """One int64 per pair, ordered by `left` and then `right`. Both must be under 2**31."""
    return (left << 32) | right


def split_key(key: Tensor) -> tuple[Tensor, Tensor]:
    return key >> 32, key & 0xFFFFFFFF


def reduce_by(group: Tensor, values: Tensor, size: int, how: str, empty: float = 0) -> Tensor:
    """The `sum`, `amax` or `amin` of `values` [M] in each of `size` groups; `empty` where none."""
    if isinstance(values, np.ndarray):
        reduced = np.full(size, empty, values.dtype)
        reduced[group] = 0 if how == "sum" else values
        _REDUCTIONS[how].at(reduced, group, values)
        return reduced
    return values.new_full((size,), empty).scatter_reduce(0, group, values, how, include_self=False)


def count_by(group: Tensor, size: int) -> Tensor:
    """As `bincount`, which would wait for a GPU."""
    if isinstance(group, np.ndarray):
        return np.bincount(group, minlength=size)
    return group.new_zeros(size).scatter_add_(0, group, torch.ones_like(group))


def sum_by(group: Tensor, values: Tensor, size: int) -> Tensor:
    """The sums [C, size] of `values` [C, P] in each `group` [P]."""
    if isinstance(values, np.ndarray):
        sums = np.zeros((len(values), size), values.dtype)
        cells = group + size * positions(values)[:, None]
        np.add.at(sums.ravel(), cells.ravel(), values.ravel())  # It is fast only on flat arrays.
        return sums
    return values.new_zeros(len(values), size).scatter_add(1, group.expand_as(values), values)


def sum_of_rows(
    table: Tensor, places: Tensor, owner: Tensor, first: Tensor, weights: Tensor | None = None
) -> Tensor:
    """For n owners, whose runs start at `first` [n], the sum [n, D] of their `places` [P]."""
    if isinstance(table, np.ndarray):
        return sum_of_rows(*map(torch.from_numpy, (table, places, owner, first))).numpy()
    weights = None if weights is None else weights.to(table.dtype)
    if not table.requires_grad and (weights is None or not weights.requires_grad):
        # This makes no row for each place, but it has no second derivative.
        return embedding_bag(places, table, first, mode="sum", per_sample_weights=weights)
    rows = table.index_select(0, places)
    rows = rows if weights is None else weights.unsqueeze(1) * rows
    return rows.new_zeros(len(first), rows.size(1)).index_add_(0, owner, rows)


def pick(values: Tensor, places: Tensor) -> Tensor:
    """The columns `places` [P] of `values` [C, N]."""
    if isinstance(values, np.ndarray):
        return values.take(places, 1)
    return values.index_select(1, places)


def rank_in_group(group: Tensor) -> Tensor:
    """0, 1, 2, ... within each run of the sorted `group` [M]."""
    return positions(group) - library(group).searchsorted(group, group)


class Column:
    """The rows `data`, at the front of a larger buffer.

    `share` hands out the rows without a copy. They are copied only if one of them is about to be
    replaced by truncating and appending, which makes snapshots of a log cheap.
    """

    def __init__(self, rows: Tensor) -> None:
        self.data = self._buffer = rows
        self._shared = 0

    @staticmethod
    def taken(rows: Tensor) -> "Column":
        """Grows into the `room` behind rows that are fresh from a checkpoint. Others are shared."""
        column = Column(rows)
        column._shared = 0 if hasattr(rows, "room") else len(rows)
        column._buffer = vars(rows).pop("room", rows)  # Only the first taker gets it.
        return column

    def __len__(self) -> int:
        return self.data.shape[0]

    def share(self) -> Tensor:
        self._shared = max(self._shared, len(self))
        return self.data

    def append(self, rows: Tensor) -> None:
        self._extend(len(self) + len(rows)).copy_(rows)

    def resize(self, length: int) -> None:
        if length <= len(self):
            self.data = self._buffer[:length]
        else:
            self._extend(length).zero_()

    def _extend(self, length: int) -> Tensor:
        """Lengthen to `length` and return the new, unwritten rows."""
        kept = len(self)
        if length > len(self._buffer) or kept < min(self._shared, length):
            # Never an inference tensor, which a later call could not write to.
            with torch.inference_mode(False):
                buffer = self.data.new_empty(length + length // 2, *self.data.shape[1:])
            buffer[:kept] = self.data
            self._buffer = buffer
            self._shared = 0
        self.data = self._buffer[:length]
        return self.data[kept:]


class Grid:
    """Finds a few (row, node) pairs among the candidates `dst` [B or 1, K] of B sources.

    A cell is `row * K + column`. Where a row lists a node twice, one of the two cells stands for
    both until its value is copied.

    Args:
        dst: Node ids.
        num_nodes: No node from this id on is ever looked for.
        distinct: Whether no row lists a node twice.
    """

    def __init__(self, dst: Tensor, num_nodes: int, *, distinct: bool = False) -> None:
        self.dst = dst
        self.width = dst.size(1)
        self._distinct = distinct
        if len(dst) == 1:
            self._column = dst.new_full((num_nodes + 1,), -1)
            self._column[dst[0].clamp(max=num_nodes)] = torch.arange(self.width, device=dst.device)
            self._column[-1:].fill_(-1)
        else:
            self._keys, self._cells = pair_key(self._rows(), dst).flatten().sort(stable=True)

    def cells(self, row: Tensor, node: Tensor) -> Tensor:
        """The cell of each pair, or -1 if the row does not list the node."""
        if len(self.dst) == 1:
            column = gather(self._column, node.clip(max=len(self._column) - 1))
            return (column + row * self.width) | (column >> 63)  # A -1 has all bits set.
        keys = pair_key(row, node)
        place = torch.searchsorted(self._keys, keys).clamp(max=len(self._keys) - 1)
        return gather(self._cells, place).where(gather(self._keys, place) == keys, -1)

    def add(self, scores: Tensor, cells: Tensor, values: Tensor) -> Tensor:
        """`scores` [B, K] plus `values` [P] at distinct `cells` [P]. It may change `scores`."""
        values = cast(values, scores.dtype)
        if isinstance(scores, np.ndarray):
            np.add.at(scores.ravel(), cells, values)
            return scores
        if self._distinct:
            return scores.view(-1).index_add_(0, cells, values).view_as(scores)
        return scores + self.filled(scores.new_zeros(scores.numel()).index_copy(0, cells, values))

    def add_pairs(self, scores: Tensor, row: Tensor, node: Tensor, values: Tensor) -> Tensor:
        """As `add`, for distinct pairs, of which those that are not listed count for nothing."""
        cells = self.cells(row, node)
        listed = where_set(cells >= 0)
        return self.add(scores, cells[listed], values[listed])

    def filled(self, flat: Tensor, beyond: float = 0) -> Tensor:
        """`flat` [B * K] as [B, K], with each value copied to all the cells of its node.

        A node from `num_nodes` on may get the value `beyond`.
        """
        grid = flat.view(-1, self.width)
        if self._distinct:
            return grid
        twin = self.cells(self._rows(), self.dst)
        if len(self.dst) > 1:
            return gather(flat, twin)
        return grid.index_select(1, twin[0].clamp(min=0)).where(twin >= 0, beyond)

    def _rows(self) -> Tensor:
        return torch.arange(len(self.dst), device=self.dst.device).unsqueeze(1)
