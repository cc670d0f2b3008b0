"""The networks that turn the prior's signals into logits."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from tgplug._common import full_precision
from tgplug.core.history_model import Ranking, kept
from tgplug.graph import History
from tgplug.graph.ragged import Grid, gather, where_each
from tgplug.models.attributes import NodeAttributes
from tgplug.models.prior.factors import Affinity, Factors
from tgplug.models.prior.habits import CHANNELS, VISITS_DIM, Habits
from tgplug.models.prior.layers import mlp, sum_by
from tgplug.models.prior.overlap import Described, Overlap
from tgplug.models.prior.partners import HABIT_DIM, PAIR_DIM, Partners
from tgplug.models.prior.signals import IS_COLD, NODE_DIM, Moment, node_signals
from tgplug.models.prior.types import ANY, TREND_DIM, TYPE_DIM, Types
from tgplug.models.prior.verdicts import Verdicts
from tgplug.models.prior.walks import WALK_DIM, Arrivals, Walks

_NARROW = 32
_WIDE = 64
_RANK = 16
# Whether a pair has met moves its logit furthest, so that network's output is magnified.
_PAIR_GAIN = 2.0
_RANKS_OF_STRANGERS = 4


class Candidates(NamedTuple):
    """All that depends on the destinations and the state, but not on who asks."""

    moment: Moment
    grid: Grid
    signals: Tensor
    """[B or 1, K, NODE_DIM]"""
    appeal: Tensor
    """[B or 1, _RANK, K]"""
    hidden: Tensor
    """[B or 1, K, _NARROW]: their share of the first layer of the network for reached nodes."""
    described: Described | None


class Evidence(NamedTuple):
    """What the history says about B sources."""

    partners: Partners
    source: Tensor
    """Signals [B, ...] of the sources."""
    pairs: Tensor
    """Signals [P, ...] of the partners."""
    arrivals: list[Arrivals]
    of_cells: list[Callable[[Tensor, Tensor], Tensor]]
    """Each gives a signal [M] for M pairs, from their rows and their candidates' places."""


class Networks(nn.Module):
    """A product of low rank for all pairs, and a network for the few that something connects.

    Args:
        node: The number of signals of a destination.
        source: That of a source.
        pair: That of a pair that has met.
        cell: The channels of all `Arrivals`, and the signals of all pairs.
        with_attributes: Whether destinations are matched by their attributes.
    """

    pace: Mapping[str, Any] = {"step_share": 0.5, "fit_steps": 60, "batch_size": 128}
    """The options of its `TrainingStage`."""

    def __init__(
        self, *, node: int, source: int, pair: int, cell: int, with_attributes: bool
    ) -> None:
        super().__init__()
        cell += 3  # The model's logit, the attributes' overlap, and being the source.
        self.trust = nn.Parameter(torch.ones(()))
        self.source = mlp(source, _NARROW, _RANK + 1, last_bias=1.0)
        self.target = mlp(node, _NARROW, _RANK)
        # It would shift a source's whole row, so its gradient would be nothing but rounding noise.
        self.target[-1].register_parameter("bias", None)
        self.walks = Walks()
        self.pair = mlp(pair + node + source + cell, _WIDE, _WIDE, 1)
        self.reached_source = nn.Linear(source, _NARROW)
        self.reached_target = nn.Linear(node, _NARROW, bias=False)
        self.reached_cell = nn.Linear(cell, _NARROW, bias=False)
        self.reached = nn.Parameter(torch.zeros(_NARROW + cell))
        self.overlap = Overlap(source) if with_attributes else None

    def about(self, moment: Moment, nodes: Tensor) -> Tensor:
        """Signals [..., R, node] of `nodes` [..., R or 1]."""
        return node_signals(moment, nodes).to(self.trust.dtype)

    def tastes(self, found: Evidence) -> Tensor:
        """[B, _RANK + 1]: what each source likes in a destination, and its trust in the model."""
        return self.source(found.source)

    def candidates(
        self, moment: Moment, grid: Grid, attributes: NodeAttributes | None
    ) -> Candidates:
        signals = kept("signals", lambda: self.about(moment, grid.dst.T).transpose(0, 1))
        appeal = kept("appeal", lambda: self.target(signals).mT.contiguous())
        hidden = kept("hidden", lambda: self.reached_target(signals))
        described = None if attributes is None else Described(attributes, grid.dst.flatten())
        return Candidates(moment, grid, signals, appeal, hidden, described)

    def logits(self, dst: Candidates, found: Evidence, own: Tensor) -> Tensor:
        """The model's `own` logits [B, K] with the prior."""
        own = own.to(self.trust.dtype)
        taste, trust = self.tastes(found).split([_RANK, 1], dim=1)
        logits = (self.trust * trust * own).contiguous()
        if len(dst.appeal) == 1:
            logits.addmm_(taste, dst.appeal[0])
        else:
            logits += (taste.unsqueeze(1) @ dst.appeal).squeeze(1)
        match = None
        if self.overlap is not None and dst.described is not None:
            is_cold = dst.signals[..., IS_COLD]
            match = self.overlap(found.partners, found.source, dst.described, is_cold)
            logits += match
        return dst.grid.add(logits, *self._connected(dst, found, own, match))

    def _connected(
        self, dst: Candidates, found: Evidence, own: Tensor, match: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The cells of partners, of reached nodes and of the sources, and what to add there."""
        partners, source, pairs, arrivals, of_cells = found
        grid = dst.grid
        src = partners.src
        size = own.numel()
        partner_cells = grid.cells(partners.row, partners.node)
        own_cells = grid.cells(torch.arange(len(src), device=src.device), src)
        is_connected = torch.zeros(size + 1, dtype=torch.bool, device=src.device)
        for some in (own_cells, partner_cells, *(walk.cells for walk in arrivals)):
            is_connected.index_fill_(0, some, True)  # The spare last place takes each -1.
        listed, cells = where_each(partner_cells >= 0, is_connected[:size])
        slot = cells.new_empty(size, dtype=torch.int32)
        slot.index_copy_(0, cells, torch.arange(len(cells), dtype=slot.dtype, device=src.device))

        row = cells // grid.width
        column = cells - row * grid.width
        target = column if len(dst.signals) == 1 else cells
        masses = [sum_by(gather(slot, at).long(), mass, len(cells)) for at, mass in arrivals]
        logit = (gather(own.flatten(), cells) / 3).nan_to_num(0).clamp(-8, 8)
        match = torch.zeros_like(logit) if match is None else match[row, column]
        is_source = cells == gather(own_cells, row)
        others = [logit, match, is_source, *(signal(row, target) for signal in of_cells)]
        others = [signal.to(source.dtype) for signal in others]
        signals = torch.cat([torch.cat(masses).log1p(), torch.stack(others)]).T.to(source.dtype)

        hidden = dst.hidden.flatten(0, 1).index_select(0, target)
        hidden += self.reached_source(source).index_select(0, row)
        hidden.addmm_(signals, self.reached_cell.weight.T)
        values = silu(hidden) @ self.reached[:_NARROW] + signals @ self.reached[_NARROW:]

        at = gather(slot, gather(partner_cells, listed)).long()
        first, *later = cast(list[nn.Linear], self.pair)
        widths = [part.size(-1) for part in (pairs, dst.signals, source, signals)]
        of_pair, of_target, of_source, of_cell = first.weight.split(widths, dim=1)
        # The first layer in parts, so that a source's share is computed once and not for each pair.
        hidden = linear(source, of_source, first.bias).index_select(0, gather(row, at))
        hidden.addmm_(pairs.index_select(0, listed), of_pair.T)
        hidden.addmm_(dst.signals.flatten(0, 1).index_select(0, gather(target, at)), of_target.T)
        hidden.addmm_(signals.index_select(0, at), of_cell.T)
        for layer in later:
            hidden = layer(hidden)
        return cells, values.index_copy(0, at, _PAIR_GAIN * hidden.squeeze(1))


class Scorer(Networks):
    """Gathers today's evidence for the networks."""

    version = 3

    def __init__(self, *, with_attributes: bool) -> None:
        super().__init__(
            node=NODE_DIM,
            source=HABIT_DIM + NODE_DIM + VISITS_DIM + TYPE_DIM,
            pair=PAIR_DIM + CHANNELS,
            cell=WALK_DIM + 1 + TREND_DIM,
            with_attributes=with_attributes,
        )
        # Not all alike, or the ranks would get one gradient and stay copies of each other.
        taste = cast(nn.Linear, self.source[-1])
        nn.init.normal_(taste.weight[:_RANK], std=0.3)
        nn.init.normal_(taste.bias[:_RANK], mean=0.5, std=0.5)
        # Strangers all look alike and want other things, so they start with ranks of their own.
        is_theirs = torch.arange(_RANK + 1) < _RANKS_OF_STRANGERS
        taste.weight.data[is_theirs] = taste.bias.data[is_theirs] = 0
        self.stranger = nn.Parameter(torch.cat([2.0 * is_theirs[:-1], torch.ones(1)]))
        self.habits = Habits()
        self.types = Types()
        self.verdicts = Verdicts()
        self._factors = Factors()

    def prepare(
        self, history: History, grid: Grid, t: Tensor, attributes: NodeAttributes | None
    ) -> Ranking:
        """A function from the model's own logits [B, K] and `src` [B] to those with the prior."""
        with full_precision(t.device):  # Masses and ages overflow half precision.
            moment = Moment(history, t)
            dst = self.candidates(moment, grid, attributes)
            standing = None
            if moment.usual_weight is not None:
                standing = kept("standing", lambda: self.verdicts.for_anyone(moment, grid.dst.T).T)
            return partial(self, dst, self._factors.prepare(moment, grid.dst), standing)

    def forward(
        self,
        dst: Candidates,
        affinity: Affinity,
        standing: Tensor | None,
        own: Tensor,
        src: Tensor,
        kind: Tensor | None = None,
    ) -> Tensor:
        with full_precision(src.device):
            found = self._evidence(dst, affinity, src, kind)
            logits = self.logits(dst, found, own)
            if standing is None:
                return logits
            return self.verdicts.add_own(logits.add_(standing), found.partners, dst.grid)

    def tastes(self, found: Evidence) -> Tensor:
        return super().tastes(found).where(found.partners.length.unsqueeze(1) > 0, self.stranger)

    def _evidence(
        self, dst: Candidates, affinity: Affinity, src: Tensor, kind: Tensor | None
    ) -> Evidence:
        moment = dst.moment
        partners = Partners(moment, src)
        if not moment.history.has_types:
            asked = self.trust.new_zeros(len(src), TYPE_DIM)
            relevance = None
            trend = Arrivals(src[:0], asked.new_zeros(TREND_DIM, 0))
        else:
            kind = torch.full_like(src, ANY) if kind is None else kind
            asked = self.types.asked(kind)
            relevance = self.types.relevance(partners, kind, asked)
            trend = self.types.trend(moment, kind, dst.grid)
        counts, visits = self.habits(partners, relevance)
        habits = (2 * partners.habits - 1).to(asked.dtype)
        source = torch.cat([habits, self.about(moment, src), visits, asked], dim=1)
        pairs = torch.cat([partners.signals().to(counts.dtype), counts], dim=1)
        arrivals = [*self.walks(partners, dst.grid), trend]
        return Evidence(partners, source, pairs, arrivals, [partial(affinity, partners)])
