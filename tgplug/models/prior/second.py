"""The second release's scorer, which a `RecencyPrior` takes on to load weights stored with it.

Stored priors depend on every number here, and on the parts that it shares with today's.
"""

from functools import partial

import torch
from torch import Tensor, nn

from tgplug._common import full_precision
from tgplug.core.history_model import Ranking
from tgplug.graph import History
from tgplug.graph.history import NodeIndex
from tgplug.graph.ragged import Grid
from tgplug.models.attributes import NodeAttributes
from tgplug.models.prior.overlap import Overlap
from tgplug.models.prior.partners import HABIT_DIM, PAIR_DIM, Partners
from tgplug.models.prior.scorer import Candidates, Evidence, Networks
from tgplug.models.prior.signals import INDEXES, NTH, Moment, approval, node_signals
from tgplug.models.prior.walks import WALK_DIM

_NTH = {name: nth for name, nth in NTH.items() if name != "repeat"}
_NODE_DIM = 37
_WINDOW = 1024
EARLIER_INDEXES = {
    f"earlier {name}": partial(INDEXES[name], past="all") for name in ("fresh", "debut", "early")
}


class EarlierMoment(Moment):
    """Earlier priors counted a dislike as a meeting, and weights in proportion up to a limit."""

    past_index = "all"

    def wanted(self, name: str) -> NodeIndex:
        return super().wanted(f"earlier {name}" if f"earlier {name}" in EARLIER_INDEXES else name)

    def _tempered(self, multiple: Tensor) -> Tensor:
        return multiple.clamp(0, 4)


class SecondScorer(Networks):
    version = 2

    def __init__(self, *, with_attributes: bool) -> None:
        widths = {"node": _NODE_DIM, "source": HABIT_DIM + _NODE_DIM, "pair": PAIR_DIM + 1}
        super().__init__(**widths, cell=WALK_DIM, with_attributes=with_attributes)
        if with_attributes:
            self.overlap = Overlap(widths["source"], partners=32, for_cold=False)
        self.heed_weights = nn.Parameter(torch.zeros(()))
        # An unfinished fit stores Adam's state by the order of the weights.
        self._parameters["reached"] = self._parameters.pop("reached")

    def prepare(
        self, history: History, grid: Grid, t: Tensor, attributes: NodeAttributes | None
    ) -> Ranking:
        with full_precision(t.device):
            return partial(self, self.candidates(EarlierMoment(history, t), grid, attributes))

    def about(self, moment: Moment, nodes: Tensor) -> Tensor:
        return self._heeding(node_signals(moment, nodes, _NTH), approval(moment, nodes))

    def forward(self, dst: Candidates, own: Tensor, src: Tensor) -> Tensor:
        with full_precision(src.device):
            partners = Partners(dst.moment, src, _WINDOW)
            habits = (2 * partners.habits - 1).to(self.trust.dtype)
            source = torch.cat([habits, self.about(dst.moment, src)], dim=1)
            excess = 0 * partners.share if partners.weight is None else partners.weight - 1
            pairs = self._heeding(partners.signals(), excess)
            found = Evidence(partners, source, pairs, self.walks(partners, dst.grid), [])
            return self.logits(dst, found, own)

    def _heeding(self, signals: Tensor, of_weights: Tensor) -> Tensor:
        heeded = self.heed_weights * of_weights.unsqueeze(-1)
        return torch.cat([signals, heeded], dim=-1).to(self.trust.dtype)
