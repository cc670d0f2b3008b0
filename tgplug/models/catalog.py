"""Built-in models by name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch_geometric.data import TemporalData
from torch_geometric.nn.models.tgn import IdentityMessage, LastAggregator, TGNMemory

from tgplug._common import require_choice, require_count, seeded
from tgplug.adapters import from_gnn, from_tgn
from tgplug.adapters.encoder_model import EncoderModel
from tgplug.adapters.message_passing import MessagePassingModel
from tgplug.core import TemporalModel
from tgplug.core.features import FeatureScale
from tgplug.core.history_model import refuse_large_ids
from tgplug.errors import SettingError
from tgplug.graph import Clock, Events, as_events
from tgplug.models.attributes import DescribedFeatures, NodeAttributes
from tgplug.models.encoders import (
    TIME_DIM,
    AttentiveLayer,
    GapEncoder,
    MemoryEncoder,
    TemporalEncoder,
    transformer_layer,
)
from tgplug.models.heuristics import EdgeBank, Popularity, Recency


@dataclass(frozen=True)
class _Shape:
    num_nodes: int
    msg_dim: int
    x: Tensor | None
    dim: int
    num_layers: int
    num_neighbors: int
    clock: Clock
    refresh: int

    def ids(self) -> nn.Embedding:
        table = nn.Embedding(self.num_nodes, self.dim)
        nn.init.normal_(table.weight, std=0.1)
        return table


def _stateless(layer: Callable[[int, int], nn.Module], shape: _Shape) -> TemporalModel:
    project = nn.Identity() if shape.x is None else nn.Linear(shape.x.size(1), shape.dim)
    convs = [layer(shape.dim, TIME_DIM + shape.msg_dim) for _ in range(shape.num_layers)]
    return from_gnn(
        TemporalEncoder(project, convs),
        x=shape.ids() if shape.x is None else shape.x,
        num_layers=shape.num_layers,
        num_neighbors=shape.num_neighbors,
        layers=convs,
        refresh=shape.refresh,
        time_origin=shape.clock.origin,
        time_unit=shape.clock.unit,
    )


def _attentive(shape: _Shape) -> TemporalModel:
    model = _stateless(AttentiveLayer, shape)
    # On validation periods this is as accurate as the usual 20 steps of 0.001, at half the cost.
    model.default_settings = {"steps": 10, "lr": 3e-3}  # type: ignore[assignment]
    return model


def _tgn(shape: _Shape) -> TemporalModel:
    message = IdentityMessage(shape.msg_dim, shape.dim, TIME_DIM)
    # One node, since the adapter keeps the real memory and PyG would build a dict entry for each.
    memory = TGNMemory(1, shape.msg_dim, shape.dim, TIME_DIM, message, LastAggregator())
    memory.time_enc = GapEncoder()
    width = shape.dim + (shape.dim if shape.x is None else shape.x.size(1))
    model = from_tgn(
        memory,
        MemoryEncoder(width, shape.dim, shape.msg_dim),
        x=shape.ids() if shape.x is None else shape.x,
        time_origin=shape.clock.origin,
        time_unit=shape.clock.unit,
    )
    model.num_neighbors = shape.num_neighbors  # type: ignore[assignment]
    return model


LEARNED: dict[str, Callable[[_Shape], TemporalModel]] = {
    "attentive": _attentive,
    "tgat": partial(_stateless, lambda dim, edge_dim: transformer_layer(dim, dim, edge_dim)),
    "tgn": _tgn,
}
HEURISTICS: dict[str, Callable[..., TemporalModel]] = {
    "edgebank": lambda size, by_last_time=False: EdgeBank(size),
    "recency": Recency,
    "popularity": Popularity,
}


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
            refuse_large_ids(getattr(events, field), field, TemporalModel.max_nodes)
    size = max(num_nodes or 1, events.num_nodes)
    if name in HEURISTICS:
        return HEURISTICS[name](size, by_last_time=by_last_time)
    clock = Clock.fitted(events.t)
    cpu = torch.device("cpu")
    with seeded(cpu, seed, "build"), cpu:
        shape = _Shape(size, events.msg.size(1), x, dim, num_layers, num_neighbors, clock, refresh)
        model = LEARNED[name](shape)
        assert isinstance(model, MessagePassingModel)
        model.feature_scale = FeatureScale.of(events.msg)
        model.default_settings = {"loss": "softmax", "advance": "period", **model.default_settings}
        if attributes is not None:
            _describe(model, attributes)
    return model


def _describe(model: TemporalModel, attributes: NodeAttributes) -> None:
    assert isinstance(model, EncoderModel) and model.features is not None
    if model.features.table is None:
        raise SettingError("Give x or attributes, not both. Attributes may hold the numbers of x.")
    model.features = DescribedFeatures(model.features.table, attributes)
    attributes.attach(model)
