"""`tgplug configure` and `tgplug forget`: changes to a deployment other than new events."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tgplug.cli import options
from tgplug.cli.terminal import print_json, print_table
from tgplug.deployment.folder import Folder

if TYPE_CHECKING:
    from tgplug.deployment import ClassifierDeployment, Deployment


def configure(
    folder: options.Folder,
    settings: Annotated[
        list[str] | None,
        typer.Argument(help="NAME=VALUE, such as lr=0.0005, late=drop or keep=10."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Change settings for the updates to come, as a new version. Without any, show them."""
    if settings:
        from tgplug.deployment import Deployment

        run = _either_kind(folder)
        parse = options.parse_settings if isinstance(run, Deployment) else options.assignments
        found = run.configure(**parse(settings))
    else:
        found = Folder(folder).settings()
    if as_json:
        print_json(found)
    else:
        shown = {"keep": found["keep"], **found["settings"]}
        rows = [[name, str(value)] for name, value in shown.items()]
        print_table(f"Version {found['version']}", ["Setting", "Value"], rows)


def forget(
    folder: options.Folder,
    source: Annotated[
        list[str] | None, typer.Option(help="A source's id. May be repeated.")
    ] = None,
    destination: Annotated[
        list[str] | None, typer.Option(help="A destination's id. May be repeated.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Erase nodes' events, ids, attributes, labels and embeddings from every kept version."""
    result = _either_kind(folder).forget(sources=source or (), destinations=destination or ())
    if as_json:
        print_json(result)
    else:
        print(f"Erased {result['removed']:,} events; the history holds {result['events']:,}.")


def _either_kind(folder: Path) -> "Deployment | ClassifierDeployment":
    from tgplug.deployment import ClassifierDeployment, Deployment

    classifies = Folder(folder).store.manifest().kind == ClassifierDeployment.KIND
    return (ClassifierDeployment if classifies else Deployment)(folder)
