"""The log of observed events, with the indexes that answer "what came before time t"."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tgplug.errors import EventError
from tgplug.graph.arrays import library
from tgplug.graph.events import WEIGHT, Events, blank, just_after, require_alike
from tgplug.graph.ragged import Column, gather, numbers, sort_by, spread, where_set

SOURCE = 0
DESTINATION = 1
_EXACT_IN_FLOAT64 = 2**53
_ATTRIBUTE = "attributes/"
_TYPES = _ATTRIBUTE + "edge_type"
_INDEX = "indexes/"
_PARTS = ("start", "count", "room", "links", "sizes")  # An index without "links" is built anew.
_NODE_BITS = 31
_MOST_EVENTS = 1 << (62 - _NODE_BITS)
_MOVED_AT_ONCE = 1 << 22

hiding: ContextVar[Callable[[Tensor, Tensor, Tensor], Tensor] | None]
hiding = ContextVar("hiding", default=None)
"""Which of the newest `entries`, each read for `nodes[row]`, an explanation leaves out."""


class NodeIndex:
    """An adjacency list whose costs follow the events added or asked for, never the graph's size.

    An entry is `2 * e_id + role`. Each node's entries lie side by side in one pool, in a slab
    that moves to the pool's end, twice as large, when it is full. Once the pool has grown by half,
    it is laid out anew, without the gaps. The pool's low bits hold the node across each event, so
    that a walk need not look it up far away in the log.
    """

    def __init__(self, device: torch.device) -> None:
        # The last row stays blank, and answers for every node beyond it.
        self._start, self._count, self._room, self._pool = (
            Column(torch.zeros(1, dtype=torch.long, device=device)) for _ in range(4)
        )
        self._longest = 0
        self._largest_pool = 0
        self._num_events = 0

    def to_state(self) -> dict[str, Tensor]:
        """Views, which the next change overwrites."""
        sizes = torch.tensor([self._longest, self._largest_pool, self._num_events], device="cpu")
        columns = (column.data for column in (self._start, self._count, self._room, self._pool))
        return dict(zip(_PARTS, (*columns, sizes), strict=True))

    def take(self, *parts: Tensor) -> None:
        """Become the index that gave these `parts` of its state."""
        columns = (Column.taken(v if hasattr(v, "room") else v.clone()) for v in parts[:-1])
        self._start, self._count, self._room, self._pool = columns
        self._longest, self._largest_pool, self._num_events = parts[-1].tolist()

    @property
    def counts(self) -> Tensor:
        """Entries per node, up to the largest node that ever had one."""
        return self._count.data

    def nodes(self) -> Tensor:
        """The nodes that have an entry, sorted."""
        return where_set(self.counts)

    def append(self, nodes: Tensor, entries: Tensor, history: History) -> None:
        """Add rising `entries` [M] of `nodes` [M], which `history` has just gained."""
        self._num_events = len(history)
        if not len(nodes):
            return
        nodes, entries = sort_by(nodes, entries)
        nodes, added = nodes.unique_consecutive(return_counts=True)
        rows = nodes.clamp(max=len(self._start) - 1)
        count = self._count.data[rows]
        needed = count + added
        is_full = needed > self._room.data[rows]
        room = 2 * needed * is_full
        moving = count * is_full
        last, longest, all_room, moved = numbers(nodes[-1], needed.max(), room.sum(), moving.sum())
        size = max(len(self._start), last + 2)
        for column in (self._start, self._count, self._room):
            column.resize(size)
        if len(self._pool) + all_room > self._largest_pool:
            self._lay_out(self.counts.index_copy(0, nodes, needed))
        elif all_room:
            start = len(self._pool) + room.cumsum(0) - room
            old_start = self._start.data[nodes]
            self._pool.resize(len(self._pool) + all_room)
            row, places = spread(old_start, moving, moved)
            self._pool.data[places + (start - old_start)[row]] = self._pool.data[places]
            self._start.data[nodes] = start.where(is_full, old_start)
            self._room.data[nodes] = room.maximum(self._room.data[nodes])
        _, places = spread(self._start.data[nodes] + count, added, len(entries))
        self._pool.data[places] = history.other_end(entries).bitwise_or_(entries << _NODE_BITS)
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
        nodes = nodes.clip(max=len(self._start) - 1)
        if bound is None:
            return gather(self._start.data, nodes), gather(self._count.data, nodes)
        start, count, bound = torch.broadcast_tensors(
            gather(self._start.data, nodes), gather(self._count.data, nodes), bound
        )
        sees_all = bool((bound >= self._num_events).all())
        return start, count if sees_all else self.search(start, count, bound)

    def at(self, places: Tensor) -> Tensor:
        """The entries at `places`, which count on from a slab's start."""
        return gather(self._pool.data, places) >> _NODE_BITS

    def across(self, places: Tensor) -> Tensor:
        """The `other_end` of the entries at `places`."""
        return gather(self._pool.data, places) & ((1 << _NODE_BITS) - 1)

    def nth_newest(self, nodes: Tensor, bound: Tensor | None, nth: Tensor) -> tuple[Tensor, Tensor]:
        """The `nth` [N] newest entries before `bound` [..., N], -1 if none; and their count."""
        start, count = self.before(nodes, bound)
        back = count.unsqueeze(-1) - nth
        entries = self.at(start.unsqueeze(-1) + back.clamp(min=0))
        if hides := hiding.get():
            row = torch.arange(count.numel(), device=count.device).view_as(count).unsqueeze(-1)
            back[hides(nodes.expand_as(count).flatten(), row, entries)] = -1
        return entries.masked_fill(back < 0, -1), count

    def newest(
        self, nodes: Tensor, bound: Tensor | None, limit: int | None
    ) -> tuple[Tensor, Tensor]:
        """Up to `limit` newest entries before `bound`, oldest first: row in `nodes`, entry [M]."""
        start, count = self.before(nodes, None)
        limit = self._longest if limit is None else limit
        size = None
        if bound is not None:
            # Mostly the bound hides nothing, and then one wait gives the size too.
            hides, size = numbers((bound < self._num_events).any(), count.clamp(max=limit).sum())
            if hides:
                count = self.search(start, count, bound)
                size = None
        taken = count.clip(max=limit)
        row, places = spread(start + count - taken, taken, size)
        if hides_some := hiding.get():
            shown = ~hides_some(nodes, row, self.at(places))
            return row[shown], self.at(places[shown])
        return row, self.at(places)

    def between(self, nodes: Tensor, first: Tensor, bound: Tensor) -> tuple[Tensor, Tensor]:
        """The entries with `first <= e_id < bound`: row in `nodes` [M], entry [M]."""
        start, counts = self.before(nodes, torch.stack([first, bound]))
        row, places = spread(start[0] + counts[0], counts[1] - counts[0])
        return row, self.at(places)

    def _lay_out(self, needed: Tensor) -> None:
        """Move to a new pool, in which each node has a little more room than is `needed` [N]."""
        room = needed + needed // 8
        start = (1 + room.cumsum(0) - room) * (room > 0)
        size, held = numbers(room.sum(), self.counts.sum())
        pool = Column(room.new_zeros(1))
        pool.resize(1 + size)
        blocks = -(-held // _MOVED_AT_ONCE)
        for block in range(blocks):
            old, new, count = (v[block::blocks] for v in (self._start.data, start, self.counts))
            row, places = spread(old, count, held if blocks == 1 else None)
            pool.data[places + gather(new - old, row)] = gather(self._pool.data, places)
        self._pool = pool
        self._start.data.copy_(start)
        self._room.data.copy_(room)
        self._largest_pool = size + size // 2 + len(room)

    def search(self, start: Tensor, count: Tensor, bound: Tensor | int) -> Tensor:
        """How many of each slab's `count` entries have `e_id < bound`, by bisection."""
        xp = library(start)
        found = start - 1
        last = start + count - 1
        limit = 2 * bound
        longest = int(xp.max(count, initial=0)) if xp is np else self._longest  # A GPU would wait.
        for bit in reversed(range(longest.bit_length())):
            probe = xp.minimum(found + (1 << bit), last)
            found = xp.where(self.at(probe.clip(min=0)) < limit, probe, found)
        return found + 1 - start


Selector = Callable[["History", int], Tensor | None]
"""Says which ends [E, 2] (source, destination) of the events from an `e_id` on to index.

It may give `None` for as long as the log lacks a column that it needs. In place of a mask, it may
give the events' `kinds` to list them under, with -1 for the ends to leave out.
"""


class Neighbors(NamedTuple):
    """Each row's newest events [B, k], newest first. Only entries under `mask` mean anything."""

    n_id: Tensor
    e_id: Tensor
    mask: Tensor
    t: Tensor


class _Undone(NamedTuple):
    """The `rows` from `first` on that were last taken back. The indexes still hold them."""

    first: int
    rows: dict[str, Tensor]
    nodes: Tensor
    counts: dict[str, Tensor]
    """For each index, the number of entries that `nodes` had."""

    def is_redone_by(self, first: int, rows: Mapping[str, Tensor]) -> bool:
        forms = [{k: (v.shape, v.dtype) for k, v in each.items()} for each in (rows, self.rows)]
        if first != self.first or forms[0] != forms[1]:
            return False
        return bool(torch.stack([(rows[k] == v).all() for k, v in self.rows.items()]).all())


class History:
    """Events in time order. `e_id` is an event's row in `events`, and always names that event.

    Models read it through `events`, `attributes`, `neighbors`, `bound` and `revision`.

    Example:
        >>> import tgplug
        >>> events = tgplug.datasets.load("collegemsg").events[:100]
        >>> model = tgplug.models.build_model("edgebank", events)
        >>> model.observe(events[:1])
        >>> model.history.neighbors(events.src[:1], None, 2).mask
        tensor([[ True, False]])
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.forgotten = 0
        """How many of the oldest events were dropped to bound the log."""
        self.revision = 0
        """Rises with every change, so that what is derived from the log can tell it is stale."""
        self.read_by_others: tuple[str, ...] = ()
        """Attributes that a wrapper of the model reads."""
        self._columns: dict[str, Column] = {}
        self._selectors: dict[str, Selector] = {"all": both_ends}
        self._indexes: dict[str, NodeIndex] = {}
        self._indexes_whole = False
        self._undone: _Undone | None = None
        self.reset()

    def __len__(self) -> int:
        return len(self._columns["t"])

    def __contains__(self, column: str) -> bool:
        return column in self._columns

    def __getitem__(self, column: str) -> Tensor:
        return self._columns[column].data

    @property
    def events(self) -> Events:
        return Events(self["src"], self["dst"], self["t"], self["msg"], self.attributes)

    @property
    def attributes(self) -> dict[str, Tensor]:
        """The events' other tensors, blank for the events that came without one."""
        names = (name for name in self._columns if name.startswith(_ATTRIBUTE))
        return {name.removeprefix(_ATTRIBUTE): self[name] for name in names}

    @property
    def weight(self) -> Tensor | None:
        return self[_ATTRIBUTE + WEIGHT] if _ATTRIBUTE + WEIGHT in self._columns else None

    @property
    def has_types(self) -> bool:
        """Whether each event has one `edge_type`. Rows, such as one-hot ones, are no type."""
        return _TYPES in self._columns and self[_TYPES].ndim == 1

    def kinds(self, e_id: Tensor | slice) -> Tensor | None:
        """`as_kinds` of the types of the events `e_id`."""
        types = self[_TYPES][e_id] if self.has_types else None
        return None if types is None else as_kinds(torch.as_tensor(types, device=self.device))

    @property
    def total(self) -> int:
        """The number of events ever appended, forgotten ones included."""
        return self.forgotten + len(self)

    def now(self) -> Tensor:
        """The first time after everything observed [1]."""
        return just_after(self["t"][-1:]) if len(self) else self["t"].new_zeros(1)

    def bound(self, t: Tensor) -> Tensor:
        """How many events are strictly earlier than each of `t`."""
        times = self["t"]
        if t.is_floating_point() and not times.is_floating_point():
            t = t.ceil().clamp(-(2.0**63), 2.0**63 - 1024)
        return torch.searchsorted(times, t.to(times.dtype).contiguous())

    def index(self, name: str = "all") -> NodeIndex:
        return self._indexes[name]

    def wanted(self, name: str = "all") -> NodeIndex:
        """The index "all" or "incoming", without the events whose weight is 0 or less."""
        return self._indexes[name if self.weight is None else f"wanted {name}"]

    def add_index(self, name: str, selector: Selector) -> None:
        """Keep one more index, of the ends that `selector` picks.

        Deployments store their indexes by name, so a selector that changes needs a new one.
        """
        if name in self._selectors:
            return
        self._selectors[name] = selector
        if not self._indexes_whole:
            self._rebuild_indexes()
            return
        self._indexes_whole = False
        self._undone = None  # The new index lacks those events.
        self._indexes[name] = NodeIndex(self.device)
        self._index_from(0, {name: selector})

    def stored_indexes(self) -> dict[str, Tensor]:
        """Beside a whole `snapshot`, these views save `restore` the indexing."""
        states = ((name, index.to_state()) for name, index in self._indexes.items())
        return {f"{_INDEX}{name}/{k}": v for name, state in states for k, v in state.items()}

    def other_end(self, entries: Tensor) -> Tensor:
        """The node across the event from each index entry."""
        e_id = entries >> 1
        dst = gather(self["dst"], e_id)
        return dst + (entries & 1) * (gather(self["src"], e_id) - dst)  # Faster than `where`.

    def neighbors(self, nodes: Tensor, t: Tensor | None, k: int) -> Neighbors:
        """The `k` newest events of `nodes` [B], in either direction, strictly before `t` [B]."""
        nth = torch.arange(1, k + 1, device=self.device)
        entries, _ = self.index().nth_newest(nodes, self.bound(self.now() if t is None else t), nth)
        mask = entries >= 0
        entries = entries.clamp(min=0)
        if not len(self):
            return Neighbors(entries, entries, mask, entries)
        return Neighbors(self.other_end(entries), entries >> 1, mask, self["t"][entries >> 1])

    def conform(self, events: Events) -> Events:
        """`events` on this device, with times of a type that keeps them and the log's exact."""
        events = events.to(self.device)
        if len(self) + len(events) > _MOST_EVENTS:
            raise EventError(f"A history holds up to {_MOST_EVENTS:,} events. Set max_history.")
        if not len(self) or not len(events):
            return events
        width = events.msg.size(1)
        expected = self["msg"].size(1)
        if width != expected:
            raise EventError(
                f"`msg` has {width} features from row 0 on; the history has {expected}."
            )
        for name, column in self.attributes.items():
            if name in events.attributes:
                require_alike(name, events.attributes[name], column)
        t = events.t
        old = self["t"]
        if t.dtype == old.dtype:
            return events
        if t.is_floating_point() and bool((t == t.long()).all()):
            return replace(events, t=t.long())
        whole = (old if t.is_floating_point() else t)[[0, -1]]
        if int(whole.abs().max()) > _EXACT_IN_FLOAT64:
            raise EventError(
                "`t` mixes floating-point times with integers too large for float64 to hold "
                "exactly, from row 0 on. Give all times as integers in one unit."
            )
        return replace(events, t=t.double())

    def append(self, events: Events, **notes: Tensor) -> None:
        """Add conformed `events`, none older than the last. `notes` are extra per-event columns."""
        rows = {"src": events.src, "dst": events.dst, "t": events.t, "msg": events.msg}
        self._append(rows | notes | {_ATTRIBUTE + k: v for k, v in events.attributes.items()})

    def truncate(self, count: int) -> None:
        """Drop the `count` oldest events, which renumbers the rest."""
        kept = {name: column.data[count:].clone() for name, column in self._columns.items()}
        self._replace(kept, forgotten=self.forgotten + count)

    def reset(self) -> None:
        ids = torch.zeros(0, dtype=torch.long, device=self.device)
        self._replace({"src": ids, "dst": ids, "t": ids, "msg": ids.float().view(0, 0)})

    def snapshot(self, depth: int | None = None) -> dict[str, Tensor]:
        """The whole log, as views that later changes leave alone, or its `depth` newest events.

        That part leads back to now from any log that differs only in those events or beyond.
        """
        if depth is None:
            rows = {name: c.share() for name, c in self._columns.items()}
            depth = len(self)
        else:
            rows = {name: c.data[len(self) - depth :].clone() for name, c in self._columns.items()}
        return rows | {"start": torch.tensor(self.total - depth, device="cpu")}

    def restore(self, state: Mapping[str, Tensor], *, partial: bool = False) -> None:
        """Return to a snapshot, even from the middle of an interrupted change."""
        rows = {name: value.to(self.device) for name, value in state.items() if name != "start"}
        if not partial:
            self._replace(rows, forgotten=int(state["start"]))
            return
        kept = int(state["start"]) - self.forgotten
        undone = {name: column.data[kept:] for name, column in self._columns.items()}
        self._columns = {name: c for name, c in self._columns.items() if name in rows}
        if self._indexes_whole and kept < len(self):
            self._indexes_whole = False
            kinds = self.kinds(slice(kept, None))
            nodes = self.events[kept:].nodes
            nodes = (nodes if kinds is None else torch.cat([nodes, kinds])).unique()
            counts = {name: index.truncate(nodes, kept) for name, index in self._indexes.items()}
            self._undone = _Undone(kept, undone, nodes, counts)
            self._resize(kept)
            self._indexes_whole = True
        elif not self._indexes_whole:
            self._resize(kept)
            self._rebuild_indexes()
        self._append(rows)

    def _resize(self, length: int) -> None:
        for column in self._columns.values():
            column.resize(length)

    def _append(self, rows: Mapping[str, Tensor]) -> None:
        first = len(self)
        # An update goes back and forth over the same events, which need no indexing again.
        redone = self._undone if self._undone and self._undone.is_redone_by(first, rows) else None
        if len(rows["t"]):
            self._undone = None
        self._indexes_whole = False
        has_new_column = bool(rows.keys() - self._columns.keys())
        for name in self._columns.keys() - rows.keys():
            missing = blank(name.removeprefix(_ATTRIBUTE), self[name], len(rows["t"]))
            self._columns[name].append(missing)
        for name, new in rows.items():
            if not first or name not in self._columns:
                self._columns[name] = Column(blank(name.removeprefix(_ATTRIBUTE), new, first))
            elif name == "t" and new.dtype != self["t"].dtype:
                self._columns[name] = Column(self["t"].to(new.dtype))
            if len(new):
                self._columns[name].append(new)
        if has_new_column:
            self._rebuild_indexes()
        elif redone is not None:
            self.revision += 1
            for name, count in redone.counts.items():
                self._indexes[name].set_counts(redone.nodes, count, len(self))
            self._indexes_whole = True
        else:
            self._index_from(first, self._selectors)

    def _replace(self, rows: Mapping[str, Tensor], forgotten: int = 0) -> None:
        self._indexes_whole = False
        self._columns = {k: Column.taken(v) for k, v in rows.items() if not k.startswith(_INDEX)}
        self.forgotten = forgotten
        self._rebuild_indexes(rows)

    def _rebuild_indexes(self, stored: Mapping[str, Tensor] | None = None) -> None:
        self._indexes_whole = False
        self._undone = None
        self._indexes = {name: NodeIndex(self.device) for name in self._selectors}
        lacking = dict(self._selectors)
        for name, index in self._indexes.items():
            if stored and f"{_INDEX}{name}/links" in stored:
                index.take(*(stored[f"{_INDEX}{name}/{part}"] for part in _PARTS))
                del lacking[name]
        self._index_from(0, lacking)

    def _index_from(self, first: int, selectors: Mapping[str, Selector]) -> None:
        self.revision += 1
        if first < len(self) and selectors:
            nodes = torch.stack([self["src"][first:], self["dst"][first:]], dim=1).flatten()
            for name, selector in selectors.items():
                if selector is both_ends:
                    entries = torch.arange(2 * first, 2 * len(self), device=self.device)
                    self._indexes[name].append(nodes, entries, self)
                elif (ends := selector(self, first)) is not None:
                    is_mask = ends.dtype == torch.bool
                    picked = where_set((ends if is_mask else ends >= 0).flatten())
                    owners = (nodes if is_mask else ends.flatten()).index_select(0, picked)
                    self._indexes[name].append(owners, picked.add_(2 * first), self)
        self._indexes_whole = True


def as_kinds(edge_type: Tensor) -> Tensor:
    """Types as numbers to list events by. A prime keeps bit flags and negative codes apart."""
    fraction = (edge_type.frac() * 4096).long() if edge_type.is_floating_point() else 0
    return (edge_type.long() + fraction) % 65521


def both_ends(history: History, first: int) -> Tensor:
    return torch.ones(len(history) - first, 2, dtype=torch.bool, device=history.device)


def incoming(history: History, first: int) -> Tensor:
    """Selects each event's destination for an index."""
    roles = torch.arange(2, device=history.device)
    return (roles == DESTINATION).expand(len(history) - first, 2)
