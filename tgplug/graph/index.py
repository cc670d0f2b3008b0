"""For each node, the events that it took part in, oldest first."""

import torch
from torch import Tensor

from tgplug.graph.column import Column
from tgplug.graph.ragged import gather, numbers, sort_by, spread, where_set

SOURCE, DESTINATION = 0, 1


class NodeIndex:
    """An adjacency list whose costs follow the events added or asked for, never the graph's size.

    An entry is `2 * e_id + role`. Each node's entries lie side by side in one pool, in a slab
    that moves to the pool's end, twice as large, when it is full.
    """

    def __init__(self, device: torch.device) -> None:
        # The last row stays blank, and answers for every node beyond it.
        self._start, self._count, self._room, self._pool = (
            Column(torch.zeros(1, dtype=torch.long, device=device)) for _ in range(4)
        )
        self._longest = 0
        self._num_events = 0

    @property
    def counts(self) -> Tensor:
        """Entries per node, up to the largest node that ever had one."""
        return self._count.data

    def nodes(self) -> Tensor:
        """The nodes that have an entry, sorted."""
        return where_set(self.counts)

    def append(self, nodes: Tensor, entries: Tensor, num_events: int) -> None:
        """Add rising `entries` [M] of `nodes` [M], after which the log holds `num_events`."""
        self._num_events = num_events
        if not len(nodes):
            return
        nodes, entries = sort_by(nodes, entries)
        nodes, added = nodes.unique_consecutive(return_counts=True)
        if len(self._pool) == 1:
            self._fill(nodes, added, entries)
            return
        rows = nodes.clamp(max=len(self._start) - 1)
        count = self._count.data[rows]
        needed = count + added
        is_full = needed > self._room.data[rows]
        room, moving = 2 * needed * is_full, count * is_full
        last, longest, all_room, moved = numbers(nodes[-1], needed.max(), room.sum(), moving.sum())
        size = max(len(self._start), last + 2)
        for column in (self._start, self._count, self._room):
            column.resize(size)
        if all_room:
            start, old_start = len(self._pool) + room.cumsum(0) - room, self._start.data[nodes]
            self._pool.resize(len(self._pool) + all_room)
            row, places = spread(old_start, moving, moved)
            self._pool.data[places + (start - old_start)[row]] = self._pool.data[places]
            self._start.data[nodes] = start.where(is_full, old_start)
            self._room.data[nodes] = room.maximum(self._room.data[nodes])
        _, places = spread(self._start.data[nodes] + count, added, len(entries))
        self._pool.data[places] = entries
        self._count.data[nodes] = needed
        self._longest = max(self._longest, longest)

    def truncate(self, nodes: Tensor, num_events: int) -> Tensor:
        """Forget all but the first `num_events` events. The others involve only `nodes`.

        Until the next `append`, the counts that this returns undo it through `set_counts`.
        """
        start, count = self.before(nodes, None)
        self.set_counts(nodes, self.search(start, count, num_events), num_events)
        return count

    def set_counts(self, nodes: Tensor, count: Tensor, num_events: int) -> None:
        self._count.data[nodes.clamp(max=len(self._start) - 1)] = count
        self._num_events = num_events

    def before(self, nodes: Tensor, bound: Tensor | None) -> tuple[Tensor, Tensor]:
        """The slab's start and its number of entries with `e_id < bound`. Shapes broadcast.

        `None` counts all, and unlike a tensor makes no GPU wait.
        """
        nodes = nodes.clamp(max=len(self._start) - 1)
        if bound is None:
            return gather(self._start.data, nodes), gather(self._count.data, nodes)
        start, count, bound = torch.broadcast_tensors(
            gather(self._start.data, nodes), gather(self._count.data, nodes), bound
        )
        sees_all = bool((bound >= self._num_events).all())
        return start, count if sees_all else self.search(start, count, bound)

    def at(self, places: Tensor) -> Tensor:
        """The entries at `places`, which count on from a slab's start."""
        return gather(self._pool.data, places)

    def nth_newest(self, nodes: Tensor, bound: Tensor | None, nth: Tensor) -> tuple[Tensor, Tensor]:
        """The `nth` [N] newest entries before `bound` [..., N], -1 if none; and their count."""
        start, count = self.before(nodes, bound)
        back = count.unsqueeze(-1) - nth
        entries = self.at(start.unsqueeze(-1) + back.clamp(min=0))
        return entries.masked_fill(back < 0, -1), count

    def newest(
        self, nodes: Tensor, bound: Tensor | None, limit: int | None
    ) -> tuple[Tensor, Tensor]:
        """Up to `limit` newest entries before `bound`, oldest first: row in `nodes`, entry [M]."""
        start, count = self.before(nodes, None)
        limit, size = self._longest if limit is None else limit, None
        if bound is not None:
            # Mostly the bound hides nothing, and then one wait gives the size too.
            hides, size = numbers((bound < self._num_events).any(), count.clamp(max=limit).sum())
            if hides:
                count, size = self.search(start, count, bound), None
        taken = count.clamp(max=limit)
        return self._entries(start + count - taken, taken, size)

    def between(self, nodes: Tensor, first: Tensor, bound: Tensor) -> tuple[Tensor, Tensor]:
        """The entries with `first <= e_id < bound`: row in `nodes` [M], entry [M]."""
        start, counts = self.before(nodes, torch.stack([first, bound]))
        return self._entries(start[0] + counts[0], counts[1] - counts[0])

    def _fill(self, nodes: Tensor, count: Tensor, entries: Tensor) -> None:
        """The first `append`, which is all of loading. The sorted entries are the pool already."""
        last, self._longest = numbers(nodes[-1], count.max())
        start = 1 + count.cumsum(0) - count
        for column, values in ((self._start, start), (self._count, count), (self._room, count)):
            column.resize(last + 2)
            column.data[nodes] = values
        self._pool.append(entries)

    def _entries(
        self, first: Tensor, count: Tensor, size: int | None = None
    ) -> tuple[Tensor, Tensor]:
        row, places = spread(first, count, size)
        return row, self.at(places)

    def search(self, start: Tensor, count: Tensor, bound: Tensor | int) -> Tensor:
        """How many of each slab's `count` entries have `e_id < bound`, by bisection."""
        found, last, limit = start - 1, start + count - 1, 2 * bound
        for bit in reversed(range(self._longest.bit_length())):
            probe = torch.minimum(found + (1 << bit), last)
            found = torch.where(self.at(probe.clamp(min=0)) < limit, probe, found)
        return found + 1 - start
