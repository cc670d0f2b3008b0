"""The public face of a deployed link model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import torch

from tgplug import __version__
from tgplug._common import Progress, silent
from tgplug._defaults import EPOCHS
from tgplug.core import TemporalModel
from tgplug.datasets import LinkDataset
from tgplug.deployment.base import UNFINISHED_FIT, Ids, Versioned, ids_of, known
from tgplug.deployment.links.answers import Among, Answers, Kind, Question
from tgplug.deployment.links.builder import Builder, NewAttributes, factory_of, hand_over
from tgplug.deployment.links.rules import score_before
from tgplug.deployment.tables import Rules, admit, counts, file_name, read_first, split_options
from tgplug.errors import SettingError
from tgplug.graph import Events, as_events
from tgplug.graph.events import in_zone
from tgplug.io.id_map import Role
from tgplug.io.parse.formats import Source
from tgplug.online import OnlineMetaWrapper, UpdateReport
from tgplug.online.checkpoint import KIND
from tgplug.online.update.arrival import Arrival
from tgplug.storage import StrPath, prefixed, section
from tgplug.storage.manifest import Checkpoint
from tgplug.storage.store import DERIVED

_PREPARED = DERIVED + __version__
_MANY_ITEMS = 2000
_REPORTED = ("accepted", "reason", "discarded", "waiting", "seconds", "serving", "lr")


class Deployment(Versioned[OnlineMetaWrapper]):
    """A link model in a folder: tables go in, and recommendations come out in your own ids.

    Make one with `fit` or `open`. Every change is saved at once, as a new version. Any number of
    threads may read while another thread or process makes a change: each answer comes wholly from
    the newest finished version. A change that fails or is killed changes nothing.

    Example:
        >>> import tempfile
        >>> orders = pd.DataFrame(
        ...     {"user": ["ann", "bo", "ann"], "item": ["mug", "pen", "cap"], "time": [1, 2, 3]}
        ... )
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     run = Deployment.fit(orders[:2], folder, model="recency")
        ...     run.update(orders[2:])["events"]
        ...     run.recommend(["ann"], k=2)["destination"].tolist()
        ...     run.rollback()["events"]
        ...     run.forget(sources=["ann"])["events"]
        3
        ['cap', 'mug']
        2
        1
    """

    KIND = KIND

    def __init__(self, folder: StrPath, *, device: str | torch.device | None = None) -> None:
        super().__init__(folder)
        self._builder = Builder(None, device, {})

    @classmethod
    def fit(
        cls,
        events: Source | LinkDataset,
        folder: StrPath,
        *,
        model: str | TemporalModel | Callable[[], TemporalModel] | None = None,
        prior: bool | None = None,
        preset: str | None = None,
        source_features: Source | None = None,
        destination_features: Source | None = None,
        periods: int | str | None = None,
        epochs: int = EPOCHS,
        share: float = 1.0,
        keep: int | None = None,
        overwrite: bool = False,
        allow_time_jump: bool = False,
        device: str | torch.device | None = None,
        progress: Progress = silent,
        **options: Any,
    ) -> Deployment:
        """Train on all of `events` and save the model. After an interruption, it resumes.

        Args:
            events: A file, a DataFrame or a `LinkDataset`.
            folder: Where to keep the model.
            model: A built-in model's name, your own model, or a function that builds yours. Yours
                is trained in place, and is needed again by `open`; updates train copies of it.
            prior: Add `RecencyPrior`. By default, only if no model is given.
            preset: A named way to update, as in `OnlineMetaWrapper.from_preset`.
            source_features: A table of the sources' attributes, with their ids in its first column.
            destination_features: The same for destinations, which need not have events yet.
            periods: How many to cut the events into (30), or a length such as `"1d"` or `"1w"`.
                Each should be about the size of an update.
            epochs: Passes of offline training.
            share: Train on this newest share of the events, and only observe the others.
            keep: How many versions to keep. At first 5.
            overwrite: Follow the model that is in `folder`, as a version that can be undone. Its
                log, its forgotten and retired ids, and the settings not given here stay.
            allow_time_jump: Accept a time that is implausibly far after the others.
            device: By default the CPU, or where your own model is.
            progress: Called with `(stage, done, total)`.
            **options: Options of `read_events`, such as `src` and `weight`, and of
                `OnlineMetaWrapper`, such as `lr`, `loss` and `callbacks`.

        Returns:
            The deployment.

        Raises:
            DataError: A table is missing, broken or ambiguous.
            CheckpointError: `folder` already holds a model, or cannot be written to.
        """
        layout, settings = split_options(options)
        features: dict[Role, Any] = {"source": source_features, "destination": destination_features}
        run = cls(folder, device=device)
        with run._creating(overwrite=overwrite, keep=keep) as earlier:
            data = read_first(events, layout, earlier, allow_time_jump=allow_time_jump)
            described = NewAttributes(features, data.ids, {}, data.read_options)
            online = run._builder.first(data, described, model, prior, preset, settings, earlier)
            retired = online.notes["retired"] = earlier.notes.get("retired", [])
            online.ids, _ = ids_of(online).extended(pa.array(retired, pa.string()), "destination")
            online.notes["training"] = {"periods": periods, "epochs": epochs, "share": share}
            _train(online, as_events(data.events), run.folder / UNFINISHED_FIT, progress)
            run._commit(online, "fit", keep=keep, serve=run._builder.model is None)
        return run

    @classmethod
    def open(
        cls,
        folder: StrPath,
        *,
        model: TemporalModel | Callable[[], TemporalModel] | None = None,
        device: str | torch.device | None = None,
        version: int | None = None,
        **objects: Any,
    ) -> Deployment:
        """Load the newest version of a folder that `fit` or `tgplug fit` made.

        Args:
            folder: The folder.
            model: If `fit` was given your own model: one built in the same way, which is copied
                and left as it is, or the function that builds it.
            device: By default the CPU, or where your own model is.
            version: Serve this kept version, read-only, instead of following the newest.
            **objects: Your own objects that `fit` was given, such as `loss` and `callbacks`.

        Raises:
            CheckpointError: The folder is missing or damaged, or the model or an object is.
        """
        run = cls(folder)
        run._builder = Builder(None if model is None else factory_of(model), device, objects)
        run._pinned = version
        run._builder.refuse_needless_model(run._serving().state.notes)
        return run

    def update(
        self,
        events: Source | None = None,
        *,
        source_features: Source | None = None,
        destination_features: Source | None = None,
        late: str | None = None,
        replace: bool = False,
        allow_time_jump: bool = False,
        as_written: bool = False,
        dry_run: bool = False,
        learn: bool = True,
        **options: Any,
    ) -> dict[str, Any]:
        """Log how well the model predicted `events`, then learn them. A repeat changes nothing.

        Args:
            events: A file or a DataFrame, laid out as the first one was.
            source_features: Attributes of new or changed sources, in the columns that `fit` had.
            destination_features: The same for destinations.
            late: `"merge"` events that are older than the history's newest at their own times, or
                `"refuse"`, `"drop"` or `"clamp"` them. By default the setting, at first `"merge"`.
            replace: Let `events` replace all that the history holds from their first time to
                their last, as a corrected export should.
            allow_time_jump: Accept a time that is implausibly far from the others.
            as_written: Accept a table that looks swapped, respelled or corrected, and add it.
            dry_run: Do everything but save.
            learn: Whether weights may move. Without, this is `observe`.
            **options: Options of `read_events`, where this table differs from the first.

        Returns:
            The `version` now served; the numbers of `new_events`, of all `events`, of nodes
            `described` and of rows left out as `forgotten`; and whether the events were
            `already_learned`. With events, the counts of `late`, `known` and `replaced` ones. With
            new ones, the accuracy of the model and of two simple rules `before` the update, and as
            in `UpdateReport`: `accepted`, `reason`, `discarded`, `waiting`, `serving`, `lr`, and
            its lead and margin as `reference_lead` and `reference_margin`.

        Raises:
            DataError: The table is missing, broken or ambiguous, or looks like a mistake.
            EventError: A time is far from the others, or late events cannot be taken.
        """
        features: dict[Role, Any] = {"source": source_features, "destination": destination_features}
        if all(table is None for table in (events, *features.values())):
            raise SettingError("An update needs a table of events or of attributes.")
        with self._changing() as online:
            result = {"new_events": 0, "forgotten": 0}
            arrival = None
            if events is not None:
                rules = Rules(late or online.late, replace, allow_time_jump, as_written)
                reading, arrival = admit(events, options, online, online.history_model, rules)
                online.ids = reading.ids
                result |= counts(arrival) | {"forgotten": reading.forgotten}
            layout = online.notes["read_options"] | options
            schemas = online.notes.get("attributes", {})
            described = NewAttributes(features, ids_of(online), schemas, layout)
            result["described"] = described.give_to(online)
            result["forgotten"] += described.forgotten
            is_news = bool(result["new_events"] or result.get("replaced"))
            if arrival is not None and is_news:
                scores = score_before(online, arrival)
                online, report = self._take(online, arrival, learn=learn)
                entry: dict[str, Any] = {"file": file_name(events), **counts(arrival)}
                entry |= {"last_time": online.model.last_time, **scores}
                entry |= {key: getattr(report, key) for key in _REPORTED}
                entry |= {"reference_lead": report.lead, "reference_margin": report.margin}
                online.notes["log"].append(entry)
                result |= entry
            result["already_learned"] = not is_news and bool(result.get("known"))
            if (is_news or result["described"]) and not dry_run:
                self._commit(online, "update" if learn else "observe")
            size = len(online.history_model.history)
            return result | self._newest() | {"events": size, "dry_run": dry_run}

    def observe(self, events: Source | None = None, **options: Any) -> dict[str, Any]:
        """As `update`, with the same options, but no weight moves."""
        return self.update(events, learn=False, **options)

    def refit(
        self,
        *,
        periods: int | str | None = None,
        epochs: int | None = None,
        progress: Progress = silent,
    ) -> dict[str, Any]:
        """Train anew on the stored history, as a new version. Until then the old one serves.

        The settings, the log, the attributes, and the forgotten and retired ids stay. After an
        interruption, it resumes. Your own model starts as it was given to `fit` or `open`.

        Args:
            periods: As in `fit`. By default, as in the last one.
            epochs: Likewise.
            progress: Called with `(stage, done, total)`.

        Returns:
            The new `version`, and its number of `events`.
        """
        given = {"periods": periods, "epochs": epochs}
        with self._changing() as old:
            online = self._builder.anew(old)
            online.notes["training"] |= {k: v for k, v in given.items() if v is not None}
            # An interrupted refit of another version has nothing to resume from.
            unfinished = self.folder / UNFINISHED_FIT / str(self._newest()["version"])
            _train(online, old.history_model.history.events, unfinished, progress)
            self._commit(online, "refit")
            return self._newest()

    def retire(self, destinations: Ids) -> dict[str, Any]:
        """Take destinations out of all answers until `restore`, as a new version.

        Their events stay in the history, and later ones are still learned.

        Returns:
            The `version`, its number of `events`, and the ids of all that are `retired`.

        Raises:
            DataError: One of the ids is unknown.
        """
        return self._change_retired("retire", set.union, destinations)

    def restore(self, destinations: Ids) -> dict[str, Any]:
        """Undo `retire` for these destinations, and return what it does."""
        return self._change_retired("restore", set.difference, destinations)

    def recommend(
        self,
        sources: Ids | None = None,
        k: int = 10,
        *,
        among: Among | None = None,
        exclude: Among | None = None,
        exclude_seen: bool = False,
        only_seen: bool = False,
        edge_type: Kind = None,
    ) -> pd.DataFrame:
        """The `k` best destinations of each source, best first. Nobody gets themselves.

        Args:
            sources: One id or many; by default all. An unknown id is ranked as a newcomer.
            k: How many for each source.
            among: The destinations to choose from: one list, a list for each source, or a dict
                from source to list. An unknown id is never recommended.
            exclude: The destinations to leave out, given in the same ways.
            exclude_seen: Leave out pairs that have occurred.
            only_seen: Offer only those, unless their last event had a weight of 0 or less.
            edge_type: The type of event to predict, by its name.

        Returns:
            The columns `source`, `destination` and `score`, with ids as text. Its `attrs` list the
            `unknown_sources`, and the `unknown_ids` of the other lists.
        """
        question = Question(k, among, exclude, exclude_seen, only_seen, edge_type)
        return self._ask(Answers.recommend, sources, question)

    def recommend_for(self, destinations: Ids, k: int = 10, **options: Any) -> pd.DataFrame:
        """As `recommend`, for a new source that has just been to `destinations`. Nothing is stored.

        Returns:
            The columns `destination` and `score`.
        """
        return self._ask(Answers.recommend_for, self._copy, destinations, Question(k, **options))

    def audience(
        self, destinations: Ids, k: int = 10, *, exclude_seen: bool = False, edge_type: Kind = None
    ) -> pd.DataFrame:
        """For each destination, the `k` sources that give it the highest scores in `recommend`.

        Of over 2,048 sources, only those closest to the destination in the graph are scored.

        Raises:
            DataError: One of `destinations` is unknown.
        """
        return self._ask(Answers.audience, destinations, k, exclude_seen, edge_type)

    def explain(
        self, source: str | int, destination: str | int, k: int = 10, *, edge_type: Kind = None
    ) -> pd.DataFrame:
        """The `k` strongest reasons for the score of one pair of known ids.

        Returns:
            The columns `reason`, `id`, `events`, `last_time` and `effect`, and `attrs["score"]`.
            The `effect` is how far the score falls without the source's events with `id`. For the
            reason `popularity`, it is the lead over usual destinations without any of its events.
        """
        return self._ask(Answers.explain, source, destination, k, edge_type)

    def similar(
        self, ids: Ids, k: int = 10, *, role: Role = "destination", among: Ids | None = None
    ) -> pd.DataFrame:
        """The `k` nodes whose embeddings are closest to that of each of `ids`.

        Args:
            ids: One id or many.
            k: How many for each.
            role: Whether they are destinations or sources. The answers are of the same kind.
            among: The ids to choose from. Unknown ones are left out.

        Returns:
            The columns `id`, `similar` and `score`, which is the cosine.

        Raises:
            DataError: One of `ids` is unknown.
            ModelError: The model has no embeddings.
        """
        return self._ask(Answers.similar, ids, k, role, among)

    def embeddings(self, ids: Ids | None = None, *, role: Role = "destination") -> pd.DataFrame:
        """The present embeddings of `ids`, or of all destinations or sources.

        Returns:
            One row for each id, indexed by it, in the columns `z0`, `z1` and so on.

        Raises:
            DataError: One of `ids` is unknown.
            ModelError: The model has no embeddings.
        """
        return self._ask(Answers.embeddings, ids, role)

    def load_wrapper(self) -> OnlineMetaWrapper:
        """A copy of the newest version, with its id map as `.ids`, for you to do anything with."""
        return self._load()[1]

    def _ask(self, question: Callable[..., pd.DataFrame], *given: Any) -> pd.DataFrame:
        return self._answer(lambda online: question(Answers(online), *given))

    def _takes_turns(self, state: OnlineMetaWrapper) -> bool:
        return not state.ranker.fix().model.is_built_in

    def _take(
        self, online: OnlineMetaWrapper, arrival: Arrival, *, learn: bool
    ) -> tuple[OnlineMetaWrapper, UpdateReport]:
        """Update `online` or, for a file of the past, the version from before its periods.

        That version learns those periods again, so its weights too are those of files in order.
        """
        if learn and (merge := online._merge_of(arrival)).depth and not len(merge.on_time):
            past = online.history_model.history.events
            if (again := self._earlier(past[: len(past) - merge.depth])) is not None:
                hand_over(online, again)
                reports = [again._take(Arrival(period), learn=True) for period in merge.periods()]
                seconds = sum(report.seconds for report in reports)
                return again, dataclasses.replace(reports[-1], seconds=seconds)
        return online, online._take(arrival, learn=learn)

    def _earlier(self, events: Events) -> OnlineMetaWrapper | None:
        """The kept version whose history is `events`, if only updates have followed it."""
        digest = partial(Events.fingerprint, attributes=True)
        for later, version in pairwise(reversed(self._store.manifest().versions)):
            if later.action != "update":
                break
            if version.lengths.get("model/state/history/t") == len(events):
                found = self._load(version.number, self._maps)[1]
                is_same = digest(found.history_model.history.events) == digest(events)
                return found if is_same else None
        return None

    def _change_retired(
        self, action: str, change: Callable[[set[str], list[str]], set[str]], destinations: Ids
    ) -> dict[str, Any]:
        with self._changing() as online:
            before = set(online.notes["retired"])
            names = ids_of(online).decode(known(ids_of(online), destinations))
            retired = online.notes["retired"] = sorted(change(before, names))
            if len(retired) != len(before):
                self._commit(online, action)
            return self._newest() | {"retired": retired}

    def _configure(self, state: OnlineMetaWrapper, settings: dict[str, Any]) -> None:
        self._builder.configure(state, settings)

    def _forget(self, state: OnlineMetaWrapper, nodes: torch.Tensor) -> None:
        state.forget(nodes)
        named = ids_of(state).numbers("destination")
        state.notes["retired"] = [name for name in state.notes["retired"] if name in named]

    def _unpack(self, meta: dict[str, Any], tensors: dict[str, torch.Tensor]) -> OnlineMetaWrapper:
        online = self._builder.load(meta, tensors)
        if prepared := section(_PREPARED, tensors):
            online.ranker.adopt(prepared)
        return online

    def _checkpoint_of(self, state: OnlineMetaWrapper) -> Checkpoint:
        meta, tensors = super()._checkpoint_of(state)
        indexes = state.history_model.history.stored_indexes()
        return meta, tensors | prefixed("model/state/history", indexes)

    def _derived(self, state: OnlineMetaWrapper) -> dict[str, torch.Tensor]:
        # The code of a user's model may differ from one process to the next.
        is_stored = state.history_model.is_built_in and len(state.ranker.catalogue()) >= _MANY_ITEMS
        return prefixed(_PREPARED, state.ranker.export()) if is_stored else {}


def _train(online: OnlineMetaWrapper, events: Events, checkpoint: Path, progress: Progress) -> None:
    training = online.notes["training"]
    periods = min(30, len(events)) if training["periods"] is None else training["periods"]
    periods = in_zone(periods, online.notes["read_options"].get("timezone"))
    online.fit(events, **training | {"periods": periods}, checkpoint=checkpoint, progress=progress)
