"""`tgplug fit`: train a model to deploy."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tgplug._defaults import EPOCHS, KEEP
from tgplug.cli import options
from tgplug.cli.table_options import TableOptions, load_links, with_table_options
from tgplug.cli.terminal import plain_warnings, print_json, printable, progress_bars


@with_table_options
def fit(
    data: options.Data,
    out: Annotated[Path, typer.Option(help="The folder to keep the model in.")],
    table: TableOptions,
    model: options.Model = None,
    prior: options.Prior = None,
    source_features: options.SourceFeatures = None,
    destination_features: options.DestinationFeatures = None,
    periods: Annotated[
        int | None,
        typer.Option(min=1, help="Parts to cut DATA into (30), each about the size of an update."),
    ] = None,
    epochs: options.Epochs = EPOCHS,
    preset: Annotated[
        str | None,
        typer.Option("--preset", "--strategy", help="A named way to update, such as roland."),
    ] = None,
    advance: Annotated[
        str | None, typer.Option(help="Train on a whole period at a time, or event by event.")
    ] = None,
    max_history: Annotated[
        int | None, typer.Option(min=1, help="Keep only about this many of the newest events.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", help="NAME=VALUE of any other setting, such as fit_lr=0.001."),
    ] = None,
    keep: Annotated[int, typer.Option(min=1, help="Versions to keep, for rollback.")] = KEEP,
    allow_time_jump: options.AllowTimeJump = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the model that is in --out.")
    ] = False,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Train on all of DATA and save the model. Run it again to resume after an interruption."""
    from tgplug.deployment import Deployment
    from tgplug.deployment.links.recipe import Recipe

    recipe, place, path = Recipe.of(model, prior), options.pick_device(device), Path(data)
    is_table = path.expanduser().exists() and not path.expanduser().is_dir()
    flags = {"advance": advance, "max_history": max_history, "seed": seed, "keep": keep}
    given = {name: value for name, value in flags.items() if value is not None}
    chosen: dict[str, Any] = {**table, **given, **options.parse_settings(settings or ())}
    with plain_warnings(), progress_bars() as progress:
        run = Deployment.fit(
            path if is_table else load_links(data, table),
            out,
            model=model,
            prior=prior,
            preset=preset,
            source_features=source_features,
            destination_features=destination_features,
            periods=periods,
            epochs=epochs,
            overwrite=overwrite,
            allow_time_jump=allow_time_jump,
            device=place,
            progress=progress,
            **chosen,
        )
    found = run.status()
    if as_json:
        print_json({"events": found["events"], "nodes": found["nodes"], "model": str(recipe)})
    else:
        print(f"Saved {recipe}, with a history of {found['events']:,} events, in {printable(out)}.")
