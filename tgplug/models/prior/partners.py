"""What a source has had to do with each of its partners, in either direction.

How often and how lately they met is counted in time and in visits. Events that share a source and
a time are one visit, such as a basket.
"""

from torch import Tensor, nn

from tgplug.graph import ragged
from tgplug.graph.arrays import cast, floats, library, stack
from tgplug.graph.history import SOURCE
from tgplug.graph.ragged import count_by, gather, pair_key, positions, reduce_by, split_key, sum_by
from tgplug.models.prior.layers import PowerLaws
from tgplug.models.prior.signals import Moment, log_count, scaled

WINDOW = 2048
"""How many of a source's newest events its partners are read from."""
HALF_LIVES = (2.0, 8.0, 32.0)
_NEVER = 3.0
PAIR_DIM = 11 + len(HALF_LIVES)
HABIT_DIM = 3
CHANNELS = 6
VISITS_DIM = CHANNELS + 2


class Partners:
    """The P partners in the `window` newest events of `src` [B], sorted by `row` and `node`.

    Attributes:
        rank: 0 for a source's latest partner.
        last: The `e_id` of the pair's newest event. `last_sent` and `last_received` may be -1.
        entries: [E] the events in the windows, each with its `event_row` and its `pair`.
        back: [E] how many events of the same source came later.
        weight: The pair's mean weight, as `Moment.weight` gives it.
        habits: [B, HABIT_DIM] how varied each source's partners are, and how often it sends.
    """

    def __init__(self, moment: Moment, src: Tensor, window: int = WINDOW) -> None:
        xp = library(src)
        self.moment = moment
        self.src = src
        row, entries = moment.past().newest(src, moment.cut, window)
        self.event_row = row
        self.entries = entries
        self.length = length = count_by(row, len(src))
        self.back = gather(length.cumsum(0) - 1, row) - positions(row)
        keys, self.pair = ragged.distinct(pair_key(row, moment.history.other_end(entries)))
        self.row, self.node = split_key(keys)
        e_id = entries >> 1
        is_sent = entries & 1 == SOURCE
        self.events = count_by(self.pair, len(keys))
        self.share = self.events / length[self.row]
        self.sent = self.per_pair(cast(is_sent, xp.int64))
        self.first = self.per_pair(e_id, "amin")
        self.last_sent = self.per_pair(xp.where(is_sent, e_id, -1), "amax")
        self.last_received = self.per_pair(xp.where(is_sent, -1, e_id), "amax")
        self.last = xp.maximum(self.last_sent, self.last_received)
        last_back = self.per_pair(self.back, "amin")
        self.rank = xp.empty_like(self.row)
        self.rank[pair_key(self.row, last_back).argsort()] = ragged.rank_in_group(self.row)
        self.counts = self.sent, self.events - self.sent, self.rank, last_back
        weight = moment[row].weight(e_id)
        self.weight = None if weight is None else self.per_pair(weight) / self.events
        habits = [
            reduce_by(self.row, floats(values), len(src), "sum") / length.clip(1, most)
            for values, most in ((self.events > 0, window), (last_back < 8, 8), (self.sent, window))
        ]
        self.habits = stack(habits).T

    def per_pair(self, values: Tensor, how: str = "sum") -> Tensor:
        """[P] from a value for each event in the windows."""
        return reduce_by(self.pair, values, len(self.row), how)

    def signals(self) -> Tensor:
        """[P, PAIR_DIM]"""
        xp = library(self.row)
        now = self.moment[self.row]
        moments = stack([self.last_sent, self.last_received, self.first])
        shares = [
            self.share,
            floats(self.rank == 0),
            floats(self.last_received > self.last_sent),
            *log_count(stack(self.counts)) / 4,
            *(self.per_pair(xp.exp2(self.back / -life)) / life for life in HALF_LIVES),
        ]
        ages = xp.where(moments >= 0, scaled(now.age(moments)), _NEVER)
        return xp.concatenate([ages, scaled(now.elapsed(self.last))[None], 2 * stack(shares) - 1]).T


class Habits(nn.Module):
    """Several counts of a pair's events, each with its own learned way to let old ones fade."""

    def __init__(self) -> None:
        super().__init__()
        none = [0.0] * CHANNELS
        self.worth = PowerLaws(
            none,
            elapsed=[0, -1, 0, 0, -0.5, 0],
            squared=none,
            share_of_history=[-1, 0, 0, 0, 0, -4],
            visits=[0, 0, -0.5, -1.5, 0, 0],
            basket=[0, 0, 0, 0, 0, -1],
            received=none,
        )

    def forward(self, partners: Partners, relevance: Tensor | None) -> tuple[Tensor, Tensor]:
        """Signals of the pairs [P, CHANNELS] and of the sources [B, VISITS_DIM].

        Args:
            partners: The events of the sources.
            relevance: [CHANNELS, E] how much each event says about the type that is asked for.
        """
        row = partners.event_row
        xp = library(row)
        e_id = partners.entries >> 1
        sources = len(partners.src)
        t = gather(partners.moment.times, e_id)
        before = positions(row) - 1
        begins = (t != t[before]) | (partners.back[before] == 0)
        visit = begins.cumsum(0) - 1
        newest = gather(visit, before + 1 + partners.back)
        now = partners.moment[row]
        log_share = now.elapsed(e_id) - log_count(now.bound)
        worth = self.worth(
            elapsed=log_share + 2,
            squared=xp.square(log_share + 2) / 4,
            share_of_history=xp.exp(log_share),
            visits=log_count(newest - visit),
            basket=xp.log(floats(gather(count_by(visit, len(row)), visit))),
            received=partners.entries & 1,
        )
        worth = worth if relevance is None else worth * relevance
        of_pairs = sum_by(partners.pair, worth, len(partners.row))
        of_sources = sum_by(partners.row, of_pairs, sources)
        visits = log_count(reduce_by(row, cast(begins, xp.int64), sources, "sum"))
        sizes = stack([visits - 2, log_count(partners.length) - visits])
        about_sources = xp.concatenate([xp.log(of_sources + 0.1), cast(sizes, worth.dtype)])
        return xp.log(of_pairs + 1e-3).T / 2, about_sources.T / 2
