"""The first release's scorer, which a `RecencyPrior` takes on to load weights stored with it.

Stored priors depend on every number here, so nothing in this file may change its results.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tgplug.core.history_model import Ranking
from tgplug.graph import History
from tgplug.graph.grid import Grid
from tgplug.graph.history import SOURCE
from tgplug.graph.ragged import find, pair_key, rank_in_group, reduce_by, split_key
from tgplug.models.prior.layers import mlp

_HIDDEN = 64
_RANK = 16
WINDOW = 256
"""How many of a source's newest events its pairs are read from."""
# The age of a node's n-th newest event measures its rate, at a scale that grows with n.
_NTH = {
    "all": (1, 2, 4, 16, 64),
    "incoming": (1, 4, 16),
    "fresh": (1, 2, 4, 8, 16, 32, 64),
    "debut": (1, 2, 4, 8, 16, 32),
}
# How many of a node's newest partners a walk follows, at each of its three hops.
_FAN_OUT = (16, 32, 4)
_HALF_LIVES = (2.0, 8.0, 32.0)
_NEVER = 2.0

NODE_DIM = sum(len(nth) + 1 for nth in _NTH.values()) + 2
PAIR_DIM = 11 + len(_HALF_LIVES)
HABIT_DIM = 3
WALK_DIM = 4


class FirstScorer(nn.Module):
    version = 1
    pace: Mapping[str, Any] = {"step_share": 0.25}

    def __init__(self) -> None:
        super().__init__()
        self.source = mlp(NODE_DIM + HABIT_DIM, _HIDDEN // 2, _RANK, last_bias=1.0)
        self.target = mlp(NODE_DIM, _HIDDEN // 2, _RANK)
        self.walk = mlp(NODE_DIM + HABIT_DIM, _HIDDEN // 2, WALK_DIM)
        self.trust = nn.Parameter(torch.ones(()))
        self.pair = mlp(PAIR_DIM + 2 * NODE_DIM + HABIT_DIM, _HIDDEN, _HIDDEN, 1)

    def prepare(self, history: History, grid: Grid, t: Tensor, attributes: object) -> Ranking:
        return partial(self, history, grid=grid, t=t)

    def forward(self, history: History, own: Tensor, src: Tensor, grid: Grid, t: Tensor) -> Tensor:
        dst = grid.dst
        dtype = self.trust.dtype
        bound = history.bound(t)
        own_bound = bound.expand(len(src))
        pairs = pair_features(history, src, own_bound)
        source = torch.cat([node_features(history, src, own_bound), pairs.habits], dim=1)
        source = source.to(dtype)
        target = self.target(node_features(history, dst, bound.unsqueeze(1)).to(dtype))
        weight = self.source(source)
        if len(target) == 1:
            logits = weight @ target[0].T
        else:
            logits = (target @ weight.unsqueeze(2)).squeeze(2)

        partner = node_features(history, pairs.node, own_bound[pairs.row])
        inputs = torch.cat([pairs.features, partner, source[pairs.row]], dim=1).to(dtype)
        bonus = self.pair(inputs).squeeze(1).to(logits.dtype)
        reach = walk_features(history, src, own_bound, pairs)
        nearness = (self.walk(source).index_select(0, reach.row) * reach.features).sum(1)
        return (
            self.trust * own
            + logits
            + grid.lay_out(bonus, pairs.row, pairs.node, len(src))
            + grid.lay_out(nearness, reach.row, reach.node, len(src))
        )


class Pairs(NamedTuple):
    """The P pairs in the windows of B sources."""

    row: Tensor
    node: Tensor
    features: Tensor
    """[P, PAIR_DIM]"""
    habits: Tensor
    """[B, HABIT_DIM]: how varied each source's partners are, and how often it is the sender."""


class Reach(NamedTuple):
    """The P nodes that are no partner of a source, but a short walk away from it."""

    row: Tensor
    node: Tensor
    features: Tensor
    """[P, WALK_DIM]"""


def node_features(history: History, nodes: Tensor, bound: Tensor) -> Tensor:
    """[..., NODE_DIM] for `nodes` after the first `bound` events. Their shapes broadcast."""
    bound = bound.unsqueeze(-1)
    columns = []
    for name, nth in _NTH.items():
        back = torch.tensor(nth, device=history.device)
        entries, count = history.index(name).nth_newest(nodes, bound.squeeze(-1), back)
        columns += [_age(bound, entries >> 1), _squash(count).unsqueeze(-1)]
        if name == "all":
            newest = entries[..., :1]
            columns += [_elapsed(history, bound, newest >> 1), (newest & 1).float()]
    return torch.cat(columns, dim=-1)


def pair_features(history: History, src: Tensor, bound: Tensor) -> Pairs:
    """Each partner of `src` [B], in either direction, after the first `bound` [B] events."""
    row, entries = history.index().newest(src, bound, WINDOW)
    length = torch.bincount(row, minlength=len(src))
    back = length[row] - 1 - rank_in_group(row)
    keys, pair = pair_key(row, history.other_end(entries)).unique(return_inverse=True)
    owner, node = split_key(keys)
    e_id = entries >> 1
    sent = entries & 1 == SOURCE
    now = bound[owner]

    def per_pair(values: Tensor, how: str) -> Tensor:
        return reduce_by(pair, values, len(keys), how)

    last = per_pair(e_id, "amax")
    count = torch.bincount(pair, minlength=len(keys))
    sent_count = per_pair(sent.long(), "sum")
    last_back = per_pair(back, "amin")
    rank = torch.empty_like(owner)
    rank[pair_key(owner, last_back).argsort()] = rank_in_group(owner)
    features = [
        _age(now, per_pair(e_id.where(sent, -1), "amax")),
        _age(now, per_pair(e_id.where(~sent, -1), "amax")),
        _age(now, per_pair(e_id, "amin")),
        _elapsed(history, now, last),
        2 * _squash(sent_count),
        2 * _squash(count - sent_count),
        2 * _squash(rank),
        2 * _squash(last_back),
        count / length[owner],
        (rank == 0).float(),
        (per_pair(entries, "amax") & 1).float(),
        *(per_pair(0.5 ** (back / life), "sum") / life for life in _HALF_LIVES),
    ]
    habits = [
        torch.bincount(owner, minlength=len(src)) / length.clamp(min=1),
        torch.bincount(owner[last_back < 8], minlength=len(src)) / length.clamp(1, 8),
        torch.bincount(row[sent], minlength=len(src)) / length.clamp(min=1),
    ]
    return Pairs(owner, node, torch.stack(features, dim=1), torch.stack(habits, dim=1))


def walk_features(history: History, src: Tensor, bound: Tensor, partners: Pairs) -> Reach:
    """How much of a short walk from `src` [B] ends at each node, after two hops and after three.

    Two hops find friends of friends. Three find what others who visited the same items visited.
    """
    row = torch.arange(len(src), device=src.device)
    node = src
    previous = src
    mass = torch.ones_like(src, dtype=torch.float32)
    hops = []
    for fan_out in _FAN_OUT:
        walker, entries = history.index("fresh").newest(node, bound[row], fan_out)
        mass = mass * torch.bincount(walker, minlength=len(node)).float().rsqrt()
        step = history.other_end(entries)
        onward = (step != previous[walker]) & (step != src[row[walker]])
        walker = walker[onward]
        step = step[onward]
        row = row[walker]
        previous = node[walker]
        node = step
        mass = mass[walker]
        hops.append((pair_key(row, node), mass))
    keys, masses = zip(*hops[1:], strict=True)
    ends, end = torch.cat(keys).unique(return_inverse=True)
    parts = zip(end.split([len(key) for key in keys]), masses, strict=True)
    total = torch.stack([reduce_by(at, mass, len(ends), "sum") for at, mass in parts], dim=1)
    is_new = ~find(pair_key(partners.row, partners.node), ends)[1]
    features = torch.cat([(3 * total).log1p(), (30 * total).log1p() / 2], dim=1)
    return Reach(*split_key(ends[is_new]), features[is_new])


def _squash(count: Tensor) -> Tensor:
    return count.float().log1p() / 8


def _age(bound: Tensor, e_id: Tensor) -> Tensor:
    """Events since `e_id`, which is -1 for never."""
    return _squash(bound - 1 - e_id).where(e_id >= 0, _NEVER)


def _elapsed(history: History, bound: Tensor, e_id: Tensor) -> Tensor:
    """Time from `e_id` to the newest visible event, in mean gaps."""
    if not len(history):
        return _age(bound, e_id)
    t = history["t"]
    now = t[(bound - 1).clamp(min=0)]
    share = (now - t[e_id]).double() / (now - t[0]).double()
    return _squash(share.nan_to_num(0) * bound).where(e_id >= 0, _NEVER)
