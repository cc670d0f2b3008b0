"""The PAC-Bayes term of Eq. 2, for isotropic Gaussians around the weights."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

DELTA = 0.05


def kl_divergence(offsets: Iterable[Tensor], sigma: float) -> Tensor:
    """‖θ − θ_global‖² / 2σ², from the `offsets` θ − θ_global of each tensor."""
    norms = torch.stack([torch.linalg.vector_norm(offset) for offset in offsets])
    return norms.square().sum() / (2 * sigma**2)


def pac_bayes_term(kl: Tensor, events: int) -> Tensor:
    """√((KL + log(n / δ)) / (2n − 1)) for n `events`."""
    return ((kl + math.log(events / DELTA)) / (2 * events - 1)).sqrt()


def pull(offsets: Iterable[Tensor], sigma: float, events: int) -> Tensor:
    """The scalar c for which the term's gradient is c · (θ − θ_global)."""
    term = pac_bayes_term(kl_divergence(offsets, sigma), events)
    return 1 / (2 * term * (2 * events - 1) * sigma**2)
