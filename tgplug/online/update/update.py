"""One update (Algorithm 2), as a trial that is kept only if the guard accepts it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tgplug._common import seeded
from tgplug.core import HistoryModel, StepReport
from tgplug.core.freezing import frozen
from tgplug.graph import Events
from tgplug.online.serving import with_cold_destinations
from tgplug.online.settings import Settings
from tgplug.online.train.loop import MaskedEvents, reduced
from tgplug.online.train.objective import Objective, losses
from tgplug.online.update.guard import (
    HoldoutMetrics,
    divergence,
    evaluate_held_out,
    guard_rule,
    held_out,
)
from tgplug.online.update.window import Window
from tgplug.online.weights.descent import Adaptation, adaptation
from tgplug.online.weights.parameters import (
    GlobalWeights,
    ids_and_shared,
    learning,
    restart_rule,
    write_values,
)


@dataclass(frozen=True, kw_only=True)
class UpdateReport:
    """What one `update` did.

    Attributes:
        events: New events that joined the history.
        late: Late events that were dropped or clamped, as the `late` setting says.
        known: Events left out because, beside late ones, they repeat rows of the history.
        waiting: Events that are too few to learn from yet. They are in the history, and a later
            update trains on them.
        support: Events in the support set.
        kept: Those of them in the loss, after the guard's hold-out and the reducer.
        losses: The link loss at each step, each on another batch. Empty if nothing could learn.
        kl: KL divergence of the trained weights from the ones the update started at (Eq. 2).
        accepted: Whether the trained weights are now served. The events are recorded either way.
        reason: Why they are not, if so.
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
    seconds: float = 0.0


_OUTER_SHARE_OF_STEPS = 0.4


@dataclass(frozen=True)
class Update:
    """Trains `model` on a `new` period and those before it. The caller then observes `new`."""

    model: HistoryModel
    settings: Settings
    window: Window
    new: Events
    _losses: list[Tensor] = field(default_factory=list)

    def run(self, start: GlobalWeights, undo: ExitStack) -> tuple[UpdateReport, GlobalWeights]:
        """The report and the next global weights. `undo` gets the way back to the served ones."""
        model, settings, guard = self.model, self.settings, guard_rule(self.settings.guard)
        periods = [*self.window.periods(model), self.new]
        support, objective = self._masked(periods), Objective(model, settings, self._destinations())
        kept = int(sum(period.kept.sum() for period in support))
        nodes = torch.cat([period.nodes for period in periods])

        def evaluate() -> list[HoldoutMetrics]:
            with model.transaction(nodes, self.window.depth, commit=False):
                return evaluate_held_out(objective, self.window, periods)

        served_metrics, served = evaluate() if guard else [], start.served(model)
        undo.enter_context(back_to_served := ExitStack())
        back_to_served.callback(write_values, model, served)
        ids, shared = ids_and_shared(model, restart_rule(settings))
        phases: list[Adaptation] = []

        def descend(periods: Sequence[MaskedEvents], steps: int) -> None:
            phases.append(phase := adaptation(model, settings, kept))
            back_to_served.callback(phase.undo)
            self._descend(phase, objective, periods, steps)

        outer_steps = int(settings.steps * _OUTER_SHARE_OF_STEPS) if shared else 0
        if outer_steps:
            # No id has learned the new period yet, so the shared weights see how the ids do on the
            # future. These are Algorithm 1's outer steps.
            with frozen(ids.values()), model.transaction(self.new.nodes, commit=False):
                descend(support[-1:], outer_steps)
        start.restart(model)
        with frozen(shared.values()), model.transaction(nodes, self.window.depth, commit=False):
            self.window.rewind(model)
            descend(support, settings.steps - outer_steps)

        step_losses = tuple(torch.stack(self._losses).tolist()) if self._losses else ()
        reason = None
        if not all(phase.is_finite() for phase in phases):
            reason = "the trained weights are not finite"
        elif step_losses and guard:
            diverged = divergence(step_losses, len(objective.destinations))
            reason = diverged or guard(served_metrics, evaluate()) or None
        report = UpdateReport(
            support=sum(map(len, periods)),
            kept=kept,
            losses=step_losses,
            kl=sum(phase.kl() for phase in phases),
            accepted=reason is None,
            reason=reason,
        )
        if step_losses and reason is None:
            return report, start.after(model, phases[-1].start, restart_rule(settings))
        back_to_served.close()
        return report, start

    def _masked(self, periods: Sequence[Events]) -> list[MaskedEvents]:
        """The support set, without what the guard holds out and what the reducer skips."""
        support = [MaskedEvents.whole(period) for period in periods]
        for period, kept in support if self.settings.guard else ():
            kept[len(period) - held_out(len(period)) :] = False
        return reduced(support, self.window.lookback(self.model, self.new), self.settings.reducer)

    def _descend(
        self, phase: Adaptation, objective: Objective, periods: Sequence[MaskedEvents], steps: int
    ) -> None:
        model, settings = self.model, self.settings
        stream = seeded(model.device, settings.seed, "update", model.history.total)
        with stream, learning(model, statistics=False):
            for loss in losses(objective, periods, steps, finish=False):
                phase.step(loss)
                report = StepReport(phase="update", step=len(self._losses), loss=loss.detach())
                self._losses.append(report.loss)
                settings.callbacks.tell("on_step", report)

    def _destinations(self) -> Tensor:
        index, new = self.model.history.index("incoming"), self.new.dst.unique()
        unseen = new[index.before(new, None)[1] == 0]
        return with_cold_destinations(self.model, torch.cat([index.nodes(), unseen]))
