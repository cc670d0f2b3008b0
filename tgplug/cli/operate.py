"""Commands that look after a folder of either kind.

Those that need no model go through `Folder`, and so do not wait for torch.
"""

from pathlib import Path
from typing import Annotated, Any

import typer

import tgplug
from tgplug.cli import options
from tgplug.cli.command import Alarm, Flags, Given, Result, flag
from tgplug.cli.terminal import (
    print_legend,
    print_served,
    print_table,
    progress_bars,
    say,
    with_margin,
)
from tgplug.deployment.folder import Folder
from tgplug.deployment.monitoring import rejections
from tgplug.errors import SettingError
from tgplug.storage import Store

_SHOWN_UPDATES = 10
_TRAINING = Flags(options.PERIODS, epochs=flag(int, "By default, as in the last fit.", min=0))
Ids = Annotated[list[str] | None, typer.Option(help="An id in this role. May be repeated.")]


def status(
    folder: options.Folder,
    check: Annotated[
        bool, typer.Option("--check", help="Say only whether it needs attention, and exit 1 if so.")
    ] = False,
    plot: options.Plot = None,
) -> Result:
    """Show the kept versions and the model's lead over simple rules. Exits 1 on damage."""
    found = Folder(folder).status()
    if plot is not None:
        options.save_plot(tgplug.plots.lead_over_time(found), plot)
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


def backup(
    folder: options.Folder, copy: Annotated[Path, typer.Argument(help="A new or empty folder.")]
) -> Result:
    """Copy every kept version, checked, while others read and write."""
    result = Folder(folder).backup(copy)
    say(f"{copy} holds version {result['version']}, with {result['events']:,} events.")
    return result


def rollback(
    folder: options.Folder,
    to: Annotated[
        int | None, typer.Option(help="The version to go back to. By default, the one before.")
    ] = None,
) -> Result:
    """Undo the newest version, with its events, weights and settings."""
    result = Folder(folder).rollback(to=to)
    say(f"Back at version {result['version']}; the history holds {result['events']:,}.")
    return result


def configure(
    folder: options.Folder,
    settings: Annotated[
        list[str] | None,
        typer.Argument(help="NAME=VALUE, such as lr=0.0005, late=drop or keep=10."),
    ] = None,
) -> Result:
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
    folder: options.Folder, given: Annotated[Given, _TRAINING], device: options.Device = "auto"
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
    rows = [
        [
            str(one["version"]) + ("" if one["version"] in found["whole"] else " (damaged)"),
            one["action"],
            one["saved_at"],
            f"{one['events']:,}",
        ]
        for one in found["versions"]
    ]
    print_table("Versions", ["Version", "Made by", "Saved at", "Events"], rows)
    if found["lead"]:
        _print_leads(found)
    else:
        print("The model's lead over simple rules is measured from its first update on.")
    print_served(found)
    for number, reason in list(rejections(found["updates"]).items())[-_SHOWN_UPDATES:]:
        say(f"Update {number} was rejected: {reason}.")


def _print_leads(found: dict[str, Any]) -> None:
    overall = found["lead"]
    first = next(iter(overall.values()))
    numbered = [(n, entry) for n, entry in enumerate(found["updates"], start=1) if entry["lead"]]
    rows = [
        [
            f"{number}: {entry.get('file') or 'a table'}",
            f"{entry['new_events']:,}",
            entry["before"]["model"][first["metric"]],
            *(_shown(entry["lead"].get(rule)) for rule in overall),
        ]
        for number, entry in numbered[-_SHOWN_UPDATES:]
    ]
    rows.append([f"Last {first['updates']}", "", "", *map(_shown, overall.values())])
    for name, leads in found["lead_by_type"].items():
        rows.append([f"Type {name}", "", "", *map(_shown, leads.values())])
    header = ["Update", "Events", first["metric"], *(f"Lead over {rule}" for rule in overall)]
    print_table("On each update's events, before learning them", header, rows)
    verdicts = {rule: _verdict(lead) for rule, lead in overall.items()}
    is_sampled = any(one.get("sources", 0) > one.get("scored", 0) for _, one in numbered)
    sample = " Large updates are scored on a sample of their sources, which widens it." * is_sampled
    print_legend({"±": f"Half the width of a 95% interval.{sample}", **verdicts})


def _shown(lead: dict[str, Any] | None) -> str | None:
    return with_margin(lead["mean"], lead["margin"]) if lead else None


def _verdict(lead: dict[str, Any]) -> str:
    if lead["margin"] is None:
        return "Too little has been scored to tell."
    if abs(lead["mean"]) <= lead["margin"]:
        return "The difference from this rule is within chance."
    if lead["mean"] > 0:
        return "The model is ahead of this rule."
    return "The model is behind this rule. Try `tgplug refit`."
