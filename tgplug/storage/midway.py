"""Keeps a patch from holding a trained embedding twice, as served and as the next update's start.

By default that start lies midway between where the update began and where it ended. The earlier
version has the one and the patch has the other, so the patch need only name the rows.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]
_SERVED, _ROWS, _VALUES = "model/weights/", "global/rows/", "global/values/"


def derivable(old: Tensors, new: Tensors) -> Iterator[tuple[str, Tensor]]:
    """The tables, each with its rows, for which `derived` gives back what `new` has, to the bit."""
    for table in (name.removeprefix(_ROWS) for name in new if name.startswith(_ROWS)):
        before, after = old.get(_SERVED + table), new.get(_SERVED + table)
        rows, values = new[_ROWS + table], new[_VALUES + table]
        if before is None or after is None or not len(rows):
            continue
        alike = before.dtype == after.dtype == values.dtype and before.shape[1:] == after.shape[1:]
        if alike and int(rows.max()) < min(len(before), len(after)):
            found = derived(new, table, rows, began(old, table, rows))[_VALUES + table]
            if torch.equal(found.view(torch.uint8), values.contiguous().view(torch.uint8)):
                yield table, rows


def began(old: Tensors, table: str, rows: Tensor) -> Tensor:
    """Where an update of the version `old` starts, for these `rows` [R] of `table`."""
    start, held = old[_SERVED + table][rows], old.get(_ROWS + table)
    if held is not None and len(held):
        place = torch.searchsorted(held, rows).clamp(max=len(held) - 1)
        restarts = held[place] == rows
        start[restarts] = old[_VALUES + table][place[restarts]].to(start)
    return start


def derived(new: Tensors, table: str, rows: Tensor, start: Tensor) -> dict[str, Tensor]:
    """The tensors that a patch leaves out."""
    end = new[_SERVED + table][rows]
    # Not `lerp`: how these three steps round is the same on every machine and in every release.
    return dict(zip(names(table), (rows, end - (end - start) * 0.5), strict=True))


def names(table: str) -> tuple[str, str]:
    return _ROWS + table, _VALUES + table
