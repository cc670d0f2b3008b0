"""Compares two sets of weights on events that neither was just trained on."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tgplug._common import mode, seeded
from tgplug.adapters import HistoryModel
from tgplug.graph import Events
from tgplug.online.batches import Queries, Span
from tgplug.online.objective import Objective
from tgplug.online.window import Window

_SHARE, _MOST = 20, 128
_LEAST_QUERIES = 3
# A loss this many times larger needs no statistics, so it counts even for one source.
_GROSS = 3.0
_TOLERANCE, _STANDARD_ERRORS = 0.2, 2.0


class Marks(NamedTuple):
    """Per held-out source [B] of one period."""

    loss: Tensor
    reciprocal_rank: Tensor


def held_out(period: Events) -> int:
    """How many of a period's newest events the guard keeps from training."""
    least = min(max(len(period) // 4, len(period) > 1), 16)
    return min(max(len(period) // _SHARE, least), _MOST)


@torch.no_grad()
def examine(
    model: HistoryModel, window: Window, periods: Sequence[Events], objective: Objective
) -> list[Marks]:
    """Score each period's held-out events as served, newest first. Ends at the oldest's start.

    The older periods matter: on a corrupt newest period, a wrecked model is no worse than a good.
    """
    marks = []
    for _, period in zip(window.go_back(model), reversed(periods), strict=True):
        newest = period[len(period) - held_out(period) :]
        queries = Queries(Span.whole(newest), model.read_times(None, 1))
        if not len(queries):
            continue
        batch = queries.batch(torch.arange(len(queries), device=model.device))
        # The same negatives for both sets of weights.
        with seeded(model.device, "guard", model.history.total), mode(model, training=False):
            own, log_p = objective.log_probabilities(model.score, batch)
        rank = (log_p[batch.row] >= own.unsqueeze(1)).sum(1).clamp(min=1)
        marks.append(Marks(batch.mean_per_query(-own), batch.mean_per_query(1 / rank)))
    return marks


def divergence(losses: Sequence[float], destinations: int) -> str | None:
    """Why training itself went wrong, if it did. A wreck can be right on a few events by luck."""
    guessing = math.log(destinations)
    if losses[-1] > _GROSS * (max(losses[0], guessing) + 1):
        return f"the training loss rose from {losses[0]:.3g} to {losses[-1]:.3g}"
    return None


def objection(served: Sequence[Marks], trained: Sequence[Marks]) -> str | None:
    """Why the `trained` weights are clearly worse than the `served` ones, if they are."""
    for old, new in zip(served, trained, strict=True):
        if not new.loss.isfinite().all():
            return "the trained weights give scores that are not finite"
        if new.loss.mean() > _GROSS * (old.loss.mean() + 1):
            return f"the loss on held-out events rose to {new.loss.mean():.3g}"
        for name, before, after, worse in (
            ("loss", old.loss, new.loss, 1),
            ("mean reciprocal rank", old.reciprocal_rank, new.reciprocal_rank, -1),
        ):
            if _clearly(worse * (after - before), scale=before.mean()):
                change = f"from {before.mean():.3g} to {after.mean():.3g}"
                return f"the {name} on held-out events went {change}"
    return None


def _clearly(harm: Tensor, scale: Tensor) -> bool:
    """Whether the paired differences `harm` [B] are both large and more than noise."""
    if len(harm) < _LEAST_QUERIES:
        return False
    noise = _STANDARD_ERRORS * harm.double().std() / len(harm) ** 0.5
    return bool(harm.mean() > _TOLERANCE * scale and harm.mean() > noise)
