"""Walks out from nodes at a cost that no hub can raise, and counts the labels that they meet."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from tgplug.continual.inference import When
from tgplug.continual.labels import KnownLabels
from tgplug.graph.events import Clock, just_after
from tgplug.graph.history import History
from tgplug.graph.ragged import pair_key, reduce_by, spread, where_set

# The walks that a node may have at each hop, for each one that it may have at the first.
FAN_OUT = (1, 4, 2, 1)
RECENT_EVENTS = 16
NEARBY_EVENTS = 4


class Walks(NamedTuple):
    """M walks of one length, sorted by the root that they start from."""

    row: Tensor
    """The root's position among the roots."""
    node: Tensor
    """Where the walk ends. It is never the root, so no node meets its own label."""
    weight: Tensor
    """The chance that a random walk from the root is this one."""
    entry: Tensor
    """The last event, as an entry of the history's index."""
    parent: Tensor
    """The walk that this one extends, among those that are one hop shorter."""
    start: Tensor
    """Where the end's own entries start in the index."""
    degree: Tensor
    """How many it has."""


class Neighborhood:
    """What lies within `hops` events of `roots` [B], strictly before `t` [B or 1] or at present.

    A node with few events has all its walks. Otherwise they are spread evenly over each node's
    events, from an offset that depends on nothing but the walk, so no result depends on the batch.
    """

    def __init__(self, history: History, roots: Tensor, t: When, *, hops: int, width: int) -> None:
        self.history = history
        self.roots = roots
        self.t = t
        self._bound = None if t is None else history.bound(t).expand(len(roots))
        row = torch.arange(len(roots), device=roots.device)
        zeros = torch.zeros_like(roots)
        self.hops = [Walks(row, roots, zeros + 1.0, zeros, row, *self._entries(row, roots))]
        """The walks of each length, from 0."""
        for hop in range(hops):
            self.hops.append(self._extended(width * FAN_OUT[min(hop, len(FAN_OUT) - 1)]))

    def mean(self, walks: Walks, values: Tensor, index: Tensor | None = None) -> Tensor:
        """[B, F] the weighted mean of each walk's row of `values`, or zeros without a walk."""
        index = torch.arange(len(values), device=values.device) if index is None else index
        if not values.numel():
            return values.new_zeros(len(self.roots), values.size(1))
        shares = walks.weight / self.total(walks.row, walks.weight)[walks.row].clamp(min=1e-30)
        starts = torch.searchsorted(walks.row, self.hops[0].row)
        weights = shares.to(values.dtype)
        return embedding_bag(index, values, starts, mode="sum", per_sample_weights=weights)

    def total(self, row: Tensor, values: Tensor) -> Tensor:
        """[B] the sum of `values` [M] for each root."""
        return values.new_zeros(len(self.roots)).index_add_(0, row, values)

    def concurrent(self, reach: int) -> Walks:
        """Two hops along events at one time, or up to `reach` of the neighbour's events from it.

        The nearer the two are in time, the more the walk weighs.
        """
        first = self.hops[1]
        times = self.history["t"]
        tie_start, tie_end = self._ties(first.node, first.entry)
        low = (tie_start - reach).clamp(min=0)
        high = (tie_end + reach).minimum(first.degree)
        taken = (high - low).clamp(max=4 * reach)
        parent, nth = spread(torch.zeros_like(taken), taken)
        place = low[parent] + nth * (high - low)[parent] // taken[parent]
        entry = self.history.index().at(first.start[parent] + place)
        gap = (times[entry >> 1] - times[first.entry >> 1][parent]).abs().float()
        usual = torch.zeros_like(first.weight).index_add_(0, parent, gap) / taken
        nearness = 1 / (1 + 20 * gap / usual[parent].clamp(min=1e-30))
        return self._walks(first, parent, entry, first.weight[parent] * nearness)

    def newest(self, count: int) -> Walks:
        """One hop along each root's `count` newest events, of which the newer weigh more."""
        roots = self.hops[0]
        parent, back = spread(torch.ones_like(roots.degree), roots.degree.clamp(max=count))
        entry = self.history.index().at((roots.start + roots.degree)[parent] - back)
        later = roots.degree[parent] - self._ties(roots.node[parent], entry)[1]
        return self._walks(roots, parent, entry, 1 / (1 + later))

    def _ties(self, nodes: Tensor, entry: Tensor) -> tuple[Tensor, Tensor]:
        """Where the events at the time of each `entry` start and end, among those of `nodes`.

        Their order must not count: it follows the tasks that brought them, and so their classes.
        """
        t = self.history["t"][entry >> 1]
        bounds = self.history.bound(torch.stack([t, just_after(t)]))
        start, end = self.history.index().before(nodes, bounds)[1]
        return start, end

    def _extended(self, budget: int) -> Walks:
        last = self.hops[-1]
        siblings = self.total(last.row, torch.ones_like(last.row))[last.row]
        taken = (budget // siblings).clamp(min=1).minimum(last.degree)
        parent, nth = spread(torch.zeros_like(taken), taken)
        offset = integer_hash(last.entry + 97 * self.roots[last.row] + 7919 * len(self.hops))
        offset = offset % last.degree.clamp(min=1)
        places = last.start[parent] + (nth * last.degree[parent] + offset[parent]) // taken[parent]
        entry = self.history.index().at(places)
        return self._walks(last, parent, entry, (last.weight / taken)[parent])

    def _walks(self, last: Walks, parent: Tensor, entry: Tensor, weight: Tensor) -> Walks:
        row = last.row[parent]
        node = self.history.other_end(entry)
        away = where_set(node != self.roots[row])
        row = row[away]
        node = node[away]
        return Walks(row, node, weight[away], entry[away], parent[away], *self._entries(row, node))

    def _entries(self, row: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
        return self.history.index().before(nodes, None if self._bound is None else self._bound[row])


def activity(around: Neighborhood, clock: Clock) -> Tensor:
    """[B, 9] in float64: how much, with whom and when each root is active. Needs one hop."""
    roots = around.hops[0]
    first = around.hops[1]
    rows = len(around.roots)
    t = clock.gap(around.history["t"][first.entry >> 1], clock.origin_like(around.history["t"]))
    _, pair, twins = pair_key(first.row, first.node).unique(return_inverse=True, return_counts=True)
    each = [t, first.entry & 1, 1 / twins[pair], first.degree.log()]
    means = around.mean(first, torch.stack([column.double() for column in each], dim=1))
    earliest, latest = (reduce_by(first.row, t, rows, how) for how in ("amin", "amax"))
    # At present everyone's idle time would grow between learning and predicting.
    now = latest if around.t is None else clock.gap(around.t, clock.origin_like(around.t))
    totals = [roots.degree.double().log1p(), earliest, latest, latest - earliest, now - latest]
    return torch.cat([torch.stack(totals, dim=1), means], dim=1)


def place_in_graph(around: Neighborhood, size: int) -> Tensor:
    """[B, size] of unit length: where the walks end, with node ids hashed to signed columns.

    Nodes of one community have similar rows, and a column keeps its meaning as the graph grows.
    """
    sketch = around.hops[0].weight.new_zeros(len(around.roots) * size)
    for walks in around.hops[2:]:  # Few walks share a first hop, so it would add only noise.
        code = integer_hash(walks.node)
        signed = walks.weight * (1 - 2 * (code & 1))
        sketch.index_add_(0, walks.row * size + (code >> 1) % size, signed)
    return normalize(sketch.view(len(around.roots), size), dim=1)


def integer_hash(values: Tensor) -> Tensor:
    """A fixed number below 2**31 for each integer, which looks random."""
    mask = 2**31 - 1
    values = ((values & mask) * 1_103_515_245 + 12_345) & mask
    values = ((values ^ (values >> 15)) * 1_597_334_677) & mask
    return values ^ (values >> 13)


class Tally(NamedTuple):
    """The labels at the ends of some walks."""

    mass: Tensor
    """[B, C] the weight of the walks that end at each class."""
    squares: Tensor
    """[B] the sum of those weights' squares."""

    def shares(self) -> Tensor:
        """[B, C] adds up to one in each row, or to zero if no walk met a label."""
        return self.mass / self.mass.sum(dim=1, keepdim=True).clamp(min=1e-30)

    def voters(self) -> Tensor:
        """[B, 1] how many walks of equal weight would be as informative."""
        return (self.mass.sum(dim=1).square() / self.squares.clamp(min=1e-30)).unsqueeze(1)


class VoteCounter(NamedTuple):
    """The labels that the roots of `around` may see: others' up to their time, their own before."""

    around: Neighborhood
    known: KnownLabels
    num_classes: int

    def tally(self, walks: Walks, weight: When = None, *, earlier: bool = False) -> Tally:
        """The labels that hold at each root's time, or if `earlier`, just before it."""
        moment = self.known.moment(self.around.t, inclusive=not earlier)
        y = self.known.at(walks.node, moment[walks.row] if len(moment) > 1 else moment)
        weight = (walks.weight if weight is None else weight) * (y >= 0)
        rows = len(self.around.roots)
        mass = weight.new_zeros(rows * self.num_classes)
        mass.index_add_(0, walks.row * self.num_classes + y.clamp(min=0), weight)
        squares = self.around.total(walks.row, weight.square())
        return Tally(mass.view(rows, self.num_classes), squares)

    def all_tallies(self) -> dict[str, Tally]:
        """Every way of counting. Which of them matter differs from graph to graph."""
        hops = self.around.hops
        has_past = self.known.t is not None
        found = {"own past": self.tally(hops[0], hops[0].weight * has_past, earlier=True)}
        for length, walks in enumerate(hops[1:], start=1):
            found[f"hop {length}"] = self.tally(walks)
        for length, walks in enumerate(hops[1:3], start=1):
            found[f"hop {length}, less for hubs"] = self.tally(walks, walks.weight / walks.degree)
        if len(hops) > 1:
            inward = hops[1].entry & 1
            found["in"] = self.tally(hops[1], hops[1].weight * inward)
            found["out"] = self.tally(hops[1], hops[1].weight * (1 - inward))
            found["recent"] = self.tally(self.around.newest(RECENT_EVENTS))
        if len(hops) > 2:
            found["at about the same time"] = self.tally(self.around.concurrent(NEARBY_EVENTS))
            found["shared neighbours"] = self.tally(hops[2], hops[2].weight * _pooled(hops[2]))
        return found


def _pooled(walks: Walks) -> Tensor:
    """[M] the weight of all the walks with each walk's root and end."""
    _, pair = pair_key(walks.row, walks.node).unique(return_inverse=True)
    return torch.zeros_like(walks.weight).index_add_(0, pair, walks.weight)[pair]
