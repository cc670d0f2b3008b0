"""Options that several commands share, and the files that `--out` and `--plot` name."""

import io
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tgplug.cli.command import Flags, Given, flag
from tgplug.cli.terminal import say
from tgplug.cli.write import FORMATS
from tgplug.errors import SettingError
from tgplug.storage.files import write_whole

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
        if path is not None and (not path.parent.is_dir() or path.is_dir()):
            raise SettingError(f"{name} {path} must name a file in a folder that exists.")
        return path

    endings = f"{', '.join(suffixes[:-1])} or {suffixes[-1]}"
    return typer.Option(name, help=f"{text} into this {endings} file.", callback=checked)


def listed(names: str | None) -> list[str] | None:
    return None if names is None else [name.strip() for name in names.split(",")]


Seed = Annotated[int, typer.Option(help="Seed of every random draw.")]
Seeds = Annotated[
    int, typer.Option(min=1, help="Runs, from --seed up. Shows their mean and standard deviation.")
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.", callback=_available_device)]
Data = Annotated[
    str, typer.Argument(help="A table of events, a data set's name or a folder in TGB's layout.")
]
Folder = Annotated[Path, typer.Argument(help="The folder that a `fit` made.")]
Model = Annotated[
    str | None,
    typer.Option(help="attentive (the default), tgat, tgn, edgebank, recency or popularity."),
]
Prior = Annotated[
    bool | None,
    typer.Option(
        "--prior/--no-prior",
        help="Add RecencyPrior to a learned model. On, unless --model is given.",
        show_default=False,
    ),
]
Epochs = Annotated[int, typer.Option(min=0, help="Passes of offline training.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="Any other setting. May be repeated."),
]
LABEL_TABLE = typer.Option(help="A table with ids in its first column, and their labels.")
Plot = Annotated[Path | None, output("--plot", "Also draw the result", ".png", ".svg", ".pdf")]
ROWS = output("--out", "Write the rows", *FORMATS)
Rows = Annotated[Path | None, ROWS]

PERIODS = Flags(
    periods=flag(int, "Parts of equal size to cut the events into.", min=1),
    period=flag(str, "Their length by the calendar instead, such as 6h, 1d or 1w."),
)
FITTING = Flags(
    keep=flag(int, "Versions to keep, for rollback. At first 5.", min=1),
    overwrite=flag(
        bool, "Follow the model in --out, as a version that can be undone.", "--overwrite"
    ),
    allow_time_jump=flag(bool, "Accept a time that is far from the others.", "--allow-time-jump"),
    seed=flag(int, "Seed of every random draw. At first 0."),
)
INTAKE = Flags(
    replace=flag(bool, "Replace all events in the table's span of time.", "--replace"),
    allow_time_jump=FITTING["allow_time_jump"],
    as_written=flag(
        bool, "Accept a table that looks swapped, respelled or corrected.", "--as-written"
    ),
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


def save_plot(figure: "Figure", path: Path) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower())
    write_whole(path, image.getvalue())
    say(f"Wrote {path}.", aside=True)
