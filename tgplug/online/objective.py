"""The link loss L of Eq. 2: Eq. 7, or a softmax over shared negatives."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from tgplug.graph.ragged import reduce_by, where_set
from tgplug.online.settings import Settings

Scorer = Callable[[Tensor, Tensor, Tensor], Tensor]


class Batch(NamedTuple):
    """B queries `src` at `t` [B or 1], and their P true links, each from `src[row]` to `dst`."""

    src: Tensor
    t: Tensor
    row: Tensor
    dst: Tensor
    kept: Tensor
    """[P]: false for a link that the reducer skips. It is then neither a target nor a negative."""

    def mean_per_query(self, values: Tensor) -> Tensor:
        """The mean [B] of `values` [P] over each query's kept links."""
        total = reduce_by(self.row, values.where(self.kept, 0), len(self.src), "sum")
        return total / reduce_by(self.row, self.kept.long(), len(self.src), "sum")


@dataclass(frozen=True)
class Objective:
    settings: Settings
    destinations: Tensor
    """All known destinations. Negatives come from here, not from the ids of a batch."""

    def __call__(self, score: Scorer, batch: Batch) -> Tensor:
        if self.settings.loss == "bce":
            return self._one_negative(score, batch)
        return batch.mean_per_query(-self.log_probabilities(score, batch)[0]).mean()

    def log_probabilities(self, score: Scorer, batch: Batch) -> tuple[Tensor, Tensor]:
        """Under a softmax over all destinations: of the true links [P], of the sample [B, C]."""
        total, wanted = len(self.destinations), self.settings.negatives
        drawn = self.destinations if total <= wanted else self._draw(wanted)
        candidates, column = torch.cat([batch.dst, drawn]).unique(return_inverse=True)
        column = column[: len(batch.dst)]
        logits = score(batch.src, candidates.expand(len(batch.src), -1), batch.t)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if total > wanted:
            # The batch's own destinations are here for certain; a drawn one stands for many.
            chance = -math.expm1(wanted * math.log1p(-1 / total))
            logits = logits + logits.new_full(candidates.shape, -math.log(chance)).index_fill(
                0, column, 0
            )
        if len(skipped := where_set(~batch.kept)):
            cells = batch.row[skipped], column[skipped]
            logits = logits.index_put(cells, logits.new_full((), -1e9))
        log_p = logits.log_softmax(dim=1)
        return log_p[batch.row, column], log_p

    def _one_negative(self, score: Scorer, batch: Batch) -> Tensor:
        kept = where_set(batch.kept)
        row, dst = batch.row[kept], batch.dst[kept]
        t = batch.t.expand(len(batch.src))[row]
        logits = score(batch.src[row], torch.stack([dst, self._draw(len(dst))], dim=1), t)
        return (softplus(-logits[:, 0]) + softplus(logits[:, 1])).mean()

    def _draw(self, count: int) -> Tensor:
        pool = self.destinations
        return pool[torch.randint(len(pool), (count,), device=pool.device)]
