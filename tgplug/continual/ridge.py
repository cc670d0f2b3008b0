"""Ridge regression on one-hot labels, from sums that can be added up in any order."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class RunningSums(NamedTuple):
    """All that ridge regression needs to know of the rows it has seen, in float64."""

    counts: Tensor
    """[C], the rows of each class."""
    sums: Tensor
    """[C, F], their sum."""
    gram: Tensor
    """[F, F], XᵀX over all classes."""

    @staticmethod
    def of(features: Tensor, y: Tensor, num_classes: int) -> RunningSums:
        rows = features.double()
        sums = rows.new_zeros(num_classes, rows.size(1)).index_add(0, y, rows)
        return RunningSums(y.bincount(minlength=num_classes).double(), sums, rows.T @ rows)

    def plus(self, later: RunningSums) -> RunningSums:
        """`later` may have more classes."""
        added = len(later.counts) - len(self.counts)
        return RunningSums(
            pad(self.counts, (0, added)) + later.counts,
            pad(self.sums, (0, 0, 0, added)) + later.sums,
            self.gram + later.gram,
        )

    def mapped(self, weight: Tensor, bias: Tensor, noise: Tensor) -> RunningSums:
        """The sums of `rows @ weight + bias`, plus independent noise of covariance `noise`."""
        sums = self.sums @ weight
        size = self.counts.sum()
        cross = torch.outer(sums.sum(dim=0), bias)
        gram = weight.T @ self.gram @ weight + cross + cross.T
        gram = gram + size * (torch.outer(bias, bias) + noise)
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
        weight = solve_standardised(covariance, cross, centre, ridge)
        return weight, share - centre @ weight


def solve_standardised(covariance: Tensor, cross: Tensor, centre: Tensor, ridge: float) -> Tensor:
    """`(covariance + ridge * its diagonal)⁻¹ cross`, with no weight on a constant feature."""
    variance = covariance.diagonal()
    # What rounding leaves of a constant's variance follows the constant's size.
    varies = variance > 1e-12 * centre.square()
    scale = torch.where(varies, variance.rsqrt(), 0).unsqueeze(1)
    penalised = scale * covariance * scale.T
    penalised.diagonal().add_(ridge)
    return scale * torch.linalg.solve(penalised, scale * cross)
