"""Scores the model and two simple rules on events that none of them has seen."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from tgplug.core import HistoryModel, State
from tgplug.deployment.base import ids_of
from tgplug.deployment.folder import compared
from tgplug.evaluation.online import CUTOFFS, rank_sources
from tgplug.graph import Events
from tgplug.graph.events import split_periods
from tgplug.graph.ragged import Grid, find, positions, sort_by
from tgplug.models.heuristics import DECAY_PER_PERIOD, last_links
from tgplug.online import OnlineMetaWrapper
from tgplug.online.serving import Ranker
from tgplug.online.train.loop import MaskedEvents
from tgplug.online.update.arrival import Arrival, as_sent

_POPULARITY_PERIODS = 30
_POPULARITY_EVENTS = 1_000_000
# A sample of the sources keeps scoring about as cheap as learning.
_MOST_PAIRS = 12_500_000
_LEAST_SOURCES = 100
_MOST_SOURCES = 2000
_MOST_TYPES = 12
_METRICS = ("recall@20", "ndcg@20")


def score_before(online: OnlineMetaWrapper, arrival: Arrival) -> dict[str, Any]:
    """The figures of a log entry. A destination that could not be offered yet is a miss."""
    model = online.history_model
    past = model.history.events
    events = arrival.events
    if len(past):  # The model has seen what followed a late or a corrected event.
        t = as_sent(events).t
        events = events[t > past.t[-1] if len(arrival.replaced) else t >= past.t[-1]]
    targets = events[MaskedEvents.whole(events).kept]
    catalogue = online.ranker.catalogue()
    if not len(past) or not len(targets) or not len(catalogue):
        return {"before": {}}
    sources = targets.src.unique()
    most = min(max(_MOST_PAIRS // len(catalogue), _LEAST_SOURCES), _MOST_SOURCES)
    generator = torch.Generator().manual_seed(model.history.total)
    some = torch.randperm(len(sources), generator=generator, device="cpu")[:most]
    targets = targets[torch.isin(targets.src, sources[some.to(sources.device)])]
    visitors = _recent_visitors(past[-_POPULARITY_EVENTS:], model.num_nodes)
    shortlist = _shortlist(model, targets, catalogue, visitors)
    scores = {"model": rank_sources(online.ranker, targets, catalogue)}
    for name in ("recency", "popularity"):
        rule = _Rule(model, visitors, own_first=name == "recency")
        scores[name] = rank_sources(Ranker(rule), targets, shortlist)
    figures = compared(_only(scores, slice(None))) | {"sources": len(sources)}
    if "edge_type" in scores["model"] and (names := ids_of(online).edge_types):
        kinds = scores["model"]["edge_type"]
        common = [kind for kind, _ in Counter(kinds.tolist()).most_common(_MOST_TYPES)]
        figures["by_type"] = {names[k]: compared(_only(scores, kinds == k)) for k in common}
    return figures


def _only(scores: dict[str, State], cases: Tensor | slice) -> dict[str, State]:
    return {name: {key: one[key][cases] for key in _METRICS} for name, one in scores.items()}


def _shortlist(model: HistoryModel, targets: Events, catalogue: Tensor, visitors: Tensor) -> Tensor:
    """The part of `catalogue` outside which nothing can change a rule's ranks up to the cutoff."""
    sources, links = targets.src.unique(return_counts=True)
    popular = visitors[catalogue].topk(min(max(CUTOFFS) + int(links.max()), len(catalogue))).indices
    own = model.history.other_end(model.history.index().newest(sources, None, None)[1])
    listed = torch.cat([catalogue[popular], own, targets.dst]).unique()
    return listed[find(catalogue, listed)[1]]


class _Rule(HistoryModel):
    """Ranks as `Popularity` or `Recency` does now, but from the history that `model` has indexed.

    Those two keep a history of their own, which would have to be built anew for each update.
    """

    def __init__(self, model: HistoryModel, visitors: Tensor, *, own_first: bool) -> None:
        super().__init__(len(visitors), like=visitors)
        self.history = model.history
        self.query_attributes = model.query_attributes  # So that both get the same queries.
        self._level = -1 / (1 + visitors)
        self._own_first = own_first

    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor, **query: Tensor) -> Tensor:
        scores = self._level[dst].repeat(len(src), 1)
        if self._own_first:
            grid = Grid(dst, self.num_nodes, distinct=True)
            times = self.history["t"]
            cells, e_id = last_links(self.history, src, grid, t)
            scores.view(-1).index_copy_(0, cells, (times[e_id] - times[0]).double())
        return scores


def _recent_visitors(past: Events, num_nodes: int) -> Tensor:
    """[N] each destination's distinct sources per period, summed with `Popularity`'s decay."""
    total = past.t.new_zeros(num_nodes, dtype=torch.float64)
    for period in filter(len, split_periods(past, min(_POPULARITY_PERIODS, len(past)))):
        weight = torch.ones_like(period.dst) if period.weight is None else period.weight
        wanted = weight > 0
        dst = period.dst[wanted]
        weight = weight[wanted].double()
        pairs, order = sort_by(period.src[wanted] * num_nodes + dst, positions(dst))
        first = order[pairs.diff(prepend=pairs[:1] - 1) > 0]
        total.mul_(DECAY_PER_PERIOD).index_add_(0, dst[first], weight[first])
    return total
