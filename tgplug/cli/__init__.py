"""The `tgplug` command. Each command imports torch only when it runs, so that help is quick."""

import io
import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from tgplug import __version__
from tgplug.cli import (
    classify,
    continual,
    fit,
    inspect,
    links,
    maintain,
    online,
    recommend,
    status,
    tgb,
    update,
)
from tgplug.cli.terminal import printable
from tgplug.errors import TgplugError

if TYPE_CHECKING:
    import torch

    from tgplug.online import OnlineMetaWrapper

__all__ = ["load_fitted"]

app = typer.Typer(
    help="Keep a temporal graph model accurate after deployment.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tgplug {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


app.command()(online.online)
app.command()(continual.continual)
app.command()(links.links)
app.command()(tgb.tgb)
app.command()(inspect.inspect)
app.command()(fit.fit)
app.command()(update.update)
app.command()(recommend.recommend)
app.command()(recommend.similar)
app.command()(recommend.embeddings)
app.add_typer(classify.app, name="classify")
app.command()(status.status)
app.command()(status.rollback)
app.command()(maintain.configure)
app.command()(maintain.forget)


def load_fitted(
    folder: str | os.PathLike[str], *, device: "str | torch.device" = "cpu"
) -> "OnlineMetaWrapper":
    """Open a folder that `tgplug fit` made, with its model rebuilt and its id map as `.ids`."""
    from tgplug.deployment.links.builder import Builder
    from tgplug.deployment.links.deployment import Deployment

    return Deployment(folder, Builder(device=device)).load_wrapper()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack the letters of an id.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tgplug")
    except (TgplugError, OSError) as error:
        lines = (printable(line) for line in str(error).split("\n"))
        print("Error:", "\n".join(lines), file=sys.stderr)
        sys.exit(2)
