"""The networks of the built-in models. They use the adapters as a user's own would."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, leaky_relu
from torch_geometric.nn import TransformerConv
from torch_geometric.nn.models.tgn import IdentityMessage, LastAggregator, TGNMemory
from torch_geometric.utils import softmax

from tgplug.graph.arrays import as_arrays
from tgplug.graph.ragged import positions

TIME_DIM = 16
_SLOPE = 0.2
Embed = Callable[[Tensor], Tensor]
Layer = Callable[[int, int], nn.Module]
"""Makes an attention layer from the widths of nodes and of edges."""


class GapEncoder(nn.Module):
    """Fourier features κ [E, T] of the logarithm of time gaps [E].

    Gaps span many orders of magnitude. On the logarithm, one small set of frequencies tells them
    all apart, and the gradient stays the size of the other weights'.
    """

    frequency: Tensor
    out_channels = TIME_DIM

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("frequency", torch.logspace(-1, 0.3, TIME_DIM // 2))

    def forward(self, gap: Tensor) -> Tensor:
        angle = gap.abs().log1p().unsqueeze(1) * self.frequency
        return torch.cat([angle.cos(), angle.sin()], dim=1)


class AttentiveLayer(nn.Module):
    """TGOnline's Eq. 5–6, with a LeakyReLU in the score, a self path, and κ in the values too."""

    def __init__(self, dim: int, edge_dim: int) -> None:
        super().__init__()
        self.own = nn.Linear(dim, dim)
        self.neighbor = nn.Linear(dim, dim, bias=False)
        self.edge = nn.Linear(edge_dim, dim, bias=False)
        self.attend_nodes = nn.Linear(dim, 2)
        self.attend_edge = nn.Linear(edge_dim, 1, bias=False)
        # From the first step, a node scores high against its own neighbours.
        nn.init.eye_(self.own.weight)
        nn.init.eye_(self.neighbor.weight)
        nn.init.zeros_(self.edge.weight)

    def forward(
        self, h: Tensor, edge_index: Tensor, edge_attr: Tensor, rows: int | None = None
    ) -> Tensor:
        """The next layer of the first `rows` of `h`, or of all. Edges come in order of centre."""
        rows = len(h) if rows is None else rows
        neighbor, centre = edge_index
        as_centre, as_neighbor = self.attend_nodes(h).unbind(1)
        q = as_centre.index_select(0, centre) + as_neighbor.index_select(0, neighbor)
        q = leaky_relu(q + self.attend_edge(edge_attr).squeeze(1), _SLOPE)
        centre = centre.clamp(max=rows)  # A spare row takes the edges of all others.
        alpha = softmax(q, centre, num_nodes=rows + 1)

        def pooled(values: Tensor, places: Tensor) -> Tensor:
            if h.is_cpu and not (alpha.requires_grad or values.requires_grad):
                # This makes no row for each edge, but it has no second derivative.
                first = torch.searchsorted(centre, torch.arange(rows + 1, device="cpu"))
                weights = alpha.to(values.dtype)
                return embedding_bag(places, values, first, mode="sum", per_sample_weights=weights)
            weighted = alpha.unsqueeze(1) * values.index_select(0, places)
            return weighted.new_zeros(rows + 1, values.size(1)).index_add_(0, centre, weighted)

        heard = self.neighbor(pooled(h, neighbor)) + self.edge(pooled(edge_attr, positions(centre)))
        return self.own(h[:rows]) + heard[:rows]


class TemporalEncoder(nn.Module):
    """A stack of attention layers with no last ReLU, called as `from_gnn` calls a `gnn`."""

    def __init__(self, layer: Layer, depth: int, dim: int, msg_dim: int, x_dim: int | None) -> None:
        super().__init__()
        self.project = nn.Identity() if x_dim is None else nn.Linear(x_dim, dim)
        self.gaps = GapEncoder()
        self.convs = nn.ModuleList(layer(dim, TIME_DIM + msg_dim) for _ in range(depth))

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        rel_t: Tensor,
        msg: Tensor,
        num_roots: int | None = None,
    ) -> Tensor:
        edge_attr = torch.cat([self.gaps(rel_t), msg], dim=1)
        h = self.project(x)
        for depth, conv in enumerate(self.convs):
            # Nine rows in ten are neighbours, whose last layer nobody reads.
            trims = conv is self.convs[-1] and isinstance(conv, AttentiveLayer)
            rows = (num_roots,) if trims else ()
            h = conv(h.relu() if depth else h, edge_index, edge_attr, *rows)
        return h


def one_by_one(model: Any, t: Tensor, batched: Embed) -> Embed:
    """`batched`, the `attentive` model's embedding at `t` [1], with NumPy for a single node."""
    if model.num_layers > 1 or model.relay is not None or not model.suits_arrays(t):
        return batched
    layer = as_arrays(model.gnn.convs[0])
    frequency = model.gnn.gaps.frequency.numpy()
    history = as_arrays(model.history)
    index = history.index(model.neighbor_index)
    now = t.item()

    @np.errstate(all="ignore")
    def embed(node: Tensor) -> Tensor:
        if len(node) > 1:
            return batched(node)
        _, entries = index.newest(node.numpy(), None, model.num_neighbors)
        rows = torch.from_numpy(np.concatenate([node.numpy(), history.other_end(entries)]))
        h = model.gnn.project(model.features(rows).to(model.dtype)).numpy()
        gap = (now - history["t"][entries >> 1]) / model.clock.unit
        angle = np.log1p(gap, dtype=h.dtype)[:, None] * frequency
        msg = model.edge_features(torch.from_numpy(entries >> 1)).numpy()
        edge_attr = np.concatenate([np.cos(angle), np.sin(angle), msg], axis=1)
        attention = layer.attend_nodes(h)
        q = attention[:1, 0] + attention[1:, 1] + layer.attend_edge(edge_attr).T
        q = np.maximum(q, _SLOPE * q)
        alpha = np.exp(q - q.max(initial=-np.inf))
        alpha /= alpha.sum()
        heard = layer.neighbor(alpha @ h[1:]) + layer.edge(alpha @ edge_attr)
        return torch.from_numpy(layer.own(h[:1]) + heard)

    return embed


class MemoryEncoder(nn.Module):
    """One attention layer over a TGN's memory, called as `from_tgn` calls a `gnn`."""

    def __init__(self, dim: int, msg_dim: int, x_dim: int) -> None:
        super().__init__()
        self.gaps = GapEncoder()
        self.conv = transformer_layer(dim, TIME_DIM + msg_dim, x_dim)

    def forward(
        self, z: Tensor, last_update: Tensor, edge_index: Tensor, t: Tensor, msg: Tensor
    ) -> Tensor:
        gap = (last_update[edge_index[1]] - t).to(z.dtype)
        return self.conv(z, edge_index, torch.cat([self.gaps(gap), msg], dim=1))


def transformer_layer(dim: int, edge_dim: int, x_dim: int = 0) -> nn.Module:
    return TransformerConv(dim + x_dim, dim // 2, heads=2, dropout=0.1, edge_dim=edge_dim)


def tgn_memory(dim: int, msg_dim: int) -> nn.Module:
    message = IdentityMessage(msg_dim, dim, TIME_DIM)
    # One node, since the adapter keeps the real memory and PyG would build a dict entry for each.
    memory = TGNMemory(1, msg_dim, dim, TIME_DIM, message, LastAggregator())
    memory.time_enc = GapEncoder()
    return memory
