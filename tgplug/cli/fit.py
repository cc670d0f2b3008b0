"""`tgplug fit`: train a model to deploy."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from tgplug._defaults import EPOCHS
from tgplug.cli import options
from tgplug.cli.table_options import TableOptions, load_links, with_table_options
from tgplug.cli.terminal import print_json, printable, progress_bars
from tgplug.errors import CheckpointError

_UNFINISHED = "unfinished-fit"


@with_table_options
def fit(
    data: options.Data,
    out: Annotated[Path, typer.Option(help="The folder to keep the model in.")],
    table: TableOptions,
    model: options.Model = None,
    prior: options.Prior = None,
    periods: Annotated[
        int, typer.Option(min=1, help="Parts to cut DATA into, each about the size of an update.")
    ] = 30,
    epochs: options.Epochs = EPOCHS,
    max_history: Annotated[
        int | None, typer.Option(min=1, help="Keep only about this many of the newest events.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the model that is in --out.")
    ] = False,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Train on all of DATA and save the model. Run it again to resume after an interruption."""
    from tgplug.cli import deployment
    from tgplug.cli.recipe import Recipe
    from tgplug.graph import as_events
    from tgplug.online import OnlineMetaWrapper
    from tgplug.storage import MANIFEST

    recipe, place = Recipe.of(model, prior), options.pick_device(device)
    dataset = load_links(data, table)
    events = as_events(dataset.events)
    built = recipe.build(events, len(dataset.ids), dataset.x, seed).to(place)
    online = OnlineMetaWrapper(built, max_history=max_history, seed=seed)
    online.ids, online.notes = dataset.ids, deployment.first_notes(recipe, dataset, events)
    online.notes["learned"].append(events.fingerprint())
    out.mkdir(parents=True, exist_ok=True)
    with deployment.exclusive(out):
        if (out / MANIFEST).exists() and not overwrite:
            raise CheckpointError(f"{out} already holds a model. Add --overwrite to replace it.")
        with progress_bars() as progress:
            online.fit(
                events,
                periods=periods,
                checkpoint=out / _UNFINISHED,
                progress=progress,
                epochs=epochs,
            )
        online.save(out)
        deployment.write_log(out, online.notes)
        shutil.rmtree(out / _UNFINISHED, ignore_errors=True)
    size = len(online.logged.history)
    if as_json:
        print_json({"events": size, "nodes": len(dataset.ids), "model": str(recipe)})
    else:
        print(f"Saved {recipe}, with a history of {size:,} events, in {printable(out)}.")
