"""How well a candidate's attributes match those of the source's latest partners."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from tgplug.core.history_model import kept_each
from tgplug.graph import ragged
from tgplug.graph.arrays import cast, library, stack
from tgplug.graph.ragged import count_by, find, gather, pair_key, pick, sum_by, where_set
from tgplug.models.attributes import NodeAttributes, column_of
from tgplug.models.prior.layers import PowerLaws, mlp
from tgplug.models.prior.partners import Partners
from tgplug.models.prior.signals import log_count

_COLUMNS = 16
_CONTEXT = 8


class Described:
    """The tokens of N candidates: the distinct ones, and each candidate's places among those."""

    def __init__(self, attributes: NodeAttributes, nodes: Tensor) -> None:
        self.attributes = attributes

        def parts() -> tuple[Tensor, ...]:
            owner, tokens, offsets = attributes.tokens_of(nodes)
            return *tokens.unique(return_inverse=True), owner, offsets

        self.tokens, *self.layout = kept_each("tokens", 4, parts)
        self.holders = attributes.holders(self.tokens)
        """How many nodes have each of `tokens`."""


class Overlap(nn.Module):
    """A source gives each value that it has met a learned worth; a candidate sums its values'.

    The worth follows from how often and how lately the source met the value, how rare the value is
    and which column it is in. So it is known at once for a value that training never saw.

    Args:
        source_dim: The number of a source's signals.
        partners: How many of its latest partners count.
        for_cold: Give candidates without events a term of their own. The usual one stays faint,
            since it is learned where events say far more than attributes.
    """

    def __init__(self, source_dim: int, *, partners: int = 256, for_cold: bool = True) -> None:
        super().__init__()
        self.partners = partners
        self.recency = PowerLaws([0, 0, 0], rank=[0, -1, 0], age=[0, 0, -0.5])
        self.column = nn.Parameter(0.3 * torch.randn(_COLUMNS, _CONTEXT))
        self.source = nn.Linear(source_dim, _CONTEXT)
        self.worth = mlp(5 + _CONTEXT, 16, 1)
        self.chance = PowerLaws([0], met=[0.7], holders=[-1]) if for_cold else None
        self.of_column = mlp(_CONTEXT, 1) if for_cold else None

    def forward(
        self, partners: Partners, source: Tensor, candidates: Described, is_cold: Tensor
    ) -> Tensor:
        """[B, K] for the candidates, which `is_cold` [B or 1, K] marks if they have no events."""
        xp = library(source)
        width = is_cold.shape[1]
        rows = len(source)
        chosen = where_set(partners.rank < self.partners)
        row = partners.row[chosen]
        age = partners.moment[row].age(partners.last[chosen])
        mass = self.recency(rank=log_count(partners.rank[chosen]), age=age - 8)
        if partners.weight is not None:
            mass = mass * partners.weight[chosen]
        siblings = log_count(count_by(row, rows))

        partner, tokens, _ = candidates.attributes.tokens_of(partners.node[chosen])
        place, is_asked = find(candidates.tokens, tokens)
        asked = where_set(is_asked)
        keys, group = ragged.distinct(pair_key(row[partner[asked]], place[asked]))
        row, place = ragged.split_key(keys)
        met = xp.log1p(sum_by(group, pick(mass, partner[asked]), len(keys)))
        column = column_of(candidates.tokens[place]) % _COLUMNS
        context = gather(self.column, column) + gather(self.source(source), row)
        sizes = stack([log_count(candidates.holders[place]) / 3, siblings[row]]) - 1.5
        worth = self.worth(cast(xp.concatenate([met.T, sizes.T, context], 1), source.dtype))[:, 0]

        def summed(of_value: Tensor) -> Tensor:
            places, owner, offsets = candidates.layout
            if len(offsets) == width:
                shape = len(candidates.tokens) + 1, rows
                profile = xp.zeros(shape, dtype=of_value.dtype, device=of_value.device)
                profile[place, row] = of_value
                return ragged.sum_of_rows(profile, places, owner, offsets).T
            at, found = find(keys, pair_key(owner // width, places))
            matched = pad(of_value, (0, 1))[at.where(found, -1)]
            return of_value.new_zeros(rows * width).index_add(0, owner, matched).view(rows, -1)

        if self.chance is None or self.of_column is None:
            return summed(worth)
        # A source picks a value that it knows, and then any of that value's holders.
        chance = self.chance(met=xp.log(xp.expm1(met[0]) + 1e-3), holders=3 * sizes[0])[0]
        chance = chance * xp.exp((2 * self.of_column(context)[:, 0]).clip(max=4))
        return xp.where(is_cold == 0, summed(worth), xp.log1p(summed(chance)))
