"""Unbiased estimates of the squared maximum mean discrepancy between two samples.

The kernel is the mean of five Gaussians `exp(-‖a - b‖² / γ)`, with `γ` from a quarter to four
times one bandwidth. No square root is taken, so an estimate may be negative.
"""

import itertools

import torch
from torch import Tensor

from tgplug._common import require_number
from tgplug.errors import EventError

MEDIAN_ROWS = 256
# Work goes in blocks that stay in the processor's cache.
BLOCK_ROWS = 512


def linear_mmd(x: Tensor, y: Tensor, *, bandwidth: float | None = None) -> Tensor:
    """N-ForGOT's Definition 3: rows `2i` and `2i + 1` of `x` meet the same two rows of `y`.

    The rows must be in random order; the longer sample's surplus is not used.

    Args:
        x: `[m, D]`.
        y: `[n, D]`.
        bandwidth: By default the median of the squared distances used, with no gradient.

    Returns:
        A scalar, zero if either sample has fewer than two rows.

    Example:
        >>> x = torch.linspace(0, 1, 8).unsqueeze(1)
        >>> bool(linear_mmd(x, x + 5) > linear_mmd(x, x))
        True
    """
    x, y = _samples(x, y, bandwidth)
    pairs = min(len(x), len(y)) // 2
    if not pairs:
        return x[:0].sum()
    blocks = (s[: 2 * pairs].unflatten(0, (pairs, 2)).split(BLOCK_ROWS) for s in (x, y))
    distances = torch.cat([_pair_distances(*block) for block in zip(*blocks, strict=True)], dim=1)
    same, across = _kernel(distances, bandwidth or _median(distances)).sum(dim=(1, 2))
    return (same - across) / pairs


def quadratic_mmd(x: Tensor, y: Tensor, *, bandwidth: float | None = None) -> Tensor:
    """N-ForGOT's Definition 5, over all pairs of rows: less noise, in quadratic time.

    Args:
        x: `[m, D]`.
        y: `[n, D]`.
        bandwidth: By default the median squared distance between rows (up to 256 of each
            sample), with no gradient.

    Returns:
        A scalar, zero if either sample has fewer than two rows.

    Example:
        >>> x = torch.linspace(0, 1, 8).unsqueeze(1)
        >>> bool(quadratic_mmd(x, x + 5) > quadratic_mmd(x, x))
        True
    """
    x, y = _samples(x, y, bandwidth)
    if min(len(x), len(y)) < 2:
        return x[:0].sum()
    # Distances come from a matrix product, which loses digits far from the origin.
    centre = x.detach().mean(dim=0)
    x = x - centre
    y = y - centre
    few = torch.cat([s.detach()[:: -(-len(s) // MEDIAN_ROWS)] for s in (x, y)])
    gamma = bandwidth or _median(torch.pdist(few).square())

    def total(a: Tensor, b: Tensor) -> Tensor:
        tiles = itertools.product(a.split(BLOCK_ROWS), b.split(BLOCK_ROWS))
        return torch.stack([_kernel(_squared_distances(*t), gamma).sum() for t in tiles]).sum()

    # A row's kernel with itself is 1, and takes no part.
    within = [(total(s, s) - len(s)) / (len(s) * (len(s) - 1)) for s in (x, y)]
    return within[0] + within[1] - 2 * total(x, y) / (len(x) * len(y))


def _pair_distances(x: Tensor, y: Tensor) -> Tensor:
    """[2, P, 2] from pairs [P, 2, D]: the two distances within a sample, then the two across."""
    within = torch.cat([_squared_norm(sample.diff(dim=1)) for sample in (x, y)], dim=1)
    return torch.stack([within, _squared_norm(x - y.flip(1))])


def _kernel(squared_distances: Tensor, bandwidth: Tensor | float) -> Tensor:
    # Halving γ squares a Gaussian, so one exponential serves all five.
    total = term = torch.exp(squared_distances / (-4 * bandwidth))
    for _ in range(4):
        term = term * term
        total = total + term
    return total / 5


def _median(squared_distances: Tensor) -> Tensor:
    """The median of the distances above zero, so that repeated rows cannot make it zero."""
    values = squared_distances.detach()
    return values.masked_fill(values == 0, torch.nan).nanmedian().nan_to_num(1.0)


def _squared_norm(rows: Tensor) -> Tensor:
    return (rows * rows).sum(dim=-1)


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        norms = _squared_norm(a)[:, None] + _squared_norm(b)
        return torch.addmm(norms, a, b.T, alpha=-2).clamp_min(0)


def _samples(x: Tensor, y: Tensor, bandwidth: float | None) -> tuple[Tensor, Tensor]:
    if bandwidth is not None:
        require_number("bandwidth", bandwidth)
    if x.dim() != 2 or y.dim() != 2 or x.size(1) != y.size(1):
        raise EventError(
            f"The samples must be [m, D] and [n, D], not {list(x.shape)} and {list(y.shape)}."
        )
    dtype = torch.promote_types(torch.promote_types(x.dtype, y.dtype), torch.float32)
    return x.to(dtype), y.to(dtype)
