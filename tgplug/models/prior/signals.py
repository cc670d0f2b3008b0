"""What the prior reads from the history about single nodes.

It keeps indexes that each pick some ends of some events. A `Moment` is what a query may see of
them, and `node_signals` says from that how busy a node is, at many scales of time.
"""

import math
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tgplug.graph import History
from tgplug.graph.arrays import cast, floats, library, stack
from tgplug.graph.history import DESTINATION, SOURCE, NodeIndex, both_ends, incoming
from tgplug.graph.ragged import sort_by

_WANTED = "wanted all"
_FRESH_WINDOW = 32
_REPEAT_WINDOW = 1024
_SAMPLED_WEIGHTS = 64
# The age of a node's n-th newest event measures its rate, at a scale that grows with n.
NTH = {
    "all": (1, 2, 4, 16, 64),
    "incoming": (1, 4, 16),
    "fresh": (1, 2, 3, 4, 6, 8, 16, 32, 64, 128),
    "debut": (1, 2, 4, 8, 16),
    "early": (1, 4, 16, 64),
    "repeat": (1, 8),
}
_NEVER = 0.7
_RATED = 8
NODE_DIM = sum(len(nth) + 1 for nth in NTH.values()) + 4
IS_COLD = len(NTH["all"]) + 4
"""The place of the signal that says whether a node has no events."""


def fresh(history: History, first: int, past: str = _WANTED) -> Tensor:
    """Both ends of each wanted event whose ends had not met in the source's last 32 events."""
    is_fresh = ~_has_met(history, first, _FRESH_WINDOW, past)
    return _wanted(history, first, is_fresh.unsqueeze(1).expand(-1, 2))


def repeat(history: History, first: int) -> Tensor:
    """The destinations that their source came back to."""
    is_repeat = _has_met(history, first, _REPEAT_WINDOW, _WANTED)
    return _wanted(history, first, incoming(history, first) & is_repeat.unsqueeze(1))


def _has_met(history: History, first: int, window: int, past: str) -> Tensor:
    """[E] whether an event's ends had met in the `window` events of its source before it."""
    src = history["src"][first:]
    dst = history["dst"][first:]
    index = history.index("all" if history.weight is None else past)
    if history.weight is not None and past == _WANTED:  # The others move to a node that none has.
        nobody = len(history.index().counts)
        src, dst = (end.where(history.weight[first:] > 0, nobody) for end in (src, dst))
    sources = src.unique() if first else src[:0]
    row, earlier = index.newest(sources, src.new_full((1,), first), window)
    node = torch.cat([sources[row], torch.stack([src, dst], dim=1).flatten()])
    other = torch.cat([history.other_end(earlier), torch.stack([dst, src], dim=1).flatten()])
    # Stable sorts keep time order: the first numbers each node's events, the second each pair's.
    rows = torch.arange(len(node), device=node.device)
    node, by_node = sort_by(node, rows)
    pair, place = sort_by(node.mul_(other.max() + 1).add_(other.index_select(0, by_node)), rows)
    is_repeat = torch.zeros_like(rows, dtype=torch.bool)
    is_repeat.index_copy_(0, place[1:], (pair[1:] == pair[:-1]) & (place.diff() <= window))
    met = torch.empty_like(is_repeat).index_copy_(0, by_node, is_repeat)
    return met[len(earlier) :: 2]


def among_first(count: int, history: History, first: int, past: str = _WANTED) -> Tensor:
    """The destinations of the wanted ones among each source's first `count` events in `past`."""
    index = history.index("all" if history.weight is None else past)
    nodes = len(history.index().counts)
    src = history["src"][first:]
    by_node = nodes < len(src)  # As in loading: one look-up a node is then cheaper.
    asked = torch.arange(nodes, device=src.device) if by_node else src
    start, length = index.before(asked, None)
    last = index.at(start + (length - 1).clamp(0, count - 1)) >> 1
    last = last.index_select(0, src) if by_node else last
    is_among = torch.arange(first, len(history), device=history.device) <= last
    return _wanted(history, first, incoming(history, first) & is_among.unsqueeze(1))


def with_weight(ends: Callable[..., Tensor], history: History, first: int) -> Tensor | None:
    """The `ends` of the events with a weight above 0. Without weights, their own index serves."""
    return None if history.weight is None else _wanted(history, first, ends(history, first))


def disliked(role: int, history: History, first: int) -> Tensor | None:
    """The end in `role` of the events with a weight below 0."""
    if history.weight is None:
        return None
    return (history.weight[first:] < 0).unsqueeze(1) & (role == torch.arange(2).to(history.device))


def by_type(history: History, first: int) -> Tensor | None:
    """The wanted events, each under its type."""
    kinds = history.kinds(slice(first, None))
    if kinds is None:
        return None
    return kinds.unsqueeze(1).where(_wanted(history, first, incoming(history, first)), -1)


INDEXES: dict[str, Callable[..., Tensor | None]] = {
    _WANTED: partial(with_weight, both_ends),  # First, since others read it.
    "incoming": incoming,
    "fresh": fresh,
    "debut": partial(among_first, 1),
    "early": partial(among_first, 16),
    "repeat": repeat,
    "by type": by_type,
    "disliking": partial(disliked, SOURCE),
    "disliked": partial(disliked, DESTINATION),
    "wanted incoming": partial(with_weight, incoming),
}


def _wanted(history: History, first: int, ends: Tensor) -> Tensor:
    weight = history.weight
    return ends if weight is None else ends & (weight[first:] > 0).unsqueeze(1)


def log_count(count: Tensor) -> Tensor:
    return library(count).log1p(floats(count))


class Moment:
    """The state of `history` as R rows see it at the times `t` [R]. If R is 1, all rows share it.

    Attributes:
        bound: [R] how many events are visible.
        cut: `bound` as an index takes it.
        pace: [R] events per unit of time, so that no signal depends on that unit.
    """

    past_index = _WANTED

    def __init__(self, history: History, t: Tensor) -> None:
        self.history = history
        self.t = t
        self.bound = history.bound(t)
        self.cut = None if (self.bound == len(history)).all() else self.bound
        # With one time to spare in an empty history, for the reads whose result is masked.
        self.times = history["t"] if len(history) else history["t"].new_zeros(1)
        span = self.times[(self.bound - 1).clamp(min=0)] - self.times[0]
        self.pace = (self.bound / span.double()).nan_to_num(0, 0)
        weight = history.weight if len(history) else None
        self.usual_weight = None if weight is None else _usual_weight(weight, self.bound)

    def __getitem__(self, row: Tensor) -> "Moment":
        """As each of `row` [P] sees it."""
        if len(self.bound) == 1:
            return self
        seen = copy(self)
        seen.t = self.t[row]
        seen.bound = self.bound[row]
        seen.cut = None if self.cut is None else seen.bound
        seen.pace = self.pace[row]
        seen.usual_weight = None if self.usual_weight is None else self.usual_weight[row]
        return seen

    def wanted(self, name: str) -> NodeIndex:
        """The index `name`, without the events whose weight is 0 or less."""
        history = self.history
        return history.wanted(name) if name in ("all", "incoming") else history.index(name)

    def past(self) -> NodeIndex:
        """The events that count as a node's own past."""
        return self.history.index("all" if self.usual_weight is None else self.past_index)

    def age(self, e_id: Tensor) -> Tensor:
        """The logarithm of the events since `e_id` [..., R]."""
        return library(e_id).log(floats(self.bound - e_id))

    def elapsed(self, e_id: Tensor) -> Tensor:
        """The logarithm of the time from `e_id` [..., R] to the query, in mean gaps."""
        xp = library(e_id)
        gaps = cast(self.t - self.times[e_id], xp.float64) * self.pace
        # Beyond twice the history's length, training has seen nothing.
        return log_count(xp.minimum(gaps.clip(min=0), 2 * self.bound))

    def weight(self, e_id: Tensor) -> Tensor | None:
        """The weights of `e_id` [..., R] with 1 for the usual one."""
        if self.usual_weight is None or self.history.weight is None:
            return None
        return self._tempered(floats(self.history.weight[e_id]) / self.usual_weight)

    def _tempered(self, multiple: Tensor) -> Tensor:
        """3 times the usual weight counts twice, and 1,000 times ten times."""
        return library(multiple).log1p(multiple.clip(1e-6, 1e6)) / math.log(2)


def _usual_weight(weight: Tensor, bound: Tensor) -> Tensor:
    """The geometric mean of an even sample of the visible weights above 0."""
    steps = torch.arange(_SAMPLED_WEIGHTS, device=bound.device)
    sample = weight[bound.unsqueeze(1) * steps // _SAMPLED_WEIGHTS].float()
    logs = sample.log().where((sample > 0) & (bound > 0).unsqueeze(1), torch.nan)
    return logs.nanmean(1).nan_to_num(0).exp()


def scaled(log_age: Tensor) -> Tensor:
    """Ages from one event to a million, in about [-2, 2]."""
    return (log_age - 7) / 3


def node_signals(moment: Moment, nodes: Tensor, nths: Mapping[str, tuple] = NTH) -> Tensor:
    """[..., R, NODE_DIM] for `nodes` [..., R or 1]."""
    xp = library(nodes)
    nodes = nodes + 0 * moment.bound  # Broadcasts, in either library.
    never = scaled(log_count(moment.bound)) + _NEVER
    columns = []
    for name, nth in nths.items():
        index = moment.wanted(name)
        start, count = index.before(nodes, moment.cut)
        back = stack([count - n for n in nth])
        entries = index.at(start + back.clip(min=0))
        columns.append(xp.where(back >= 0, scaled(moment.age(entries >> 1)), never))
        columns.append((log_count(count)[None] - 2) / 1.5)
        if name == "all":
            has_any = count > 0
            newest = xp.where(has_any, entries[0], 0)
            ages = moment.elapsed(newest >> 1), moment.age(index.at(start) >> 1)
            columns.append(xp.where(has_any, scaled(stack(ages)), never))
            columns.append(stack([floats(newest & 1), floats(~has_any)]))
    signals = xp.concatenate(columns)
    return signals.T if xp is np else signals.movedim(0, -1).contiguous()


def approval(moment: Moment, nodes: Tensor) -> Tensor:
    """How far the weights of a node's newest events are above the usual one."""
    nodes, _ = torch.broadcast_tensors(nodes, moment.bound)
    if moment.usual_weight is None:
        return torch.zeros_like(nodes, dtype=torch.float32)
    index = moment.past()
    start, count = index.before(nodes, moment.cut)
    back = torch.stack([count - n for n in range(1, _RATED + 1)])
    weight = moment.weight(index.at(start + back.clamp(min=0)).where(back >= 0, 0) >> 1)
    assert weight is not None
    return (weight - 1).where(back >= 0, 0).sum(0) * (2 / _RATED)
