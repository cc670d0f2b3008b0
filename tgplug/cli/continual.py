"""`tgplug continual`: compare strategies on a class-incremental data set."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from tgplug.cli import options
from tgplug.cli.terminal import print_json, print_legend, print_table, progress_bars
from tgplug.errors import DataError, SettingError

if TYPE_CHECKING:
    from tgplug.datasets import OpenTemporalGraph

# The paper's backbone.
DIM, NEIGHBORS = 100, 5
COLUMNS = {
    "ap": "AP",
    "af": "AF",
    "bwt": "BWT",
    "just_learned": "learned",
    "ap_task_aware": "aware",
    "seconds": "sec",
}
_MEANINGS = {
    "AP": "mean accuracy over all tasks, after the last",
    "AF": "final minus best accuracy on each earlier task; negative is forgetting",
    "BWT": "final minus just-learned accuracy on each earlier task",
    "learned": "accuracy on each task just after learning it",
    "aware": "AP when told which task a node is from",
    "sec": "seconds of learning",
    "kB": "what the strategy stores against forgetting",
}


def continual(
    data: Annotated[
        str,
        typer.Argument(
            help="A data set's name, the Twenty Newsgroups archive or an OTGNet-format CSV file."
        ),
    ] = "synthetic",
    strategy: Annotated[
        str,
        typer.Option(
            help="all, or some of joint, finetune, ewc, lwf, er-gnn, nforgot, rebalanced and "
            "analytic, with commas between."
        ),
    ] = "all",
    model: Annotated[str, typer.Option(help="The encoder: tgat, attentive or tgn.")] = "tgat",
    setting: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=VALUE",
            help="A setting for each strategy that has it, such as beta=0. May be repeated.",
        ),
    ] = None,
    classes_per_task: Annotated[
        int | None, typer.Option(help="How many classes arrive at once, if not the set's own.")
    ] = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    plot: options.Plot = None,
    as_json: options.Json = False,
) -> None:
    """Learn new node classes task by task, and measure what each strategy forgets."""
    from tgplug._common import require_choice, require_count
    from tgplug.continual import ContinualClassifier
    from tgplug.continual.catalog import DEFAULT_STRATEGY
    from tgplug.evaluation import evaluate_continual
    from tgplug.models.catalog import LEARNED, build_model

    require_choice("--model", model, LEARNED)
    require_count("--seed", seed, least=0)
    plans, place = _plans(strategy, setting or []), options.pick_device(device)
    if plot is not None:
        options.check_plot_path(plot)
    graph, results = _load(data, classes_per_task, seed), []
    with progress_bars() as progress:
        for name, settings in plans.items():
            encoder = build_model(
                model, graph.events, x=graph.x, dim=DIM, num_neighbors=NEIGHBORS, seed=seed
            )
            learner = ContinualClassifier(encoder.to(place), strategy=name, seed=seed, **settings)
            results.append(evaluate_continual(learner, graph, progress=progress))
    rows: list[dict[str, Any]] = [
        {
            "name": result.name,
            **result.metrics(),
            "seconds": result.seconds,
            "stored_bytes": result.stored_bytes,
            "accuracy": result.accuracy.tolist(),
            "accuracy_task_aware": result.task_aware.tolist(),
            "shift": result.shift.tolist(),
        }
        for result in results
    ]
    default = DEFAULT_STRATEGY if DEFAULT_STRATEGY in plans else None
    sizes = {"nodes": graph.num_nodes, "classes": len(graph.class_names), "tasks": graph.num_tasks}
    if as_json:
        about = {"data": graph.name, **sizes, "model": model, "seed": seed}
        print_json({**about, "default": default, "results": rows})
    else:
        counts = ", ".join(f"{count:,} {what}" for what, count in sizes.items())
        _print_rows(f"{graph.name} data ({counts}): accuracy in percent", rows, default)
    if plot is not None:
        from tgplug.plots import forgetting_matrix

        options.save_plot(forgetting_matrix(results), plot)


def _plans(strategies: str, assignments: list[str]) -> dict[str, dict[str, Any]]:
    """Each strategy's settings, checked before any work starts."""
    from tgplug.continual.catalog import STRATEGIES, build_strategy, setting_names

    names = STRATEGIES if strategies == "all" else [name.strip() for name in strategies.split(",")]
    plans: dict[str, dict[str, Any]] = {name: {} for name in names}
    known = {name: setting_names(name) for name in plans}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        takers = [name for name in plans if key in known[name]]
        if not equals or not takers:
            listed = ", ".join(sorted(set().union(*known.values())))
            raise SettingError(f"--set {assignment} must be NAME=VALUE, with one of: {listed}.")
        for name in takers:
            plans[name][key] = _value(text)
    for name, settings in plans.items():
        build_strategy(name, settings)
    return plans


def _value(text: str) -> Any:
    for parse in (int, float, lambda word: json.loads(word.lower())):
        with suppress(ValueError):
            return parse(text)
    return text


def _load(data: str, classes_per_task: int | None, seed: int) -> "OpenTemporalGraph":
    from tgplug import datasets
    from tgplug.datasets.catalog import CLASS_SETS

    given: dict[str, Any] = (
        {} if classes_per_task is None else {"classes_per_task": classes_per_task}
    )
    if Path(data).is_file():
        archive = data.lower().endswith((".tar", ".tar.gz", ".tgz"))
        load = datasets.load_newsgroups if archive else datasets.load_otgnet
        return load(data, seed=seed, **given)
    if data.lower() not in CLASS_SETS:
        raise DataError(
            f"{data} is neither a file nor a data set with classes: {', '.join(CLASS_SETS)}."
        )
    return cast("OpenTemporalGraph", datasets.load(data, seed=seed, **given))


def _print_rows(title: str, rows: list[dict[str, Any]], default: str | None) -> None:
    cells = [
        [
            row["name"] + (" (default)" if row["name"] == default else ""),
            *("–" if math.isnan(row[key]) else f"{row[key]:.1f}" for key in COLUMNS),
            f"{row['stored_bytes'] / 1000:,.0f}",
        ]
        for row in rows
    ]
    print_table(title, ["strategy", *COLUMNS.values(), "kB"], cells)
    print_legend(_MEANINGS)
