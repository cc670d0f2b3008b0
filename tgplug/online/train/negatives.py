"""The false links that a true one is compared with."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from tgplug._common import require_count
from tgplug.core import HistoryModel
from tgplug.errors import SettingError
from tgplug.graph import History
from tgplug.online.settings import Settings

# For a model whose cost is by the pair and not by the node.
_PAIR_NEGATIVES = 5
_FEW_DESTINATIONS = 32
_SHARED_NEGATIVES = 16


@dataclass(frozen=True, kw_only=True)
class UniformNegatives:
    """Draws negatives evenly from all known destinations.

    Any function with the signature of `__call__` can take its place.

    Args:
        count: How many to draw.
        shared: Whether all the links of a batch meet the same ones, and each other's destinations.
            That is cheap for a model that embeds each node once.

    Example:
        >>> src, destinations = torch.tensor([0, 1]), torch.arange(10, 99)
        >>> UniformNegatives(count=5, shared=False)(src, None, destinations, None).shape
        torch.Size([2, 5])
    """

    count: int = 1024
    shared: bool = True

    def __post_init__(self) -> None:
        require_count("negatives", self.count)

    def __call__(self, src: Tensor, t: Tensor, destinations: Tensor, history: History) -> Tensor:
        """Negatives for the true links from `src` [P] at `t` [P], out of `destinations` [D].

        Returns:
            Ids [C] that all the links share, or [P, C] for each its own.
        """
        if self.shared and len(destinations) <= self.count:
            return destinations
        shape = (self.count,) if self.shared else (len(src), self.count)
        return destinations[torch.randint(len(destinations), shape, device=destinations.device)]

    def chance(self, destinations: int) -> float:
        """Optional: how likely one of so many `destinations` is to be among the shared ids."""
        if destinations <= self.count:
            return 1.0
        return -math.expm1(self.count * math.log1p(-1 / destinations))


@dataclass(frozen=True, kw_only=True)
class HistoricalNegatives:
    """Hard negatives: pairs that have met before, but do not meet now. `negatives="historical"`.

    Against uniform negatives, a model does well by learning that old pairs repeat. These teach it
    which ones repeat, and when. A hard negative is a past event of a node drawn evenly from all,
    so its source is seldom that of the true link. With them, the wrapper's defaults become
    `loss="bce", advance="event"`, since a softmax over whole periods learns them badly.

    Args:
        count: Negatives for each true link.
        share: The share of them that are hard. The others give the link's own source a uniform
            destination, so that the model still learns to rank destinations.

    Raises:
        SettingError: If `count` is below 1, or `share` is outside [0, 1].

    Example:
        >>> import tgplug
        >>> events = tgplug.datasets.load("collegemsg").events[:100]
        >>> model = tgplug.models.build_model("edgebank", events)
        >>> model.observe(events)
        >>> draw, later = HistoricalNegatives(share=1), events.t[-1:] + 1
        >>> src, dst = draw(events.src[:1], later, events.dst.unique(), model.history)
        >>> model.score(src[0], dst[0]).tolist()
        [1.0, 1.0]
    """

    count: int = 2
    share: float = 0.5
    shared: ClassVar[bool] = False
    default_settings: ClassVar[dict[str, str]] = {"loss": "bce", "advance": "event"}

    def __post_init__(self) -> None:
        require_count("count", self.count)
        if not 0 <= self.share <= 1:
            raise SettingError(f"share must be between 0 and 1, not {self.share!r}.")

    def __call__(
        self, src: Tensor, t: Tensor, destinations: Tensor, history: History
    ) -> tuple[Tensor, Tensor]:
        """False links for the true ones from `src` [P] at `t` [P].

        Returns:
            Their sources and their destinations, each [P, count].
        """
        dst = UniformNegatives(count=self.count, shared=False)(src, t, destinations, history)
        src, index = src.unsqueeze(1).expand_as(dst), history.index()
        if not len(history):
            return src, dst
        known, bound = index.nodes(), history.bound(t).unsqueeze(1)
        nodes = known[torch.randint_like(dst, len(known))]
        nth = 1 + torch.randint_like(dst, 2**62) % index.before(nodes, bound)[1].clamp(min=1)
        e_id = index.nth_newest(nodes, bound, nth.unsqueeze(2))[0].squeeze(2) >> 1
        slot = torch.arange(self.count, device=dst.device)
        slot = slot + torch.rand(dst.shape, device=dst.device)
        is_hard = (slot < self.share * self.count) & (e_id >= 0)
        return history["src"][e_id].where(is_hard, src), history["dst"][e_id].where(is_hard, dst)


@dataclass(frozen=True)
class OwnersNegatives:
    """What a model's own loop draws: for each link a random id, seen so far or not.

    A loop draws from all of its data set's ids. With known destinations alone, every newcomer
    would be a true link, and the model would learn to favour nodes that it knows nothing of.

    Each link also meets the next links' draws, up to `count`. That is nearly free for a model
    whose embeddings the links of a batch share.
    """

    count: int
    num_nodes: int
    shared: ClassVar[bool] = False

    def __call__(self, src: Tensor, t: Tensor, destinations: Tensor, history: History) -> Tensor:
        """Ids [P, count] for the true links from `src` [P]."""
        size = max(len(src), self.count)
        known = destinations[torch.randint(len(destinations), (size,), device=src.device)]
        # The ids that come next, but never more of them than there are known destinations.
        first = destinations.max() + 1
        room = (self.num_nodes - first).clamp(0, len(destinations))
        place = (torch.rand(size, device=src.device) * (len(destinations) + room)).long()
        drawn = (first + place).where(place < room, known)
        rows = torch.arange(len(src), device=src.device).unsqueeze(1)
        return drawn[(rows + torch.arange(self.count, device=src.device)) % size]


def named_sampler(negatives: object) -> Any:
    """The sampler that the setting `negatives` is or names; `None` for a count."""
    if negatives == "historical":
        return HistoricalNegatives()
    return negatives if callable(negatives) else None


def sampler_for(settings: Settings, model: HistoryModel, pairwise: bool, destinations: int) -> Any:
    """The negatives of a softmax, or of a `pairwise` loss."""
    negatives = settings.negatives
    if (sampler := named_sampler(negatives)) is not None:
        return sampler
    if pairwise and settings.continues_a_loop:
        return OwnersNegatives(_SHARED_NEGATIVES if model.shares_embeddings else 1, model.num_nodes)
    if pairwise:
        return UniformNegatives(count=1, shared=False)
    if negatives is None and destinations > _FEW_DESTINATIONS and model.scores_pairs:
        return UniformNegatives(count=_PAIR_NEGATIVES, shared=False)
    return UniformNegatives(count=negatives or UniformNegatives.count)
