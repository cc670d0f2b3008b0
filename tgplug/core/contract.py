"""What every plug-in may assume about a model."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn
from torch_geometric.data import TemporalData

from tgplug.errors import ModelError
from tgplug.graph.events import Events
from tgplug.storage import prefixed, section

State = dict[str, Tensor]
PARTIAL = "partial"
"""The key that marks a partial snapshot."""
FAST = 4.0
"""The `lr_scale` of weights that start from nothing, and so bear larger steps than a deep net."""

_is_inside_a_model = ContextVar("is_inside_a_model", default=False)


class TemporalState(Protocol):
    """One thing that follows the stream of events, such as a memory or a table of counts.

    Hand it to `HistoryModel.add_state`, and it is rolled back, saved, loaded and moved to a GPU
    with the model. A subclass need not write `validate`, `resize` or `truncate`.

    Example:
        >>> import torch, tgplug
        >>> class EventCount(TemporalState):
        ...     count = torch.tensor(0)
        ...     def append(self, events): self.count = self.count + len(events)
        ...     def snapshot(self, nodes=None): return {"count": self.count}
        ...     def restore(self, state, *, partial=False): self.count = state["count"]
        ...     def reset(self): self.count = torch.tensor(0)
        >>> events = tgplug.datasets.load("collegemsg").events[:100]
        >>> model, counter = tgplug.models.build_model("recency", events), EventCount()
        >>> model.add_state("counter", counter)
        >>> with model.transaction(commit=False):
        ...     model.observe(events)
        ...     print(counter.count)
        tensor(100)
        >>> counter.count
        tensor(0)
    """

    def validate(self, events: Events) -> None:
        """Raise an `EventError` if `events` cannot be appended. Changes nothing."""
        return

    def append(self, events: Events) -> None:
        """Take in valid, non-empty `events`, which the model's `history` already ends with."""

    def snapshot(self, nodes: Tensor | None = None) -> State:
        """Tensors that later calls leave as they are.

        With `nodes` [n], the result may be partial: it only has to undo events among those nodes.
        """

    def restore(self, state: State, *, partial: bool = False) -> None:
        """Go back to a snapshot, any number of times. `partial` says that `nodes` was given."""

    def reset(self) -> None:
        """Go back to before the first event."""

    def resize(self, num_nodes: int) -> None:
        """Make room for more nodes, or give up room that no event uses."""
        return

    def truncate(self, count: int) -> None:
        """Stop depending on the `count` oldest events, which the history is about to drop."""
        return


@dataclass(frozen=True)
class ParameterGroup:
    """Weights that train alike. See `TemporalModel.parameter_groups`.

    Attributes:
        parameters: The weights.
        lr_scale: `fit` multiplies its learning rate by this.
        by_row: Whether they are tables [N, D] of which a batch touches only a few rows.

    Example:
        >>> ParameterGroup(list(nn.Linear(2, 1).parameters()), lr_scale=0.1).by_row
        False
    """

    parameters: Sequence[Tensor]
    _: KW_ONLY
    lr_scale: float = 1.0
    by_row: bool = False


@dataclass(frozen=True)
class TrainingStage:
    """One pass over a period of events. See `TemporalModel.training_stages`.

    Attributes:
        module: What learns in this stage. It takes no steps if all its weights are frozen.
        score: Called like `TemporalModel.score`, with `dst` [B, K].
        step_share: The stage takes this share of an update's steps, rounded up.
        fit_steps: About the most steps that it takes in an epoch of `fit`, spread over the
            periods. By default, one pass over each.
        batch_size: Its own default for the wrapper's `batch_size`.
        select: Gives the mask [E] of a period's events to learn from, in place of the mask of the
            reducer and the guard.
        penalty: Called with a batch's true links `src`, `dst` and `t` [P]. The number that it gives
            is added to the loss of each step, as a KL term or a regulariser would be.

    Example:
        >>> import tgplug
        >>> events = tgplug.datasets.load("collegemsg").events[:100]
        >>> model = tgplug.RecencyPrior(tgplug.models.build_model("edgebank", events))
        >>> [stage.module is model.scorer for stage in model.training_stages()]
        [True, False]
    """

    module: nn.Module
    score: Callable[..., Tensor]
    _: KW_ONLY
    step_share: float = 1.0
    fit_steps: int | None = None
    batch_size: int | None = None
    select: Callable[[Events], Tensor] | None = None
    penalty: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None


class TemporalModel(nn.Module, ABC):
    """A model whose weights and temporal state (memory, neighbours) are separate things.

    Subclass it for a model that keeps its own state, and test the subclass with `check_model`.
    Besides the five abstract methods it needs `num_nodes` and `last_time`, as attributes or
    properties. `HistoryModel` is a subclass that keeps the state for you.

    Attributes:
        num_nodes: One more than the largest id that the model has room for.
        last_time: The time of the newest observed event, or `None` before the first.
        max_nodes: The limit on growth. A larger id is refused instead of allocated.
        is_fitted: Whether `OnlineMetaWrapper.fit` trained it, and not a loop of your own.

    Example:
        >>> import torch, tgplug
        >>> events = tgplug.datasets.load("collegemsg").events[:100]
        >>> model = tgplug.models.build_model("edgebank", events)
        >>> before = model.snapshot()
        >>> model.observe(events)
        >>> model.score(events.src[:1], events.dst[:1], events.t[-1:] + 1).item()
        1.0
        >>> model.restore(before)
        >>> model.last_time is None
        True
    """

    max_nodes: int = 10_000_000
    is_fitted: bool = False

    if TYPE_CHECKING:

        @property
        def num_nodes(self) -> int: ...

        @property
        def last_time(self) -> int | float | None: ...

    @abstractmethod
    def score(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        """Logits, shaped like `dst` ([B] or [B, K]), of links from `src` [B] at times `t` [B].

        Differentiable, changes nothing, and uses no event at `t` or later.
        """

    @abstractmethod
    def observe(self, events: TemporalData) -> None:
        """Add `events` to the temporal state. This is the only way that time advances."""

    @abstractmethod
    def snapshot(self) -> State:
        """The temporal state, without the weights. Later calls leave the result as it is."""

    @abstractmethod
    def restore(self, state: State) -> None:
        """Go back to a snapshot, any number of times. Nodes added since then start blank."""

    @abstractmethod
    def reset(self) -> None:
        """Forget every event, and keep the weights."""

    def grow(self, num_nodes: int, x: Tensor | None = None) -> None:
        """Make room for ids below `num_nodes`. `x` holds one row of features per added node."""
        if num_nodes > self.num_nodes:
            raise self._lacks("grow", f"room for {num_nodes} nodes")

    def embed(self, nodes: Tensor, t: Tensor) -> Tensor:
        """Optional: embeddings [B, D] of `nodes` [B] at times `t` [B]."""
        raise self._lacks("embed", "node embeddings")

    def decode(self, z_src: Tensor, z_dst: Tensor) -> Tensor:
        """Optional: logits [B] of the links between embeddings [B, D]."""
        raise self._lacks("decode", "scores from embeddings")

    def layers(self, nodes: Tensor, t: Tensor) -> list[Tensor]:
        """Optional: `nodes` [B] at each depth [B, D_l], from the input to the embedding."""
        return [self.embed(nodes, t)]

    def parameter_groups(self) -> list[ParameterGroup]:
        """Optional: how the weights train. A weight that no group lists trains as usual.

        Returns:
            By default, one group of the embedding tables.
        """
        tables = (m for m in self.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        return [ParameterGroup([table.weight for table in tables], lr_scale=FAST, by_row=True)]

    def training_stages(self) -> list[TrainingStage]:
        """Optional: the passes that training makes over each period, all from its start.

        Returns:
            By default, one stage in which the whole model learns on `score`.
        """
        return [TrainingStage(self, self.score)]

    def forward(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        return self.score(src, dst, t)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The weights alone.

        The `state_dict` of a module that holds this model, such as a `LightningModule`, also gets
        its size, settings and temporal state, under `temporal/`.
        """
        prefix = "" if _is_inside_a_model.get() else kwargs.get("prefix")
        token = _is_inside_a_model.set(True)
        try:
            saved = super().state_dict(*args, **kwargs)
        finally:
            _is_inside_a_model.reset(token)
        if prefix:
            text = bytearray(json.dumps(self._form()).encode())
            # Copies, or `torch.save` would write the whole buffers behind them, undone events too.
            state = {f"state/{name}": value.clone() for name, value in self.snapshot().items()}
            state["form"] = torch.frombuffer(text, dtype=torch.uint8).clone()
            saved.update(prefixed(f"{prefix}temporal", state))
        return saved

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if saved := section(f"{prefix}temporal", state):
            for name in prefixed(f"{prefix}temporal", saved):
                del state[name]
            if getattr(self, "can_reset", True):
                self.reset()
            self._take_form(json.loads(bytes(saved["form"].tolist())))
            self.restore(section("state", saved))
        super()._load_from_state_dict(state, prefix, *rest)

    def _form(self) -> dict[str, Any]:
        """What can change about a model beside its weights and its temporal state."""
        return {"num_nodes": int(self.num_nodes), "is_fitted": self.is_fitted}

    def _take_form(self, form: dict[str, Any]) -> None:
        self.is_fitted = form["is_fitted"]
        self.grow(form["num_nodes"])

    def _lacks(self, method: str, need: str) -> ModelError:
        return ModelError(f"This call needs {need}, but {type(self).__name__} has no `{method}`.")
