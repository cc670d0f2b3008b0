"""What a node's features and events say of it, with no label and no weight involved."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from tgplug.continual.walks import Surroundings, scrambled
from tgplug.core.features import NodeFeatures
from tgplug.graph.clock import Clock
from tgplug.graph.ragged import pair_key, reduce_by

EVENT_KINDS = 8


def habits(around: Surroundings, clock: Clock) -> Tensor:
    """[B, 9] in float64: how much, with whom and when each root is active. Needs one hop."""
    roots, first, rows = around.hops[0], around.hops[1], len(around.roots)
    t = clock.gap(around.history["t"][first.entry >> 1], clock.origin_like(around.history["t"]))
    _, pair, twins = pair_key(first.row, first.node).unique(return_inverse=True, return_counts=True)
    each = [t, first.entry & 1, 1 / twins[pair], first.degree.log()]
    means = around.mean(first, torch.stack([column.double() for column in each], dim=1))
    earliest, latest = (reduce_by(first.row, t, rows, how) for how in ("amin", "amax"))
    # At present everyone's idle time would grow between learning and predicting.
    now = latest if around.t is None else clock.gap(around.t, clock.origin_like(around.t))
    totals = [roots.degree.double().log1p(), earliest, latest, latest - earliest, now - latest]
    return torch.cat([torch.stack(totals, dim=1), means], dim=1)


def event_features(around: Surroundings) -> Tensor:
    """[B, 3F]: the means over the root's outgoing events, its incoming ones, and its newest."""
    first, events, parts = around.hops[1], around.history.events, []
    inward = first.entry & 1
    sides = [first._replace(weight=first.weight * side) for side in (1 - inward, inward)]
    for walks in (*sides, around.newest(1)):
        e_id = walks.entry >> 1
        columns = [events.msg, *(values for _, values in sorted(events.attributes.items()))]
        parts += [around.mean(walks, _numbers(values[e_id])) for values in columns]
    return torch.cat(parts, dim=1)


def _numbers(values: Tensor) -> Tensor:
    """[E, F] of one attribute. A single integer names a kind of event."""
    if values.dim() == 1 and not values.is_floating_point():
        return one_hot(values.long() % EVENT_KINDS, EVENT_KINDS).float()
    return values.reshape(len(values), values.shape[1:].numel()).float()


def neighbor_means(around: Surroundings, table: NodeFeatures) -> list[Tensor]:
    """The mean input [B, F] at no hop, one and two. A hop that reaches no node repeats the last."""
    means = [table(around.roots)]
    for walks in around.hops[1:3]:
        reached = around.total(walks.row, walks.weight).unsqueeze(1) > 0
        means.append(around.mean(walks, table.weight, walks.node).where(reached, means[-1]))
    return means


def place_in_graph(around: Surroundings, size: int) -> Tensor:
    """[B, size] of unit length: where the walks end, with node ids hashed to signed columns.

    Nodes of one community have similar rows, and a column keeps its meaning as the graph grows.
    """
    sketch = around.hops[0].weight.new_zeros(len(around.roots) * size)
    for walks in around.hops[2:]:  # Few walks share a first hop, so it would add only noise.
        code = scrambled(walks.node)
        signed = walks.weight * (1 - 2 * (code & 1))
        sketch.index_add_(0, walks.row * size + (code >> 1) % size, signed)
    return normalize(sketch.view(len(around.roots), size), dim=1)
