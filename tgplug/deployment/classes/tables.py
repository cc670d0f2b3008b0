"""Reads the tables of labels and attributes that go with a table of events."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import pad

from tgplug.errors import DataError
from tgplug.graph import Events
from tgplug.graph.ragged import reduce_by
from tgplug.io import Attributes, IdMap, Labels, read_attributes, read_labels
from tgplug.io.id_map import Role
from tgplug.io.parse.cells import STATED, parse_times
from tgplug.io.parse.formats import Source
from tgplug.io.parse.keyed import beside
from tgplug.io.parse.table import Column, ReadOptions

AttributeTables = Source | Mapping[Role | None, Source] | None
Layout = Mapping[str, Any]
"""How the events were read. Their encoding and zone are those of the other tables too."""
Schemas = dict[str, Any]
"""By role: how its attributes are encoded (`columns`), and where in `x` they start (`first`)."""


def label_reader(layout: Layout, **options: Any) -> Callable[..., Labels]:
    """`read_labels` with `options` for a table that goes with events of that `layout`."""
    return partial(beside, layout, read_labels, timezone=_local_zone(layout), **options)


def first_attributes(
    labels: Labels, tables: AttributeTables, columns: Sequence[Column] | None, layout: Layout
) -> tuple[Tensor | None, Schemas, IdMap]:
    """Features [N, F] beside the first `labels` if there are any, their encoding, and all ids."""
    if not labels.labels:
        raise DataError("The table of labels holds no label. Fill in at least one.")
    ids = labels.ids
    schemas = Schemas()
    x = torch.zeros(len(ids), 0)
    for role, source in by_role(tables).items():
        read = partial(beside, layout, read_attributes, source, ids, role=role)
        if table := _without_label(partial(read, columns=columns), labels):
            if table.role in schemas:
                raise DataError(f"Two tables describe the {table.role}s. Join them into one.")
            schemas[table.role] = {"columns": table.schema, "first": x.size(1)}
            ids = table.ids
            x = pad(x, (0, table.x.size(1), 0, len(ids) - len(x)))
            write_rows(x, table, schemas)
    return x if schemas else None, schemas, ids


def later_attributes(
    ids: IdMap, attributes: AttributeTables, schemas: Schemas, layout: Layout
) -> Iterator[Attributes]:
    """Tables encoded as the first ones were, each with the ids of all so far."""
    for asked, source in by_role(attributes).items():
        role: Any = asked or (next(iter(schemas)) if len(schemas) == 1 else None)
        if role not in schemas:
            raise DataError(
                "Say whether these attributes are of sources or of destinations."
                if schemas and role is None
                else "The classifier was fitted without such attributes. Fit it again with them."
            )
        schema = schemas[role]["columns"]
        table = beside(layout, read_attributes, source, ids, role=role, schema=schema)
        ids = table.ids
        yield table


def without_needless_times(labels: Labels, events: Events) -> Labels:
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


def refuse_distant_times(labels: Labels, events: Events) -> None:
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


def read_times(t: Any, layout: Layout) -> Tensor:
    """One time or many, as numbers, dates or text, in the form that `read_events` gives."""
    listed = np.atleast_1d(t.cpu() if isinstance(t, Tensor) else t)
    if listed.dtype.kind in "iuf":
        return torch.tensor(listed)
    text = pa.chunked_array([list(map(str, listed))])
    times = parse_times(text, ReadOptions(timezone=_local_zone(layout)), None)
    for wrong in listed[~times.valid][:1]:
        raise DataError(f"{str(wrong)!r} is not a time. Write a number, or a date as 2024-12-31.")
    return torch.tensor(times.values)


def write_rows(x: Tensor, table: Attributes, schemas: Schemas) -> bool:
    """Put `table` into its columns of `x`, and say whether that changed anything."""
    first = schemas[table.role]["first"]
    block = x[:, first : first + table.x.size(1)]
    nodes = table.nodes.to(x.device)
    rows = table.x.to(x)
    changed = not torch.equal(block[nodes], rows)
    block[nodes] = rows
    return changed


def by_role(attributes: AttributeTables) -> Mapping[Role | None, Source]:
    tables = attributes if isinstance(attributes, Mapping) else {None: attributes}
    return {role: source for role, source in tables.items() if source is not None}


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
