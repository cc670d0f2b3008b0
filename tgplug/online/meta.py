"""Temporal meta-training (Algorithm 1)."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from tgplug._common import Progress, mode, seeded
from tgplug._distributed import is_mine, summed
from tgplug.adapters import HistoryModel
from tgplug.graph import Events
from tgplug.online.batches import Span, walk
from tgplug.online.descent import Adaptation, Descent, gradients
from tgplug.online.lessons import losses, score
from tgplug.online.objective import Objective
from tgplug.online.optimizer import Adam
from tgplug.online.update import Reducer, reduced
from tgplug.online.weights import adaptable, learning, trainable
from tgplug.online.window import LOOKBACK

_QUERY_PERIODS = {"rates": 1, "weights": 2}
_QUERY_BATCHES = 4
_GAIN_LR, _LARGEST_GAIN = 0.15, 30.0
_OUTER_SHARE_OF_FIT_LR = 0.1


class Task(NamedTuple):
    """A rehearsal of one update: adapt on `support`, then be judged on what comes next."""

    support: Sequence[Span]
    query: Sequence[Span]


class MetaGradient(NamedTuple):
    weights: dict[str, Tensor]
    log_gains: dict[str, Tensor]


@dataclass(frozen=True)
class Rehearsal:
    """The gradient of a task's query loss (Eq. 4). The model stands at the support set's start."""

    model: HistoryModel
    objective: Objective
    task: Task

    def first_order(self, gains: Mapping[str, float]) -> MetaGradient:
        """Treats the inner gradients as constants."""
        adaptation = Adaptation(self._descent(gains))
        offsets = adaptation.descent.offsets
        try:
            with learning(self.model, statistics=False):
                for loss in self._support_losses():
                    adaptation.step(loss)
                found = gradients(self._query_loss(), trainable(self.model))
        finally:
            adaptation.undo()
        log_gains = {}
        for name in offsets.keys() & found.keys():
            rows = adaptation.start[name].rows
            gradient = found[name] if rows is None else found[name].index_select(0, rows)
            log_gains[name] = (gradient.to_dense() * offsets[name]).sum()
        return MetaGradient(found, log_gains)

    def second_order(self, gains: Mapping[str, float]) -> MetaGradient:
        """Differentiates through the inner steps. The temporal state counts as an input."""
        with learning(self.model, statistics=False, sparse=False):
            logs = {
                name: p.new_tensor(math.log(gains.get(name, 1.0))).requires_grad_()
                for name, p in adaptable(self.model).items()
            }
            loss = self.unrolled_loss({name: log.exp() for name, log in logs.items()})
            weights = trainable(self.model)
            found = gradients(loss, weights | {f"gain/{n}": log for n, log in logs.items()})
        log_gains = {n: found.pop(f"gain/{n}") for n in logs if f"gain/{n}" in found}
        return MetaGradient(found, log_gains)

    def unrolled_loss(self, gains: Mapping[str, Tensor]) -> Tensor:
        """The query loss as a differentiable function of the global parameters and the gains."""
        descent, runner = self._descent(gains), _Runner(self.model)
        fast: dict[str, Tensor] = dict(descent.parameters)

        def under_fast_weights(work: Callable[[], Any]) -> Any:
            return functional_call(runner, {f"model.{n}": w for n, w in fast.items()}, (work,))

        support = self._support_losses()
        while (loss := under_fast_weights(lambda: next(support, None))) is not None:
            descent.step(gradients(loss, fast, create_graph=True))
            fast |= {n: descent.parameters[n] + moved for n, moved in descent.offsets.items()}
        return under_fast_weights(self._query_loss)

    def _descent(self, gains: Mapping[str, float] | Mapping[str, Tensor]) -> Descent:
        events = sum(int(span.kept.sum()) for span in self.task.support)
        return Descent(self.model, self.objective.settings, gains, max(events, 1))

    def _support_losses(self) -> Iterator[Tensor]:
        return losses(self.model, self.task.support, self.objective, self.objective.settings.steps)

    def _query_loss(self) -> Tensor:
        """Scored as it would be served: by the whole model, in eval mode."""
        model, objective = self.model, self.objective
        with mode(model, training=False):
            batches = walk(model, self.task.query, objective.settings, _QUERY_BATCHES, finish=False)
            parts = [objective(lambda *query: score(model, *query), batch) for batch in batches]
        return torch.stack(parts).mean()


class _Runner(nn.Module):
    """Lets `functional_call`, which only calls `forward`, run anything on `model`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def meta_train(
    model: HistoryModel,
    periods: Sequence[Events],
    first: int,
    objective: Objective,
    reducer: Reducer | None,
    progress: Progress,
) -> dict[str, float]:
    """Learn the global weights, or gains on the rate, on tasks that start at period `first` or later.

    `model` stands at the start of that period, and ends there.
    """
    settings = objective.settings
    reach = settings.support + _QUERY_PERIODS[settings.meta]
    starts = range(first, len(periods) - reach + 1)
    if not starts or not adaptable(model):
        return {}
    outer = _Weights(model, settings.fit_lr) if settings.meta == "weights" else _Gains(model)
    total = settings.meta_steps * settings.meta_tasks
    pending: list[MetaGradient] = []
    for lap in range(0, total, len(starts)):
        with model.excursion(Events.cat(periods[first:]).nodes):
            for number, start in zip(range(lap, total), starts, strict=False):
                if is_mine(number % settings.meta_tasks):
                    task = _task(periods, start, reach, settings.support, reducer)
                    nodes = Events.cat(periods[start : start + reach]).nodes
                    run = Rehearsal(model, objective, task)
                    order = run.second_order if settings.second_order else run.first_order
                    with (
                        model.excursion(nodes),
                        seeded(model.device, settings.seed, "task", number),
                    ):
                        pending.append(order(outer.gains()))
                if (number + 1) % settings.meta_tasks == 0:
                    outer.step(pending)
                    pending = []
                    progress("meta-training", number + 1, total)
                model.advance(periods[start])
    return outer.gains()


def _task(
    periods: Sequence[Events], start: int, reach: int, support: int, reducer: Reducer | None
) -> Task:
    lookback = Events.cat([periods[start][:0], *periods[max(start - LOOKBACK, 0) : start]])
    spans = [Span.whole(period) for period in periods[start : start + reach]]
    return Task(reduced(spans[:support], lookback, reducer), spans[support:])


class _Weights:
    def __init__(self, model: HistoryModel, fit_lr: float) -> None:
        self._adam = Adam(model, fit_lr * _OUTER_SHARE_OF_FIT_LR)

    def gains(self) -> dict[str, float]:
        return {}

    def step(self, found: Sequence[MetaGradient]) -> None:
        self._adam.step(_total([one.weights for one in found], self._adam.parameters))


class _Gains:
    def __init__(self, model: HistoryModel) -> None:
        self._logs = {name: p.detach().new_zeros(()) for name, p in adaptable(model).items()}
        self._adam = torch.optim.Adam(self._logs.values(), lr=_GAIN_LR, betas=(0.5, 0.99))

    def gains(self) -> dict[str, float]:
        return dict(
            zip(self._logs, torch.stack([*self._logs.values()]).exp().tolist(), strict=True)
        )

    def step(self, found: Sequence[MetaGradient]) -> None:
        for name, gradient in _total([one.log_gains for one in found], self._logs).items():
            self._logs[name].grad = gradient
        self._adam.step()
        for log in self._logs.values():
            log.clamp_(-math.log(_LARGEST_GAIN), math.log(_LARGEST_GAIN))


def _total(found: Sequence[Mapping[str, Tensor]], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The sum over the tasks of all processes. A task that diverged adds nothing."""
    total = {name: torch.zeros_like(tensor) for name, tensor in like.items()}
    for task in found:
        if all(bool(gradient.sum().isfinite()) for gradient in task.values()):
            for name, gradient in task.items():
                total[name] += gradient
    return {name: summed(gradient) for name, gradient in total.items()}
