"""What a strategy is: settings, and two functions of a state made of tensors."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Annotated, Literal, get_args, get_origin

import numpy as np
from torch import Tensor

from tgplug._common import Progress, require_choice, require_count, require_number, silent
from tgplug.continual.labels import KnownLabels, thinned
from tgplug.core import HistoryModel, State
from tgplug.core.callbacks import Callbacks
from tgplug.errors import ModelError

# The types of the built-in strategies' settings. Each carries the check of its range.
Positive = Annotated[float, require_number]
NonNegative = Annotated[float, partial(require_number, zero=True)]
Count = Annotated[int, require_count]
CountOrZero = Annotated[int, partial(require_count, least=0)]
_RANGED = Positive, NonNegative, Count, CountOrZero
_SWITCHES: dict[object, list[object]] = {bool: [True, False], bool | None: [True, False, None]}


@dataclass(frozen=True)
class Task:
    """One batch of labelled nodes, as a strategy gets it. All tensors are on the model's device.

    Attributes:
        nodes: `[N]` the training nodes.
        y: `[N]` their classes, as columns of the logits. The new classes are the last columns.
        val_nodes: `[V]` held-out nodes, perhaps none.
        val_y: `[V]` their classes.
        num_old: How many classes there were before this task.
        num_classes: How many there are now.
        progress: To be told `(stage, done, total)`.
        t: `[N]` the labels' times, or `None` if they have none.
        val_t: `[V]` the held-out labels' times, likewise.
        callbacks: The user's callbacks. `callbacks.tell("on_step", report)` calls them all, and
            says whether one asked to stop.
    """

    nodes: Tensor
    y: Tensor
    val_nodes: Tensor
    val_y: Tensor
    num_old: int
    num_classes: int
    progress: Progress = silent
    t: Tensor | None = None
    val_t: Tensor | None = None
    callbacks: Callbacks = field(default_factory=Callbacks)

    @property
    def labels(self) -> KnownLabels:
        """`nodes`, `y` and `t` as one table."""
        return KnownLabels(self.nodes, self.y, self.t)

    @property
    def val_labels(self) -> KnownLabels:
        """`val_nodes`, `val_y` and `val_t` as one table."""
        return KnownLabels(self.val_nodes, self.val_y, self.val_t)


@dataclass(frozen=True, kw_only=True)
class Strategy(ABC):
    """How a `ContinualClassifier` learns. Subclass it, with your settings as dataclass fields.

    All that a strategy carries from task to task is its state, a dict of tensors. The state is
    empty before the first task and is never changed in place, so the classifier can save it,
    measure it, and keep the old one if a task fails. Names under `head/` are the head's weights,
    and the rest counts as `stored_bytes`.

    Example:
        >>> import tgplug, torch
        >>> class Newest(Strategy):
        ...     def learn(self, model, state, task):
        ...         return {"head/logits": torch.arange(task.num_classes).float()}
        ...     def logits(self, model, state, nodes, t=None):
        ...         return state["head/logits"].expand(len(nodes), -1)
        >>> graph = tgplug.datasets.synthetic_open_graph(num_tasks=1)
        >>> model = tgplug.models.build_model("tgat", graph.events, x=graph.x)
        >>> learner = tgplug.ContinualClassifier(model, strategy=Newest())
        >>> _ = learner.learn_task([0, 1], ["cat", "dog"])
        >>> learner.predict([5]).tolist()
        ['dog']
    """

    @abstractmethod
    def learn(self, model: HistoryModel, state: State, task: Task) -> State:
        """Learn one task. Random draws are seeded, and a failure undoes changes to the model.

        Args:
            model: Has observed the task's events, and may be trained.
            state: What the last call returned.
            task: The labels.

        Returns:
            The state after `task`.
        """

    @abstractmethod
    def logits(
        self, model: HistoryModel, state: State, nodes: Tensor, t: Tensor | None = None
    ) -> Tensor:
        """Score some nodes. It is called in eval mode and without gradients.

        Args:
            model: The encoder.
            state: What `learn` last returned.
            nodes: `[B]`.
            t: `[B]` times, passed only if the user gave some. Use no event at `t` or later.

        Returns:
            `[B, C]` logits, with a column for each class so far.
        """

    def forget(self, nodes: Tensor, state: State) -> State:
        """Erase some nodes. Without this method of its own, a strategy refuses to forget.

        Args:
            nodes: `[N]`, of which the strategy may know none.
            state: What `learn` last returned. Leave this parameter out, and return nothing, if all
                that the strategy knows about nodes is outside its state.

        Returns:
            `state` without what it holds about `nodes`.
        """
        raise ModelError(
            f"Nothing was forgotten, since only {type(self).__name__} knows what it stores about "
            "nodes. Give it a method forget(nodes, state) that returns the state without them."
        )


@dataclass(frozen=True, kw_only=True)
class BuiltInStrategy(Strategy):
    """Checks its settings, and keeps any labels under the names in `TABLES`."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if isinstance(value, np.generic):  # As a sweep makes them. JSON could not hold it.
                object.__setattr__(self, setting.name, value.item())
            if setting.type in _RANGED:
                get_args(setting.type)[1](setting.name, value)
            elif setting.type in _SWITCHES:
                require_choice(setting.name, value, _SWITCHES[setting.type])
            elif get_origin(setting.type) is Literal:
                require_choice(setting.name, value, get_args(setting.type))

    def forget(self, nodes: Tensor, state: State) -> State:
        return thinned(state, lambda kept: kept.without(nodes))
