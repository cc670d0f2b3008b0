"""OTGNet (Feng et al. 2023): a replay of triads, and an information bottleneck on messages."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, linear, one_hot

from tgplug.adapters.gnn import MessagePassingModel
from tgplug.continual.inference import When, read_rows, reading
from tgplug.continual.labels import KnownLabels, kept_labels
from tgplug.continual.strategies.finetune import Batch, Penalty, Student
from tgplug.continual.strategies.nforgot import ERGNN
from tgplug.continual.strategy import Count, NonNegative, Task
from tgplug.core import HistoryModel, State
from tgplug.graph.dedup import Subgraph
from tgplug.graph.history import History
from tgplug.graph.ragged import find, pair_key, reduce_by, where_set
from tgplug.storage import prefixed, section

CANDIDATES = 500
NEIGHBORS = 10
# A triad covers those within this quantile of the distances between triads.
RADIUS = 0.1

# The bottleneck's settings. BETA and LR are those of OTGNet's code.
BETA = 0.3
LR = 5e-3
MOST_STEPS = 300
ROWS = 128
MOST_NODES = 4096
HIDDEN = 64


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

    per_class: Count = 10
    coverage: NonNegative = 1.0
    closure: NonNegative = 0.1
    bottleneck: bool = True

    def learn(self, model: HistoryModel, state: State, task: Task) -> State:
        part = _message_passing(model)
        if not self.bottleneck or part is None or task.t is not None:
            return super().learn(model, state, task)
        known = task.labels.after(kept_labels(state)).distinct()
        some = known[torch.randperm(len(known), device=known.y.device)[:MOST_NODES]]
        messages = read_rows(part, lambda nodes, _: part.layers(nodes)[0], some.nodes, None)
        encoder = fit_encoder(messages, some.y, section("bottleneck", state))
        with class_free_messages(model, encoder, known):
            learned = super().learn(model, state, task) | prefixed("bottleneck", encoder)
        return learned if KnownLabels.from_state(learned) else learned | known.to_state("classes/")

    def logits(self, model: HistoryModel, state: State, nodes: Tensor, t: When = None) -> Tensor:
        with class_free_messages(model, section("bottleneck", state), kept_labels(state)):
            return super().logits(model, state, nodes, t)

    def forget(self, nodes: Tensor, state: State) -> State:
        others = ~torch.isin(state["triads/ends"], nodes).any(dim=1)
        triads = {name: state[name][others] for name in ("triads/ends", "triads/closed")}
        return super().forget(nodes, state) | triads

    def penalties(self, student: Student, state: State, task: Task) -> list[Penalty]:
        ends = state["triads/ends"]
        closed = state["triads/closed"]

        def closure(batch: Batch) -> Tensor:
            rows = torch.randperm(len(ends), device=ends.device)[: self.batch_size // 2 + 1]
            z = student.embed(ends[rows].flatten()).unflatten(0, (len(rows), 2))
            scores = z.prod(dim=1).sum(dim=1) / z.size(2) ** 0.5
            return self.closure * binary_cross_entropy_with_logits(scores, closed[rows].to(z))

        return super().penalties(student, state, task) + [closure] * (len(ends) > 0)

    def remember(self, student: Student, state: State, task: Task) -> State:
        labels = task.labels.distinct()
        z = student.read(labels)
        (triads, closed) = _triads(student.model.history, labels)
        influence = _influence(student, z, labels.y)
        classes = labels.y[triads[:, 0]]
        groups = ((classes == y) & kind for y in labels.y.unique() for kind in (closed, ~closed))
        rows = torch.cat([self._chosen(where_set(own), triads, z, influence) for own in groups])
        kept = labels[triads[rows].flatten()]
        singles = self.typical(z, labels)
        kept = singles[~torch.isin(singles.y, kept.y)].after(kept)
        new = {"triads/ends": labels.nodes[triads[rows, 1:]], "triads/closed": closed[rows]}
        pairs = {name: torch.cat([state.get(name, v[:0]), v]) for name, v in new.items()}
        kept = kept.after(KnownLabels.from_state(state, "kept/")).distinct()
        return pairs | kept.to_state("kept/")

    def _chosen(self, rows: Tensor, triads: Tensor, z: Tensor, influence: Tensor) -> Tensor:
        """Up to `per_class` of these `rows` of `triads` [M, 3]."""
        if len(rows) <= self.per_class:
            return rows
        value, best = influence[triads[rows]].sum(dim=1).topk(min(len(rows), CANDIDATES))
        rows = rows[best]
        value = value / value.abs().max().clamp(min=1e-30)
        centres = z[triads[rows]].mean(dim=1).float()
        distances = torch.cdist(centres, centres)
        covers = (distances <= distances.quantile(RADIUS)).float()
        order = []
        uncovered = torch.ones_like(covers[0]) / covers.sum(dim=1).max().clamp(min=1)
        for _ in range(self.per_class):
            order.append((value + self.coverage * covers @ uncovered).argmax())
            value[order[-1]] = -torch.inf
            uncovered = uncovered * (1 - covers[order[-1]])
        return rows[torch.stack(order)]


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
    src = history["src"]
    dst = history["dst"]
    (one, other) = labels.nodes[triads[:, 1:]].unbind(1)
    links = torch.cat([pair_key(src, dst), pair_key(dst, src)]).unique()
    return triads, find(links, pair_key(one, other))[1]


def _influence(student: Student, z: Tensor, y: Tensor) -> Tensor:
    """[N] how far a step of the last layer on each node would lower its whole class's loss."""
    with reading(student):
        logits = student.head(z).masked_fill(student.left_out, -torch.inf)
        errors = logits.softmax(dim=1) - one_hot(y, logits.size(1))
        hidden = student.head.hidden(z)
    influence = z.new_zeros(len(y))
    for label in y.unique():
        rows = where_set(y == label)
        gradient = errors[rows].T @ hidden[rows]
        influence[rows] = ((errors[rows] @ gradient) * hidden[rows]).sum(dim=1)
    return influence


def _message_passing(model: nn.Module) -> MessagePassingModel | None:
    """The part of `model` whose neighbours tgplug samples, and so can change."""
    return next((part for part in model.modules() if isinstance(part, MessagePassingModel)), None)


def fit_encoder(x: Tensor, y: Tensor, earlier: State) -> State:
    """Train z = `run_mlp(encoder, x)` to lower I(z; y) − β I(z; x), going on from `earlier` if any.

    CLUB bounds the first term from above and MINE the second from below. Each has a network of
    its own, which learns in turn with the encoder.
    """
    width = x.size(1)
    classes = int(y.max()) + 1
    resumed = {name: weight.clone().requires_grad_() for name, weight in earlier.items()}
    encoder = resumed or _new_mlp(x, width, width)
    guess = _new_mlp(x, width, classes)
    critic = _new_mlp(x, 2 * width, 1)
    encoding = torch.optim.Adam(encoder.values(), lr=LR)
    estimating = torch.optim.Adam([*guess.values(), *critic.values()], lr=LR)

    def about_inputs(rows: Tensor, z: Tensor) -> Tensor:
        pairs = (torch.cat([x[rows], one], dim=1) for one in (z, z.roll(1, 0)))
        paired, apart = (run_mlp(critic, pair) for pair in pairs)
        return paired.mean() - apart.flatten().logsumexp(0) + math.log(len(rows))

    def about_classes(rows: Tensor, z: Tensor) -> Tensor:
        logits = run_mlp(guess, z)
        bound = cross_entropy(logits, y[rows].roll(1)) - cross_entropy(logits, y[rows])
        return bound.clamp(min=0)  # Below zero, z would only be fooling this one guess.

    for _ in range(min(len(x), MOST_STEPS)):
        rows = torch.randint(len(x), (ROWS,), device=x.device)
        z = run_mlp(encoder, x[rows])
        fixed = z.detach()
        _step(estimating, cross_entropy(run_mlp(guess, fixed), y[rows]) - about_inputs(rows, fixed))
        _step(encoding, about_classes(rows, z) - BETA * about_inputs(rows, z))
    return {name: weight.detach() for name, weight in encoder.items()}


def run_mlp(network: State, x: Tensor) -> Tensor:
    hidden = linear(x, network["first_weight"], network["first_bias"]).relu()
    return linear(hidden, network["last_weight"], network["last_bias"])


@contextmanager
def class_free_messages(model: nn.Module, encoder: State, known: KnownLabels) -> Iterator[None]:
    """Within the block, the neighbours of another class send `model` their encoded inputs."""
    part = _message_passing(model)
    if part is None or not encoder:
        yield
        return

    def relay(graph: Subgraph, x: Tensor) -> tuple[Tensor, Tensor]:
        edges = _from_other_classes(graph, known)
        return edges, run_mlp(encoder, x.detach()[graph.edge_index[0, edges]])

    part.relay = relay
    try:
        yield
    finally:
        part.relay = None


def _from_other_classes(graph: Subgraph, known: KnownLabels) -> Tensor:
    """The edges into a root from a labelled node whose class is not the commonest there.

    That class stands in for the root's own in training too, where its label would give it away.
    """
    neighbor, centre = graph.edge_index
    y = known.at(graph.n_id[neighbor], centre[:1])
    into_root = ~torch.isin(centre, neighbor) & (graph.n_id[neighbor] != graph.n_id[centre])
    edges = where_set(into_root & (y >= 0))
    keys = pair_key(centre[edges], y[edges])
    _, group, sizes = keys.unique(return_inverse=True, return_counts=True)
    most = reduce_by(centre[edges], sizes[group], len(graph.n_id), "amax")
    return edges[sizes[group] < most[centre[edges]]]


def _new_mlp(like: Tensor, inputs: int, outputs: int) -> State:
    network = {}
    for name, (rows, columns) in {"first": (HIDDEN, inputs), "last": (outputs, HIDDEN)}.items():
        bound = max(columns, 1) ** -0.5
        network[f"{name}_weight"] = like.new_empty(rows, columns).uniform_(-bound, bound)
        network[f"{name}_bias"] = like.new_zeros(rows)
    return {name: weight.requires_grad_() for name, weight in network.items()}


def _step(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()
