"""Edge reduction (TGOnline, Section 3.5)."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug._common import require_choice, require_count, require_number, seeded
from tgplug.graph.events import Events, as_times, checked_rows

Reducer = Callable[[TemporalData, TemporalData], Tensor]
_Columns = tuple[Tensor, ...]
_Partners = defaultdict[int, dict[int, float]]
"""Each node's partners in either direction, with the time of the pair's newest event."""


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

    _index: "_Index | None" = None

    def __init__(
        self, *, hops: int = 2, window: float | None = None, random: bool = False, seed: int = 0
    ) -> None:
        require_choice("hops", hops, (1, 2))
        require_count("seed", seed, least=0)
        if window is not None:
            require_number("window", window)
        self.hops = int(hops)
        self.random = bool(random)
        self.seed = int(seed)
        self.window = None if window is None else float(window)

    def __call__(self, events: TemporalData | Events, history: TemporalData | Events) -> Tensor:
        """A mask [E] over `events`, in their order: true for those to keep in the loss."""
        new = checked_rows(events)
        if not len(new):
            return new.src.bool()
        columns = _columns(history)
        partners = self._partners(new, columns)
        start = new.t.min().item()
        pairs = list(zip(new.src.tolist(), new.dst.tolist(), strict=True))
        is_close = {pair: self._are_close(partners, *pair, start) for pair in set(pairs)}
        keep = ~torch.tensor([is_close[pair] for pair in pairs], device=new.src.device)
        if not self.random:
            return keep
        size = int(self._is_recent(columns[2], new).sum())
        with seeded(keep.device, self.seed, "reduce", len(new), size):
            return keep[torch.randperm(len(keep), device=keep.device)]

    def _partners(self, new: Events, columns: _Columns) -> _Partners:
        """At least the recent ones of the ends of `new`."""
        if (index := self._index) is not None and index.is_continued_by(columns):
            return index.extend(columns)
        # To index it all pays only if the next call continues this one, so that waits for it.
        self._index = _Index(columns)
        old = _rows(columns, 0).to(new.src.device)
        old = old[self._is_recent(old.t, new)]
        is_near = torch.isin(old.src, new.nodes) | torch.isin(old.dst, new.nodes)
        return _link(defaultdict(dict), old[is_near])

    def _is_recent(self, t: Tensor, new: Events) -> Tensor:
        return (new.t.min().to(t.device) - as_times(t)).double() <= (self.window or math.inf)

    def _are_close(self, partners: _Partners, src: int, dst: int, start: float) -> bool:
        window = self.window or math.inf
        ours = partners[src]
        theirs = partners[dst]
        if dst in ours and start - ours[dst] <= window:
            return True
        shared = ours.keys() & theirs.keys() if self.hops == 2 else ()  # It walks the shorter.
        return any(start - min(ours[node], theirs[node]) <= window for node in shared)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_index"}


class _Index:
    """Follows a history that is given as ever longer slices of the same, unchanged tensors."""

    def __init__(self, columns: _Columns) -> None:
        self._columns = columns  # Held, so that no other tensor gets their addresses.
        self._identity = _identity(columns)
        self._partners: _Partners = defaultdict(dict)
        self._count = 0

    def is_continued_by(self, columns: _Columns) -> bool:
        return _identity(columns) == self._identity and len(columns[0]) >= self._count

    def extend(self, columns: _Columns) -> _Partners:
        _link(self._partners, _rows(columns, self._count))
        self._count = len(columns[0])
        return self._partners


def _identity(columns: _Columns) -> list[object]:
    return [(each.data_ptr(), each.stride(), each.dtype, each._version) for each in columns]


def _columns(history: TemporalData | Events) -> _Columns:
    """The ends and the times, unchecked where checking would read the whole history."""
    found = tuple(getattr(history, name, None) for name in ("src", "dst", "t"))
    if all(isinstance(c, Tensor) and c.dim() == 1 and not c.is_inference() for c in found):
        return cast(_Columns, found)
    rows = checked_rows(history)
    with torch.inference_mode(False):
        return rows.src.clone(), rows.dst.clone(), rows.t.clone()


def _rows(columns: _Columns, first: int) -> Events:
    return checked_rows(TemporalData(*(column[first:] for column in columns)))


def _link(partners: _Partners, new: Events) -> _Partners:
    for src, dst, t in zip(new.src.tolist(), new.dst.tolist(), new.t.tolist(), strict=True):
        partners[src][dst] = partners[dst][src] = max(t, partners[src].get(dst, t))
    return partners
