"""The first release's scorer, which a `RecencyPrior` takes on to load weights stored with it.

Stored priors depend on every number here, and on `Partners`, so no result may change.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tgplug.core.history_model import Ranking
from tgplug.graph import History
from tgplug.graph.ragged import Grid, find, pair_key, reduce_by, split_key
from tgplug.models.prior.layers import mlp
from tgplug.models.prior.partners import HABIT_DIM, HALF_LIVES, Partners
from tgplug.models.prior.second import EarlierMoment
from tgplug.models.prior.signals import Moment

_HIDDEN = 64
_RANK = 16
WINDOW = 256
"""How many of a source's newest events its pairs are read from."""
# The age of a node's n-th newest event measures its rate, at a scale that grows with n.
_NTH = {
    "all": (1, 2, 4, 16, 64),
    "incoming": (1, 4, 16),
    "earlier fresh": (1, 2, 4, 8, 16, 32, 64),
    "earlier debut": (1, 2, 4, 8, 16, 32),
}
# How many of a node's newest partners a walk follows, at each of its three hops.
_FAN_OUT = (16, 32, 4)
_NEVER = 2.0

NODE_DIM = sum(len(nth) + 1 for nth in _NTH.values()) + 2
PAIR_DIM = 11 + len(HALF_LIVES)
WALK_DIM = 4


class FirstScorer(nn.Module):
    version = 1
    pace: Mapping[str, Any] = {"step_share": 0.25}

    def __init__(self, *, with_attributes: bool) -> None:
        super().__init__()
        self.source = mlp(NODE_DIM + HABIT_DIM, _HIDDEN // 2, _RANK, last_bias=1.0)
        self.target = mlp(NODE_DIM, _HIDDEN // 2, _RANK)
        self.walk = mlp(NODE_DIM + HABIT_DIM, _HIDDEN // 2, WALK_DIM)
        self.trust = nn.Parameter(torch.ones(()))
        self.pair = mlp(PAIR_DIM + 2 * NODE_DIM + HABIT_DIM, _HIDDEN, _HIDDEN, 1)

    def prepare(self, history: History, grid: Grid, t: Tensor, attributes: object) -> Ranking:
        return partial(self, EarlierMoment(history, t), grid)

    def forward(self, moment: Moment, grid: Grid, own: Tensor, src: Tensor) -> Tensor:
        dtype = self.trust.dtype
        bound = moment.bound.expand(len(src))
        pairs = Partners(moment, src, WINDOW)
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
        logits = self.trust * own + logits + grid.lay_out(bonus, pairs.row, pairs.node, len(src))
        return logits + grid.lay_out(nearness, row, node, len(src))


def node_features(moment: Moment, nodes: Tensor, bound: Tensor) -> Tensor:
    """[..., NODE_DIM] for `nodes` after the first `bound` events. Their shapes broadcast."""
    bound = bound.unsqueeze(-1)
    columns = []
    for name, nth in _NTH.items():
        back = torch.tensor(nth, device=nodes.device)
        entries, count = moment.history.index(name).nth_newest(nodes, bound.squeeze(-1), back)
        columns += [_age(bound, entries >> 1), _squash(count).unsqueeze(-1)]
        if name == "all":
            newest = entries[..., :1]
            columns += [_elapsed(moment.times, bound, newest >> 1), (newest & 1).float()]
    return torch.cat(columns, dim=-1)


def pair_features(pairs: Partners, bound: Tensor) -> Tensor:
    """[P, PAIR_DIM + NODE_DIM] of each pair and its partner, after the first `bound` [P] events."""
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

    With them comes how much of the walk ends there [P, WALK_DIM], after two hops and after three.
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
