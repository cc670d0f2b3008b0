"""Moves a model's weights and history together, in `fit` and in each later period."""

from dataclasses import replace

import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug._common import Progress
from tgplug.core import HistoryModel, State
from tgplug.core.freezing import frozen
from tgplug.errors import SettingError
from tgplug.graph import Events
from tgplug.graph.events import split_chunks, split_periods
from tgplug.online.settings import Settings
from tgplug.online.train.fit import Fit
from tgplug.online.train.step_objective import objective_for
from tgplug.online.update.arrival import Arrival
from tgplug.online.update.contest import Contest
from tgplug.online.update.erase import erase_nodes
from tgplug.online.update.labels import LateLabels
from tgplug.online.update.merge import Merge, history_alone
from tgplug.online.update.meta import meta_train
from tgplug.online.update.update import LearnerState, Update, UpdateReport
from tgplug.online.update.window import Window
from tgplug.online.weights.parameters import FixedWeights, GlobalWeights, Trial, trainable
from tgplug.storage import StrPath

_EARLIER_PERIODS = 30


class _Start:
    """Takes a model to where a fit begins: past all but the newest `share` of `events`."""

    def __init__(self, model: HistoryModel, events: Events, share: float) -> None:
        if not (isinstance(share, int | float) and 0 < share <= 1):
            raise SettingError(f"share must be above 0 and at most 1, not {share!r}.")
        first = events.t[int((1 - share) * len(events)) :][:1]
        self.model = model
        self.end = int(torch.searchsorted(events.t.contiguous(), first).sum())
        self.periods = split_chunks(events[: self.end], self.end // _EARLIER_PERIODS + 1)
        self._way_back: State | None = None

    def __call__(self) -> None:
        if self._way_back:
            self.model.restore(self._way_back)
            return
        self.model.reset()
        for period in self.periods:
            self.model.append(period)
        # Any other state depends on the weights, which move between the calls.
        self._way_back = history_alone(self.model) if self.periods else None


class Learner:
    def __init__(self, model: HistoryModel) -> None:
        self.model = model
        self._fixed = FixedWeights(model)
        self.state = LearnerState(Window(), Contest(global_weights=GlobalWeights.at(model)))

    def fit(
        self,
        settings: Settings,
        events: Events,
        periods: int | str,
        share: float,
        epochs: int,
        fresh_ids: bool,
        checkpoint: StrPath | None,
        progress: Progress,
    ) -> None:
        """Train the blank model on valid `events`, and observe them. The caller undoes failure."""
        model = self.model
        start = _Start(model, events, share)
        parts = [part for part in split_periods(events[start.end :], periods) if len(part)]
        model.grow(events.num_nodes)
        if trainable(model):
            objective = objective_for(model, settings, events)
            fit = Fit(objective, start, parts, epochs=epochs, fresh_ids=fresh_ids)
            fixed = self._fixed.in_fit(settings, events)
            never_adapted = self._fixed.in_updates(settings, events)
            fit.run(checkpoint, progress, fixed)
            with frozen(fixed):
                meta_train(objective, start, parts, progress, never_adapted)
        start()
        window = Window(sizes=tuple(map(len, start.periods)), end=start.end)
        window = window.observing(model, parts, events[:0], settings.periods_kept)
        state = LearnerState(window, Contest(global_weights=GlobalWeights.at(model)))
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
                    update = Update(trial, settings, window, new)
                    report, self.state = update.run(before.contest, self._fixed, learn=learn)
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
                    update = Update(trial, settings, *labels.go_back())
                    report, contest = update.learn(contest, self._fixed)
                    model.restore(present)
                    contest = contest.serve(trial)
                self.state = LearnerState(window, contest)
        return replace(report, **contest.standings.summary())

    def merge_of(self, settings: Settings, arrival: Arrival) -> Merge:
        return Merge(self.model, self.state.window.of(self.model, settings.periods_kept), arrival)

    def erase(self, settings: Settings, nodes: Tensor) -> None:
        self.state = erase_nodes(self.model, nodes, self.state, settings.periods_kept)

    def _bound_history(self, settings: Settings, window: Window) -> None:
        model = self.model
        keep = max(settings.max_history or len(model.history), window.needed(settings.support))
        # With slack, since forgetting rebuilds the indexes.
        if len(model.history) > keep + keep // 4:
            with model.transaction():
                model.truncate(len(model.history) - keep)
