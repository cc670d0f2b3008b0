"""Commands on classes: `continual` compares strategies, and `classify` keeps one in a folder."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import tgplug
from tgplug.cli import options, output
from tgplug.cli.options import TABLE, Flags, Given, Result, Table, flag, read_file
from tgplug.cli.output import print_table, progress_bars, say
from tgplug.errors import DataError, SettingError

Loader = Callable[[int], "tgplug.datasets.OpenTemporalGraph"]
# Each column's key in a row, and its meaning.
_COLUMNS = {
    "AP": ("ap", "mean accuracy over all tasks, after the last"),
    "bal.": ("balanced_ap", "mean accuracy over all classes, after the last task"),
    "AF": ("af", "final minus best accuracy on each earlier task; negative is forgetting"),
    "BWT": ("bwt", "final minus just-learned accuracy on each earlier task"),
    "learned": ("just_learned", "accuracy on each task just after learning it"),
    "aware": ("ap_task_aware", "AP when told which task a node is from"),
    "sec": ("seconds", "seconds of learning"),
}
_MEANINGS = {column: meaning for column, (_, meaning) in _COLUMNS.items()} | {
    "kB": "what the strategy stores against forgetting",
    "majority": "always the largest class",
    "vote": "the commonest label one and two hops away, with no training",
}
_LABELS = Flags(options.LABELS, label_time=flag(str, "The column of the labels' times."))
_TRAINING = Flags(
    attribute_columns=options.AttributeColumns,
    strategy=flag(str, "As in `tgplug continual`. At first evidence."),
    model=flag(str, "The encoder: tgat (at first), attentive or tgn."),
)
_RELABEL = Flags(relabel=flag(bool, "Let these labels replace earlier ones.", "--relabel"))
_DATA = typer.Argument(
    help="A table of events, with --labels. Or a data set's name, the Twenty Newsgroups archive or "
    "an OTGNet-format CSV file."
)
_STRATEGY = typer.Option(
    help="all, or some of evidence, analytic, rebalanced, nforgot, joint, finetune, ewc, twp, lwf, "
    "er-gnn and otgnet, with commas between. The rules majority and vote always run."
)
_PER_TASK = typer.Option(help="How many classes arrive at once, if not the set's own.")
_NODE = typer.Option(help="An id. May be repeated. By default, all that have no label.")
_SHOWN_ROWS = 50


def continual(
    table: Table,
    described: options.Described,
    columns: Annotated[Given, Flags(options.LABELS, attribute_columns=options.AttributeColumns)],
    data: Annotated[str, _DATA] = "synthetic",
    labels: Annotated[Path | None, options.LABEL_TABLE] = None,
    strategy: Annotated[str, _STRATEGY] = "all",
    model: Annotated[str, typer.Option(help="The encoder: tgat, attentive or tgn.")] = "tgat",
    settings: options.Settings = None,
    classes_per_task: Annotated[int | None, _PER_TASK] = None,
    seed: Annotated[int, typer.Option(help="Seed of every random draw.")] = 0,
    seeds: options.Seeds = 1,
    device: options.Device = "auto",
    plot: options.Plot = None,
) -> Result:
    """Learn new node classes task by task, and measure what each strategy forgets."""
    from tgplug._common import require_choice, require_count
    from tgplug.continual.strategies import DEFAULT_STRATEGY
    from tgplug.deployment.classes.state import build_encoder
    from tgplug.evaluation import ContinualResult, evaluate_continual
    from tgplug.evaluation.seeds import over_seeds
    from tgplug.models.catalog import LEARNED

    require_choice("--model", model, LEARNED)
    require_count("--seed", seed, least=0)
    plans = _plans(strategy, settings or [])
    if labels is not None:
        load = _from_tables(data, classes_per_task, table, labels, columns | described)
    elif table or described or columns:
        raise SettingError("Those options are for a table of events. Give its labels as --labels.")
    else:
        load = partial(_load, data, classes_per_task)
    runs: dict[int, list[ContinualResult]] = {}
    with progress_bars() as progress:
        for run in range(seed, seed + seeds):
            graph = load(run)
            runs[run] = []
            for plan in plans.values():
                encoder = build_encoder(model, graph.events, graph.x, run).to(device)
                learner = tgplug.ContinualClassifier(encoder, strategy=plan, seed=run)
                runs[run].append(evaluate_continual(learner, graph, progress=progress))
    rows = over_seeds([list(map(_row, results)) for results in runs.values()])
    default = DEFAULT_STRATEGY if DEFAULT_STRATEGY in plans else None
    sizes = {"nodes": graph.num_nodes, "classes": len(graph.class_names), "tasks": graph.num_tasks}
    counts = ", ".join(f"{count:,} {what}" for what, count in sizes.items())
    title = f"{graph.name} data ({counts}): accuracy in percent"
    print_table(title, ["strategy", *_COLUMNS, "kB"], [_cells(row, default) for row in rows])
    output.print_legend(_MEANINGS)
    if plot is not None:
        output.save_plot(tgplug.plots.forgetting_matrix(runs[seed]), plot)
    about = {"data": graph.name, **sizes, "model": model, "seed": seed, "seeds": list(runs)}
    return about | {"default": default, "results": rows}


def _row(result: "tgplug.evaluation.ContinualResult") -> dict[str, Any]:
    return {
        "name": result.name,
        **result.metrics(),
        "seconds": result.seconds,
        "stored_bytes": result.stored_bytes,
        "accuracy": result.accuracy.tolist(),
        "accuracy_task_aware": result.task_aware.tolist(),
        "shift": result.shift.tolist(),
    }


def _plans(strategies: str, given: list[str]) -> "dict[str, tgplug.continual.Strategy]":
    """Each strategy with its share of the settings, checked before any work starts."""
    from tgplug.continual.strategies import RULES, STRATEGIES, build_strategy, setting_names

    asked = STRATEGIES if strategies == "all" else options.listed(strategies) or ()
    names = [*(name for name in asked if name not in RULES), *RULES]
    settings = options.strategy_settings(given, names)
    own = {name: {k: settings[k] for k in setting_names(name) if k in settings} for name in names}
    return {name: build_strategy(name, own[name]) for name in names}


def _from_tables(data: str, tasks: int | None, table: Given, labels: Path, given: Given) -> Loader:
    """From a seed to the graph, whose classes arrive in that seed's order."""
    from tgplug.deployment.classes.deployment import first_attributes, label_reader

    if tasks is None:
        raise SettingError("With --labels, give --classes-per-task: how many arrive at once.")
    reading = read_file(data, table)
    read = label_reader(table, label=given.get("label"), unlabelled=given.get("unlabelled"))
    found = read(labels, reading.ids)
    columns = given.get("attribute_columns")
    x, _, ids = first_attributes(found, options.by_role(given), columns, table)
    y: Any = [None] * len(ids)
    for node, label in zip(found.nodes.tolist(), found.labels, strict=True):
        if y[node] not in (None, label):
            raise DataError(
                f"The label of {ids.decode([node])[0]!r} changes over time, and this protocol "
                "needs one class for each node. Keep one, or use `tgplug classify`."
            )
        y[node] = label
    name = Path(data).name.partition(".")[0]
    return lambda seed: tgplug.datasets.build_open_graph(
        reading.events, y, x=x, tasks=tasks, order="random", seed=seed, name=name
    )


def _load(data: str, classes_per_task: int | None, seed: int) -> Any:
    from tgplug.datasets.catalog import CLASS_SETS

    given: Given = {} if classes_per_task is None else {"classes_per_task": classes_per_task}
    if Path(data).is_file():
        archive = data.lower().endswith((".tar", ".tar.gz", ".tgz"))
        load = tgplug.datasets.load_newsgroups if archive else tgplug.datasets.load_otgnet
        try:
            return load(data, seed=seed, **given)
        except DataError as error:
            raise DataError(f"{error} For a table of events, give --labels too.") from error
    if data.lower() not in CLASS_SETS:
        raise DataError(
            f"{data} is neither a file nor a data set with classes: {', '.join(CLASS_SETS)}."
        )
    return tgplug.datasets.load(data, seed=seed, **given)


def _cells(row: dict[str, Any], default: str | None) -> Iterator[str]:
    yield row["name"] + (" (default)" if row["name"] == default else "")
    for key, _ in _COLUMNS.values():
        spread = f"±{row['ap_std']:.1f}" if key == "ap" and "ap_std" in row else ""
        yield "–" if math.isnan(row[key]) else f"{row[key]:.1f}{spread}"
    yield f"{row['stored_bytes'] / 1000:,.0f}"


def fit(
    events: Annotated[Path, typer.Argument(help="A table of events.")],
    labels: Annotated[Path, options.LABEL_TABLE],
    out: Annotated[Path, typer.Option(help="The folder to keep the classifier in.")],
    described: options.Described,
    given: Annotated[Given, Flags(_LABELS | _TRAINING | options.FITTING | TABLE)],
    settings: options.Settings = None,
    device: options.Device = "auto",
) -> Result:
    """Learn the first labels, and save the classifier."""
    from tgplug.continual.strategies import STRATEGIES

    given |= options.strategy_settings(settings or (), STRATEGIES)
    given["attributes"] = options.by_role(described)
    with progress_bars() as progress:
        run = tgplug.ClassifierDeployment.fit(
            events, labels, out, device=device, progress=progress, **given
        )
    return _shown(run.summary())


def update(
    folder: options.Folder,
    described: options.Described,
    given: Annotated[Given, Flags(_LABELS | _RELABEL | options.INTAKE | TABLE)],
    events: Annotated[Path | None, typer.Argument(help="A table of further events.")] = None,
    labels: Annotated[Path | None, options.LABEL_TABLE] = None,
    device: options.Device = "auto",
) -> Result:
    """Add events, attributes and labels, of old or new classes. A repeat changes nothing."""
    run = tgplug.ClassifierDeployment(folder, device=device)
    given["attributes"] = options.by_role(described)
    with progress_bars() as progress:
        result = run.update(events, labels, progress=progress, **given)
    added = f"{result['new_events']:,} events and {result['new_labels']:,} labels"
    say(f"{'Would add' if result['dry_run'] else 'Added'} {added}.")
    output.print_outcomes(result)
    return _shown(result)


def predict(
    folder: options.Folder,
    node: Annotated[list[str] | None, _NODE] = None,
    time: Annotated[str | None, typer.Option(help="Use only what came before this time.")] = None,
    out: options.Rows = None,
    device: options.Device = "auto",
) -> Result:
    """Name the likeliest label of each node."""
    rows = tgplug.ClassifierDeployment(folder, device=device).predict(node, t=time)
    if out is None:
        shown = rows if node else rows[:_SHOWN_ROWS]
        more = f" (the first of {len(rows):,}; --out writes all)" if len(shown) < len(rows) else ""
        print_table(f"Predictions{more}", list(rows), shown.itertuples(index=False))
    else:
        output.write_table(out, rows)
        say(f"Wrote {len(rows):,} predictions.")
    if unknown := rows["node"][rows["label"].isna()].tolist():
        say(f"Unknown, since no table has named them: {', '.join(unknown)}.")
    return {"predictions": rows, "version": rows.attrs["version"], "unknown": unknown}


def _shown(result: Result) -> Result:
    report = result["report"]
    say(
        f"{result['events']:,} events and {result['labels']:,} labels of "
        f"{len(result['classes']):,} classes. On {report['scored']:,} "
        f"{'held-out' if report['held_out'] else 'training'} labels it is right "
        f"{report['accuracy']:.1%} of the time, a vote of the neighbours {report['vote']:.1%}, "
        f"and the largest class {report['majority']:.1%}."
    )
    if lacking := ", ".join(map(repr, report["lacking"])):
        say(f"Unlabelled nodes often lack {lacking}, so those labels were scored with such gaps.")
    return result
