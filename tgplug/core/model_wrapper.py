"""The base of a model that adds something to another model."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug.core.contract import ParameterGroup, TemporalModel
from tgplug.core.foreign import passed_on, with_history
from tgplug.core.history_model import HistoryModel
from tgplug.graph.events import Events


class ModelWrapper(HistoryModel):
    """Behaves as `model` in everything that a subclass does not override.

    The two share one temporal state, so it does not matter which of them observes an event.

    Args:
        model: Any `TemporalModel`. It is kept as `self.model`.

    Raises:
        ModelError: If `model` is no `TemporalModel`.

    Example:
        >>> import tgplug
        >>> class Halved(ModelWrapper):
        ...     def score_rows(self, src, dst, t):
        ...         return self.model.score_rows(src, dst, t) / 2
        >>> events = tgplug.datasets.load("collegemsg").events[:100]
        >>> model = Halved(tgplug.models.build_model("edgebank", events))
        >>> model.observe(events)
        >>> model.score(events.src[:1], events.dst[:1]).item()
        0.5
    """

    num_nodes = passed_on("num_nodes")
    scores_pairs = passed_on("scores_pairs")
    node_attributes = passed_on("node_attributes")
    can_reset = passed_on("can_reset")
    embed = passed_on("embed")
    layers = passed_on("layers")
    decode = passed_on("decode")
    newest = passed_on("newest")
    read_times = passed_on("read_times")
    add_state = passed_on("add_state")
    received = passed_on("received")
    resize = passed_on("resize")
    snapshot = passed_on("snapshot")
    restore = passed_on("restore")
    keep_way_back = passed_on("keep_way_back")
    reset = passed_on("reset")
    truncate = passed_on("truncate")

    def __init__(self, model: TemporalModel) -> None:
        base = with_history(model)
        like = torch.empty(0, dtype=base.dtype, device=base.device)
        super().__init__(base.num_nodes, like=like, clock=base.clock)
        self.model = base
        self.history = base.history
        self.max_nodes = base.max_nodes
        self.is_fitted = model.is_fitted
        self.looks_back = base.looks_back
        self.shares_embeddings = base.shares_embeddings
        self.default_settings = base.default_settings
        self.query_attributes = base.query_attributes
        if not len(base.history) and base.last_time is not None:
            warnings.warn(
                f"{type(model).__name__} has observed events that {type(self).__name__} cannot "
                "read. Pass all of them to observe once more, now that it is wrapped, or call fit.",
                stacklevel=3,
            )

    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor, **query: Tensor) -> Tensor:
        return self.model.score_rows(src, dst, t, **query)

    def parameter_groups(self) -> list[ParameterGroup]:
        return [*self.model.parameter_groups(), *super().parameter_groups()]

    def validate(self, data: TemporalData | Events) -> Events:
        self.model.max_nodes = self.max_nodes
        return self.model.validate(data)

    def append(self, events: Events) -> None:
        self.grow(events.num_nodes)
        self.model.append(events)

    def settings(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in (*self.saved_settings, "max_nodes")}
        return self.model.settings() | own

    def configure(self, settings: Mapping[str, Any]) -> None:
        self.model.configure(settings)
        super().configure(settings)

    def prepare_for(self, weights: Mapping[str, Tensor]) -> None:
        inner = {k.removeprefix("model."): v for k, v in weights.items() if k.startswith("model.")}
        self.model.prepare_for(inner)
