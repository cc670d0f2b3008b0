"""What a node's inputs, its events and the labels around it say of it, with no trained weight."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from tgplug.continual.evidence.combiner import Signals
from tgplug.continual.inference import embeddings, node_features
from tgplug.continual.votes import Neighborhood, Tally, integer_hash
from tgplug.core import HistoryModel, State
from tgplug.core.features import NodeFeatures
from tgplug.graph.clock import Clock
from tgplug.graph.ragged import pair_key, reduce_by

CLASSES_AS_FEATURES = 96
EVENT_KINDS = 8
Inputs = dict[str, list[Tensor]]


def inputs(model: HistoryModel, around: Neighborhood, state: State, *, embeds: bool) -> Inputs:
    """The blocks of columns [B, F] whose width is the user's choice, narrowed as `state` says."""
    table = node_features(model)
    found = {
        "features": [] if table is None else _neighbor_means(around, table),
        "embedding": [embeddings(model, around.roots, around.t)] if embeds else [],
        "events": [_event_features(around)] if len(around.hops) > 1 else [],
    }

    def narrowed(rows: Tensor, directions: Tensor | None) -> Tensor:
        return rows if directions is None or len(directions) != rows.size(1) else rows @ directions

    return {
        name: [narrowed(rows.float(), state.get(f"head/directions/{name}")) for rows in blocks]
        for name, blocks in found.items()
    }


def vote_columns(tallies: dict[str, Tally], counts: Tensor, *, timed: bool) -> Tensor:
    """The large classes' votes side by side, from which any class may learn its company."""
    large = counts.argsort(descending=True, stable=True)[:CLASSES_AS_FEATURES]
    shares = {name: tally.shares()[:, large] for name, tally in tallies.items()}
    parts = [shares["in"], shares["out"], shares["hop 1"].sqrt()]
    parts += [shares["hop 2"], shares["hop 2"].sqrt()] if "hop 2" in shares else []
    parts += [shares["own past"]] if timed else []
    return torch.cat(parts, dim=1)


def vote_signals(around: Neighborhood, tallies: dict[str, Tally], counts: Tensor) -> Signals:
    """Each vote as shares, and as the logarithm of how far it lifts a class above its size."""
    prior = ((counts + 0.5) / counts.sum()).float()
    evidence = {"size": (prior.log() / 3 + 1).expand(len(around.roots), -1)}
    context = [around.hops[0].degree.unsqueeze(1).float()]
    for name, tally in tallies.items():
        shares = tally.shares()
        voters = tally.voters()
        evidence[f"{name}, share"] = shares
        evidence[name] = ((shares * voters / prior + 1) / (voters + 1)).log() / 3
        context.append(voters)
    pieces = torch.stack(list(evidence.values()), dim=2)
    return Signals(pieces, torch.cat(context, dim=1).log1p() / 3, tuple(evidence))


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


def _event_features(around: Neighborhood) -> Tensor:
    """[B, 3F]: the means over the root's outgoing events, its incoming ones, and its newest."""
    first = around.hops[1]
    events = around.history.events
    parts = []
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


def _neighbor_means(around: Neighborhood, table: NodeFeatures) -> list[Tensor]:
    """The mean input [B, F] at no hop, one and two. A hop that reaches no node repeats the last."""
    means = [table(around.roots)]
    for walks in around.hops[1:3]:
        reached = around.total(walks.row, walks.weight).unsqueeze(1) > 0
        means.append(around.mean(walks, table.weight, walks.node).where(reached, means[-1]))
    return means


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
