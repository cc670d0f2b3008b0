"""Commands that look after a folder of either kind.

Those that need no model go through `Folder`, and so do not wait for torch.
"""

from pathlib import Path
from typing import Annotated, Any

import typer

import tgplug
from tgplug.cli import options
from tgplug.cli.terminal import print_json, print_legend, print_result, print_table, printable
from tgplug.deployment.folder import Folder
from tgplug.deployment.monitoring import rejections

_SHOWN_UPDATES = 10
_SERVED = {
    "learner": "the learner's weights",
    "earlier": "weights from an earlier update",
    "reference": "the reference weights, which are those of the fit",
}


def status(
    folder: options.Folder,
    check: Annotated[
        bool, typer.Option("--check", help="Say only whether it needs attention, and exit 1 if so.")
    ] = False,
    plot: options.Plot = None,
    as_json: options.Json = False,
) -> None:
    """Show the kept versions and the model's lead over simple rules. Exits 1 on damage."""
    if plot is not None:
        options.check_plot_path(plot)
    found = Folder(folder).status()
    if plot is not None:
        options.save_plot(tgplug.plots.lead_over_time(found), plot)
    if as_json:
        print_json(found)
    else:
        if not check:
            _print_status(found)
        elif not found["concerns"]:
            print(f"Version {found['version']} needs no attention.")
        for sentence in filter(None, [*found["concerns"], found["advice"]]):
            print(printable(sentence))
    if found["concerns" if check else "damaged"]:
        raise typer.Exit(1)


def verify(folder: options.Folder, as_json: options.Json = False) -> None:
    """Name each damaged file and the newest whole version. Exits 1 on damage."""
    found = Folder(folder).verify()
    if not as_json:
        for name, cause in found["damaged"].items():
            print(f"{name} is damaged: {cause}.")
    whole = f"Every kept version is whole: {', '.join(map(str, found['whole']))}."
    print_result(found, found["advice"] or whole, as_json=as_json)
    if found["damaged"]:
        raise typer.Exit(1)


def backup(
    folder: options.Folder,
    copy: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    as_json: options.Json = False,
) -> None:
    """Copy every kept version, checked, while others read and write."""
    result = Folder(folder).backup(copy)
    sentence = f"{copy} holds version {result['version']}, with {result['events']:,} events."
    print_result(result, sentence, as_json=as_json)


def rollback(
    folder: options.Folder,
    to: Annotated[
        int | None, typer.Option(help="The version to go back to. By default, the one before.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Undo the newest version, with its events, weights and settings."""
    result = Folder(folder).rollback(to)
    sentence = f"Back at version {result['version']}; the history holds {result['events']:,}."
    print_result(result, sentence, as_json=as_json)


def configure(
    folder: options.Folder,
    settings: Annotated[
        list[str] | None,
        typer.Argument(help="NAME=VALUE, such as lr=0.0005, late=drop or keep=10."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Change settings for the updates to come, as a new version. Without any, show them."""
    if settings:
        run = either_kind(folder)
        is_links = isinstance(run, tgplug.Deployment)
        parse = options.parse_settings if is_links else options.assignments
        found = run.configure(**parse(settings))
    else:
        found = Folder(folder).settings()
    if as_json:
        print_json(found)
    else:
        shown = {"keep": found["keep"], **found["settings"]}
        rows = [[name, str(value)] for name, value in shown.items()]
        print_table(f"Version {found['version']}", ["Setting", "Value"], rows)


def forget(
    folder: options.Folder,
    source: Annotated[
        list[str] | None, typer.Option(help="A source's id. May be repeated.")
    ] = None,
    destination: Annotated[
        list[str] | None, typer.Option(help="A destination's id. May be repeated.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Erase nodes' events, ids, attributes, labels and embeddings from every kept version."""
    result = either_kind(folder).forget(sources=source or (), destinations=destination or ())
    sentence = f"Erased {result['removed']:,} events; the history holds {result['events']:,}."
    print_result(result, sentence, as_json=as_json)


def either_kind(
    folder: Path, device: Any = "cpu"
) -> "tgplug.Deployment | tgplug.ClassifierDeployment":
    classifies = Folder(folder).store.manifest().kind == tgplug.ClassifierDeployment.KIND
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
    if found["serving"]:
        print(f"It serves {_SERVED[found['serving']]}, and last trained at lr={found['lr']:.2g}.")
    if lead := _with_margin({"mean": found["reference_lead"], "margin": found["reference_margin"]}):
        print(f"Their lead over the reference, in mean reciprocal rank, is {lead}.")
    for number, reason in list(rejections(found["updates"]).items())[-_SHOWN_UPDATES:]:
        print(printable(f"Update {number} was rejected: {reason}."))


def _print_leads(found: dict[str, Any]) -> None:
    overall = found["lead"]
    first = next(iter(overall.values()))
    numbered = [(n, entry) for n, entry in enumerate(found["updates"], start=1) if entry["lead"]]
    rows = [
        [
            f"{number}: {entry.get('file') or 'a table'}",
            f"{entry['new_events']:,}",
            entry["before"]["model"][first["metric"]],
            *(_with_margin(entry["lead"].get(rule)) for rule in overall),
        ]
        for number, entry in numbered[-_SHOWN_UPDATES:]
    ]
    rows.append([f"Last {first['updates']}", "", "", *map(_with_margin, overall.values())])
    header = ["Update", "Events", first["metric"], *(f"Lead over {rule}" for rule in overall)]
    print_table("On each update's events, before learning them", header, rows)
    verdicts = {rule: _verdict(lead) for rule, lead in overall.items()}
    print_legend({"±": "Half the width of a 95% interval.", **verdicts})


def _with_margin(lead: dict[str, Any] | None) -> str | None:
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
