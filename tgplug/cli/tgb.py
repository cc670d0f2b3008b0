"""`tgplug tgb`: TGB's streaming protocol."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from tgplug._defaults import EPOCHS
from tgplug.cli import options
from tgplug.cli.seeds import Seeds
from tgplug.cli.table_options import TableOptions, load_links, with_table_options
from tgplug.cli.terminal import print_json, print_legend, print_table, progress_bars, within

if TYPE_CHECKING:
    from tgplug.datasets import LinkDataset
    from tgplug.graph import Events
    from tgplug.online import OnlineMetaWrapper

# A stateless model re-embeds a thousand candidates this often, not at every timestamp.
_REFRESH = 200
_PERIODS, _NEGATIVES = 30, 64
_TITLES = {
    "mrr": "MRR",
    "hits@10": "Hits@10",
    "ndcg": "NDCG@10",
    "last_label_ndcg": "NDCG@10 of repeating the last label",
}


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
    seeds: Seeds = 1,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Train on TGB's training split, and report MRR or NDCG on its validation and test splits."""
    from tgplug.deployment.links.recipe import Recipe
    from tgplug.evaluation import tgb_split
    from tgplug.evaluation.seeds import over_seeds, with_deviation
    from tgplug.graph import as_events
    from tgplug.models import RecencyPrior, build_model
    from tgplug.online import OnlineMetaWrapper

    recipe, place = Recipe.of(model, prior), options.pick_device(device)
    dataset = load_links(data, table)
    events = as_events(dataset.events)
    masks = [m for m in (dataset.train_mask, dataset.val_mask, dataset.test_mask) if m is not None]
    train, val, test = [events[mask] for mask in masks] or tgb_split(events)
    all_seeds, runs = list(range(seed, seed + seeds)), []
    for run_seed in all_seeds:
        built = build_model(
            recipe.model,
            train,
            num_nodes=events.num_nodes,
            x=dataset.x,
            refresh=_REFRESH,
            by_last_time=recipe.model == "recency",
            seed=run_seed,
        )
        built = (RecencyPrior(built) if recipe.prior else built).to(place)
        wrapper = OnlineMetaWrapper(
            built, advance="event", negatives=_NEGATIVES, meta_steps=0, seed=run_seed
        )
        with progress_bars() as progress:
            wrapper.fit(train, periods=min(_PERIODS, len(train)), progress=progress, epochs=epochs)
            runs.append(
                {
                    split: _figures(
                        wrapper,
                        dataset,
                        split,
                        part,
                        batch_size,
                        update_every=update_every,
                        progress=within(split, progress),
                    )
                    for split, part in (("val", val), ("test", test))
                }
            )
    figures = over_seeds(runs)
    weights = "frozen" if update_every is None else "updated online (not for the leaderboard)"
    about = {"model": str(recipe), "weights": weights}
    if "mrr" in figures["val"]:
        about["negatives"] = "official" if masks else "every other destination"
    if "edge_type" in events.attributes:
        used = "edge_type" in wrapper.history_model.query_attributes
        about["edge_types"] = "scored" if used else "select the negatives; this model ignores them"
    if as_json:
        flat = {f"{s}_{name}": value for s, row in figures.items() for name, value in row.items()}
        settings = {"batch_size": batch_size, "seed": seed, "seeds": all_seeds}
        print_json({"data": dataset.name, **about, **flat, **settings})
    else:
        keys = list(runs[0]["val"])
        rows = [[s, *(with_deviation(row, key) for key in keys)] for s, row in figures.items()]
        print_table(dataset.name, ["split", *map(_TITLES.__getitem__, keys)], rows)
        print_legend(about)


def _figures(
    wrapper: "OnlineMetaWrapper",
    dataset: "LinkDataset",
    split: str,
    events: "Events",
    batch_size: int,
    **how: Any,
) -> dict[str, float]:
    from tgplug.evaluation import evaluate_affinity, evaluate_tgb
    from tgplug.evaluation.tgb_affinity import last_label_ndcg

    if labels := dataset.affinities(split):
        earlier = ("train",) if split == "val" else ("train", "val")
        past = (label for name in earlier for label in dataset.affinities(name) or ())
        figures = evaluate_affinity(wrapper, events, labels, **how)
        rule = last_label_ndcg(past, dataset.affinities(split) or (), len(dataset.ids))
        return figures | {"last_label_ndcg": rule}
    official = dataset.negatives(split)
    how |= {"destinations": dataset.events.dst} if official is None else {"negatives": official}
    return evaluate_tgb(wrapper, events, batch_size=batch_size, **how)
