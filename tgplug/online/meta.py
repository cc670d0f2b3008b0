"""Temporal meta-training (Algorithm 1)."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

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
from tgplug.online.weights import Weights, frozen, ids_and_shared, learning, standing_in, trainable
from tgplug.online.window import LOOKBACK

_QUERY_PERIODS, _QUERY_BATCHES = 2, 4
_OUTER_SHARE_OF_FIT_LR = 0.1


@dataclass(frozen=True)
class Task:
    """A rehearsal of one update: adapt on `support`, then be judged on `query` (Eq. 4).

    The model must stand at the start of `support`, and is left at a later time.
    """

    model: HistoryModel
    objective: Objective
    support: Sequence[Span]
    query: Sequence[Span]

    def first_order(self) -> dict[str, Tensor]:
        """The query loss's gradient at the adapted weights."""
        adaptation = Adaptation(self._descent())
        try:
            with learning(self.model, statistics=False):
                with frozen(self._shared):
                    for loss in self._support_losses():
                        adaptation.step(loss)
                # One batch at a time, since a user's `observe` may overwrite what a graph holds.
                weights = trainable(self.model)
                return _added([gradients(loss, weights) for loss in self._query_losses()])
        finally:
            adaptation.undo()

    def second_order(self) -> dict[str, Tensor]:
        """Its gradient through the inner steps. The temporal state counts as an input."""
        # Fused attention has no second derivative.
        with learning(self.model, statistics=False, sparse=False), sdpa_kernel(SDPBackend.MATH):
            return gradients(self.unrolled_loss(), trainable(self.model))

    def unrolled_loss(self) -> Tensor:
        """The query loss as a differentiable function of the global parameters."""
        descent, support = self._descent(), self._support_losses()
        start = descent.parameters
        while True:
            fast = {name: p + descent.offsets.get(name, 0) for name, p in start.items()}
            with standing_in(self.model, {start[name]: value for name, value in fast.items()}):
                loss = next(support, None)
                if loss is None:
                    return torch.stack(list(self._query_losses())).sum()
            descent.step(gradients(loss, fast, create_graph=True))

    def _descent(self) -> Descent:
        events = sum(int(span.kept.sum()) for span in self.support)
        return Descent(self.model, self.objective.settings, events, without=self._shared)

    @cached_property
    def _shared(self) -> Weights:
        return ids_and_shared(self.model, self.objective.settings.restart)[1]

    def _support_losses(self) -> Iterator[Tensor]:
        return losses(self.model, self.support, self.objective, self.objective.settings.steps)

    def _query_losses(self) -> Iterator[Tensor]:
        """Scored as it would be served: by the whole model, in eval mode."""
        model, objective = self.model, self.objective
        with mode(model, training=False):
            batches = walk(model, self.query, objective.settings, _QUERY_BATCHES, finish=False)
            for batch in batches:
                yield objective(partial(score, model), batch) / _QUERY_BATCHES


def meta_train(
    model: HistoryModel,
    periods: Sequence[Events],
    objective: Objective,
    reducer: Reducer | None,
    progress: Progress,
) -> None:
    """Move the global parameters by the newest tasks in `periods`, in time order.

    The temporal state is left anywhere.
    """
    settings = objective.settings
    reach, total = settings.support + _QUERY_PERIODS, settings.meta_steps * settings.meta_tasks
    starts = range(1, len(periods) - reach + 1)
    if not total or not starts:
        return
    adam = Adam(model, settings.fit_lr * _OUTER_SHARE_OF_FIT_LR)
    found, position = [], len(periods)
    for number in range(total):
        start = starts[(number - total) % len(starts)]
        if start < position:
            model.reset()
            position = 0
        for period in periods[position:start]:
            model.advance(period)
        position = start
        if is_mine(number % settings.meta_tasks):
            lookback = Events.cat(periods[max(start - LOOKBACK, 0) : start])
            spans = [Span.whole(period) for period in periods[start : start + reach]]
            support = reduced(spans[: settings.support], lookback, reducer)
            task = Task(model, objective, support, spans[settings.support :])
            with (
                model.excursion(torch.cat([span.events.nodes for span in spans])),
                seeded(model.device, settings.seed, "task", number),
                # cuDNN cannot differentiate a recurrent layer in eval mode, or twice.
                torch.backends.cudnn.flags(enabled=False),
            ):
                found.append(task.second_order() if settings.second_order else task.first_order())
        if (number + 1) % settings.meta_tasks == 0:
            adam.step(_total(found, adam.parameters))
            found.clear()
            progress("meta-training", number + 1, total)


def _total(found: Sequence[Mapping[str, Tensor]], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The sum over the tasks of all processes. A task that diverged adds nothing."""
    finite = [task for task in found if all(bool(g.sum().isfinite()) for g in task.values())]
    zeros = {name: torch.zeros_like(tensor) for name, tensor in like.items()}
    return {name: summed(gradient) for name, gradient in _added([zeros, *finite]).items()}


def _added(parts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    total: dict[str, Tensor] = {}
    for part in parts:
        for name, gradient in part.items():
            dense = gradient.to_dense()
            total[name] = total[name] + dense if name in total else dense
    return total
