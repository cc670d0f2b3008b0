"""The class-incremental learner, for those who do not want to write the loop."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug._common import Progress, full_precision, require_count, seeded, silent
from tgplug._defaults import MOST_CLASSES
from tgplug.continual import strategies
from tgplug.continual.inference import When, node_features, read_rows
from tgplug.continual.labels import KnownLabels, Label, encode_labels, kept_labels, thinned
from tgplug.continual.strategies.rules import TaskReport, report_on
from tgplug.continual.strategy import BuiltInStrategy, Strategy, Task
from tgplug.core import HistoryModel, State, TemporalModel, pack_model, unpack_model, with_history
from tgplug.core.callbacks import Callbacks, refuse_missing_callbacks
from tgplug.core.freezing import Freezable, frozen, weight_names
from tgplug.core.history_model import query_nodes, query_times
from tgplug.errors import EventError, ModelError
from tgplug.graph.events import Events, already_in, as_events, as_features, as_tensor, in_time_order
from tgplug.storage import StrPath, prefixed, read_checkpoint, section, write_checkpoint
from tgplug.storage.migrations import upgraded_classifier
from tgplug.storage.store import Checkpoint

KIND = "ContinualClassifier"


class ContinualClassifier:
    """Learns node classes task by task, and tells all of them apart without a task id.

    Nodes are classified from everything that the model has observed so far. A call that fails or
    is interrupted leaves the classifier and the model as they were.

    Args:
        model: The encoder, from `from_tgn` or `from_gnn`, or any `TemporalModel` with `embed`.
            It is borrowed: the classifier feeds it events, and some strategies train it.
        strategy: A `Strategy`, or the name of one: `evidence`, `analytic`, `nforgot`,
            `rebalanced`, `joint`, `finetune`, `ewc`, `twp`, `lwf`, `er-gnn`, `otgnet`, `vote` or
            `majority`.
        freeze: Modules, parameters or their names, which no strategy may train.
        callbacks: Objects with `on_step` or `on_epoch_end`. See `tgplug.core.Callback`.
        seed: Seed of every random draw, the model's dropout included.
        **settings: The strategy's own, such as `balance`, or `lr`, `alpha` and `beta`.

    Attributes:
        model: The model that was passed in.
        strategy: The strategy's name.
        num_tasks: How many tasks it has learned.

    Raises:
        ModelError: If `model` is no `TemporalModel`, or has a past that cannot be replayed.
        SettingError: If the strategy, a setting or a frozen part is unknown or out of range.

    Example:
        >>> import tgplug
        >>> graph = tgplug.datasets.synthetic_open_graph(num_tasks=2)
        >>> model = tgplug.models.build_model("tgat", graph.events, x=graph.x)
        >>> learner = ContinualClassifier(model)
        >>> for task in range(2):
        ...     train = graph.mask(task, "train")
        ...     report = learner.learn_task(train, graph.y[train], graph.task_events(task))
        >>> learner.predict([0, 700, 1100])
        array([0, 3, 5])
    """

    def __init__(
        self,
        model: TemporalModel,
        *,
        strategy: str | Strategy = strategies.DEFAULT_STRATEGY,
        freeze: Freezable | Iterable[Freezable] = (),
        callbacks: Iterable[Any] = (),
        seed: int = 0,
        **settings: Any,
    ) -> None:
        require_count("seed", seed, least=0)
        self._model = with_history(model)
        self._strategy = strategies.build_strategy(strategy, settings)
        if model.last_time is not None and not len(self._model.history):
            raise ModelError(
                f"{type(model).__name__} has observed events that tgplug cannot replay. "
                "Call its reset(), and give those events to the classifier's observe."
            )
        self.model = model
        self.strategy = strategies.name_of(self._strategy)
        self.num_tasks = 0
        self._frozen = weight_names(self._model, freeze)
        self._callbacks = Callbacks(callbacks)
        self._seed = int(seed)
        self._classes: list[Label] = []
        self._state: State = {}

    @property
    def classes(self) -> list[Label]:
        """The labels seen so far, in the order of `predict_proba`'s columns."""
        return list(self._classes)

    @property
    def stored_bytes(self) -> int:
        """What the strategy keeps against forgetting, beyond the model, its graph and the head."""
        kept = (value for name, value in self._state.items() if not name.startswith("head/"))
        return sum(value.nbytes for value in kept)

    def learn_task(
        self,
        nodes: Any,
        labels: Any,
        events: TemporalData | None = None,
        *,
        x: Tensor | None = None,
        t: Any = None,
        validation: tuple[Any, ...] | None = None,
        relabel: bool = False,
        progress: Progress = silent,
    ) -> TaskReport:
        """Learn from one task's labelled nodes. Classes may be new, or old ones that come back.

        Args:
            nodes: `[N]` ids, or a mask over the model's nodes.
            labels: `[N]` strings or integers, one for each id or each set entry of the mask.
                `None` or NaN means no label.
            events: See `observe`.
            x: See `observe`.
            t: `[N]` the time at which each label holds. A node may then have many, and each is
                learned from the events before its time.
            validation: Held-out `(nodes, labels)`, or `(nodes, labels, t)`. The report is made on
                them, training stops early on them, and `analytic` calibrates on them.
            relabel: Let these labels replace those that a built-in strategy keeps and they
                contradict, in place of an error.
            progress: Told `(stage, done, total)` after each epoch.

        Returns:
            The accuracy, beside that of the largest class and of a vote of the neighbours. If it
            is below either, a `WeakClassifierWarning` says so too.

        Raises:
            EventError: If the input cannot be used, or a node has two labels at once.
        """
        model = self._model
        state = self._local_state()
        is_built_in = isinstance(self._strategy, BuiltInStrategy)
        if validation is not None and (
            not isinstance(validation, tuple | list) or len(validation) != 2 + (t is not None)
        ):
            raise EventError("validation must be a pair, (nodes, labels), or with t a triple.")
        weights = dict(model.named_parameters())
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            # A caller's autocast would keep its casts of the weights from step to step.
            full_precision(model.device),
            seeded(model.device, self._seed, "task", self.num_tasks),
            model.transaction(),
            frozen(weights[name] for name in self._frozen),
        ):
            extend_graph(model, events, x)
            train, classes = _checked_labels(model, self._classes, nodes, labels, t)
            if not len(train):
                raise EventError("The task has no labelled node. Give events alone to observe.")
            val, all_classes = _checked_labels(model, classes, *(validation or ([], [])))
            if relabel and is_built_in:
                state = thinned(state, lambda old: old.without_contradicted(train))
            _refuse_conflicts(kept_labels(state if is_built_in else {}), train, val, all_classes)
            model.grow(int(torch.cat([train.nodes, val.nodes]).max()) + 1)
            val = val[val.y < len(classes)]
            sizes = len(self._classes), len(classes)
            columns = train.nodes, train.y, val.nodes, val.y
            task = Task(*columns, *sizes, progress, train.t, val.t, self._callbacks)
            state = self._checked(self._strategy.learn(model, dict(state), task), "learn")
            logits = partial(self._read, state, len(classes))
            report = report_on(model, state if is_built_in else {}, task, logits)
            report.warn()
        self._state = {k: v for k, v in state.items() if not k.startswith("held_out/")}
        self._classes = classes
        self.num_tasks += 1
        return report

    def observe(self, events: TemporalData | None, *, x: Tensor | None = None) -> None:
        """Add to the graph without learning, for instance before classifying new nodes.

        Args:
            events: Only those that the model has not yet observed. If some are older than its
                newest, its state is reset and all events are replayed in time order. Events that
                overlap its history are refused.
            x: One row of features for each new node; they get the next free ids.

        Raises:
            EventError: If the events were observed before, or a new node has no features.
        """
        with torch.inference_mode(False):
            extend_graph(self._model, events, x)

    def predict(self, nodes: Any, *, t: Any = None, among: Any = None) -> NDArray:
        """The likeliest label of each node.

        Args:
            nodes: `[N]` ids, or a mask over the model's nodes.
            t: One time, or `[N]`. Only earlier events count. By default, all do.
            among: The labels to choose from, if the task is known. By default, all classes seen.

        Returns:
            `[N]` labels, as they were given.

        Raises:
            EventError: If a node has no features, or `among` names an unknown class.
            ModelError: If no task has been learned.
        """
        logits = self.logits(nodes, t=t)
        labels = _label_array(self._classes)
        if among is not None:
            columns, _ = encode_labels(among, len(among), self._classes, logits.device)
            if not len(columns) or columns.min() < 0 or columns.max() >= len(labels):
                raise EventError("among must list one or more of the classes learned so far.")
            logits = logits[:, columns]
            labels = labels[columns.cpu().numpy()]
        return labels[logits.argmax(dim=1).cpu().numpy()]

    def predict_proba(self, nodes: Any, *, t: Any = None) -> Tensor:
        """As `predict`, but `[N, C]` probabilities with columns in the order of `classes`."""
        return self.logits(nodes, t=t).softmax(dim=1).float()

    def logits(self, nodes: Any, *, t: Any = None) -> Tensor:
        """As `predict_proba`, before the softmax."""
        if not self.num_tasks:
            raise ModelError("The classifier knows no class yet. Call learn_task first.")
        ids = _node_ids(self._model, nodes)
        if not len(ids):
            return torch.zeros(0, len(self._classes), device=ids.device)
        times = None if t is None else query_times(t, len(ids), self._model.history)
        # With a stream of its own, a reader neither waits for another thread's task nor sways it.
        with full_precision(ids.device), seeded(ids.device, "read", wait=False):
            return self._read(self._local_state(), len(self._classes), ids, times)

    def forget(self, nodes: Any) -> None:
        """Erase what the strategy stores about `nodes`. Their events stay in the model.

        Raises:
            ModelError: If the strategy is your own, and has no `forget`.
        """
        if self.num_tasks:
            ids = _node_ids(self._model, nodes)
            state = strategies.without_nodes(self._strategy, ids, dict(self._local_state()))
            self._state = self._checked(state, "forget")

    def save(self, path: StrPath) -> None:
        """Atomically write everything to the folder `path`, the model and its graph included."""
        write_checkpoint(path, KIND, *self.pack())

    @classmethod
    def load(
        cls,
        path: StrPath,
        model: TemporalModel,
        *,
        strategy: str | Strategy | None = None,
        callbacks: Iterable[Any] | None = None,
    ) -> ContinualClassifier:
        """Carry on from a checkpoint.

        Args:
            path: The folder that `save` wrote.
            model: Built as before. It is overwritten.
            strategy: Your own strategy again, since code is not stored. Built-in ones need not be.
            callbacks: Your callbacks again, or `[]` to go on without them.

        Returns:
            The classifier.

        Raises:
            CheckpointError: If it is damaged, of another model or strategy, or lacks an object.
        """
        meta, tensors = read_checkpoint(path, KIND)
        meta = upgraded_classifier(meta)
        if callbacks is None:
            refuse_missing_callbacks(meta["callbacks"])
        # Both can be refused, which has to happen before the model changes.
        strategy = strategies.unpack_strategy(meta, strategy)
        return cls.unpack((meta, tensors), model, strategy, Callbacks(callbacks or ()))

    def pack(self) -> Checkpoint:
        """What `save` writes, as JSON and tensors, to go into a checkpoint of your own."""
        model_meta, model_tensors = pack_model(self._model)
        meta = strategies.pack_strategy(self._strategy) | {
            "freeze": list(self._frozen),
            "callbacks": [type(callback).__name__ for callback in self._callbacks],
            "seed": self._seed,
            "num_tasks": self.num_tasks,
            "classes": self._classes,
            "model": model_meta,
        }
        return meta, prefixed("model", model_tensors) | prefixed("strategy", self._state)

    @classmethod
    def unpack(
        cls, stored: Checkpoint, model: TemporalModel, strategy: Strategy, callbacks: Any = ()
    ) -> ContinualClassifier:
        """As `load`, from what `pack` returned."""
        meta, tensors = stored
        logged = with_history(model)
        unpack_model(logged, meta["model"], section("model", tensors))
        learner = cls(
            logged, strategy=strategy, freeze=meta["freeze"], callbacks=callbacks, seed=meta["seed"]
        )
        learner.model = model
        learner._state = section("strategy", tensors)
        learner._classes = meta["classes"]
        learner.num_tasks = meta["num_tasks"]
        return learner

    def _read(self, state: State, num_classes: int, nodes: Tensor, t: When) -> Tensor:
        def read(rows: Tensor, times: When) -> Tensor:
            when = [] if times is None else [times]  # A strategy need not take times.
            return self._strategy.logits(self._model, state, rows, *when)

        logits = read_rows(self._model, read, nodes, t)
        if logits.shape != (len(nodes), num_classes):
            wanted = f"for {len(nodes)} nodes and {num_classes} classes"
            raise ModelError(f"{self.strategy}.logits has shape {list(logits.shape)}, {wanted}.")
        return logits

    def _checked(self, state: Any, method: str) -> State:
        is_dict = isinstance(state, dict) and all(isinstance(name, str) for name in state)
        if is_dict and all(isinstance(value, Tensor) for value in state.values()):
            return {name: value.detach() for name, value in state.items()}
        raise ModelError(f"{self.strategy}.{method} must return its state, a dict of tensors.")

    def _local_state(self) -> State:
        """The state, on the device that the model is on now."""
        self._state = {name: value.to(self._model.device) for name, value in self._state.items()}
        return self._state


def _label_array(classes: list[Label]) -> NDArray:
    """int64 if all classes fit it, and otherwise Python objects, which no cast can confuse."""
    fits = all(isinstance(label, int) and -(2**63) <= label < 2**63 for label in classes)
    return np.array(classes, dtype=np.int64 if fits else object)


def _checked_labels(
    model: HistoryModel, classes: list[Label], nodes: Any, labels: Any, t: Any = None
) -> tuple[KnownLabels, list[Label]]:
    """The rows that have a label, and `classes` followed by the new ones."""
    ids = _node_ids(model, nodes)
    y, classes = encode_labels(labels, len(ids), classes, ids.device)
    times = None if t is None else query_times(t, len(ids), model.history).expand(len(ids))
    if len(classes) > MOST_CLASSES:
        raise EventError(f"{len(classes):,} classes are over the limit of {MOST_CLASSES:,}.")
    return KnownLabels(ids, y, times)[y >= 0], classes


def _refuse_conflicts(
    kept: KnownLabels, train: KnownLabels, val: KnownLabels, classes: list[Label]
) -> None:
    """Raise if a node has two labels at once, in this task or beside those that were kept."""
    same_task = "Keep one, or say when each holds with t=."
    earlier_task = "The first is from an earlier task. To replace it, pass relabel=True."
    for labels, cure in ((val.after(train), same_task), (train.after(kept), earlier_task)):
        if found := labels.conflict():
            node, first, second = found
            raise EventError(
                f"Node {node} has both the labels {classes[first]!r} and {classes[second]!r}"
                f"{'' if labels.t is None else ' at one time'}. {cure}"
            )


def extend_graph(model: HistoryModel, events: TemporalData | None, x: Any) -> None:
    """Add one node for each row of `x`, then `events`; or raise and change nothing."""
    new = model.history.events[:0] if events is None else model.history.conform(as_events(events))
    rows = None if x is None else as_features(x, "x")
    size = model.num_nodes + (0 if rows is None else len(rows))
    _require_features(model, new.nodes, size)
    _refuse_observed(model, new)
    add_to_graph(model, new, size, rows)


def add_to_graph(model: HistoryModel, new: Events, size: int = 0, x: Tensor | None = None) -> None:
    """Grow to `size` and observe `new`, replaying the whole history if they reach back into it."""
    overlaps = len(new) and len(model.history) and bool(new.t[0] < model.history["t"][-1])
    # Without the whole log there is nothing to replay, and `observe` refuses the late events.
    replay = overlaps and not model.history.forgotten
    with model.transaction() if replay else model.transaction(new.nodes):
        model.grow(size, x)
        if replay:
            new = in_time_order(Events.cat([model.history.events, new]))
            model.reset()
        model.observe(new)


def _node_ids(model: HistoryModel, nodes: Any) -> Tensor:
    """Checked ids [B], from ids or from a mask over the model's nodes."""
    values = as_tensor(nodes, "nodes", "Turn your own ids into node numbers with `ids.encode`.")
    if values.dtype == torch.bool:
        if values.shape != (model.num_nodes,):
            raise EventError(
                f"A mask must have one entry for each of the model's {model.num_nodes} nodes, "
                f"not shape {list(values.shape)}."
            )
        values = values.nonzero()[:, 0]
    ids = query_nodes(values, "nodes", model.id_limit, model.device)
    _require_features(model, ids, model.num_nodes)
    return ids


def _refuse_observed(model: HistoryModel, new: Events) -> None:
    """Since older events are welcome here, nothing else would stop the history from doubling."""
    known = already_in(new, model.history.events)
    count = int(known.sum())
    if not count:
        return
    # Twins at the newest time may be two events that a cut between tasks has parted.
    if count in (len(new), len(model.history)) or (new.t[known] < model.history["t"][-1]).any():
        raise EventError(
            f"The model has already observed {count:,} of these {len(new):,} events, through "
            "`history=` or an earlier call. Leave those out."
        )


def _require_features(model: HistoryModel, nodes: Tensor, size: int) -> None:
    table = node_features(model)
    if table is not None and table.table is None and len(nodes) and int(nodes.max()) >= size:
        raise EventError(
            f"Node {int(nodes.max())} has no feature row: the model has {size}. "
            "Pass the new nodes' rows as x= to learn_task or observe."
        )
