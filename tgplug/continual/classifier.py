"""The class-incremental learner, for those who do not want to write the loop."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug._common import Progress, full_precision, require_count, seeded, silent
from tgplug._random import own_stream
from tgplug.continual import catalog
from tgplug.continual.graph_updates import extend_graph, node_ids
from tgplug.continual.known_labels import filtered
from tgplug.continual.labels import Label, encode_labels, label_array
from tgplug.continual.reading import read_rows
from tgplug.continual.report import TaskReport, report_on
from tgplug.continual.strategy import Strategy, Task
from tgplug.continual.tasks import checked_labels, checked_state, refuse_conflicts
from tgplug.core import State, TemporalModel, pack_model, unpack_model, with_history
from tgplug.core.callbacks import Callbacks
from tgplug.core.freezing import Freezable, frozen, weight_names
from tgplug.core.history_model import query_times
from tgplug.errors import EventError, ModelError
from tgplug.storage import StrPath, prefixed, read_checkpoint, section, write_checkpoint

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
        strategy: str | Strategy = catalog.DEFAULT_STRATEGY,
        freeze: Freezable | Iterable[Freezable] = (),
        callbacks: Iterable[Any] = (),
        seed: int = 0,
        **settings: Any,
    ) -> None:
        require_count("seed", seed, least=0)
        self._model, self._strategy = (
            with_history(model),
            catalog.build_strategy(strategy, settings),
        )
        if model.last_time is not None and not len(self._model.history):
            raise ModelError(
                f"{type(model).__name__} has observed events that tgplug cannot replay. "
                "Call its reset(), and give those events to the classifier's observe."
            )
        self.model, self.strategy, self.num_tasks = model, catalog.name_of(self._strategy), 0
        self._frozen, self._callbacks = weight_names(self._model, freeze), Callbacks(callbacks)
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
            relabel: Let these labels replace kept ones that they contradict, in place of an error.
            progress: Told `(stage, done, total)` after each epoch.

        Returns:
            The accuracy, beside that of the largest class and of a vote of the neighbours. If it
            is below either, a `WeakClassifierWarning` says so too.

        Raises:
            EventError: If the input cannot be used, or a node has two labels at once.
        """
        model, state = self._model, self._local_state()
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
            train, classes = checked_labels(model, self._classes, nodes, labels, t)
            if not len(train):
                raise EventError("The task has no labelled node. Give events alone to observe.")
            val, all_classes = checked_labels(model, classes, *(validation or ([], [])))
            if relabel:
                state = filtered(state, lambda kept: kept.less_those_opposed(train))
            refuse_conflicts(state, train, val, all_classes)
            model.grow(int(torch.cat([train.nodes, val.nodes]).max()) + 1)
            val, sizes = val[val.y < len(classes)], (len(self._classes), len(classes))
            columns = train.nodes, train.y, val.nodes, val.y
            task = Task(*columns, *sizes, progress, train.t, val.t, self._callbacks)
            state = checked_state(self._strategy.learn(model, dict(state), task), self.strategy)
            report = report_on(model, state, task, partial(self._read, state, len(classes)))
            report.warn()
        self._state = {k: v for k, v in state.items() if not k.startswith("held_out/")}
        self._classes, self.num_tasks = classes, self.num_tasks + 1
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
        logits, labels = self._logits(nodes, t), label_array(self._classes)
        if among is not None:
            columns, _ = encode_labels(among, len(among), self._classes, logits.device)
            if not len(columns) or columns.min() < 0 or columns.max() >= len(labels):
                raise EventError("among must list one or more of the classes learned so far.")
            logits, labels = logits[:, columns], labels[columns.cpu().numpy()]
        return labels[logits.argmax(dim=1).cpu().numpy()]

    def predict_proba(self, nodes: Any, *, t: Any = None) -> Tensor:
        """As `predict`, but `[N, C]` probabilities with columns in the order of `classes`."""
        return self._logits(nodes, t).softmax(dim=1).float()

    def save(self, path: StrPath) -> None:
        """Atomically write everything to the folder `path`, the model and its graph included."""
        write_checkpoint(path, KIND, *self._pack())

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
            callbacks: Your callbacks again.

        Returns:
            The classifier.

        Raises:
            CheckpointError: If it is damaged, of another model or strategy, or lacks `strategy`.
        """
        meta, tensors = read_checkpoint(path, KIND)
        if meta.get("callbacks") and callbacks is None:
            cure = "Pass callbacks= again, or callbacks=[] to go on without them."
            saved = ", ".join(meta["callbacks"])
            warnings.warn(
                f"The checkpoint was saved with the callbacks {saved}. {cure}", stacklevel=2
            )
        return cls._unpack(meta, tensors, model, strategy, callbacks or ())

    def _pack(self) -> tuple[dict[str, Any], State]:
        model_meta, model_tensors = pack_model(self._model)
        meta = catalog.describe(self._strategy) | {
            "freeze": list(self._frozen),
            "callbacks": [type(callback).__name__ for callback in self._callbacks],
            "seed": self._seed,
            "num_tasks": self.num_tasks,
            "classes": self._classes,
            "model": model_meta,
        }
        return meta, prefixed("model", model_tensors) | prefixed("strategy", self._state)

    @classmethod
    def _unpack(
        cls,
        meta: dict[str, Any],
        tensors: State,
        model: TemporalModel,
        strategy: str | Strategy | None = None,
        callbacks: Iterable[Any] = (),
    ) -> ContinualClassifier:
        # Refuse before the model changes.
        strategy, callbacks = catalog.described(meta, strategy), Callbacks(callbacks)
        history_model = with_history(model)
        unpack_model(history_model, meta["model"], section("model", tensors))
        freeze, seed = meta.get("freeze", ()), meta["seed"]
        learner = cls(
            history_model, strategy=strategy, freeze=freeze, callbacks=callbacks, seed=seed
        )
        learner.model, learner._state = model, section("strategy", tensors)
        learner._classes, learner.num_tasks = meta["classes"], meta["num_tasks"]
        return learner

    def _logits(self, nodes: Any, t: Any) -> Tensor:
        if not self.num_tasks:
            raise ModelError("The classifier knows no class yet. Call learn_task first.")
        ids = node_ids(self._model, nodes)
        if not len(ids):
            return torch.zeros(0, len(self._classes), device=ids.device)
        times = None if t is None else query_times(t, len(ids), self._model.history)
        # With a stream of its own, a reader neither waits for another thread's task nor sways it.
        with full_precision(ids.device), own_stream("read"):
            return self._read(self._local_state(), len(self._classes), ids, times)

    def _read(self, state: State, num_classes: int, nodes: Tensor, t: Tensor | None) -> Tensor:
        def read(rows: Tensor, times: Tensor | None) -> Tensor:
            # A strategy that has no use for times need not take them.
            return self._strategy.logits(
                self._model, state, rows, *([] if times is None else [times])
            )

        logits = read_rows(self._model, read, nodes, t)
        if logits.shape != (len(nodes), num_classes):
            wanted = f"{len(nodes)} nodes and {num_classes} classes"
            raise ModelError(
                f"{self.strategy}.logits has shape {list(logits.shape)}, for {wanted}."
            )
        return logits

    def _local_state(self) -> State:
        """The state, on the device that the model is on now."""
        self._state = {name: value.to(self._model.device) for name, value in self._state.items()}
        return self._state
