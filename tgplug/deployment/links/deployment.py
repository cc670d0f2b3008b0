"""The public face of a deployed link model."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from tgplug._common import Progress, require_choice, silent
from tgplug._defaults import EPOCHS, KEEP
from tgplug.core import TemporalModel
from tgplug.deployment import tables
from tgplug.deployment.base import Versioned
from tgplug.deployment.folder import UNFINISHED_FIT
from tgplug.deployment.ids import Ids, ids_of
from tgplug.deployment.links import answers, intake
from tgplug.deployment.links.answers import Among
from tgplug.deployment.links.attributes import AttributeTables, NewAttributes
from tgplug.deployment.links.builder import Builder, factory_of
from tgplug.errors import SettingError
from tgplug.graph import as_events
from tgplug.io.id_map import Role
from tgplug.io.parse.formats import Source
from tgplug.online import OnlineMetaWrapper
from tgplug.online.checkpoint import KIND
from tgplug.online.settings import LATE_POLICIES
from tgplug.storage import StrPath
from tgplug.storage.store import Checkpoint

if TYPE_CHECKING:
    from tgplug.datasets import LinkDataset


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
        periods: int | None = None,
        epochs: int = EPOCHS,
        keep: int = KEEP,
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
            periods: Parts to cut the events into, each about the size of an update. 30 by default.
            epochs: Passes of offline training.
            keep: How many versions to keep.
            overwrite: Replace the model that is in `folder`, with all its versions.
            allow_time_jump: Accept a time that is implausibly far after the others.
            device: By default the CPU, or where your own model is.
            progress: Called with `(stage, done, total)`.
            **options: Options of `read_events`, such as `src` and `weight`, and of
                `OnlineMetaWrapper`, such as `lr`, `loss` and `callbacks`.

        Returns:
            The deployment, at version 1.

        Raises:
            DataError: A table is missing, broken or ambiguous.
            CheckpointError: `folder` already holds a model, or cannot be written to.
        """
        table = {name: options.pop(name) for name in options.keys() & tables.READ_OPTIONS}
        data = tables.read_first(events, table, allow_time_jump=allow_time_jump)
        features: AttributeTables = {"source": source_features, "destination": destination_features}
        described = NewAttributes.read(features, data.ids, {}, data.read_options.get("encoding"))
        run = cls(folder, device=device)
        online = run._builder.first(data, described, model, prior, preset, options)
        history = as_events(data.events)
        with run._creating(overwrite=overwrite, keep=keep):
            online.fit(
                history,
                periods=min(30, len(history)) if periods is None else periods,
                epochs=epochs,
                checkpoint=run.folder / UNFINISHED_FIT,
                progress=progress,
            )
            run._commit(online, "fit", fresh=True, keep=keep, serve=run._builder.model is None)
        return run

    @classmethod
    def open(
        cls,
        folder: StrPath,
        *,
        model: TemporalModel | Callable[[], TemporalModel] | None = None,
        device: str | torch.device | None = None,
        **objects: Any,
    ) -> Deployment:
        """Load the newest version of a folder that `fit` or `tgplug fit` made.

        Args:
            folder: The folder.
            model: If `fit` was given your own model: one built in the same way, which is copied
                and left as it is, or the function that builds it.
            device: By default the CPU, or where your own model is.
            **objects: Your own objects that `fit` was given, such as `loss` and `callbacks`.

        Raises:
            CheckpointError: The folder is missing or damaged, or the model or an object is.
        """
        run = cls(folder)
        run._builder = Builder(None if model is None else factory_of(model), device, objects)
        with run._reading():
            return run

    def update(
        self,
        events: Source | None = None,
        *,
        source_features: Source | None = None,
        destination_features: Source | None = None,
        late: str | None = None,
        allow_time_jump: bool = False,
        dry_run: bool = False,
        **options: Any,
    ) -> dict[str, Any]:
        """Log how well the model predicted `events`, then learn them. A repeat changes nothing.

        Args:
            events: A file or a DataFrame, laid out as the first one was.
            source_features: Attributes of new or changed sources, in the columns that `fit` had.
            destination_features: The same for destinations.
            late: `"refuse"`, `"drop"` or `"clamp"` events that are older than the history. By
                default the deployment's setting, which is at first `"refuse"`.
            allow_time_jump: Accept a time that is implausibly far after the others.
            dry_run: Do everything but save.
            **options: Options of `read_events`, where this table differs from the first.

        Returns:
            The `version` now served; the numbers of `new_events`, of all `events` and of nodes
            `described`; and whether the events were `already_learned`. If not, also the counts of
            `late` and `known` events, the accuracy of the model and of two simple rules `before`
            the update, and whether the new weights were `accepted` or the `reason` why not.

        Raises:
            DataError: The table is missing, broken or ambiguous.
            EventError: Events are late or jump ahead, or `"drop"` would lose all of them.
        """
        if late is not None:
            require_choice("late (--late)", late, LATE_POLICIES)
        if all(table is None for table in (events, source_features, destination_features)):
            raise SettingError("An update needs a table of events or of attributes.")
        features: AttributeTables = {"source": source_features, "destination": destination_features}
        result: dict[str, Any] = {"new_events": 0, "already_learned": False, "dry_run": dry_run}
        with self._changing() as online:
            layout = online.notes["read_options"]
            if events is not None:
                reading = tables.read(events, options, layout, online.ids)
                online.ids = reading.ids
            encoding = options.get("encoding") or layout.get("encoding")
            earlier = online.notes.get("attributes", {})
            described = NewAttributes.read(features, ids_of(online), earlier, encoding)
            result["described"] = described.give_to(online)
            if events is not None:
                result |= intake.learn(
                    online,
                    reading,
                    file=tables.file_name(events),
                    late=late or online.settings.late,
                    allow_time_jump=allow_time_jump,
                )
            if (result["new_events"] or result["described"]) and not dry_run:
                self._commit(online, "update")
            return result | self._newest() | {"events": len(online.history_model.history)}

    def recommend(
        self,
        sources: Ids | None = None,
        k: int = 10,
        *,
        among: Among | None = None,
        exclude_seen: bool = False,
    ) -> pd.DataFrame:
        """The `k` best destinations of each source, best first. Nobody gets themselves.

        Args:
            sources: One id or many; by default all. An unknown id is ranked as a newcomer.
            k: How many for each source.
            among: The destinations to choose from: one list, a list for each source, or a dict
                from source to list. An unknown id competes as an item without events.
            exclude_seen: Leave out pairs that have occurred.

        Returns:
            The columns `source`, `destination` and `score`, with ids as text. Its
            `attrs["unknown_sources"]` lists the newcomers.
        """
        with self._reading() as online:
            return answers.recommend(online, sources, k, among, exclude_seen=exclude_seen)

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
        with self._reading() as online:
            return answers.similar(online, ids, k, role, among)

    def embeddings(self, ids: Ids | None = None, *, role: Role = "destination") -> pd.DataFrame:
        """The present embeddings of `ids`, or of all destinations or sources.

        Returns:
            One row for each id, indexed by it, in the columns `z0`, `z1` and so on.

        Raises:
            DataError: One of `ids` is unknown.
            ModelError: The model has no embeddings.
        """
        with self._reading() as online:
            return answers.embeddings(online, ids, role)

    def load_wrapper(self) -> OnlineMetaWrapper:
        """A copy of the newest version, with its id map as `.ids`, for you to do anything with."""
        return self._load()

    def _configure(self, state: OnlineMetaWrapper, settings: dict[str, Any]) -> None:
        self._builder.configure(state, settings)

    def _forget(self, state: OnlineMetaWrapper, nodes: torch.Tensor) -> None:
        state.forget(nodes)

    def _unpack(self, meta: dict[str, Any], tensors: dict[str, torch.Tensor]) -> OnlineMetaWrapper:
        return self._builder.load(self.folder, meta, tensors)

    def _pack(self, state: OnlineMetaWrapper) -> Checkpoint:
        return state._to_state()
