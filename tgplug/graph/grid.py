"""Finds a few (row, node) pairs among the many that a call scores."""

import torch
from torch import Tensor

from tgplug.graph.ragged import gather, pair_key


class Grid:
    """The candidates `dst` [B or 1, K] of B sources. A cell is `row * K + column`.

    Where a row lists a node twice, one of the two cells stands for both until its value is copied.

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
            column = gather(self._column, node.clamp(max=len(self._column) - 1))
            return torch.where(column < 0, column, column + row * self.width)
        keys = pair_key(row, node)
        place = torch.searchsorted(self._keys, keys).clamp(max=len(self._keys) - 1)
        return gather(self._cells, place).where(gather(self._keys, place) == keys, -1)

    def add(self, scores: Tensor, cells: Tensor, values: Tensor) -> Tensor:
        """`scores` [B, K] plus `values` [P] at distinct `cells` [P]. It may change `scores`."""
        values = values.to(scores.dtype)
        if self._distinct:
            return scores.view(-1).index_add_(0, cells, values).view_as(scores)
        return scores + self.filled(scores.new_zeros(scores.numel()).index_copy(0, cells, values))

    def lay_out(self, values: Tensor, row: Tensor, node: Tensor, rows: int) -> Tensor:
        """The `values` [P] of distinct pairs as [`rows`, K], with 0 elsewhere."""
        size = rows * self.width
        spare = self.cells(row, node) % (size + 1)  # A last cell takes the pairs not listed.
        return self.filled(values.new_zeros(size + 1).index_add(0, spare, values)[:size])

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
