"""What goes with what over whole histories: a linear item-to-item model of low rank.

EASE keeps a weight for each pair of items, and solves for all of them after each change. Nearly all
that it knows lies in the first singular vectors of who has had what, which cost a bounded time to
find. A source's own new events count at once. The vectors follow whenever the history has grown by
about a tenth, so they are a function of the history and need no state.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from tgplug._common import making_state
from tgplug.core.history_model import kept, kept_each
from tgplug.graph import History
from tgplug.graph.arrays import library, linear
from tgplug.graph.ragged import find, gather, pair_key, sum_by
from tgplug.models.prior.partners import Partners
from tgplug.models.prior.signals import Moment

_RANK = 32
_EVENTS = 1 << 18
_ITEMS = 4096
_ROUNDS = 3
_KEPT_BITS = 4
_GAIN = 50.0
# Busy sources and popular items count for less, by this power of their degree.
_DAMPING = -0.25


OfCells = Callable[[Partners, Tensor, Tensor], Tensor]
"""A signal [M] for M pairs, given their rows [M] and their candidates' places [M]."""


class Vectors(NamedTuple):
    """Those of the H commonest destinations. A last one of zeros stands for all others."""

    items: Tensor
    """[H], sorted."""
    in_past: Tensor
    """[H + 1, _RANK]"""
    as_candidate: Tensor
    """[H + 1, _RANK]"""

    def places(self, nodes: Tensor) -> Tensor:
        place, is_common = find(self.items, nodes)
        return library(nodes).where(is_common, place, len(self.items))


class Affinity(NamedTuple):
    """How well candidates, which have these `places` among the vectors, go with a source's past."""

    vectors: Vectors
    places: Tensor

    def __call__(self, partners: Partners, row: Tensor, at: Tensor) -> Tensor:
        xp = library(row)
        had = gather(self.vectors.in_past, self.vectors.places(partners.node))
        had *= (partners.sent > 0)[:, None]
        taste = sum_by(partners.row, had.T, len(partners.src)).T
        scores = linear(_GAIN * taste, self.vectors.as_candidate)
        scores = gather(scores.ravel(), row * scores.shape[1] + gather(self.places, at))
        return xp.copysign(xp.log1p(abs(scores)), scores)


class Factors:
    """Finds the `Vectors` of one history, and keeps the last."""

    def __init__(self) -> None:
        self._last: tuple[tuple[int, int], Vectors] | None = None

    def prepare(self, moment: Moment, dst: Tensor) -> OfCells:
        """For the candidates `dst` [B or 1, K]."""
        bounds = [len(moment.history)] if moment.cut is None else moment.bound.tolist()
        ends = list(map(_rounded, bounds))
        dst = dst.expand(max(len(dst), len(moment.bound)), -1)
        distinct = sorted(set(ends))
        parts = [self._prepare(moment.history, end, dst) for end in distinct]
        if len(parts) == 1:
            return parts[0]
        part_of_row = torch.searchsorted(dst.new_tensor(distinct), dst.new_tensor(ends))

        def by_row(partners: Partners, row: Tensor, at: Tensor) -> Tensor:
            each = torch.stack([part(partners, row, at) for part in parts])
            return each.gather(0, part_of_row[row][None])[0]

        return by_row

    def _prepare(self, history: History, end: int, dst: Tensor) -> Any:
        vectors = Vectors(*kept_each("factors", 3, partial(self._vectors, history, end)))
        return Affinity(vectors, kept("places", partial(vectors.places, dst.flatten())))

    def _vectors(self, history: History, end: int) -> Vectors:
        last = self._last
        if last is None or last[0] != (history.revision, end):
            events = history.events[max(end - _EVENTS, 0) : end]
            pairs = pair_key(events.src, events.dst)
            pairs = pairs if events.weight is None else pairs[events.weight > 0]
            arrays = _factorised(pairs.cpu().numpy().tobytes())
            with making_state():
                vectors = Vectors(*(torch.tensor(one, device=history.device) for one in arrays))
            self._last = last = (history.revision, end), vectors
        return last[1]


def _rounded(bound: int) -> int:
    """The length of the history, at most `bound`, at which the vectors were last found."""
    step = min(1 << max(bound.bit_length() - _KEPT_BITS, 0), _EVENTS >> _KEPT_BITS)
    return bound // step * step


@lru_cache(maxsize=32)  # Each epoch and each update pass the same points of the history again.
def _factorised(pair_keys: bytes) -> tuple[np.ndarray, ...]:
    pairs = np.unique(np.frombuffer(pair_keys, np.int64))
    items, column, degree = np.unique(pairs & 0xFFFFFFFF, return_inverse=True, return_counts=True)
    if len(items) <= _RANK:
        return items[:0], *np.zeros((2, 1, _RANK), np.float32)
    _, row, activity = np.unique(pairs >> 32, return_inverse=True, return_counts=True)
    common = np.sort(np.argsort(-degree, kind="stable")[:_ITEMS])
    item_weight = (degree + 1).astype(np.float32) ** _DAMPING
    source_weight = (activity + 1).astype(np.float32) ** _DAMPING
    visits = sparse.csr_array((item_weight[column] * source_weight[row], (row, column)))[:, common]
    # NumPy promises that this generator's numbers never change.
    basis = np.random.RandomState(0).standard_normal((len(common), _RANK)).astype(np.float32)
    for _ in range(_ROUNDS):
        basis = np.linalg.qr(visits.T @ (visits @ basis))[0]
    projected = visits @ basis
    strength, rotation = np.linalg.eigh(projected.T @ projected)
    basis = basis @ rotation
    strength = strength.clip(min=0)
    shrunk = basis * strength / (strength + strength[0] + 1e-3 * strength[-1])  # As a ridge would.
    weight = item_weight[common, None]
    return items[common], *np.pad([shrunk * weight, basis / weight], ((0, 0), (0, 1), (0, 0)))
