"""The networks that turn the prior's signals into logits."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tgplug._common import full_precision
from tgplug.core.history_model import kept
from tgplug.graph import History
from tgplug.graph.arrays import add_product, as_arrays, cast, library, linear, silu
from tgplug.graph.ragged import Grid, gather, positions, sum_by, where_each
from tgplug.models.attributes import NodeAttributes
from tgplug.models.prior.factors import Factors, OfCells
from tgplug.models.prior.layers import mlp
from tgplug.models.prior.meanings import ANY, TREND_DIM, TYPE_DIM, Types, Verdicts
from tgplug.models.prior.overlap import Described, Overlap
from tgplug.models.prior.partners import CHANNELS, HABIT_DIM, PAIR_DIM, VISITS_DIM, Habits, Partners
from tgplug.models.prior.signals import IS_COLD, NODE_DIM, Moment, node_signals
from tgplug.models.prior.walks import WALK_DIM, Arrivals, Walks

_NARROW = 32
_WIDE = 64
_RANK = 16
# Whether a pair has met moves its logit furthest, so that network's output is magnified.
_PAIR_GAIN = 2.0
_RANKS_OF_STRANGERS = 4
_ROWS_IN_CACHE = 32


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
    of_cells: list[OfCells]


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
        return cast(node_signals(moment, nodes), self.trust.dtype)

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
        """The model's `own` logits [B, K] with the prior. An array is changed in place."""
        xp = library(own)
        own = cast(own, self.trust.dtype)
        match = None
        if self.overlap is not None and dst.described is not None:
            is_cold = dst.signals[..., IS_COLD]
            match = self.overlap(found.partners, found.source, dst.described, is_cold)
        cells, values = self._connected(dst, found, own, match)
        tastes = self.tastes(found)
        trust = self.trust * tastes[:, _RANK:]
        logits = xp.multiply(own, trust, out=own) if xp is np else (trust * own).contiguous()
        if len(dst.appeal) == 1:
            add_product(logits, tastes[:, :_RANK], dst.appeal[0])
        else:
            logits += (tastes[:, None, :_RANK] @ dst.appeal).squeeze(1)
        if match is not None:
            logits += match
        return dst.grid.add(logits, cells, values)

    def _connected(
        self, dst: Candidates, found: Evidence, own: Tensor, match: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The cells of partners, of reached nodes and of the sources, and what to add there."""
        xp = library(own)
        partners, source, pairs, arrivals, of_cells = found
        grid = dst.grid
        partner_cells = grid.cells(partners.row, partners.node)
        own_cells = grid.cells(positions(partners.src), partners.src)
        size = len(own) * grid.width
        is_connected = xp.zeros(size + 1, dtype=xp.bool, device=own.device)
        for some in (own_cells, partner_cells, *(walk.cells for walk in arrivals)):
            is_connected[some] = xp.ones_like(some, dtype=xp.bool)  # A -1 marks the spare last.
        listed, cells = where_each(partner_cells >= 0, is_connected[:size])
        slot = xp.empty(size, dtype=xp.int32, device=own.device)
        slot[cells] = cast(positions(cells), xp.int32)

        def slots(some: Tensor) -> Tensor:
            return cast(gather(slot, some), xp.int64)

        row = cells // grid.width
        column = cells - row * grid.width
        target = column if len(dst.signals) == 1 else cells
        masses = [sum_by(slots(at), mass, len(cells)) for at, mass in arrivals]
        logit = gather(own.ravel(), cells) / 3
        logit = xp.where(logit == logit, logit, 0).clip(-8, 8)  # NaN becomes 0.
        match = xp.zeros_like(logit) if match is None else match[row, column]
        is_source = cells == gather(own_cells, row)
        others = [logit, match, is_source, *(of(partners, row, target) for of in of_cells)]
        others = [cast(signal, source.dtype)[None] for signal in others]
        signals = cast(xp.concatenate([xp.log1p(xp.concatenate(masses)), *others]).T, source.dtype)

        hidden = gather(dst.hidden.reshape(-1, _NARROW), target)
        hidden += gather(self.reached_source(source), row)
        add_product(hidden, signals, self.reached_cell.weight.T)
        values = linear(silu(hidden), self.reached[None, :_NARROW])
        values = add_product(values, signals, self.reached[_NARROW:, None])[:, 0]

        at = slots(gather(partner_cells, listed))
        about = gather(dst.signals.reshape(-1, dst.signals.shape[-1]), gather(target, at))
        parts = gather(pairs, listed), about, gather(source, gather(row, at)), signals[at]
        values[at] = _PAIR_GAIN * self.pair(xp.concatenate(parts, 1))[:, 0]
        return cells, values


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
        taste: Any = self.source[-1]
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
    ) -> "Prepared":
        with full_precision(t.device):  # Masses and ages overflow half precision.
            moment = Moment(history, t)
            dst = self.candidates(moment, grid, attributes)
            standing = None
            if moment.usual_weight is not None:
                standing = kept("standing", lambda: self.verdicts.for_anyone(moment, grid.dst.T).T)
            return Prepared(self, dst, self._factors.prepare(moment, grid.dst), standing)

    def tastes(self, found: Evidence) -> Tensor:
        is_known = found.partners.length[:, None] > 0
        return library(is_known).where(is_known, super().tastes(found), self.stranger)

    def evidence(
        self, dst: Candidates, affinity: OfCells, src: Tensor, kind: Tensor | None
    ) -> Evidence:
        xp = library(src)
        moment = dst.moment
        partners = Partners(moment, src)
        if not moment.history.has_types:
            asked = xp.zeros((len(src), TYPE_DIM), dtype=self.trust.dtype, device=src.device)
            relevance = None
            trend = Arrivals(src[:0], asked.T[:TREND_DIM, :0])
        else:
            kind = xp.full_like(src, ANY) if kind is None else kind
            asked = self.types.asked(kind)
            relevance = self.types.relevance(partners, kind, asked)
            trend = self.types.trend(moment, kind, dst.grid)
        counts, visits = self.habits(partners, relevance)
        habits = cast(2 * partners.habits - 1, asked.dtype)
        source = xp.concatenate([habits, self.about(moment, src), visits, asked], 1)
        pairs = xp.concatenate([cast(partners.signals(), counts.dtype), counts], 1)
        arrivals = [*self.walks(partners, dst.grid), trend]
        return Evidence(partners, source, pairs, arrivals, [affinity])


class Prepared(NamedTuple):
    """A function from the model's own logits [B, K] and `src` [B] to those with the prior."""

    scorer: Scorer
    dst: Candidates
    affinity: OfCells
    standing: Tensor | None
    """[B or 1, K] by everyone's weights, if the events have any."""

    def __call__(self, own: Tensor, src: Tensor, kind: Tensor | None = None) -> Tensor:
        scorer, dst, affinity, standing = self
        with full_precision(torch.device(src.device)):
            found = scorer.evidence(dst, affinity, src, kind)
            logits = scorer.logits(dst, found, own)
            if standing is None:
                return logits
            logits += standing
            return scorer.verdicts.add_own(logits, found.partners, dst.grid)

    def on_arrays(self, *, in_place: bool) -> Callable[..., Tensor]:
        """The same function, several times faster for few sources."""
        twin = as_arrays(self)

        @np.errstate(all="ignore")  # As torch does, for what is masked later.
        def logits(own: Tensor, *asked: Tensor) -> Tensor:
            own = own.to(self.scorer.trust.dtype, copy=not in_place).contiguous()
            arrays = [one.numpy() for one in (own, *asked)]
            for first in range(0, len(own), _ROWS_IN_CACHE):
                twin(*(one[first : first + _ROWS_IN_CACHE] for one in arrays))  # Into `own`.
            return own

        return logits
