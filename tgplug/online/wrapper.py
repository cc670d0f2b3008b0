"""The object that a deployment holds: fit once, then update and recommend."""

from __future__ import annotations

import difflib
import json
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch_geometric.data import TemporalData

import tgplug  # Its `io` loads on first use, since that brings in pandas.
from tgplug._common import Progress, require_count, reuse_freed_memory, silent
from tgplug._defaults import EPOCHS
from tgplug.adapters.step.model import StepModel
from tgplug.core import State, TemporalModel, unpack_model, with_history
from tgplug.core.freezing import Freezable, weight_names
from tgplug.core.history_model import query_nodes
from tgplug.errors import CheckpointError, ModelError, SettingError
from tgplug.graph import Events
from tgplug.models.prior.signals import INDEXES
from tgplug.online import checkpoint as checkpoints
from tgplug.online import node_updates
from tgplug.online.learner import Learner, UpdateReport
from tgplug.online.reducer import Reducer
from tgplug.online.serving import Ranker, Recommender
from tgplug.online.settings import NAMES, Preset, Settings, as_preset, with_defaults
from tgplug.online.train.fit import Plan, prepare_to_resume
from tgplug.online.train.loop import named_sampler
from tgplug.online.update.arrival import Arrival, Merge, settle
from tgplug.storage import StrPath, prefixed, read_checkpoint, section, write_checkpoint
from tgplug.storage.migrations import upgraded_wrapper

if TYPE_CHECKING:
    import pandas as pd

    from tgplug.io import IdMap

_ATTRIBUTES = ("ranker", "model", "notes", "history_model")


class OnlineMetaWrapper:
    """Keeps `model` current as new periods of events arrive, and serves only weights that earn it.

    It trains the model's own weights in place. A call that is refused or interrupted leaves
    weights and state as they were, and no call disturbs the global random state.

    Every option is also an attribute that you can change, as in `online.lr = 0`. One that is left
    at `None` follows how the model was trained. A model that came trained goes on as its own loop
    would: event by event, with binary cross-entropy, from its last weights. After `fit`, updates
    rank whole periods with a softmax, as `fit` did.

    Args:
        model: From `from_step`, `from_tgn` or another adapter, or any other `TemporalModel`.
        lr: The rate of the first update. Later ones tune it.
        steps: Optimiser steps per update. 0 keeps the weights as they are.
        sigma: σ of the PAC-Bayes term (Eq. 2). Smaller holds an update closer to its start;
            `None` drops the term.
        restart: Where an update starts: the `"global"` weights, the `"previous"` update's result,
            their moving `"average"`, or that for id embeddings only (`"meta"`); or a `Restart`.
        reducer: An `EdgeReducer`, or any `(events, history) -> mask` of the events to train on.
        seed: Seed of all sampling and dropout inside the wrapper.
        support: How many of the newest periods an update trains on.
        optimizer: For updates. `"normalized"` scales each tensor's gradient to unit size and
            `"rmsprop"` each number's. `"sgd"` is Eq. 3.
            Any factory `(params, lr=...)` such as `torch.optim.Adam` will do.
        loss: A `"softmax"` over the negatives, `"bce"` with one negative (Eq. 7), or a function
            `(logits [B, K], target [B, K]) -> scalar`, whose target is 1 at the true links.
        negatives: How many to draw per batch, or a sampler such as `UniformNegatives`. By default
            1,024, or fewer for a model that is costly to run. `"historical"` draws hard ones.
        advance: Score a whole `"period"` from its start, as `recommend` serves it, or move the
            history `"event"` by event.
        batch_size: Sources per step, or events per step with `advance="event"`. By default 256,
            512 sources in an update, and 100 for a model that can only score pairs.
        fit_lr: Adam's rate in `fit`.
        meta_steps: Outer steps of meta-training at the end of `fit`.
        meta_tasks: Tasks per outer step. The processes of `torchrun` share them out.
        second_order: Differentiate through the inner steps exactly.
        serve: The `"leader"` of the tests on each new period, or the `"newest"` weights that pass
            the guard, at a fixed rate and with a new optimiser each time, as in the papers.
        guard: `False` serves all weights that are finite, untested and at a fixed rate. A `Guard`
            of your own can veto an update on held-out events.
        late: `"refuse"` events older than the history's newest, `"merge"` them at their own times,
            `"drop"` them, or `"clamp"` their time. All but the first also leave out repeated rows.
        label_delay: How many later periods may have come when `learn` gets an event's label.
        max_history: Keep about this many of the newest events, and forget the rest.
        freeze: Modules, parameters or their names that never train. Time encoders are protected
            as well, unless this is `[]`.
        callbacks: Objects with any of the methods of `tgplug.core.Callback`.
        replay: `"reservoir"` or a `ReservoirReplay`: updates also train on old events.

    Attributes:
        notes: Your own JSON-able values, which `save` and `load` carry along.

    Raises:
        SettingError: For an option outside its range.
        ModelError: If `model` is no `TemporalModel`.

    Example:
        >>> import tgplug
        >>> events = tgplug.datasets.load("collegemsg").events[:600]
        >>> model = tgplug.models.build_model("attentive", events, dim=8)
        >>> online = OnlineMetaWrapper(model).fit(events[:500], periods=4, epochs=1)
        >>> online.update(events[500:]).events
        100
        >>> online.recommend([1, 2], k=5)[0].shape
        torch.Size([2, 5])
    """

    model: TemporalModel
    notes: dict[str, Any]

    def __init__(
        self,
        model: TemporalModel,
        *,
        lr: float | None = None,
        steps: int | None = None,
        sigma: float | None = 0.3,
        restart: str | Callable[[Tensor, Tensor], Tensor | None] | None = None,
        reducer: Reducer | None = None,
        seed: int = 0,
        support: int | None = None,
        optimizer: str | Callable[..., torch.optim.Optimizer] | None = None,
        loss: str | Callable[[Tensor, Tensor], Tensor] | None = None,
        negatives: int | str | Callable[..., Any] | None = None,
        advance: str | None = None,
        batch_size: int | None = None,
        fit_lr: float = 3e-3,
        meta_steps: int = 0,
        meta_tasks: int = 1,
        second_order: bool = False,
        serve: str = "leader",
        guard: bool | Callable[..., str | None] = True,
        late: str = "refuse",
        label_delay: int = 0,
        max_history: int | None = None,
        freeze: Freezable | Iterable[Freezable] | None = None,
        callbacks: Iterable[Any] = (),
        replay: str | Callable[..., Events] | None = None,
    ) -> None:
        options = {name: value for name, value in locals().items() if name in NAMES}
        reuse_freed_memory()
        self.model = model
        self.notes = {}
        self._ids: IdMap | None = None
        self.history_model = with_history(model)
        self._options: dict[str, Any] = {}
        self._configure(options)
        for name in ("incoming", "wanted all"):
            self.history_model.history.add_index(name, INDEXES[name])
        self.ranker = Ranker(self.history_model)
        self._learner = Learner(self.history_model)

    def __getattr__(self, name: str) -> Any:
        if name in NAMES:
            return getattr(self.settings, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        """`online.lr = 0` is checked as the constructor checks it, and holds from the next call."""
        is_users_subclass = type(self) is not OnlineMetaWrapper
        if name in NAMES and "_options" in vars(self):
            self._configure({name: value})
            return
        if not (is_users_subclass or name[0] == "_" or name in (*_ATTRIBUTES, *dir(self))):
            # A typo must not pass in silence, and a program's own attribute must still work.
            if meant := difflib.get_close_matches(name, NAMES, n=1, cutoff=0.8):
                raise SettingError(f"There is no setting `{name}`. Did you mean `{meant[0]}`?")
            warnings.warn(f"`{name}` is none of the settings: {', '.join(NAMES)}.", stacklevel=2)
        super().__setattr__(name, value)

    @property
    def options(self) -> dict[str, Any]:
        """The options as they were given, with `None` for those that are left to the model."""
        return dict(self._options)

    @property
    def settings(self) -> Settings:
        """The options with the defaults that suit the model now."""
        return self._settings(self._options, is_fitted=self.model.is_fitted)

    @classmethod
    def from_preset(
        cls, preset: str | Preset | Mapping[str, Any], model: TemporalModel, **settings: Any
    ) -> OnlineMetaWrapper:
        """A wrapper that updates `model` by a named strategy.

        Args:
            preset: `default`, `frozen`, `finetune`, `roland`, `spmf`, `tgonline`, `tgonline-paper`,
                or a `Preset`.
            model: Any `TemporalModel`.
            **settings: Options that override the preset's.

        Raises:
            SettingError: For an unknown name, and for `retrain`, which makes no updates.
        """
        preset = as_preset(preset)
        if preset.refits:
            raise SettingError(f"{preset.name} makes no updates. Call fit on all events instead.")
        return cls(model, **{**preset.settings, **settings})

    @property
    def ids(self) -> IdMap | None:
        """An optional `IdMap`. Events are checked against it, and `save` and `load` carry it."""
        return self._ids

    @ids.setter
    def ids(self, ids: IdMap | None) -> None:
        if ids is not None and not isinstance(ids, tgplug.io.IdMap):
            raise SettingError(f"ids must be read_events' IdMap, not {type(ids).__name__}.")
        self._ids = ids

    def fit(
        self,
        events: TemporalData | Events,
        *,
        periods: int | str = 30,
        epochs: int = EPOCHS,
        share: float = 1.0,
        fresh_ids: bool = True,
        checkpoint: StrPath | None = None,
        progress: Progress = silent,
    ) -> OnlineMetaWrapper:
        """Learn the global parameters from `events`, which become the whole history.

        Args:
            events: The past.
            periods: Equal parts to cut it into, or their length in Unix time, such as `"1d"`
                or `"1w"`. Aim for the size of a later update.
            epochs: Passes of ordinary training. With 0, only meta-training moves the weights.
            share: Train on this newest share of the events, which alone is cut into `periods`.
                The older ones are only observed.
            fresh_ids: Start id embeddings again at each epoch, if the model has other weights.
                Ids memorise their events in one pass, and would then mislead those weights.
            checkpoint: A folder that gets each finished epoch. The same call resumes from it.
            progress: Called with `(stage, done, total)`.

        Returns:
            This wrapper.

        Raises:
            EventError: For events that cannot be used, or that fill only one period.
            CheckpointError: If `checkpoint` holds a fit with other events or training settings.
        """
        require_count("epochs", epochs, least=0)
        model = self.history_model
        # Nothing is served yet, so there is no contest, and no loop of the user's to continue.
        settings = self._settings(self._options | {"serve": "newest"}, is_fitted=True)
        prepare_to_resume(model, checkpoint)
        with torch.inference_mode(False), model.transaction():
            model.reset()
            events = model.validate(events)
            self._require_mapped(events)
            plan = Plan(events, epochs, fresh_ids, checkpoint, progress, periods, share)
            self._learner.fit(settings, plan)
        if epochs or settings.meta_steps:
            self.model.is_fitted = True
        return self

    def update(self, events: TemporalData | Events, *, x: Tensor | None = None) -> UpdateReport:
        """Test on one new period, learn from it, and add it to the history.

        Args:
            events: The new events. A handful waits for more before anything is learned from it.
            x: Features [n, F] of n new nodes, whose ids start at `model.num_nodes`.

        Returns:
            What was learned, and whether it is now served.

        Raises:
            EventError: For events that cannot be used, or that are late.
        """
        return self._take(self._settled(events), x, learn=True)

    def observe(self, events: TemporalData | Events, *, x: Tensor | None = None) -> UpdateReport:
        """As `update`, but the weights stay as they are."""
        return self._take(self._settled(events), x, learn=False)

    def learn(self, labelled: TemporalData | Events) -> UpdateReport:
        """As `update`, for events that have moved the state already and now get their labels.

        Each is learned from the state that it had, and the present state stays as it is. The model
        must come from `from_step`.

        Args:
            labelled: `src`, `dst` and `t` of events within `label_delay`, with their `y`.

        Returns:
            What was learned, and whether it is now served.

        Raises:
            EventError: For an event that the history lacks, or that lies too far back.
        """
        began = time.perf_counter()
        report = self._learner.add_labels(self.settings, labelled)
        report = replace(report, seconds=time.perf_counter() - began)
        self.settings.callbacks.tell("on_update_end", report)
        return report

    def score(self, src: Any, dst: Any, t: Any = None, **attributes: Any) -> Tensor:
        """Logits shaped like `dst` ([B] or [B, K]); `t=None` is just after everything observed."""
        with self.ranker.reading():
            return self.history_model.score(src, dst, t, **attributes)

    def embed(self, nodes: Any, t: Any = None) -> Tensor:
        """Embeddings [B, D] of `nodes` [B]."""
        with self.ranker.reading():
            return self.history_model.embed(nodes, t)

    def recommend(
        self,
        src: Any,
        k: int,
        *,
        t: Any = None,
        candidates: Any = None,
        exclude_seen: bool = False,
        allow_self: bool = False,
        **attributes: Any,
    ) -> tuple[Tensor, Tensor]:
        """The `k` best destinations of each of `src` [B], best first: ids and logits [B, k].

        Args:
            src: Source ids. One that was never seen is ranked as a node without history.
            k: How many, at most the number of candidates.
            t: One time, or one per source. By default, just after everything observed.
            candidates: Ids to choose from. By default, every destination in the history or in
                the attributes, unless all its events have a weight of 0 or less. If your own
                `link_pred` takes `edge_type`, those that have had a link of that type.
            exclude_seen: Leave out pairs that have occurred. A row that runs out of candidates
                ends in id -1 with score -inf.
            allow_self: Let a source be recommended to itself.
            **attributes: What else the link is, such as `edge_type`, as in `score`.
        """
        require_count("k", k)
        model = self.history_model
        src = query_nodes(src, "src", model.id_limit, model.device)
        asked = src, model.read_times(t, len(src)), model.read_attributes(attributes, len(src))
        if candidates is not None:
            candidates = query_nodes(candidates, "candidates", model.id_limit, model.device)
            candidates = candidates.unique()
        with self.ranker.steady():
            return Recommender(self.ranker, k, exclude_seen, allow_self)(*asked, candidates)

    def set_attributes(
        self, *, sources: pd.DataFrame | None = None, destinations: pd.DataFrame | None = None
    ) -> None:
        """Add nodes, or change some of their columns, from tables as `NodeAttributes` takes them.

        Raises:
            ModelError: If the model was made without `attributes`.
            EventError: For a table that cannot be used. Nothing is changed then.
        """
        node_updates.set_attributes(self.history_model, sources, destinations)

    def set_features(self, nodes: Any, x: Tensor) -> None:
        """Give `nodes` [n], old or new, the rows `x` [n, F], in a model that was made with `x`."""
        node_updates.set_features(self.history_model, nodes, x)

    def forget(self, nodes: Any) -> None:
        """Erase the events, ids and attributes of `nodes` [n], and their rows in per-node tables.

        What they taught the shared weights and other nodes' embeddings stays.
        """
        nodes = query_nodes(nodes, "nodes", self.history_model.id_limit, torch.device("cpu"))
        if isinstance(self.model, StepModel):
            raise ModelError("Your own objects hold this model's state, so only you can erase it.")
        node_updates.erase_nodes(self._learner, nodes, self.settings.periods_kept)
        if self.ids is not None:
            self.ids = self.ids.without(nodes[nodes < len(self.ids)])

    def save(self, path: StrPath) -> None:
        """Atomically write everything needed to carry on, into the folder `path`."""
        write_checkpoint(path, checkpoints.KIND, *self._to_state())

    @classmethod
    def load(
        cls, path: StrPath, model: TemporalModel, *, reducer: Reducer | None = None, **settings: Any
    ) -> OnlineMetaWrapper:
        """Carry on from `save`, on any device.

        Args:
            path: The folder that `save` wrote.
            model: A model built as the saved one was. It gets the saved weights and state.
            reducer: Replaces the saved one, and is needed if that was not an `EdgeReducer`.
            **settings: Replace the saved ones. Code is not stored, so each option that was an
                object or a function is needed again.

        Raises:
            CheckpointError: If the folder is damaged or of another model, or an object is missing.
        """
        settings |= {} if reducer is None else {"reducer": reducer}
        return cls._from_state(*read_checkpoint(path, checkpoints.KIND), model, **settings)

    def state_dict(self) -> dict[str, Any]:
        """What `save` writes, as text and tensors, to go into a checkpoint of your own."""
        meta, tensors = self._to_state()
        return {"meta": json.dumps(meta), "tensors": {k: v.clone() for k, v in tensors.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As `load`, into this wrapper and its model. Options that are code stay as they are."""
        code = {k: v for k, v in self._options.items() if callable(v) or k == "callbacks"}
        tensors = {name: value.to("cpu", copy=True) for name, value in state["tensors"].items()}
        loaded = self._from_state(json.loads(state["meta"]), tensors, self.model, **code)
        vars(self).update(vars(loaded))

    def _to_state(self) -> tuple[dict[str, Any], State]:
        try:
            json.dumps(self.notes)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"notes must hold only values that JSON can: {error}.") from error
        meta, tensors = checkpoints.pack(self.history_model, self._options, self._learner.state)
        tensors |= prefixed("ids", {} if self.ids is None else self.ids.to_tensors())
        return meta | {"notes": self.notes, "is_fitted": self.model.is_fitted}, tensors

    @classmethod
    def _from_state(
        cls, meta: Mapping[str, Any], tensors: State, model: TemporalModel, **settings: Any
    ) -> OnlineMetaWrapper:
        meta = upgraded_wrapper(meta)
        options = checkpoints.saved_options(meta, settings)
        freeze = options.pop("freeze", None)  # Its names may exist only once the model is loaded.
        online = cls(model, **options)
        online._learner.state = checkpoints.unpack(meta, tensors)
        online.notes = meta["notes"]
        if ids := section("ids", tensors):
            online.ids = tgplug.io.IdMap.from_tensors(ids)
        unpack_model(online.history_model, meta["model"], section("model", tensors))
        model.is_fitted = meta["is_fitted"]
        window = online._learner.state.window
        online.history_model.keep_way_back([*window.snapshots, window.waiting_snapshot])
        online.freeze = freeze
        return online

    def _settled(self, events: TemporalData | Events) -> Arrival:
        model = self.history_model
        return settle(model, model.received(events), self.settings.late)

    def _take(self, arrival: Arrival, x: Tensor | None = None, *, learn: bool) -> UpdateReport:
        began = time.perf_counter()
        settings = self.settings
        new, late, known, _ = arrival
        self._require_mapped(new)
        x = None if x is None else node_updates.rows_of_new_nodes(self.history_model, x, new)
        report = self._learner.add_events(settings, arrival, x, learn=learn and settings.steps != 0)
        seconds = time.perf_counter() - began
        report = replace(report, events=len(new), late=late, known=known, seconds=seconds)
        if learn:
            settings.callbacks.tell("on_update_end", report)
        return report

    def _merge_of(self, arrival: Arrival) -> Merge:
        return self._learner.merge_of(self.settings, arrival)

    def _configure(self, changes: Mapping[str, Any]) -> None:
        options = self._options | dict(changes)
        if changes.get("freeze") is not None:  # Copies and checkpoints keep the weights' names.
            options["freeze"] = weight_names(self.history_model, changes["freeze"])
        checked = self._settings(options, is_fitted=self.model.is_fitted)
        self._options = {
            name: None if value is None else getattr(checked, name)
            for name, value in options.items()
        }
        if isinstance(self.model, StepModel) and checked.batch_size:
            self.model.batch_size = checked.batch_size

    def _settings(self, options: Mapping[str, Any], *, is_fitted: bool) -> Settings:
        sampler = named_sampler(options["negatives"])
        return with_defaults(options, self.history_model, sampler, is_fitted=is_fitted)

    def _require_mapped(self, events: Events) -> None:
        if self.ids is not None:
            self.ids.check(events)
