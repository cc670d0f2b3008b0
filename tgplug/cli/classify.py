"""`tgplug classify` keeps a classifier in a folder."""

from pathlib import Path
from typing import Annotated

import typer

import tgplug
from tgplug.cli import options
from tgplug.cli.command import Flags, Given, Result, flag
from tgplug.cli.table_options import TABLE
from tgplug.cli.terminal import print_outcomes, print_table, progress_bars, say
from tgplug.cli.write import write_table

_LABELS = options.LABELS | {
    "label_time": flag(str, "The column of the labels' times, if it is not called time.")
}
_TRAINING = Flags(
    attribute_columns=options.AttributeColumns,
    strategy=flag(str, "As in `tgplug continual`. At first evidence."),
    model=flag(str, "The encoder: tgat (at first), attentive or tgn."),
)
_RELABEL = Flags(relabel=flag(bool, "Let these labels replace earlier ones.", "--relabel"))
_SHOWN_ROWS = 50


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
    print_outcomes(result)
    return _shown(result)


def predict(
    folder: options.Folder,
    node: Annotated[
        list[str] | None,
        typer.Option(help="An id. May be repeated. By default, all that have no label."),
    ] = None,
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
        write_table(out, rows)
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
