"""How often and how lately a source has met each partner, in time and in visits.

Events that share a source and a time are one visit, such as a basket.
"""

from torch import Tensor, nn

from tgplug.graph.arrays import cast, floats, library, stack
from tgplug.graph.ragged import count_by, gather, positions, reduce_by, sum_by
from tgplug.models.prior.layers import PowerLaws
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
