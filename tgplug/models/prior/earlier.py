"""The scorers of the first two releases, which a `RecencyPrior` takes on to load their weights.

Stored priors depend on every number here, and on the parts that they share with today's scorer.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tgplug._common import full_precision
from tgplug.core.history_model import Ranking
from tgplug.graph import History
from tgplug.graph.history import NodeIndex
from tgplug.graph.ragged import Grid, find, pair_key, reduce_by, split_key
from tgplug.models.attributes import NodeAttributes
from tgplug.models.prior.layers import mlp
from tgplug.models.prior.overlap import Overlap
from tgplug.models.prior.partners import HABIT_DIM, HALF_LIVES, PAIR_DIM, Partners
from tgplug.models.prior.scorer import Candidates, Evidence, Networks
from tgplug.models.prior.signals import INDEXES, NTH, Moment, approval, node_signals
from tgplug.models.prior.walks import WALK_DIM

_NTH = {name: nth for name, nth in NTH.items() if name != "repeat"}
_NODE_DIM = 37
_WINDOW = 1024
EARLIER_INDEXES = {
    f"earlier {name}": partial(INDEXES[name], past="all") for name in ("fresh", "debut", "early")
}
_HIDDEN = 64
_RANK = 16
_FIRST_WINDOW = 256
"""How many of a source's newest events its pairs are read from."""
# The age of a node's n-th newest event measures its rate, at a scale that grows with n.
_FIRST_NTH = {
    "all": (1, 2, 4, 16, 64),
    "incoming": (1, 4, 16),
    "earlier fresh": (1, 2, 4, 8, 16, 32, 64),
    "earlier debut": (1, 2, 4, 8, 16, 32),
}
# How many of a node's newest partners a walk follows, at each of its three hops.
_FAN_OUT = (16, 32, 4)
_NEVER = 2.0

_FIRST_NODE_DIM = sum(len(nth) + 1 for nth in _FIRST_NTH.values()) + 2
_FIRST_WALK_DIM = 4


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


class FirstScorer(nn.Module):
    version = 1
    pace: Mapping[str, Any] = {"step_share": 0.25}

    def __init__(self, *, with_attributes: bool) -> None:
        super().__init__()
        self.source = mlp(_FIRST_NODE_DIM + HABIT_DIM, _HIDDEN // 2, _RANK, last_bias=1.0)
        self.target = mlp(_FIRST_NODE_DIM, _HIDDEN // 2, _RANK)
        self.walk = mlp(_FIRST_NODE_DIM + HABIT_DIM, _HIDDEN // 2, _FIRST_WALK_DIM)
        self.trust = nn.Parameter(torch.ones(()))
        self.pair = mlp(PAIR_DIM + 2 * _FIRST_NODE_DIM + HABIT_DIM, _HIDDEN, _HIDDEN, 1)

    def prepare(self, history: History, grid: Grid, t: Tensor, attributes: object) -> Ranking:
        return partial(self, EarlierMoment(history, t), grid)

    def forward(self, moment: Moment, grid: Grid, own: Tensor, src: Tensor) -> Tensor:
        dtype = self.trust.dtype
        bound = moment.bound.expand(len(src))
        pairs = Partners(moment, src, _FIRST_WINDOW)
        source = torch.cat([node_features(moment, src, bound), pairs.habits], dim=1).to(dtype)
        target = self.target(node_features(moment, grid.dst, moment.bound[:, None]).to(dtype))
        weight = self.source(source)
        if len(target) == 1:
            logits = weight @ target[0].T
        else:
            logits = (target @ weight.unsqueeze(2)).squeeze(2)

        inputs = torch.cat([pair_features(pairs, bound[pairs.row]), source[pairs.row]], dim=1)
        bonus = self.pair(inputs.to(dtype)).squeeze(1).to(logits.dtype)
        row, node, reach = walk_features(pairs, bound)
        nearness = (self.walk(source).index_select(0, row) * reach).sum(1)
        logits = grid.add_pairs(self.trust * own + logits, pairs.row, pairs.node, bonus)
        return grid.add_pairs(logits, row, node, nearness)


def node_features(moment: Moment, nodes: Tensor, bound: Tensor) -> Tensor:
    """[..., _FIRST_NODE_DIM] for `nodes` after the first `bound` events. Their shapes broadcast."""
    bound = bound.unsqueeze(-1)
    columns = []
    for name, nth in _FIRST_NTH.items():
        back = torch.tensor(nth, device=nodes.device)
        entries, count = moment.history.index(name).nth_newest(nodes, bound.squeeze(-1), back)
        columns += [_age(bound, entries >> 1), _squash(count).unsqueeze(-1)]
        if name == "all":
            newest = entries[..., :1]
            columns += [_elapsed(moment.times, bound, newest >> 1), (newest & 1).float()]
    return torch.cat(columns, dim=-1)


def pair_features(pairs: Partners, bound: Tensor) -> Tensor:
    """Signals [P, ...] of each pair and its partner, after the first `bound` [P] events."""
    features = [
        *(_age(bound, e_id) for e_id in (pairs.last_sent, pairs.last_received, pairs.first)),
        _elapsed(pairs.moment.times, bound, pairs.last),
        *(2 * _squash(count) for count in pairs.counts),
        pairs.share,
        (pairs.rank == 0).float(),
        (pairs.last_received >= pairs.last_sent).float(),
        *(pairs.per_pair(0.5 ** (pairs.back / life)) / life for life in HALF_LIVES),
    ]
    return torch.column_stack([*features, node_features(pairs.moment, pairs.node, bound)])


def walk_features(partners: Partners, bound: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows [P] and nodes [P] that are no partner of a source, but a short walk away from it.

    With them comes how much of the walk ends there [P, 4], after two hops and after three.
    Two hops find friends of friends. Three find what others who visited the same items visited.
    """
    history = partners.moment.history
    src = partners.src
    node = previous = src
    row = torch.arange(len(src), device=src.device)
    mass = torch.ones_like(src, dtype=torch.float32)
    hops = []
    for fan_out in _FAN_OUT:
        walker, entries = history.index("earlier fresh").newest(node, bound[row], fan_out)
        mass = mass * torch.bincount(walker, minlength=len(node)).float().rsqrt()
        step = history.other_end(entries)
        onward = (step != previous[walker]) & (step != src[row[walker]])
        walker = walker[onward]
        row = row[walker]
        previous = node[walker]
        node = step[onward]
        mass = mass[walker]
        hops.append((pair_key(row, node), mass))
    keys, masses = zip(*hops[1:], strict=True)
    ends, end = torch.cat(keys).unique(return_inverse=True)
    parts = zip(end.split([len(key) for key in keys]), masses, strict=True)
    total = torch.stack([reduce_by(at, mass, len(ends), "sum") for at, mass in parts], dim=1)
    is_new = ~find(pair_key(partners.row, partners.node), ends)[1]
    features = torch.cat([(3 * total).log1p(), (30 * total).log1p() / 2], dim=1)
    return *split_key(ends[is_new]), features[is_new]


def _squash(count: Tensor) -> Tensor:
    return count.float().log1p() / 8


def _age(bound: Tensor, e_id: Tensor) -> Tensor:
    """Events since `e_id`, which is -1 for never."""
    return _squash(bound - 1 - e_id).where(e_id >= 0, _NEVER)


def _elapsed(t: Tensor, bound: Tensor, e_id: Tensor) -> Tensor:
    """Time from `e_id` to the newest visible event, in mean gaps."""
    now = t[(bound - 1).clamp(min=0)]
    share = (now - t[e_id]).double() / (now - t[0]).double()
    return _squash(share.nan_to_num(0) * bound).where(e_id >= 0, _NEVER)
