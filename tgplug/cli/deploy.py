"""Commands that train a link model, update it, and ask it for answers in the user's own ids."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tgplug
from tgplug._defaults import EPOCHS
from tgplug.cli import options
from tgplug.cli.operate import either_kind
from tgplug.cli.table_options import TableOptions, load_links, with_table_options
from tgplug.cli.terminal import (
    plain_warnings,
    print_json,
    print_result,
    print_table,
    printable,
    progress_bars,
)
from tgplug.errors import SettingError
from tgplug.storage.files import write_whole

if TYPE_CHECKING:
    import pandas as pd

Count = Annotated[int, typer.Option("-k", min=1, help="Answers for each id.")]
Out = Annotated[Path | None, typer.Option(help="Write the rows to this CSV file.")]
Among = Annotated[
    list[str] | None, typer.Option(help="An id to choose from. May be repeated. By default, all.")
]
Role = Annotated[str, typer.Option(help="Whether the ids are of a destination or a source.")]
Destinations = Annotated[list[str], typer.Argument(help="The destinations' ids.")]
_AS_BEFORE = "By default, as in the last fit."


@with_table_options
def fit(
    data: options.Data,
    out: Annotated[Path, typer.Option(help="The folder to keep the model in.")],
    table: TableOptions,
    model: options.Model = None,
    prior: options.Prior = None,
    source_features: options.SourceFeatures = None,
    destination_features: options.DestinationFeatures = None,
    periods: Annotated[
        int | None,
        typer.Option(min=1, help="Parts to cut DATA into (30), each about the size of an update."),
    ] = None,
    epochs: options.Epochs = EPOCHS,
    preset: Annotated[
        str | None,
        typer.Option("--preset", "--strategy", help="A named way to update, such as roland."),
    ] = None,
    advance: Annotated[
        str | None, typer.Option(help="Train on a whole period at a time, or event by event.")
    ] = None,
    max_history: Annotated[
        int | None, typer.Option(min=1, help="Keep only about this many of the newest events.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", help="NAME=VALUE of any other setting, such as fit_lr=0.001."),
    ] = None,
    keep: Annotated[
        int | None, typer.Option(min=1, help="Versions to keep, for rollback. At first 5.")
    ] = None,
    allow_time_jump: options.AllowTimeJump = False,
    overwrite: Annotated[
        bool,
        typer.Option(
            "--overwrite", help="Follow the model in --out, as a version that can be undone."
        ),
    ] = False,
    seed: Annotated[int | None, typer.Option(help="Seed of every random draw. At first 0.")] = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Train on all of DATA and save the model. Run it again to resume after an interruption."""
    from tgplug.deployment.links.builder import Recipe

    recipe = Recipe.of(model, prior)
    path = Path(data)
    is_table = path.expanduser().exists() and not path.expanduser().is_dir()
    flags = {"advance": advance, "max_history": max_history, "seed": seed, "keep": keep}
    given = {name: value for name, value in flags.items() if value is not None}
    chosen: dict[str, Any] = {**table, **given, **options.parse_settings(settings or ())}
    with plain_warnings(), progress_bars() as progress:
        run = tgplug.Deployment.fit(
            path if is_table else load_links(data, table),
            out,
            model=model,
            prior=prior,
            preset=preset,
            source_features=source_features,
            destination_features=destination_features,
            periods=periods,
            epochs=epochs,
            overwrite=overwrite,
            allow_time_jump=allow_time_jump,
            device=options.pick_device(device),
            progress=progress,
            **chosen,
        )
    found = run.status()
    result = {"events": found["events"], "nodes": found["nodes"], "model": str(recipe)}
    sentence = f"Saved {recipe}, with a history of {found['events']:,} events, in {out}."
    print_result(result, sentence, as_json=as_json)


def _intake(method: str, summary: str) -> Callable[..., None]:
    """The command for `Deployment.update` or `Deployment.observe`, which take the same options."""

    def command(
        folder: options.Folder,
        table: TableOptions,
        file: Annotated[
            Path | None, typer.Argument(help="The new events, laid out as the first ones were.")
        ] = None,
        source_features: options.SourceFeatures = None,
        destination_features: options.DestinationFeatures = None,
        late: Annotated[
            str | None,
            typer.Option(help="merge (the default), refuse, drop or clamp events that come late."),
        ] = None,
        replace: Annotated[
            bool, typer.Option("--replace", help="Replace all events in FILE's span of time.")
        ] = False,
        allow_time_jump: options.AllowTimeJump = False,
        as_written: options.AsWritten = False,
        dry_run: options.DryRun = False,
        device: options.Device = "auto",
        as_json: options.Json = False,
    ) -> None:
        with plain_warnings():
            result = getattr(_deployment(folder, device), method)(
                file,
                source_features=source_features,
                destination_features=destination_features,
                late=late,
                replace=replace,
                allow_time_jump=allow_time_jump,
                as_written=as_written,
                dry_run=dry_run,
                **table,
            )
        if as_json:
            print_json(result)
        else:
            _print_update(result)

    command.__name__ = method
    command.__doc__ = summary
    return with_table_options(command)


update = _intake(
    "update", "Log how well the model predicted FILE, then update it. A repeat changes nothing."
)
observe = _intake("observe", "As update, but no weight moves.")


def refit(
    folder: options.Folder,
    periods: Annotated[int | None, typer.Option(min=1, help=_AS_BEFORE)] = None,
    epochs: Annotated[int | None, typer.Option(min=0, help=_AS_BEFORE)] = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Train anew on the stored history, as a new version. Until then the old one serves."""
    run = either_kind(folder, options.pick_device(device))
    with plain_warnings(), progress_bars() as progress:
        if isinstance(run, tgplug.Deployment):
            result = run.refit(periods=periods, epochs=epochs, progress=progress)
        elif periods is None and epochs is None:
            result = run.refit(progress=progress)
        else:
            raise SettingError("--periods and --epochs are for link models, so leave them out.")
    sentence = f"Trained anew on {result['events']:,} events, as version {result['version']}."
    print_result(result, sentence, as_json=as_json)


def retire(folder: options.Folder, ids: Destinations, as_json: options.Json = False) -> None:
    """Take destinations out of all answers, and keep their events."""
    _print_retired(tgplug.Deployment(folder).retire(ids), as_json=as_json)


def restore(folder: options.Folder, ids: Destinations, as_json: options.Json = False) -> None:
    """Offer retired destinations again."""
    _print_retired(tgplug.Deployment(folder).restore(ids), as_json=as_json)


def recommend(
    folder: options.Folder,
    source: Annotated[
        list[str] | None, typer.Option(help="A source's id. May be repeated. By default, all.")
    ] = None,
    k: Count = 10,
    among: Among = None,
    exclude_seen: Annotated[
        bool, typer.Option("--exclude-seen", help="Leave out pairs that have occurred.")
    ] = False,
    out: Out = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Rank destinations for each source. An unknown source gets a newcomer's ranking."""
    run = _deployment(folder, device)
    with plain_warnings():
        table = run.recommend(source or None, k, among=among or None, exclude_seen=exclude_seen)
    unknown = table.attrs["unknown_sources"]
    for name in unknown:
        print(f"{printable(name)} is not in the history: ranked as new.", file=sys.stderr)
    _show(table, "recommendations", out, as_json=as_json, unknown_sources=unknown)


def similar(
    folder: options.Folder,
    ids: Annotated[list[str], typer.Argument(help="The ids to find similar ones for.")],
    k: Count = 10,
    role: Role = "destination",
    among: Among = None,
    out: Out = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """List the destinations, or the sources, whose embeddings are closest to each of IDS."""
    run = _deployment(folder, device)
    table = run.similar(ids, k, role=role, among=among or None)  # type: ignore[arg-type]
    _show(table, "similar", out, as_json=as_json)


def embeddings(
    folder: options.Folder,
    out: Annotated[Path, typer.Option(help="The .csv or .parquet file to write.")],
    role: Role = "destination",
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Export the present embedding of every destination, or of every source."""
    run = _deployment(folder, device)
    found = run.embeddings(role=role)  # type: ignore[arg-type]
    table = found.reset_index()
    if out.suffix.lower() == ".parquet":
        write_whole(out, table.to_parquet(index=False))
    else:
        options.write_csv(out, table)
    width = table.shape[1] - 1
    sentence = f"Wrote {len(table):,} embeddings of width {width} to {out}."
    result = {"rows": len(table), "width": width, "version": found.attrs["version"]}
    print_result(result, sentence, as_json=as_json)


def _show(table: "pd.DataFrame", key: str, out: Path | None, *, as_json: bool, **more: Any) -> None:
    if out is not None:
        options.write_csv(out, table)
    if as_json:
        print_json({key: table.to_dict("records"), **more, "version": table.attrs["version"]})
    elif out is None:
        print_table(key.capitalize(), list(table.columns), table.itertuples(index=False))


def _deployment(folder: Path, device: str) -> "tgplug.Deployment":
    return tgplug.Deployment(folder, device=options.pick_device(device))


def _print_retired(result: dict[str, Any], *, as_json: bool) -> None:
    sentence = f"Version {result['version']} has {len(result['retired']):,} retired destination(s)."
    print_result(result, sentence, as_json=as_json)


def _print_update(result: dict[str, Any]) -> None:
    if result.get("before"):
        rows = [[name, *scores.values()] for name, scores in result["before"].items()]
        print_table("On the new events, before the update", ["", "Recall@20", "NDCG@20"], rows)
    if result["already_learned"]:
        print("These events were learned before, so they changed nothing.")
    if result["described"]:
        print(f"Read the attributes of {result['described']:,} nodes.")
    if result.get("late"):
        print(f"Late events: {result['late']:,}.")
    if result.get("known"):
        print(f"Left out {result['known']:,} events that the history already holds.")
    if result["forgotten"]:
        print(f"Left out {result['forgotten']:,} row(s) of forgotten or dropped ids.")
    if result.get("replaced"):
        print(f"Took out {result['replaced']:,} events that the table replaces.")
    if result.get("reason"):
        print(f"Kept the earlier weights: {result['reason']}.")
    if result.get("waiting"):
        print(f"Training waits for more events than these {result['waiting']:,}.")
    added = f"{result['new_events']:,} events"
    size = f"{result['events']:,}"
    if result["dry_run"]:
        print(f"Would add {added}, for a history of {size}. Nothing was saved.")
    else:
        print(f"Added {added}; the history holds {size}, in version {result['version']}.")
