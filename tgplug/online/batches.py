"""Walks a model through periods and hands out batches whose answers it has not yet seen."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from tgplug.adapters import HistoryModel
from tgplug.graph import Events
from tgplug.graph.periods import split_chunks
from tgplug.graph.ragged import pair_key, reduce_by, split_key, spread
from tgplug.online.objective import Batch
from tgplug.online.settings import Settings

_BATCH_SIZE, _UPDATE_SOURCES = 256, 512


class Span(NamedTuple):
    """Events that are observed together, and the mask of those that count in the loss."""

    events: Events
    kept: Tensor

    @staticmethod
    def whole(events: Events) -> "Span":
        return Span(events, torch.ones_like(events.src, dtype=torch.bool))


def walk(
    model: HistoryModel,
    periods: Sequence[Span],
    settings: Settings,
    steps: int | None = None,
    *,
    finish: bool = True,
) -> Iterator[Batch]:
    """Batches from `periods`, each to be scored before the next is drawn.

    `model` starts at the first period's start and, with `finish`, ends after the last. There are
    `steps` batches, spread evenly, or one pass if that is `None`.
    """
    as_served = settings.advance == "period"
    # A model that can look back sees, for each event, the earlier events of its own batch too.
    observes_first = not as_served and model.looks_back
    size = settings.batch_size or (_UPDATE_SOURCES if as_served and steps else _BATCH_SIZE)
    spans = [span for span in periods if len(span.events)]
    if not as_served:
        spans = [chunk for span in spans for chunk in _chunks(span, size)]
    no_past = as_served and bool(spans) and model.newest() is None
    if no_past:  # The first period's earlier half has to serve as the past of its later half.
        spans[:1] = _chunks(spans[0], -(-len(spans[0].events) // 2))
    useful = [bool(span.kept.any()) for span in spans]
    if no_past:
        useful[0] = False
    shares = even_shares(steps or 0, sum(useful))
    for index, span in enumerate(spans):
        if observes_first:
            model.advance(span.events)
        if useful[index]:
            queries = Queries(span, model.read_times(None, 1) if as_served else None)
            one_pass = -(-len(queries) // size)
            yield from islice(
                queries.batches(one_pass), one_pass if steps is None else next(shares)
            )
        if not observes_first and (finish or index < len(spans) - 1):
            model.advance(span.events)


class Queries:
    """A span's kept events, each at its own time, or its sources, all at `now` as when served."""

    def __init__(self, span: Span, now: Tensor | None) -> None:
        events = span.events
        if now is None:
            events = events[span.kept]
            self.src, self.dst, self.t = events.src, events.dst, events.t
            self.kept, self.count = Span.whole(events).kept, torch.ones_like(events.src)
        else:
            pairs, pair = pair_key(events.src, events.dst).unique(return_inverse=True)
            src, dst = split_key(pairs)
            kept = reduce_by(pair, span.kept.long(), len(pairs), "amax").bool()
            useful = torch.isin(src, src[kept])
            self.src, self.count = src[useful].unique_consecutive(return_counts=True)
            self.dst, self.kept, self.t = dst[useful], kept[useful], now
        self.first = self.count.cumsum(0) - self.count

    def __len__(self) -> int:
        return len(self.src)

    def batch(self, picked: Tensor) -> Batch:
        row, link = spread(self.first[picked], self.count[picked])
        t = self.t if len(self.t) == 1 else self.t[picked]
        return Batch(self.src[picked], t, row, self.dst[link], self.kept[link])

    def batches(self, per_pass: int) -> Iterator[Batch]:
        """Shuffled passes without end."""
        while True:
            order = torch.randperm(len(self), device=self.src.device)
            yield from map(self.batch, order.tensor_split(per_pass))


def _chunks(span: Span, size: int) -> list[Span]:
    chunks = split_chunks(span.events, size)
    return list(map(Span, chunks, span.kept.split([len(chunk) for chunk in chunks])))


def even_shares(steps: int, spans: int) -> Iterator[int]:
    """`steps` spread over `spans`; the newest is never the one left out."""
    return ((i + 1) * steps // spans - i * steps // spans for i in range(spans))
