"""What an event's type and weight say: a view about a purchase, say, or a dislike about a like."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from tgplug.graph import ragged
from tgplug.graph.arrays import library
from tgplug.graph.history import SOURCE
from tgplug.graph.ragged import Grid, find, gather, pair_key, reduce_by, split_key, where_set
from tgplug.models.prior.layers import PowerLaws
from tgplug.models.prior.partners import CHANNELS, WINDOW, Partners
from tgplug.models.prior.signals import Moment, approval, log_count
from tgplug.models.prior.walks import Arrivals

ANY = 0xFFFF
"""The kind of a query that names no type."""
TYPE_DIM = 16
TREND_DIM = 3
# Types that are this far apart share a vector. They are still told apart where they meet.
_VECTORS = 1024
_NEWEST = 512
_LARGEST_LOG = 6.0
_OF_PAIR = 0.3
_OF_APPROVAL = 0.1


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
        kinds = partners.moment.history.kinds(partners.entries >> 1)
        past = library(kind).asarray(kinds, device=kind.device)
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
        rank = library(row).searchsorted(row, row, side="right") - 1 - ragged.positions(row)
        cells = grid.cells(row, gather(moment.history["dst"], entries >> 1))
        listed = where_set(cells >= 0)
        elapsed = moment[row[listed]].elapsed(entries[listed] >> 1)
        mass = self.fading(rank=log_count(rank[listed]) - 3, elapsed=elapsed - 8)
        return Arrivals(cells[listed], mass)


class Verdicts(nn.Module):
    """Heavier events add a little. A weight below 0 takes away, and how much is learned.

    No network sees the weights, so none can learn to turn them round.
    """

    def __init__(self) -> None:
        super().__init__()
        self.own_dislike = nn.Parameter(torch.tensor(3.0))
        self.others_dislikes = nn.Parameter(torch.tensor(2.0))

    def for_anyone(self, moment: Moment, nodes: Tensor) -> Tensor:
        """[..., R] for the destinations `nodes` [..., R or 1]."""
        indexes = moment.history.index("disliked"), moment.wanted("incoming")
        dislikes, likes = (index.before(nodes, moment.cut)[1] for index in indexes)
        penalty = softplus(self.others_dislikes) * dislikes / (dislikes + likes + 2)
        return _OF_APPROVAL * approval(moment, nodes) - penalty

    def add_own(self, logits: Tensor, partners: Partners, grid: Grid) -> Tensor:
        """`logits` [B, K] with what each source itself has said. A later like lifts a dislike."""
        xp = library(logits)
        history = partners.moment.history
        assert partners.weight is not None
        row, entries = history.index("disliking").newest(partners.src, partners.moment.cut, WINDOW)
        keys, pair = ragged.distinct(pair_key(row, history.other_end(entries)))
        place, is_partner = find(pair_key(partners.row, partners.node), keys)
        padded = xp.concatenate([partners.last_sent, partners.src])  # There may be no partner.
        liked = xp.where(is_partner, padded[place], -1)
        stands = reduce_by(pair, entries >> 1, len(keys), "amax") > liked
        penalty = softplus(self.own_dislike) if xp is torch else xp.logaddexp(0, self.own_dislike)
        logits = grid.add_pairs(logits, *split_key(keys), -penalty * stands)
        heavier = _OF_PAIR * xp.log(partners.weight)
        return grid.add_pairs(logits, partners.row, partners.node, heavier)
