"""Commands on a deployment's folder: they train a link model, ask it, and look after either kind.

Those that need no model go through `Folder`, and so do not wait for torch.
"""

import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import tgplug
from tgplug.cli import options, output
from tgplug.cli.options import TABLE, Alarm, Flags, Given, Result, Table, flag, is_table, load_links
from tgplug.cli.output import print_table, progress_bars, say
from tgplug.deployment.folder import Folder, rejections
from tgplug.errors import SettingError
from tgplug.storage import Store

_TRAINING = Flags(
    options.PERIODS | options.BUILDING,
    share=flag(float, "Train on this newest share of the events, and only observe the others."),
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
_SHOWN_UPDATES = 10
_SERVED = {
    "learner": "the learner's weights",
    "earlier": "weights from an earlier update",
    "reference": "the reference weights, which are those of the fit",
}
_REFIT = Flags(options.PERIODS, epochs=flag(int, "By default, as in the last fit.", min=0))
_TO = typer.Option(help="The version to go back to. By default, the one before.")
Assignments = Annotated[list[str] | None, typer.Argument(help="NAME=VALUE, such as lr=0.0005.")]
Check = Annotated[bool, typer.Option("--check", help="Exit 1 if it needs attention, and say why.")]
Copy = Annotated[Path, typer.Argument(help="A new or empty folder.")]
Ids = Annotated[list[str] | None, typer.Option(help="An id in this role. May be repeated.")]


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
        run = tgplug.Deployment.fit(events, out, device=device, progress=progress, **given)
    found = run.status()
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
    output.print_outcomes(result)
    _print_served(result)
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
    output.write_table(out, found.reset_index())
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
        output.write_table(out, table)
    return {key: table, **table.attrs}


def _retired(result: Result) -> Result:
    say(f"Version {result['version']} has {len(result['retired']):,} retired destination(s).")
    return result


def status(folder: options.Folder, check: Check = False, plot: options.Plot = None) -> Result:
    """Show the kept versions and the model's lead over simple rules. Exits 1 on damage."""
    found = Folder(folder).status()
    if plot is not None:
        output.save_plot(tgplug.plots.lead_over_time(found), plot)
    if not check:
        _print_status(found)
    elif not found["concerns"]:
        say(f"Version {found['version']} needs no attention.")
    for sentence in filter(None, [*found["concerns"], found["advice"]]):
        say(sentence)
    return Alarm(found) if found["concerns" if check else "damaged"] else found


def verify(folder: options.Folder) -> Result:
    """Name each damaged file and the newest whole version. Exits 1 on damage."""
    found = Folder(folder).verify()
    for name, cause in found["damaged"].items():
        say(f"{name} is damaged: {cause}.")
    say(found["advice"] or f"Every kept version is whole: {', '.join(map(str, found['whole']))}.")
    return Alarm(found) if found["damaged"] else found


def backup(folder: options.Folder, copy: Copy) -> Result:
    """Copy every kept version, checked, while others read and write."""
    result = Folder(folder).backup(copy)
    say(f"{copy} holds version {result['version']}, with {result['events']:,} events.")
    return result


def rollback(folder: options.Folder, to: Annotated[int | None, _TO] = None) -> Result:
    """Undo the newest version, with its events, weights and settings."""
    result = Folder(folder).rollback(to=to)
    say(f"Back at version {result['version']}; the history holds {result['events']:,}.")
    return result


def configure(folder: options.Folder, settings: Assignments = None) -> Result:
    """Change settings for the updates to come, as a new version. Without any, show them."""
    if settings:
        run = _either_kind(folder)
        parse = options.link_settings if isinstance(run, tgplug.Deployment) else options.assignments
        found = run.configure(**parse(settings))
    else:
        found = Folder(folder).settings()
    shown = {"keep": found["keep"], **found["settings"]}
    rows = [[name, str(value)] for name, value in shown.items()]
    print_table(f"Version {found['version']}", ["Setting", "Value"], rows)
    return found


def refit(
    folder: options.Folder, given: Annotated[Given, _REFIT], device: options.Device = "auto"
) -> Result:
    """Train anew on the stored history, as a new version. Until then the old one serves."""
    run = _either_kind(folder, device)
    if given and not isinstance(run, tgplug.Deployment):
        raise SettingError("--periods and --epochs are for link models, so leave them out.")
    with progress_bars() as progress:
        result = run.refit(progress=progress, **options.with_periods(given))
    say(f"Trained anew on {result['events']:,} events, as version {result['version']}.")
    return result


def forget(folder: options.Folder, source: Ids = None, destination: Ids = None) -> Result:
    """Erase nodes' events, ids, attributes, labels and embeddings from every kept version."""
    result = _either_kind(folder).forget(sources=source or (), destinations=destination or ())
    say(f"Erased {result['removed']:,} events; the history holds {result['events']:,}.")
    return result


def _either_kind(
    folder: Path, device: str = "cpu"
) -> "tgplug.Deployment | tgplug.ClassifierDeployment":
    classifies = Store(folder).manifest().kind == tgplug.ClassifierDeployment.KIND
    return (tgplug.ClassifierDeployment if classifies else tgplug.Deployment)(folder, device=device)


def _print_status(found: dict[str, Any]) -> None:
    print(
        f"Version {found['version']} holds {found['events']:,} events. The folder takes "
        f"{found['bytes'] / 1e6:,.1f} MB, and keeps up to {found['keep']} version(s)."
    )
    rows = []
    for one in found["versions"]:
        name = str(one["version"]) + ("" if one["version"] in found["whole"] else " (damaged)")
        rows.append([name, one["action"], one["saved_at"], f"{one['events']:,}"])
    print_table("Versions", ["Version", "Made by", "Saved at", "Events"], rows)
    if found["lead"]:
        _print_leads(found)
    else:
        print("The model's lead over simple rules is measured from its first update on.")
    _print_served(found)
    for number, reason in list(rejections(found["updates"]).items())[-_SHOWN_UPDATES:]:
        say(f"Update {number} was rejected: {reason}.")


def _print_leads(found: dict[str, Any]) -> None:
    overall = found["lead"]
    first = next(iter(overall.values()))
    numbered = [(n, entry) for n, entry in enumerate(found["updates"], start=1) if entry["lead"]]
    rows = []
    for number, entry in numbered[-_SHOWN_UPDATES:]:
        about = f"{number}: {entry.get('file') or 'a table'}", f"{entry['new_events']:,}"
        own = entry["before"]["model"][first["metric"]]
        rows.append([*about, own, *(_shown(entry["lead"].get(rule)) for rule in overall)])
    rows.append([f"Last {first['updates']}", "", "", *map(_shown, overall.values())])
    for name, leads in found["lead_by_type"].items():
        rows.append([f"Type {name}", "", "", *map(_shown, leads.values())])
    header = ["Update", "Events", first["metric"], *(f"Lead over {rule}" for rule in overall)]
    print_table("On each update's events, before learning them", header, rows)
    verdicts = {rule: _verdict(lead) for rule, lead in overall.items()}
    is_sampled = any(one.get("sources", 0) > one.get("scored", 0) for _, one in numbered)
    sample = " Large updates are scored on a sample of their sources, which widens it." * is_sampled
    output.print_legend({"±": f"Half the width of a 95% interval.{sample}", **verdicts})


def _print_served(result: Result) -> None:
    """Which weights an update, or the last one that trained, left in service."""
    if result.get("lr") is None:
        return
    say(f"It serves {_SERVED[result['serving']]}, and last trained at lr={result['lr']:.2g}.")
    if lead := _shown({"mean": result["reference_lead"], "margin": result["reference_margin"]}):
        say(f"Their lead over the reference, in mean reciprocal rank, is {lead}.")


def _shown(lead: dict[str, Any] | None) -> str | None:
    if lead is None or lead["mean"] is None:
        return None
    return f"{lead['mean']:+.3f}" + ("" if lead["margin"] is None else f" ± {lead['margin']:.3f}")


def _verdict(lead: dict[str, Any]) -> str:
    if lead["margin"] is None:
        return "Too little has been scored to tell."
    if abs(lead["mean"]) <= lead["margin"]:
        return "The difference from this rule is within chance."
    if lead["mean"] > 0:
        return "The model is ahead of this rule."
    return "The model is behind this rule. Try `tgplug refit`."
