"""Temporal meta-training (Algorithm 1)."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tgplug._common import mode, seeded, without_cudnn
from tgplug.core import HistoryModel
from tgplug.core.freezing import frozen
from tgplug.graph import Events
from tgplug.online.train.fit import Adam, Plan, Processes
from tgplug.online.train.loop import MaskedEvents, reduced
from tgplug.online.train.objective import Objective
from tgplug.online.update.arrival import LOOKBACK
from tgplug.online.weights import parameters
from tgplug.online.weights.descent import Descent, adaptation, gradients
from tgplug.online.weights.parameters import Trial, Weights, learning, tables, trainable

_QUERY_PERIODS, _QUERY_BATCHES = 2, 4
_OUTER_SHARE_OF_FIT_LR = 0.1


@dataclass(frozen=True)
class Task:
    """A rehearsal of one update: adapt on `support`, then be judged on `query` (Eq. 4).

    The model must stand at the start of `support`, and is left at a later time.
    """

    objective: Objective
    support: Sequence[MaskedEvents]
    query: Sequence[MaskedEvents]
    never_adapted: Sequence[Tensor] = ()
    """Weights that only the outer steps may move."""

    @property
    def model(self) -> HistoryModel:
        return self.objective.model

    def first_order(self) -> dict[str, Tensor]:
        """The query loss's gradient at the adapted weights."""
        found = []
        with Trial(self.model).attempt() as rehearsal, learning(self.model, statistics=False):
            with frozen(self._fixed.values()):
                inner = adaptation(self.model, self.objective.settings, self._events, {}, rehearsal)
                self._adapt(inner.step)
            # One batch at a time, since a user's `observe` may overwrite what a graph holds.
            weights = trainable(self.model)
            self._query(lambda loss: found.append(gradients(loss, weights)))
        return _added(found)

    def second_order(self) -> dict[str, Tensor]:
        """Its gradient through the inner steps. The temporal state counts as an input."""
        # Fused attention has no second derivative.
        with learning(self.model, statistics=False, sparse=False), sdpa_kernel(SDPBackend.MATH):
            return gradients(self.unrolled_loss(), trainable(self.model))

    def unrolled_loss(self) -> Tensor:
        """The query loss as a differentiable function of the global parameters."""
        descent = Descent(self.objective.settings, self._events, tables(self.model))
        start = {name: p for name, p in trainable(self.model).items() if name not in self._fixed}
        fast: dict[str, Tensor] = {}
        losses: list[Tensor] = []

        def stand_in() -> None:
            stand_ins.close()
            fast.update({name: p + descent.offsets.get(name, 0) for name, p in start.items()})
            moved: dict[Tensor, Tensor] = {weight: fast[name] for name, weight in start.items()}
            stand_ins.enter_context(parameters.standing_in(self.model, moved))

        def step(loss: Tensor) -> None:
            descent.step(gradients(loss, fast, create_graph=True))
            stand_in()

        with ExitStack() as stand_ins:
            stand_in()
            self._adapt(step)
            self._query(losses.append)
        return torch.stack(losses).sum()

    @property
    def _events(self) -> int:
        return int(sum(period.kept.sum() for period in self.support))

    @cached_property
    def _fixed(self) -> Weights:
        """The weights that the inner steps leave alone."""
        with frozen(self.never_adapted):
            shared = parameters.ids_and_shared(self.model, self.objective.settings)[1]
            adapted = trainable(self.model).keys() - shared.keys()
        return {name: p for name, p in trainable(self.model).items() if name not in adapted}

    def _adapt(self, step: Callable[[Tensor], None]) -> None:
        self.objective.train(self.support, step, self.objective.settings.steps)

    def _query(self, use: Callable[[Tensor], None]) -> None:
        """`use` each loss, scored as it would be served: by the whole model, in eval mode."""
        with mode(self.model, training=False):
            count = _QUERY_BATCHES
            self.objective.query(self.query, lambda loss: use(loss / count), count)


def meta_train(objective: Objective, plan: Plan, never_adapted: Sequence[Tensor]) -> None:
    """Move the global parameters by the newest tasks in the periods of `plan`, in time order.

    The temporal state is left anywhere.
    """
    model, settings = objective.model, objective.settings
    periods = plan.periods
    reach, total = settings.support + _QUERY_PERIODS, settings.meta_steps * settings.meta_tasks
    starts = range(1, len(periods) - reach + 1)
    if not total or not starts:
        return
    adam = Adam(model, settings.fit_lr * _OUTER_SHARE_OF_FIT_LR)
    processes = Processes(model, lambda: (settings.seed, total, [p.fingerprint() for p in periods]))
    found, position = [], len(periods)
    for number in range(total):
        start = starts[(number - total) % len(starts)]
        if start < position:
            plan.go_to_start(model)
            position = 0
        for period in periods[position:start]:
            model.append(period)
        position = start
        if number % settings.meta_tasks % processes.size == processes.rank:
            lookback = Events.cat(periods[max(start - LOOKBACK, 0) : start])
            parts = [objective.targets(period) for period in periods[start : start + reach]]
            support = reduced(parts[: settings.support], lookback, settings.reducer)
            task = Task(objective, support, parts[settings.support :], never_adapted)
            with (
                model.transaction(torch.cat([part.events.nodes for part in parts]), commit=False),
                seeded(model.device, settings.seed, "task", number),
                without_cudnn(),
            ):
                found.append(task.second_order() if settings.second_order else task.first_order())
        if (number + 1) % settings.meta_tasks == 0:
            # A task that diverged adds nothing.
            finite = [task for task in found if all(g.sum().isfinite() for g in task.values())]
            zeros = {name: torch.zeros_like(weight) for name, weight in adam.parameters.items()}
            adam.step({name: processes.summed(g) for name, g in _added([zeros, *finite]).items()})
            found.clear()
            plan.progress("meta-training", number + 1, total)
    processes.align_buffers()


def _added(parts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    total: dict[str, Tensor] = {}
    for part in parts:
        for name, gradient in part.items():
            dense = gradient.to_dense()
            total[name] = total[name] + dense if name in total else dense
    return total
