"""How a task went, beside the two rules that need no training."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tgplug.continual.inference import read_rows
from tgplug.continual.labels import KnownLabels
from tgplug.continual.strategies.rules import Vote
from tgplug.continual.strategy import Task
from tgplug.core import HistoryModel, State

SCORED = 2000


class WeakClassifierWarning(UserWarning):
    """A task left the classifier less accurate than a rule that needs no training."""


@dataclass(frozen=True, kw_only=True)
class TaskReport:
    """What `learn_task` returns. The three accuracies are from 0 to 1, on the same nodes.

    If the strategy keeps labels, all three choose among all classes so far. Otherwise the rules
    know only this task's labels, so all three choose among its classes.

    Attributes:
        accuracy: The share of the scored nodes that the classifier gets right.
        majority: The same for always naming the largest class.
        vote: The same for a vote of the labels one and two hops away.
        scored: How many nodes were scored, at most 2,000.
        held_out: Whether their labels were kept from the classifier. They are the validation
            nodes; without any, the default strategy holds some out by itself, and the others are
            scored on training nodes, which flatters them.
    """

    accuracy: float
    majority: float
    vote: float
    scored: int
    held_out: bool

    def warning(self) -> str | None:
        """What is wrong, if either rule did better."""
        rules = {"a vote of the neighbours": self.vote, "the largest class": self.majority}
        rule, best = max(rules.items(), key=lambda item: item[1])
        if self.accuracy >= best:
            return None
        return (
            f"The classifier gets {self.accuracy:.1%} of {self.scored:,} "
            f"{'held-out' if self.held_out else 'training'} nodes right, and {rule} gets "
            f"{best:.1%}. If that is more than chance, try another strategy or more labels."
        )

    def warn(self) -> None:
        """Issue `warning()` as a `WeakClassifierWarning`, if there is one."""
        if message := self.warning():
            warnings.warn(message, WeakClassifierWarning, stacklevel=3)


def report_on(
    model: HistoryModel, state: State, task: Task, logits: Callable[..., Tensor]
) -> TaskReport:
    """A strategy may have left the `logits` of nodes that it held out under `held_out/`."""
    known = KnownLabels.from_state(state) or task.labels
    validation = task.val_labels[torch.isin(task.val_y, known.y)]
    trial = KnownLabels.from_state(state, "held_out/")
    held_out = bool(trial or validation)
    scored = trial or (validation or task.labels).few(SCORED)
    scores = state["held_out/logits"] if trial else logits(scored.nodes, scored.t)
    right = correct_answers(model, known, task.num_classes, scored, scores)
    accuracy, majority, vote = torch.stack(list(right.values())).double().mean(dim=1).tolist()
    return TaskReport(
        accuracy=accuracy, majority=majority, vote=vote, scored=len(scored), held_out=held_out
    )


def correct_answers(
    model: HistoryModel, known: KnownLabels, num_classes: int, scored: KnownLabels, logits: Tensor
) -> dict[str, Tensor]:
    """Which of `scored` [N] the `logits` get right among the `known` classes, and each rule."""
    counts = known.y.bincount(minlength=num_classes)
    vote = partial(Vote().logits, model, known.to_state() | {"head/counts": counts})
    choices = {
        "model": logits.masked_fill(counts == 0, -torch.inf).argmax(dim=1),
        "majority": counts.argmax(),
        "vote": read_rows(model, vote, scored.nodes, scored.t).argmax(dim=1),
    }
    return {name: choice == scored.y for name, choice in choices.items()}
