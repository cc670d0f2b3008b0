"""One update: admit a period, test on it, learn it, choose the weights to serve, and append it."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tgplug.core.freezing import frozen
from tgplug.graph import Events
from tgplug.online.settings import Settings
from tgplug.online.update.contest import REFERENCE, Contest
from tgplug.online.update.lesson import Lesson
from tgplug.online.update.window import Window
from tgplug.online.weights.parameters import FixedWeights, Trial, trainable

# Steps on a handful of events only add noise, so a tiny update waits until several times as many
# have come. Where the history is short, its periods are too, and fewer events count as tiny.
_TINY = 64
_TINY_SHARE_OF_HISTORY = 1 / 32
_WAIT_FOR = 8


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


class Update:
    """Adds the valid events `new` to the model of `trial`, which undoes a failure.

    The earlier periods are in `window`.
    """

    def __init__(self, trial: Trial, settings: Settings, window: Window, new: Events) -> None:
        self.trial = trial
        self.model = trial.model
        self.settings = settings
        self.window = window
        self.new = new
        self.period = window.with_waiting(self.model, new)

    def run(
        self, contest: Contest, fixed: FixedWeights, *, learn: bool
    ) -> tuple[UpdateReport, LearnerState]:
        """The whole update. Only the lines after the attempt leave a trace in the model."""
        model = self.model
        window = self.window
        report = UpdateReport()
        waits = learn and self._is_tiny()
        with self.trial.attempt(self.period.nodes if window.waiting else None, window.waiting):
            window.rewind_waiting(model)
            if learn and not waits:
                report, contest = self.learn(contest, fixed)
            start = model.snapshot(self.period.nodes)
        contest = contest.serve(self.trial)
        model.append(self.new)
        if waits:
            window = replace(window, waiting=len(self.period), waiting_snapshot=start)
        else:
            window = window.with_period(len(self.period), start, self.settings.periods_kept)
        report = replace(report, waiting=window.waiting, **contest.standings.summary())
        return report, LearnerState(window, contest)

    def learn(self, contest: Contest, fixed: FixedWeights) -> tuple[UpdateReport, Contest]:
        """Test and train on the period, at whose start the model stands. It leaves no trace."""
        with frozen(fixed.in_updates(self.settings, self.period)):
            if not trainable(self.model):
                return UpdateReport(), contest
            lesson = Lesson(self.trial, self.settings, self.window, self.period)
            contest = contest.under(self.settings).judged(lesson.test)
            trained, figures = lesson.train(contest)
            reason = veto = lesson.veto(contest, trained, figures)
            if reason:
                contest = contest.after_failure()
            elif figures.losses:
                reason = contest.doubt(trained, lesson.test, lesson.test_on_the_past)
                contest = contest.with_learner(trained, is_served=reason is None)
        report = UpdateReport(**figures._asdict(), accepted=not reason, reason=reason)
        return replace(report, discarded=bool(veto)), contest

    def _is_tiny(self) -> bool:
        tiny = min(_TINY, self.model.history.total * _TINY_SHARE_OF_HISTORY)
        return len(self.new) < tiny and len(self.period) < _WAIT_FOR * tiny
