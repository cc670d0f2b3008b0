"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tgplug.errors import SettingError

if TYPE_CHECKING:
    import torch

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Seed = Annotated[int, typer.Option(help="Seed of every random draw.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Plot = Annotated[
    Path | None, typer.Option(help="Also draw the result into this .png, .svg or .pdf file.")
]


def pick_device(name: str) -> "torch.device":
    import torch

    gpus = torch.cuda.device_count()
    known = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name == "auto":
        return torch.device("cuda" if gpus else "cpu")
    if name not in known:
        raise SettingError(f"--device {name} is not available. Use auto, {', '.join(known)}.")
    return torch.device(name)
