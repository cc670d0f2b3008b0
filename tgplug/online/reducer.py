"""Edge reduction (TGOnline, Section 3.5)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug._common import require_choice, require_count, require_number, seeded
from tgplug.graph.events import Events, as_times, checked_rows
from tgplug.graph.ragged import find, pair_key, reduce_by, split_key, spread

Reducer = Callable[[TemporalData, TemporalData], Tensor]
_WALKS_AT_ONCE = 1 << 20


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

    _index: tuple[Any, ...] = (None, None, None)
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

        def is_recent(t: Tensor) -> Tensor:
            return (new.t.min() - t).double() <= (self.window or torch.inf)

        ends, links = self._linked(new.nodes, history)
        pairs, pair = pair_key(*ends.chunk(2)).unique(return_inverse=True)
        is_close = links.has(pairs, is_recent)
        if self.hops == 2:
            is_close[~is_close] = links.share_a_partner(*split_key(pairs[~is_close]), is_recent)
        if self.random:
            size = int(is_recent(as_times(history.t).to(pair.device)).sum())
            with seeded(pair.device, self.seed, "reduce", len(new), size):
                pair = pair[torch.randperm(len(pair), device=pair.device)]
        return ~is_close[pair]

    def _linked(self, nodes: Tensor, history: Any) -> tuple[Tensor, "_Links"]:
        """Links that include all those of `nodes`, and the numbers that `nodes` have there."""
        given = [getattr(history, name, None) for name in ("src", "dst", "t")]
        columns = [c for c in given if isinstance(c, Tensor) and c.dim() and not c.is_inference()]
        layout = [(c.data_ptr(), c.stride(), c.dtype, c._version, nodes.device) for c in columns]
        last_layout, _, index = self._index
        if len(columns) == 3 and layout == last_layout and len(columns[0]) >= index.rows:
            added = checked_rows(TemporalData(*(c[index.rows :] for c in columns))).to(nodes.device)
            if max(added.num_nodes, int(nodes.max()) + 1) < 2**31:
                return nodes, index.add(added.nodes, added.t)
        # To index it all pays only if the next call continues this one, so that waits for it.
        self._index = layout, columns, _Links()
        old = checked_rows(TemporalData(*given) if len(columns) == 3 else history).to(nodes.device)
        old = old[torch.isin(old.src, nodes) | torch.isin(old.dst, nodes)]
        numbers = torch.cat([nodes, old.nodes]).unique(return_inverse=True)[1]
        return numbers[: len(nodes)], _Links().add(numbers[len(nodes) :], old.t)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_index"}


class _Links:
    """The pairs of so many `rows`, in either direction, with the time of each pair's newest."""

    rows = 0
    runs: tuple[tuple[Tensor, Tensor], ...] = ()
    """Sorted keys and their times. Each is far shorter than the one before, so there are few."""

    def add(self, nodes: Tensor, t: Tensor) -> "_Links":
        runs = list(self.runs)
        keys = pair_key(nodes, nodes.roll(len(t)))
        times = t.repeat(2)
        while runs and len(runs[-1][0]) <= 4 * len(keys):
            keys, times = map(torch.cat, zip(runs.pop(), (keys, times), strict=True))
        keys, pair = keys.unique(return_inverse=True)
        self.runs = (*runs, (keys, reduce_by(pair, times, len(keys), "amax")))
        self.rows += len(t)
        return self

    def has(self, pairs: Tensor, is_recent: Callable[[Tensor], Tensor]) -> Tensor:
        found = torch.zeros_like(pairs, dtype=torch.bool)
        for keys, times in (run for run in self.runs if len(run[0])):
            place, is_there = find(keys, pairs)
            found |= is_there & is_recent(times[place])
        return found

    def share_a_partner(self, u: Tensor, v: Tensor, is_recent: Callable[..., Tensor]) -> Tensor:
        """Walks from the end with fewer partners, so that a hub's are not listed for each pair."""
        surplus = sum((_slab(keys, u)[1] - _slab(keys, v)[1] for keys, _ in self.runs), 0 * u)
        small, large = torch.where(surplus <= 0, torch.stack([u, v]), torch.stack([v, u]))
        shared = torch.zeros_like(u, dtype=torch.bool)
        for keys, times in self.runs:
            first, count = _slab(keys, small)
            _, sizes = (count.cumsum(0) // _WALKS_AT_ONCE).unique_consecutive(return_counts=True)
            for part in torch.arange(len(u), device=u.device).split(sizes.tolist()):
                row, place = spread(first[part], count[part])
                met = self.has(pair_key(large[part[row]], split_key(keys[place])[1]), is_recent)
                shared[part[row[met & is_recent(times[place])]]] = True
        return shared


def _slab(keys: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """Where the links of each of `nodes` start among `keys`, and how many there are."""
    first, end = torch.searchsorted(keys, pair_key(torch.stack([nodes, nodes + 1]), 0 * nodes))
    return first, end - first
