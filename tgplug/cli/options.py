"""The options that several commands share, and how their values are read."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import tgplug
from tgplug._defaults import EPOCHS
from tgplug.cli.output import FORMATS
from tgplug.errors import DataError, SettingError

Result = dict[str, Any]
Given = dict[str, Any]
"""Those of some `Flags` that were given, so that the others keep the library's defaults."""


class Flags(dict[str, Any]):
    """Flags by name, which a command gets together in a parameter `Annotated[Given, Flags]`."""


class Alarm(Result):
    """A result after which the command exits with 1."""


def flag(kind: Any, text: str, *names: str, **more: Any) -> Any:
    return Annotated[kind | None, typer.Option(*names, help=text, show_default=False, **more)]


def _available_device(name: str | None) -> str:
    import torch

    gpus = torch.cuda.device_count()
    known = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name is None or name == "auto":
        return "cuda" if gpus else "cpu"
    if name not in known:
        raise SettingError(f"--device {name} is not available. Use auto, {', '.join(known)}.")
    return name


def output(name: str, text: str, *suffixes: str) -> Any:
    """An option for a file, which is refused before the work if it cannot be written."""

    def checked(path: Path | None) -> Path | None:
        if path is not None and path.suffix.lower() not in suffixes:
            raise SettingError(f"{name} {path} must end in {endings}.")
        if path is not None and not (path.is_file() if path.exists() else path.parent.is_dir()):
            raise SettingError(f"{name} {path} must name a file in a folder that exists.")
        return path

    endings = f"{', '.join(suffixes[:-1])} or {suffixes[-1]}"
    return typer.Option(name, help=f"{text} into this {endings} file.", callback=checked)


def listed(names: str | None) -> list[str] | None:
    return None if names is None else [name.strip() for name in names.split(",")]


def _columns(text: str | None) -> list[str] | None:
    names = listed("" if text and text.lower() == "none" else text)
    return names and list(filter(None, names))


Seeds = Annotated[
    int, typer.Option(min=1, help="Runs, from --seed up. Shows their mean and standard deviation.")
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.", callback=_available_device)]
Data = Annotated[
    str, typer.Argument(help="A table of events, a data set's name or a folder in TGB's layout.")
]
Folder = Annotated[Path, typer.Argument(help="The folder that a `fit` made.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="Any other setting. May be repeated."),
]
LABEL_TABLE = typer.Option(help="A table with ids in its first column, and their labels.")
Plot = Annotated[Path | None, output("--plot", "Also draw the result", ".png", ".svg", ".pdf")]
ROWS = output("--out", "Write the rows", *FORMATS)
Rows = Annotated[Path | None, ROWS]

BUILDING = Flags(
    model=flag(str, "attentive (the default), tgat, tgn, edgebank, recency or popularity."),
    prior=flag(bool, "Add RecencyPrior to a learned model. On, unless --model is given."),
    epochs=flag(int, f"Passes of offline training ({EPOCHS}).", min=0),
)
PERIODS = Flags(
    periods=flag(int, "Parts of equal size to cut the events into.", min=1),
    period=flag(str, "Their length by the calendar instead, such as 6h, 1d or 1w."),
)
FITTING = Flags(
    keep=flag(int, "Versions to keep, for rollback. At first 5.", min=1),
    overwrite=flag(bool, "Follow the model in --out. It can be undone.", "--overwrite"),
    allow_time_jump=flag(bool, "Accept a time that is far from the others.", "--allow-time-jump"),
    seed=flag(int, "Seed of every random draw. At first 0."),
)
INTAKE = Flags(
    replace=flag(bool, "Replace all events in the table's span of time.", "--replace"),
    allow_time_jump=FITTING["allow_time_jump"],
    as_written=flag(bool, "Accept what looks swapped, respelled or corrected.", "--as-written"),
    dry_run=flag(bool, "Do everything but save.", "--dry-run"),
)
_attributes = partial(flag, Path, rich_help_panel="Attributes")
FEATURES = Flags(
    source_features=_attributes("A table of the sources' attributes, with their ids first."),
    destination_features=_attributes("The same for destinations."),
)
LABELS = Flags(
    label=flag(str, "The labels' column, if it is not the second."),
    unlabelled=flag(str, "Words that mean no label, such as NA,none; or ''.", callback=listed),
)
AttributeColumns = flag(str, "The attributes to use, with commas between.", callback=listed)
Described = Annotated[
    Given, Flags(FEATURES, attributes=_attributes("The same for whichever kind its ids are."))
]
_TABS = {"tab": "\t", "\\t": "\t"}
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
    separator=_flag(str, "Between cells; or 'tab'.", callback=lambda text: _TABS.get(text, text)),
    header=_flag(bool, "Whether the table has a row of names."),
    encoding=_flag(str, "The encoding of all the tables, such as cp1252."),
    placeholders=_flag(str, "drop or keep the rows of an id such as 'guest'."),
    skip_bad_rows=_flag(bool, "Leave out broken rows and count them.", "--skip-bad-rows"),
)
Table = Annotated[Given, TABLE]
"""The flags that were given, as options of `read_events`."""


def with_periods(given: Given) -> Given:
    """`given`, with the one option that the library has for the two flags of `PERIODS`."""
    if "period" in given and "periods" in given:
        raise SettingError("Give --period or --periods, not both.")
    return {"periods" if name == "period" else name: value for name, value in given.items()}


def link_settings(given: Iterable[str]) -> dict[str, Any]:
    from tgplug.online.settings import NAMES

    return assignments(given, [name for name in (*NAMES, "keep") if name != "callbacks"])


def strategy_settings(given: Iterable[str], strategies: Iterable[str]) -> dict[str, Any]:
    from tgplug.continual.strategies import setting_names

    return assignments(given, sorted({name for one in strategies for name in setting_names(one)}))


def assignments(given: Iterable[str], known: list[str] | None = None) -> dict[str, Any]:
    """From `NAME=VALUE`, where a value is a number, true, false, none or a word."""
    settings = {}
    for text in given:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (name and equals):
            raise SettingError(f"A setting is written NAME=VALUE, as in lr=0.001, not {text!r}.")
        name = name.lower().replace("-", "_")
        if known is not None and name not in known:
            raise SettingError(f"There is no setting {name!r}. There are: {', '.join(known)}.")
        settings[name] = _value(value)
    return settings


def _value(text: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False, "none": None, "null": None}.get(text.lower(), text)


def by_role(described: Given) -> dict[Any, Path]:
    roles = {"attributes": None, "source_features": "source", "destination_features": "destination"}
    return {role: described[name] for name, role in roles.items() if name in described}


def read_file(file: str | Path, options: Given) -> "tgplug.io.events.Reading":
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


def load_links(data: str, options: Given) -> "tgplug.datasets.LinkDataset":
    """The link data set that DATA stands for: a table, a name, or a folder in TGB's layout."""
    from tgplug.datasets import LinkDataset, load, load_tgb, tgb

    path = Path(data).expanduser()
    if is_table(data):
        read = read_file(path, options)
        name = path.name.partition(".")[0] or path.name
        return LinkDataset(name=name, events=read.events, ids=read.ids, read_options=read.options)
    # The encoding is also that of the tables of attributes.
    if flags := ", ".join(f"--{one.replace('_', '-')}" for one in options if one != "encoding"):
        raise SettingError(f"{data} has a fixed layout, so leave out {flags}.")
    dataset: Any = load_tgb(path) if any(path.glob(tgb.EDGE_LISTS)) else load(data.lower())
    return replace(dataset, read_options={**dataset.read_options, **options})
