"""The reader's flags, defined once for every command that takes DATA."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tgplug.cli.terminal import printable
from tgplug.errors import DataError, SettingError

if TYPE_CHECKING:
    from tgplug.datasets import LinkDataset
    from tgplug.io.events import Reading

TableOptions = Mapping[str, Any]
"""The flags that were given, as options of `read_events`."""

_BY_NAME = "by name, or by position from 0"
_FLAGS: dict[str, tuple[type, str, str]] = {
    "src": (str, "--src", f"The source column, {_BY_NAME}."),
    "dst": (str, "--dst", f"The destination column, {_BY_NAME}."),
    "time": (str, "--time", f"The time column, {_BY_NAME}; or year,month,day columns."),
    "features": (str, "--features", "The feature columns, separated by commas, or 'none'."),
    "weight": (str, "--weight", f"A column of event weights, such as ratings, {_BY_NAME}."),
    "bipartite": (
        bool,
        "--bipartite/--no-bipartite",
        "Whether sources and destinations have separate ids.",
    ),
    "time_format": (str, "--time-format", "number, date, or a pattern such as '%d.%m.%Y %H:%M'."),
    "dayfirst": (bool, "--dayfirst/--monthfirst", "Whether 01/02/2024 is in February."),
    "timezone": (str, "--timezone", "The zone of dates that name none, such as Europe/Berlin."),
    "decimal": (str, "--decimal", "The decimal mark: '.' or ','."),
    "separator": (str, "--separator", "The text between cells, or 'tab'."),
    "header": (bool, "--header/--no-header", "Whether the table has a row of names."),
    "encoding": (str, "--encoding", "The encoding of all the tables, such as cp1252."),
    "placeholders": (str, "--placeholders", "drop or keep the rows of an id such as 'guest'."),
    "skip_bad_rows": (bool, "--skip-bad-rows", "Leave out broken rows and count them."),
}


def with_table_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` the reader's flags, which reach it as its parameter `table: TableOptions`."""
    own = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in own if p.name != "table"]
    for name, (kind, flag, text) in _FLAGS.items():
        option = typer.Option(flag, help=text, rich_help_panel="Reading a file", show_default=False)
        annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
        parameters.append(
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
            )
        )

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        flags = {name: arguments.pop(name, None) for name in _FLAGS}
        table = {name: value for name, value in flags.items() if value is not None}
        if "features" in table:
            listed = "" if table["features"].lower() == "none" else table["features"]
            table["features"] = [name.strip() for name in listed.split(",") if name.strip()]
        if table.get("separator") in ("tab", "\\t"):
            table["separator"] = "\t"
        command(**arguments, table=table)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def read_file(file: str | Path, options: TableOptions) -> "Reading":
    """Read a table, and say on standard error what was guessed and how many rows were skipped."""
    from tgplug.io.events import read_table
    from tgplug.io.parse.table import ReadOptions

    reading = read_table(file, ReadOptions(**options))
    for doubt in reading.warnings:
        print(f"Warning: {printable(file)}: {printable(doubt)}", file=sys.stderr)
    if reading.skipped:
        print(f"Skipped {reading.skipped} broken row(s) of {printable(file)}.", file=sys.stderr)
    return reading


def load_links(data: str, options: TableOptions) -> "LinkDataset":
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
    if flags := ", ".join(_FLAGS[option][1] for option in options if option != "encoding"):
        raise SettingError(f"{data} has a fixed layout, so leave out {flags}.")
    # A folder that merely shares a data set's name does not hide it.
    dataset: Any = load(name) if named and not any(path.glob(EDGE_LISTS)) else load_tgb(path)
    return replace(dataset, read_options={**dataset.read_options, **options})
