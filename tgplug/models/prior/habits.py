"""How often and how lately a source has met each partner, in time and in visits.

Events that share a source and a time are one visit, such as a basket.
"""

import torch
from torch import Tensor, nn

from tgplug.graph.ragged import gather, reduce_by
from tgplug.models.prior.layers import PowerLaws, count_by, sum_by
from tgplug.models.prior.partners import Partners
from tgplug.models.prior.signals import log_count

CHANNELS = 6
VISITS_DIM = CHANNELS + 2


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
        e_id = partners.entries >> 1
        sources = len(partners.src)
        t = gather(partners.moment.times, e_id)
        begins = (t != t.roll(1)) | (partners.back.roll(1) == 0)
        visit = begins.cumsum(0) - 1
        newest = gather(visit, torch.arange(len(row), device=row.device) + partners.back)
        now = partners.moment[row]
        log_share = now.elapsed(e_id) - log_count(now.bound)
        worth = self.worth(
            elapsed=log_share + 2,
            squared=(log_share + 2).square() / 4,
            share_of_history=log_share.exp(),
            visits=log_count(newest - visit),
            basket=gather(count_by(visit, len(row)), visit).float().log(),
            received=partners.entries & 1,
        )
        worth = worth if relevance is None else worth * relevance
        of_pairs = sum_by(partners.pair, worth, len(partners.row))
        of_sources = sum_by(partners.row, of_pairs, sources)
        visits = reduce_by(row, begins.long(), sources, "sum")
        sizes = torch.stack([log_count(visits) - 2, log_count(partners.length) - log_count(visits)])
        about_sources = torch.cat([(of_sources + 0.1).log(), sizes.to(worth.dtype)])
        return (of_pairs + 1e-3).log().T / 2, about_sources.T / 2
