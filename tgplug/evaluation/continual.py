"""The class-incremental protocol: learn each task, then test on every task so far."""

import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tgplug._common import Progress, require_choice, silent
from tgplug.continual import ContinualClassifier, WeakClassifierWarning, quadratic_mmd
from tgplug.continual.inference import reading
from tgplug.continual.losses.ltdo import subtree_features
from tgplug.core import with_history
from tgplug.datasets.kinds import OpenTemporalGraph
from tgplug.errors import DataError, EventError, ModelError
from tgplug.graph.ragged import where_set

SHIFT_NODES = 500


@dataclass(frozen=True, eq=False)
class ContinualResult:
    """One strategy's run. Accuracies and the figures made from them are in percent.

    Attributes:
        name: The strategy.
        accuracy: `[K, K]` entry `(i, j)` is the accuracy on task `j` after learning task `i`,
            among all classes seen by then. NaN where `j > i`, or task `j` has no node to test.
        task_aware: The same, when the choice is among task `j`'s own classes.
        shift: `[K - 1]` the MMD between the subtree features of each task and the next, summed
            over depths, once the later one is learned (the paper's Table 8).
        seconds: Wall-clock time spent in `learn_task`.
        stored_bytes: What the strategy keeps against forgetting at the end.
        balanced: `[C]` the final accuracy on each class that has a node to test.
    """

    name: str
    accuracy: NDArray
    task_aware: NDArray
    shift: NDArray
    seconds: float
    stored_bytes: int
    balanced: NDArray

    def metrics(self) -> dict[str, float]:
        """`ap`, `af`, `bwt` and `just_learned`, and each again with `_task_aware` appended.

        `balanced_ap` is the mean final accuracy over classes, so a rare one counts as much as any.

        AP is the mean final accuracy. AF is the final accuracy minus the best earlier one, and
        BWT minus the one just after learning, both over all tasks but the last; negative means
        forgetting. `just_learned` is the mean accuracy just after learning.
        """
        aware = {f"{key}_task_aware": value for key, value in _summary(self.task_aware).items()}
        return _summary(self.accuracy) | aware | {"balanced_ap": _mean(self.balanced)}


class ContinualEvaluator:
    """Scores class predictions with the calling convention of TGB's `Evaluator`.

    Example:
        >>> ContinualEvaluator().eval({"y_true": [0, 1], "y_pred": [[2.0, 1.0], [3.0, 0.0]]})
        {'accuracy': 0.5}
    """

    def eval(self, input_dict: Mapping[str, Any], verbose: bool = False) -> dict[str, float]:
        """`{"accuracy": share of nodes that are right}`, from 0 to 1 as TGB's metrics are.

        Args:
            input_dict: `y_true` `[N]` class numbers; `y_pred` `[N]` class numbers or `[N, C]`
                finite scores; optionally `eval_metric`, which must be `["accuracy"]`. A node
                whose class ties with `k - 1` others for the top score counts `1 / k`.
            verbose: Unused, and there because TGB has it.
        """
        metrics = input_dict.get("eval_metric", "accuracy")
        for metric in [metrics] if isinstance(metrics, str) else metrics:
            require_choice("eval_metric", metric, ["accuracy"])
        y_true, y_pred = (_array(input_dict, key) for key in ("y_true", "y_pred"))
        if y_true.ndim != 1 or y_pred.ndim not in (1, 2) or len(y_pred) != len(y_true):
            raise EventError(
                f"y_true must be [N] and y_pred [N] or [N, C], not {list(y_true.shape)} "
                f"and {list(y_pred.shape)}."
            )
        if not y_pred.size:
            return {"accuracy": np.nan}
        numbers = y_true if y_pred.ndim == 2 else np.concatenate([y_true, y_pred])
        if (numbers % 1).any() or y_true.min() < 0:
            raise EventError("Class numbers must be whole and from 0. Pass scores as [N, C].")
        if y_pred.ndim == 1:
            return {"accuracy": float((y_pred == y_true).mean())}
        top = y_pred == y_pred.max(axis=1, keepdims=True)
        right = top & (np.arange(top.shape[1]) == y_true[:, None])
        return {"accuracy": float((right.sum(axis=1) / top.sum(axis=1)).mean())}


def evaluate_continual(
    learner: ContinualClassifier,
    graph: OpenTemporalGraph,
    *,
    split: Literal["val", "test"] = "test",
    progress: Progress = silent,
) -> ContinualResult:
    """Take a fresh `learner` through the tasks of `graph`.

    At each task the learner is given that task's events, training labels and validation labels,
    and nothing else. Its labels are the class numbers of `graph.y`.

    Args:
        learner: With any strategy. It has learned no task, and its model has observed no event.
        graph: The tasks.
        split: The nodes to score. Choose settings on `"val"`.
        progress: Told `(strategy, tasks done, tasks)`.

    Returns:
        The accuracy on each task after each task.

    Raises:
        ModelError: If the learner has seen tasks or events, which could leak into the result.

    Example:
        >>> import tgplug
        >>> graph = tgplug.datasets.synthetic_open_graph(num_tasks=2)
        >>> model = tgplug.models.build_model("tgat", graph.events, x=graph.x)
        >>> learner = ContinualClassifier(model, strategy=tgplug.continual.Majority())
        >>> evaluate_continual(learner, graph).accuracy.round()
        array([[33., nan],
               [33.,  0.]])
    """
    require_choice("split", split, ("val", "test"))
    if not isinstance(graph, OpenTemporalGraph):
        raise DataError(f"Expected an OpenTemporalGraph, not {type(graph).__name__}.")
    if learner.num_tasks or learner.model.last_time is not None:
        raise ModelError(
            "The learner has seen tasks or events already, which could leak into the result. "
            "Make a new ContinualClassifier around a model that has observed nothing."
        )
    count = graph.num_tasks
    scores = np.full((2, count, count), np.nan)
    shifts = []
    seconds = 0.0
    progress(learner.strategy, 0, count)
    for task in range(count):
        train, val = (where_set(graph.mask(task, part)) for part in ("train", "val"))
        events = graph.task_events(task)
        started = time.perf_counter()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", WeakClassifierWarning)  # The result will show it.
            learner.learn_task(train, graph.y[train], events, validation=(val, graph.y[val]))
        seconds += time.perf_counter() - started
        answers = [_answers(learner, graph, earlier, split) for earlier in range(task + 1)]
        scores[:, task, : task + 1] = np.transpose([[_mean(row) for row in a[1:]] for a in answers])
        if task:
            shifts.append(_shift(learner, where_set(graph.mask(task - 1, "train")), train))
        progress(learner.strategy, task + 1, count)
    accuracy, task_aware = 100 * scores
    y, right, _ = np.concatenate(answers, axis=1)
    balanced = np.array([100 * right[y == label].mean() for label in np.unique(y)])
    name = learner.strategy
    stored = learner.stored_bytes
    return ContinualResult(name, accuracy, task_aware, np.array(shifts), seconds, stored, balanced)


def _answers(
    learner: ContinualClassifier, graph: OpenTemporalGraph, task: int, split: str
) -> NDArray:
    """[3, N] each node's class, and whether it is found among all classes and among its task's."""
    nodes = where_set(graph.mask(task, split))
    classes = np.array(learner.classes)
    y = graph.y[nodes].numpy()
    scores = learner.logits(nodes).double().cpu().numpy()
    own = np.isin(classes, graph.y[graph.mask(task, "train")].numpy())
    choices = classes[scores.argmax(axis=1)], classes[own][scores[:, own].argmax(axis=1)]
    return np.array([y, *(choice == y for choice in choices)], dtype=float)


def _shift(learner: ContinualClassifier, earlier: Tensor, later: Tensor) -> float:
    model = with_history(learner.model)
    samples = []
    with reading(model):
        for nodes in (earlier, later):
            few = nodes[:: -(-len(nodes) // SHIFT_NODES)].to(model.device)
            layers = model.layers(few, model.history.now())
            samples.append(subtree_features(model, few, None, layers))
        return sum(float(quadratic_mmd(x, y)) for x, y in zip(*samples, strict=True))


def _summary(matrix: NDArray) -> dict[str, float]:
    final = matrix[-1]
    learned = matrix.diagonal()
    best = np.fmax.reduce(matrix[:-1], axis=0, initial=np.nan)
    return {
        "ap": _mean(final),
        "af": _mean((final - best)[:-1]),
        "bwt": _mean((final - learned)[:-1]),
        "just_learned": _mean(learned),
    }


def _mean(values: NDArray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan


def _array(input_dict: Mapping[str, Any], key: str) -> NDArray:
    if key not in input_dict:
        raise EventError(f"input_dict has no {key!r}. It needs 'y_true' and 'y_pred'.")
    value = input_dict[key]
    array = np.asarray(value.detach().cpu().double() if isinstance(value, Tensor) else value)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise EventError(f"{key} must hold finite numbers.")
    return array
