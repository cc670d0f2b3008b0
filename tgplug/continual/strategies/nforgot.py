"""N-ForGOT's Eq. 9 as a strategy, with the paper's head or with a rebalanced one."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from tgplug.continual.inference import When, reading
from tgplug.continual.losses.ltdo import CACHE_SIZE, LTDOLoss, evenly_spaced, subtree_features
from tgplug.continual.losses.ticr import (
    CONNECTIVITY,
    TEMPERATURE,
    boundary_loss,
    connectivity_loss,
    merge_prototypes,
)
from tgplug.continual.strategies.analytic import (
    Analytic,
    RunningSums,
    ridge_logits,
    solve_standardised,
)
from tgplug.continual.strategies.finetune import Batch, Finetune, Penalty, Student, teacher_outputs
from tgplug.continual.strategy import Count, CountOrZero, NonNegative, Positive, Task
from tgplug.core import HistoryModel, State
from tgplug.graph.ragged import where_set
from tgplug.storage import prefixed, section

DRIFT_ROWS = 8192


@dataclass(frozen=True, kw_only=True)
class NForgot(Finetune):
    """N-ForGOT's Eq. 9: the cross-entropy, plus `alpha` times TICR, plus `beta` times LTDO.

    Args:
        alpha: The weight of TICR. At 0, a module is off and stores nothing.
        beta: The weight of LTDO.
        temperature: See `TICRRegularizer`.
        connectivity: See `TICRRegularizer`.
        estimator: See `LTDOLoss`.
        cache_size: See `LTDOLoss`. The other settings are those of `Finetune`.

    Example:
        >>> NForgot(beta=0).alpha
        1.0
    """

    lr: NonNegative = 3e-4
    alpha: NonNegative = 1.0
    beta: NonNegative = 1.0
    temperature: Positive = TEMPERATURE
    connectivity: NonNegative = CONNECTIVITY
    estimator: Literal["linear", "quadratic"] = "linear"
    cache_size: int = CACHE_SIZE

    def __post_init__(self) -> None:
        super().__post_init__()
        self._ltdo()  # It checks its own settings.

    def penalties(self, student: Student, state: State, task: Task) -> list[Penalty]:
        terms = []
        if self.alpha:
            terms.append(self._ticr_term(student, state, task))
        if self.beta:
            ltdo = self._ltdo().to(task.y.device)
            ltdo.load_state_dict(section("ltdo", state))
            features = partial(subtree_features, student.model)
            terms.append(lambda b: self.beta * ltdo(features(b.nodes, b.t, b.layers)))
        return terms

    def remember(self, student: Student, state: State, task: Task) -> State:
        kept = {}
        if self.alpha:
            z = student.read(task.labels)
            earlier = state.get("ticr/prototypes", z[:0]), state.get("ticr/counts", task.y[:0])
            kept["ticr/prototypes"], kept["ticr/counts"] = merge_prototypes(*earlier, z, task.y)
        if self.beta:
            # In random order, as the next task's batches will be.
            order = torch.randperm(len(task.nodes), device=task.nodes.device)
            sample = task.labels[evenly_spaced(order, self.cache_size)]
            ltdo = self._ltdo()
            with reading(student):
                layers = student.layers(sample.nodes, sample.t)
                ltdo.end_task(subtree_features(student.model, sample.nodes, sample.t, layers))
            kept |= prefixed("ltdo", ltdo.state_dict()) | {"cached_nodes": sample.nodes}
        return kept

    def forget(self, nodes: Tensor, state: State) -> State:
        state = super().forget(nodes, state)
        if "ltdo/cache" not in state:
            return state
        # Before format 3, the cache did not say whose rows it held, so all of them have to go.
        cached = state.get("cached_nodes", nodes[:0])
        others = where_set(~torch.isin(cached, nodes))
        return state | {"ltdo/cache": state["ltdo/cache"][others], "cached_nodes": cached[others]}

    def _ticr_term(self, student: Student, state: State, task: Task) -> Penalty:
        teacher_z, targets = teacher_outputs(student, state, task)
        new = task.y.masked_fill(task.y < task.num_old, -1)
        prototypes = state["ticr/prototypes"]

        def ticr(batch: Batch) -> Tensor:
            rows = batch.rows
            boundaries = boundary_loss(batch.logits, targets[rows], temperature=self.temperature)
            distances = connectivity_loss(batch.layers[-1], teacher_z[rows], new[rows], prototypes)
            return self.alpha * (boundaries + self.connectivity * distances)

        return ticr

    def _ltdo(self) -> LTDOLoss:
        return LTDOLoss(estimator=self.estimator, cache_size=self.cache_size)


@dataclass(frozen=True, kw_only=True)
class Rebalanced(NForgot):
    """Trains the encoder as N-ForGOT does, and predicts with `Analytic`'s head.

    The old classes' sums describe the old encoder. So after each task they are carried along an
    affine map from old features to new ones, fitted on that task's nodes. With `votes` the labels
    are kept anyway, so the head is fitted anew on all of them.

    Args:
        ridge: See `Analytic`.
        hops: See `Analytic`.
        num_neighbors: See `Analytic`. The other settings are those of `NForgot`.

    Example:
        >>> Rebalanced(alpha=0, beta=0).hops
        2
    """

    lr: NonNegative = 1e-3
    ridge: Positive = Analytic.ridge
    hops: CountOrZero = Analytic.hops
    num_neighbors: Count = Analytic.num_neighbors

    def learn(self, model: HistoryModel, state: State, task: Task) -> State:
        analytic = self._analytic()
        earlier = section("training", state)
        probes = task.labels.few(DRIFT_ROWS)
        if earlier and not (old := Student(model, earlier)).has_votes:
            before = old.read(probes, partial(analytic.features, model, state, old.embed))
        trained = super().learn(model, earlier, task)
        new = Student(model, trained)
        state = state or analytic.basis(model, task, new.embed)
        features = partial(analytic.features, model, state, new.embed)
        sums = section("sums", state)
        if new.has_votes:
            task = replace(task, nodes=new.known.nodes, y=new.known.y, t=new.known.t)
            sums = {}
        elif earlier:
            drift = _drift(before, new.read(probes, features), self.ridge)
            sums = RunningSums(**sums).mapped(*drift)._asdict()
        return state | prefixed("training", trained) | analytic.solved(model, features, sums, task)

    def logits(self, model: HistoryModel, state: State, nodes: Tensor, t: When = None) -> Tensor:
        encode = Student(model, section("training", state)).embed
        return ridge_logits(state, self._analytic().features(model, state, encode, nodes, t))

    def forget(self, nodes: Tensor, state: State) -> State:
        return state | prefixed("training", NForgot().forget(nodes, section("training", state)))

    def _analytic(self) -> Analytic:
        return Analytic(
            ridge=self.ridge, hops=self.hops, num_neighbors=self.num_neighbors, structure=False
        )


def _drift(before: Tensor, after: Tensor, ridge: float) -> tuple[Tensor, Tensor, Tensor]:
    """`weight`, `bias` and the residual covariance of `after ≈ before @ weight + bias`."""
    centre = before.mean(dim=0)
    move = after - before
    x = before - centre
    y = move - move.mean(dim=0)
    size = len(before)
    change = solve_standardised(x.T @ x / size, x.T @ y / size, centre, ridge)
    residual = y - x @ change
    weight = change + torch.eye(len(change), dtype=change.dtype, device=change.device)
    return weight, move.mean(dim=0) - centre @ change, residual.T @ residual / size
