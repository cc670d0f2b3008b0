"""Built-in models by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import TemporalData

from tgplug._common import require_choice, require_count, seeded
from tgplug.adapters import from_gnn, from_tgn
from tgplug.core import TemporalModel
from tgplug.core.features import FeatureScale
from tgplug.core.history_model import refuse_large_ids
from tgplug.errors import SettingError
from tgplug.graph import Clock, Events, as_events
from tgplug.models import encoders
from tgplug.models.attributes import DescribedFeatures, NodeAttributes
from tgplug.models.heuristics import EdgeBank, Popularity, Recency
from tgplug.models.prior.signals import INDEXES

LEARNED = ("attentive", "tgat", "tgn")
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
            memory = encoders.tgn_memory(dim, msg_dim)
            gnn: Any = encoders.MemoryEncoder(dim, msg_dim, dim if x_dim is None else x_dim)
            adapt = partial(from_tgn, memory, gnn)
        else:
            layer = encoders.AttentiveLayer if name == "attentive" else encoders.transformer_layer
            gnn = encoders.TemporalEncoder(layer, num_layers, dim, msg_dim, x_dim)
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
        model.for_requests = encoders.one_by_one
    return model
