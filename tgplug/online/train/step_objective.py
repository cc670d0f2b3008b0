"""What training minimises for a model from `from_step`: the loss that the user's step returns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tgplug._common import mode, seeded
from tgplug.adapters.step.model import LABEL, TARGET, Batch, StepModel, batched, by_event, loss_of
from tgplug.core import HistoryModel
from tgplug.core.history_model import with_cold_destinations
from tgplug.errors import ModelError
from tgplug.graph import Events
from tgplug.graph.ragged import numbers, where_set
from tgplug.online.settings import Settings
from tgplug.online.train.loop import MaskedEvents, even_shares, picked_for_replay
from tgplug.online.train.objective import Marks, Objective

_TESTED_ONE_IN = 5
_MOST_TESTED_BATCHES = 20
_WORST = 1e9

Use = Callable[[Batch, Any], None]
"""Is given a batch, and what the step returned for it."""


def objective_for(model: HistoryModel, settings: Settings, coming: Events) -> Objective:
    """Negatives come from the destinations of the history and of the `coming` events."""
    if isinstance(model, StepModel):  # It draws its own.
        return StepObjective(model, settings, coming.dst[:0])
    index = model.history.index("incoming")
    new = coming.dst.unique()
    known = torch.cat([index.nodes(), new[index.before(new, None)[1] == 0]])
    return Objective(model, settings, with_cold_destinations(model, known))


class _Chunk(NamedTuple):
    """The `events` of one batch, of which so many `targets` are `kept` in the loss."""

    events: Events
    kept: Tensor
    targets: int

    def only_targets(self) -> Events:
        rows = where_set(self.kept, self.targets)
        # Many steps `squeeze`, which fails on one row. Twice that row has the same mean loss.
        return self.events[rows.repeat(2) if self.targets == 1 < len(self.events) else rows]


@dataclass(frozen=True)
class StepObjective(Objective):
    """It moves the user's state and not the history, so its callers must undo it."""

    model: StepModel

    passes = 1  # Each runs the whole step, and an update may cost about three.
    guessing = math.inf

    def targets(self, events: Events) -> MaskedEvents:
        kept = events.attributes.get(TARGET, torch.ones_like(events.src, dtype=torch.bool))
        if LABEL in events.attributes and len(events):
            kept = kept & ~events.attributes[LABEL].isnan().reshape(len(events), -1).all(1)
        return MaskedEvents(events, kept.clone())

    def train(
        self,
        periods: Sequence[MaskedEvents],
        step: Callable[[Tensor], None],
        steps: int | None = None,
        *,
        finish: bool = True,
        share_of_epoch: float = 1.0,
    ) -> None:
        """A `step` on each batch that has targets, unless the settings give a number of `steps`."""

        def learn(batch: Batch, result: Any) -> None:
            step(loss_of(result, batch).mean())

        if self.settings.replay and steps:
            self._replay(periods, learn, steps, finish)
        else:
            self._visit(periods, learn, None if self.settings.steps is None else steps, finish)

    def query(
        self, periods: Sequence[MaskedEvents], use: Callable[[Tensor], None], count: int
    ) -> None:
        self._visit(periods, lambda batch, result: use(loss_of(result, batch).mean()), count)

    def test(self, events: Events, *, is_past: bool = False) -> Marks:
        """On the first of `events`, since any later one would need the steps before it."""
        if is_past:  # The state has seen them, and a step cannot take them a second time.
            return Marks.by_source([])
        size = self.model.batch_size
        kept = self.targets(events).kept
        seen = kept.cumsum(0)
        wanted = (seen[-1:] // (_TESTED_ONE_IN * size)).clamp(1, _MOST_TESTED_BATCHES) * size
        return self._marks(MaskedEvents(events, kept & (seen <= wanted)))

    def held_out(self, period: Events, count: int) -> Tensor | None:
        kept = self.targets(period).kept
        kept[: len(period) - count] = False
        marks = self._marks(MaskedEvents(period, kept))
        return torch.stack([marks.loss, marks.score]) if len(marks.loss) else None

    @torch.no_grad()
    def _marks(self, masked: MaskedEvents) -> Marks:
        model = self.model
        found: list[tuple[Tensor, Tensor]] = []

        def mark(batch: Batch, result: Any) -> None:
            loss = loss_of(result, batch).double()
            score = -loss if model.calls.metric is None else self._metric(batch, result)
            # A metric may be undefined on a batch, as a precision is without any positive.
            score = score.nan_to_num(0, 0, 0).where(loss.sum().isfinite(), -_WORST)
            loss = loss.nan_to_num(_WORST, _WORST, _WORST)
            if loss.dim() and score.dim():
                found.append((batch.src, torch.stack([score, loss])))
            else:  # The whole batch is one piece of evidence.
                both = torch.stack([score.mean(), loss.mean()]).unsqueeze(1)
                found.append((both.new_full((len(batch),), len(found)), both.expand(2, len(batch))))

        stream = seeded(model.device, self.settings.seed, "test", model.history.total)
        with stream, mode(model, training=False), model.rehearsal():
            self._visit([masked], mark, None)
        return Marks.by_source(found)

    def _metric(self, batch: Batch, result: Any) -> Tensor:
        if not isinstance(result, tuple) or len(result) != 2:
            raise ModelError("With a metric, the step must return `loss, output`.")
        assert self.model.calls.metric is not None
        value = torch.as_tensor(self.model.calls.metric(batch, result[1]))
        return by_event(value.to(self.model.device).double(), batch, "The metric")

    def _visit(
        self, periods: Sequence[MaskedEvents], use: Use, steps: int | None, finish: bool = False
    ) -> None:
        """Move the state through `periods`, and `use` each batch's targets, or `steps` of them."""
        model = self.model
        chunks = [chunk for period in periods for chunk in self._chunks(period)]
        useful = sum(chunk.targets > 0 for chunk in chunks)
        shares = repeat(1) if steps is None else even_shares(steps, useful)
        plan = [(chunk, next(shares) if chunk.targets else 0) for chunk in chunks]
        while plan and not finish and not plan[-1][1]:
            plan.pop()
        runs = groupby(plan, lambda item: item[1] == 1 and item[0].targets == len(item[0].events))
        for is_plain, group in runs:
            if is_plain:
                model.run([chunk.events for chunk, _ in group], use)
                continue
            # The step makes its own loss, so it gets the targets alone, and that is then undone.
            for chunk, times in group:
                for _ in range(times):
                    with model.rehearsal():
                        model.run([chunk.only_targets()], use)
                if finish or chunk is not plan[-1][0]:
                    with torch.no_grad():
                        model.run([chunk.events])

    def _chunks(self, period: MaskedEvents) -> list[_Chunk]:
        batches = batched(period.events, self.model.batch_size)
        masks = period.kept.split([len(batch) for batch in batches]) if batches else ()
        counts = numbers(*(mask.sum() for mask in masks)) if batches else ()
        return list(map(_Chunk, batches, masks, counts))

    def _replay(self, periods: Sequence[MaskedEvents], use: Use, steps: int, finish: bool) -> None:
        """The state cannot go back to old events, so they happen again at each period's start."""
        model = self.model
        size = model.batch_size

        def rehearse(events: Events, now: Tensor, use: Use) -> None:
            for batch in batched(replace(events, t=now.expand(len(events))), size):
                with model.rehearsal():
                    model.run([batch], use)

        @torch.no_grad()
        def score(events: Events) -> Tensor:
            found: list[Tensor] = []
            rehearse(
                events, now, lambda b, result: found.append(-loss_of(result, b).expand(len(b)))
            )
            return torch.cat(found)

        past = model.history.events
        past = past[self.targets(past).kept]
        for number, share in enumerate(even_shares(steps, len(periods))):
            events, kept = periods[number]
            now = events.t[:1]
            if share and len(new := events[kept]):
                picked = picked_for_replay(self.settings.replay, past, new, score, share * size)
                rehearse(picked, now, use)
            if finish or number < len(periods) - 1:
                self._visit([periods[number]], use, 0, finish=True)
