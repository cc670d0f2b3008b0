"""The `tgplug` command. Each command imports torch only when it runs, so that help is quick."""

import io
import sys
from typing import Annotated

import typer

from tgplug import __version__
from tgplug.cli import classify, continual, deploy, inspect, measure, operate
from tgplug.cli.command import add_commands
from tgplug.cli.terminal import printable
from tgplug.errors import TgplugError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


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
    """Keep a temporal graph model accurate after deployment."""


add_commands(app, measure.online, continual.continual, measure.links, measure.tgb, inspect.inspect)
add_commands(app, deploy.fit, deploy.update, deploy.observe, deploy.retire, deploy.restore)
add_commands(app, deploy.recommend, deploy.recommend_for, deploy.audience, deploy.explain)
add_commands(app, deploy.similar, deploy.embeddings)
add_commands(app, operate.status, operate.verify, operate.backup)
add_commands(app, operate.rollback, operate.configure, operate.refit, operate.forget)
_classify = typer.Typer(
    help="Classify nodes, and learn new classes as they come.", no_args_is_help=True
)
add_commands(_classify, classify.fit, classify.update, classify.predict)
app.add_typer(_classify, name="classify")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack the letters of an id.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tgplug")
    except (TgplugError, OSError) as error:
        lines = (printable(line) for line in str(error).split("\n"))
        print("Error:", "\n".join(lines), file=sys.stderr)
        sys.exit(2)
