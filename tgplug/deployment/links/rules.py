"""Scores the model and two simple rules on events that none of them has seen."""

from typing import Any

import torch
from torch import Tensor

from tgplug.core import HistoryModel
from tgplug.deployment.monitoring import compared
from tgplug.evaluation.ranking import rank_sources
from tgplug.graph import Events
from tgplug.graph.events import split_periods
from tgplug.graph.grid import Grid
from tgplug.graph.ragged import pair_key, reduce_by
from tgplug.models.heuristics import DECAY_PER_PERIOD, last_links
from tgplug.online import OnlineMetaWrapper
from tgplug.online.serving import Ranker
from tgplug.online.train.loop import MaskedEvents
from tgplug.online.update.arrival import Arrival, as_sent

_POPULARITY_PERIODS = 30
# Against a large catalogue, a sample of the sources keeps scoring about as cheap as learning.
_MOST_PAIRS = 100_000_000
_LEAST_SOURCES = 500


def score_before(online: OnlineMetaWrapper, arrival: Arrival) -> dict[str, Any]:
    """The figures of a log entry."""
    model = online.history_model
    past = model.history.events
    events = arrival.events
    if len(past):  # The model has seen what followed a late or a corrected event.
        t = as_sent(events).t
        events = events[t > past.t[-1] if len(arrival.replaced) else t >= past.t[-1]]
    targets = events[MaskedEvents.whole(events).kept]
    if not len(past) or not len(targets):
        return {"before": {}}
    destinations = torch.cat([model.history.index("incoming").nodes(), events.dst]).unique()
    sources = targets.src.unique()
    if len(sources) > (most := max(_MOST_PAIRS // len(destinations), _LEAST_SOURCES)):
        generator = torch.Generator().manual_seed(0)
        some = torch.randperm(len(sources), generator=generator, device="cpu")[:most]
        targets = targets[torch.isin(targets.src, sources[some.to(sources.device)])]
    visitors = _recent_visitors(past, max(model.num_nodes, events.num_nodes))
    rankers = {
        "model": online.ranker,
        "recency": Ranker(_Rule(model, visitors, own_first=True)),
        "popularity": Ranker(_Rule(model, visitors, own_first=False)),
    }
    return compared(
        {name: rank_sources(one, targets, destinations) for name, one in rankers.items()}
    )


class _Rule(HistoryModel):
    """Ranks as `Popularity` or `Recency` does now, but from the history that `model` has indexed.

    Those two keep a history of their own, which would have to be built anew for each update.
    """

    def __init__(self, model: HistoryModel, visitors: Tensor, *, own_first: bool) -> None:
        super().__init__(len(visitors), like=visitors)
        self.history = model.history
        self._level = -1 / (1 + visitors)
        self._own_first = own_first

    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        scores = self._level[dst].expand(len(src), -1).clone(memory_format=torch.contiguous_format)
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
        pairs, pair = pair_key(period.src[wanted], dst).unique(return_inverse=True)
        first = reduce_by(pair, torch.arange(len(pair), device=pair.device), len(pairs), "amin")
        visitors = torch.zeros_like(total).index_add_(0, dst[first], weight[first])
        total = total * DECAY_PER_PERIOD + visitors
    return total
