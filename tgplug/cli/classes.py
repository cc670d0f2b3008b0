"""`tgplug continual` compares strategies, and `tgplug classify` keeps a classifier in a folder."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from tgplug.cli import options
from tgplug.cli.table_options import TableOptions, read_file, with_table_options
from tgplug.cli.terminal import (
    plain_warnings,
    print_json,
    print_legend,
    print_table,
    printable,
    progress_bars,
)
from tgplug.errors import DataError, SettingError

if TYPE_CHECKING:
    from tgplug.datasets import OpenTemporalGraph
    from tgplug.evaluation import ContinualResult

LABELS_HELP = "A table with ids in its first column and their labels in the second."
Label = Annotated[str | None, typer.Option(help="The labels' column, if it is not the second.")]
LabelTime = Annotated[
    str | None, typer.Option(help="The column of the labels' times, if it is not called time.")
]
Unlabelled = Annotated[
    str | None,
    typer.Option(help="Words such as NA that mean no label, with commas between; '' for none."),
]
Attributes = Annotated[
    Path | None, typer.Option(help="A table with ids in its first column, and their attributes.")
]
AttributeColumns = Annotated[
    str | None, typer.Option(help="The attributes to use, with commas between. By default, all.")
]
Encoder = Annotated[str, typer.Option(help="The encoder: tgat, attentive or tgn.")]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="NAME=VALUE",
        help="A setting of the strategy, such as balance=1 or beta=0. May be repeated.",
    ),
]

_SHOWN_ROWS = 50
_COLUMNS = {
    "AP": "ap",
    "bal.": "balanced_ap",
    "AF": "af",
    "BWT": "bwt",
    "learned": "just_learned",
    "aware": "ap_task_aware",
    "sec": "seconds",
}
_MEANINGS = {
    "AP": "mean accuracy over all tasks, after the last",
    "bal.": "mean accuracy over all classes, after the last task",
    "AF": "final minus best accuracy on each earlier task; negative is forgetting",
    "BWT": "final minus just-learned accuracy on each earlier task",
    "learned": "accuracy on each task just after learning it",
    "aware": "AP when told which task a node is from",
    "sec": "seconds of learning",
    "kB": "what the strategy stores against forgetting",
    "majority": "always the largest class",
    "vote": "the commonest label one and two hops away, with no training",
}


classify = typer.Typer(
    help="Classify nodes, and learn new classes as they come.", no_args_is_help=True
)


@classify.command()
@with_table_options
def fit(
    events: Annotated[Path, typer.Argument(help="A table of events.")],
    labels: Annotated[Path, typer.Option(help=LABELS_HELP)],
    out: Annotated[Path, typer.Option(help="The folder to keep the classifier in.")],
    label: Label = None,
    label_time: LabelTime = None,
    unlabelled: Unlabelled = None,
    attributes: Attributes = None,
    source_features: options.SourceFeatures = None,
    destination_features: options.DestinationFeatures = None,
    attribute_columns: AttributeColumns = None,
    strategy: Annotated[
        str | None, typer.Option(help="As in `tgplug continual`. At first evidence.")
    ] = None,
    model: Encoder = "tgat",
    setting: Settings = None,
    keep: Annotated[int | None, typer.Option(min=1, help="Versions to keep. At first 5.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Add a new fit, as a version that can be undone.")
    ] = False,
    allow_time_jump: options.AllowTimeJump = False,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    as_json: options.Json = False,
    *,
    table: TableOptions,
) -> None:
    """Learn the first labels, and save the classifier."""
    from tgplug.continual.strategies import STRATEGIES
    from tgplug.deployment import ClassifierDeployment

    settings = options.assignments(setting or ())
    _require_settings(settings, STRATEGIES)
    with plain_warnings(), progress_bars() as progress:
        run = ClassifierDeployment.fit(
            events,
            labels,
            out,
            label=label,
            label_time=label_time,
            unlabelled=_listed(unlabelled),
            attributes=_by_role(attributes, source_features, destination_features),
            attribute_columns=_listed(attribute_columns),
            model=model,
            strategy=strategy,
            seed=seed,
            keep=keep,
            overwrite=overwrite,
            allow_time_jump=allow_time_jump,
            device=options.pick_device(device),
            progress=progress,
            **table,
            **settings,
        )
    _show(run.summary(), as_json=as_json)


@classify.command()
@with_table_options
def update(
    folder: options.Folder,
    events: Annotated[Path | None, typer.Argument(help="A table of further events.")] = None,
    labels: Annotated[Path | None, typer.Option(help=LABELS_HELP)] = None,
    label: Label = None,
    label_time: LabelTime = None,
    unlabelled: Unlabelled = None,
    attributes: Attributes = None,
    source_features: options.SourceFeatures = None,
    destination_features: options.DestinationFeatures = None,
    relabel: Annotated[
        bool, typer.Option("--relabel", help="Let these labels replace earlier ones.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace all events in the table's span of time.")
    ] = False,
    allow_time_jump: options.AllowTimeJump = False,
    as_written: options.AsWritten = False,
    dry_run: options.DryRun = False,
    device: options.Device = "auto",
    as_json: options.Json = False,
    *,
    table: TableOptions,
) -> None:
    """Add events, attributes and labels, of old or new classes. A repeat changes nothing."""
    from tgplug.deployment import ClassifierDeployment

    run = ClassifierDeployment(folder, device=options.pick_device(device))
    with plain_warnings(), progress_bars() as progress:
        result = run.update(
            events,
            labels,
            label=label,
            label_time=label_time,
            unlabelled=_listed(unlabelled),
            attributes=_by_role(attributes, source_features, destination_features),
            relabel=relabel,
            replace=replace,
            as_written=as_written,
            allow_time_jump=allow_time_jump,
            dry_run=dry_run,
            progress=progress,
            **table,
        )
    if not as_json:
        added = f"{result['new_events']:,} events and {result['new_labels']:,} labels"
        print(f"{'Would add' if dry_run else 'Added'} {added}.")
        if result["replaced"]:
            print(f"They replace {result['replaced']:,} events.")
        if result["forgotten"]:
            print(f"Left out {result['forgotten']:,} row(s) of forgotten or dropped ids.")
    _show(result, as_json=as_json)


@classify.command()
def predict(
    folder: options.Folder,
    node: Annotated[
        list[str] | None,
        typer.Option(help="An id. May be repeated. By default, all that have no label."),
    ] = None,
    time: Annotated[str | None, typer.Option(help="Use only what came before this time.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write the rows to this CSV file.")] = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Name the likeliest label of each node."""
    from tgplug.deployment import ClassifierDeployment

    run = ClassifierDeployment(folder, device=options.pick_device(device))
    rows = run.predict(node or None, t=time)
    unknown = rows["node"][rows["label"].isna()].tolist()
    if out is not None:
        options.write_csv(out, rows)
    if as_json:
        about = {"version": rows.attrs["version"], "unknown": unknown}
        print_json({"predictions": rows.to_dict("records"), **about})
        return
    if out is not None:
        print(f"Wrote {len(rows):,} predictions.")
    else:
        shown = rows if node else rows[:_SHOWN_ROWS]
        more = f" (the first of {len(rows):,}; --out writes all)" if len(shown) < len(rows) else ""
        print_table(f"Predictions{more}", list(rows), shown.itertuples(index=False))
    if unknown:
        print(printable(f"Unknown, since no table has named them: {', '.join(unknown)}."))


def _show(result: dict[str, Any], *, as_json: bool) -> None:
    if as_json:
        print_json(result)
        return
    report = result["report"]
    print(
        f"{result['events']:,} events and {result['labels']:,} labels of "
        f"{len(result['classes']):,} classes. On {report['scored']:,} "
        f"{'held-out' if report['held_out'] else 'training'} labels it is right "
        f"{report['accuracy']:.1%} of the time, a vote of the neighbours {report['vote']:.1%}, "
        f"and the largest class {report['majority']:.1%}."
    )
    if lacking := ", ".join(map(repr, report["lacking"])):
        print(f"Unlabelled nodes often lack {lacking}, so those labels were scored with such gaps.")


@with_table_options
def continual(
    data: Annotated[
        str,
        typer.Argument(
            help="A table of events, with --labels. Or a data set's name, the Twenty Newsgroups "
            "archive or an OTGNet-format CSV file."
        ),
    ] = "synthetic",
    labels: Annotated[Path | None, typer.Option(help=LABELS_HELP)] = None,
    label: Label = None,
    unlabelled: Unlabelled = None,
    attributes: Attributes = None,
    source_features: options.SourceFeatures = None,
    destination_features: options.DestinationFeatures = None,
    attribute_columns: AttributeColumns = None,
    strategy: Annotated[
        str,
        typer.Option(
            help="all, or some of evidence, analytic, rebalanced, nforgot, joint, finetune, ewc, "
            "twp, lwf, er-gnn and otgnet, with commas between. The rules majority and vote always "
            "run."
        ),
    ] = "all",
    model: Encoder = "tgat",
    setting: Settings = None,
    classes_per_task: Annotated[
        int | None, typer.Option(help="How many classes arrive at once, if not the set's own.")
    ] = None,
    seed: options.Seed = 0,
    seeds: options.Seeds = 1,
    device: options.Device = "auto",
    plot: options.Plot = None,
    as_json: options.Json = False,
    *,
    table: TableOptions,
) -> None:
    """Learn new node classes task by task, and measure what each strategy forgets."""
    from tgplug._common import require_choice, require_count
    from tgplug.continual import ContinualClassifier
    from tgplug.continual.strategies import DEFAULT_STRATEGY
    from tgplug.deployment.classes.state import build_encoder
    from tgplug.evaluation import evaluate_continual
    from tgplug.evaluation.seeds import over_seeds
    from tgplug.models.catalog import LEARNED

    require_choice("--model", model, LEARNED)
    require_count("--seed", seed, least=0)
    plans = _plans(strategy, options.assignments(setting or ()))
    place = options.pick_device(device)
    if plot is not None:
        options.check_plot_path(plot)
    described = _by_role(attributes, source_features, destination_features)
    if labels is not None:
        listed = {"unlabelled": _listed(unlabelled), "columns": _listed(attribute_columns)}
        columns = {"label": label, **listed}
        load = _from_tables(data, table, labels, described, columns, classes_per_task)
    elif table or label or unlabelled or attribute_columns or any(described.values()):
        raise SettingError("Those options are for a table of events. Give its labels as --labels.")
    else:
        load = partial(_load, data, classes_per_task)
    runs: dict[int, list[ContinualResult]] = {}
    with progress_bars() as progress:
        for run in range(seed, seed + seeds):
            graph = load(run)
            runs[run] = []
            for name, settings in plans.items():
                encoder = build_encoder(model, graph.events, graph.x, run)
                learner = ContinualClassifier(
                    encoder.to(place), strategy=name, seed=run, **settings
                )
                runs[run].append(evaluate_continual(learner, graph, progress=progress))
    rows = over_seeds([list(map(_row, results)) for results in runs.values()])
    default = DEFAULT_STRATEGY if DEFAULT_STRATEGY in plans else None
    sizes = {"nodes": graph.num_nodes, "classes": len(graph.class_names), "tasks": graph.num_tasks}
    if as_json:
        about = {"data": graph.name, **sizes, "model": model, "seed": seed, "seeds": list(runs)}
        print_json({**about, "default": default, "results": rows})
    else:
        counts = ", ".join(f"{count:,} {what}" for what, count in sizes.items())
        _print_rows(f"{graph.name} data ({counts}): accuracy in percent", rows, default)
    if plot is not None:
        from tgplug.plots import forgetting_matrix

        options.save_plot(forgetting_matrix(runs[seed]), plot)


def _row(result: "ContinualResult") -> dict[str, Any]:
    return {
        "name": result.name,
        **result.metrics(),
        "seconds": result.seconds,
        "stored_bytes": result.stored_bytes,
        "accuracy": result.accuracy.tolist(),
        "accuracy_task_aware": result.task_aware.tolist(),
        "shift": result.shift.tolist(),
    }


def _plans(strategies: str, settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each strategy's settings, checked before any work starts."""
    from tgplug.continual.strategies import RULES, STRATEGIES, build_strategy, setting_names

    asked = STRATEGIES if strategies == "all" else _listed(strategies) or ()
    names = [*(name for name in asked if name not in RULES), *RULES]
    _require_settings(settings, names)
    plans = {name: {k: settings[k] for k in setting_names(name) if k in settings} for name in names}
    for name, own in plans.items():
        build_strategy(name, own)
    return plans


def _require_settings(settings: dict[str, Any], strategies: Iterable[str]) -> None:
    from tgplug.continual.strategies import setting_names

    every = {name for strategy in strategies for name in setting_names(strategy)}
    for key in settings.keys() - every:
        raise SettingError(f"--set {key} is none of these settings: {', '.join(sorted(every))}.")


def _from_tables(
    data: str,
    table: TableOptions,
    labels: Path,
    attributes: Any,
    columns: dict[str, Any],
    classes_per_task: int | None,
) -> Callable[[int], "OpenTemporalGraph"]:
    """From a seed to the graph, whose classes arrive in that seed's order."""
    import numpy as np

    from tgplug.datasets import build_open_graph
    from tgplug.deployment.classes.tables import first_tables

    if classes_per_task is None:
        raise SettingError(
            "With --labels, say how many classes arrive at once: --classes-per-task."
        )
    reading = read_file(data, table)
    with plain_warnings():
        found, x, _, ids = first_tables(
            reading.ids, labels, attributes, encoding=table.get("encoding"), **columns
        )
    y = np.full(len(ids), None)
    nodes = found.nodes.numpy()
    y[nodes] = found.labels
    for node in nodes[y[nodes] != np.array(found.labels, object)][:1]:
        raise DataError(
            f"The label of {ids.decode([node])[0]!r} changes over time, and this protocol needs "
            "one class for each node. Keep one, or use `tgplug classify`."
        )
    name = Path(data).name.partition(".")[0]
    return lambda seed: build_open_graph(
        reading.events, y, x=x, tasks=classes_per_task, order="random", seed=seed, name=name
    )


def _load(data: str, classes_per_task: int | None, seed: int) -> "OpenTemporalGraph":
    from tgplug import datasets
    from tgplug.datasets.catalog import CLASS_SETS

    given: dict[str, Any] = (
        {} if classes_per_task is None else {"classes_per_task": classes_per_task}
    )
    if Path(data).is_file():
        archive = data.lower().endswith((".tar", ".tar.gz", ".tgz"))
        load = datasets.load_newsgroups if archive else datasets.load_otgnet
        try:
            return load(data, seed=seed, **given)
        except DataError as error:
            raise DataError(f"{error} For a table of events, give --labels too.") from error
    if data.lower() not in CLASS_SETS:
        raise DataError(
            f"{data} is neither a file nor a data set with classes: {', '.join(CLASS_SETS)}."
        )
    return cast("OpenTemporalGraph", datasets.load(data, seed=seed, **given))


def _print_rows(title: str, rows: list[dict[str, Any]], default: str | None) -> None:
    cells = [
        [
            row["name"] + (" (default)" if row["name"] == default else ""),
            *(_cell(row, key) for key in _COLUMNS.values()),
            f"{row['stored_bytes'] / 1000:,.0f}",
        ]
        for row in rows
    ]
    print_table(title, ["strategy", *_COLUMNS, "kB"], cells)
    print_legend(_MEANINGS)


def _cell(row: dict[str, Any], key: str) -> str:
    spread = f"±{row['ap_std']:.1f}" if key == "ap" and "ap_std" in row else ""
    return "–" if math.isnan(row[key]) else f"{row[key]:.1f}{spread}"


def _by_role(either: Path | None, sources: Path | None, destinations: Path | None) -> Any:
    return {None: either, "source": sources, "destination": destinations}


def _listed(names: str | None) -> list[str] | None:
    return None if names is None else [name.strip() for name in names.split(",")]
