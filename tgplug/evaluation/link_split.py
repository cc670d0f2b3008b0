"""What the link protocol asks: its split, and the false pair that each true link is set against."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tgplug._common import seeded
from tgplug.errors import EventError, SettingError
from tgplug.evaluation.tgb import tgb_split
from tgplug.graph import Events
from tgplug.graph.ragged import pair_key, reduce_by, where_set
from tgplug.online.train.loop import MaskedEvents

NEGATIVES = ("random", "historical", "inductive")
SETTINGS = ("transductive", "inductive")
# DyGLib's seed. It draws from a set in hash order, so its nodes differ all the same.
_HELD_OUT_SEED = 2020


class Trial(NamedTuple):
    """One figure's links: `rows` [P] of the stream, and the `pair_key` [P] of each one's rival."""

    split: str
    setting: str
    negatives: str
    rows: Tensor
    rivals: Tensor

    @property
    def about(self) -> dict[str, str]:
        return {"split": self.split, "setting": self.setting, "negatives": self.negatives}


@dataclass(frozen=True)
class LinkSplit:
    """The same for every model and seed, so that their figures differ by the models alone."""

    past: Events
    """The first 70% of the events."""
    train: Events
    """`past` without the events of the held-out nodes."""
    stream: Events
    """The validation events, then the test events."""
    trials: list[Trial]

    @staticmethod
    def of(events: Events, *, held_out: float, batch_size: int) -> "LinkSplit":
        """Split `events`, which are on the CPU."""
        if not 0 <= held_out < 1:
            raise SettingError(f"held_out must be a share from 0 to below 1, not {held_out!r}.")
        past, validation, test = tgb_split(events)
        stream = events[len(past) :]
        hidden = _held_out_nodes(events, stream, held_out)
        train = past[~(torch.isin(past.src, hidden) | torch.isin(past.dst, hidden))]
        if not len(train):
            raise EventError(
                f"Every training event touches one of the {len(hidden)} held-out nodes. "
                "Lower held_out (--held-out), or give more events."
            )
        is_new = ~(torch.isin(stream.src, train.nodes) & torch.isin(stream.dst, train.nodes))
        is_target = MaskedEvents.whole(stream).kept
        is_test = stream.t >= test.t[0]
        trials = []
        for split, inside, known_until in (
            ("validation", ~is_test, past.t[-1]),
            ("test", is_test, validation.t[-1]),
        ):
            # Among new nodes, the negatives come from the links under test and from no others.
            pools = {"transductive": events, "inductive": stream[inside & is_new]}
            for setting, counts in zip(SETTINGS, (inside, inside & is_new), strict=True):
                if not len(rows := where_set(counts & is_target)):
                    continue
                pool = _Pool(pools[setting], known_until)
                for kind in NEGATIVES:
                    with seeded(torch.device("cpu"), "rivals", split, setting, kind):
                        rivals = pool.rivals(kind, stream[rows], batch_size)
                        trials.append(Trial(split, setting, kind, rows, torch.cat(list(rivals))))
        if not any(trial.split == "test" for trial in trials):
            raise EventError("No test event has a weight above 0, so there is no link to predict.")
        return LinkSplit(past, train, stream, trials)


def _held_out_nodes(events: Events, stream: Events, share: float) -> Tensor:
    """A `share` of all nodes, drawn from those that are active after training."""
    active = stream.nodes.unique().tolist()
    count = min(int(share * len(events.nodes.unique())), len(active))
    return torch.tensor(random.Random(_HELD_OUT_SEED).sample(active, count), dtype=torch.long)


class _Pool:
    """Draws false pairs out of `events`, as Poursafaei et al. (2022) define them."""

    def __init__(self, events: Events, known_until: Tensor) -> None:
        self.t = events.t.contiguous()
        self.keys = pair_key(events.src, events.dst)
        self.sources = events.src.unique()
        self.destinations = events.dst.unique()
        pairs, pair = self.keys.unique(return_inverse=True)
        first = reduce_by(pair, torch.arange(len(events)), len(pairs), "amin").sort().values
        self.pairs = self.keys[first]
        self.first_times = self.t[first]
        self.known = int(torch.searchsorted(self.first_times, known_until, right=True))

    def rivals(self, kind: str, links: Events, batch_size: int) -> Iterator[Tensor]:
        """A `pair_key` for each of `links`, batch by batch."""
        if kind == "random":
            yield pair_key(links.src, _any_of(self.destinations, len(links)))
            return
        for t in links.t.split(batch_size):
            start = torch.searchsorted(self.t, t[0])
            end = torch.searchsorted(self.t, t[-1], right=True)
            current = self.keys[start:end].unique()
            met = int(torch.searchsorted(self.first_times, t[0]))
            earlier = self.pairs[self.known if kind == "inductive" else 0 : met]
            # Enough for the batch once its own pairs are gone, without shuffling the whole pool.
            wanted = min(len(t) + len(current), len(earlier))
            picker = random.Random(int(torch.randint(2**62, ())))
            drawn = earlier[picker.sample(range(len(earlier)), wanted)]
            drawn = drawn[~torch.isin(drawn, current)][: len(t)]
            yield torch.cat([self._random_pairs(len(t) - len(drawn), current), drawn])

    def _random_pairs(self, count: int, current: Tensor) -> Tensor:
        """Pairs outside `current`, or any pairs if there is none outside it."""
        found = current[:0]
        is_full = len(current) == len(self.sources) * len(self.destinations)
        while len(found) < count:
            pairs = pair_key(_any_of(self.sources, count), _any_of(self.destinations, count))
            found = torch.cat([found, pairs if is_full else pairs[~torch.isin(pairs, current)]])
        return found[:count]


def _any_of(ids: Tensor, count: int) -> Tensor:
    return ids[torch.randint(len(ids), (count,))]
