"""Edge reduction (TGOnline, Section 3.5)."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug._common import require_choice, require_count, require_number, seeded
from tgplug.graph.adjacency import ID_LIMIT, Adjacency
from tgplug.graph.events import Events, checked_rows
from tgplug.graph.ragged import find, pair_key, split_key, where_set

Reducer = Callable[[TemporalData, TemporalData], Tensor]


class EdgeReducer:
    """Picks the events worth training on: those whose ends were not already close in the graph.

    The result masks the loss. Every event must still be observed. If each call's history is a
    longer slice of the same events, as in `events[:first]`, a call costs only as much as it adds.

    Args:
        hops: Skip an event whose ends were linked (1), or linked or had a common neighbour (2).
            Direction is ignored. On a bipartite graph both mean a repeated pair.
        window: Look back only this far, in the events' unit of time, from the first new event.
        random: The paper's control: skip as many events, but pick them at random.
        seed: Seed of that control.

    Example:
        >>> def edges(src, dst, t):
        ...     return TemporalData(*map(torch.tensor, (src, dst, t)))
        >>> history = edges([0, 1, 2], [1, 2, 3], [1, 2, 3])
        >>> EdgeReducer()(edges([0, 0, 0], [1, 2, 3], [4, 4, 4]), history)
        tensor([False, False,  True])
    """

    _seen: "_Seen | None" = None

    def __init__(
        self, *, hops: int = 2, window: float | None = None, random: bool = False, seed: int = 0
    ) -> None:
        require_choice("hops", hops, (1, 2))
        require_count("seed", seed, least=0)
        if window is not None:
            require_number("window", window)
        self.hops, self.random, self.seed = int(hops), bool(random), int(seed)
        self.window = None if window is None else float(window)

    def __call__(self, events: TemporalData | Events, history: TemporalData | Events) -> Tensor:
        """A mask [E] over `events`, in their order: true for those to keep in the loss."""
        new, columns = checked_rows(events), _columns(history)
        seen = self._seen = _continued(self._seen, columns, link=self.window is None)
        device, size = new.src.device, len(columns[0])
        if seen.links is not None and new.num_nodes < ID_LIMIT:
            place = columns[0].device
            src, dst, links = new.src.to(place), new.dst.to(place), seen.links
        else:
            old = self._recent(new, seen)
            (src, dst, links), size = _around(new, old), len(old)
        keep = ~_within_reach(src, dst, links, self.hops).to(device)
        if not self.random:
            return keep
        with seeded(device, self.seed, "reduce", len(new), size):
            return keep[torch.randperm(len(keep), device=device)]

    def _recent(self, new: Events, seen: "_Seen") -> Events:
        """The events within `window` of the first of `new`."""
        if self.window is None or not len(new):
            return _rows(seen.given, 0).to(new.src.device)
        start, t = new.t.min(), seen.given[2]
        now, first = start.item(), 0
        if seen.in_order:
            first = bisect_left(range(len(t)), -self.window, key=lambda row: t[row].item() - now)
        old = _rows(seen.given, first).to(new.src.device)
        return old[(start - old.t).double() <= self.window]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_seen"}


class _Seen(NamedTuple):
    """The last history that a reducer saw, which the next one often continues."""

    given: tuple[Tensor, ...]
    versions: tuple[int, ...]
    in_order: bool
    links: Adjacency | None
    """`None` where there is a window, or an id too large for a pair key."""


def _columns(history: TemporalData | Events) -> tuple[Tensor, ...]:
    """The ends and the times, unchecked where checking would read the whole history."""
    found = tuple(getattr(history, name, None) for name in ("src", "dst", "t"))
    if all(isinstance(c, Tensor) and c.dim() == 1 and not c.is_inference() for c in found):
        return cast(tuple[Tensor, ...], found)
    rows = checked_rows(history)
    with torch.inference_mode(False):
        return rows.src.clone(), rows.dst.clone(), rows.t.clone()


def _rows(columns: Sequence[Tensor], first: int) -> Events:
    return checked_rows(TemporalData(*(column[first:] for column in columns)))


def _continued(seen: _Seen | None, columns: tuple[Tensor, ...], *, link: bool) -> _Seen:
    """`seen` with the rows that `columns` add, if they are a longer slice of the same tensors."""
    versions = tuple(column._version for column in columns)
    if seen is None or seen.versions != versions or not all(map(_extends, columns, seen.given)):
        # Indexing pays only if the next call continues this one, so it waits for that call.
        rows = _rows(columns, 0)
        return _Seen(columns, versions, bool((rows.t[1:] >= rows.t[:-1]).all()), None)
    rows = _rows(columns, max(len(seen.given[0]) - 1, 0))
    in_order = seen.in_order and bool((rows.t[1:] >= rows.t[:-1]).all())
    rows = _rows(columns, 0) if link and seen.links is None else rows
    links = None
    if link and rows.num_nodes < ID_LIMIT:
        links = (seen.links or Adjacency()).with_links(rows.src, rows.dst)
    return _Seen(columns, versions, in_order, links)


def _extends(column: Tensor, start: Tensor) -> bool:
    layouts = [(each.data_ptr(), each.stride(), each.dtype) for each in (column, start)]
    return layouts[0] == layouts[1] and len(column) >= len(start)


def _within_reach(src: Tensor, dst: Tensor, links: Adjacency, hops: int) -> Tensor:
    pairs, pair = pair_key(src, dst).unique(return_inverse=True)
    close = links.are_linked(*split_key(pairs))
    if hops == 2:
        apart = where_set(~close)
        close[apart] = links.share_a_neighbor(*split_key(pairs[apart]))
    return close[pair]


def _around(new: Events, old: Events) -> tuple[Tensor, Tensor, Adjacency]:
    """The ends of `new` and their links in `old`, renumbered, since ids may be of any size."""
    ends = new.nodes.unique()
    old = old[find(ends, old.src)[1] | find(ends, old.dst)[1]]
    compact = torch.cat([new.nodes, old.nodes]).unique(return_inverse=True)[1]
    src, dst, old_src, old_dst = compact.split([len(new), len(new), len(old), len(old)])
    return src, dst, Adjacency().with_links(old_src, old_dst)
