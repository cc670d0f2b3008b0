"""What weights do to a score. No network sees them, so none can learn to turn them round."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from tgplug.graph.arrays import library
from tgplug.graph.ragged import Grid, distinct, find, pair_key, reduce_by, split_key, where_set
from tgplug.models.prior.partners import WINDOW, Partners
from tgplug.models.prior.signals import Moment, approval

_OF_PAIR = 0.3
_OF_APPROVAL = 0.1


class Verdicts(nn.Module):
    """Heavier events add a little. A weight below 0 takes away, and how much is learned."""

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
        keys, pair = distinct(pair_key(row, history.other_end(entries)))
        place, is_partner = find(pair_key(partners.row, partners.node), keys)
        liked = xp.where(is_partner, xp.concatenate([partners.last_sent, partners.src])[place], -1)
        stands = reduce_by(pair, entries >> 1, len(keys), "amax") > liked
        penalty = softplus(self.own_dislike) if xp is torch else xp.logaddexp(0, self.own_dislike)
        for pairs, values in (
            (split_key(keys), -penalty * stands),
            ((partners.row, partners.node), _OF_PAIR * xp.log(partners.weight)),
        ):
            cells = grid.cells(*pairs)
            listed = where_set(cells >= 0)
            logits = grid.add(logits, cells[listed], values[listed])
        return logits
