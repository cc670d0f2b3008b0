"""TGB's two protocols: rank each event's destination among its negatives, and node affinities.

Both stream the events through the model in batches.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug._common import Progress, is_mine, mode, require_count, seeded, silent, summed
from tgplug.core import HistoryModel, TemporalModel, with_history
from tgplug.core.history_model import pairs_at_once, query_ids
from tgplug.datasets.kinds import Affinities
from tgplug.datasets.tgb import split_masks
from tgplug.errors import EventError, SettingError
from tgplug.graph.events import Events, as_events, as_ids, checked_rows, split_chunks
from tgplug.graph.ragged import pair_key, spread, where_set
from tgplug.online import OnlineMetaWrapper

_HITS_AT = 10
_NDCG_AT = 10


def tgb_split(events: TemporalData | Events) -> tuple[Events, Events, Events]:
    """TGB's training, validation and test events: cut at the 70% and 85% quantiles of time.

    Args:
        events: All events.

    Returns:
        The three parts, in time order.

    Raises:
        EventError: A part would be empty.

    Example:
        >>> steps = torch.arange(20)
        >>> [len(part) for part in tgb_split(TemporalData(steps, steps + 1, steps))]
        [14, 3, 3]
    """
    events = as_events(events)
    masks = split_masks(events.t.cpu()).values() if len(events) else ()
    if not masks or not all(mask.any() for mask in masks):
        raise EventError("The events have too few distinct times for a 70/15/15 split.")
    train, val, test = (events[mask.to(events.t.device)] for mask in masks)
    return train, val, test


def evaluate_tgb(
    model: TemporalModel | OnlineMetaWrapper,
    events: TemporalData | Events,
    *,
    negatives: Sequence[Any] | None = None,
    destinations: Tensor | None = None,
    batch_size: int = 200,
    update_every: int | None = None,
    progress: Progress = silent,
) -> dict[str, float]:
    """Stream `events` through `model`, which has observed all before them: `mrr` and `hits@10`.

    The figures are those of TGB's `Evaluator`, except that a NaN score ranks last, not first.
    Each event's `edge_type` is passed to a model whose scores depend on it. Afterwards `model` has
    observed `events`.

    Args:
        model: A model, or its wrapper.
        events: The validation or the test events.
        negatives: For each event, its negative destinations. The lists may differ in length.
        destinations: Instead, rank against all of these, except those that the event's source
            has at the same time and with the same `edge_type`.
        batch_size: The history advances after this many events; 1 means after each timestamp.
        update_every: Update the wrapper after this many events. TGB's leaderboard forbids this.
        progress: Called with `(stage, done, total)`.

    Returns:
        `mrr`, the mean reciprocal rank, and `hits@10`, the share of events that rank in the top 10.

    Raises:
        EventError: The events or the negatives do not fit the model, or each other.
        SettingError: The options contradict each other.

    Example:
        >>> from tgplug.models import build_model
        >>> events = TemporalData(*torch.tensor([[0, 0], [1, 1], [10, 20]]))
        >>> model = build_model("edgebank", events)
        >>> model.observe(events[:1])
        >>> evaluate_tgb(model, events[1:], negatives=[[2, 3]])
        {'mrr': 1.0, 'hits@10': 1.0}
    """
    require_count("batch_size", batch_size)
    if (negatives is None) == (destinations is None):
        raise SettingError("Give either negatives or destinations.")
    history_model = _model_to_stream(model, update_every)
    rows = checked_rows(events)
    stream = history_model.validate(rows)
    if not len(stream):
        raise EventError("There are no events to evaluate.")
    listed = None if negatives is None else _Listed(negatives, rows.t, history_model)
    rivals = listed or _All(destinations, stream)
    ranks: list[Tensor] = []
    rows_at_once = max(pairs_at_once(history_model) // max(rivals.width, 1), 1)
    with history_model.transaction(stream.nodes) if update_every is None else nullcontext():
        history_model.grow(max(stream.num_nodes, rivals.num_nodes))
        done = 0
        for period in split_chunks(stream, update_every or len(stream)):
            # An update observes the period itself.
            trial = history_model.transaction(period.nodes, commit=False) if update_every else None
            with trial or nullcontext():
                for block in _blocks(history_model, period, batch_size, rows_at_once):
                    idle = torch.zeros_like(block.t, dtype=torch.float64)
                    mine = is_mine(len(ranks))
                    ranks.append(_ranks(history_model, block, rivals, done) if mine else idle)
                    done += len(block)
                    progress("ranking", done, len(stream))
            if update_every and isinstance(model, OnlineMetaWrapper):
                model.update(period)
    rank = summed(torch.cat(ranks))
    return {"mrr": float((1 / rank).mean()), "hits@10": float((rank <= _HITS_AT).double().mean())}


def _model_to_stream(
    model: TemporalModel | OnlineMetaWrapper, update_every: int | None
) -> HistoryModel:
    if update_every is not None:
        require_count("update_every", update_every)
        if not isinstance(model, OnlineMetaWrapper):
            raise SettingError("update_every needs an OnlineMetaWrapper in place of the model.")
    return model.history_model if isinstance(model, OnlineMetaWrapper) else with_history(model)


def _read_scores(model: HistoryModel, src: Tensor, dst: Tensor, t: Any, **query: Tensor) -> Tensor:
    """Scores [B, C] of the candidates `dst` [B or 1, C], in eval mode."""
    with torch.no_grad(), mode(model, training=False), seeded(model.device, "read"):
        return model.score(src, dst.expand(len(src), -1), t, **query)


def _blocks(model: HistoryModel, events: Events, batch_size: int, rows: int) -> Iterator[Events]:
    """Up to `rows` events to score next. Advances `model` through all of them."""
    # A model that looks back hides each event's future by itself, so timestamps can share a block.
    ahead = batch_size == 1 and model.looks_back
    if ahead:
        model.append(events)
    for chunk in [events] if ahead else split_chunks(events, batch_size):
        yield from (chunk[first : first + rows] for first in range(0, len(chunk), rows))
        if not ahead:
            model.append(chunk)


class _Listed:
    """Each event's own negatives."""

    def __init__(self, negatives: Sequence[Any], t: Tensor, model: HistoryModel) -> None:
        if len(negatives) != len(t):
            raise EventError(
                f"`negatives` has {len(negatives)} rows, but there are {len(t)} events."
            )
        self._negatives = negatives
        self._order = t.argsort(stable=True).cpu()
        self._device = model.device
        self._id_limit = model.id_limit
        self.num_nodes = 0
        self.width = max(map(len, negatives))

    def of(self, events: Events, first: int) -> tuple[Tensor, Tensor, Tensor]:
        """Candidates [B or 1, C], each event's own column [B], and its negatives' counts [B, C]."""
        rows = self._order[first : first + len(events)].tolist()
        lists = [torch.as_tensor(self._negatives[row]).long() for row in rows]
        ids = query_ids(torch.cat(lists), "negatives", self._id_limit, self._device)
        sizes = torch.tensor([len(one) for one in lists], device=self._device)
        row, column = spread(torch.ones_like(sizes), sizes)
        is_asked = torch.bincount(torch.cat([events.dst, ids])) > 0
        shared = where_set(is_asked)
        place = is_asked.cumsum(0) - 1
        width = int(sizes.max()) + 1
        if len(shared) <= 2 * width:  # The lists mostly agree, so score their union once.
            candidates = shared[None]
            own = place[events.dst]
            column = place.take(ids)
        else:
            candidates = events.dst.unsqueeze(1).repeat(1, width)
            own = torch.zeros_like(sizes)
            candidates[row, column] = ids
        cells = len(events) * candidates.size(1)
        counts = torch.bincount(row * candidates.size(1) + column, minlength=cells)
        return candidates, own, counts.view(len(events), -1)


class _All:
    """Every destination but those that are true for the event's source, time and type."""

    def __init__(self, destinations: Any, stream: Events) -> None:
        destinations = as_ids(destinations, "destinations").to(stream.dst.device)
        self._ids = torch.cat([destinations, stream.dst]).unique()
        self._is_rival = torch.isin(self._ids, destinations).long()
        self.num_nodes = int(self._ids[-1]) + 1
        self.width = len(self._ids)
        moment = stream.t.unique_consecutive(return_inverse=True)[1]
        if "edge_type" in stream.attributes:
            typed = torch.stack([moment, stream.attributes["edge_type"].long()])
            moment = typed.unique(dim=1, return_inverse=True)[1]
        _, self._group, self._size = pair_key(moment, stream.src).unique(
            return_inverse=True, return_counts=True
        )
        self._start = self._size.cumsum(0) - self._size
        self._true = torch.searchsorted(self._ids, stream.dst[self._group.argsort()])

    def of(self, events: Events, first: int) -> tuple[Tensor, Tensor, Tensor]:
        group = self._group[first : first + len(events)]
        row, place = spread(self._start[group], self._size[group])
        counts = self._is_rival.repeat(len(events), 1)
        counts[row, self._true[place]] = 0
        return self._ids[None], torch.searchsorted(self._ids, events.dst.contiguous()), counts


def _ranks(model: HistoryModel, events: Events, rivals: _Listed | _All, first: int) -> Tensor:
    """Ranks [B] from 1, with ties at their mean rank."""
    candidates, own, counts = rivals.of(events, first)
    query = events.picked(model.query_attributes)
    scores = _read_scores(model, events.src, candidates, events.t, **query)
    target = scores.gather(1, own.unsqueeze(1))
    ahead = 2 * ~(scores <= target) + (scores == target)
    return 1 + (ahead * counts).sum(1).double() / 2


def evaluate_affinity(
    model: TemporalModel | OnlineMetaWrapper,
    events: TemporalData | Events,
    labels: Iterable[Affinities],
    *,
    update_every: int | None = None,
    progress: Progress = silent,
) -> dict[str, float]:
    """Stream `events` through `model`, and take its link scores as affinities at each label's time.

    The model is asked after it has observed the events before that time. Afterwards it has
    observed all of `events`.

    Args:
        model: A model, or its wrapper, that has observed everything before `events`.
        events: The validation or the test events.
        labels: `(t, nodes, y)` in time order, as from `LinkDataset.affinities`. `y` `[n, C]` holds
            the true affinities of `nodes` `[n]` for the nodes `0 .. C - 1`.
        update_every: Update the wrapper after this many events, and before each label time.
        progress: Called with `(stage, done, total)`.

    Returns:
        `ndcg`: the NDCG@10 of TGB's `Evaluator`, averaged over the label times.

    Raises:
        EventError: There are no labels, or the events do not follow the model's history.
        SettingError: `update_every` is given without a wrapper.

    Example:
        >>> from tgplug.models import build_model
        >>> events = TemporalData(*torch.tensor([[2, 2], [1, 0], [10, 20]]))
        >>> labels = [(15, torch.tensor([2]), torch.tensor([[0.0, 1.0]]))]
        >>> evaluate_affinity(build_model("edgebank", events), events, labels)
        {'ndcg': 1.0}
    """
    history_model = _model_to_stream(model, update_every)
    stream = history_model.validate(events)

    def advance(part: Events) -> None:
        for chunk in split_chunks(part, update_every or len(part)):
            if update_every and isinstance(model, OnlineMetaWrapper):
                model.update(chunk)
            else:
                history_model.append(chunk)

    figures = []
    done = 0
    with history_model.transaction(stream.nodes) if update_every is None else nullcontext():
        for t, nodes, y in labels:
            before = int(torch.searchsorted(stream.t.contiguous(), t))
            advance(stream[done:before])
            done = max(done, before)
            among = torch.arange(y.size(1), device=history_model.device)[None]
            parts = nodes.to(among.device).split(max(pairs_at_once(history_model) // y.size(1), 1))
            scores = torch.cat([_read_scores(history_model, part, among, t) for part in parts])
            figures.append(_ndcg(y, scores))
            progress("ranking", done, len(stream))
        if not figures:
            raise EventError("There are no labels to evaluate.")
        advance(stream[done:])
    return {"ndcg": fmean(figures)}


def last_label_ndcg(
    earlier: Iterable[Affinities], labels: Iterable[Affinities], num_nodes: int
) -> float:
    """The `ndcg` of the rule that repeats each node's previous label: TGB's persistent forecast.

    Example:
        >>> node, first, second = torch.tensor([0]), *torch.eye(2)[:, None]
        >>> round(last_label_ndcg([(1, node, first)], [(2, node, first), (3, node, second)], 1), 3)
        0.815
    """
    last = None
    figures = []
    for counts, part in ((False, earlier), (True, labels)):
        for _, nodes, y in part:
            last = y.new_zeros(num_nodes, y.size(1)) if last is None else last
            figures += [_ndcg(y, last[nodes])] if counts else []
            last[nodes] = y
    return fmean(figures)


def _ndcg(y: Tensor, scores: Tensor) -> float:
    from sklearn.metrics import ndcg_score  # Here, since it takes a second to import.

    # As in `evaluate_tgb`, NaN ranks last.
    finite = scores.double().nan_to_num(nan=-1e300, posinf=1e299, neginf=-1e299)
    return float(ndcg_score(y.cpu().numpy(), finite.cpu().numpy(), k=_NDCG_AT))
