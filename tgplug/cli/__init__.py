"""The `tgplug` command. Each command imports torch only when it runs, so that help is quick."""

import sys

import typer

from tgplug.cli import continual, fit, inspect, online, recommend, tgb, update
from tgplug.cli.terminal import printable
from tgplug.errors import TgplugError

app = typer.Typer(
    help="Keep a temporal graph model accurate after deployment.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


app.command()(online.online)
app.command()(continual.continual)
app.command()(tgb.tgb)
app.command()(inspect.inspect)
app.command()(fit.fit)
app.command()(update.update)
app.command()(recommend.recommend)


def main() -> None:
    try:
        app(prog_name="tgplug")
    except (TgplugError, OSError) as error:
        lines = (printable(line) for line in str(error).split("\n"))
        print("Error:", "\n".join(lines), file=sys.stderr)
        sys.exit(2)
