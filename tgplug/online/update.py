"""The online update (Algorithm 2), with Algorithm 1's outer step under `restart="meta"`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug._common import seeded
from tgplug.adapters import HistoryModel
from tgplug.errors import SettingError
from tgplug.graph import Events
from tgplug.online import guard
from tgplug.online.anchor import Anchor, put
from tgplug.online.batches import Span
from tgplug.online.descent import Adaptation, Descent
from tgplug.online.lessons import losses
from tgplug.online.objective import Objective
from tgplug.online.reducer import EdgeReducer
from tgplug.online.report import UpdateReport
from tgplug.online.settings import Settings
from tgplug.online.weights import frozen, ids_and_shared, learning
from tgplug.online.window import Window

Reducer = Callable[[TemporalData, TemporalData], Tensor]
_OUTER_SHARE_OF_STEPS = 0.4


@dataclass(frozen=True)
class Update:
    """Trains `model` on a `new` period and those before it. The caller then observes `new`."""

    model: HistoryModel
    settings: Settings
    reducer: Reducer | None
    window: Window
    new: Events

    def run(self, anchor: Anchor, undo: ExitStack) -> tuple[UpdateReport, Anchor]:
        """The report and the next anchor. `undo` gets the way back to the served weights."""
        model, settings = self.model, self.settings
        periods = [*self.window.periods(model), self.new]
        spans, objective = self._spans(periods), Objective(settings, self._destinations())
        kept = sum(int(span.kept.sum()) for span in spans)
        nodes = torch.cat([period.nodes for period in periods])

        def examine() -> list[guard.Marks]:
            with model.excursion(nodes, self.window.depth):
                return guard.examine(model, self.window, periods, objective)

        served_marks, served = examine() if settings.guard else [], anchor.served(model)
        ids, shared = ids_and_shared(model, settings.restart)
        outer = Adaptation(Descent(model, settings, kept, without=ids))
        inner = Adaptation(Descent(model, settings, kept, without=shared))

        def back_to_served() -> None:
            inner.undo()
            outer.undo()
            put(model, served)

        undo.callback(back_to_served)
        outer_steps = int(settings.steps * _OUTER_SHARE_OF_STEPS) if shared else 0
        step_losses: tuple[float, ...] = ()
        if outer_steps:
            # The served ids are the last update's adaptation and the new period is its query, so
            # these are Algorithm 1's outer steps, on events that no id has learned.
            with frozen(ids), model.excursion(self.new.nodes):
                step_losses += self._descend(outer, spans[-1:], objective, outer_steps)
        anchor.restart(model)
        with frozen(shared), model.excursion(nodes, self.window.depth):
            self.window.rewind(model)
            step_losses += self._descend(inner, spans, objective, settings.steps - outer_steps)

        reason = None
        if step_losses and not (inner.is_finite() and outer.is_finite()):
            reason = "the trained weights are not finite"
        elif step_losses and settings.guard:
            diverged = guard.divergence(step_losses, len(objective.destinations))
            reason = diverged or guard.objection(served_marks, examine())
        if step_losses and reason is None:
            anchor = anchor.after(model, inner.start, settings.restart)
        else:
            back_to_served()
        report = UpdateReport(
            support=sum(map(len, periods)),
            kept=kept,
            losses=step_losses,
            kl=outer.descent.kl() + inner.descent.kl(),
            accepted=reason is None,
            reason=reason,
        )
        return report, anchor

    def _spans(self, periods: Sequence[Events]) -> list[Span]:
        """The support set, without what the guard holds out and what the reducer skips."""
        spans = [Span.whole(period) for period in periods]
        for period, kept in spans if self.settings.guard else ():
            kept[len(period) - guard.held_out(period) :] = False
        return reduced(spans, self.window.lookback(self.model, self.new), self.reducer)

    def _descend(
        self, adaptation: Adaptation, spans: Sequence[Span], objective: Objective, steps: int
    ) -> tuple[float, ...]:
        model, seen = self.model, []
        stream = seeded(model.device, self.settings.seed, "update", model.history.total)
        with stream, learning(model, statistics=False):
            for loss in losses(model, spans, objective, steps, finish=False):
                adaptation.step(loss)
                seen.append(loss.detach())
        return tuple(torch.stack(seen).tolist()) if seen else ()

    def _destinations(self) -> Tensor:
        index, new = self.model.history.index("incoming"), self.new.dst.unique()
        _, visits = index.before(new, new.new_full((1,), len(self.model.history)))
        return torch.cat([index.nodes(), new[visits == 0]])


def reduced(spans: Sequence[Span], lookback: Events, reducer: Reducer | None) -> list[Span]:
    """`spans`, keeping only the events that `reducer` keeps too."""
    if reducer is None:
        return list(spans)
    support = Events.cat([span.events for span in spans])
    if isinstance(reducer, EdgeReducer):
        keep = reducer(support, lookback)
    else:
        with seeded(support.t.device, "reducer", support.t[-1].item()):
            keep = reducer(support.to_pyg(), lookback.to_pyg())
    if not isinstance(keep, Tensor) or keep.dtype != torch.bool or keep.shape != support.t.shape:
        raise SettingError(f"reducer must return a bool mask of shape [{len(support)}].")
    masks = keep.to(support.t.device).split([len(span.events) for span in spans])
    return [Span(span.events, span.kept & mask) for span, mask in zip(spans, masks, strict=True)]
