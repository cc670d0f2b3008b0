"""How events move a TGN's memory, and how that is undone."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tgplug._common import mode
from tgplug.adapters.memory_table import MemoryTable, Patch, Rows
from tgplug.adapters.take_over import DROPPED, still_listed
from tgplug.core import State, TemporalState
from tgplug.graph.events import Events
from tgplug.graph.periods import split_chunks
from tgplug.graph.ragged import reduce_by, where_set
from tgplug.storage import prefixed, section

if TYPE_CHECKING:
    from tgplug.adapters.tgn import TGNModel


class TGNState(TemporalState):
    """The memory and the pending messages of all nodes, which follow `model`'s history."""

    neighbor_index = "all"
    """The index of the history in which neighbours are looked up."""

    def __init__(self, model: TGNModel) -> None:
        self.model = model
        self.reset()

    def updated(self, nodes: Tensor, *, hide: bool = False) -> Rows:
        """The rows of `nodes` with their pending messages applied; see `MemoryUpdater`."""
        model = self.model
        return model.updater(
            nodes, self.table, model.history, model.clock, model.edge_features, hide=hide
        )

    def follow_history(self) -> None:
        """A history that was taken over says which events its loader still listed."""
        if DROPPED in self.model.history:
            self.model.history.add_index("listed", still_listed)
            self.neighbor_index = "listed"

    def append(self, events: Events) -> None:
        history = self.model.history
        first, old = history.total - len(events), len(history) - len(events)
        self.table.follow_time_type(events.t)
        *earlier, last = split_chunks(events, self.model.chunk_size)
        with mode(self.model.updater, training=False):
            for chunk in earlier:
                self.table.write(self._commit(chunk, first))
                first += len(chunk)
            after = self._commit(last, first)
            tie_goes_on = not earlier and old > 0 and bool(history["t"][old - 1] == last.t[-1])
            self.table.before_newest = self._without_newest(last, first, after, tie_goes_on)
            self.table.write(after)

    def snapshot(self, nodes: Tensor | None = None) -> State:
        if nodes is None:
            nodes = where_set(self.table.rows.pending.flatten(1).any(1))
        hidden = prefixed("before_newest", self.table.before_newest.to_state())
        return hidden | prefixed("rows", self.table.patch(nodes.unique()).to_state())

    def restore(self, state: State, *, partial: bool = False) -> None:
        if not partial:
            self.reset()
            self.follow_history()
        patch, hidden = (
            Patch.from_state(section(name, state), self.model._like)
            for name in ("rows", "before_newest")
        )
        self.model.grow(int(patch.nodes[-1]) + 1 if len(patch.nodes) else 0)
        self.table.before_newest = hidden
        self.table.follow_time_type(self.model.history["t"])
        self.table.write(patch)

    def reset(self) -> None:
        self.table = MemoryTable(self.model.num_nodes, self.model.updater.dim, self.model._like)

    def resize(self, num_nodes: int) -> None:
        self.table.resize(num_nodes)

    def truncate(self, count: int) -> None:
        # Messages that are about to lose their events go into the memory first.
        history = self.model.history
        nodes = history.events[:count].nodes.unique()
        newest = self.table.read(nodes).pending[:, :, 1].amax(1)
        nodes = nodes[newest <= history.forgotten + count]
        with mode(self.model.updater, training=False):
            self.table.write(Patch(nodes, self.updated(nodes)))

    def _commit(self, chunk: Events, first: int) -> Patch:
        """The chunk's nodes with their old messages applied, and the chunk's waiting instead."""
        nodes = chunk.nodes.unique()
        rows = self.updated(nodes)
        pending = _with_messages(rows.pending, nodes, chunk, first)
        return Patch(nodes, Rows(rows.memory.to(self.model.dtype), rows.last_update, pending))

    def _without_newest(self, chunk: Events, first: int, after: Patch, tie_goes_on: bool) -> Patch:
        """What `_commit` would have left, had the chunk ended before its last timestamp."""
        if tie_goes_on:
            nodes = torch.cat([self.table.before_newest.nodes, after.nodes]).unique()
            return Patch(nodes, self.table.read(nodes, hide_newest=True))
        early, before = chunk[chunk.t < chunk.t[-1]], self.table.read(after.nodes)
        pending = _with_messages(before.pending, after.nodes, early, first)
        touched = torch.isin(after.nodes, early.nodes)
        return Patch(after.nodes, after.rows._replace(pending=pending).where(touched, before))


def _with_messages(pending: Tensor, nodes: Tensor, chunk: Events, first: int) -> Tensor:
    """`pending` [n, 2, 2] of the sorted `nodes`, replaced in each role that `chunk` gives them."""
    ends = torch.searchsorted(nodes, torch.stack([chunk.src, chunk.dst], dim=1))
    slot = (2 * ends + torch.arange(2, device=nodes.device)).flatten()
    number = torch.arange(first, first + len(chunk), device=nodes.device).repeat_interleave(2)
    start = reduce_by(slot, number, 2 * len(nodes), "amin")
    stop = reduce_by(slot, number + 1, 2 * len(nodes), "amax")
    fresh = torch.stack([start, stop], dim=1).view(-1, 2, 2)
    return torch.where(fresh[:, :, 1:] > 0, fresh, pending)
