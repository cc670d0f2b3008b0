"""OTGNet's information bottleneck: a neighbour of another class sends only what is class-free."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from tgplug.adapters.message_passing import MessagePassingModel
from tgplug.continual.known_labels import KnownLabels
from tgplug.continual.reading import read_rows
from tgplug.core import State
from tgplug.graph.ragged import pair_key, reduce_by, where_set
from tgplug.graph.subgraph import Subgraph

# BETA and LR are those of OTGNet's code.
BETA, LR, MOST_STEPS, ROWS, MOST_NODES, HIDDEN = 0.3, 5e-3, 300, 128, 4096, 64
Network = Mapping[str, Tensor]


def message_passing(model: nn.Module) -> MessagePassingModel | None:
    """The part of `model` whose neighbours tgplug samples, and so can change."""
    return next((part for part in model.modules() if isinstance(part, MessagePassingModel)), None)


def inputs(model: MessagePassingModel, known: KnownLabels) -> tuple[Tensor, Tensor]:
    """What a sample of the labelled nodes sends [N, F], and their classes [N]."""
    some = known[torch.randperm(len(known), device=known.y.device)[:MOST_NODES]]
    return read_rows(model, lambda nodes, _: model.layers(nodes)[0], some.nodes, None), some.y


def fit_encoder(x: Tensor, y: Tensor, earlier: Network) -> State:
    """Train z = `run(encoder, x)` to lower I(z; y) − β I(z; x), going on from `earlier` if any.

    CLUB bounds the first term from above and MINE the second from below. Each has a network of
    its own, which learns in turn with the encoder.
    """
    width, classes = x.size(1), int(y.max()) + 1
    encoder = {k: v.clone().requires_grad_() for k, v in earlier.items()} or _new(x, width, width)
    guess, critic = _new(x, width, classes), _new(x, 2 * width, 1)
    encoding = torch.optim.Adam(encoder.values(), lr=LR)
    estimating = torch.optim.Adam([*guess.values(), *critic.values()], lr=LR)

    def about_inputs(rows: Tensor, z: Tensor) -> Tensor:
        paired, apart = (run(critic, torch.cat([x[rows], one], dim=1)) for one in (z, z.roll(1, 0)))
        return paired.mean() - apart.flatten().logsumexp(0) + math.log(len(rows))

    def about_classes(rows: Tensor, z: Tensor) -> Tensor:
        logits = run(guess, z)
        bound = cross_entropy(logits, y[rows].roll(1)) - cross_entropy(logits, y[rows])
        return bound.clamp(min=0)  # Below zero, z would only be fooling this one guess.

    for _ in range(min(len(x), MOST_STEPS)):
        rows = torch.randint(len(x), (ROWS,), device=x.device)
        z = run(encoder, x[rows])
        fixed = z.detach()
        _step(estimating, cross_entropy(run(guess, fixed), y[rows]) - about_inputs(rows, fixed))
        _step(encoding, about_classes(rows, z) - BETA * about_inputs(rows, z))
    return {name: weight.detach() for name, weight in encoder.items()}


def run(network: Network, x: Tensor) -> Tensor:
    hidden = linear(x, network["first_weight"], network["first_bias"]).relu()
    return linear(hidden, network["last_weight"], network["last_bias"])


@contextmanager
def class_free_messages(
    model: nn.Module, encoder: Network, known: KnownLabels | None
) -> Iterator[None]:
    """Within the block, the neighbours of another class send `model` their encoded inputs."""
    part = message_passing(model)
    if part is None or not encoder or known is None:
        yield
        return

    def relay(graph: Subgraph, x: Tensor) -> tuple[Tensor, Tensor]:
        edges = from_other_classes(graph, known)
        return edges, run(encoder, x.detach()[graph.edge_index[0, edges]])

    part.relay = relay
    try:
        yield
    finally:
        part.relay = None


def from_other_classes(graph: Subgraph, known: KnownLabels) -> Tensor:
    """The edges into a root from a labelled node whose class is not the commonest there.

    That class stands in for the root's own in training too, where its label would give it away.
    """
    neighbor, centre = graph.edge_index
    y = known.at(graph.n_id[neighbor], centre[:1])
    into_root = ~torch.isin(centre, neighbor) & (graph.n_id[neighbor] != graph.n_id[centre])
    edges = where_set(into_root & (y >= 0))
    _, group, sizes = pair_key(centre[edges], y[edges]).unique(
        return_inverse=True, return_counts=True
    )
    most = reduce_by(centre[edges], sizes[group], len(graph.n_id), "amax")
    return edges[sizes[group] < most[centre[edges]]]


def _new(like: Tensor, inputs: int, outputs: int) -> State:
    network = {}
    for name, (rows, columns) in {"first": (HIDDEN, inputs), "last": (outputs, HIDDEN)}.items():
        bound = max(columns, 1) ** -0.5
        network[f"{name}_weight"] = like.new_empty(rows, columns).uniform_(-bound, bound)
        network[f"{name}_bias"] = like.new_zeros(rows)
    return {name: weight.requires_grad_() for name, weight in network.items()}


def _step(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()
