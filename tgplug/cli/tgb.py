"""`tgplug tgb`: TGB's streaming protocol."""

from typing import Annotated, Any

import typer

from tgplug._defaults import EPOCHS
from tgplug.cli import options
from tgplug.cli.table_options import TableOptions, load_links, with_table_options
from tgplug.cli.terminal import print_json, print_legend, print_table, progress_bars, within

# A stateless model re-embeds a thousand candidates this often, not at every timestamp.
_REFRESH = 200
_PERIODS, _NEGATIVES = 30, 64


@with_table_options
def tgb(
    data: options.Data,
    table: TableOptions,
    model: options.Model = None,
    prior: options.Prior = None,
    batch_size: Annotated[
        int, typer.Option(min=1, help="History advances after this many events; 1: each timestamp.")
    ] = 200,
    update_every: Annotated[
        int | None,
        typer.Option(min=1, help="Update online after this many events. Not for the leaderboard."),
    ] = None,
    epochs: options.Epochs = EPOCHS,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Train on TGB's training split, and report MRR on its validation and test splits."""
    from tgplug.adapters.gnn import GNNModel
    from tgplug.cli.recipe import Recipe
    from tgplug.evaluation import evaluate_tgb, tgb_split
    from tgplug.graph import as_events
    from tgplug.models.heuristics import Recency
    from tgplug.online import OnlineMetaWrapper

    recipe, place = Recipe.of(model, prior), options.pick_device(device)
    dataset = load_links(data, table)
    events = as_events(dataset.events)
    masks = [m for m in (dataset.train_mask, dataset.val_mask, dataset.test_mask) if m is not None]
    train, val, test = [events[mask] for mask in masks] or tgb_split(events)
    built = recipe.build(train, events.num_nodes, dataset.x, seed).to(place)
    for part in built.modules():
        if isinstance(part, GNNModel):
            part.refresh = _REFRESH
        elif isinstance(part, Recency):
            part.by_last_time = True
    wrapper = OnlineMetaWrapper(
        built, advance="event", negatives=_NEGATIVES, meta_steps=0, seed=seed
    )
    weights = "frozen" if update_every is None else "updated online (not for the leaderboard)"
    result: dict[str, Any] = {"data": dataset.name, "model": str(recipe), "weights": weights}
    with progress_bars() as progress:
        wrapper.fit(train, periods=min(_PERIODS, len(train)), progress=progress, epochs=epochs)
        for split, part_events in (("val", val), ("test", test)):
            official = dataset.negatives(split)
            figures = evaluate_tgb(
                wrapper,
                part_events,
                negatives=official,
                destinations=events.dst if official is None else None,
                batch_size=batch_size,
                update_every=update_every,
                progress=within(split, progress),
            )
            result["negatives"] = "every other destination" if official is None else "official"
            result |= {f"{split}_{name}": value for name, value in figures.items()}
    if as_json:
        print_json(result | {"batch_size": batch_size, "seed": seed})
    else:
        rows = [[s, result[f"{s}_mrr"], result[f"{s}_hits@10"]] for s in ("val", "test")]
        print_table(dataset.name, ["split", "MRR", "Hits@10"], rows)
        print_legend({key: result[key] for key in ("model", "weights", "negatives")})
