"""`tgplug online`: compare update strategies under TGOnline's protocol."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from tgplug._defaults import EPOCHS
from tgplug.cli import options
from tgplug.cli.seeds import Seeds
from tgplug.cli.table_options import TableOptions, load_links, with_table_options
from tgplug.cli.terminal import print_json, print_legend, print_table, progress_bars

if TYPE_CHECKING:
    from tgplug.evaluation import OnlineResult

_DEFAULT = "tgonline"
_COLUMNS = {
    "recall@20": "Recall@20",
    "ndcg@20": "NDCG@20",
    "repeat/recall@20": "repeats",
    "novel/recall@20": "novel",
    "update_seconds": "update s",
}
_ROW_MEANINGS = {
    "frozen": "sees new events, but its weights stay as fitted",
    "finetune": "goes on training from its last weights",
    "retrain": "is fitted anew on all events so far",
    "roland": "is updated from a moving average of its earlier weights",
    "tgonline": "is meta-trained, then takes a few regularised steps each period",
    "tgonline-paper": "is tgonline as printed: plain SGD, with edge reduction",
    "spmf": "goes on training on new events and a sample of old ones",
    "edgebank": "is a fixed rule: the pairs that have occurred come first",
    "recency": "is a fixed rule: the source's latest destinations come first",
    "popularity": "is a fixed rule: the most visited destinations come first",
}
_COLUMN_MEANINGS = {
    "repeats": "Recall@20 on pairs that have occurred before",
    "novel": "Recall@20 on pairs that have not",
    "update s": "seconds per update",
}


@with_table_options
def online(
    table: TableOptions,
    data: options.Data = "collegemsg",
    model: options.Model = None,
    prior: options.Prior = None,
    strategy: Annotated[
        str,
        typer.Option(
            help="Some of frozen, finetune, retrain, roland, tgonline and tgonline-paper, "
            "with commas between."
        ),
    ] = f"frozen,{_DEFAULT}",
    periods: Annotated[
        int, typer.Option(min=4, help="Periods in all: 75% to fit, 5% to validate, 20% to test.")
    ] = 40,
    epochs: options.Epochs = EPOCHS,
    source_features: options.SourceFeatures = None,
    destination_features: options.DestinationFeatures = None,
    seed: options.Seed = 0,
    seeds: Seeds = 1,
    device: options.Device = "auto",
    plot: options.Plot = None,
    as_json: options.Json = False,
) -> None:
    """Train on the past, then test on each new period before updating with it."""
    from tgplug._common import require_choice
    from tgplug.cli.comparison import Comparison
    from tgplug.deployment.links.recipe import Recipe
    from tgplug.evaluation.seeds import over_seeds, with_deviation
    from tgplug.online.settings import PRESETS

    recipe, place = Recipe.of(model, prior), options.pick_device(device)
    strategies = list(dict.fromkeys(name.strip() for name in strategy.split(",")))
    for name in strategies:
        require_choice("--strategy", name, PRESETS)
    if plot is not None:
        options.check_plot_path(plot)
    dataset = load_links(data, table)
    tables = {"source": source_features, "destination": destination_features}
    comparison = Comparison(dataset, tables, periods, epochs, place)
    all_seeds = list(range(seed, seed + seeds))
    with progress_bars() as progress:
        rules = comparison.of_rules(recipe, progress)
        runs = [comparison.of_strategies(recipe, strategies, s, progress) for s in all_seeds]
    rows = over_seeds([_rows(run) for run in runs]) + _rows(rules)
    names = [row["name"] for row in rows]
    if as_json:
        about = {"data": dataset.name, "events": len(comparison.events), "model": str(recipe)}
        about |= {"seed": seed, "seeds": all_seeds, **comparison.split}
        print_json(
            about | {"default": _DEFAULT if _DEFAULT in names else names[0], "results": rows}
        )
    else:
        cells = [[row["name"], *(with_deviation(row, key) for key in _COLUMNS)] for row in rows]
        title = f"{dataset.name}, {recipe}: mean over the test periods"
        print_table(title, ["", *_COLUMNS.values()], cells)
        print_legend({name: _ROW_MEANINGS[name] for name in names} | _COLUMN_MEANINGS)
    if plot is not None:
        from tgplug.plots import online_overview

        options.save_plot(online_overview(runs[0] + rules), plot)


def _rows(results: "list[OnlineResult]") -> list[dict[str, Any]]:
    return [{"name": one.name, **one.test, "validation": one.validation} for one in results]
