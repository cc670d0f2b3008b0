"""Checks what goes into a strategy, and what comes out."""

from typing import Any

from torch import Tensor

from tgplug.continual.graph_updates import node_ids
from tgplug.continual.known_labels import KnownLabels
from tgplug.continual.labels import Label, encode_labels
from tgplug.core import HistoryModel, State
from tgplug.core.history_model import query_times
from tgplug.errors import EventError, ModelError


def checked_labels(
    model: HistoryModel, classes: list[Label], nodes: Any, labels: Any, t: Any = None
) -> tuple[KnownLabels, list[Label]]:
    """The rows that have a label, and `classes` followed by the new ones."""
    ids = node_ids(model, nodes)
    y, classes = encode_labels(labels, len(ids), classes, ids.device)
    times = None if t is None else query_times(t, len(ids), model.history).expand(len(ids))
    return KnownLabels(ids, y, times)[y >= 0], classes


def refuse_conflicts(
    state: State, train: KnownLabels, val: KnownLabels, classes: list[Label]
) -> None:
    """Raise if a node has two labels at once, in this task or beside those that were kept."""
    same_task = "Keep one, or say when each holds with t=."
    earlier_task = "The first is from an earlier task. To replace it, pass relabel=True."
    kept = KnownLabels.of(state) or KnownLabels.of(state, "kept/")
    for labels, cure in ((val.after(train), same_task), (train.after(kept), earlier_task)):
        if found := labels.conflict():
            node, first, second = found
            raise EventError(
                f"Node {node} has both the labels {classes[first]!r} and {classes[second]!r}"
                f"{'' if labels.t is None else ' at one time'}. {cure}"
            )


def checked_state(state: Any, strategy: str) -> State:
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in state.items()
    ):
        raise ModelError(f"{strategy}.learn must return its state, a dict of tensors by name.")
    return {name: value.detach() for name, value in state.items()}
