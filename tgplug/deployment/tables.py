"""Reads a deployment's tables, each later one as the first was, and refuses what is not meant."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tgplug.deployment import id_checks
from tgplug.deployment.admission import Rules
from tgplug.deployment.ids import Deployed, ids_of
from tgplug.deployment.time_jumps import refuse_time_jump
from tgplug.errors import DataError, SettingError
from tgplug.graph import Events
from tgplug.io import IdMap
from tgplug.io.events import Reading, read_table
from tgplug.io.id_map import ROLES
from tgplug.io.parse.cells import STATED
from tgplug.io.parse.formats import Source
from tgplug.io.parse.table import READ_OPTIONS, ReadOptions
from tgplug.storage.manifest import Version

if TYPE_CHECKING:
    from tgplug.datasets import LinkDataset


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of `read_events`, and the others."""
    own = {name: value for name, value in options.items() if name in READ_OPTIONS}
    return own, {name: value for name, value in options.items() if name not in own}


def read_first(
    source: "Source | LinkDataset",
    options: Mapping[str, Any],
    earlier: Version,
    *,
    allow_time_jump: bool,
) -> "LinkDataset":
    """The events that a deployment starts from, without the ids that `earlier` had forgotten."""
    from tgplug.datasets import LinkDataset

    if isinstance(source, LinkDataset):
        # The encoding is also that of the attributes and of later tables.
        if needless := ", ".join(name for name in options if name != "encoding"):
            raise SettingError(f"A LinkDataset is read already, so leave out {needless}.")
        data = replace(source, read_options={**source.read_options, **options})
    else:
        found = _read(source, options, {}, None)
        if not allow_time_jump:
            refuse_time_jump(found)
        ids, bipartite = _id_spaces(found)
        layout = found.options | {"bipartite": bipartite}
        data = LinkDataset(name="", events=found.events, ids=ids, read_options=layout)
    return _without(data, earlier.forgotten) if earlier.forgotten else data


def read_later(
    source: Source, options: Mapping[str, Any], state: Deployed, history: Events, rules: Rules
) -> Reading:
    """The events of `source`, read with `options` and, for the rest, as the earlier ones were."""
    earlier = state.notes["read_options"]
    ids = ids_of(state)
    reading = _read(source, options, earlier, ids)
    if not len(reading.events.t):
        return reading
    if not rules.allow_time_jump:
        refuse_time_jump(reading, history.t.cpu())
    if not rules.as_written:
        table = _ends(reading.events)
        past = _ends(history)
        id_checks.refuse_swap(reading.ids, table, past)
        id_checks.refuse_other_spelling(reading.ids, table, len(ids))
        if not ids.bipartite and {**earlier, **options}.get("bipartite", False) is None:
            id_checks.refuse_change_of_sides(reading.ids, table, past)
    # These answers hold for the tables to come.
    for name, answer in (("timezone", STATED), ("placeholders", "keep"), ("split", [])):
        if earlier.get(name) is None and reading.options[name] == answer:
            earlier[name] = answer
    return reading


def file_name(source: Source | None) -> str | None:
    return Path(source).name if isinstance(source, str | os.PathLike) else None


def _read(
    source: Source, options: Mapping[str, Any], earlier: Mapping[str, Any], ids: IdMap | None
) -> Reading:
    for name in options.keys() - READ_OPTIONS:
        raise SettingError(f"{name} is no option of read_events, nor of this call.")
    inherited = {name: value for name, value in earlier.items() if name not in options}
    reading = read_table(
        source, ReadOptions(**inherited, **options, inherited=tuple(inherited)), ids=ids
    )
    if reading.unsettled:
        raise DataError("\n".join(reading.unsettled))
    reading.warn(stacklevel=4)
    return reading


def _id_spaces(reading: Reading) -> tuple[IdMap, bool | None]:
    """The ids, and whether the ends are known to be separate. Until then it is None."""
    ids = reading.ids
    if not reading.guessed_shared:
        return ids, ids.bipartite
    ends = _ends(reading.events)
    # Two lists of numbers that have not met yet will, as one of them grows.
    if id_checks.keep_to_their_sides(ends) and all(map(str.isdecimal, ids.numbers("source"))):
        return ids.separated(ends["destination"]), True
    return ids, None


def _without(data: "LinkDataset", forgotten: Collection[str]) -> "LinkDataset":
    ids = data.ids.barring(forgotten)
    barred = [ids.nodes(role)[ids.bars(ids.decode(ids.nodes(role)), role)] for role in ROLES]
    nodes = torch.from_numpy(np.concatenate(barred))
    events = data.events[~(torch.isin(data.events.src, nodes) | torch.isin(data.events.dst, nodes))]
    x = None if data.x is None else data.x.index_fill(0, nodes, 0)
    return replace(data, events=events, ids=ids.without(nodes), x=x)


def _ends(events: Any) -> id_checks.Ends:
    return {"source": events.src.cpu().numpy(), "destination": events.dst.cpu().numpy()}
