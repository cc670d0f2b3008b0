"""`tgplug links`: the standard link protocol."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tgplug._defaults import EPOCHS
from tgplug.cli import options
from tgplug.cli.seeds import Seeds
from tgplug.cli.table_options import TableOptions, load_links, with_table_options
from tgplug.cli.terminal import print_json, print_legend, print_table, progress_bars, within
from tgplug.errors import SettingError
from tgplug.storage.files import write_whole

if TYPE_CHECKING:
    from tgplug.evaluation.links import LinkResult

_RULES = ("edgebank", "recency")
_MEANINGS = {
    "transductive": "all test links",
    "random": "the link's source with any destination",
    "historical": "a pair that has met before, but not in this batch",
    "inductive": "as a setting, the links of nodes that training never saw; as negatives, "
    "historical pairs that first met during the test",
}


@with_table_options
def links(
    table: TableOptions,
    data: options.Data = "collegemsg",
    model: options.Model = None,
    prior: options.Prior = None,
    hard_negatives: Annotated[
        bool, typer.Option("--hard-negatives", help="Train against historical negatives too.")
    ] = False,
    update_every: Annotated[
        int | None,
        typer.Option(min=1, help="Also test the model with an update after so many events."),
    ] = None,
    held_out: Annotated[float, typer.Option(help="The share of nodes kept out of training.")] = 0.1,
    epochs: options.Epochs = EPOCHS,
    seeds: Seeds = 1,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    out: Annotated[
        Path | None, typer.Option(help="Also write the table into this .md, .tex or .csv file.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Report AP and AUC under random, historical and inductive negatives, as DyGLib does."""
    from tgplug.core import TemporalModel
    from tgplug.deployment.links.recipe import Recipe
    from tgplug.evaluation.links import LinkResult, evaluate_links
    from tgplug.evaluation.seeds import with_deviation
    from tgplug.evaluation.tgb import tgb_split
    from tgplug.graph import as_events
    from tgplug.models import build_model

    recipe, place = Recipe.of(model, prior), options.pick_device(device)
    if not recipe.learns and (hard_negatives or update_every):
        flags = "--hard-negatives and --update-every need a learned model"
        raise SettingError(f"{flags}, and {recipe} is a fixed rule.")
    if out is not None:
        _check_table_path(out, Path(data).expanduser())
    dataset = load_links(data, table)
    events = as_events(dataset.events)
    train, seed_list = tgb_split(events)[0], list(range(seed, seed + seeds))
    evaluate = partial(evaluate_links, events=events, seeds=seed_list, held_out=held_out)

    def build(seed: int) -> TemporalModel:
        return recipe.build(train, events.num_nodes, dataset.x, seed).to(place)

    result = LinkResult([])
    with progress_bars() as progress:
        if recipe.learns:
            result += evaluate(
                build,
                name=str(recipe),
                update_every=update_every,
                epochs=epochs,
                negatives="historical" if hard_negatives else None,
                progress=within(str(recipe), progress),
            )
        for name in _RULES if recipe.learns else (recipe.model,):
            rule = build_model(name, events, by_last_time=True).to(place)
            result += evaluate(rule, name=name, progress=within(name, progress))
    if as_json:
        about = {"data": dataset.name, "events": len(events), "model": str(recipe)}
        about |= {"hard_negatives": hard_negatives, "seeds": seed_list}
        print_json({**about, "results": result.rows(), "validation": result.rows("validation")})
    else:
        cells = [
            [row["name"], row["setting"], row["negatives"]]
            + [with_deviation(row, metric) for metric in ("ap", "auc")]
            for row in result.rows()
        ]
        print_table(
            f"{dataset.name}: test events", ["", "setting", "negatives", "AP", "AUC"], cells
        )
        print_legend(_MEANINGS)
    if out is not None:
        write_whole(out, _text(result, out.suffix.lower()).encode())


def _check_table_path(path: Path, data: Path) -> None:
    options.check_output("--out", path, ".md", ".tex", ".csv")
    if path.exists() and data.exists() and path.samefile(data):
        raise SettingError(f"--out {path} is the file of events. Name another file.")


def _text(result: "LinkResult", suffix: str) -> str:
    if suffix == ".csv":
        return str(result.to_frame().to_csv(index=False))
    return (result.to_latex() if suffix == ".tex" else result.to_markdown()) + "\n"
