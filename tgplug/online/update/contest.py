"""Which weights to serve, and how fast to learn: test on each new period, and only then learn it.

Three sets of weights compete. The *reference* never moves. The *learner* trains on every period.
The *served* weights are the learner's while it does well. Otherwise it is *benched*: it goes on
training unseen, and earlier weights or the reference are served until it has beaten them.
A `Guard` can also veto an update's weights, from a few events that they were not trained on.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tgplug._common import require_number
from tgplug.core import HistoryModel, State
from tgplug.online.settings import Settings
from tgplug.online.train.objective import Marks
from tgplug.online.weights.parameters import Overlay, Trial, stacked

Test = Callable[[Overlay], Marks]
"""Scores some weights, always on the same events against the same negatives."""

LEARNER, EARLIER, REFERENCE = "learner", "earlier", "reference"
OVERLAYS = ("global_weights", "learner", "reference", "halfway")
"""The sets of weights that a `Contest` holds between updates."""
_MEMORY = 0.75  # How much of the earlier periods' evidence a new period leaves.
_CLEAR = 1.5  # In standard errors.
_SURE = 2.0
_UNANIMOUS = 0.8  # A step that returns one loss gives only one mark for each batch.
_PATIENCE = 3
_TOLERATED_FALL = 0.03
_TOLERATED_RISE = 0.25
_UPHEAVAL = 0.15  # A fall of the served weights' score by this share means that the data changed.
_SLOWEST = 1e-4
_BRISK = 3e-3
_FASTEST = 1e-2
_NUDGE = 1.5
_SLOWDOWN = 3.0

_HELD_OUT_ONE_IN = 20
_MOST_HELD_OUT = 128
_LEAST_QUERIES = 3
GROSS = 3.0
"""A loss this many times larger needs no statistics, so it counts even for one source."""


class Lead(NamedTuple):
    """Decayed sums of the paired differences between the marks of two sets of weights."""

    total: float = 0.0
    squares: float = 0.0
    sources: float = 0.0

    def after(self, differences: Tensor) -> Lead:
        return Lead(
            _MEMORY * self.total + float(differences.sum()),
            _MEMORY**2 * self.squares + float(differences.square().sum()),
            _MEMORY * self.sources + len(differences),
        )

    @property
    def mean(self) -> float:
        return self.total / self.sources if self.sources else 0.0

    @property
    def certainty(self) -> float:
        """The mean, in standard errors."""
        return self.total / math.sqrt(self.squares) if self.squares else 0.0

    def shows(self, certainty: float) -> bool:
        """Whether it lies beyond `certainty`, or as far that way as so few marks can."""
        needed = min(abs(certainty), _UNANIMOUS * math.sqrt(self.sources))
        return self.certainty * math.copysign(1, certainty) > needed


@dataclass(frozen=True, kw_only=True)
class Standings:
    """All that the contest knows apart from weights."""

    serving: str = REFERENCE
    lead: Lead = field(default_factory=Lead)
    """Of the served weights over the reference."""
    challenge: Lead = field(default_factory=Lead)
    """Of a benched learner over the served weights."""
    benched: int = 0
    """For how many periods the learner has trained without being served."""
    has_lost: bool = False
    """A learner that lost a test must win one clearly. One that was only doubted need not."""
    level: float | None = None
    """The served weights' mean score in the last test."""
    is_calm: bool = False
    """Whether that is known to be about as high as in the test before."""
    lr: float = 0.0
    first_lr: float | None = None
    """The setting `lr` from which the search started."""

    def summary(self) -> dict[str, Any]:
        """The fields of an `UpdateReport` that say how the served weights stand."""
        if not self.lead.sources:
            return {"serving": self.serving}
        margin = 1.96 * (math.sqrt(self.lead.squares) / self.lead.sources)
        return {"serving": self.serving, "lead": self.lead.mean, "margin": margin}


@dataclass(frozen=True, kw_only=True)
class Contest:
    """Each set of weights is an `Overlay` on the model's. Between updates, `served` is empty."""

    fitted: Tensor
    """[N] bool: the nodes that the global weights know."""
    global_weights: Overlay = field(default_factory=dict)
    """Where the next update starts, on top of the learner's weights."""
    moments: State = field(default_factory=dict)
    """The state of the learner's optimiser."""
    served: Overlay = field(default_factory=dict)
    learner: Overlay = field(default_factory=dict)
    reference: Overlay = field(default_factory=dict)
    halfway: Overlay = field(default_factory=dict)
    """Where the learner's last steps would have led at half their size, roughly."""
    standings: Standings = field(default_factory=Standings)

    @staticmethod
    def at(model: HistoryModel) -> Contest:
        """Declare the present weights global."""
        if len(model.history):
            return Contest(fitted=model.history.index().counts > 0)
        return Contest(fitted=torch.ones(model.num_nodes, dtype=torch.bool, device=model.device))

    def under(self, settings: Settings) -> Contest:
        """Going on as `settings` say. A changed `lr` starts the search for a rate again."""
        if not settings.is_contested:
            starts = {} if self.standings.benched else self.global_weights
            standings = Standings(serving=self.standings.serving, lr=settings.lr)
            return Uncontested(fitted=self.fitted, global_weights=starts, standings=standings)
        if settings.lr == self.standings.first_lr:
            return self
        return self._noting(lr=settings.lr, first_lr=settings.lr)

    def judged(self, test: Test) -> Contest:
        """After a `test` on a period that none of the weights has trained on."""
        standings = self.standings
        served = test(self.served)
        if not len(served.score):
            return self
        level = float(served.score.mean())
        before = standings.level
        has_fallen = before is not None and before - level > _UPHEAVAL * abs(before)
        contest = self._noting(level=level, is_calm=before is not None and not has_fallen)
        if has_fallen:  # A rate that calm times have worn down must not slow the recovery.
            contest = contest._noting(lr=max(standings.lr, min(standings.first_lr or 0, _BRISK)))
        elif self.halfway:
            contest = contest._tuned(test(self.halfway), test(self.learner))
        if standings.benched:
            contest = contest._challenged(test)
        else:
            contest = contest._noting(has_lost=False)
        if contest.standings.serving == REFERENCE:
            return contest
        lead = standings.lead.after(test(contest.served).score - test(self.reference).score)
        is_far_behind = lead.shows(-_CLEAR) and lead.mean < -_TOLERATED_RISE * abs(level)
        if is_far_behind or lead.certainty < -_CLEAR:  # One or two marks never reach the latter.
            return contest._fallen_back(lead)
        return contest._noting(lead=lead)

    def doubt(self, test: Test, test_on_the_past: Test) -> str | None:
        """Why the newly trained weights of the learner may not be served yet.

        The `test` on their own period shows a wreck, but not that the period was corrupt or learned
        by heart. So they must keep what they knew of the past, unless this learner has proven
        itself and nothing has changed since.
        """
        standings = self.standings
        if standings.benched:
            rival = "the reference" if standings.serving == REFERENCE else "the served weights"
            return f"the learner has not yet beaten {rival} on a new period"
        is_trusted = standings.is_calm and standings.lead.shows(_CLEAR)
        is_trusted = is_trusted and standings.lr <= _FASTEST
        past = None if is_trusted else test_on_the_past(self.served)
        if past is not None and len(past.score):
            harm = _harm(past, test_on_the_past(self.learner))
            events = "earlier events"
        else:
            harm = _harm(test(self.served), test(self.learner))
            events = "this period"
        return (
            harm and f"on {events} {harm}, so the trained weights wait for the next period's test"
        )

    def after_training(self, *, is_served: bool) -> Contest:
        if is_served:
            return replace(self, served=self.learner)._noting(serving=LEARNER)
        serving = REFERENCE if self.standings.serving == REFERENCE else EARLIER
        return self._noting(serving=serving, benched=self.standings.benched + 1)

    def after_failure(self) -> Contest:
        """The training was thrown away, so the next is gentler."""
        return replace(self, halfway={})._slowed()

    def serve(self, trial: Trial) -> Contest:
        """Write the served weights into the model, and restate the others on top of them."""
        before = trial.write(self.served)
        is_reference = self.standings.serving == REFERENCE
        return replace(
            self,
            served={},
            learner=stacked(self.learner, before) if self.standings.benched else {},
            reference={} if is_reference else stacked(self.reference, before),
            halfway=stacked(self.halfway, before) if self.halfway else {},
        )

    def _tuned(self, halfway: Marks, learner: Marks) -> Contest:
        """A higher rate if the last steps clearly beat shorter ones, a lower if they lost."""
        by_loss = Lead().after(halfway.loss - learner.loss)
        by_score = Lead().after(learner.score - halfway.score).certainty
        if by_loss.shows(_SURE) and by_score > 0:
            return self._paced(_NUDGE)
        return self._paced(1 / _NUDGE) if by_loss.shows(-_CLEAR) and by_score < 0 else self

    def _challenged(self, test: Test) -> Contest:
        standings = self.standings
        challenge = standings.challenge.after(test(self.learner).score - test(self.served).score)
        if challenge.certainty > (_CLEAR if standings.has_lost else 0):
            return replace(self, served=self.learner)._noting(
                serving=LEARNER, challenge=Lead(), benched=0, has_lost=False
            )
        is_stuck = standings.benched >= _PATIENCE and challenge.mean < 0
        if is_stuck or challenge.certainty < -_CLEAR:
            return self._restarted()
        return self._noting(challenge=challenge)

    def _fallen_back(self, lead: Lead) -> Contest:
        return replace(self, served=self.reference)._noting(
            serving=REFERENCE,
            lead=Lead(),
            challenge=lead,
            benched=max(self.standings.benched, 1),
            has_lost=True,
        )

    def _restarted(self) -> Contest:
        """A new learner from the served weights. One bad period does not keep it on the bench."""
        contest = replace(self, learner=self.served, global_weights={}, moments={})
        benched = int(self.standings.has_lost)
        return contest._slowed()._noting(challenge=Lead(), benched=benched, has_lost=True)

    def _slowed(self) -> Contest:
        return self._noting(lr=min(self.standings.lr, _BRISK))._paced(1 / _SLOWDOWN)

    def _paced(self, factor: float) -> Contest:
        """The bounds give way to a setting beyond them."""
        first = self.standings.first_lr or 0.0
        lr = min(self.standings.lr * factor, max(first, _FASTEST))
        return self._noting(lr=max(lr, min(first, _SLOWEST)))

    def _noting(self, **changes: Any) -> Contest:
        return replace(self, standings=replace(self.standings, **changes))


def _harm(before: Marks, after: Marks) -> str | None:
    """How `after` is clearly worse, if it is. The loss shows overfitting sooner than the ranks."""
    for name, worse, tolerated in (("score", -1, _TOLERATED_FALL), ("loss", 1, _TOLERATED_RISE)):
        old = getattr(before, name)
        new = getattr(after, name)
        harm = Lead().after(worse * (new - old))
        if harm.certainty <= _CLEAR:  # It may then rest on one batch, so it must be large.
            tolerated = max(tolerated, _UPHEAVAL)
        if harm.shows(_CLEAR) and harm.mean > tolerated * old.mean().abs():
            return f"the {name} went from {old.mean():.3f} to {new.mean():.3f}"
    return None


class Uncontested(Contest):
    """As in the papers: each result is served, at a fixed rate, and nothing else is remembered."""

    def judged(self, test: Test) -> Contest:
        return self

    def doubt(self, test: Test, test_on_the_past: Test) -> str | None:
        return None

    def serve(self, trial: Trial) -> Contest:
        trial.write(self.served)
        standings = Standings(serving=self.standings.serving)
        return Contest(fitted=self.fitted, global_weights=self.global_weights, standings=standings)


class HoldoutMetrics(NamedTuple):
    """How one set of weights did on one period's held-out events.

    Attributes:
        loss: The softmax loss of each source [B].
        reciprocal_rank: The mean of 1 / rank over each source's destinations [B]. For a model
            from `from_step`, they are its own loss and metric.
    """

    loss: Tensor
    reciprocal_rank: Tensor


@dataclass(frozen=True, kw_only=True)
class Guard:
    """Rejects an update that is clearly worse on the newest events, which it did not train on.

    Subclass it, or pass any function with the signature of `__call__`, for a rule of your own.

    Args:
        tolerance: The share by which the loss may rise, or the reciprocal rank fall.
        standard_errors: How far beyond the noise a change must be to count.

    Example:
        >>> import torch
        >>> served = HoldoutMetrics(torch.ones(4), torch.ones(4))
        >>> Guard()([served], [served._replace(loss=served.loss * 2)])
        'the loss on held-out events went from 1 to 2'
    """

    tolerance: float = 0.2
    standard_errors: float = 2.0

    def __post_init__(self) -> None:
        require_number("tolerance", self.tolerance, zero=True)
        require_number("standard_errors", self.standard_errors, zero=True)

    def __call__(
        self, served: Sequence[HoldoutMetrics], trained: Sequence[HoldoutMetrics]
    ) -> str | None:
        """Why the `trained` weights are rejected, or `None`. One entry a period, newest first."""
        for old, new in zip(served, trained, strict=True):
            if not new.loss.isfinite().all():
                return "the trained weights give scores that are not finite"
            if new.loss.mean() > GROSS * (old.loss.mean().abs() + 1):
                return f"the loss on held-out events rose to {new.loss.mean():.3g}"
            for name, before, after, worse in (
                ("loss", old.loss, new.loss, 1),
                ("mean reciprocal rank", old.reciprocal_rank, new.reciprocal_rank, -1),
            ):
                if self._is_clear(worse * (after - before), scale=before.mean().abs()):
                    change = f"from {before.mean():.3g} to {after.mean():.3g}"
                    return f"the {name} on held-out events went {change}"
        return None

    def _is_clear(self, harm: Tensor, scale: Tensor) -> bool:
        """Whether the paired differences `harm` [B] are both large and more than noise."""
        if len(harm) < _LEAST_QUERIES:
            return False
        noise = self.standard_errors * harm.double().std() / len(harm) ** 0.5
        return bool(harm.mean() > self.tolerance * scale and harm.mean() > noise)


def held_out(events: int) -> int:
    """How many of a period's `events`, the newest, are kept from training."""
    least = min(max(events // 4, events > 1), 16)
    return min(max(events // _HELD_OUT_ONE_IN, least), _MOST_HELD_OUT)
