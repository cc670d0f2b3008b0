"""OTGNet's replay of triads, with its information bottleneck (Feng et al. 2023)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

from tgplug._common import require_choice, require_number
from tgplug.continual.baselines import ERGNN
from tgplug.continual.bottleneck import class_free_messages, fit_encoder, inputs, message_passing
from tgplug.continual.known_labels import KnownLabels
from tgplug.continual.reading import reading
from tgplug.continual.strategy import Task
from tgplug.continual.student import Student
from tgplug.continual.training import Batch, Penalty
from tgplug.core import HistoryModel, State
from tgplug.graph.history import History
from tgplug.graph.ragged import find, pair_key, where_set
from tgplug.storage import prefixed, section

CANDIDATES, NEIGHBORS = 500, 10
# A triad covers those within this quantile of the distances between triads.
RADIUS = 0.1


@dataclass(frozen=True, kw_only=True)
class OTGNet(ERGNN):
    """Replays triads: a node and two neighbours of its class, which are linked (closed) or not.

    They are chosen greedily for their influence on their class's loss and for covering the other
    triads. A class without triads, as in a user-item graph, keeps single nodes, as `ERGNN` does.

    In a built-in model, or one from `from_gnn` or `from_tgn`, a neighbour of another class sends
    only a class-free encoding of its inputs. Other models choose their neighbours out of tgplug's
    sight, and get the replay alone, as do labels with times.

    Args:
        per_class: How many closed triads of a class are kept, and how many open ones.
        coverage: The weight of coverage beside influence, both from 0 to 1.
        closure: The weight of the loss on whether a kept triad is closed.
        bottleneck: Whether to encode those messages, which means keeping every label. The other
            settings are those of `ERGNN`.

    Example:
        >>> OTGNet(closure=0).per_class
        10
    """

    per_class: int = 10
    coverage: float = 1.0
    closure: float = 0.1
    bottleneck: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("coverage", self.coverage, zero=True)
        require_number("closure", self.closure, zero=True)
        require_choice("bottleneck", self.bottleneck, (True, False))

    def learn(self, model: HistoryModel, state: State, task: Task) -> State:
        part = message_passing(model)
        if not self.bottleneck or part is None or task.t is not None:
            return super().learn(model, state, task)
        known = task.labels.after(_all_labels(state)).distinct()
        encoder = fit_encoder(*inputs(part, known), section("bottleneck", state))
        with class_free_messages(model, encoder, known):
            learned = super().learn(model, state, task) | prefixed("bottleneck", encoder)
        return learned if KnownLabels.of(learned) else learned | known.to_state("classes/")

    def logits(
        self, model: HistoryModel, state: State, nodes: Tensor, t: Tensor | None = None
    ) -> Tensor:
        with class_free_messages(model, section("bottleneck", state), _all_labels(state)):
            return super().logits(model, state, nodes, t)

    def penalties(self, student: Student, state: State, task: Task) -> list[Penalty]:
        ends, closed = state["triads/ends"], state["triads/closed"]

        def closure(batch: Batch) -> Tensor:
            rows = torch.randperm(len(ends), device=ends.device)[: self.batch_size // 2 + 1]
            z = student.embed(ends[rows].flatten()).unflatten(0, (len(rows), 2))
            scores = z.prod(dim=1).sum(dim=1) / z.size(2) ** 0.5
            return self.closure * binary_cross_entropy_with_logits(scores, closed[rows].to(z))

        return super().penalties(student, state, task) + [closure] * (len(ends) > 0)

    def remember(self, student: Student, state: State, task: Task) -> State:
        labels = task.labels.distinct()
        z, (triads, closed) = student.read(labels), _triads(student.model.history, labels)
        influence, picked = _influence(student, z, labels.y), []
        for label in labels.y.unique():
            own = labels.y[triads[:, 0]] == label
            for rows in (where_set(own & closed), where_set(own & ~closed)):
                picked.append(self._chosen(rows, triads, z, influence))
        rows = torch.cat(picked)
        kept, singles = labels[triads[rows].flatten()], self.typical(z, labels)
        kept = singles[~torch.isin(singles.y, kept.y)].after(kept)
        new = {"triads/ends": labels.nodes[triads[rows, 1:]], "triads/closed": closed[rows]}
        pairs = {name: torch.cat([state.get(name, v[:0]), v]) for name, v in new.items()}
        return pairs | kept.after(KnownLabels.of(state, "kept/")).distinct().to_state("kept/")

    def _chosen(self, rows: Tensor, triads: Tensor, z: Tensor, influence: Tensor) -> Tensor:
        """Up to `per_class` of these `rows` of `triads` [M, 3]."""
        if len(rows) <= self.per_class:
            return rows
        value, best = influence[triads[rows]].sum(dim=1).topk(min(len(rows), CANDIDATES))
        rows, value = rows[best], value / value.abs().max().clamp(min=1e-30)
        centres = z[triads[rows]].mean(dim=1).float()
        distances = torch.cdist(centres, centres)
        covers, order = (distances <= distances.quantile(RADIUS)).float(), []
        uncovered = torch.ones_like(covers[0]) / covers.sum(dim=1).max().clamp(min=1)
        for _ in range(self.per_class):
            order.append((value + self.coverage * covers @ uncovered).argmax())
            value[order[-1]], uncovered = -torch.inf, uncovered * (1 - covers[order[-1]])
        return rows[torch.stack(order)]


def without_triads_of(state: State, nodes: Tensor) -> State:
    """Any strategy's `state`, less what its triads say about the links of `nodes`."""
    if "triads/ends" not in state:
        return state
    others = ~torch.isin(state["triads/ends"], nodes).any(dim=1)
    return state | {name: state[name][others] for name in ("triads/ends", "triads/closed")}


def _all_labels(state: State) -> KnownLabels | None:
    """With votes, the labels are kept anyway."""
    return KnownLabels.of(state) or KnownLabels.of(state, "classes/")


def _triads(history: History, labels: KnownLabels) -> tuple[Tensor, Tensor]:
    """[M, 3] rows of `labels`: a node and two successive neighbours; [M] if those are linked."""
    if labels.t is not None:  # A node that changes its class belongs to no class's triads.
        return labels.y.new_zeros(0, 3), labels.y[:0].bool()
    own = torch.arange(len(labels), device=labels.y.device)
    found = history.neighbors(labels.nodes, None, NEIGHBORS)
    row = KnownLabels(labels.nodes, own).at(found.n_id, own[:1])
    alike = found.mask & (row >= 0) & (row != own[:, None]) & (labels.y[row] == labels.y[:, None])
    row = row.where(alike, -1).gather(1, alike.long().argsort(dim=1, descending=True, stable=True))
    triads = torch.stack([own[:, None].expand_as(row[:, 1:]), row[:, :-1], row[:, 1:]], dim=2)
    triads = triads[(row[:, 1:] >= 0) & (row[:, 1:] != row[:, :-1])]
    src, dst, (one, other) = history["src"], history["dst"], labels.nodes[triads[:, 1:]].unbind(1)
    links = torch.cat([pair_key(src, dst), pair_key(dst, src)]).unique()
    return triads, find(links, pair_key(one, other))[1]


def _influence(student: Student, z: Tensor, y: Tensor) -> Tensor:
    """[N] how far a step of the last layer on each node would lower its whole class's loss."""
    with reading(student):
        logits = student.head(z).masked_fill(student.left_out, -torch.inf)
        errors, hidden = logits.softmax(dim=1) - one_hot(y, logits.size(1)), student.head.hidden(z)
    influence = z.new_zeros(len(y))
    for label in y.unique():
        rows = where_set(y == label)
        gradient = errors[rows].T @ hidden[rows]
        influence[rows] = ((errors[rows] @ gradient) * hidden[rows]).sum(dim=1)
    return influence
