"""The rows that a network runs on: each distinct node and time once, with their temporal subgraph.

The first is TGOnline's node deduplication (Section 3.5).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tgplug.errors import EventError
from tgplug.graph.history import SOURCE, History
from tgplug.graph.ragged import distinct, gather

# A GPU takes so many rows at once, and to find the distinct ones would make the host wait.
_FEW_LEAVES = 1 << 15


def unique_pairs(nodes: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct (node, time) pairs among [M]: their nodes [U], times [U] and the inverse [M]."""
    if not t.stride(0):  # One time, expanded.
        once, inverse = distinct(nodes.long())
        return once.to(nodes.dtype), t[: len(once)].contiguous(), inverse
    times, slot = t.unique(return_inverse=True)
    width = max(len(times), 1)
    keys, inverse = (nodes.long() * width + slot).unique(return_inverse=True)
    return (keys // width).to(nodes.dtype), times[keys % width], inverse


class NodeDedup(nn.Module):
    """Calls `encoder` once for each distinct (node, time) pair and hands the result to its copies.

    Outputs and gradients equal the encoder's own, as long as it treats rows independently. With
    dropout on, the copies of a pair share one draw.

    Args:
        encoder: A module or function `(nodes [B], t [B]) -> z [B, ...]`. It may return
            several such tensors in a tuple, a list or a dict.

    Attributes:
        requested: Rows asked for so far.
        computed: Rows that reached the encoder so far.

    Example:
        >>> encode = NodeDedup(lambda nodes, t: nodes * 10 + t)
        >>> encode(torch.tensor([1, 2, 1, 1]), torch.tensor([5, 5, 5, 6]))
        tensor([15, 25, 15, 16])
        >>> encode.saved
        1
    """

    def __init__(self, encoder: Callable[[Tensor, Tensor], Any]) -> None:
        super().__init__()
        self.encoder = encoder
        self.requested = 0
        self.computed = 0

    @property
    def saved(self) -> int:
        """Rows that the encoder was spared so far."""
        return self.requested - self.computed

    def forward(self, nodes: Tensor, t: Tensor) -> Any:
        """Embeddings `[*nodes.shape, ...]` of `nodes` at the times `t`, which broadcast."""
        try:
            nodes, t = torch.broadcast_tensors(nodes, t)
        except RuntimeError as error:
            shapes = f"`t` has shape {list(t.shape)}, but `nodes` has {list(nodes.shape)}."
            raise EventError(shapes) from error
        once, times, inverse = unique_pairs(nodes.flatten(), t.flatten())
        z = self.encoder(once, times)
        self.requested += len(inverse)
        self.computed += len(once)

        def spread(rows: Tensor) -> Tensor:
            return rows.index_select(0, inverse).view(*nodes.shape, *rows.shape[1:])

        return tree_map_only(Tensor, spread, z)


def embed_ends(
    embed: Callable[[Tensor, Tensor], Tensor], src: Tensor, t: Tensor, dst: Tensor, dst_t: Tensor
) -> tuple[Tensor, Tensor]:
    """[B, D] for `src` [B] at `t` [B or 1], and [R, K, D] for `dst` [R, K] at `dst_t` [R].

    Either R may be 1. `embed(nodes, times)` gets all rows at once, so it can share repeated ones.
    """
    dst, dst_t = torch.broadcast_tensors(dst, dst_t.unsqueeze(1))
    nodes = torch.cat([src, dst.flatten()])
    times = t.expand(len(nodes)) if len(t) == 1 else torch.cat([t, dst_t.flatten()])
    z_src, z_dst = embed(nodes, times).split([len(src), dst.numel()])
    return z_src, z_dst.view(*dst.shape, -1)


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
        times.append(gather(t, centre))
        next_first = first + len(nodes)
        nodes = history.other_end(entries)
        if hop < hops:
            nodes, t, row = unique_pairs(nodes, history["t"][entries >> 1])
        elif nodes.is_cpu or len(nodes) > _FEW_LEAVES:
            # A leaf is only its features, whatever its time.
            nodes, row = distinct(nodes)
        else:
            row = torch.arange(len(nodes), device=nodes.device)
        levels.append(nodes)
        edges.append(torch.stack([row + next_first, centre + first]))
        first = next_first
    entries = torch.cat(sampled)
    n_id = torch.cat(levels)
    edge_index = torch.cat(edges, dim=1)
    return Subgraph(n_id, edge_index, entries >> 1, torch.cat(times), entries & 1 == SOURCE)
