"""Commands that measure link prediction, one for each protocol."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import tgplug
from tgplug._defaults import EPOCHS
from tgplug.cli import options
from tgplug.cli.command import Given, Result
from tgplug.cli.table_options import Table, load_links
from tgplug.cli.terminal import print_legend, print_table, progress_bars, within
from tgplug.errors import SettingError
from tgplug.storage.files import write_whole

# On TGB, a stateless model re-embeds a thousand candidates this often, not at every timestamp.
_REFRESH = 200
_PERIODS = 30
_NEGATIVES = 64
_DEFAULT = "default"
_RULES = ("recency", "popularity")
_COLUMNS = {
    "recall@20": "Recall@20",
    "ndcg@20": "NDCG@20",
    "repeat/recall@20": "repeats",
    "novel/recall@20": "novel",
    "update_seconds": "update s",
}
_ROW_MEANINGS = {
    "frozen": "sees new events, but its weights stay as fitted",
    "default": "is updated each period, and serves only weights that pass its tests",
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
_LINK_MEANINGS = {
    "transductive": "all test links",
    "random": "the link's source with any destination",
    "historical": "a pair that has met before, but not in this batch",
    "inductive": "as a setting, the links of nodes that training never saw; as negatives, "
    "historical pairs that first met during the test",
}
_TGB_COLUMNS = {
    "mrr": "MRR",
    "hits@10": "Hits@10",
    "ndcg": "NDCG@10",
    "last_label_ndcg": "NDCG@10 of repeating the last label",
}


def online(
    table: Table,
    features: Annotated[Given, options.FEATURES],
    cut: Annotated[Given, options.PERIODS],
    data: options.Data = "collegemsg",
    model: options.Model = None,
    prior: options.Prior = None,
    strategy: Annotated[
        str,
        typer.Option(
            help="Some of default, frozen, finetune, retrain, roland, spmf, tgonline and "
            "tgonline-paper, with commas between."
        ),
    ] = f"frozen,{_DEFAULT}",
    epochs: options.Epochs = EPOCHS,
    seed: options.Seed = 0,
    seeds: options.Seeds = 1,
    device: options.Device = "auto",
    plot: options.Plot = None,
) -> Result:
    """Train on the past, then test on each new period before updating with it.

    Of the periods, 40 by default, 75% are to fit, 5% to validate and 20% to test.
    """
    from tgplug._common import require_choice
    from tgplug.deployment.links.builder import Recipe
    from tgplug.evaluation.online import OnlineResult, evaluate_online, first_of, split_for_protocol
    from tgplug.evaluation.seeds import over_seeds, with_deviation
    from tgplug.graph import Events, as_events
    from tgplug.graph.events import in_zone, split_periods
    from tgplug.online.settings import PRESETS

    recipe = Recipe.of(model, prior)
    strategies = list(dict.fromkeys(options.listed(strategy) or ()))
    for name in strategies:
        require_choice("--strategy", name, PRESETS)
    dataset = load_links(data, table)
    events = as_events(dataset.events)
    zone = dataset.read_options.get("timezone")
    periods = in_zone(options.with_periods(cut).get("periods", 40), zone)
    if (count := len(split_periods(events, periods))) < 4:
        raise SettingError(f"In Unix time that gives {count} period(s), and 4 are needed.")
    split: dict[str, Any] = {"offline": count * 3 // 4, "validation": count // 20}
    offline = Events.cat(split_for_protocol(events, periods, **split)[: split["offline"]])
    nodes = {"num_nodes": events.num_nodes, "x": dataset.x, **_attributes(dataset, features)}
    all_seeds = list(range(seed, seed + seeds))

    def evaluate(name: str, model: tgplug.TemporalModel, **how: Any) -> OnlineResult:
        how |= split | {"periods": periods, "progress": within(name, progress)}
        return replace(evaluate_online(model, events, **how), name=name)

    def of_strategies(seed: int) -> Iterator[OnlineResult]:
        blank = recipe.build(offline, seed=seed, **copy.deepcopy(nodes)).to(device)
        # Ordinary training is the same for all the strategies that update, so it runs once.
        trained = copy.deepcopy(blank)
        if not all(PRESETS[name].refits for name in strategies):
            wrapper = tgplug.OnlineMetaWrapper(trained, seed=seed)
            parts = first_of(periods, split["offline"])
            wrapper.fit(offline, periods=parts, epochs=epochs, progress=progress)
        for name in strategies:
            start, passes = (blank, epochs) if PRESETS[name].refits else (trained, 0)
            yield evaluate(name, start, strategy=name, epochs=passes, seed=seed)

    with progress_bars() as progress:
        rules = []
        for name in dict.fromkeys(_RULES if recipe.learns else (recipe.model, *_RULES)):
            rule = tgplug.models.build_model(name, events).to(device)
            rules.append(evaluate(name, rule, strategy="frozen", epochs=0))
        runs = [list(of_strategies(one)) if recipe.learns else [] for one in all_seeds]
    rows = over_seeds([_rows(run) for run in runs]) + _rows(rules)
    names = [row["name"] for row in rows]
    cells = [[row["name"], *(with_deviation(row, key) for key in _COLUMNS)] for row in rows]
    title = f"{dataset.name}, {recipe}: mean over the test periods"
    print_table(title, ["", *_COLUMNS.values()], cells)
    print_legend({name: _ROW_MEANINGS[name] for name in names} | _COLUMN_MEANINGS)
    if plot is not None:
        options.save_plot(tgplug.plots.online_overview(runs[0] + rules), plot)
    about = {"data": dataset.name, "events": len(events), "model": str(recipe)}
    about |= {"seed": seed, "seeds": all_seeds, **split, "periods": count}
    return about | {"default": _DEFAULT if _DEFAULT in names else names[0], "results": rows}


def links(
    table: Table,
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
    seeds: options.Seeds = 1,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    out: Annotated[
        Path | None, options.output("--out", "Also write the table", ".md", ".tex", ".csv")
    ] = None,
) -> Result:
    """Report AP and AUC under random, historical and inductive negatives, as DyGLib does."""
    from tgplug.deployment.links.builder import Recipe
    from tgplug.evaluation.links import LinkResult, evaluate_links
    from tgplug.evaluation.seeds import with_deviation
    from tgplug.evaluation.tgb import tgb_split
    from tgplug.graph import as_events

    recipe = Recipe.of(model, prior)
    if not recipe.learns and (hard_negatives or update_every):
        flags = "--hard-negatives and --update-every need a learned model"
        raise SettingError(f"{flags}, and {recipe} is a fixed rule.")
    source = Path(data).expanduser()
    if out is not None and out.exists() and source.exists() and out.samefile(source):
        raise SettingError(f"--out {out} is the file of events. Name another file.")
    dataset = load_links(data, table)
    events = as_events(dataset.events)
    train = tgb_split(events)[0]
    all_seeds = list(range(seed, seed + seeds))
    evaluate = partial(evaluate_links, events=events, seeds=all_seeds, held_out=held_out)

    def build(seed: int) -> tgplug.TemporalModel:
        return recipe.build(train, num_nodes=events.num_nodes, x=dataset.x, seed=seed).to(device)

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
        for name in ("edgebank", "recency") if recipe.learns else (recipe.model,):
            rule = tgplug.models.build_model(name, events, by_last_time=True).to(device)
            result += evaluate(rule, name=name, progress=within(name, progress))
    cells = [
        [row["name"], row["setting"], row["negatives"]]
        + [with_deviation(row, metric) for metric in ("ap", "auc")]
        for row in result.rows()
    ]
    print_table(f"{dataset.name}: test events", ["", "setting", "negatives", "AP", "AUC"], cells)
    print_legend(_LINK_MEANINGS)
    if out is not None:
        texts = {".md": result.to_markdown() + "\n", ".tex": result.to_latex() + "\n"}
        text = texts.get(out.suffix.lower()) or result.to_frame().to_csv(index=False)
        write_whole(out, text.encode())
    about = {"data": dataset.name, "events": len(events), "model": str(recipe)}
    about |= {"hard_negatives": hard_negatives, "seeds": all_seeds}
    return about | {"results": result.rows(), "validation": result.rows("validation")}


def tgb(
    data: options.Data,
    table: Table,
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
    seeds: options.Seeds = 1,
    device: options.Device = "auto",
) -> Result:
    """Train on TGB's training split, and report MRR or NDCG on its validation and test splits."""
    from tgplug.deployment.links.builder import Recipe
    from tgplug.evaluation import evaluate_affinity, evaluate_tgb, tgb_split
    from tgplug.evaluation.seeds import over_seeds, with_deviation
    from tgplug.evaluation.tgb import last_label_ndcg
    from tgplug.graph import as_events

    recipe = Recipe.of(model, prior)
    dataset = load_links(data, table)
    events = as_events(dataset.events)
    masks = [m for m in (dataset.train_mask, dataset.val_mask, dataset.test_mask) if m is not None]
    train, val, test = [events[mask] for mask in masks] or tgb_split(events)
    all_seeds = list(range(seed, seed + seeds))
    parts = {"val": val, "test": test}

    def measure(wrapper: tgplug.OnlineMetaWrapper, split: str) -> dict[str, float]:
        how: dict[str, Any] = {"update_every": update_every, "progress": within(split, progress)}
        if labels := dataset.affinities(split):
            earlier = ("train",) if split == "val" else ("train", "val")
            past = (label for name in earlier for label in dataset.affinities(name) or ())
            found = evaluate_affinity(wrapper, parts[split], labels, **how)
            rule = last_label_ndcg(past, dataset.affinities(split) or (), len(dataset.ids))
            return found | {"last_label_ndcg": rule}
        official = dataset.negatives(split)
        how |= {"destinations": dataset.events.dst} if official is None else {"negatives": official}
        return evaluate_tgb(wrapper, parts[split], batch_size=batch_size, **how)

    runs = []
    nodes = {"num_nodes": events.num_nodes, "x": dataset.x, "refresh": _REFRESH}
    for one in all_seeds:
        built = recipe.build(train, by_last_time=recipe.model == "recency", seed=one, **nodes)
        wrapper = tgplug.OnlineMetaWrapper(
            built.to(device), advance="event", negatives=_NEGATIVES, seed=one
        )
        with progress_bars() as progress:
            wrapper.fit(train, periods=min(_PERIODS, len(train)), progress=progress, epochs=epochs)
            runs.append({split: measure(wrapper, split) for split in parts})
    figures = over_seeds(runs)
    weights = "frozen" if update_every is None else "updated online (not for the leaderboard)"
    about = {"model": str(recipe), "weights": weights}
    if "mrr" in figures["val"]:
        about["negatives"] = "official" if masks else "every other destination"
    if "edge_type" in events.attributes:
        used = "edge_type" in wrapper.history_model.query_attributes
        about["edge_types"] = "scored" if used else "select the negatives; this model ignores them"
    keys = list(runs[0]["val"])
    rows = [[s, *(with_deviation(row, key) for key in keys)] for s, row in figures.items()]
    print_table(dataset.name, ["split", *map(_TGB_COLUMNS.__getitem__, keys)], rows)
    print_legend(about)
    flat = {f"{s}_{name}": value for s, row in figures.items() for name, value in row.items()}
    settings = {"batch_size": batch_size, "seed": seed, "seeds": all_seeds}
    return {"data": dataset.name, **about, **flat, **settings}


def _rows(results: "list[tgplug.evaluation.OnlineResult]") -> list[dict[str, Any]]:
    return [{"name": one.name, **one.test, "validation": one.validation} for one in results]


def _attributes(dataset: "tgplug.datasets.LinkDataset", features: Given) -> dict[str, Any]:
    """The option of `build_model` for the tables of attributes, if there are any."""
    from tgplug.io.parse.keyed import beside

    read = partial(beside, dataset.read_options, tgplug.io.read_attributes)
    frames = {}
    for role, file in options.by_role(features).items():
        frame = read(file, dataset.ids, role=role).frame
        # A node that no event names is never ranked.
        frames[f"{role}s"] = frame[frame.index < len(dataset.ids)]
    return {"attributes": tgplug.models.NodeAttributes(**frames)} if frames else {}
