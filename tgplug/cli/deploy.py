"""Commands that train a link model, update it, and ask it for answers in the user's own ids."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import tgplug
from tgplug._defaults import EPOCHS
from tgplug.cli import options
from tgplug.cli.command import Flags, Given, Result, flag
from tgplug.cli.table_options import TABLE, Table, is_table, load_links
from tgplug.cli.terminal import print_outcomes, print_served, print_table, progress_bars, say
from tgplug.cli.write import write_table
from tgplug.errors import SettingError

_TRAINING = Flags(
    options.PERIODS,
    model=options.Model,
    prior=options.Prior,
    epochs=flag(int, f"Passes of offline training ({EPOCHS}).", min=0),
    preset=flag(str, "A named way to update, such as roland.", "--preset", "--strategy"),
    advance=flag(str, "Train on a whole period at a time, or event by event."),
    max_history=flag(int, "Keep only about this many of the newest events.", min=1),
)
_LATE = Flags(late=flag(str, "merge (the default), refuse, drop or clamp events that come late."))
_ANSWER = Flags(
    k=flag(int, "Answers for each id (10).", "-k", min=1), out=options.Rows, device=options.Device
)
_AMONG = Flags(among=flag(list[str], "An id to choose from. May be repeated. By default, all."))
_TYPED = Flags(_ANSWER, edge_type=flag(str, "The type of event to predict, by its name."))
_SEEN = Flags(_TYPED, exclude_seen=flag(bool, "Leave out pairs that have met.", "--exclude-seen"))
_ONLY = Flags(only_seen=flag(bool, "Offer only pairs that have met.", "--only-seen"))
_EXCLUDE = Flags(exclude=flag(list[str], "An id to leave out. May be repeated."))
_ROLE = Flags(role=flag(str, "Whether the ids are of a destination (the default) or a source."))

Intake = Annotated[Given, Flags(options.FEATURES | _LATE | options.INTAKE | TABLE)]
File = Annotated[Path | None, typer.Argument(help="New events, laid out as the first ones were.")]
Destinations = Annotated[list[str], typer.Argument(help="The destinations' ids.")]
Sources = Annotated[list[str] | None, typer.Option(help="An id. May be repeated. By default, all.")]
Pair = Annotated[tuple[str, str], typer.Argument(help="A source's id, and a destination's.")]
Question = Annotated[Given, Flags(_SEEN | _ONLY | _AMONG | _EXCLUDE)]


def fit(
    data: options.Data,
    out: Annotated[Path, typer.Option(help="The folder to keep the model in.")],
    table: Table,
    given: Annotated[Given, Flags(_TRAINING | options.FEATURES | options.FITTING)],
    settings: options.Settings = None,
    device: options.Device = "auto",
) -> Result:
    """Train on all of DATA and save the model. Run it again to resume after an interruption."""
    from tgplug.deployment.links.builder import Recipe

    recipe = Recipe.of(given.get("model"), given.get("prior"))
    events = data if is_table(data) else load_links(data, table)
    given = options.with_periods(given) | table | options.link_settings(settings or ())
    with progress_bars() as progress:
        found = tgplug.Deployment.fit(
            events, out, device=device, progress=progress, **given
        ).status()
    say(f"Saved {recipe}, with a history of {found['events']:,} events, in {out}.")
    return {"events": found["events"], "nodes": found["nodes"], "model": str(recipe)}


def update(
    folder: options.Folder, given: Intake, file: File = None, device: options.Device = "auto"
) -> Result:
    """Log how well the model predicted FILE, then update it. A repeat changes nothing."""
    result = tgplug.Deployment(folder, device=device).update(file, **given)
    if result.get("before"):
        rows = [[name, *scores.values()] for name, scores in result["before"].items()]
        print_table("On the new events, before the update", ["", "Recall@20", "NDCG@20"], rows)
    print_outcomes(result)
    print_served(result)
    added = f"{result['new_events']:,} events"
    size = f"{result['events']:,}"
    if result["dry_run"]:
        say(f"Would add {added}, for a history of {size}. Nothing was saved.")
    else:
        say(f"Added {added}; the history holds {size}, in version {result['version']}.")
    return result


def observe(
    folder: options.Folder, given: Intake, file: File = None, device: options.Device = "auto"
) -> Result:
    """As update, but no weight moves."""
    return update(folder, given | {"learn": False}, file, device)


def retire(folder: options.Folder, ids: Destinations) -> Result:
    """Take destinations out of all answers, and keep their events."""
    return _retired(tgplug.Deployment(folder).retire(ids))


def restore(folder: options.Folder, ids: Destinations) -> Result:
    """Offer retired destinations again."""
    return _retired(tgplug.Deployment(folder).restore(ids))


def recommend(folder: options.Folder, given: Question, source: Sources = None) -> Result:
    """Rank destinations for each source. An unknown source gets a newcomer's ranking."""
    return _asked(folder, "recommend", "recommendations", source, **given)


def recommend_for(folder: options.Folder, ids: Destinations, given: Question) -> Result:
    """Rank destinations for a visitor who has just been to IDS. Nothing is stored."""
    return _asked(folder, "recommend_for", "recommendations", ids, **given)


def audience(folder: options.Folder, ids: Destinations, given: Annotated[Given, _SEEN]) -> Result:
    """List the likeliest sources for each of IDS."""
    return _asked(folder, "audience", "audience", ids, **given)


def explain(folder: options.Folder, pair: Pair, given: Annotated[Given, _TYPED]) -> Result:
    """List the reasons for the score of one pair, the strongest first."""
    return _asked(folder, "explain", "reasons", *pair, **given)


def similar(
    folder: options.Folder,
    ids: Annotated[list[str], typer.Argument(help="The ids to find similar ones for.")],
    given: Annotated[Given, Flags(_ANSWER | _AMONG | _ROLE)],
) -> Result:
    """List the destinations, or the sources, whose embeddings are closest to each of IDS."""
    return _asked(folder, "similar", "similar", ids, **given)


def embeddings(
    folder: options.Folder,
    out: Annotated[Path, options.ROWS],
    given: Annotated[Given, _ROLE],
    device: options.Device = "auto",
) -> Result:
    """Export the present embedding of every destination, or of every source."""
    found = tgplug.Deployment(folder, device=device).embeddings(**given)
    write_table(out, found.reset_index())
    rows, width = found.shape
    say(f"Wrote {rows:,} embeddings of width {width} to {out}.")
    return {"rows": rows, "width": width, "version": found.attrs["version"]}


def _asked(folder: Path, method: str, key: str, *ids: Any, device: str, **given: Any) -> Result:
    out = given.pop("out", None)
    table = getattr(tgplug.Deployment(folder, device=device), method)(*ids, **given)
    for name in table.attrs.get("unknown_sources", ()):
        warnings.warn(f"{name} is not in the history: ranked as new.", stacklevel=1)
    for name in table.attrs.get("unknown_ids", ()):
        if "," in name:
            raise SettingError(f"{name} is no id. Give each by itself, as in --among a --among b.")
        warnings.warn(f"{name} is not in the history: left out.", stacklevel=1)
    if out is None:
        print_table(key.capitalize(), list(table.columns), table.itertuples(index=False))
    else:
        write_table(out, table)
    return {key: table, **table.attrs}


def _retired(result: Result) -> Result:
    say(f"Version {result['version']} has {len(result['retired']):,} retired destination(s).")
    return result
