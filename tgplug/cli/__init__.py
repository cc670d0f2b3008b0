"""The `tgplug` command. Each command imports torch only when it runs, so that help is quick."""

import io
import sys
from typing import Annotated

import typer

from tgplug import __version__
from tgplug.cli import classes, deploy, inspect, measure, operate
from tgplug.cli.terminal import printable
from tgplug.errors import TgplugError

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


app.command()(measure.online)
app.command()(classes.continual)
app.command()(measure.links)
app.command()(measure.tgb)
app.command()(inspect.inspect)
app.command()(deploy.fit)
app.command()(deploy.update)
app.command()(deploy.observe)
app.command()(deploy.refit)
app.command()(deploy.retire)
app.command()(deploy.restore)
app.command()(deploy.recommend)
app.command()(deploy.similar)
app.command()(deploy.embeddings)
app.add_typer(classes.classify, name="classify")
app.command()(operate.status)
app.command()(operate.verify)
app.command()(operate.backup)
app.command()(operate.rollback)
app.command()(operate.configure)
app.command()(operate.forget)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack the letters of an id.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tgplug")
    except (TgplugError, OSError) as error:
        lines = (printable(line) for line in str(error).split("\n"))
        print("Error:", "\n".join(lines), file=sys.stderr)
        sys.exit(2)
