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


def _columns(text: str | None) -> list[str] | None:
    names = listed("" if text and text.lower() == "none" else text)
    return names and list(filter(None, names))


def _separator(text: str | None) -> str | None:
    return "\t" if text in ("tab", "\\t") else text


_BY_NAME = "by name, or by position from 0"
_flag = partial(flag, rich_help_panel="Reading a file")
TABLE = Flags(
    src=_flag(str, f"The source column, {_BY_NAME}."),
    dst=_flag(str, f"The destination column, {_BY_NAME}."),
    time=_flag(str, f"The time column, {_BY_NAME}; or year,month,day columns."),
    features=_flag(str, "The feature columns, with commas between, or 'none'.", callback=_columns),
    weight=_flag(str, f"A column of event weights, such as ratings, {_BY_NAME}."),
    edge_type=_flag(str, "A column of types, such as view and buy, or 'none'.", callback=_columns),
    split=_flag(str, "An end whose cells list several ids; or 'none'.", callback=_columns),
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


def is_table(data: str) -> bool:
    """Whether DATA is a file or a folder of the user's own, and no data set."""
    from tgplug.datasets import catalog
    from tgplug.datasets.tgb import EDGE_LISTS

    path = Path(data).expanduser()
    # A folder that merely shares a data set's name does not hide it.
    if not path.is_file() and (catalog.is_link_set(data.lower()) or any(path.glob(EDGE_LISTS))):
        return False
    if path.exists() or ".xlsx#" in data:
        return True
    cause = "is a data set of classes" if data.lower() in catalog.CLASS_SETS else "does not exist"
    raise DataError(f"{data} {cause}. Give a table, or one of {', '.join(catalog.LINK_SETS)}.")


def load_links(data: str, options: Given) -> "LinkDataset":
    """The link data set that DATA stands for: a table, a name, or a folder in TGB's layout."""
    from tgplug.datasets import LinkDataset, load, load_tgb
    from tgplug.datasets.tgb import EDGE_LISTS

    path = Path(data).expanduser()
    if is_table(data):
        read = read_file(path, options)
        name = path.name.partition(".")[0] or path.name
        return LinkDataset(name=name, events=read.events, ids=read.ids, read_options=read.options)
    # The encoding is also that of the tables of attributes.
    if flags := ", ".join(f"--{one.replace('_', '-')}" for one in options if one != "encoding"):
        raise SettingError(f"{data} has a fixed layout, so leave out {flags}.")
    dataset: Any = load_tgb(path) if any(path.glob(EDGE_LISTS)) else load(data.lower())
    return replace(dataset, read_options={**dataset.read_options, **options})
