"""The two rules that need no training, and the report that sets a classifier beside them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tgplug.continual.inference import When, read_rows
from tgplug.continual.labels import KnownLabels
from tgplug.continual.strategy import BuiltInStrategy, Task
from tgplug.continual.votes import Neighborhood, VoteCounter
from tgplug.core import HistoryModel, State

VOTE_WIDTH = 256

SCORED = 2000


@dataclass(frozen=True, kw_only=True)
class Majority(BuiltInStrategy):
    """Always names the class with the most labels so far: the score to beat with no skill at all.

    Example:
        >>> import tgplug
        >>> graph = tgplug.datasets.synthetic_open_graph(num_tasks=1)
        >>> model = tgplug.models.build_model("tgat", graph.events, x=graph.x)
        >>> learner = tgplug.ContinualClassifier(model, strategy=Majority())
        >>> _ = learner.learn_task([0, 1, 2], ["cat", "dog", "dog"])
        >>> learner.predict([5]).tolist()
        ['dog']
    """

    def learn(self, model: HistoryModel, state: State, task: Task) -> State:
        counts = task.y.bincount(minlength=task.num_classes)
        counts[: task.num_old] += state.get("head/counts", 0)
        return {"head/counts": counts}

    def logits(self, model: HistoryModel, state: State, nodes: Tensor, t: When = None) -> Tensor:
        return state["head/counts"].log().expand(len(nodes), -1)


@dataclass(frozen=True, kw_only=True)
class Vote(Majority):
    """The mean label one hop away plus the mean label two hops away, with no training.

    Ties, and nodes with no label in reach, go to the larger class. It keeps every label. A node
    with over 256 events, or over 1,024 walks of two hops, hears an even sample of them.

    Example:
        >>> import tgplug, torch
        >>> from torch_geometric.data import TemporalData
        >>> events = TemporalData(*torch.tensor([[0, 1], [3, 2], [10, 20]]))
        >>> model = tgplug.models.build_model("tgat", events)
        >>> learner = tgplug.ContinualClassifier(model, strategy=Vote())
        >>> _ = learner.learn_task([0, 1], ["cat", "dog"], events)
        >>> learner.predict([2, 3]).tolist()
        ['dog', 'cat']
    """

    def learn(self, model: HistoryModel, state: State, task: Task) -> State:
        known = task.labels.after(KnownLabels.from_state(state)).distinct()
        return known.to_state() | {"head/counts": known.y.bincount(minlength=task.num_classes)}

    def logits(self, model: HistoryModel, state: State, nodes: Tensor, t: When = None) -> Tensor:
        counts = state["head/counts"]
        around = Neighborhood(model.history, nodes, t, hops=2, width=VOTE_WIDTH)
        counter = VoteCounter(around, KnownLabels.from_state(state), len(counts))
        votes = counter.tally(around.hops[1]).mass + counter.tally(around.hops[2]).mass
        return (votes.double() + 1e-6 * counts / counts.sum()).log()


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
