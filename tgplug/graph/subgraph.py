"""Samples the temporal subgraph that a stateless message-passing model runs on."""

from typing import NamedTuple

import torch
from torch import Tensor

from tgplug.graph.dedup import unique_pairs
from tgplug.graph.history import History


class Subgraph(NamedTuple):
    """Rows `n_id` [N], the roots first, and edges [E] from a neighbour's row to its centre's."""

    n_id: Tensor
    edge_index: Tensor
    e_id: Tensor
    t: Tensor
    """The time at which each edge's centre is embedded."""


def sample_subgraph(
    history: History, nodes: Tensor, t: Tensor, *, hops: int, size: int, dedup: bool = True
) -> Subgraph:
    """The `size` newest earlier events of `nodes` [B] at `t` [B], then those of their neighbours.

    A row is a node at a time, and a neighbour is taken at the time of the event that leads to it.
    Edges point only towards the roots, so no root's result depends on the other roots.
    """
    levels, edges, e_ids, times = [nodes], [], [], []
    first = 0
    for hop in range(1, hops + 1):
        centre, entries = history.index().newest(nodes, history.bound(t), size)
        e_ids.append(entries >> 1)
        times.append(t[centre])
        next_first = first + len(nodes)
        nodes, t = history.other_end(entries), history["t"][entries >> 1]
        if not dedup:
            row = torch.arange(len(nodes), device=nodes.device)
        elif hop < hops:
            nodes, t, row = unique_pairs(nodes, t)
        else:  # A leaf is only its features, whatever its time.
            nodes, row = nodes.unique(return_inverse=True)
        levels.append(nodes)
        edges.append(torch.stack([row + next_first, centre + first]))
        first = next_first
    return Subgraph(torch.cat(levels), torch.cat(edges, dim=1), torch.cat(e_ids), torch.cat(times))
