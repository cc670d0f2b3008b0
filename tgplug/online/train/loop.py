"""Moves a model through periods, and hands out batches whose answers it has not yet seen.

The batches hold the periods' own events, or also old ones, as in SPMF (Wang et al., SIGIR 2018).
A sampler of negatives draws the false links that each true one is compared with.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tgplug._common import mode, require_count, seeded
from tgplug.core import HistoryModel
from tgplug.core.contract import PARTIAL, State
from tgplug.errors import SettingError
from tgplug.graph import Events, History
from tgplug.graph.events import split_chunks
from tgplug.graph.ragged import numbers, pair_key, reduce_by, split_key, spread, where_set
from tgplug.online.reducer import Reducer
from tgplug.online.settings import Settings

Replay = Callable[[Events, Events, Callable[[Events], Tensor], int], Events]
_PAIRS_AT_ONCE = 4096
# For a model whose cost is by the pair and not by the node.
_PAIR_NEGATIVES = 5
_FEW_DESTINATIONS = 32
_SHARED_NEGATIVES = 16


class MaskedEvents(NamedTuple):
    """Events that are observed together, and the mask of those that count in the loss."""

    events: Events
    kept: Tensor

    @staticmethod
    def whole(events: Events) -> "MaskedEvents":
        """All that are targets at all."""
        if events.weight is None:
            return MaskedEvents(events, torch.ones_like(events.src, dtype=torch.bool))
        return MaskedEvents(events, events.weight > 0)

    def only(self, mask: Tensor) -> "MaskedEvents":
        return MaskedEvents(self.events, self.kept & mask)


class Batch(NamedTuple):
    """B queries `src` at `t` [B or 1], and their P true links, each from `src[row]` to `dst`."""

    src: Tensor
    t: Tensor
    row: Tensor
    dst: Tensor
    weight: Tensor
    """[P]: 0 for a link that is masked. It is then neither a target nor a negative."""
    attributes: Mapping[str, Tensor]
    """[B, ...]: what else each query says, such as the type of link that it asks for."""

    def only(self, links: Tensor) -> "Batch":
        return self._replace(row=self.row[links], dst=self.dst[links], weight=self.weight[links])


class Queries:
    """The kept events, each at its own time; or their sources, all at `now` as when served.

    A source whose events differ in the `attributes` makes one query for each kind.
    """

    links: int
    """How many true links the queries have in all."""

    def __init__(
        self, masked: MaskedEvents, now: Tensor | None, attributes: Sequence[str] = ()
    ) -> None:
        events, kept = masked
        if events.weight is not None:  # A dislike is as much a negative as any other false link.
            wanted = where_set(events.weight > 0)
            events = events[wanted]
            kept = kept[wanted]
        weight = kept.float() if events.weight is None else events.weight * kept
        asked = {name: events.attributes[name] for name in attributes if name in events.attributes}
        if now is None:
            event = where_set(kept)
            self.dst, self.weight, self.t = events.dst[event], weight[event], events.t[event]
            self.first = torch.arange(len(event), device=event.device)
            self.count, self.links = torch.ones_like(event), len(event)
        else:
            query = _query_numbers(events.src, asked)
            pairs, pair = pair_key(query, events.dst).unique(return_inverse=True)
            query, self.dst = split_key(pairs)
            self.weight, self.t = reduce_by(pair, weight, len(pairs), "amax"), now
            first = torch.searchsorted(query, query)
            useful = reduce_by(first, self.weight, len(pairs), "amax") > 0
            size, self.links = numbers(useful.sum(), useful[first].sum())
            self.first = where_set(useful, size)
            self.count = torch.searchsorted(query, query[self.first], right=True) - self.first
            rows = torch.arange(len(events), device=kept.device)
            event = reduce_by(pair, rows, len(pairs), "amax")[self.first + self.count - 1]
        self.src = events.src[event]
        self.attributes = {name: values[event] for name, values in asked.items()}

    def __len__(self) -> int:
        return len(self.src)

    def batch(self, picked: Tensor, links: int | None = None) -> Batch:
        """The `picked` queries. To know their number of `links` saves a wait for a GPU."""
        row, link = spread(self.first[picked], self.count[picked], links)
        t = self.t if len(self.t) == 1 else self.t[picked]
        attributes = {name: values[picked] for name, values in self.attributes.items()}
        return Batch(self.src[picked], t, row, self.dst[link], self.weight[link], attributes)

    def batches(self, per_pass: int) -> Iterator[Batch]:
        """Shuffled passes without end."""
        while True:
            picks = torch.randperm(len(self), device=self.src.device).tensor_split(per_pass)
            if per_pass == 1:
                links = [self.links]
            elif self.links == len(self):
                links = [len(picked) for picked in picks]
            else:
                links = numbers(*(self.count[picked].sum() for picked in picks))
            yield from map(self.batch, picks, links)


def _query_numbers(src: Tensor, attributes: Mapping[str, Tensor]) -> Tensor:
    """One number for each distinct source and `attributes`."""
    if not attributes or not len(src):
        return src
    columns = [values.reshape(len(src), -1).double() for values in (src, *attributes.values())]
    return torch.cat(columns, dim=1).unique(dim=0, return_inverse=True)[1]


def even_shares(steps: int, parts: int) -> Iterator[int]:
    """`steps` spread over `parts`; the last is never the one left out."""
    return ((i + 1) * steps // parts - i * steps // parts for i in range(parts))


def visit_batches(
    model: HistoryModel,
    periods: Sequence[MaskedEvents],
    advance: str,
    size: int,
    visit: Callable[[Batch], None],
    steps: int | None = None,
    *,
    finish: bool = True,
) -> None:
    """Move `model` through `periods`, and `visit` batches of at most `size` queries on the way.

    `model` starts at the first period's start and, with `finish`, ends after the last. There are
    `steps` batches, spread evenly, or one pass if that is `None`.
    """
    as_served = advance == "period"
    # A model that can look back sees, for each event, the earlier events of its own batch too.
    observes_first = not as_served and model.looks_back
    parts = [period for period in periods if len(period.events)]
    if not as_served:
        parts = [chunk for part in parts for chunk in _chunks(part, size)]
    no_past = as_served and bool(parts) and model.newest() is None
    if no_past:  # The first period's earlier half has to serve as the past of its later half.
        parts[:1] = _chunks(parts[0], -(-len(parts[0].events) // 2))
    useful = numbers(*(part.kept.any().long() for part in parts)) if parts else []
    if no_past:
        useful[0] = 0
    shares = even_shares(steps or 0, sum(useful))
    for index, part in enumerate(parts):
        if observes_first:
            model.append(part.events)
        if useful[index]:
            now = model.read_times(None, 1) if as_served else None
            queries = Queries(part, now, model.query_attributes)
            # Where each pair is costly, a batch is bounded by its links, not by its sources.
            rows = queries.links if model.scores_pairs else len(queries)
            one_pass = min(-(-rows // size), len(queries))
            count = one_pass if steps is None else next(shares)
            for batch in islice(queries.batches(one_pass), count):
                visit(batch)
        if not observes_first and (finish or index < len(parts) - 1):
            model.append(part.events)


def _chunks(masked: MaskedEvents, size: int) -> list[MaskedEvents]:
    chunks = split_chunks(masked.events, size)
    return list(map(MaskedEvents, chunks, masked.kept.split([len(chunk) for chunk in chunks])))


def reduced(
    periods: Sequence[MaskedEvents], lookback: Events, reducer: Reducer | None
) -> list[MaskedEvents]:
    """`periods`, keeping only the events that `reducer` keeps too."""
    if reducer is None:
        return list(periods)
    support = Events.cat([period.events for period in periods])
    with seeded(support.t.device, "reducer", support.t[-1].item()):
        keep = reducer(support.to_pyg(), lookback.to_pyg())
    if not isinstance(keep, Tensor) or keep.dtype != torch.bool or keep.shape != support.t.shape:
        raise SettingError(f"reducer must return a bool mask of shape [{len(support)}].")
    masks = keep.to(support.t.device).split([len(period.events) for period in periods])
    return [period.only(mask) for period, mask in zip(periods, masks, strict=True)]


@dataclass(frozen=True, kw_only=True)
class ReservoirReplay:
    """Trains on old events beside the new, and most on those that the model scores worst.

    Pass it as `replay=` to `OnlineMetaWrapper`, or use the preset `spmf`. The *reservoir* is an
    even sample of the history. It is drawn afresh for each update, so nothing more is stored. Any
    function with the signature of `__call__` can take its place.

    Args:
        size: How many old events the reservoir holds.

    Raises:
        SettingError: If `size` is below 1.

    Example:
        >>> import tgplug
        >>> from tgplug.graph import as_events
        >>> events = as_events(tgplug.datasets.load("collegemsg").events[:2000])
        >>> replay = ReservoirReplay(size=500)
        >>> len(replay(events[:1800], events[1800:], lambda some: some.t.float(), 64))
        64
    """

    size: int = 10_000

    def __post_init__(self) -> None:
        require_count("size", self.size)

    def __call__(
        self, past: Events, new: Events, score: Callable[[Events], Tensor], count: int
    ) -> Events:
        """`count` events to train on, out of `past` and `new`. `score` gives their logits [E].

        Of N events, the one whose score ranks r-th is drawn in proportion to exp(r / N).
        """
        if len(past) > self.size:
            past = past[torch.randint(len(past), (self.size,), device=past.t.device)]
        pool = Events.cat([past, new]) if len(past) else new
        rank = score(pool).argsort(descending=True).argsort() + 1
        return pool[torch.multinomial((rank / len(pool)).exp(), count, replacement=True)]


def visit_replayed(
    replay: Replay | str,
    model: HistoryModel,
    periods: Sequence[MaskedEvents],
    size: int,
    visit: Callable[[Batch], None],
    steps: int,
    *,
    finish: bool,
) -> None:
    """As `visit_batches`, but each period's batches hold the events that `replay` picks.

    A batch is a stretch of time, and a model that can look back scores it from that stretch's
    start. From any later time, it would find the answers in its own history.
    """

    @torch.no_grad()
    @mode(model, training=False)
    def score(events: Events) -> Tensor:
        parts = (events[i : i + _PAIRS_AT_ONCE] for i in range(0, len(events), _PAIRS_AT_ONCE))
        asked = model.query_attributes
        return torch.cat([model.score(part.src, part.dst, **part.picked(asked)) for part in parts])

    shares = even_shares(steps, len(periods))
    for index, (events, kept) in enumerate(periods):
        now = model.read_times(None, 1)
        if (share := next(shares)) and len(new := events[kept]):
            picked = picked_for_replay(replay, model.history.events, new, score, share * size)
            stretches = picked.t.argsort(stable=True).tensor_split(share)
            for number in torch.randperm(share, device="cpu").tolist():
                batch = MaskedEvents.whole(picked[stretches[number]])
                t = batch.events.t[:1].to(now.dtype).minimum(now) if model.looks_back else now
                if len(queries := Queries(batch, t, model.query_attributes)):
                    visit(queries.batch(torch.arange(len(queries), device=model.device)))
        if len(events) and (finish or index < len(periods) - 1):
            model.append(events)


def picked_for_replay(
    replay: Replay | str, past: Events, new: Events, score: Callable[[Events], Tensor], count: int
) -> Events:
    picked = (ReservoirReplay() if isinstance(replay, str) else replay)(past, new, score, count)
    if not isinstance(picked, Events) or len(picked) != count:
        raise SettingError(f"replay must return {count} of the events that it is given.")
    return picked


def history_alone(model: HistoryModel) -> State | None:
    """A partial snapshot that holds for any events, if the history is all the model's state."""
    state = model.snapshot(model.history["src"][:0])
    return state if all(name == PARTIAL or name.startswith("history/") for name in state) else None


@dataclass(frozen=True, kw_only=True)
class UniformNegatives:
    """Draws negatives evenly from all known destinations.

    Any function with the signature of `__call__` can take its place.

    Args:
        count: How many to draw.
        shared: Whether all the links of a batch meet the same ones, and each other's destinations.
            That is cheap for a model that embeds each node once.

    Example:
        >>> src, destinations = torch.tensor([0, 1]), torch.arange(10, 99)
        >>> UniformNegatives(count=5, shared=False)(src, None, destinations, None).shape
        torch.Size([2, 5])
    """

    count: int = 1024
    shared: bool = True

    def __post_init__(self) -> None:
        require_count("negatives", self.count)

    def __call__(self, src: Tensor, t: Tensor, destinations: Tensor, history: History) -> Tensor:
        """Negatives for the true links from `src` [P] at `t` [P], out of `destinations` [D].

        Returns:
            Ids [C] that all the links share, or [P, C] for each its own.
        """
        if self.shared and len(destinations) <= self.count:
            return destinations
        shape = (self.count,) if self.shared else (len(src), self.count)
        return destinations[torch.randint(len(destinations), shape, device=destinations.device)]

    def chance(self, destinations: int) -> float:
        """Optional: how likely one of so many `destinations` is to be among the shared ids."""
        if destinations <= self.count:
            return 1.0
        return -math.expm1(self.count * math.log1p(-1 / destinations))


@dataclass(frozen=True, kw_only=True)
class HistoricalNegatives:
    """Hard negatives: pairs that have met before, but do not meet now. `negatives="historical"`.

    Against uniform negatives, a model does well by learning that old pairs repeat. These teach it
    which ones repeat, and when. A hard negative is a past event of a node drawn evenly from all,
    so its source is seldom that of the true link. With them, the wrapper's defaults become
    `loss="bce", advance="event"`, since a softmax over whole periods learns them badly.

    Args:
        count: Negatives for each true link.
        share: The share of them that are hard. The others give the link's own source a uniform
            destination, so that the model still learns to rank destinations.

    Raises:
        SettingError: If `count` is below 1, or `share` is outside [0, 1].

    Example:
        >>> import tgplug
        >>> events = tgplug.datasets.load("collegemsg").events[:100]
        >>> model = tgplug.models.build_model("edgebank", events)
        >>> model.observe(events)
        >>> draw, later = HistoricalNegatives(share=1), events.t[-1:] + 1
        >>> src, dst = draw(events.src[:1], later, events.dst.unique(), model.history)
        >>> model.score(src[0], dst[0]).tolist()
        [1.0, 1.0]
    """

    count: int = 2
    share: float = 0.5
    shared: ClassVar[bool] = False
    default_settings: ClassVar[dict[str, str]] = {"loss": "bce", "advance": "event"}

    def __post_init__(self) -> None:
        require_count("count", self.count)
        if not 0 <= self.share <= 1:
            raise SettingError(f"share must be between 0 and 1, not {self.share!r}.")

    def __call__(
        self, src: Tensor, t: Tensor, destinations: Tensor, history: History
    ) -> tuple[Tensor, Tensor]:
        """False links for the true ones from `src` [P] at `t` [P].

        Returns:
            Their sources and their destinations, each [P, count].
        """
        dst = UniformNegatives(count=self.count, shared=False)(src, t, destinations, history)
        src, index = src.unsqueeze(1).expand_as(dst), history.index()
        if not len(history):
            return src, dst
        known, bound = index.nodes(), history.bound(t).unsqueeze(1)
        nodes = known[torch.randint_like(dst, len(known))]
        nth = 1 + torch.randint_like(dst, 2**62) % index.before(nodes, bound)[1].clamp(min=1)
        e_id = index.nth_newest(nodes, bound, nth.unsqueeze(2))[0].squeeze(2) >> 1
        slot = torch.arange(self.count, device=dst.device)
        slot = slot + torch.rand(dst.shape, device=dst.device)
        is_hard = (slot < self.share * self.count) & (e_id >= 0)
        return history["src"][e_id].where(is_hard, src), history["dst"][e_id].where(is_hard, dst)


@dataclass(frozen=True)
class OwnersNegatives:
    """What a model's own loop draws: for each link a random id, seen so far or not.

    A loop draws from all of its data set's ids. With known destinations alone, every newcomer
    would be a true link, and the model would learn to favour nodes that it knows nothing of.

    Each link also meets the next links' draws, up to `count`. That is nearly free for a model
    whose embeddings the links of a batch share.
    """

    count: int
    num_nodes: int
    shared: ClassVar[bool] = False

    def __call__(self, src: Tensor, t: Tensor, destinations: Tensor, history: History) -> Tensor:
        """Ids [P, count] for the true links from `src` [P]."""
        size = max(len(src), self.count)
        known = destinations[torch.randint(len(destinations), (size,), device=src.device)]
        # The ids that come next, but never more of them than there are known destinations.
        first = destinations.max() + 1
        room = (self.num_nodes - first).clamp(0, len(destinations))
        place = (torch.rand(size, device=src.device) * (len(destinations) + room)).long()
        drawn = (first + place).where(place < room, known)
        rows = torch.arange(len(src), device=src.device).unsqueeze(1)
        return drawn[(rows + torch.arange(self.count, device=src.device)) % size]


def named_sampler(negatives: object) -> Any:
    """The sampler that the setting `negatives` is or names; `None` for a count."""
    if negatives == "historical":
        return HistoricalNegatives()
    return negatives if callable(negatives) else None


def sampler_for(settings: Settings, model: HistoryModel, pairwise: bool, destinations: int) -> Any:
    """The negatives of a softmax, or of a `pairwise` loss."""
    negatives = settings.negatives
    if (sampler := named_sampler(negatives)) is not None:
        return sampler
    if pairwise and settings.continues_a_loop:
        return OwnersNegatives(_SHARED_NEGATIVES if model.shares_embeddings else 1, model.num_nodes)
    if pairwise:
        return UniformNegatives(count=1, shared=False)
    if negatives is None and destinations > _FEW_DESTINATIONS and model.scores_pairs:
        return UniformNegatives(count=_PAIR_NEGATIVES, shared=False)
    return UniformNegatives(count=negatives or UniformNegatives.count)
