"""The `tgplug` command, made of functions that print for people and return a result for programs.

Each imports torch only when it runs, so that help is quick.
"""

import inspect
import io
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from tgplug import __version__
from tgplug.cli import classes, deploy, measure
from tgplug.cli.options import Alarm, Flags, Result, flag
from tgplug.cli.output import printable, say
from tgplug.errors import TgplugError
from tgplug.storage.files import strict_json

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_VERSION = typer.Option("--version", help="Show the version.")


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, _VERSION] = False) -> None:
    """Keep a temporal graph model accurate after deployment."""
    if version:
        print(f"tgplug {__version__}")
        raise typer.Exit


def _add_commands(app: typer.Typer, *functions: Callable[..., Result]) -> None:
    for function in functions:
        app.command(function.__name__.replace("_", "-"), help=function.__doc__)(_command(function))


def _command(function: Callable[..., Result]) -> Callable[..., None]:
    """`function` with a parameter for each of its `Flags`, and with `--json`."""
    own = []
    groups = {}
    for parameter in inspect.signature(function).parameters.values():
        if isinstance(flags := parameter.annotation.__metadata__[0], Flags):
            groups[parameter.name] = flags
        else:
            own.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
    added = {name: kind for flags in groups.values() for name, kind in flags.items()}
    added["as_json"] = flag(bool, "Print the result as one JSON object.", "--json")

    def run(*, as_json: bool | None, **arguments: Any) -> None:
        for group, flags in groups.items():
            values = {name: arguments.pop(name) for name in flags}
            arguments[group] = {name: value for name, value in values.items() if value is not None}
        with warnings.catch_warnings(), redirect_stdout(None if as_json else sys.stdout):
            # The library's warnings become sentences, without a file and a line.
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda text, *_, **__: say(f"Warning: {text}", aside=True)
            result = function(**arguments)
        if as_json:
            tables = {k: v.to_dict("records") for k, v in result.items() if hasattr(v, "to_dict")}
            print(strict_json(result | tables))
        if isinstance(result, Alarm):
            raise typer.Exit(1)

    keyword = inspect.Parameter.KEYWORD_ONLY
    own += [inspect.Parameter(n, keyword, default=None, annotation=a) for n, a in added.items()]
    for option in (parameter.annotation.__metadata__[0] for parameter in own):
        if option.min is not None:  # Beside typer's "<int range>", a long flag is cut short.
            option.metavar = "N"
    run.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in own}
    return run


_add_commands(app, measure.online, classes.continual, measure.links, measure.tgb, measure.inspect)
_add_commands(app, deploy.fit, deploy.update, deploy.observe, deploy.retire, deploy.restore)
_add_commands(app, deploy.recommend, deploy.recommend_for, deploy.audience, deploy.explain)
_add_commands(app, deploy.similar, deploy.embeddings)
_add_commands(app, deploy.status, deploy.verify, deploy.backup)
_add_commands(app, deploy.rollback, deploy.configure, deploy.refit, deploy.forget)
_classify = typer.Typer(no_args_is_help=True)
_add_commands(_classify, classes.fit, classes.update, classes.predict)
app.add_typer(
    _classify, name="classify", help="Classify nodes, and learn new classes as they come."
)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack the letters of an id.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tgplug")
    except (TgplugError, OSError) as error:
        lines = (printable(line) for line in str(error).split("\n"))
        print("Error:", "\n".join(lines), file=sys.stderr)
        sys.exit(2)
