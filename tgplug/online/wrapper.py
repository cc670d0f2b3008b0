"""The object that a deployment holds: fit once, then update and recommend."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug._common import Progress, mode, require_count, seeded, silent
from tgplug._defaults import EPOCHS
from tgplug.adapters import TemporalModel, with_history
from tgplug.adapters.packing import restored_on_failure
from tgplug.adapters.queries import query_nodes
from tgplug.errors import EventError, SettingError
from tgplug.graph import Events
from tgplug.graph.events import as_features
from tgplug.graph.history import incoming
from tgplug.graph.periods import split_periods
from tgplug.online import checkpoint as checkpoints
from tgplug.online.anchor import Anchor
from tgplug.online.fit import Fit
from tgplug.online.late import settle_late
from tgplug.online.meta import meta_train
from tgplug.online.objective import Objective
from tgplug.online.report import UpdateReport
from tgplug.online.serving import top_destinations
from tgplug.online.settings import Settings
from tgplug.online.update import Reducer, Update
from tgplug.online.weights import adaptable, trainable
from tgplug.online.window import Window
from tgplug.storage import StrPath

if TYPE_CHECKING:
    from tgplug.datasets import IdMap


class OnlineMetaWrapper:
    """Keeps `model` current with a few regularised steps on each new period of events (TGOnline).

    It trains the model's own weights in place. A call that is refused or interrupted leaves
    weights and state as they were, and no call disturbs the global random state.

    Args:
        model: From `from_tgn` or `from_gnn`, or any other `TemporalModel`.
        lr: Step size of an update.
        steps: Optimiser steps per update.
        sigma: σ of the PAC-Bayes term (Eq. 2). Smaller holds an update closer to its start;
            `None` drops the term.
        restart: Where an update starts: the `"global"` parameters, the `"previous"` update's
            result, or their moving `"average"`. `"meta"` is `"average"` for id embeddings, while
            the other weights take meta-training's outer steps on each new period. For a model
            without both kinds it is `"average"`.
        reducer: An `EdgeReducer`, or any `(events, history) -> mask` of the events to train on.
        seed: Seed of all sampling and dropout inside the wrapper.
        support: How many of the newest periods an update trains on.
        optimizer: `"normalized"` scales each tensor's gradient to unit size; `"sgd"` is Eq. 3.
        loss: A `"softmax"` over shared negatives, or `"bce"` with one negative (Eq. 7).
        negatives: Shared negatives per batch of the softmax.
        advance: Score a whole `"period"` from its start, as `recommend` serves it, or move the
            history `"event"` by event.
        batch_size: Sources per step, or events per step with `advance="event"`. By default 256,
            but 512 sources in an update, whose few steps cannot average noise out.
        fit_lr: Adam's rate in `fit`.
        meta_steps: Outer steps of meta-training at the end of `fit`; 0 turns it off.
        meta_tasks: Tasks per outer step. The processes of `torchrun` share them out.
        second_order: Differentiate through the inner steps exactly.
        guard: Hold out each period's newest events, and reject an update that is clearly worse
            on them. Weights that are not finite are always rejected.
        late: `"refuse"` events older than the history, `"drop"` them, or `"clamp"` their time.
        max_history: Keep about this many of the newest events, and forget the rest.

    Attributes:
        notes: Your own JSON-able values, which `save` and `load` carry along.
    """

    def __init__(
        self,
        model: TemporalModel,
        *,
        lr: float = 1e-3,
        steps: int = 20,
        sigma: float | None = 0.3,
        restart: str = "meta",
        reducer: Reducer | None = None,
        seed: int = 0,
        support: int = 2,
        optimizer: str = "normalized",
        loss: str = "softmax",
        negatives: int = 1024,
        advance: str = "period",
        batch_size: int | None = None,
        fit_lr: float = 3e-3,
        meta_steps: int = 8,
        meta_tasks: int = 1,
        second_order: bool = False,
        guard: bool = True,
        late: str = "refuse",
        max_history: int | None = None,
    ) -> None:
        given = locals()
        self.settings = Settings(**{name: given[name] for name in Settings.__annotations__})
        if reducer is not None and (isinstance(reducer, type) or not callable(reducer)):
            raise SettingError(f"reducer must be an object such as EdgeReducer(), not {reducer!r}.")
        self.model, self.reducer = model, reducer
        self._ids: IdMap | None = None
        self.notes: dict[str, Any] = {}
        # Like `settings`, for the rest of the package: `model` with tgplug's event log.
        self.logged = with_history(model)
        self.logged.history.add_index("incoming", incoming)
        self._live = checkpoints.Live(Window(support), Anchor.at(self.logged))

    @property
    def ids(self) -> IdMap | None:
        """An optional `IdMap`. Events are checked against it, and `save` and `load` carry it."""
        return self._ids

    @ids.setter
    def ids(self, ids: IdMap | None) -> None:
        if ids is not None:
            from tgplug.datasets import IdMap  # Here, since it brings in pandas.

            if not isinstance(ids, IdMap):
                raise SettingError(f"ids must be read_events' IdMap, not {type(ids).__name__}.")
        self._ids = ids

    def fit(
        self,
        events: TemporalData | Events,
        *,
        periods: int = 30,
        epochs: int = EPOCHS,
        fresh_ids: bool = True,
        checkpoint: StrPath | None = None,
        progress: Progress = silent,
    ) -> OnlineMetaWrapper:
        """Learn the global parameters from `events`, which become the whole history.

        Args:
            events: The past.
            periods: Equal parts to cut it into. Aim for the size of a later update.
            epochs: Passes of ordinary training. With 0, only meta-training moves the weights.
            fresh_ids: Start id embeddings again at each epoch, if the model has other weights.
                Ids memorise their events in one pass, and would then mislead those weights.
            checkpoint: A folder that gets each finished epoch. The same call resumes from it.
            progress: Called with `(stage, done, total)`.
        """
        require_count("epochs", epochs, least=0)
        model = self.logged
        with torch.inference_mode(False), restored_on_failure(model):
            model.reset()
            events = model.admit(events)
            self._require_mapped(events)
            parts = [part for part in split_periods(events, periods) if len(part)]
            model.grow(events.num_nodes)
            if trainable(model):
                if epochs and len(parts) < 2 and self.settings.advance == "period":
                    raise EventError(
                        "The events fill only one period, so there is no next one to learn to "
                        'predict. Give more periods and distinct times, or use advance="event".'
                    )
                objective = Objective(self.settings, events.dst.unique())
                fit = Fit(model, parts, objective, epochs=epochs, fresh_ids=fresh_ids)
                fit.run(checkpoint, progress)
                meta_train(model, parts, objective, self.reducer, progress)
            model.reset()
            window = Window(self.settings.support)
            for part in parts:
                window = window.observe(model, part)
            live = checkpoints.Live(window, Anchor.at(model))
            self._bound_history(window)
            self._live = live
        return self

    def update(self, events: TemporalData | Events, *, x: Tensor | None = None) -> UpdateReport:
        """Learn from one new period, and add it to the history (Algorithm 2).

        `x` [n, F] gives the features of n new nodes, whose ids start at `model.num_nodes`.
        """
        return self._take(events, x, learn=bool(self.settings.steps and adaptable(self.logged)))

    def observe(self, events: TemporalData | Events, *, x: Tensor | None = None) -> UpdateReport:
        """As `update`, but the weights stay as they are."""
        return self._take(events, x, learn=False)

    def score(self, src: Any, dst: Any, t: Any = None) -> Tensor:
        """Logits shaped like `dst` ([B] or [B, K]); `t=None` is just after everything observed."""
        with self._reading():
            return self.logged.score(src, dst, t)

    def embed(self, nodes: Any, t: Any = None) -> Tensor:
        """Embeddings [B, D] of `nodes` [B]."""
        with self._reading():
            return self.logged.embed(nodes, t)

    def recommend(
        self,
        src: Any,
        k: int,
        *,
        t: Any = None,
        candidates: Any = None,
        exclude_seen: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The `k` best destinations of each of `src` [B], best first: ids and logits [B, k].

        Args:
            src: Source ids. One that was never seen is ranked as a node without history.
            k: How many, at most the number of candidates.
            t: One time, or one per source. By default, just after everything observed.
            candidates: Ids to choose from. By default, every destination in the history.
            exclude_seen: Leave out pairs that have occurred. A row that runs out of candidates
                ends in id -1 with score -inf.
        """
        require_count("k", k)
        model = self.logged
        src = query_nodes(src, "src", model.id_limit, model.device)
        if candidates is None:
            pool = model.history.index("incoming").nodes()
            if not len(pool):
                raise EventError(
                    "There is no destination to recommend, since the history is empty. Call fit, "
                    "or give a trained model its past with observe(events) or history=events."
                )
        else:
            pool = query_nodes(candidates, "candidates", model.id_limit, model.device).unique()
        times, k = model.read_times(t, len(src)), min(k, len(pool))
        with self._reading():
            return top_destinations(model, src, times, pool, k, exclude_seen=exclude_seen)

    def save(self, path: StrPath) -> None:
        """Atomically write everything needed to carry on, into the folder `path`."""
        saved = checkpoints.Saved(self.settings, self.reducer, self._live, self.ids, self.notes)
        checkpoints.write(path, self.logged, saved)

    @classmethod
    def load(
        cls, path: StrPath, model: TemporalModel, *, reducer: Reducer | None = None
    ) -> OnlineMetaWrapper:
        """Carry on from `save`, in a `model` built as the saved one was, on any device.

        `reducer` replaces the saved one, and is needed if that was not an `EdgeReducer`.
        """
        logged = with_history(model)
        saved = checkpoints.read(path, logged, reducer)
        online = cls(logged, reducer=saved.reducer, **vars(saved.settings))
        online.model, online._live, online.ids, online.notes = model, *saved[2:]
        return online

    def _take(self, data: TemporalData | Events, x: Tensor | None, *, learn: bool) -> UpdateReport:
        began, model, settings = time.perf_counter(), self.logged, self.settings
        new, late, known = settle_late(model, data, settings.late)
        self._require_mapped(new)
        x = None if x is None else as_features(x, "x")
        window, anchor = self._live
        window, report = window.of(model), UpdateReport()
        nodes = torch.cat([window.events(model).nodes, new.nodes])
        with (
            torch.inference_mode(False),
            model.undone_on_failure(nodes, window.depth),
            ExitStack() as undo,
        ):
            undo.callback(setattr, self, "_live", self._live)
            if x is not None:
                model.grow(model.num_nodes + len(x), x)
            model.grow(new.num_nodes)
            if learn and len(new):
                update = Update(model, settings, self.reducer, window, new)
                report, anchor = update.run(anchor, undo)
            self._live = checkpoints.Live(window.observe(model, new), anchor)
            self._bound_history(self._live.window)
            undo.pop_all()
        seconds = time.perf_counter() - began
        return replace(report, events=len(new), late=late, known=known, seconds=seconds)

    def _require_mapped(self, events: Events) -> None:
        if self.ids is not None:
            self.ids.check(events)

    def _bound_history(self, window: Window) -> None:
        model, limit = self.logged, self.settings.max_history
        keep = max(limit or len(model.history), sum(window.sizes))
        # With slack, since forgetting rebuilds the indexes.
        if len(model.history) > keep + keep // 4:
            with restored_on_failure(model):
                model.forget(len(model.history) - keep)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with torch.no_grad(), mode(self.logged, training=False), seeded(self.logged.device, "read"):
            yield
