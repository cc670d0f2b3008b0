"""Moves a model's weights and history together, in `fit` and in each later period."""

from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor

from tgplug._common import Progress
from tgplug.core import HistoryModel
from tgplug.core.freezing import frozen
from tgplug.graph import Events
from tgplug.graph.events import split_periods
from tgplug.online.checkpoint import LearnerState
from tgplug.online.serving import with_cold_destinations
from tgplug.online.settings import Settings
from tgplug.online.train.fit import Fit
from tgplug.online.train.objective import Objective
from tgplug.online.update.erase import erase_nodes
from tgplug.online.update.meta import meta_train
from tgplug.online.update.update import Update, UpdateReport
from tgplug.online.update.window import Window
from tgplug.online.weights.parameters import FixedWeights, GlobalWeights, trainable
from tgplug.storage import StrPath

# Steps on a handful of events only add noise, so a tiny update waits until several times as many
# have come. Where the history is short, its periods are too, and fewer events count as tiny.
_TINY, _TINY_SHARE_OF_HISTORY, _WAIT_FOR = 64, 1 / 32, 8


class Learner:
    def __init__(self, model: HistoryModel) -> None:
        self.model, self._fixed = model, FixedWeights(model)
        self.state = LearnerState(Window(), GlobalWeights.at(model))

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
        state = LearnerState(window, GlobalWeights.at(model))
        self._bound_history(settings, window)
        self.state = state

    def add_events(
        self, settings: Settings, new: Events, x: Tensor | None, *, learn: bool
    ) -> UpdateReport:
        """Add nodes with features `x` and the valid events `new`, or raise and change nothing."""
        model, report = self.model, UpdateReport()
        window = self.state.window.of(model, settings.support)
        depth = window.depth + window.waiting
        nodes = torch.cat([model.history.events[len(model.history) - depth :].nodes, new.nodes])
        with torch.inference_mode(False), model.transaction(nodes, depth), ExitStack() as undo:
            undo.callback(setattr, self, "state", self.state)
            if x is not None:
                model.grow(model.num_nodes + len(x), x)
            model.grow(new.num_nodes)
            if model.is_unlogged_past(new):
                model.append(new)
            elif len(new):
                report = self._add_period(settings, window, new, undo, learn=learn)
            self._bound_history(settings, self.state.window)
            undo.pop_all()
        return report

    def erase(self, settings: Settings, nodes: Tensor) -> None:
        self.state = LearnerState(*erase_nodes(self.model, nodes, *self.state, settings.support))

    def _add_period(
        self, settings: Settings, window: Window, new: Events, undo: ExitStack, *, learn: bool
    ) -> UpdateReport:
        model, global_weights, report = self.model, self.state.global_weights, UpdateReport()
        tiny = min(_TINY, model.history.total * _TINY_SHARE_OF_HISTORY)
        with window.before_waiting(model, new) as period:
            waits = learn and len(new) < tiny and len(period) < _WAIT_FOR * tiny
            if learn and not waits:
                with frozen(self._fixed.in_updates(settings, period)):
                    if trainable(model):
                        update = Update(model, settings, window, period)
                        report, global_weights = update.run(global_weights, undo)
            snapshot = model.snapshot(period.nodes)
        model.append(new)
        if waits:
            window = replace(window, waiting=len(period), waiting_snapshot=snapshot)
        else:
            window = window.with_period(len(period), snapshot, settings.support)
        self.state = LearnerState(window, global_weights)
        return replace(report, waiting=window.waiting)

    def _bound_history(self, settings: Settings, window: Window) -> None:
        model = self.model
        keep = max(settings.max_history or len(model.history), sum(window.sizes) + window.waiting)
        # With slack, since forgetting rebuilds the indexes.
        if len(model.history) > keep + keep // 4:
            with model.transaction():
                model.truncate(len(model.history) - keep)
