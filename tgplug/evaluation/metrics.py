"""Ranking metrics. Ties and NaN never favour the target."""

import torch
from torch import Tensor

from tgplug.graph.ragged import pair_key, rank_in_group, reduce_by


def target_ranks(scores: Tensor, row: Tensor, column: Tensor, depth: int) -> Tensor:
    """The rank [P], from 1, of each target (`row`, `column`) in `scores` [B, C]; `row` is sorted.

    A target comes after every other candidate with its score, and a NaN target after all. Ranks
    are exact up to `depth`; a worse one is only known to be larger.
    """
    own = scores[row, column]
    others = scores.nan_to_num(torch.inf, torch.inf, -torch.inf)
    others[row, column] = -torch.inf
    best = others.topk(min(depth, scores.size(1)), dim=1).values
    misses = scores.size(1) - torch.bincount(row, minlength=len(scores))
    misses_ahead = torch.minimum((best[row] >= own.unsqueeze(1)).sum(1), misses[row])
    place = torch.empty_like(row)
    place[own.nan_to_num(-torch.inf).argsort(descending=True)] = torch.arange(
        len(row), device=row.device
    )
    targets_ahead = torch.empty_like(row)
    targets_ahead[pair_key(row, place).argsort()] = rank_in_group(row)
    return (1 + misses_ahead + targets_ahead).masked_fill(own.isnan(), depth + 1)


def recall_and_ndcg(ranks: Tensor, row: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Recall@k and NDCG@k [S] of each source that has a target among `ranks` [P]."""
    _, source, count = row.unique(return_inverse=True, return_counts=True)
    hit = (ranks <= k).double()
    gain = reduce_by(source, hit / (ranks + 1).double().log2(), len(count), "sum")
    ideal = (1 / torch.arange(2, k + 2, device=row.device).double().log2()).cumsum(0)
    recall = reduce_by(source, hit, len(count), "sum") / count
    return recall, gain / ideal[count.clamp(max=k) - 1]
