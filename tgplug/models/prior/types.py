"""What events of one type say about links of another: a view about a purchase, say."""

import torch
from torch import Tensor, nn

from tgplug.graph.arrays import library
from tgplug.graph.history import SOURCE
from tgplug.graph.ragged import Grid, gather, positions, where_set
from tgplug.models.prior.layers import PowerLaws
from tgplug.models.prior.partners import CHANNELS, Partners
from tgplug.models.prior.signals import Moment, log_count
from tgplug.models.prior.walks import Arrivals

ANY = 0xFFFF
"""The kind of a query that names no type."""
TYPE_DIM = 16
TREND_DIM = 3
# Types that are this far apart share a vector. They are still told apart where they meet.
_VECTORS = 1024
_NEWEST = 512
_LARGEST_LOG = 6.0


class Types(nn.Module):
    """Each type has a vector, from which follows its effect on each type, in both directions."""

    def __init__(self) -> None:
        super().__init__()
        # Small, so that a type that training never saw acts as the average one.
        self.vectors = nn.Parameter(0.1 * torch.randn(_VECTORS + 1, TYPE_DIM))
        self.as_asked = nn.Linear(TYPE_DIM, TYPE_DIM)
        self.as_past = nn.Linear(TYPE_DIM, 2 * TYPE_DIM)
        self.effect = nn.Linear(TYPE_DIM, CHANNELS)
        # Half of the channels start as counts of the asked type alone.
        self.of_same = nn.Parameter(torch.tensor([0.0, 3, 3, 0, 3, 0]))
        self.effect.bias.data = -self.of_same.data
        self.fading = PowerLaws([0, 0, 0], rank=[0, -1, 0], elapsed=[-0.5, 0, -1])

    def asked(self, kind: Tensor) -> Tensor:
        """[B, TYPE_DIM]"""
        slot = library(kind).where(kind != ANY, kind % _VECTORS, _VECTORS)
        return self.as_asked(gather(self.vectors, slot))

    def relevance(self, partners: Partners, kind: Tensor, asked: Tensor) -> Tensor:
        """[CHANNELS, E] for the events of `partners`, whose sources ask for links of `kind` [B]."""
        past = partners.moment.history.kinds(partners.entries >> 1)
        assert past is not None
        row = partners.event_row
        role = partners.entries & 1
        by_role = self.as_past(self.vectors).reshape(-1, TYPE_DIM)
        both = gather(by_role, 2 * (past % _VECTORS) + role) * gather(asked, row)
        is_same = (past == gather(kind, row)) & (role == SOURCE)
        logs = self.effect(2 * both) + is_same[:, None] * self.of_same
        return library(logs).exp(logs.clip(max=_LARGEST_LOG)).T

    def trend(self, moment: Moment, kind: Tensor, grid: Grid) -> Arrivals:
        """The destinations of the newest events of each `kind` [B], by anyone."""
        row, entries = moment.history.index("by type").newest(kind, moment.cut, _NEWEST)
        rank = library(row).searchsorted(row, row, side="right") - 1 - positions(row)
        cells = grid.cells(row, gather(moment.history["dst"], entries >> 1))
        listed = where_set(cells >= 0)
        elapsed = moment[row[listed]].elapsed(entries[listed] >> 1)
        mass = self.fading(rank=log_count(rank[listed]) - 3, elapsed=elapsed - 8)
        return Arrivals(cells[listed], mass)
