"""The default strategy: keep the labels, and weigh all that the graph says about a node.

Experts, which are ridge regressions, score each class from groups of features. The combiner, a
small network, weighs those scores and the votes of the labels nearby. All classes share it, so rare
ones gain.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from tgplug._common import require_number, seeded
from tgplug.continual.inference import When, batches, embeddings, node_features, own_inputs, reading
from tgplug.continual.labels import KnownLabels
from tgplug.continual.strategy import BuiltInStrategy, Count, CountOrZero, NonNegative, Task
from tgplug.continual.votes import Neighborhood, Tally, VoteCounter, activity
from tgplug.core import HistoryModel, State, StepReport
from tgplug.core.callbacks import Callbacks
from tgplug.core.features import NodeFeatures
from tgplug.errors import ModelError, SettingError
from tgplug.graph.ragged import where_set
from tgplug.storage import prefixed, section

# These bound time and memory, however many labels and classes there are.
FITTED_LABELS = 40_000
COMBINER_PAIRS = 2**20
COMBINER_LABELS = 1000
HELD_OUT = 2000
ROWS_AT_ONCE = 1024
PAIRS_AT_ONCE = 2**17
ROWS_TO_NARROW = 4096
COMBINER = "head/mixer"  # Its name in checkpoints.
# What each piece of evidence is taken to be worth until labels say otherwise.
FIRST_GUESS = {"own past": 1.5, "hop 1": 1.5, "hop 2": 1.0, "own": 1.0, "nearby": 1.0}

CLASSES_AS_FEATURES = 96
EVENT_KINDS = 8

# The experts' ridge penalties to choose from.
PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
# A group with no more columns than this is a table of quantities, whose effects need not be linear.
FEW_COLUMNS = 16
KNOTS = 12
RANDOM_FEATURES = 128
# Wider inputs are projected onto this many principal components.
WIDEST = 384
FEWEST_TO_JUDGE = 50
MOST_TO_JUDGE = 2000
# The share of the labels' variance that inputs must explain to count as features.
INFORMATIVE = 0.1

# The combiner's size and training.
HIDDEN = 32
STEPS = 400
LR = 0.02
PAIRS_A_STEP = 8192
# The variance, before any label, of a weight of the linear part and of the hidden layer.
LINEAR_VARIANCE = 1.0
HIDDEN_VARIANCE = 0.1


class Signals(NamedTuple):
    """What the combiner weighs, for B nodes."""

    evidence: Tensor
    """[B, C, K] for each class."""
    context: Tensor
    """[B, G] of the node as a whole, such as how many voted."""
    names: tuple[str, ...]
    """What each of the K pieces of evidence is."""

    def rows(self, rows: Tensor | slice) -> "Signals":
        return Signals(self.evidence[rows], self.context[rows], self.names)

    def with_scores(self, scores: dict[str, Tensor]) -> "Signals":
        """Joined by the experts' `scores` [B, C], on the scale of the other evidence."""
        added = 3 * torch.stack(list(scores.values()), dim=2).clamp(-1, 2)
        evidence = torch.cat([self.evidence, added], dim=2)
        return Signals(evidence, self.context, (*self.names, *scores))


Reading = Iterator[tuple[State, Signals]]
"""Each expert's features [B, F], and the votes, for a bounded number of nodes at a time."""


@dataclass(frozen=True, kw_only=True)
class Evidence(BuiltInStrategy):
    """Weighs a node's features, its events and the known labels around it. The default.

    It keeps the labels that it is given and fits its head anew on all of them, so it cannot
    forget. It leaves the model's weights alone. No node sees its own label or a validation label.

    Args:
        ridge: The penalty of the ridge regressions. By default each chooses its own.
        hops: How far away labels count. Features count up to two hops away.
        num_neighbors: Events followed from a node. Of more, an even sample is.
        encoder: Whether the model's embedding is among the evidence.
        balance: From 0 or `False`, for the most nodes right, to 1 or `True`, for the best mean
            over classes. A class's probability is divided by its share to this power.

    Raises:
        SettingError: If a setting is out of range.

    Example:
        >>> import tgplug
        >>> graph = tgplug.datasets.synthetic_open_graph(num_tasks=1)
        >>> model = tgplug.models.build_model("tgat", graph.events, x=graph.x)
        >>> learner = tgplug.ContinualClassifier(model, strategy=Evidence(balance=True))
        >>> report = learner.learn_task(range(600), graph.y, graph.events)
        >>> report.accuracy > report.vote > report.majority
        True
    """

    ridge: float | None = None
    hops: CountOrZero = 4
    num_neighbors: Count = 64
    encoder: bool = True
    balance: NonNegative = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ridge is not None:
            require_number("ridge", self.ridge)
        if self.balance > 1:
            raise SettingError(f"balance must be from 0 to 1, not {self.balance}.")

    def learn(self, model: HistoryModel, state: State, task: Task) -> State:
        known = task.labels.after(KnownLabels.from_state(state)).distinct()
        counts = known.y.bincount(minlength=task.num_classes)
        fitted = _sample(known, counts)
        state = known.to_state() | {"head/counts": counts}
        with reading(model):
            state |= self._directions(model, fitted)
            read = self._read(model, state, fitted.nodes, fitted.t)
            experts, signals = self._fit_experts(read, fitted.y, task.num_classes)
        y = fitted.y[: len(signals.context)]
        drawn = fitted.y.bincount(minlength=len(counts))
        guess = signals.context.new_tensor([FIRST_GUESS.get(name, 0) for name in signals.names])
        fit = partial(fit_combiner, signals, y, offset=drawn.log(), guess=guess)
        # With its own label hidden, the only node of a class would teach that evidence misleads.
        usable = where_set(counts[y] > 1)
        state |= experts | prefixed(COMBINER, fit(usable, callbacks=task.callbacks))
        if not len(task.val_y) and len(held := _held_out(y, drawn / counts.clamp(min=1))):
            trial = fit(usable[~torch.isin(usable, held)], callbacks=Callbacks())
            logits = combine(trial, signals.rows(held)) + self._prior(counts)
            state |= fitted[held].to_state("held_out/") | {"held_out/logits": logits}
        return state

    def logits(self, model: HistoryModel, state: State, nodes: Tensor, t: When = None) -> Tensor:
        head = section("head", state)
        parts = []
        for features, signals in self._read(model, state, nodes, t):
            scores = {name: expert_scores(section(name, head), x) for name, x in features.items()}
            parts.append(combine(section(COMBINER, state), signals.with_scores(scores)))
        return torch.cat(parts) + self._prior(head["counts"])

    def _read(self, model: HistoryModel, state: State, nodes: Tensor, t: When) -> Reading:
        known = KnownLabels.from_state(state)
        counts = state["head/counts"]
        timed = known.t is not None
        t = known.now(model.history.now()) if timed and t is None else t
        for rows in batches(nodes, t, min(ROWS_AT_ONCE, PAIRS_AT_ONCE // len(counts) + 1)):
            around = Neighborhood(model.history, *rows, hops=self.hops, width=self.num_neighbors)
            tallies = VoteCounter(around, known, len(counts)).all_tallies()
            found = {
                name: [_narrowed(x, state.get(f"head/directions/{name}")) for x in blocks]
                for name, blocks in self._inputs(model, around, known).items()
            }
            nothing = counts.new_zeros(len(around.roots), 0, dtype=torch.float32)
            parts = [*found["features"], *found["embedding"]] or [nothing]
            features = {"own": parts[0], "nearby": torch.cat(parts, 1) if parts[1:] else nothing}
            if self.hops:
                features["habits"] = activity(around, model.clock)
                features["events"] = found["events"][0]
                features["votes"] = vote_columns(tallies, counts, timed=timed)
            yield features, vote_signals(around, tallies, counts)

    def _directions(self, model: HistoryModel, labels: KnownLabels) -> State:
        """A projection for each kind of input that is wider than `WIDEST`."""
        hops = min(self.hops, 1)

        def wide(some: KnownLabels) -> State:
            around = Neighborhood(model.history, some.nodes, some.t, hops=hops, width=8)
            found = self._inputs(model, around, labels)
            return {name: x[0] for name, x in found.items() if x and x[0].size(1) > WIDEST}

        samples = wide(labels[:1]) and wide(labels[:ROWS_TO_NARROW])
        return {f"head/directions/{k}": main_directions(x.nan_to_num()) for k, x in samples.items()}

    def _inputs(
        self, model: HistoryModel, around: Neighborhood, labels: KnownLabels
    ) -> dict[str, list[Tensor]]:
        """The blocks of columns [B, F] whose width is the user's choice."""
        table = node_features(model)
        # A memory holds only the present, which would tell a label of the past its future.
        embeds = self.encoder and (labels.t is None or model.looks_back)
        return {
            "features": [] if table is None else _neighbor_means(around, table),
            "embedding": [embeddings(model, around.roots, around.t).float()] if embeds else [],
            "events": [_event_features(around)] if self.hops else [],
        }

    def _prior(self, counts: Tensor) -> Tensor:
        return ((1 - self.balance) * counts.log()).where(counts > 0, -torch.inf)

    def _fit_experts(self, read: Reading, y: Tensor, classes: int) -> tuple[State, Signals]:
        """The experts, and the first nodes' signals, with scores that never saw their labels."""
        scored = min(len(y), max(COMBINER_PAIRS // classes, COMBINER_LABELS))
        groups: dict[str, list[Tensor]] = {}
        parts: list[Signals] = []
        for features, signals in read:
            for name, rows in features.items():
                groups.setdefault(name, []).append(rows)
            if (room := scored - sum(len(each.context) for each in parts)) > 0:
                parts.append(signals.rows(slice(room)))
        experts = State()
        scores = State()
        for name in list(groups):
            expert, scores[name] = fit_expert(
                torch.cat(groups.pop(name)), y, classes, ridge=self.ridge, scored=scored
            )
            experts |= prefixed(f"head/{name}", expert)
        evidence, context, names = zip(*parts, strict=True)
        signals = Signals(torch.cat(evidence), torch.cat(context), names[0])
        return experts, signals.with_scores(scores)


def _sample(known: KnownLabels, counts: Tensor) -> KnownLabels:
    """Up to about `FITTED_LABELS` in random order. Only the largest classes lose any."""
    sizes = counts.sort().values
    smaller = sizes.cumsum(0) - sizes
    rest = torch.arange(len(sizes), 0, -1, device=sizes.device)
    cap = ((FITTED_LABELS - smaller) / rest).max()
    order = torch.randperm(len(known), device=counts.device)
    return known[order[torch.rand(len(known), device=cap.device) < cap / counts[known.y[order]]]]


def _held_out(y: Tensor, sampled: Tensor) -> Tensor:
    """Up to a fifth of the rows of `y`, as if from all labels. `sampled` [C] were drawn."""
    rate = sampled[y]
    rows = where_set(torch.rand(len(y), device=y.device) < rate.min() / rate)
    return rows[: min(len(y) // 5, HELD_OUT)]


def _narrowed(rows: Tensor, directions: Tensor | None) -> Tensor:
    return rows if directions is None or len(directions) != rows.size(1) else rows @ directions


def vote_columns(tallies: dict[str, Tally], counts: Tensor, *, timed: bool) -> Tensor:
    """The large classes' votes side by side, from which any class may learn its company."""
    large = counts.argsort(descending=True, stable=True)[:CLASSES_AS_FEATURES]
    shares = {name: tally.shares()[:, large] for name, tally in tallies.items()}
    parts = [shares["in"], shares["out"], shares["hop 1"].sqrt()]
    parts += [shares["hop 2"], shares["hop 2"].sqrt()] if "hop 2" in shares else []
    parts += [shares["own past"]] if timed else []
    return torch.cat(parts, dim=1)


def vote_signals(around: Neighborhood, tallies: dict[str, Tally], counts: Tensor) -> Signals:
    """Each vote as shares, and as the logarithm of how far it lifts a class above its size."""
    prior = ((counts + 0.5) / counts.sum()).float()
    evidence = {"size": (prior.log() / 3 + 1).expand(len(around.roots), -1)}
    context = [around.hops[0].degree.unsqueeze(1).float()]
    for name, tally in tallies.items():
        shares = tally.shares()
        voters = tally.voters()
        evidence[f"{name}, share"] = shares
        evidence[name] = ((shares * voters / prior + 1) / (voters + 1)).log() / 3
        context.append(voters)
    pieces = torch.stack(list(evidence.values()), dim=2)
    return Signals(pieces, torch.cat(context, dim=1).log1p() / 3, tuple(evidence))


def _event_features(around: Neighborhood) -> Tensor:
    """[B, 3F]: the means over the root's outgoing events, its incoming ones, and its newest."""
    first = around.hops[1]
    events = around.history.events
    parts = []
    inward = first.entry & 1
    sides = [first._replace(weight=first.weight * side) for side in (1 - inward, inward)]
    for walks in (*sides, around.newest(1)):
        e_id = walks.entry >> 1
        columns = [events.msg, *(values for _, values in sorted(events.attributes.items()))]
        parts += [around.mean(walks, _numbers(values[e_id])) for values in columns]
    return torch.cat(parts, dim=1)


def _numbers(values: Tensor) -> Tensor:
    """[E, F] of one attribute. A single integer names a kind of event."""
    if values.dim() == 1 and not values.is_floating_point():
        return one_hot(values.long() % EVENT_KINDS, EVENT_KINDS).float()
    return values.reshape(len(values), values.shape[1:].numel()).float()


def _neighbor_means(around: Neighborhood, table: NodeFeatures) -> list[Tensor]:
    """The mean input [B, F] at no hop, one and two. A hop that reaches no node repeats the last."""
    means = [table(around.roots)]
    for walks in around.hops[1:3]:
        reached = around.total(walks.row, walks.weight).unsqueeze(1) > 0
        means.append(around.mean(walks, table.weight, walks.node).where(reached, means[-1]))
    return [mean.float() for mean in means]


def fit_expert(
    features: Tensor, y: Tensor, num_classes: int, *, ridge: float | None, scored: int
) -> tuple[State, Tensor]:
    """The weights for `features` [N, F], and scores [scored, C] of the first rows.

    Each row's scores come from a fit to all the other rows, which ridge regression gives in closed
    form. They also choose the penalty, unless `ridge` does.
    """
    if not features.isfinite().all():
        raise ModelError("The model gives NaN or infinite embeddings. Check its weights.")
    size, width = features.shape
    state = {"width": y.new_tensor(width)}
    if width <= FEW_COLUMNS:
        places = torch.linspace(0, size - 1, KNOTS + 1, device=y.device).round().long()
        state["knots"] = features.double().sort(dim=0).values[places]
        state["turns"] = y.new_empty(width + 1, RANDOM_FEATURES, dtype=torch.float32).normal_()
    x = _expanded(state, features)
    spread, mean = torch.std_mean(x, dim=0, correction=0)
    scale = torch.where(spread > 1e-5 * mean.abs(), 1 / spread, 0)
    x = (x - mean).mul_(scale)
    values, vectors = torch.linalg.eigh((x.T @ x).double())
    values = values.clamp(min=0).float()
    vectors = vectors.float()
    cross = vectors.T @ x.new_zeros(num_classes, x.size(1)).index_add_(0, y, x).T
    targets = one_hot(y[:scored], num_classes) - y.bincount(minlength=num_classes) / size
    turned = x[:scored] @ vectors
    squares = turned.square()

    def fitted(penalty: float) -> tuple[Tensor, Tensor]:
        shrink = 1 / (values + penalty * size).unsqueeze(1)
        leverage = squares @ shrink + 1 / size
        weight = cross * shrink
        return weight, (turned @ weight - leverage * targets) / (1 - leverage).clamp(min=1e-4)

    if ridge is None:
        errors = torch.stack([(fitted(p)[1] - targets).square().sum() for p in PENALTIES])
        ridge = PENALTIES[int(errors.argmin())]
    weight, scores = fitted(ridge)
    # Leaving a row out also lowers its class's mean, which would give the label away.
    scores = scores + targets / max(size - 1, 1)
    return state | {"mean": mean, "weight": scale.unsqueeze(1) * (vectors @ weight)}, scores


def expert_scores(state: State, features: Tensor) -> Tensor:
    """[B, C] how far `features` [B, F] raise each class's probability above its share."""
    if features.size(1) != int(state["width"]):  # The events have gained features since.
        return state["weight"].new_zeros(len(features), state["weight"].size(1))
    return (_expanded(state, features) - state["mean"]) @ state["weight"]


def _expanded(state: State, features: Tensor) -> Tensor:
    """Ramps between each column's quantiles, then random ReLUs of the columns' ranks.

    Both are bounded, so a value beyond those seen, such as a later time, counts as the largest.
    """
    if "knots" not in state:
        return features.float()
    knots = state["knots"]
    turns = state["turns"]
    ramps = (features.unsqueeze(1) - knots[:-1]) / knots.diff(dim=0).clamp(min=1e-300)
    ramps = ramps.clamp(0, 1).float()
    ranks = (ramps.mean(dim=1) - 0.5) * (12 / max(features.size(1), 1)) ** 0.5
    return torch.cat([ramps.flatten(1), (ranks @ turns[1:] + turns[0] / 2).relu()], dim=1)


def lacks_features(model: HistoryModel, task: Task) -> bool:
    """Whether the inputs say next to nothing of the labels, as fresh ids and random rows do."""
    with seeded(model.device, "features"), reading(model):
        order = torch.randperm(len(task.nodes), device=model.device)
        labels = KnownLabels(task.nodes, task.y)[order].distinct()[:MOST_TO_JUDGE]
        if len(labels) < FEWEST_TO_JUDGE:
            return False
        rows = own_inputs(model, labels.nodes, None).float().nan_to_num()
        rows = rows @ main_directions(rows) if rows.size(1) > WIDEST else rows
        _, scores = fit_expert(rows, labels.y, task.num_classes, ridge=None, scored=len(rows))
    targets = one_hot(labels.y, task.num_classes).float()
    targets = targets - targets.mean(dim=0)
    return bool((scores - targets).square().sum() > (1 - INFORMATIVE) * targets.square().sum() > 0)


def main_directions(rows: Tensor) -> Tensor:
    """[F, at most WIDEST] onto the principal components of the standardised `rows` [N, F]."""
    spread = rows.std(dim=0, correction=0)
    # A column that is nearly always zero, as a rare word's is, would be blown up otherwise.
    scale = 1 / spread.clamp(min=spread.mean()).clamp(min=1e-12)
    directions = torch.pca_lowrank(rows * scale, q=min(WIDEST, len(rows)))[2]
    # Turned at random, since the experts standardise each column and would level the components.
    turn = torch.linalg.qr(directions.new_empty(2 * directions.shape[1:]).normal_())[0]
    return scale.unsqueeze(1) * directions @ turn


def combine(weights: State, signals: Signals) -> Tensor:
    """[B, C] what to add to the logarithm of each class's share."""
    general = signals.context @ weights["context"] + weights["bias"]
    hidden = (signals.evidence @ weights["hidden"] + general.unsqueeze(1)).relu()
    return signals.evidence @ weights["linear"] + hidden @ weights["out"]


def fit_combiner(
    signals: Signals, y: Tensor, rows: Tensor, offset: Tensor, guess: Tensor, callbacks: Callbacks
) -> State:
    """Weights under which `combine` plus `offset` [C] predicts `y` in `rows`.

    They start from the linear weights `guess` [K], and with few rows they stay near it.
    """
    (_, classes, width) = signals.evidence.shape
    general = signals.context.size(1)
    start = {
        "linear": guess,
        "hidden": guess.new_empty(width, HIDDEN).normal_(std=0.5 / width**0.5),
        "context": guess.new_empty(general, HIDDEN).normal_(std=0.5 / general**0.5),
        "bias": guess.new_zeros(HIDDEN),
        "out": guess.new_zeros(HIDDEN),
    }
    if not len(rows) or classes < 2:
        return start
    weights = {name: value.clone().requires_grad_() for name, value in start.items()}
    optimizer = torch.optim.Adam(weights.values(), lr=LR, foreach=True)
    steps = min(STEPS, 40 + len(rows))
    size = min(max(PAIRS_A_STEP // classes, 32), 256, len(rows))
    for step, draws in enumerate(torch.randint(len(rows), (steps, size), device=y.device)):
        batch = rows[draws]
        logits = combine(weights, signals.rows(batch))
        loss = cross_entropy(logits + offset, y[batch])
        optimizer.zero_grad()
        loss.backward()
        for name, weight in weights.items():
            variance = LINEAR_VARIANCE if name == "linear" else HIDDEN_VARIANCE
            assert weight.grad is not None
            weight.grad.add_(weight.detach() - start[name], alpha=1 / (variance * len(rows)))
        optimizer.param_groups[0]["lr"] = LR * (1 - step / steps)
        optimizer.step()
        callbacks.tell("on_step", StepReport(phase="task", step=step, loss=loss.detach()))
    return {name: weight.detach() for name, weight in weights.items()}
