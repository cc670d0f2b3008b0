"""A TGN's per-node state, in tensors that grow, and that rewind row by row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tgplug.graph.column import Column
from tgplug.graph.ragged import find


class Rows(NamedTuple):
    """The state of n nodes."""

    memory: Tensor
    """[n, D], before the pending messages."""
    last_update: Tensor
    """[n], the time that `memory` has reached."""
    pending: Tensor
    """[n, 2, 2]: as source and as destination, the range of events whose messages still wait.

    Events are numbered from the stream's start, so forgetting old ones shifts nothing.
    """

    def select(self, index: Tensor) -> Rows:
        return Rows(*(field.index_select(0, index) for field in self))

    def where(self, condition: Tensor, other: Rows) -> Rows:
        """These rows where `condition` [n] holds, `other`'s elsewhere."""
        pairs = zip(self, other, strict=True)
        return Rows(*(a.where(condition.view(-1, *[1] * (a.dim() - 1)), b) for a, b in pairs))


class Patch(NamedTuple):
    """Rows of some sorted, distinct nodes."""

    nodes: Tensor
    rows: Rows

    def over(self, nodes: Tensor, rows: Rows) -> Rows:
        """`rows` of `nodes`, with this patch's own in their place where it has any."""
        if not len(self.nodes):
            return rows
        place, found = find(self.nodes, nodes)
        return self.rows.select(place).where(found, rows)

    def to_state(self) -> dict[str, Tensor]:
        return {"nodes": self.nodes, **self.rows._asdict()}

    @staticmethod
    def from_state(state: Mapping[str, Tensor], like: Tensor) -> Patch:
        memory, *others = (state[name].to(like.device) for name in Rows._fields)
        return Patch(state["nodes"].to(like.device), Rows(memory.to(like.dtype), *others))


class MemoryTable:
    """The rows of all nodes, and how they would be without the newest timestamp's events."""

    def __init__(self, num_nodes: int, dim: int, like: Tensor) -> None:
        # The last row stays blank, and answers for every node beyond it.
        whole = torch.zeros(num_nodes + 1, dtype=torch.long, device=like.device)
        rows = Rows(like.new_zeros(num_nodes + 1, dim), whole, whole.new_zeros(len(whole), 2, 2))
        self._columns = [Column(field) for field in rows]
        self.before_newest = self.patch(whole[:0])

    @property
    def rows(self) -> Rows:
        return Rows(*(column.data for column in self._columns))

    def read(self, nodes: Tensor, *, hide_newest: bool = False) -> Rows:
        rows = self.rows.select(nodes.clamp(max=len(self._columns[0]) - 1))
        return self.before_newest.over(nodes, rows) if hide_newest else rows

    def patch(self, nodes: Tensor) -> Patch:
        return Patch(nodes, self.read(nodes))

    def write(self, patch: Patch) -> None:
        for field, values in zip(self.rows, patch.rows, strict=True):
            field[patch.nodes] = values.to(field.dtype)

    def resize(self, num_nodes: int) -> None:
        for column in self._columns:
            column.resize(num_nodes + 1)
            column.data[-1] = 0

    def follow_time_type(self, t: Tensor) -> None:
        """Keep times in the type of `t`, which changes if fractions join a stream of integers."""
        if self._columns[1].data.dtype != t.dtype:
            self._columns[1] = Column(self._columns[1].data.to(t.dtype))
        nodes, rows = self.before_newest
        self.before_newest = Patch(nodes, rows._replace(last_update=rows.last_update.to(t.dtype)))
