"""Ranks all destinations for one period, from the state at its start.

A source is asked once for each type of its events, whatever the model. Ties and NaN never
favour the target.
"""

import torch
from torch import Tensor

from tgplug._distributed import is_mine, summed
from tgplug.graph import Events
from tgplug.graph.ragged import find, pair_key, rank_in_group, reduce_by, running_sum, where_set
from tgplug.online import OnlineMetaWrapper
from tgplug.online.serving import Ranker
from tgplug.online.train.loop import Batch, MaskedEvents, Queries

CUTOFFS = (5, 10, 20)


def rank_period(
    online: OnlineMetaWrapper, period: Events, past: Events, destinations: Tensor
) -> dict[str, float]:
    """Metrics per source active in `period`, over its distinct destinations, averaged.

    `destinations` is sorted and holds all of the period's. `past` defines repeats and degrees.
    """
    rank, links = rank_links(online.ranker, period, destinations)
    past = past.to(rank.device)
    repeat = torch.isin(pair_key(links.src[links.row], links.dst), pair_key(past.src, past.dst))
    degree = torch.bincount(past.nodes, minlength=period.num_nodes)[links.src]
    quartile = (4 * degree.argsort(stable=True).argsort() // max(len(degree), 1))[links.row]
    groups = {"repeat/": repeat, "novel/": ~repeat}
    groups |= {f"q{q + 1}/": quartile == q for q in range(4)}
    tables = [("", k, torch.ones_like(repeat)) for k in CUTOFFS]
    means: dict[str, Tensor] = {}
    for prefix, k, mask in tables + [(name, max(CUTOFFS), mask) for name, mask in groups.items()]:
        recall, ndcg = recall_and_ndcg(rank[mask], links.row[mask], k)
        means |= {f"{prefix}recall@{k}": recall.mean(), f"{prefix}ndcg@{k}": ndcg.mean()}
    return dict(zip(means, torch.stack(list(means.values())).tolist(), strict=True))


def rank_sources(ranker: Ranker, period: Events, destinations: Tensor) -> dict[str, Tensor]:
    """`recall@20` and `ndcg@20` [S] of each query with a target in `period`, and its attributes."""
    rank, links = rank_links(ranker, period, destinations)
    recall, ndcg = recall_and_ndcg(rank, links.row, 20)
    return {"recall@20": recall, "ndcg@20": ndcg, **links.attributes}


def rank_links(ranker: Ranker, period: Events, destinations: Tensor) -> tuple[Tensor, Batch]:
    """The ranks [P] of the period's distinct links with a weight above 0, and those links.

    A link to anything but the `destinations` ranks behind every cutoff.
    """
    model = ranker.model
    period = period.to(model.device)
    destinations = destinations.to(model.device)
    targets = period[MaskedEvents.whole(period).kept]
    now = model.read_times(None, 1)
    queries = Queries(
        MaskedEvents.whole(targets), now, sorted({"edge_type", *model.query_attributes})
    )
    links = queries.batch(torch.arange(len(queries), device=model.device))
    column, is_listed = find(destinations, links.dst)
    listed = where_set(is_listed)
    rank = torch.zeros_like(links.row)
    starts = [*torch.searchsorted(listed, queries.first).tolist(), len(listed)]

    def note_ranks(rows: slice, scores: Tensor) -> None:
        own = listed[starts[rows.start] : starts[rows.start + len(scores)]]
        rank[own] = target_ranks(scores, links.row[own] - rows.start, column[own], max(CUTOFFS))

    query = {k: v for k, v in links.attributes.items() if k in model.query_attributes}
    ranker.each_block(note_ranks, links.src, destinations, now, query, is_mine)
    return summed(rank).where(is_listed, max(CUTOFFS) + 1), links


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
    place = own.nan_to_num(-torch.inf).argsort(descending=True).argsort()
    targets_ahead = torch.empty_like(row)
    targets_ahead[pair_key(row, place).argsort()] = rank_in_group(row)
    return (1 + misses_ahead + targets_ahead).masked_fill(own.isnan(), depth + 1)


def recall_and_ndcg(ranks: Tensor, row: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Recall@k and NDCG@k [S] of each source that has a target among `ranks` [P]."""
    _, source, count = row.unique(return_inverse=True, return_counts=True)
    hit = (ranks <= k).double()
    gain = reduce_by(source, hit / (ranks + 1).double().log2(), len(count), "sum")
    ideal = running_sum(1 / torch.arange(2, k + 2, device=row.device).double().log2())
    recall = reduce_by(source, hit, len(count), "sum") / count
    return recall, gain / ideal[count.clamp(max=k) - 1]
