"""Replay of old events in an update, after SPMF (Wang et al., SIGIR 2018)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tgplug._common import mode, require_count
from tgplug.core import HistoryModel
from tgplug.errors import SettingError
from tgplug.graph import Events
from tgplug.online.train.loop import Batch, MaskedEvents, Queries, even_shares

Replay = Callable[[Events, Events, Callable[[Events], Tensor], int], Events]
_PAIRS_AT_ONCE = 4096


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
