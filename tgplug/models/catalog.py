"""The built-in models by name, and their networks, which use the adapters as a user's own would."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu
from torch_geometric.data import TemporalData
from torch_geometric.nn import TransformerConv
from torch_geometric.nn.models.tgn import IdentityMessage, LastAggregator, TGNMemory
from torch_geometric.utils import softmax

from tgplug._common import require_choice, require_count, seeded
from tgplug.adapters import from_gnn, from_tgn
from tgplug.core import TemporalModel
from tgplug.core.features import FeatureScale
from tgplug.core.history_model import refuse_large_ids
from tgplug.errors import SettingError
from tgplug.graph import Clock, Events, as_events
from tgplug.graph.arrays import as_arrays
from tgplug.graph.ragged import positions, sum_of_rows
from tgplug.models.attributes import DescribedFeatures, NodeAttributes
from tgplug.models.heuristics import EdgeBank, Popularity, Recency
from tgplug.models.prior.signals import INDEXES

LEARNED = ("attentive", "tgat", "tgn")
HEURISTICS: dict[str, Callable[..., TemporalModel]] = {
    "edgebank": lambda size, by_last_time=False: EdgeBank(size),
    "recency": Recency,
    "popularity": Popularity,
}
TIME_DIM = 16
_SLOPE = 0.2
Embed = Callable[[Tensor], Tensor]
Layer = Callable[[int, int], nn.Module]
"""Makes an attention layer from the widths of nodes and of edges."""


def build_model(
    name: str,
    events: TemporalData | Events,
    *,
    num_nodes: int | None = None,
    x: Tensor | None = None,
    attributes: NodeAttributes | None = None,
    dim: int = 64,
    num_layers: int = 1,
    num_neighbors: int = 16,
    refresh: int = 1,
    by_last_time: bool = False,
    seed: int = 0,
) -> TemporalModel:
    """An untrained built-in model on the CPU, sized for `events`, which it does not observe.

    Args:
        name: `attentive`, `tgat`, `tgn`, `edgebank`, `recency` or `popularity`.
        events: The training events. They give the feature width and the origin and unit of time.
        num_nodes: Room for more nodes than `events` has. Models also grow by themselves.
        x: Node features [N, F], in place of a learned embedding per id.
        attributes: What is known about the nodes, beside the embeddings of their ids. Prefer
            this to `x` for predicting links.
        dim: The width of embeddings, an even number.
        num_layers: Attention layers of `attentive` and `tgat`.
        num_neighbors: Newest events that a node attends to.
        refresh: As in `from_gnn`, for `attentive` and `tgat`.
        by_last_time: `recency` and `popularity` rank destinations by their newest visit from
            anyone, and not by visits per period. It suits a model that is asked after each event.
        seed: Seed of the initial weights.

    Returns:
        The model, with an empty history.

    Raises:
        SettingError: For an unknown name, an odd `dim`, or both `x` and `attributes`.

    Example:
        >>> import tgplug
        >>> events = tgplug.datasets.load("collegemsg").events[:100]
        >>> build_model("attentive", events, dim=8).embed([0, 1]).shape
        torch.Size([2, 8])
    """
    require_choice("model", name, [*LEARNED, *HEURISTICS])
    require_count("num_neighbors", num_neighbors)
    require_count("dim", dim, least=2)
    if dim % 2:
        raise SettingError(f"dim must be even, for two attention heads, not {dim}.")
    events = as_events(events)
    if num_nodes is None:
        for field in ("src", "dst"):
            refuse_large_ids(getattr(events, field), field, TemporalModel.max_nodes, 0)
    size = max(num_nodes or 1, events.num_nodes)
    if name in HEURISTICS:
        rule: Any = HEURISTICS[name](size, by_last_time=by_last_time)
        rule.is_built_in = True
        return rule
    if x is not None and attributes is not None:
        raise SettingError("Give x or attributes, not both. Attributes may hold the numbers of x.")
    clock = Clock.fitted(events.t)
    msg_dim = events.msg.size(1)
    x_dim = None if x is None else x.size(1)
    cpu = torch.device("cpu")
    with seeded(cpu, seed, "build"), cpu:
        if name == "tgn":
            memory = tgn_memory(dim, msg_dim)
            gnn: Any = MemoryEncoder(dim, msg_dim, dim if x_dim is None else x_dim)
            adapt = partial(from_tgn, memory, gnn)
        else:
            layer = AttentiveLayer if name == "attentive" else transformer_layer
            gnn = TemporalEncoder(layer, num_layers, dim, msg_dim, x_dim)
            adapt = partial(from_gnn, gnn, num_layers=num_layers, layers=gnn.convs, refresh=refresh)
        inputs: Any = x
        if x is None:
            inputs = nn.Embedding(size, dim)
            nn.init.normal_(inputs.weight, std=0.1)
        model: Any = adapt(x=inputs, time_origin=clock.origin, time_unit=clock.unit)
        if attributes is not None:
            model.features = DescribedFeatures(inputs, attributes)
            attributes.attach(model)
        model.num_neighbors = int(num_neighbors)
        model.feature_scale = FeatureScale.of(events.msg)
    model.hides_dislikes = True
    model.history.add_index("wanted all", INDEXES["wanted all"])
    model.is_built_in = True
    model.default_settings = {"loss": "softmax", "advance": "period"}
    if name == "attentive":
        # On validation periods this does as well as the usual 20 steps of 0.001, at half the cost.
        model.default_settings |= {"steps": 10, "lr": 3e-3}
        model.for_requests = numpy_for_one_node
    return model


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
        """The next layer of the first `rows` of `h`, or of all, whose edges are in their order."""
        rows = len(h) if rows is None else rows
        neighbor, centre = edge_index
        as_centre, as_neighbor = self.attend_nodes(h).unbind(1)
        q = as_centre.index_select(0, centre) + as_neighbor.index_select(0, neighbor)
        q = leaky_relu(q + self.attend_edge(edge_attr).squeeze(1), _SLOPE)
        alpha = softmax(q, centre, num_nodes=rows)

        first = torch.searchsorted(centre, torch.arange(rows, device=centre.device))
        nodes = sum_of_rows(h, neighbor, centre, first, alpha)
        edges = sum_of_rows(edge_attr, positions(centre), centre, first, alpha)
        return self.own(h[:rows]) + (self.neighbor(nodes) + self.edge(edges))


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
            inputs = h.relu() if depth else h, edge_index, edge_attr
            if conv is self.convs[-1] and isinstance(conv, AttentiveLayer) and num_roots:
                # Nine rows in ten are neighbours, whose last layer nobody reads.
                own = slice(int((edge_index[1] < num_roots).sum()) if depth else None)
                return conv(inputs[0], edge_index[:, own], edge_attr[own], num_roots)
            h = conv(*inputs)
        return h


def numpy_for_one_node(model: Any, t: Tensor, batched: Embed) -> Embed:
    """`batched` embeds nodes at `t` [1]. For one, this repeats `AttentiveLayer` in NumPy."""
    if model.num_layers > 1 or model.relay is not None or not model.suits_arrays(model.gnn, t):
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
