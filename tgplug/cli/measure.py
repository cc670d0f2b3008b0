"""Commands that measure events and keep nothing: one for each link protocol, and `inspect`."""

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
from tgplug.cli.options import Flags, Given, Result, Table, flag, is_table, load_links, read_file
from tgplug.cli.output import print_legend, print_table, progress_bars, save_plot, within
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
_LISTED_COLUMNS = 6
_ROLES = {"src": "Source", "dst": "Destination", "time": "Time", "features": "Feature"}
_ROLES |= {"weight": "Weight", "edge_type": "Type"}
_STRATEGY = typer.Option(
    help="Some of default, frozen, finetune, retrain, roland, spmf, tgonline and tgonline-paper, "
    "with commas between."
)
_HARD = typer.Option("--hard-negatives", help="Train against historical negatives too.")
_ALSO_UPDATED = typer.Option(min=1, help="Also test the model with an update after so many events.")
_UPDATED = typer.Option(min=1, help="Update after this many events. Not for the leaderboard.")
_BATCH = typer.Option(min=1, help="History advances after this many events; 1: each timestamp.")
_TABLE_FILE = options.output("--out", "Also write the table", ".md", ".tex", ".csv")
_SEEDS = Flags(seed=flag(int, "Seed of every random draw (0)."), seeds=options.Seeds)
Runs = Annotated[Given, Flags(options.BUILDING | _SEEDS, device=options.Device)]


class _Trial:
    """What every protocol starts from: the model to build, the events, and the seeds."""

    def __init__(self, data: str, table: Given, runs: Given) -> None:
        from tgplug.deployment.links.builder import Recipe
        from tgplug.graph import as_events

        self.recipe = Recipe.of(runs.get("model"), runs.get("prior"))
        self.dataset = load_links(data, table)
        self.events = as_events(self.dataset.events)
        self.epochs = runs.get("epochs", EPOCHS)
        self.device = runs["device"]
        first = runs.get("seed", 0)
        self.seeds = list(range(first, first + runs.get("seeds", 1)))
        self.about = {"data": self.dataset.name, "events": len(self.events)}
        self.about |= {"model": str(self.recipe), "seed": first, "seeds": self.seeds}

    def build(self, past: Any, seed: int, **more: Any) -> "tgplug.TemporalModel":
        nodes = {"num_nodes": self.events.num_nodes, "x": self.dataset.x}
        return self.recipe.build(past, seed=seed, **nodes, **more).to(self.device)


def online(
    table: Table,
    features: Annotated[Given, options.FEATURES],
    runs: Runs,
    cut: Annotated[Given, options.PERIODS],
    data: options.Data = "collegemsg",
    strategy: Annotated[str, _STRATEGY] = f"frozen,{_DEFAULT}",
    plot: options.Plot = None,
) -> Result:
    """Train on the past, then test on each new period before updating with it.

    Of the periods, 40 by default, 75% are to fit, 5% to validate and 20% to test.
    """
    from tgplug._common import require_choice
    from tgplug.evaluation.online import OnlineResult, evaluate_online, first_of, split_for_protocol
    from tgplug.evaluation.seeds import over_seeds, with_deviation
    from tgplug.graph.events import Events, in_zone, split_periods
    from tgplug.online.settings import PRESETS

    strategies = list(dict.fromkeys(options.listed(strategy) or ()))
    for name in strategies:
        require_choice("--strategy", name, PRESETS)
    trial = _Trial(data, table, runs)
    zone = trial.dataset.read_options.get("timezone")
    periods = in_zone(options.with_periods(cut).get("periods", 40), zone)
    if (count := len(split_periods(trial.events, periods))) < 4:
        raise SettingError(f"In Unix time that gives {count} period(s), and 4 are needed.")
    split: dict[str, Any] = {"offline": count * 3 // 4, "validation": count // 20}
    offline = Events.cat(split_for_protocol(trial.events, periods, **split)[: split["offline"]])
    described = _attributes(trial.dataset, features)

    def evaluate(name: str, model: tgplug.TemporalModel, **how: Any) -> OnlineResult:
        how |= split | {"periods": periods, "progress": within(name, progress)}
        return replace(evaluate_online(model, trial.events, **how), name=name)

    def of_strategies(seed: int) -> Iterator[OnlineResult]:
        blank = trial.build(offline, seed, **copy.deepcopy(described))
        # Ordinary training is the same for all the strategies that update, so it runs once.
        trained = copy.deepcopy(blank)
        if not all(PRESETS[name].refits for name in strategies):
            wrapper = tgplug.OnlineMetaWrapper(trained, seed=seed)
            parts = first_of(periods, split["offline"])
            wrapper.fit(offline, periods=parts, epochs=trial.epochs, progress=progress)
        for name in strategies:
            start, passes = (blank, trial.epochs) if PRESETS[name].refits else (trained, 0)
            yield evaluate(name, start, strategy=name, epochs=passes, seed=seed)

    with progress_bars() as progress:
        rules = []
        for name in dict.fromkeys(_RULES if trial.recipe.learns else (trial.recipe.model, *_RULES)):
            rule = tgplug.models.build_model(name, trial.events).to(trial.device)
            rules.append(evaluate(name, rule, strategy="frozen", epochs=0))
        results = [list(of_strategies(one)) if trial.recipe.learns else [] for one in trial.seeds]
    rows = over_seeds([_rows(run) for run in results]) + _rows(rules)
    names = [row["name"] for row in rows]
    cells = [[row["name"], *(with_deviation(row, key) for key in _COLUMNS)] for row in rows]
    title = f"{trial.dataset.name}, {trial.recipe}: mean over the test periods"
    print_table(title, ["", *_COLUMNS.values()], cells)
    print_legend({name: _ROW_MEANINGS[name] for name in names} | _COLUMN_MEANINGS)
    if plot is not None:
        save_plot(tgplug.plots.online_overview(results[0] + rules), plot)
    about = trial.about | split | {"periods": count}
    return about | {"default": _DEFAULT if _DEFAULT in names else names[0], "results": rows}


def links(
    table: Table,
    runs: Runs,
    data: options.Data = "collegemsg",
    hard_negatives: Annotated[bool, _HARD] = False,
    update_every: Annotated[int | None, _ALSO_UPDATED] = None,
    held_out: Annotated[float, typer.Option(help="The share of nodes kept out of training.")] = 0.1,
    out: Annotated[Path | None, _TABLE_FILE] = None,
) -> Result:
    """Report AP and AUC under random, historical and inductive negatives, as DyGLib does."""
    from tgplug.evaluation import LinkResult, evaluate_links, tgb_split
    from tgplug.evaluation.seeds import with_deviation

    source = Path(data).expanduser()
    if out is not None and out.exists() and source.exists() and out.samefile(source):
        raise SettingError(f"--out {out} is the file of events. Name another file.")
    trial = _Trial(data, table, runs)
    if not trial.recipe.learns and (hard_negatives or update_every):
        flags = "--hard-negatives and --update-every need a learned model"
        raise SettingError(f"{flags}, and {trial.recipe} is a fixed rule.")
    evaluate = partial(evaluate_links, events=trial.events, seeds=trial.seeds, held_out=held_out)
    result = LinkResult([])
    with progress_bars() as progress:
        if trial.recipe.learns:
            result += evaluate(
                partial(trial.build, tgb_split(trial.events)[0]),
                name=str(trial.recipe),
                update_every=update_every,
                epochs=trial.epochs,
                negatives="historical" if hard_negatives else None,
                progress=within(str(trial.recipe), progress),
            )
        for name in ("edgebank", "recency") if trial.recipe.learns else (trial.recipe.model,):
            rule = tgplug.models.build_model(name, trial.events, by_last_time=True).to(trial.device)
            result += evaluate(rule, name=name, progress=within(name, progress))
    cells = [
        [row["name"], row["setting"], row["negatives"]]
        + [with_deviation(row, metric) for metric in ("ap", "auc")]
        for row in result.rows()
    ]
    title = f"{trial.dataset.name}: test events"
    print_table(title, ["", "setting", "negatives", "AP", "AUC"], cells)
    print_legend(_LINK_MEANINGS)
    if out is not None:
        texts = {".md": result.to_markdown() + "\n", ".tex": result.to_latex() + "\n"}
        text = texts.get(out.suffix.lower()) or result.to_frame().to_csv(index=False)
        write_whole(out, text.encode())
    about = trial.about | {"hard_negatives": hard_negatives}
    return about | {"results": result.rows(), "validation": result.rows("validation")}


def tgb(
    data: options.Data,
    table: Table,
    runs: Runs,
    batch_size: Annotated[int, _BATCH] = 200,
    update_every: Annotated[int | None, _UPDATED] = None,
) -> Result:
    """Train on TGB's training split, and report MRR or NDCG on its validation and test splits."""
    from tgplug.evaluation import evaluate_affinity, evaluate_tgb, tgb_split
    from tgplug.evaluation.seeds import over_seeds, with_deviation
    from tgplug.evaluation.tgb import last_label_ndcg

    trial = _Trial(data, table, runs)
    dataset = trial.dataset
    masks = [m for m in (dataset.train_mask, dataset.val_mask, dataset.test_mask) if m is not None]
    train, val, test = [trial.events[mask] for mask in masks] or tgb_split(trial.events)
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

    results = []
    is_recency = trial.recipe.model == "recency"
    periods = min(_PERIODS, len(train))
    for one in trial.seeds:
        built = trial.build(train, one, by_last_time=is_recency, refresh=_REFRESH)
        wrapper = tgplug.OnlineMetaWrapper(built, advance="event", negatives=_NEGATIVES, seed=one)
        with progress_bars() as progress:
            wrapper.fit(train, periods=periods, progress=progress, epochs=trial.epochs)
            results.append({split: measure(wrapper, split) for split in parts})
    figures = over_seeds(results)
    weights = "frozen" if update_every is None else "updated online (not for the leaderboard)"
    about = {"model": str(trial.recipe), "weights": weights}
    if "mrr" in figures["val"]:
        about["negatives"] = "official" if masks else "every other destination"
    if "edge_type" in trial.events.attributes:
        used = "edge_type" in wrapper.history_model.query_attributes
        about["edge_types"] = "scored" if used else "select the negatives; this model ignores them"
    keys = list(results[0]["val"])
    rows = [[s, *(with_deviation(row, key) for key in keys)] for s, row in figures.items()]
    print_table(dataset.name, ["split", *map(_TGB_COLUMNS.__getitem__, keys)], rows)
    print_legend(about)
    flat = {f"{s}_{name}": value for s, row in figures.items() for name, value in row.items()}
    return trial.about | about | flat | {"batch_size": batch_size}


def _rows(results: "list[tgplug.evaluation.OnlineResult]") -> list[dict[str, Any]]:
    return [{"name": one.name, **one.test, "validation": one.validation} for one in results]


def _attributes(dataset: "tgplug.datasets.LinkDataset", features: Given) -> dict[str, Any]:
    """The option of `build_model` for the tables of attributes, if there are any."""
    from tgplug.deployment.links.builder import NewAttributes

    read = NewAttributes(options.by_role(features), dataset.ids, {}, dataset.read_options).frames
    # A node that no event names is never ranked.
    frames = {f"{role}s": frame[frame.index < len(dataset.ids)] for role, frame in read.items()}
    return {"attributes": tgplug.models.NodeAttributes(**frames)} if frames else {}


def inspect(file: options.Data, table: Table) -> Result:
    """Show how a file of events is read: columns, counts, time span and repeated pairs."""
    from tgplug.deployment.tables import shown_time

    reading = read_file(file, table) if is_table(file) else None
    found = reading or load_links(file, table)
    events = found.events
    pairs = len((events.src * len(found.ids) + events.dst).unique())
    result: Result = {
        "events": len(events.t),
        "nodes": len(found.ids),
        "sources": len(events.src.unique()),
        "destinations": len(events.dst.unique()),
        "bipartite": found.ids.bipartite,
        "first_time": events.t[0].item(),
        "last_time": events.t[-1].item(),
        "distinct_pairs": pairs,
        "repeat_share": 1 - pairs / len(events.t),
        "features": events.msg.shape[1] if "msg" in events else 0,
        "edge_types": found.ids.edge_types,
    }
    rows = []
    shown: Any = str
    if reading:
        layout = reading.options
        shown = partial(shown_time, reading=reading)
        result |= {key: layout[key] for key in ("weight", "edge_type", "time_format", "dayfirst")}
        result |= {
            "format": reading.description,
            "columns": {role: layout[role] for role in ("src", "dst", "time", "features")},
            "ignored_columns": list(reading.ignored),
            "ignored_because": list(reading.ignored.values()),
            "skipped_rows": reading.skipped,
            "warnings": list(reading.warnings),
        }
        order = {None: "", True: ", day first", False: ", month first"}[layout["dayfirst"]]
        rows += [
            ("Format", reading.description),
            *((f"{word} column", _listed(layout[role])) for role, word in _ROLES.items()),
            ("Ignored columns", _listed([f"{n} ({why})" for n, why in reading.ignored.items()])),
            ("Times", "numbers" if layout["time_format"] == "number" else f"dates{order}"),
        ]
    counted = ("skipped_rows", "events", "nodes", "sources", "destinations", "features")
    rows += [(k.replace("_", " ").capitalize(), f"{result.get(k, 0):,}") for k in counted]
    rows += [
        ("Ids", "separate (bipartite)" if found.ids.bipartite else "shared by both ends"),
        ("First time", shown(events.t[0].item())),
        ("Last time", shown(events.t[-1].item())),
        ("Events that repeat a pair", f"{result['repeat_share']:.1%}"),
    ]
    print_table(file, ("", "Understood as"), rows)
    return result


def _listed(columns: Any) -> str:
    given = columns if isinstance(columns, list) else [] if columns is None else [columns]
    names = [f"position {name}" if isinstance(name, int) else name for name in given]
    more = f" and {len(names) - _LISTED_COLUMNS} more" if len(names) > _LISTED_COLUMNS else ""
    return ", ".join(names[:_LISTED_COLUMNS]) + more or "none"
