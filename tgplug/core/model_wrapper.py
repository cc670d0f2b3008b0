"""The base of a model that adds something to another model."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug.core.contract import ParameterGroup, State, TemporalModel, TemporalState
from tgplug.core.foreign import with_history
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

    @property
    def num_nodes(self) -> int:
        return self.model.num_nodes

    @property
    def scores_pairs(self) -> bool:
        return self.model.scores_pairs

    @property
    def node_attributes(self) -> Any:
        return self.model.node_attributes

    @property
    def can_reset(self) -> bool:
        return self.model.can_reset

    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor, **query: Tensor) -> Tensor:
        return self.model.score_rows(src, dst, t, **query)

    def embed(self, nodes: Any, t: Any = None) -> Tensor:
        return self.model.embed(nodes, t)

    def layers(self, nodes: Any, t: Any = None) -> list[Tensor]:
        return self.model.layers(nodes, t)

    def decode(self, z_src: Tensor, z_dst: Tensor) -> Tensor:
        return self.model.decode(z_src, z_dst)

    def parameter_groups(self) -> list[ParameterGroup]:
        return [*self.model.parameter_groups(), *super().parameter_groups()]

    def newest(self) -> Tensor | None:
        return self.model.newest()

    def read_times(self, t: Any, rows: int) -> Tensor:
        return self.model.read_times(t, rows)

    def add_state(self, name: str, state: TemporalState) -> None:
        self.model.add_state(name, state)

    def received(self, data: TemporalData | Events) -> TemporalData | Events:
        return self.model.received(data)

    def validate(self, data: TemporalData | Events) -> Events:
        self.model.max_nodes = self.max_nodes
        return self.model.validate(data)

    def append(self, events: Events) -> None:
        self.grow(events.num_nodes)
        self.model.append(events)

    def resize(self, num_nodes: int, x: Tensor | None = None) -> None:
        self.model.resize(num_nodes, x)

    def snapshot(self, nodes: Tensor | None = None, depth: int = 0) -> State:
        return self.model.snapshot(nodes, depth)

    def restore(self, state: State) -> None:
        self.model.restore(state)

    def keep_way_back(self, snapshots: Iterable[State]) -> None:
        self.model.keep_way_back(snapshots)

    def reset(self) -> None:
        self.model.reset()

    def truncate(self, count: int) -> None:
        self.model.truncate(count)

    def settings(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in (*self.saved_settings, "max_nodes")}
        return self.model.settings() | own

    def configure(self, settings: Mapping[str, Any]) -> None:
        self.model.configure(settings)
        super().configure(settings)

    def prepare_for(self, weights: Mapping[str, Tensor]) -> None:
        inner = {k.removeprefix("model."): v for k, v in weights.items() if k.startswith("model.")}
        self.model.prepare_for(inner)
