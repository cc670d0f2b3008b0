"""Options that several commands share, and the files that `--out` and `--plot` name."""

import io
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tgplug.cli.terminal import printable
from tgplug.errors import SettingError
from tgplug.storage.files import write_whole

if TYPE_CHECKING:
    import pandas as pd
    import torch
    from matplotlib.figure import Figure

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Seed = Annotated[int, typer.Option(help="Seed of every random draw.")]
Seeds = Annotated[
    int, typer.Option(min=1, help="Runs, from --seed up. Shows their mean and standard deviation.")
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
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
Plot = Annotated[
    Path | None, typer.Option(help="Also draw the result into this .png, .svg or .pdf file.")
]
SourceFeatures = Annotated[
    Path | None, typer.Option(help="A table of the sources' attributes, with their ids first.")
]
DestinationFeatures = Annotated[
    Path | None, typer.Option(help="A table of the destinations' attributes, with their ids first.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Do everything but save.")]
AllowTimeJump = Annotated[
    bool,
    typer.Option("--allow-time-jump", help="Accept a time that is far from all the others."),
]
AsWritten = Annotated[
    bool,
    typer.Option("--as-written", help="Accept a table that looks swapped, respelled or corrected."),
]

_SHORT_NUMBER = re.compile(r"0|[1-9][0-9]{0,10}")
_LOOKS_LIKE_A_VALUE = re.compile(
    r"(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-/ ]?\d", re.IGNORECASE
)


def parse_settings(given: Iterable[str]) -> dict[str, Any]:
    """`assignments`, all of which must be settings of a link model."""
    from tgplug.online.settings import NAMES

    settings = assignments(given)
    known = [name for name in (*NAMES, "keep") if name != "callbacks"]
    for name in (name for name in settings if name not in known):
        raise SettingError(f"There is no setting {name!r}. There are: {', '.join(known)}.")
    return settings


def assignments(given: Iterable[str]) -> dict[str, Any]:
    """From `NAME=VALUE`, where a value is a number, true, false, none or a word."""
    settings = {}
    for text in given:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (name and equals):
            raise SettingError(f"A setting is written NAME=VALUE, as in lr=0.001, not {text!r}.")
        settings[name.lower().replace("-", "_")] = _value(value)
    return settings


def _value(text: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False, "none": None, "null": None}.get(text.lower(), text)


def pick_device(name: str) -> "torch.device":
    import torch

    gpus = torch.cuda.device_count()
    known = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name == "auto":
        return torch.device("cuda" if gpus else "cpu")
    if name not in known:
        raise SettingError(f"--device {name} is not available. Use auto, {', '.join(known)}.")
    return torch.device(name)


def check_plot_path(path: Path) -> None:
    check_output("--plot", path, ".png", ".svg", ".pdf")


def check_output(flag: str, path: Path, *suffixes: str) -> None:
    """Refuse a path that cannot be written, before the work whose result it is to hold."""
    if path.suffix.lower() not in suffixes:
        *others, last = suffixes
        raise SettingError(f"{flag} {path} must end in {', '.join(others)} or {last}.")
    if not path.parent.is_dir() or path.is_dir():
        raise SettingError(f"{flag} {path} must name a file in a folder that exists.")


def save_plot(figure: "Figure", path: Path) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower())
    write_whole(path, image.getvalue())
    print(f"Wrote {printable(path)}.", file=sys.stderr)


def write_csv(path: Path, table: "pd.DataFrame") -> None:
    """Write `table` so that a spreadsheet neither runs nor converts a user's text."""
    names = table.select_dtypes(exclude="number")
    texts = {name: table[name].map(_text, na_action="ignore") for name in names}
    csv = table.assign(**texts).to_csv(index=False, lineterminator="\r\n")
    write_whole(path, csv.encode("utf-8-sig"))


def _text(name: str) -> str:
    """`name`, behind an apostrophe if a spreadsheet would run it, or read it as another value."""
    is_word = name[:1].isalpha() and not _LOOKS_LIKE_A_VALUE.match(name)
    return name if is_word or _SHORT_NUMBER.fullmatch(name) else f"'{name}"
