"""Rivals on temporal knowledge graphs: the recurrency baseline, and a blend of typed counts.

The protocol is that of `typed`. Settings are chosen on a sample of the validation split, one for
all types, where the published recurrency baseline has one for each type.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.record import record
from benchmarks.shapes.search import tuned_row
from benchmarks.shapes.typed import GRAPHS, all_facts, reciprocal_ranks, steps_of
from tgplug.graph.ragged import find, pair_key

HALF_LIVES = (30, 0.1, 0.3, 1, 3, 10, 100, 300)
"""In time steps."""
EVERY = {"ICEWS14": 3, "YAGO": 10}
"""One in so many questions validates."""


class Counts:
    """The facts before time `t`, each counting half as much after `half_life` steps."""

    def __init__(self, data: str, t: Tensor, half_life: float) -> None:
        facts = all_facts(data)
        self.size = facts.num_nodes
        self.past = facts[: int(torch.searchsorted(facts.t, t))]
        self.types = self.past.attributes["edge_type"]
        step = facts.t.unique_consecutive().diff().min()
        self.weights = 0.5 ** ((self.past.t[-1] - self.past.t) / step / half_life)

    def of(self, keys: Tensor, asked: Tensor, weights: Tensor | None = None) -> Tensor:
        """How often [B, N] each node was the destination of a fact whose key is `asked` [B]."""
        weights = self.weights if weights is None else weights
        distinct, back = asked.unique(return_inverse=True)
        row, found = find(distinct, keys)
        cells = row[found], self.past.dst[found]
        counts = torch.zeros(len(distinct), self.size)
        return counts.index_put_(cells, weights[found], accumulate=True)[back]

    def repeats(self, src: Tensor, edge_type: Tensor) -> Tensor:
        return self.of(pair_key(self.past.src, self.types), pair_key(src, edge_type))


def share(counts: Tensor) -> Tensor:
    return counts.div_(counts.sum(1, keepdim=True) + 1)


def recurrency(counts: Counts, src: Tensor, edge_type: Tensor, *, by_type: float) -> Tensor:
    """After Gastinger et al. (2024): the fact's own past, and its object's share of the type."""
    ever = counts.of(counts.types, edge_type, torch.ones_like(counts.weights))
    return counts.repeats(src, edge_type).add_(share(ever), alpha=by_type)


def blend(
    counts: Counts, src: Tensor, edge_type: Tensor, *, by_source: float, by_type: float
) -> Tensor:
    """The object's share of the facts of this source and type, of this source, and of this type."""
    scores = share(counts.repeats(src, edge_type))
    scores.add_(share(counts.of(counts.past.src, src)), alpha=by_source)
    return scores.add_(share(counts.of(counts.types, edge_type)), alpha=by_type)


RIVALS = {
    "recurrency": (recurrency, {"by_type": (0.1, 1e-4, 0.01, 1, 10)}),
    "blend of typed counts": (
        blend,
        {"by_source": (0.5, 0, 0.01, 0.2, 1, 2), "by_type": (0.1, 1e-4, 0.01, 0.3, 1)},
    ),
}


def evaluate(
    data: str, rule: Callable, split: str, seed: int, *, half_life: float, **weights: float
) -> list[dict]:
    every = EVERY[data] if split == "valid" else 1
    ranks = [
        reciprocal_ranks(partial(rule, Counts(data, step.t[0], half_life), **weights), step, every)
        for step in steps_of(data)[split]
    ]
    return [{"mrr": float(torch.cat(ranks).mean())}]


def main() -> None:
    torch.set_num_threads(1)
    rows = []
    for data in GRAPHS:
        for name, (rule, weights) in RIVALS.items():
            choices = {"half_life": HALF_LIVES} | weights
            measure = partial(evaluate, data, rule)
            row = tuned_row(measure, choices, validation="valid", test="test", by=["mrr"])
            rows.append({"data": data, "model": name} | row)
    record("typed_rivals", rows, seeds=[0])


if __name__ == "__main__":
    main()
