"""The reader's flags, defined once for every command that takes DATA."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tgplug.cli.command import Flags, Given, flag
from tgplug.cli.options import listed
from tgplug.errors import DataError, SettingError

if TYPE_CHECKING:
    from tgplug.datasets import LinkDataset
    from tgplug.io.events import Reading


def _features(text: str | None) -> list[str] | None:
    names = listed("" if text and text.lower() == "none" else text)
    return names and list(filter(None, names))


def _column(text: str | None) -> str | list[str] | None:
    return [] if text == "none" else text


def _separator(text: str | None) -> str | None:
    return "\t" if text in ("tab", "\\t") else text


_BY_NAME = "by name, or by position from 0"
_flag = partial(flag, rich_help_panel="Reading a file")
TABLE = Flags(
    src=_flag(str, f"The source column, {_BY_NAME}."),
    dst=_flag(str, f"The destination column, {_BY_NAME}."),
    time=_flag(str, f"The time column, {_BY_NAME}; or year,month,day columns."),
    features=_flag(str, "The feature columns, with commas between, or 'none'.", callback=_features),
    weight=_flag(str, f"A column of event weights, such as ratings, {_BY_NAME}."),
    edge_type=_flag(str, "A column of types, such as view and buy; or 'none'.", callback=_column),
    bipartite=_flag(bool, "Whether sources and destinations have separate ids."),
    time_format=_flag(str, "number, date, or a pattern such as '%d.%m.%Y %H:%M'."),
    dayfirst=_flag(bool, "Whether 01/02/2024 is in February.", "--dayfirst/--monthfirst"),
    timezone=_flag(str, "The zone of dates that name none, such as Europe/Berlin."),
    decimal=_flag(str, "The decimal mark: '.' or ','."),
    separator=_flag(str, "The text between cells, or 'tab'.", callback=_separator),
    header=_flag(bool, "Whether the table has a row of names."),
    encoding=_flag(str, "The encoding of all the tables, such as cp1252."),
    placeholders=_flag(str, "drop or keep the rows of an id such as 'guest'."),
    skip_bad_rows=_flag(bool, "Leave out broken rows and count them.", "--skip-bad-rows"),
)
Table = Annotated[Given, TABLE]
"""The flags that were given, as options of `read_events`."""


def read_file(file: str | Path, options: Given) -> "Reading":
    from tgplug.io.events import read_table
    from tgplug.io.parse.table import ReadOptions

    reading = read_table(file, ReadOptions(**options))
    reading.warn(stacklevel=1)
    return reading


def load_links(data: str, options: Given) -> "LinkDataset":
    """The link data set that DATA stands for: a file, a name, or a folder in TGB's layout."""
    from tgplug.datasets import LinkDataset, catalog, load, load_tgb
    from tgplug.datasets.tgb.folder import EDGE_LISTS

    path = Path(data).expanduser()
    name = data.lower()
    if path.exists() and not path.is_dir():
        reading = read_file(path, options)
        return LinkDataset(
            name=path.name.partition(".")[0] or path.name,
            events=reading.events,
            ids=reading.ids,
            read_options=reading.options,
        )
    named = catalog.is_link_set(name)
    if not named and not path.is_dir():
        cause = "is a data set of classes" if name in catalog.CLASS_SETS else "does not exist"
        raise DataError(
            f"{data} {cause}. Give a file of events, a folder in TGB's layout, or one of "
            f"{', '.join(catalog.LINK_SETS)}."
        )
    # The encoding is also that of the tables of attributes.
    if flags := ", ".join(f"--{one.replace('_', '-')}" for one in options if one != "encoding"):
        raise SettingError(f"{data} has a fixed layout, so leave out {flags}.")
    # A folder that merely shares a data set's name does not hide it.
    dataset: Any = load(name) if named and not any(path.glob(EDGE_LISTS)) else load_tgb(path)
    return replace(dataset, read_options={**dataset.read_options, **options})
