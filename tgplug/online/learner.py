"""Moves a model's weights and history together, in `fit` and in each later period.

An update admits a period, tests on it, learns it, chooses the weights to serve, and appends it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug._common import seeded
from tgplug.core import HistoryModel, StepReport
from tgplug.core.freezing import frozen
from tgplug.graph import Events
from tgplug.online.settings import Settings
from tgplug.online.train.fit import Fit, Plan
from tgplug.online.train.loop import MaskedEvents, reduced
from tgplug.online.train.objective import Marks
from tgplug.online.train.step_objective import objective_for
from tgplug.online.update.arrival import Arrival, LateLabels, Merge, Window
from tgplug.online.update.contest import GROSS, REFERENCE, Contest, Guard, HoldoutMetrics, held_out
from tgplug.online.update.meta import meta_train
from tgplug.online.weights import parameters
from tgplug.online.weights.descent import Adaptation, adaptation
from tgplug.online.weights.parameters import FixedWeights, Overlay, Trial, learning, trainable

# Steps on a handful of events only add noise, so a tiny update waits until several times as many
# have come. Where the history is short, its periods are too, and fewer events count as tiny.
_TINY = 64
_TINY_SHARE_OF_HISTORY = 1 / 32
_WAIT_FOR = 8
_OUTER_SHARE_OF_STEPS = 0.4
# In a large graph, most rows that training reaches belong to random negatives and their neighbours.
# They hardly move, but each would be stored several times in a deployment's version.
_ROWS_PER_EVENT = 8
_FEW_ROWS = 2048


@dataclass(frozen=True, kw_only=True)
class UpdateReport:
    """What one `update` did.

    Attributes:
        events: New events that joined the history.
        late: Late events that were merged, dropped or clamped, as the `late` setting says.
        known: Events left out because they repeat rows of the history.
        waiting: Events that are too few to learn from yet. They are in the history, and a later
            update trains on them.
        support: Events in the support set.
        kept: Those of them in the loss, after the guard's hold-out and the reducer.
        losses: The loss at each step, each on another batch. Empty if nothing could learn.
        kl: KL divergence of the trained weights from the ones the update started at (Eq. 2).
        accepted: Whether the trained weights are now served. The events are recorded either way.
        reason: Why they are not, if so.
        discarded: Whether they were thrown away, and do not merely wait for a test.
        serving: Whose weights are served now: the `"learner"`'s newest, `"earlier"` ones, or the
            `"reference"`, which are those of `fit` or those that the model came with.
        lead: How much better than the reference they scored on the last few periods, before
            learning them, in mean reciprocal rank, or in the metric or the loss of your own step.
            `None` until that is measured.
        margin: Half the width of a 95% interval around `lead`.
        lr: The rate at which this update trained.
        seconds: Wall time of the call.
    """

    events: int = 0
    late: int = 0
    known: int = 0
    waiting: int = 0
    support: int = 0
    kept: int = 0
    losses: tuple[float, ...] = field(default=(), repr=False)
    kl: float = 0.0
    accepted: bool = True
    reason: str | None = None
    discarded: bool = False
    serving: str = REFERENCE
    lead: float | None = None
    margin: float | None = None
    lr: float | None = None
    seconds: float = 0.0


class LearnerState(NamedTuple):
    """What a wrapper knows beyond its model, replaced in one assignment.

    There is no random state, since each draw is from a stream named by the seed and the length of
    the history.
    """

    window: Window
    contest: Contest


class Learner:
    def __init__(self, model: HistoryModel) -> None:
        self.model = model
        self._fixed = FixedWeights(model)
        self.state = LearnerState(Window(), Contest.at(model))

    def fit(self, settings: Settings, plan: Plan) -> None:
        """Train the blank model on the events, and observe them. The caller undoes a failure."""
        model = self.model
        model.grow(plan.events.num_nodes)
        if trainable(model):
            objective = objective_for(model, settings, plan.events)
            fit = Fit(objective, plan)
            fixed = self._fixed.in_fit(settings, plan.events)
            never_adapted = self._fixed.in_updates(settings, plan.events)
            fit.run(fixed)
            with frozen(fixed):
                meta_train(objective, plan, never_adapted)
        plan.go_to_start(model)
        window = Window(sizes=tuple(map(len, plan.observed)), end=sum(map(len, plan.observed)))
        window = window.observing(model, plan.periods, plan.events[:0], settings.periods_kept)
        state = LearnerState(window, Contest.at(model))
        self._bound_history(settings, window)
        self.state = state

    def add_events(
        self, settings: Settings, arrival: Arrival, x: Tensor | None, *, learn: bool
    ) -> UpdateReport:
        """Add nodes with features `x` and the events of `arrival`, or raise and change nothing."""
        model = self.model
        before = self.state
        report = UpdateReport(**before.contest.standings.summary())
        merge = self.merge_of(settings, arrival)
        window = merge.window
        new = merge.on_time
        depth = max(window.depth + window.waiting, merge.depth)
        recent = model.history.events[len(model.history) - depth :]
        nodes = torch.cat([recent.nodes, arrival.events.nodes])
        try:
            with (
                torch.inference_mode(False),
                Trial(model).attempt(nodes, depth, keep=True) as trial,
            ):
                if x is not None:
                    model.grow(model.num_nodes + len(x), x)
                model.grow(arrival.events.num_nodes)
                if merge.depth:
                    window = merge.run(settings.periods_kept)
                    self.state = before._replace(window=window)
                if model.is_unlogged_past(new):
                    model.append(new)
                elif len(new):
                    report = self._update(trial, settings, window, new, learn=learn)
                self._bound_history(settings, self.state.window)
        except BaseException:
            self.state = before
            raise
        return report

    def add_labels(self, settings: Settings, labelled: TemporalData | Events) -> UpdateReport:
        """Learn from events of the past, each at its own state, or raise and change nothing."""
        model = self.model
        window, contest = self.state
        report = UpdateReport()
        with torch.inference_mode(False):
            labels = LateLabels(model, window.of(model, settings.periods_kept), labelled)
            with Trial(model).attempt(labels.recent.nodes, len(labels.recent), keep=True) as trial:
                present = labels.present()
                model.restore(present)
                if len(labels.rows) and settings.steps != 0:
                    report, contest = self._learn(trial, settings, *labels.go_back())
                    model.restore(present)
                    contest = contest.serve(trial)
                self.state = LearnerState(window, contest)
        return replace(report, **contest.standings.summary())

    def merge_of(self, settings: Settings, arrival: Arrival) -> Merge:
        return Merge(self.model, self.state.window.of(self.model, settings.periods_kept), arrival)

    def _update(
        self, trial: Trial, settings: Settings, window: Window, new: Events, *, learn: bool
    ) -> UpdateReport:
        """The whole update. Only the lines after the attempt leave a trace in the model."""
        model = self.model
        contest = self.state.contest
        waiting = model.history.events[-window.waiting :]
        period = Events.cat([waiting, new]) if window.waiting else new
        tiny = min(_TINY, model.history.total * _TINY_SHARE_OF_HISTORY)
        waits = learn and len(new) < tiny and len(period) < _WAIT_FOR * tiny
        report = UpdateReport()
        with trial.attempt(period.nodes if window.waiting else None, window.waiting):
            window.rewind_waiting(model)
            if learn and not waits:
                report, contest = self._learn(trial, settings, window, period)
            start = model.snapshot(period.nodes)
        contest = contest.serve(trial)
        model.append(new)
        if waits:
            window = replace(window, waiting=len(period), waiting_snapshot=start)
        else:
            window = window.with_period(len(period), start, settings.periods_kept)
        self.state = LearnerState(window, contest)
        return replace(report, waiting=window.waiting, **contest.standings.summary())

    def _learn(
        self, trial: Trial, settings: Settings, window: Window, period: Events
    ) -> tuple[UpdateReport, Contest]:
        """Test and train on `period`, at whose start the model stands. It leaves no trace."""
        with frozen(self._fixed.in_updates(settings, period)):
            if not trainable(self.model):
                return UpdateReport(), self.state.contest
            lesson = Lesson(trial, settings, window, period)
            contest = self.state.contest.under(settings).judged(lesson.test)
            trained, report = lesson.train(contest)
            reason = veto = lesson.veto(trained, report.losses)
            if reason:
                contest = contest.after_failure()
            elif report.losses:
                reason = trained.doubt(lesson.test, lesson.test_on_the_past)
                contest = trained.after_training(is_served=reason is None)
        return replace(report, accepted=not reason, reason=reason, discarded=bool(veto)), contest

    def _bound_history(self, settings: Settings, window: Window) -> None:
        model = self.model
        keep = max(settings.max_history or len(model.history), window.needed(settings.support))
        # With slack, since forgetting rebuilds the indexes.
        if len(model.history) > keep + keep // 4:
            with model.transaction():
                model.truncate(len(model.history) - keep)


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

    def train(self, contest: Contest) -> tuple[Contest, UpdateReport]:
        """Algorithm 2, from the learner's weights."""
        model = self.model
        settings = replace(self.settings, lr=contest.standings.lr)
        support = self._support()
        kept = int(sum(period.kept.sum() for period in support))
        ids, shared = parameters.ids_and_shared(model, settings)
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
            training.write(contest.global_weights)
            with frozen(shared.values()):
                phases.append(adaptation(model, settings, kept, contest.moments, training))
                self._descend(phases, support, steps - outer_steps, passes)
            if settings.is_contested and not callable(settings.optimizer):
                for phase in phases:
                    phase.keep_furthest_rows(max(_ROWS_PER_EVENT * len(self.period), _FEW_ROWS))
            losses = [loss for phase in phases for loss in phase.losses]
            report = UpdateReport(
                support=sum(len(period.events) for period in support),
                kept=kept,
                losses=tuple(torch.stack(losses).tolist()) if losses else (),
                kl=sum(phase.kl() for phase in phases),
                lr=settings.lr,
            )
            weights = training.result()
            starts = parameters.restarted(model, phases[-1].start, contest.fitted, settings)
            moments = dict(contest.moments)
            for phase in phases:
                moments |= phase.moments()
                if settings.is_contested:
                    phase.go_halfway_back()
            halfway = parameters.read_like(model, weights) if settings.is_contested else {}
        trained = replace(contest, learner=weights, halfway=halfway, moments=moments)
        return replace(trained, global_weights=starts), report

    def veto(self, trained: Contest, losses: Sequence[float]) -> str | None:
        """Why the training is thrown away, if it is."""
        checks = [values.data.isfinite().all() for values in trained.learner.values()]
        if checks and not torch.stack(checks).all():
            return "the trained weights are not finite"
        if not losses or not self.settings.guard:
            return None
        first = losses[0]
        last = losses[-1]
        # A wreck can pass a small test by luck.
        if last > GROSS * (max(first, self.objective.guessing) + 1):
            return f"the training loss rose from {first:.3g} to {last:.3g}"
        if not self.settings.holds_out:
            return None
        guard = self.settings.guard if callable(self.settings.guard) else Guard()
        return guard(self._held_out(trained.served), self._held_out(trained.learner)) or None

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
        """Score each period's held-out events as served, newest first.

        The older periods matter: on a corrupt newest period, a wreck is no worse than a good model.
        """
        found = []
        nodes = torch.cat([period.nodes for period in self.periods])
        starts = [*self.support_window.snapshots, None]
        with self.trial.attempt(nodes, self.support_window.depth) as test:
            test.write(weights)
            for period, start in zip(self.periods[::-1], starts[::-1], strict=True):
                if start is not None:
                    self.model.restore(start)
                if (marks := self.objective.held_out(period, held_out(len(period)))) is not None:
                    found.append(marks)
        # The rule branches on many small comparisons, so they move to the host in one copy.
        sizes = [marks.size(1) for marks in found]
        on_host = torch.cat(found, dim=1).cpu().split(sizes, dim=1) if found else ()
        return [HoldoutMetrics(*marks) for marks in on_host]

    def _support(self) -> list[MaskedEvents]:
        """The support set, without what the guard holds out and what the reducer skips."""
        support = [self.objective.targets(period) for period in self.periods]
        for period, kept in support if self.settings.holds_out else ():
            kept[len(period) - held_out(len(period)) :] = False
        lookback = self.support_window.lookback(self.model, self.period)
        return reduced(support, lookback, self.settings.reducer)
