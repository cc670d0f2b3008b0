"""A ridge head over fixed features, which keeps no label (the idea of ACIL and RanPAC).

It is solved from sums that can be added up in any order.
"""

import math
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, embedding_bag, pad

from tgplug.continual.inference import Read, When, batches, embed, own_inputs, read_rows, reading
from tgplug.continual.strategies.evidence import lacks_features
from tgplug.continual.strategy import BuiltInStrategy, Count, CountOrZero, Positive, Task
from tgplug.continual.votes import Neighborhood, activity, place_in_graph
from tgplug.core import HistoryModel, State
from tgplug.errors import ModelError
from tgplug.graph.dedup import unique_pairs
from tgplug.storage import prefixed, section

WIDEST = 1024
SKETCH_COLUMNS = 2048
SKETCH_HOPS = 4
SKETCH_WIDTH = 64
WAVES = 12
TIMED_ROWS = 128
ROWS_AT_ONCE = 2048


@dataclass(frozen=True, kw_only=True)
class Analytic(BuiltInStrategy):
    """Ridge regression from running sums, equal to one fit on all tasks. It keeps no label.

    It leaves the model's weights alone. Inputs over 1,024 wide are projected down at random.

    Args:
        ridge: The penalty, on standardised features.
        hops: How far away the neighbours' mean inputs are taken.
        num_neighbors: Newest events per node and hop in those means.
        encoder: Whether the model's embedding is among the features.
        balance: Whether every class counts equally, however few nodes it has.
        structure: Whether a node's place in the graph and its times are among the features. By
            default they are if the inputs say next to nothing of the first task's labels.

    Raises:
        SettingError: If a setting is out of range.

    Example:
        >>> Analytic(ridge=1.0, balance=False).hops
        2
    """

    ridge: Positive = 0.3
    hops: CountOrZero = 2
    num_neighbors: Count = 20
    encoder: bool = True
    balance: bool = True
    structure: bool | None = None

    def learn(self, model: HistoryModel, state: State, task: Task) -> State:
        encode = partial(embed, model)
        state = state or self.basis(model, task, encode)
        features = partial(self.features, model, state, encode)
        return state | self.solved(model, features, section("sums", state), task)

    def logits(self, model: HistoryModel, state: State, nodes: Tensor, t: When = None) -> Tensor:
        return ridge_logits(state, self.features(model, state, partial(embed, model), nodes, t))

    def basis(self, model: HistoryModel, task: Task, encode: Read) -> State:
        """What the first task settles about the features, so that all later sums can be added."""
        first = task.labels[:1]
        basis = {}
        with reading(model):
            samples = {"inputs": own_inputs(model, first.nodes, first.t)}
            samples |= {"embedding": encode(first.nodes, first.t)} if self.encoder else {}
        for name, rows in samples.items():
            if rows.size(1) > WIDEST:
                basis[name] = rows.new_empty(rows.size(1), WIDEST).normal_(std=WIDEST**-0.5)
        if self.structure or (self.structure is None and self.hops and lacks_features(model, task)):
            times = model.history["t"]
            span = float(model.clock.gap(times[-1], times[0])) if len(times) else 0
            cycles = torch.logspace(-1.5, 0.7, WAVES, dtype=torch.float64, device=model.device)
            basis["frequencies"] = 2 * math.pi * cycles / (span or 1)
        return prefixed("head/basis", basis)

    def features(
        self, model: HistoryModel, state: State, encode: Read, nodes: Tensor, t: When
    ) -> Tensor:
        """[B, F] in float64: the subtree's means, the embedding, and perhaps the structure."""
        basis = section("head/basis", state)

        def narrow(name: str, read: Read) -> Read:
            return (lambda *rows: read(*rows) @ basis[name]) if name in basis else read

        inputs = narrow("inputs", partial(own_inputs, model))
        parts = [neighborhood_means(model, inputs, nodes, t, self.hops, self.num_neighbors)]
        if self.encoder:
            parts.append(narrow("embedding", encode)(nodes, t))
        if "frequencies" in basis:
            around = Neighborhood(model.history, nodes, t, hops=SKETCH_HOPS, width=SKETCH_WIDTH)
            times = activity(around, model.clock)[:, :2, None]
            angles = (times * basis["frequencies"]).flatten(1)
            parts += [place_in_graph(around, SKETCH_COLUMNS), angles.cos(), angles.sin()]
        return torch.cat([part.double() for part in parts], dim=1)

    def solved(self, model: HistoryModel, features: Read, earlier: State, task: Task) -> State:
        """The sums once the task's `features` have joined the `earlier` ones, and their head."""
        blocks = (task.labels[i : i + ROWS_AT_ONCE] for i in range(0, len(task.y), ROWS_AT_ONCE))
        parts = (RunningSums.of(features(b.nodes, b.t), b.y, task.num_classes) for b in blocks)
        with reading(model):
            first = RunningSums(**earlier) if earlier else next(parts)
            sums = reduce(RunningSums.plus, parts, first)
        if not sums.gram.isfinite().all():
            raise ModelError("The model gives NaN or infinite embeddings. Check its weights.")
        weight, bias = sums.solve(self.ridge, balance=self.balance)
        check = (task.val_labels or task.labels)[:ROWS_AT_ONCE]
        scores = read_rows(model, features, check.nodes, check.t) @ weight + bias
        head = {"weight": weight, "bias": bias, "sharpness": _sharpness(scores, check.y)}
        return prefixed("head", head) | prefixed("sums", sums._asdict())


def ridge_logits(state: State, features: Tensor) -> Tensor:
    return (features @ state["head/weight"] + state["head/bias"]) * state["head/sharpness"]


def _sharpness(scores: Tensor, y: Tensor) -> Tensor:
    """The factor under which a softmax of `scores` [B, C] best fits `y`; it changes no ranking."""
    factors = torch.logspace(0, 3, 49, dtype=scores.dtype, device=scores.device)
    # Platt's smoothing, without which a few rows that are all right would ask for certainty.
    doubt = 1 / (len(y) + 2)
    losses = [cross_entropy(factor * scores, y, label_smoothing=doubt) for factor in factors]
    return factors[torch.stack(losses).argmin()].clone()


def neighborhood_means(
    model: HistoryModel, inputs: Read, nodes: Tensor, t: When, hops: int, size: int
) -> Tensor:
    """[B, (hops + 1) F]: each node's input, its neighbours' mean input, their mean's mean, ...

    This is the subtree's structure with no weights in it, so it keeps its meaning from task to
    task. A node with no events counts as its own neighbour.
    """
    if not hops:
        return read_rows(model, inputs, nodes, t)
    if t is not None and len(nodes) > TIMED_ROWS:  # Rows of different times share no neighbours.
        parts = batches(nodes, t, TIMED_ROWS)
        return torch.cat([neighborhood_means(model, inputs, *part, hops, size) for part in parts])
    own = inputs(nodes, t)
    found = model.history.neighbors(nodes, t, size)
    weights = found.mask.to(own.dtype)
    weights[:, 0] = 1
    reached = found.n_id.where(found.mask, nodes.unsqueeze(1))
    if t is None:
        distinct, row = reached.unique(return_inverse=True)
    else:
        distinct, t, row = unique_pairs(reached.flatten(), t.repeat_interleave(size))
    deeper = neighborhood_means(model, inputs, distinct, t, hops - 1, size)
    shares = weights / weights.sum(dim=1, keepdim=True)
    means = embedding_bag(row.view_as(reached), deeper, mode="sum", per_sample_weights=shares)
    return torch.cat([own, means], dim=1)


class RunningSums(NamedTuple):
    """All that ridge regression needs to know of the rows it has seen, in float64."""

    counts: Tensor
    """[C], the rows of each class."""
    sums: Tensor
    """[C, F], their sum."""
    gram: Tensor
    """[F, F], XᵀX over all classes."""

    @staticmethod
    def of(features: Tensor, y: Tensor, num_classes: int) -> "RunningSums":
        rows = features.double()
        sums = rows.new_zeros(num_classes, rows.size(1)).index_add(0, y, rows)
        return RunningSums(y.bincount(minlength=num_classes).double(), sums, rows.T @ rows)

    def plus(self, later: "RunningSums") -> "RunningSums":
        """`later` may have more classes."""
        added = len(later.counts) - len(self.counts)
        return RunningSums(
            pad(self.counts, (0, added)) + later.counts,
            pad(self.sums, (0, 0, 0, added)) + later.sums,
            self.gram + later.gram,
        )

    def drifted(self, before: Tensor, after: Tensor, ridge: float) -> "RunningSums":
        """The sums once all rows have moved as some did from `before` to `after` [N, F].

        The move is taken to be an affine map, plus independent noise like that map's residuals.
        """
        centre = before.mean(dim=0)
        move = after - before
        x = before - centre
        y = move - move.mean(dim=0)
        change = _solve_standardised(x.T @ x / len(x), x.T @ y / len(x), centre, ridge)
        residual = y - x @ change
        weight = change + torch.eye(len(change), dtype=change.dtype, device=change.device)
        bias = move.mean(dim=0) - centre @ change
        sums = self.sums @ weight
        cross = torch.outer(sums.sum(dim=0), bias)
        gram = weight.T @ self.gram @ weight + cross + cross.T
        gram = gram + self.counts.sum() * (torch.outer(bias, bias) + residual.T @ residual / len(x))
        return RunningSums(self.counts, sums + torch.outer(self.counts, bias), gram)

    def solve(self, ridge: float, *, balance: bool) -> tuple[Tensor, Tensor]:
        """`weight` [F, C] and `bias` [C] with the least mean squared error plus `ridge` ‖weight‖².

        The penalty is on standardised features, so their units do not matter. With `balance`,
        every class's mean counts equally, however many rows it had; the scatter around the means
        stays pooled, which is what lets one Gram matrix serve classes that come back.
        """
        size = self.counts.sum()
        seen = self.counts > 0
        means = self.sums / self.counts.clamp(min=1).unsqueeze(1)
        share = seen.double() / seen.sum() if balance else self.counts / size
        centre = share @ means
        cross = (means - centre).T * share
        covariance = (self.gram - self.sums.T @ means) / size + cross @ (means - centre)
        weight = _solve_standardised(covariance, cross, centre, ridge)
        return weight, share - centre @ weight


def _solve_standardised(covariance: Tensor, cross: Tensor, centre: Tensor, ridge: float) -> Tensor:
    """`(covariance + ridge * its diagonal)⁻¹ cross`, with no weight on a constant feature."""
    variance = covariance.diagonal()
    # What rounding leaves of a constant's variance follows the constant's size.
    varies = variance > 1e-12 * centre.square()
    scale = torch.where(varies, variance.rsqrt(), 0).unsqueeze(1)
    penalised = scale * covariance * scale.T
    penalised.diagonal().add_(ridge)
    return scale * torch.linalg.solve(penalised, scale * cross)
