"""Edge reduction (TGOnline, Section 3.5)."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug._common import require_choice, require_count, require_number, seeded
from tgplug.graph.events import Events, as_times, checked_rows

Reducer = Callable[[TemporalData, TemporalData], Tensor]
Links = defaultdict[int, dict[int, float]]
"""Each node's partners in either direction, with the time of their newest event."""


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

    _index: tuple[Any, ...] = (None, None, 0, None)
    """The last history's layout, its tensors so that no others get their addresses, its links."""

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
        links = self._linked(new.nodes, history)
        start = new.t.min().item()
        pairs = zip(new.src.tolist(), new.dst.tolist(), strict=True)
        is_close = cache(partial(self._is_close, links, start))
        keep = torch.tensor([not is_close(u, v) for u, v in pairs], device=new.src.device)
        if not self.random:
            return keep
        size = int(((start - as_times(history.t)).double() <= (self.window or inf)).sum())
        with seeded(keep.device, self.seed, "reduce", len(new), size):
            return keep[torch.randperm(len(keep), device=keep.device)]

    def _is_close(self, links: Links, start: float, u: int, v: int) -> bool:
        def is_recent(a: int, b: int) -> bool:
            return b in links[a] and start - links[a][b] <= (self.window or inf)

        # This walks the smaller of the two, so a hub's partners are not listed for each pair.
        shared = links[u].keys() & links[v].keys() if self.hops == 2 else ()
        return is_recent(u, v) or any(is_recent(u, w) and is_recent(v, w) for w in shared)

    def _linked(self, nodes: Tensor, history: Any) -> Links:
        """Links that include all those of `nodes`."""
        given = [getattr(history, name, None) for name in ("src", "dst", "t")]
        columns = [c for c in given if isinstance(c, Tensor) and c.dim() and not c.is_inference()]
        layout = [(c.data_ptr(), c.stride(), c.dtype, c._version) for c in columns]
        last_layout, _, rows, links = self._index
        if len(columns) == 3 and layout == last_layout and len(columns[0]) >= rows:
            added = checked_rows(TemporalData(*(column[rows:] for column in columns)))
            self._index = layout, columns, rows + len(added), _with_links(links, added)
            return links
        # To index it all pays only if the next call continues this one, so that waits for it.
        self._index = layout, columns, 0, defaultdict(dict)
        old = checked_rows(TemporalData(*given) if len(columns) == 3 else history).to(nodes.device)
        old = old[torch.isin(old.src, nodes) | torch.isin(old.dst, nodes)]
        return _with_links(defaultdict(dict), old)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_index"}


def _with_links(links: Links, events: Events) -> Links:
    for u, v, t in zip(events.src.tolist(), events.dst.tolist(), events.t.tolist(), strict=True):
        links[u][v] = links[v][u] = max(t, links[u].get(v, t))
    return links
