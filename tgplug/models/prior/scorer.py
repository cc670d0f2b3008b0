"""The networks that turn the prior's signals into logits."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from tgplug._common import full_precision
from tgplug.core.history_model import Ranking, kept
from tgplug.graph import History
from tgplug.graph.grid import Grid
from tgplug.graph.ragged import gather, where_each
from tgplug.models.attributes import NodeAttributes
from tgplug.models.prior.layers import mlp, sum_by
from tgplug.models.prior.overlap import Described, Overlap
from tgplug.models.prior.partners import HABIT_DIM, PAIR_DIM, Partners
from tgplug.models.prior.signals import NODE_DIM, Moment, node_signals
from tgplug.models.prior.walks import WALK_DIM, Walks

_SOURCE_DIM = NODE_DIM + HABIT_DIM
# Beside the walks: the model's logit, the attributes' overlap, and whether both ends are one node.
_CELL_DIM = WALK_DIM + 3
_NARROW = 32
_WIDE = 64
_RANK = 16
# Whether a pair has met moves its logit furthest, so that network's output is magnified.
_PAIR_GAIN = 2.0


class Candidates(NamedTuple):
    """All that depends on the destinations and the state, but not on who asks."""

    moment: Moment
    grid: Grid
    signals: Tensor
    """[B or 1, K, NODE_DIM]"""
    appeal: Tensor
    """[B or 1, K, _RANK]"""
    hidden: Tensor
    """[B or 1, K, _NARROW]: their share of the first layer of the network for reached nodes."""
    described: Described | None


class Scorer(nn.Module):
    """A product of low rank for all pairs, and a network for the few that something connects."""

    version = 2
    pace: Mapping[str, Any] = {"step_share": 0.5, "fit_steps": 60, "batch_size": 128}
    """The options of its `TrainingStage`."""

    def __init__(self, *, with_attributes: bool) -> None:
        super().__init__()
        self.trust = nn.Parameter(torch.ones(()))
        # From 0, or events with weights would meet random networks after a fit without any.
        self.heed_weights = nn.Parameter(torch.zeros(()))
        self.source = mlp(_SOURCE_DIM, _NARROW, _RANK + 1, last_bias=1.0)
        self.target = mlp(NODE_DIM, _NARROW, _RANK)
        # It would shift a source's whole row, so its gradient would be nothing but rounding noise.
        self.target[-1].register_parameter("bias", None)
        self.walks = Walks()
        self.pair = mlp(PAIR_DIM + NODE_DIM + _SOURCE_DIM + _CELL_DIM, _WIDE, _WIDE, 1)
        self.reached_source = nn.Linear(_SOURCE_DIM, _NARROW)
        self.reached_target = nn.Linear(NODE_DIM, _NARROW, bias=False)
        self.reached_cell = nn.Linear(_CELL_DIM, _NARROW, bias=False)
        self.reached = nn.Parameter(torch.zeros(_NARROW + _CELL_DIM))
        self.overlap = Overlap(_SOURCE_DIM) if with_attributes else None

    def prepare(
        self, history: History, grid: Grid, t: Tensor, attributes: NodeAttributes | None
    ) -> Ranking:
        """A function from the model's own logits [B, K] and `src` [B] to those with the prior."""
        with full_precision(t.device):  # Masses and ages overflow half precision.
            moment = Moment(history, t)
            nodes = grid.dst.T
            signals = kept(
                "signals", lambda: self._inputs(node_signals(moment, nodes).transpose(0, 1))
            )
            described = None if attributes is None else Described(attributes, grid.dst.flatten())
            appeal = kept("appeal", lambda: self.target(signals))
            hidden = kept("hidden", lambda: self.reached_target(signals))
        return partial(self, Candidates(moment, grid, signals, appeal, hidden, described))

    def forward(self, candidates: Candidates, own: Tensor, src: Tensor) -> Tensor:
        moment, grid, _, appeal, _, described = candidates
        with full_precision(src.device):
            own = own.to(self.trust.dtype)
            partners = Partners(moment, src)
            habits = 2 * partners.habits - 1
            source = self._inputs(torch.cat([habits, node_signals(moment, src)], dim=1))
            taste, trust = self.source(source).split([_RANK, 1], dim=1)
            logits = (self.trust * trust * own).contiguous()
            if len(appeal) == 1:
                logits.addmm_(taste, appeal[0].T)
            else:
                logits += (appeal @ taste.unsqueeze(2)).squeeze(2)
            overlap = None
            if self.overlap is not None and described is not None:
                overlap = self.overlap(partners, source, described, grid.width)
                logits += overlap
            return grid.add(logits, *self._connected(candidates, partners, source, own, overlap))

    def _inputs(self, signals: Tensor) -> Tensor:
        signals = signals.to(self.trust.dtype)
        return torch.cat([signals[..., :-1], self.heed_weights * signals[..., -1:]], dim=-1)

    def _connected(
        self, dst: Candidates, partners: Partners, source: Tensor, own: Tensor, match: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The cells of partners, of reached nodes and of the sources, and what to add there."""
        grid = dst.grid
        src = partners.src
        size = own.numel()
        arrivals = self.walks(partners, grid)
        partner_cells = grid.cells(partners.row, partners.node)
        own_cells = grid.cells(torch.arange(len(src), device=src.device), src)
        is_connected = torch.zeros(size + 1, dtype=torch.bool, device=src.device)
        for some in (own_cells, partner_cells, *(walk.cells for walk in arrivals)):
            is_connected.index_fill_(0, some, True)  # The spare last place takes each -1.
        listed, cells = where_each(partner_cells >= 0, is_connected[:size])
        slot = cells.new_empty(size)
        slot.index_copy_(0, cells, torch.arange(len(cells), device=src.device))

        row = cells // grid.width
        column = cells - row * grid.width
        masses = [sum_by(gather(slot, walk.cells), walk.mass, len(cells)) for walk in arrivals]
        logit = (gather(own.flatten(), cells) / 3).nan_to_num(0).clamp(-8, 8)
        match = torch.zeros_like(logit) if match is None else match[row, column]
        is_source = cells == gather(own_cells, row)
        others = [signal.to(source.dtype) for signal in (logit, match, is_source)]
        signals = torch.cat([torch.cat(masses).log1p(), torch.stack(others)]).T

        target = column if len(dst.signals) == 1 else cells
        hidden = dst.hidden.flatten(0, 1).index_select(0, target)
        hidden += self.reached_source(source).index_select(0, row)
        hidden.addmm_(signals, self.reached_cell.weight.T)
        values = silu(hidden) @ self.reached[:_NARROW] + signals @ self.reached[_NARROW:]

        at = gather(slot, partner_cells[listed])
        inputs = [
            self._inputs(partners.signals()[listed]),
            dst.signals.flatten(0, 1).index_select(0, target[at]),
            source.index_select(0, row[at]),
            signals.index_select(0, at),
        ]
        of_partners = _PAIR_GAIN * self.pair(torch.cat(inputs, dim=1)).squeeze(1)
        return cells, values.index_copy(0, at, of_partners)
