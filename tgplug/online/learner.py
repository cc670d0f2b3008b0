"""Moves a model's weights and history together, in `fit` and in each later period."""

import torch
from torch import Tensor

from tgplug._common import Progress
from tgplug.core import HistoryModel
from tgplug.core.freezing import frozen
from tgplug.graph import Events
from tgplug.graph.events import split_periods
from tgplug.online.serving import with_cold_destinations
from tgplug.online.settings import Settings
from tgplug.online.train.fit import Fit
from tgplug.online.train.objective import Objective
from tgplug.online.update.contest import Contest
from tgplug.online.update.erase import erase_nodes
from tgplug.online.update.meta import meta_train
from tgplug.online.update.update import LearnerState, Update, UpdateReport
from tgplug.online.update.window import Window
from tgplug.online.weights.parameters import FixedWeights, GlobalWeights, Trial, trainable
from tgplug.storage import StrPath


class Learner:
    def __init__(self, model: HistoryModel) -> None:
        self.model = model
        self._fixed = FixedWeights(model)
        self.state = LearnerState(Window(), Contest(global_weights=GlobalWeights.at(model)))

    def fit(
        self,
        settings: Settings,
        events: Events,
        periods: int,
        epochs: int,
        fresh_ids: bool,
        checkpoint: StrPath | None,
        progress: Progress,
    ) -> None:
        """Train the blank model on valid `events`, and observe them. The caller undoes failure."""
        model = self.model
        parts = [part for part in split_periods(events, periods) if len(part)]
        model.grow(events.num_nodes)
        if trainable(model):
            objective = Objective(
                model, settings, with_cold_destinations(model, events.dst.unique())
            )
            fit = Fit(objective, parts, epochs=epochs, fresh_ids=fresh_ids)
            fixed = self._fixed.in_fit(settings, events)
            never_adapted = self._fixed.in_updates(settings, events)
            fit.run(checkpoint, progress, fixed)
            with frozen(fixed):
                meta_train(objective, parts, progress, never_adapted)
        model.reset()
        window = Window()
        for part in parts:
            window = window.with_period(len(part), model.snapshot(part.nodes), settings.support)
            model.append(part)
        state = LearnerState(window, Contest(global_weights=GlobalWeights.at(model)))
        self._bound_history(settings, window)
        self.state = state

    def add_events(
        self, settings: Settings, new: Events, x: Tensor | None, *, learn: bool
    ) -> UpdateReport:
        """Add nodes with features `x` and the valid events `new`, or raise and change nothing."""
        model = self.model
        before = self.state
        report = UpdateReport(**before.contest.standings.summary())
        window = before.window.of(model, settings.support)
        depth = window.depth + window.waiting
        nodes = torch.cat([model.history.events[len(model.history) - depth :].nodes, new.nodes])
        try:
            with (
                torch.inference_mode(False),
                Trial(model).attempt(nodes, depth, keep=True) as trial,
            ):
                if x is not None:
                    model.grow(model.num_nodes + len(x), x)
                model.grow(new.num_nodes)
                if model.is_unlogged_past(new):
                    model.append(new)
                elif len(new):
                    update = Update(trial, settings, window, new)
                    report, self.state = update.run(before.contest, self._fixed, learn=learn)
                self._bound_history(settings, self.state.window)
        except BaseException:
            self.state = before
            raise
        return report

    def erase(self, settings: Settings, nodes: Tensor) -> None:
        self.state = erase_nodes(self.model, nodes, self.state, settings.support)

    def _bound_history(self, settings: Settings, window: Window) -> None:
        model = self.model
        keep = max(settings.max_history or len(model.history), sum(window.sizes) + window.waiting)
        # With slack, since forgetting rebuilds the indexes.
        if len(model.history) > keep + keep // 4:
            with model.transaction():
                model.truncate(len(model.history) - keep)
