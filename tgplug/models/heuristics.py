"""Untrained rules that every learned model has to beat. Their scores are float64."""

import math

import torch
from torch import Tensor

from tgplug.core import HistoryModel
from tgplug.core.history_model import Ranking
from tgplug.graph import Events, History
from tgplug.graph.history import SOURCE
from tgplug.graph.ragged import Grid, pair_key, rank_in_group, reduce_by, where_set
from tgplug.models.prior.signals import INDEXES

DECAY_PER_PERIOD = 0.8


def last_links(history: History, src: Tensor, grid: Grid, t: Tensor) -> tuple[Tensor, Tensor]:
    """The cells that `src` [B] sent a wanted event to before `t`, and the newest one's `e_id`."""
    row, entries = history.index().newest(src, history.bound(t), None)
    counts = entries & 1 == SOURCE
    if history.weight is not None:
        counts &= history.weight[entries >> 1] > 0
    cells = grid.cells(row, history.other_end(entries))
    kept = where_set(counts & (cells >= 0))
    cells, cell = cells[kept].unique(return_inverse=True)
    return cells, reduce_by(cell, entries[kept] >> 1, len(cells), "amax")


class EdgeBank(HistoryModel):
    """1 for a pair that has ever occurred, else 0."""

    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        grid = Grid(dst, self.num_nodes)
        cells, _ = last_links(self.history, src, grid, t)
        zeros = src.new_zeros(len(src), grid.width, dtype=torch.float64)
        return grid.add(zeros, cells, torch.ones_like(cells))


class Popularity(HistoryModel):
    """Ranks destinations by their distinct sources per period, decayed by 0.8 a period.

    A period is one call of `observe`, and a source counts with the weight of its first wanted
    event in it. With `by_last_time`, the newest visit by anyone ranks them.
    """

    saved_settings = ("by_last_time",)

    def __init__(self, num_nodes: int, *, by_last_time: bool = False) -> None:
        super().__init__(num_nodes)
        self.by_last_time = by_last_time
        for name in ("incoming", "wanted incoming"):
            self.history.add_index(name, INDEXES[name])

    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        return self._for_sources(self._for_anyone(dst, t), src, Grid(dst, self.num_nodes), t)

    def prepare_ranking(self, dst: Tensor, t: Tensor) -> Ranking:
        level = self._for_anyone(dst[None], t)
        grid = Grid(dst[None], self.num_nodes, distinct=True)
        return lambda src: self._for_sources(level, src, grid, t)

    def _for_anyone(self, dst: Tensor, t: Tensor) -> Tensor:
        """In [-1, 0), so that a subclass can put other destinations above all of these."""
        e_id = self._last_visit(dst, self.history.bound(t).unsqueeze(1))
        level = self._time_rank(e_id) if self.by_last_time else self._log_popularity(e_id)
        # Weights below 1 can make a level negative.
        score = torch.where(level >= 0, -1 / (2 + level), 1 / (2 - level) - 1)
        return score.where(e_id >= 0, -1)

    def _for_sources(self, level: Tensor, src: Tensor, grid: Grid, t: Tensor) -> Tensor:
        return level.expand(len(src), -1).clone(memory_format=torch.contiguous_format)

    def _notes(self, events: Events) -> dict[str, Tensor]:
        # Each event notes its destination's popularity so far. Instead of decaying the past, each
        # period counts for more than the last, and logarithms keep that in range.
        period = int(self.history["period"][-1]) + 1 if len(self.history) else 0
        rows = torch.arange(len(events), device=self.device)
        weight = torch.ones_like(rows) if events.weight is None else events.weight.clamp(min=0)
        pairs, pair = pair_key(events.src, events.dst).unique(return_inverse=True)
        first = reduce_by(pair, rows.where(weight > 0, len(rows)), len(pairs), "amin")
        dst, order = events.dst.sort(stable=True)
        counted = (weight.double() * (first[pair] == rows))[order]
        running = counted.cpu().cumsum(0).to(self.device)  # CUDA has no deterministic one.
        visitors = torch.empty_like(running)
        visitors[order] = running - (running - counted)[rows - rank_in_group(dst)]
        before = self._last_visit(events.dst, None)
        level = visitors.clamp(min=0).log() - period * math.log(DECAY_PER_PERIOD)
        level = level.logaddexp(self._log_popularity(before).where(before >= 0, -torch.inf))
        return {"popularity": level, "period": torch.full_like(rows, period)}

    def _last_visit(self, dst: Tensor, bound: Tensor | None) -> Tensor:
        index = self.history.wanted("incoming")
        return index.nth_newest(dst, bound, dst.new_ones(1))[0].squeeze(-1) >> 1

    def _log_popularity(self, e_id: Tensor) -> Tensor:
        return self.history["popularity"][e_id] if len(self.history) else e_id.double()

    def _time_rank(self, e_id: Tensor) -> Tensor:
        """A number from 0 up that orders events by time, and is equal for equal times."""
        if not len(self.history):
            return e_id.double()
        return (self.history["t"][e_id] - self.history["t"][0]).double()


class Recency(Popularity):
    """A source's own destinations, newest first, and then the others by `Popularity`."""

    def _for_sources(self, level: Tensor, src: Tensor, grid: Grid, t: Tensor) -> Tensor:
        cells, e_id = last_links(self.history, src, grid, t)
        scores = super()._for_sources(level, src, grid, t)
        return grid.filled(scores.view(-1).index_copy_(0, cells, self._time_rank(e_id)), -1)
