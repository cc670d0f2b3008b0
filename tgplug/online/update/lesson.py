"""What a new period offers: a test of any weights, and training. Neither leaves a trace."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tgplug._common import seeded
from tgplug.core import StepReport
from tgplug.core.freezing import frozen
from tgplug.graph import Events
from tgplug.online.settings import Settings
from tgplug.online.train.loop import MaskedEvents, reduced
from tgplug.online.train.objective import Marks
from tgplug.online.train.step_objective import objective_for
from tgplug.online.update.contest import Contest, Trained
from tgplug.online.update.guard import GROSS, Guard, HoldoutMetrics, evaluate_held_out, held_out
from tgplug.online.update.window import Window
from tgplug.online.weights.descent import Adaptation, adaptation
from tgplug.online.weights.parameters import (
    Overlay,
    Trial,
    ids_and_shared,
    learning,
    read_like,
    restart_rule,
)

_OUTER_SHARE_OF_STEPS = 0.4
# In a large graph, most rows that training reaches belong to random negatives and their neighbours.
# They hardly move, but each would be stored several times in a deployment's version.
_ROWS_PER_EVENT = 8
_FEW_ROWS = 2048


class Figures(NamedTuple):
    """The fields of an `UpdateReport` that describe the training."""

    support: int
    kept: int
    losses: tuple[float, ...]
    kl: float
    lr: float


class Lesson:
    """The model of `trial` stands at the end of `window`, and `period` comes next."""

    def __init__(self, trial: Trial, settings: Settings, window: Window, period: Events) -> None:
        model = trial.model
        self.model = model
        self.trial = trial
        self.settings = settings
        self.window = window
        self.support_window = window.within(settings.support)
        self.period = period
        self.periods = [*self.support_window.periods(model), period]
        self.objective = objective_for(model, settings, period)
        self._tested: dict[int | None, tuple[Overlay, Marks]] = {}
        """By identity, which holding each overlay keeps distinct."""

    def test(self, weights: Overlay) -> Marks:
        key = id(weights) if weights else None
        if key not in self._tested:
            with self.trial.attempt() as test:
                test.write(weights)
                self._tested[key] = weights, self.objective.test(self.period)
        return self._tested[key][1]

    def test_on_the_past(self, weights: Overlay) -> Marks:
        """On the period before the support set, or else on the end of an adopted history."""
        model = self.model
        if not self.window.snapshots:
            with self.trial.attempt() as test:
                test.write(weights)
                return self.objective.test(model.history.events[-len(self.period) :], is_past=True)
        periods = self.window.periods(model)[-self.settings.support :]
        nodes = torch.cat([period.nodes for period in periods])
        with self.trial.attempt(nodes, sum(map(len, periods))) as test:
            test.write(weights)
            self.window.rewind(model, len(periods))
            return self.objective.test(periods[0])

    def train(self, contest: Contest) -> tuple[Trained, Figures]:
        """Algorithm 2, from the learner's weights."""
        model = self.model
        settings = replace(self.settings, lr=contest.standings.lr)
        support = self._support()
        kept = int(sum(period.kept.sum() for period in support))
        restart = restart_rule(settings)
        ids, shared = ids_and_shared(model, restart)
        steps = settings.steps or -(-kept // settings.rows_per_step(model, few_steps=True))
        passes = 1 if settings.steps else self.objective.passes
        outer_steps = int(steps * _OUTER_SHARE_OF_STEPS) if shared else 0
        phases: list[Adaptation] = []
        with self.trial.attempt() as training:
            training.write(contest.learner)
            if outer_steps:
                # No id has learned the new period yet, so the shared weights see how the ids do on
                # the future. These are Algorithm 1's outer steps.
                with frozen(ids.values()):
                    phases.append(adaptation(model, settings, kept, contest.moments, training))
                    self._descend(phases, support[-1:], outer_steps, passes)
            training.write(contest.global_weights.values)
            with frozen(shared.values()):
                phases.append(adaptation(model, settings, kept, contest.moments, training))
                self._descend(phases, support, steps - outer_steps, passes)
            if settings.is_contested and not callable(settings.optimizer):
                for phase in phases:
                    phase.keep_furthest_rows(max(_ROWS_PER_EVENT * len(self.period), _FEW_ROWS))
            losses = [loss for phase in phases for loss in phase.losses]
            figures = Figures(
                support=sum(len(period.events) for period in support),
                kept=kept,
                losses=tuple(torch.stack(losses).tolist()) if losses else (),
                kl=sum(phase.kl() for phase in phases),
                lr=settings.lr,
            )
            weights = training.result()
            global_weights = contest.global_weights.after(model, phases[-1].start, restart)
            moments = dict(contest.moments)
            for phase in phases:
                moments |= phase.moments()
                if settings.is_contested:
                    phase.go_halfway_back()
            halfway = read_like(model, weights) if settings.is_contested else {}
        trained = Trained(
            weights=weights, halfway=halfway, global_weights=global_weights, moments=moments
        )
        return trained, figures

    def veto(self, contest: Contest, trained: Trained, figures: Figures) -> str | None:
        """Why the training is thrown away, if it is."""
        checks = [values.data.isfinite().all() for values in trained.weights.values()]
        if checks and not torch.stack(checks).all():
            return "the trained weights are not finite"
        if not figures.losses or not self.settings.guard:
            return None
        first = figures.losses[0]
        last = figures.losses[-1]
        # A wreck can pass a small test by luck.
        if last > GROSS * (max(first, self.objective.guessing) + 1):
            return f"the training loss rose from {first:.3g} to {last:.3g}"
        if not self.settings.holds_out:
            return None
        guard = self.settings.guard if callable(self.settings.guard) else Guard()
        return guard(self._held_out(contest.served), self._held_out(trained.weights)) or None

    def _descend(
        self, phases: Sequence[Adaptation], periods: Sequence[MaskedEvents], steps: int, passes: int
    ) -> None:
        """Steps of the last of `phases` on the newest `periods`, each from the state before it."""
        model = self.model

        def step(loss: Tensor) -> None:
            done = sum(len(phase.losses) for phase in phases)
            # In a second pass the steps shrink to nothing, or the last batches would decide.
            pace = min(1.0, passes - len(phases[-1].losses) / steps) if passes > 1 else 1.0
            phases[-1].step(loss, pace)
            report = StepReport(phase="update", step=done, loss=loss.detach())
            self.settings.callbacks.tell("on_step", report)

        nodes = torch.cat([period.events.nodes for period in periods])
        depth = sum(len(period.events) for period in periods[:-1])
        stream = seeded(model.device, self.settings.seed, "update", model.history.total - depth)
        with stream, learning(model, statistics=False):
            for _ in range(passes):
                with self.trial.attempt(nodes, depth):
                    self.window.rewind(model, len(periods) - 1)
                    self.objective.train(periods, step, steps, finish=False)

    def _held_out(self, weights: Overlay) -> list[HoldoutMetrics]:
        nodes = torch.cat([period.nodes for period in self.periods])
        with self.trial.attempt(nodes, self.support_window.depth) as test:
            test.write(weights)
            return evaluate_held_out(self.objective, self.support_window, self.periods)

    def _support(self) -> list[MaskedEvents]:
        """The support set, without what the guard holds out and what the reducer skips."""
        support = [self.objective.targets(period) for period in self.periods]
        for period, kept in support if self.settings.holds_out else ():
            kept[len(period) - held_out(len(period)) :] = False
        lookback = self.support_window.lookback(self.model, self.period)
        return reduced(support, lookback, self.settings.reducer)
