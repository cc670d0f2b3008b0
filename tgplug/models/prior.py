"""A learned score from pair and item history, on top of any model's own."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from tgplug._common import seeded
from tgplug.adapters import HistoryModel, TemporalModel, with_history
from tgplug.adapters.contract import State
from tgplug.graph import Events
from tgplug.graph.ragged import find, pair_key
from tgplug.models.prior_features import (
    HABIT_DIM,
    INDEXES,
    NODE_DIM,
    PAIR_DIM,
    WALK_DIM,
    node_features,
    pair_features,
    walk_features,
)

_HIDDEN, _RANK = 64, 16


class RecencyPrior(HistoryModel):
    """Adds to `model`'s logits a small learned score from pair and item history.

    Every destination gets a term from its recent rates of visits, weighed by the source's own
    activity. A pair that has occurred gets a term from its age, count, share and rank in the
    source's history, and one that has not from the short walks that join its ends. All start at
    zero and are learned, as is how far to trust the model, so the prior favours repeats only where
    the data does. It reads the model's own history and keeps no table of pairs.

    Args:
        model: Any `TemporalModel`. The result is one too.
    """

    def __init__(self, model: TemporalModel) -> None:
        base = with_history(model)
        super().__init__(base.num_nodes, like=base._like, clock=base.clock)
        self.model = base
        self.looks_back, self.max_nodes = base.looks_back, base.max_nodes
        self.history = base.history
        for name, selector in INDEXES.items():
            self.history.add_index(name, selector)
        cpu = torch.device("cpu")
        with seeded(cpu, "prior"), cpu:
            self.scorer = _Scorer().to(base.device, base.dtype)

    @property
    def num_nodes(self) -> int:
        return self.model.num_nodes

    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        return self.on_top_of(self.model.score_rows(src, dst, t), src, dst, t)

    def on_top_of(self, own: Tensor, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        """`score_rows`, given the model's `own` logits [B, K]."""
        history, scorer = self.history, self.scorer
        bound = history.bound(t)
        own_bound = bound.expand(len(src))
        pairs = pair_features(history, src, own_bound)
        source = torch.cat([node_features(history, src, own_bound), pairs.habits], dim=1)
        source = source.to(self.dtype)
        target = scorer.target(node_features(history, dst, bound.unsqueeze(1)).to(self.dtype))
        weight = scorer.source(source)
        if len(target) == 1:
            logits = weight @ target[0].T
        else:
            logits = (target @ weight.unsqueeze(2)).squeeze(2)

        partner = node_features(history, pairs.node, own_bound[pairs.row])
        inputs = torch.cat([pairs.features, partner, source[pairs.row]], dim=1).to(self.dtype)
        bonus = scorer.pair(inputs).squeeze(1).to(logits.dtype)
        reach = walk_features(history, src, own_bound, pairs)
        nearness = (scorer.walk(source).index_select(0, reach.row) * reach.features).sum(1)
        return (
            scorer.trust * own
            + logits
            + _lay_out(bonus, pairs.row, pairs.node, dst, len(src))
            + _lay_out(nearness, reach.row, reach.node, dst, len(src))
        )

    # The state is the model's alone.

    def embed(self, nodes: Any, t: Any = None) -> Tensor:
        return self.model.embed(nodes, t)

    def layers(self, nodes: Any, t: Any = None) -> list[Tensor]:
        return self.model.layers(nodes, t)

    def newest(self) -> Tensor | None:
        return self.model.newest()

    def read_times(self, t: Any, rows: int) -> Tensor:
        return self.model.read_times(t, rows)

    def admit(self, data: Any) -> Events:
        self.model.max_nodes = self.max_nodes
        return self.model.admit(data)

    def _absorb(self, events: Events) -> None:
        self.model.advance(events)

    def resize(self, num_nodes: int, x: Tensor | None = None) -> None:
        self.model.resize(num_nodes, x)

    def snapshot(self) -> State:
        return self.model.snapshot()

    def restore(self, state: State) -> None:
        self.model.restore(state)

    def reset(self) -> None:
        self.model.reset()

    def bookmark(self, nodes: Tensor, depth: int = 0) -> State:
        return self.model.bookmark(nodes, depth)

    def rewind(self, mark: State) -> None:
        self.model.rewind(mark)

    def forget(self, count: int) -> None:
        self.model.forget(count)

    def settings(self) -> dict[str, Any]:
        return self.model.settings() | {"max_nodes": self.max_nodes}

    def configure(self, settings: Mapping[str, Any]) -> None:
        self.model.configure(settings)
        super().configure(settings)


class _Scorer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.source = _mlp(NODE_DIM + HABIT_DIM, _HIDDEN // 2, _RANK, last_bias=1.0)
        self.target = _mlp(NODE_DIM, _HIDDEN // 2, _RANK)
        self.walk = _mlp(NODE_DIM + HABIT_DIM, _HIDDEN // 2, WALK_DIM)
        self.trust = nn.Parameter(torch.ones(()))
        self.pair = _mlp(PAIR_DIM + 2 * NODE_DIM + HABIT_DIM, _HIDDEN, _HIDDEN, 1)


def _mlp(*widths: int, last_bias: float = 0.0) -> nn.Sequential:
    """A network whose output starts as the constant `last_bias`."""
    layers: list[nn.Module] = []
    for width, next_width in pairwise(widths[:-1]):
        layers += [nn.Linear(width, next_width), nn.SiLU()]
    last = nn.Linear(widths[-2], widths[-1])
    nn.init.zeros_(last.weight)
    nn.init.constant_(last.bias, last_bias)
    return nn.Sequential(*layers, last)


def _lay_out(values: Tensor, row: Tensor, node: Tensor, dst: Tensor, rows: int) -> Tensor:
    """The `values` [P] of the sorted pairs (`row`, `node`) on the grid of `dst`; 0 elsewhere."""
    if len(dst) > 1:
        asked = pair_key(torch.arange(rows, device=dst.device).unsqueeze(1), dst)
        place, found = find(pair_key(row, node), asked)
        return torch.cat([values, values.new_zeros(1)])[place.where(found, -1)]
    columns, inverse = dst[0].unique(return_inverse=True)
    place, found = find(columns, node)
    grid = values.new_zeros(rows, len(columns)).index_put((row[found], place[found]), values[found])
    return grid.index_select(1, inverse)
