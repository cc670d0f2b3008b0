"""The public face of a deployed classifier, and how it reads tables of labels and attributes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import pad

from tgplug._common import Progress, require_choice, require_count, silent
from tgplug.continual import Strategy
from tgplug.continual.inference import batches
from tgplug.continual.labels import KnownLabels
from tgplug.continual.strategies import DEFAULT_STRATEGY, build_strategy, unpack_strategy
from tgplug.deployment import tables
from tgplug.deployment.base import Ids, Versioned, as_names, known
from tgplug.deployment.classes.state import ClassifierState, untrained
from tgplug.deployment.tables import Layout, Rules
from tgplug.errors import DataError, SettingError
from tgplug.graph import Events, as_events
from tgplug.graph.ragged import reduce_by, where_set
from tgplug.io import Attributes, IdMap, Labels, read_attributes, read_labels
from tgplug.io.id_map import Role
from tgplug.io.parse.cells import STATED, parse_times
from tgplug.io.parse.formats import Source
from tgplug.io.parse.keyed import beside
from tgplug.io.parse.table import Column, ReadOptions
from tgplug.models.catalog import LEARNED
from tgplug.storage import StrPath

_NODES_AT_ONCE = 1 << 14
_CHANGES = ("new_events", "replaced", "new_labels")
_WHOSE = "Say whether these attributes are of sources or of destinations."
_NO_PLACE = "The classifier was fitted without such attributes. Fit it again with them."
AttributeTables = Source | Mapping[Role | None, Source] | None
Schemas = dict[str, Any]
"""By role: how its attributes are encoded (`columns`), and where in `x` they start (`first`)."""


class ClassifierDeployment(Versioned[ClassifierState]):
    """A node classifier in a folder: tables go in, and labels come out for your own ids.

    Make one with `fit` or `open`. As with `Deployment`, every change is saved at once as a new
    version, threads may read meanwhile, and a change that fails changes nothing.

    Example:
        >>> import tempfile
        >>> orders = pd.DataFrame(
        ...     {"user": ["ann", "ann", "bo", "bo"], "item": ["mug", "cup", "pen", "ink"]}
        ... ).assign(time=[1, 2, 3, 4])
        >>> shelves = pd.DataFrame({"item": ["mug", "pen"], "shelf": ["kitchen", "office"]})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     run = ClassifierDeployment.fit(orders, shelves[:1], folder)
        ...     run.update(labels=shelves[1:])["classes"]
        ...     run.predict()[["node", "label"]].values.tolist()
        ['kitchen', 'office']
        [['cup', 'kitchen'], ['ink', 'office']]
    """

    KIND = "ClassifierDeployment"

    def __init__(
        self, folder: StrPath, strategy: Strategy | None = None, device: str | torch.device = "cpu"
    ) -> None:
        super().__init__(folder)
        self._strategy = strategy
        self._device = device

    @classmethod
    def fit(
        cls,
        events: Source,
        labels: Source,
        folder: StrPath,
        *,
        label: Column | None = None,
        label_time: Column | None = None,
        unlabelled: str | Sequence[str] | None = None,
        attributes: AttributeTables = None,
        attribute_columns: Sequence[Column] | None = None,
        model: str | None = None,
        strategy: str | Strategy | None = None,
        seed: int | None = None,
        keep: int | None = None,
        overwrite: bool = False,
        allow_time_jump: bool = False,
        device: str | torch.device = "cpu",
        progress: Progress = silent,
        **options: Any,
    ) -> ClassifierDeployment:
        """Learn the first labels, and save the classifier.

        Args:
            events: A file or a DataFrame.
            labels: A table with ids in its first column, and labels in its second.
            folder: Where to keep the classifier.
            label: The labels' column, if it is another.
            label_time: The column of the labels' times. By default, one named like a time,
                unless it only tells when each node was made.
            unlabelled: As in `read_labels`: words such as `"NA"` that mean no label.
            attributes: A table with ids in its first column, or a dict of such tables under the
                keys `"source"` and `"destination"`. A column that is the label is left out.
            attribute_columns: The attributes to use. By default, all.
            model: The encoder: `tgat` at first, `attentive` or `tgn`.
            strategy: As in `ContinualClassifier`. Your own is needed again by `open`.
            seed: Seed of every random draw. At first 0.
            keep: How many versions to keep. At first 5.
            overwrite: Follow the model that is in `folder`, as a version that can be undone. Its
                log, its forgotten ids, and its strategy and settings unless given here, stay.
            allow_time_jump: Accept a time that is implausibly far from the others.
            device: Where to compute.
            progress: Called with `(stage, done, total)`.
            **options: Options of `read_events`, such as `src`, and the strategy's settings.

        Returns:
            The deployment. Its `summary()` says how accurate it is.

        Raises:
            DataError: A table is missing, broken or ambiguous, or an id has two labels at once.
            CheckpointError: `folder` already holds a model, or cannot be written to.
        """
        layout, settings = tables.split_options(options)
        run = cls(folder, device=device)
        with run._creating(overwrite=overwrite, keep=keep) as earlier:
            model = model or earlier.notes.get("model", "tgat")
            seed = earlier.meta.get("seed", 0) if seed is None else seed
            require_choice("model", model, LEARNED)
            require_count("seed", seed, least=0)
            if earlier.meta and strategy in (None, earlier.meta["strategy"]):
                strategy = unpack_strategy(earlier.meta, None)
            run._strategy = build_strategy(strategy or DEFAULT_STRATEGY, settings)
            data = tables.read_first(events, layout, earlier, allow_time_jump=allow_time_jump)
            read = label_reader(layout, label=label, time=label_time, unlabelled=unlabelled)
            found = read(labels, data.ids)
            x, schemas, ids = first_attributes(found, attributes, attribute_columns, layout)
            x = torch.zeros(len(ids), 1) if x is None else x
            history = as_events(data.events)
            if label_time is None:
                found = _without_needless_times(found, history)
            if not allow_time_jump:
                _refuse_distant_times(found, history)
            notes: dict[str, Any] = {
                "model": model,
                "edge_features": history.msg.size(1),
                "node_features": x.size(1),
                "read_options": data.read_options,
                "label_options": found.schema | {"classes": []},  # The learner has them.
                "attributes": schemas,
                "learned": {history.fingerprint(attributes=True): len(history)},
                "log": [],
            }
            learner = untrained(model, history, x.to(device), run._strategy, seed)
            state = ClassifierState(learner, ids, KnownLabels(), notes, run._strategy, seed)
            state.add_labels(found, relabel=False, progress=progress)
            run._commit(state, "fit", keep=keep)
        return run

    @classmethod
    def open(
        cls,
        folder: StrPath,
        *,
        version: int | None = None,
        strategy: Strategy | None = None,
        device: str | torch.device = "cpu",
    ) -> ClassifierDeployment:
        """Load the newest version of a folder that `fit` or `tgplug classify fit` made.

        Args:
            folder: The folder.
            version: Serve this kept version, read-only, instead of following the newest.
            strategy: Your own strategy again, if `fit` was given one.
            device: Where to compute.

        Raises:
            CheckpointError: The folder is missing or damaged, or the strategy is.
        """
        run = cls(folder, strategy, device)
        run._pinned = version
        run._serving()
        return run

    def summary(self) -> dict[str, Any]:
        """The `version`, its `classes`, its numbers of `events` and `labels`, and a `report`.

        The report is the `TaskReport` of the newest labels, as a dict. Its `lacking` names the
        attributes that unlabelled nodes lack, each with the share of labelled ones that it was
        taken from to measure the accuracy.
        """
        served = self._serving()
        return served.state.summary() | {"version": served.version}

    def update(
        self,
        events: Source | None = None,
        labels: Source | None = None,
        *,
        label: Column | None = None,
        label_time: Column | None = None,
        unlabelled: str | Sequence[str] | None = None,
        attributes: AttributeTables = None,
        relabel: bool = False,
        replace: bool = False,
        allow_time_jump: bool = False,
        as_written: bool = False,
        dry_run: bool = False,
        progress: Progress = silent,
        **options: Any,
    ) -> dict[str, Any]:
        """Add events, attributes and labels, in any order of time. A repeat changes nothing.

        Args:
            events: A table laid out as the first one was. Rows that are known are skipped.
            labels: Of old or new classes, for nodes with or without events so far.
            label: The labels' column. By default the one that `fit` used.
            label_time: Likewise for their times.
            unlabelled: Words that mean no label, beside those that `fit` was told.
            attributes: Rows for new nodes, or new rows for old ones.
            relabel: Let these labels replace earlier ones that they contradict.
            replace: Let `events` replace all that the history holds in their span of time.
            allow_time_jump: Accept a time that is implausibly far from the others.
            as_written: Accept events that look swapped, respelled or corrected.
            dry_run: Do everything but save.
            progress: Called with `(stage, done, total)`.
            **options: Options of `read_events`, where this table differs from the first.

        Returns:
            What `summary` does, the numbers of `new_events`, `replaced` events, `new_labels` and
            rows left out as `known` or `forgotten`, and how the model and the two rules did on the
            new labels `before` learning them.

        Raises:
            DataError: A table is missing, broken or ambiguous, or contradicts an earlier label.
        """
        if events is None and labels is None and not _by_role(attributes):
            raise SettingError("There is nothing to add. Give events, labels or attributes.")
        with self._changing() as state:
            notes = state.notes
            layout = notes["read_options"] | {k: v for k, v in options.items() if v is not None}
            schemas = notes["attributes"]
            entry: dict[str, Any] = dict.fromkeys((*_CHANGES, "forgotten"), 0)
            known_ids = len(state.ids)
            if events is not None:
                rules = Rules("merge", replace, allow_time_jump, as_written)
                reading, arrival = tables.admit(events, options, state, state.model, rules)
                state.add_nodes(reading.ids)
                state.add_events(arrival)
                entry |= tables.counts(arrival) | {"forgotten": reading.forgotten}
            changed = False
            for asked, source in _by_role(attributes).items():
                role: Any = asked or (next(iter(schemas)) if len(schemas) == 1 else None)
                if role not in schemas:
                    raise DataError(_WHOSE if schemas and role is None else _NO_PLACE)
                schema = schemas[role]["columns"]
                table = beside(layout, read_attributes, source, state.ids, role=role, schema=schema)
                state.add_nodes(table.ids)
                changed |= _write_rows(state.x, table, schemas)
                entry["forgotten"] += table.forgotten
            if labels is not None:
                read = label_reader(layout, label=label, time=label_time, unlabelled=unlabelled)
                found = read(labels, state.ids, schema=state.label_schema)
                if not allow_time_jump:
                    _refuse_distant_times(found, state.model.history.events)
                state.add_nodes(found.ids)
                entry |= state.add_labels(found, relabel=relabel, progress=progress)
                entry["forgotten"] += found.forgotten
            if state.gaps_moved():
                state.learn_anew(progress)
                changed = True
            changed |= len(state.ids) > known_ids or any(entry[name] for name in _CHANGES)
            if changed and not dry_run:
                files = [tables.file_name(part) for part in (labels, events) if part is not None]
                notes["log"].append(entry | {"file": next(iter(files), None)})
                self._commit(state, "update")
            return entry | self._newest() | state.summary() | {"dry_run": dry_run}

    def refit(self, *, progress: Progress = silent) -> dict[str, Any]:
        """Learn all stored labels anew, on the graph as it is now, as a new version.

        Until then the old version serves. Forgotten nodes leave no trace in the new weights.

        Args:
            progress: Called with `(stage, done, total)`.

        Returns:
            What `summary` does.
        """
        with self._changing() as state:
            state.learn_anew(progress)
            self._commit(state, "refit")
            return self._newest() | state.summary()

    def predict(self, nodes: Ids | None = None, *, t: Any = None) -> pd.DataFrame:
        """The likeliest label of each node. A labelled node is judged without its own label.

        Args:
            nodes: One id or many. By default, every unlabelled node of the labelled kind.
            t: One time or one for each node, as numbers or dates. Only earlier events count.

        Returns:
            The columns `node`, `label` and `probability`, with ids and labels as text. The last two
            are empty for an id that no table has named.

        Raises:
            DataError: None of `nodes` is known, or `t` is no time.
        """
        return self._answer(lambda state: _predictions(state, nodes, t))

    def _unpack(self, meta: dict[str, Any], tensors: dict[str, torch.Tensor]) -> ClassifierState:
        # A built-in strategy comes from the folder, which another process may have fitted anew.
        own = self._strategy if meta["settings"] is None else None
        return ClassifierState.unpack((meta, tensors), own, self._device)


def _predictions(state: ClassifierState, nodes: Ids | None, t: Any) -> pd.DataFrame:
    role = state.notes["label_options"]["role"]
    names = state.ids.decode(state.unlabelled()) if nodes is None else as_names(nodes, "nodes")
    numbers = state.ids.encode(names, role, allow_unknown=True)
    rows = where_set(numbers < len(state.ids))
    if not len(rows):
        known(state.ids, names, role)  # With nothing to answer, say what is wrong with the ids.
    times = None if t is None else _read_times(t, state.notes["read_options"])
    if times is not None and len(times) not in (1, len(names)):
        raise SettingError(f"t must be one time or {len(names)}, not {len(times)}.")
    times = None if times is None else times.expand(len(names))[rows]
    parts = [
        state.learner.predict_proba(part, t=when).max(dim=1)
        for part, when in batches(numbers[rows], times, _NODES_AT_ONCE)
    ]
    probability, column = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
    label = pd.Index(state.learner.classes, dtype=object)[column.numpy()]
    found = pd.DataFrame({"label": label, "probability": probability.double()}, rows.numpy())
    return pd.DataFrame({"node": names}).join(found)


def label_reader(layout: Layout, **options: Any) -> Callable[..., Labels]:
    """`read_labels` with `options` for a table that goes with events of that `layout`."""
    return partial(beside, layout, read_labels, timezone=_local_zone(layout), **options)


def first_attributes(
    labels: Labels, given: AttributeTables, columns: Sequence[Column] | None, layout: Layout
) -> tuple[Tensor | None, Schemas, IdMap]:
    """Features [N, F] beside the first `labels` if there are any, their encoding, and all ids."""
    if not labels.labels:
        raise DataError("The table of labels holds no label. Fill in at least one.")
    ids = labels.ids
    schemas = Schemas()
    x = torch.zeros(len(ids), 0)
    for role, source in _by_role(given).items():
        read = partial(beside, layout, read_attributes, source, ids, role=role)
        if table := _without_label(partial(read, columns=columns), labels):
            if table.role in schemas:
                raise DataError(f"Two tables describe the {table.role}s. Join them into one.")
            schemas[table.role] = {"columns": table.schema, "first": x.size(1)}
            ids = table.ids
            x = pad(x, (0, table.x.size(1), 0, len(ids) - len(x)))
            _write_rows(x, table, schemas)
    return x if schemas else None, schemas, ids


def _without_needless_times(labels: Labels, events: Events) -> Labels:
    """Drop the times if each node has one label, mostly from before its first event.

    They then say when a row was made. Learning from the events before them would teach nothing.
    """
    if labels.t is None or len(labels.nodes.unique()) < len(labels.nodes):
        return labels
    ends = torch.cat([events.src, events.dst])
    since = reduce_by(ends, events.t.double().repeat(2), len(labels.ids), "amin", torch.inf)
    first = since[labels.nodes]
    if 2 * (first < labels.t).sum() > first.isfinite().sum():
        return labels
    return replace(labels, t=None, schema=labels.schema | {"time": None})


def _refuse_distant_times(labels: Labels, events: Events) -> None:
    """Raise if the newest label is as far from all events as another unit or a wrong year is."""
    if labels.t is None or not len(labels.t) or not len(events):
        return
    start, end = events.t[[0, -1]].tolist()
    # A twentieth of a Unix time, in whatever unit, is over two years.
    margin = max(10 * (end - start), abs(end) / 20)
    if margin and not start - margin <= (newest := labels.t.max().item()) <= end + margin:
        name = labels.ids.decode(labels.nodes[labels.t.argmax()])[0]
        raise DataError(
            f"The newest label, of {name!r}, is at time {newest}, but the events run from {start} "
            f"to {end}. Correct the time or its unit, or pass allow_time_jump=True "
            "(--allow-time-jump)."
        )


def _local_zone(layout: Layout) -> str | None:
    """The zone of the dates that name none."""
    return None if layout.get("timezone") == STATED else layout.get("timezone")


def _read_times(t: Any, layout: Layout) -> Tensor:
    """One time or many, as numbers, dates or text, in the form that `read_events` gives."""
    listed = np.atleast_1d(t.cpu() if isinstance(t, Tensor) else t)
    if listed.dtype.kind in "iuf":
        return torch.tensor(listed)
    text = pa.chunked_array([list(map(str, listed))])
    times = parse_times(text, ReadOptions(timezone=_local_zone(layout)), None)
    for wrong in listed[~times.valid][:1]:
        raise DataError(f"{str(wrong)!r} is not a time. Write a number, or a date as 2024-12-31.")
    return torch.tensor(times.values)


def _write_rows(x: Tensor, table: Attributes, schemas: Schemas) -> bool:
    """Put `table` into its columns of `x`, and say whether that changed anything."""
    first = schemas[table.role]["first"]
    block = x[:, first : first + table.x.size(1)]
    nodes = table.nodes.to(x.device)
    rows = table.x.to(x)
    changed = not torch.equal(block[nodes], rows)
    block[nodes] = rows
    return changed


def _by_role(attributes: AttributeTables) -> Mapping[Role | None, Source]:
    given = attributes if isinstance(attributes, Mapping) else {None: attributes}
    return {role: source for role, source in given.items() if source is not None}


def _without_label(read: Callable[..., Attributes], labels: Labels) -> Attributes | None:
    """The attributes without any column that is the label itself, as when one table holds both."""
    table = read()
    given = pd.Series(labels.labels, index=labels.nodes.numpy())
    given = given[given.index.isin(table.frame.index)]
    rows = table.frame.loc[given.index]
    copies = [name for name in rows if len(rows) and _spells(rows[name], given)]
    if not copies:
        return table
    warnings.warn(f"The attribute {copies[0]!r} is the label, so it is left out.", stacklevel=4)
    copied = set(map(str, copies))
    others = [part["column"] for part in table.schema if str(part["column"]) not in copied]
    return read(role=table.role, columns=others) if others else None


def _spells(cells: pd.Series, labels: pd.Series) -> bool:
    if pd.api.types.is_numeric_dtype(cells):
        return bool((cells.to_numpy() == pd.to_numeric(labels, errors="coerce").to_numpy()).all())

    def letters(text: Any) -> list[str]:  # The reader splits a cell into lower-case parts.
        return sorted(filter(str.isalnum, "".join(text or ()).lower()))

    return all(letters(cell) == letters(label) for cell, label in zip(cells, labels, strict=True))
