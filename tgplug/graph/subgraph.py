"""Samples the temporal subgraph that a stateless message-passing model runs on."""

from typing import NamedTuple

import torch
from torch import Tensor

from tgplug.graph.dedup import unique_pairs
from tgplug.graph.history import SOURCE, History

# A GPU takes so many rows at once, and to find the distinct ones would make the host wait.
_FEW_LEAVES = 1 << 15


class Subgraph(NamedTuple):
    """Rows `n_id` [N], the roots first, and edges [E] from a neighbour's row to its centre's."""

    n_id: Tensor
    edge_index: Tensor
    e_id: Tensor
    t: Tensor
    """The time at which each edge's centre is embedded."""
    outgoing: Tensor
    """Whether each edge's centre was the event's source."""


def sample_subgraph(
    history: History, nodes: Tensor, t: Tensor, *, hops: int, size: int, index: str = "all"
) -> Subgraph:
    """The `size` newest earlier events of `nodes` [B] at `t` [B], then those of their neighbours.

    A row is a node at a time, and a neighbour is taken at the time of the event that leads to it.
    Edges point only towards the roots, so no root's result depends on the other roots.
    """
    levels = [nodes]
    edges = []
    sampled = []
    times = []
    first = 0
    for hop in range(1, hops + 1):
        centre, entries = history.index(index).newest(nodes, history.bound(t), size)
        sampled.append(entries)
        times.append(t[centre])
        next_first = first + len(nodes)
        nodes = history.other_end(entries)
        t = history["t"][entries >> 1]
        if hop < hops:
            nodes, t, row = unique_pairs(nodes, t)
        elif nodes.is_cpu or len(nodes) > _FEW_LEAVES:
            # A leaf is only its features, whatever its time.
            nodes, _, row = unique_pairs(nodes, t[:1].expand_as(t))
        else:
            row = torch.arange(len(nodes), device=nodes.device)
        levels.append(nodes)
        edges.append(torch.stack([row + next_first, centre + first]))
        first = next_first
    entries = torch.cat(sampled)
    n_id = torch.cat(levels)
    edge_index = torch.cat(edges, dim=1)
    return Subgraph(n_id, edge_index, entries >> 1, torch.cat(times), entries & 1 == SOURCE)
