"""Which nodes have been linked, in either direction, at a cost that follows what is added."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from tgplug.graph.ragged import find, pair_key, split_key, spread

ID_LIMIT = 2**31
_WALKS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Adjacency:
    """Sorted runs of pair keys, each under half the size of the one before, so there are few."""

    runs: tuple[Tensor, ...] = ()

    def with_links(self, src: Tensor, dst: Tensor) -> Adjacency:
        runs = list(self.runs)
        new = torch.cat([pair_key(src, dst), pair_key(dst, src)])
        while runs and len(runs[-1]) <= 2 * len(new):
            new = torch.cat([runs.pop(), new])
        return Adjacency((*runs, new.unique()))

    def are_linked(self, u: Tensor, v: Tensor) -> Tensor:
        keys = pair_key(u, v)
        linked = torch.zeros_like(u, dtype=torch.bool)
        for run in self.runs:
            linked |= find(run, keys)[1]
        return linked

    def share_a_neighbor(self, u: Tensor, v: Tensor) -> Tensor:
        """Walks from the end with fewer neighbours, so a hub's are never listed for each pair."""
        u_degree, v_degree = (sum(_slab(run, end)[1] for run in self.runs) for end in (u, v))
        shared = torch.zeros_like(u, dtype=torch.bool)
        for run in self.runs:
            small = torch.where(u_degree <= v_degree, u, v)  # type: ignore[arg-type]
            large = u + v - small
            (first, count) = _slab(run, small)
            _, sizes = (count.cumsum(0) // _WALKS_AT_ONCE).unique_consecutive(return_counts=True)
            for part in torch.arange(len(u), device=u.device).split(sizes.tolist()):
                row, place = spread(first[part], count[part])
                met = self.are_linked(large[part][row], split_key(run[place])[1])
                shared[part[row[met]]] = True
        return shared


def _slab(run: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """Where the links of each of `nodes` start in `run`, and how many there are."""
    first, end = torch.searchsorted(run, pair_key(torch.stack([nodes, nodes + 1]), nodes * 0))
    return first, end - first
