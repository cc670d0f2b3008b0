"""A veto on an update's weights, from a few events that they were not trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tgplug._common import require_number
from tgplug.graph import Events
from tgplug.online.train.objective import Objective
from tgplug.online.update.window import Window

_SHARE, _MOST = 20, 128
_LEAST_QUERIES = 3
GROSS = 3.0
"""A loss this many times larger needs no statistics, so it counts even for one source."""


class HoldoutMetrics(NamedTuple):
    """How one set of weights did on one period's held-out events.

    Attributes:
        loss: The softmax loss of each source [B].
        reciprocal_rank: The mean of 1 / rank over each source's destinations [B]. For a model
            from `from_step`, they are its own loss and metric.
    """

    loss: Tensor
    reciprocal_rank: Tensor


@dataclass(frozen=True, kw_only=True)
class Guard:
    """Rejects an update that is clearly worse on the newest events, which it did not train on.

    Subclass it, or pass any function with the signature of `__call__`, for a rule of your own.

    Args:
        tolerance: The share by which the loss may rise, or the reciprocal rank fall.
        standard_errors: How far beyond the noise a change must be to count.

    Example:
        >>> import torch
        >>> served = HoldoutMetrics(torch.ones(4), torch.ones(4))
        >>> Guard()([served], [served._replace(loss=served.loss * 2)])
        'the loss on held-out events went from 1 to 2'
    """

    tolerance: float = 0.2
    standard_errors: float = 2.0

    def __post_init__(self) -> None:
        require_number("tolerance", self.tolerance, zero=True)
        require_number("standard_errors", self.standard_errors, zero=True)

    def __call__(
        self, served: Sequence[HoldoutMetrics], trained: Sequence[HoldoutMetrics]
    ) -> str | None:
        """Why the `trained` weights are rejected, or `None`. One entry a period, newest first."""
        for old, new in zip(served, trained, strict=True):
            if not new.loss.isfinite().all():
                return "the trained weights give scores that are not finite"
            if new.loss.mean() > GROSS * (old.loss.mean().abs() + 1):
                return f"the loss on held-out events rose to {new.loss.mean():.3g}"
            for name, before, after, worse in (
                ("loss", old.loss, new.loss, 1),
                ("mean reciprocal rank", old.reciprocal_rank, new.reciprocal_rank, -1),
            ):
                if self._is_clear(worse * (after - before), scale=before.mean().abs()):
                    change = f"from {before.mean():.3g} to {after.mean():.3g}"
                    return f"the {name} on held-out events went {change}"
        return None

    def _is_clear(self, harm: Tensor, scale: Tensor) -> bool:
        """Whether the paired differences `harm` [B] are both large and more than noise."""
        if len(harm) < _LEAST_QUERIES:
            return False
        noise = self.standard_errors * harm.double().std() / len(harm) ** 0.5
        return bool(harm.mean() > self.tolerance * scale and harm.mean() > noise)


def held_out(events: int) -> int:
    """How many of a period's `events`, the newest, are kept from training."""
    least = min(max(events // 4, events > 1), 16)
    return min(max(events // _SHARE, least), _MOST)


def evaluate_held_out(
    objective: Objective, window: Window, periods: Sequence[Events]
) -> list[HoldoutMetrics]:
    """Score each period's held-out events as served, newest first. Ends at the oldest's start.

    The older periods matter: on a corrupt newest period, a wrecked model is no worse than a good.
    """
    model, found = objective.model, []
    for period, start in zip(periods[::-1], [None, *window.snapshots[::-1]], strict=True):
        if start is not None:
            model.restore(start)
        if (marks := objective.held_out(period, held_out(len(period)))) is not None:
            found.append(marks)
    if not found:
        return []
    # The rule branches on many small comparisons, so they move to the host in one copy.
    on_host = torch.cat(found, dim=1).cpu().split([rows.size(1) for rows in found], dim=1)
    return [HoldoutMetrics(*rows) for rows in on_host]
