"""Reads a deployment's tables, each later one as the first was read."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tgplug.deployment.time_jumps import refuse_time_jump
from tgplug.errors import SettingError
from tgplug.io import IdMap
from tgplug.io.events import Reading, read_table
from tgplug.io.parse.formats import Source
from tgplug.io.parse.table import ReadOptions

if TYPE_CHECKING:
    from tgplug.datasets import LinkDataset

READ_OPTIONS = {field.name for field in fields(ReadOptions)} - {"inherited"}


def read(
    source: Source,
    options: Mapping[str, Any],
    earlier: Mapping[str, Any] | None = None,
    ids: IdMap | None = None,
) -> Reading:
    """The events of `source`, read with `options` and, for the rest, with the `earlier` ones."""
    for name in options.keys() - READ_OPTIONS:
        raise SettingError(f"{name} is no option of read_events, nor of this call.")
    inherited = {name: value for name, value in (earlier or {}).items() if name not in options}
    reading = read_table(
        source, ReadOptions(**inherited, **options, inherited=tuple(inherited)), ids=ids
    )
    skipped = [f"Skipped {reading.skipped} broken row(s)."] if reading.skipped else []
    for text in (*skipped, *reading.warnings):
        warnings.warn(text, stacklevel=3)
    return reading


def read_first(
    source: "Source | LinkDataset", options: Mapping[str, Any], *, allow_time_jump: bool
) -> "LinkDataset":
    """The events that a deployment starts from."""
    from tgplug.datasets import LinkDataset

    if isinstance(source, LinkDataset):
        # The encoding is also that of the attributes and of later tables.
        if needless := ", ".join(name for name in options if name != "encoding"):
            raise SettingError(f"A LinkDataset is read already, so leave out {needless}.")
        return replace(source, read_options={**source.read_options, **options})
    found = read(source, options)
    if not allow_time_jump:
        refuse_time_jump(found)
    return LinkDataset(name="", events=found.events, ids=found.ids, read_options=found.options)


def file_name(source: Source | None) -> str | None:
    return Path(source).name if isinstance(source, str | os.PathLike) else None
