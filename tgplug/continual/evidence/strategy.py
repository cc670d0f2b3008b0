"""The default strategy: keep the labels, and weigh all that the graph says about a node.

The experts score each class from groups of features, and the combiner weighs those scores and the
votes of the labels nearby.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tgplug._common import require_number
from tgplug.continual.evidence.combiner import Signals, combine, fit_combiner
from tgplug.continual.evidence.experts import WIDEST, expert_scores, fit_expert, main_directions
from tgplug.continual.evidence.features import activity, inputs, vote_columns, vote_signals
from tgplug.continual.inference import When, batches, reading
from tgplug.continual.labels import KnownLabels
from tgplug.continual.strategy import BuiltInStrategy, Count, CountOrZero, NonNegative, Switch, Task
from tgplug.continual.votes import Neighborhood, VoteCounter
from tgplug.core import HistoryModel, State
from tgplug.core.callbacks import Callbacks
from tgplug.errors import SettingError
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
    encoder: Switch = True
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
            found = inputs(model, around, state, embeds=self._embeds(model, known))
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
            found = inputs(model, around, {}, embeds=self._embeds(model, labels))
            return {name: x[0] for name, x in found.items() if x and x[0].size(1) > WIDEST}

        samples = wide(labels[:1]) and wide(labels[:ROWS_TO_NARROW])
        return {f"head/directions/{k}": main_directions(x.nan_to_num()) for k, x in samples.items()}

    def _embeds(self, model: HistoryModel, labels: KnownLabels) -> bool:
        # A memory holds only the present, which would tell a label of the past its future.
        return self.encoder and (labels.t is None or model.looks_back)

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
