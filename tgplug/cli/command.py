"""Turns a function into a command. It prints for people, and returns its result for programs."""

import inspect
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from tgplug.cli.terminal import plain_warnings
from tgplug.deployment.folder import without_nan

Result = dict[str, Any]
Given = dict[str, Any]
"""Those of some `Flags` that were given, so that the others keep the library's defaults."""


class Flags(dict[str, Any]):
    """Flags by name, which a command gets together in a parameter `Annotated[Given, Flags]`."""


class Alarm(Result):
    """A result after which the command exits with 1."""


def flag(kind: Any, text: str, *names: str, **more: Any) -> Any:
    return Annotated[kind | None, typer.Option(*names, help=text, show_default=False, **more)]


def add_commands(app: typer.Typer, *functions: Callable[..., Result]) -> None:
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
        with plain_warnings(), redirect_stdout(None if as_json else sys.stdout):
            result = function(**arguments)
        if as_json:
            tables = {k: v.to_dict("records") for k, v in result.items() if hasattr(v, "to_dict")}
            print(json.dumps(without_nan(result | tables), allow_nan=False))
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
