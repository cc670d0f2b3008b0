"""Ridge regression on one group of features, which also says how it would do on unseen rows."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tgplug._common import seeded
from tgplug.continual.inference import own_inputs, reading
from tgplug.continual.labels import KnownLabels
from tgplug.continual.strategy import Task
from tgplug.core import HistoryModel, State
from tgplug.errors import ModelError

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
