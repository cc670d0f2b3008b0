"""Models around another: one gives a user's own subclass a log, and one is the base of add-ons."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug._common import mode, safe_for_times, seeded
from tgplug.core.contract import ParameterGroup, State, TemporalModel, TemporalState, TrainingStage
from tgplug.core.freezing import weights_before
from tgplug.core.history_model import HistoryModel, float_like, query_nodes, query_times
from tgplug.errors import ModelError
from tgplug.graph.dedup import NodeDedup, embed_ends
from tgplug.graph.events import Events, as_times, just_after, refuse_rows
from tgplug.graph.history import History

_TRIAL_EVENTS = 8


def with_history(model: TemporalModel) -> HistoryModel:
    if not isinstance(model, TemporalModel):
        raise ModelError(
            f"Expected a TemporalModel, not {type(model).__name__}. "
            "Wrap your modules with tgplug.from_step, from_tgn or from_gnn first."
        )
    # The plug-ins call `score_rows`, and would pass by a `score` of the subclass's own.
    if isinstance(model, HistoryModel) and not overrides(model, HistoryModel, "score"):
        return model
    return ForeignModel(model)


def overrides(model: object, base: type, method: str) -> bool:
    return getattr(type(model), method) is not getattr(base, method)


def passed_on(name: str) -> Any:
    """For a model around another: a property or a method that is that of its `model`."""
    if isinstance(getattr(HistoryModel, name), property):
        return property(lambda self: getattr(self.model, name))
    return lambda self, *args, **kwargs: getattr(self.model, name)(*args, **kwargs)


class ForeignModel(HistoryModel):
    """Assumes no more than the contract: every snapshot is whole, and the past is closed."""

    looks_back = False
    num_nodes = passed_on("num_nodes")
    decode = passed_on("decode")
    parameter_groups = passed_on("parameter_groups")

    def __init__(self, model: TemporalModel) -> None:
        for name in ("num_nodes", "last_time"):
            if not hasattr(model, name):
                raise ModelError(f"{type(model).__name__} needs an attribute `{name}`.")
        super().__init__(model.num_nodes, like=float_like(model))
        self.model = model
        self.max_nodes = model.max_nodes
        self.add_state("model", _ForeignState(model, self.history))
        self._decodes: bool | None = None
        if not all(overrides(model, TemporalModel, name) for name in ("embed", "decode")):
            self._decodes = False

    @property
    def scores_pairs(self) -> bool:
        return getattr(self.model, "scores_pairs", not self._is_score_decoded())

    def newest(self) -> Tensor | None:
        # The model may have a past that our log has not seen.
        last = self.model.last_time
        return None if last is None else as_times(last).to(self.device)

    def read_times(self, t: Any, rows: int) -> Tensor:
        newest = self.newest()
        if t is None and newest is not None:
            return just_after(newest.view(1))
        return query_times(t, rows, self.history)  # Whether it can look back is for it to say.

    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        """A pair with a node that the model has no room for scores 0."""
        known_src = src < self.num_nodes
        known_dst = dst < self.num_nodes
        score = self._decoded if self._is_score_decoded() else self._scored
        scores = score(src * known_src, dst * known_dst, t)
        return scores.where(known_src.unsqueeze(1) & known_dst, 0)

    def _scored(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        rows = len(src)
        return self.model.score(src, dst.expand(rows, -1).contiguous(), t.expand(rows).contiguous())

    def _decoded(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        """`_scored`, with each distinct node and time embedded once."""
        z_src, z_dst = embed_ends(NodeDedup(self.model.embed), src, t, dst, t)
        ends = torch.broadcast_tensors(z_src.unsqueeze(1), z_dst)
        return self.model.decode(*(end.flatten(0, 1) for end in ends)).view(len(src), -1)

    def _is_score_decoded(self) -> bool:
        """Whether `score` is just `decode` of `embed`. It may add a term that those leave out."""
        if self._decodes is None and len(self.history):
            newest = self.history.events[-_TRIAL_EVENTS:]
            query = newest.src, newest.dst.unsqueeze(0), self.read_times(None, 1)
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                mode(self.model, training=False),
                seeded(self.device, "trial"),
            ):
                own = self._scored(*query)
                decoded = self._decoded(*query)
            same_weights = weights_before(own.grad_fn) == weights_before(decoded.grad_fn)
            self._decodes = same_weights and torch.allclose(own, decoded.to(own), 1e-4, 1e-5)
        return bool(self._decodes)

    def append(self, events: Events) -> None:
        if not self.is_unlogged_past(events):
            super().append(events)
            return
        own = self.model.snapshot()  # It has seen these already, so only the log gains them.
        self.model.reset()
        super().append(events)
        self.model.restore(own)

    def embed(self, nodes: Any, t: Any = None) -> Tensor:
        with safe_for_times(self.device):
            return self.model.embed(*self._nodes_at(nodes, t))

    def layers(self, nodes: Any, t: Any = None) -> list[Tensor]:
        with safe_for_times(self.device):
            return self.model.layers(*self._nodes_at(nodes, t))

    def training_stages(self) -> list[TrainingStage]:
        # Inherited stages would pass by the model's own `score`.
        base = HistoryModel if isinstance(self.model, HistoryModel) else TemporalModel
        is_own = overrides(self.model, base, "training_stages")
        return self.model.training_stages() if is_own else super().training_stages()

    def resize(self, num_nodes: int, x: Tensor | None = None) -> None:
        if num_nodes > self.num_nodes:
            with seeded(self.device, "grow", num_nodes):
                self.model.grow(num_nodes, x)
        super().resize(self.num_nodes)

    def _nodes_at(self, nodes: Any, t: Any) -> tuple[Tensor, Tensor]:
        nodes = query_nodes(nodes, "nodes", self.id_limit, self.device)
        rule = f"{type(self.model).__name__} has {self.num_nodes} nodes. Call its `grow` first"
        refuse_rows(nodes >= self.num_nodes, nodes, "nodes", rule)
        return nodes, self.read_times(t, len(nodes)).expand(len(nodes)).contiguous()


@dataclass
class _ForeignState(TemporalState):
    """Whatever the user's model keeps for itself."""

    model: TemporalModel
    history: History

    def append(self, events: Events) -> None:
        stream = seeded(self.history.device, "observe", self.history.total)
        with stream, mode(self.model, training=False):
            self.model.observe(events.to_pyg())

    def snapshot(self, nodes: Tensor | None = None) -> State:
        return self.model.snapshot()

    def restore(self, state: State, *, partial: bool = False) -> None:
        self.model.restore(state)

    def reset(self) -> None:
        self.model.reset()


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
