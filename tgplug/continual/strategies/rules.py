"""The two rules that need no training, beside which every classifier is reported."""

from dataclasses import dataclass

from torch import Tensor

from tgplug.continual.inference import When
from tgplug.continual.labels import KnownLabels
from tgplug.continual.strategy import BuiltInStrategy, Task
from tgplug.continual.votes import Neighborhood, VoteCounter
from tgplug.core import HistoryModel, State

VOTE_WIDTH = 256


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
