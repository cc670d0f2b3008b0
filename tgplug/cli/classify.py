"""`tgplug classify fit`, `update` and `predict`: a node classifier in a folder."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tgplug._defaults import KEEP
from tgplug.cli import class_options, options
from tgplug.cli.options import write_csv
from tgplug.cli.table_options import TableOptions, with_table_options
from tgplug.cli.terminal import plain_warnings, print_json, print_table, progress_bars

app = typer.Typer(help="Classify nodes, and learn new classes as they come.", no_args_is_help=True)
_SHOWN_ROWS = 50


@app.command()
@with_table_options
def fit(
    events: Annotated[Path, typer.Argument(help="A table of events.")],
    labels: Annotated[Path, typer.Option(help=class_options.LABELS_HELP)],
    out: Annotated[Path, typer.Option(help="The folder to keep the classifier in.")],
    label: class_options.Label = None,
    label_time: class_options.LabelTime = None,
    attributes: class_options.Attributes = None,
    source_features: class_options.SourceFeatures = None,
    destination_features: class_options.DestinationFeatures = None,
    attribute_columns: class_options.AttributeColumns = None,
    strategy: Annotated[str, typer.Option(help="As in `tgplug continual`.")] = "evidence",
    model: class_options.Encoder = "tgat",
    setting: class_options.Settings = None,
    keep: Annotated[int, typer.Option(min=1, help="How many versions to keep.")] = KEEP,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the model that is in the folder.")
    ] = False,
    allow_time_jump: options.AllowTimeJump = False,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    as_json: options.Json = False,
    *,
    table: TableOptions,
) -> None:
    """Learn the first labels, and save the classifier."""
    from tgplug.continual.catalog import build_strategy
    from tgplug.deployment import ClassifierDeployment

    with plain_warnings(), progress_bars() as progress:
        run = ClassifierDeployment.fit(
            events,
            labels,
            out,
            label=label,
            label_time=label_time,
            attributes=class_options.tables(attributes, source_features, destination_features),
            attribute_columns=class_options.listed(attribute_columns),
            model=model,
            strategy=build_strategy(strategy, options.assignments(setting or ())),
            seed=seed,
            keep=keep,
            overwrite=overwrite,
            allow_time_jump=allow_time_jump,
            device=options.pick_device(device),
            progress=progress,
            **table,
        )
    _show(run.summary(), as_json=as_json)


@app.command()
@with_table_options
def update(
    folder: options.Folder,
    events: Annotated[Path | None, typer.Argument(help="A table of further events.")] = None,
    labels: Annotated[Path | None, typer.Option(help=class_options.LABELS_HELP)] = None,
    label: class_options.Label = None,
    label_time: class_options.LabelTime = None,
    attributes: class_options.Attributes = None,
    source_features: class_options.SourceFeatures = None,
    destination_features: class_options.DestinationFeatures = None,
    relabel: Annotated[
        bool, typer.Option("--relabel", help="Let these labels replace earlier ones.")
    ] = False,
    allow_time_jump: options.AllowTimeJump = False,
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
            attributes=class_options.tables(attributes, source_features, destination_features),
            relabel=relabel,
            allow_time_jump=allow_time_jump,
            dry_run=dry_run,
            progress=progress,
            **table,
        )
    if not as_json:
        added = f"{result['new_events']:,} events and {result['new_labels']:,} labels"
        print(f"{'Would add' if dry_run else 'Added'} {added}.")
    _show(result, as_json=as_json)


@app.command()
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
    if out is not None:
        write_csv(out, rows)
    if as_json:
        print_json({"predictions": rows.to_dict("records")})
    elif out is not None:
        print(f"Wrote {len(rows):,} predictions.")
    else:
        shown = rows if node else rows[:_SHOWN_ROWS]
        more = f" (the first of {len(rows):,}; --out writes all)" if len(shown) < len(rows) else ""
        print_table(f"Predictions{more}", list(rows), shown.itertuples(index=False))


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
