"""A small network that weighs the evidence for a class. All classes share it, so rare ones gain."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from tgplug.core import State, StepReport
from tgplug.core.callbacks import Callbacks

HIDDEN = 32
STEPS = 400
LR = 0.02
PAIRS_A_STEP = 8192
# The variance, before any label, of a weight of the linear part and of the hidden layer.
LINEAR_VARIANCE = 1.0
HIDDEN_VARIANCE = 0.1


class Signals(NamedTuple):
    """What the combiner weighs, for B nodes."""

    evidence: Tensor
    """[B, C, K] for each class."""
    context: Tensor
    """[B, G] of the node as a whole, such as how many voted."""
    names: tuple[str, ...]
    """What each of the K pieces of evidence is."""

    def rows(self, rows: Tensor | slice) -> Signals:
        return Signals(self.evidence[rows], self.context[rows], self.names)

    def with_scores(self, scores: dict[str, Tensor]) -> Signals:
        """Joined by the experts' `scores` [B, C], on the scale of the other evidence."""
        added = 3 * torch.stack(list(scores.values()), dim=2).clamp(-1, 2)
        evidence = torch.cat([self.evidence, added], dim=2)
        return Signals(evidence, self.context, (*self.names, *scores))


def combine(weights: State, signals: Signals) -> Tensor:
    """[B, C] what to add to the logarithm of each class's share."""
    general = signals.context @ weights["context"] + weights["bias"]
    hidden = (signals.evidence @ weights["hidden"] + general.unsqueeze(1)).relu()
    return signals.evidence @ weights["linear"] + hidden @ weights["out"]


def fit_combiner(
    signals: Signals, y: Tensor, rows: Tensor, offset: Tensor, guess: Tensor, callbacks: Callbacks
) -> State:
    """Weights under which `combine` plus `offset` [C] predicts `y` in `rows`.

    They start from the linear weights `guess` [K], and with few rows they stay near it.
    """
    (_, classes, width) = signals.evidence.shape
    general = signals.context.size(1)
    start = {
        "linear": guess,
        "hidden": guess.new_empty(width, HIDDEN).normal_(std=0.5 / width**0.5),
        "context": guess.new_empty(general, HIDDEN).normal_(std=0.5 / general**0.5),
        "bias": guess.new_zeros(HIDDEN),
        "out": guess.new_zeros(HIDDEN),
    }
    if not len(rows) or classes < 2:
        return start
    weights = {name: value.clone().requires_grad_() for name, value in start.items()}
    optimizer = torch.optim.Adam(weights.values(), lr=LR, foreach=True)
    steps = min(STEPS, 40 + len(rows))
    size = min(max(PAIRS_A_STEP // classes, 32), 256, len(rows))
    for step, draws in enumerate(torch.randint(len(rows), (steps, size), device=y.device)):
        batch = rows[draws]
        logits = combine(weights, signals.rows(batch))
        loss = cross_entropy(logits + offset, y[batch])
        optimizer.zero_grad()
        loss.backward()
        for name, weight in weights.items():
            variance = LINEAR_VARIANCE if name == "linear" else HIDDEN_VARIANCE
            assert weight.grad is not None
            weight.grad.add_(weight.detach() - start[name], alpha=1 / (variance * len(rows)))
        optimizer.param_groups[0]["lr"] = LR * (1 - step / steps)
        optimizer.step()
        callbacks.tell("on_step", StepReport(phase="task", step=step, loss=loss.detach()))
    return {name: weight.detach() for name, weight in weights.items()}
