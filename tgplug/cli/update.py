"""`tgplug update`: score a deployed model on new events, then learn from them."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tgplug.cli import options
from tgplug.cli.table_options import TableOptions, read_file, with_table_options
from tgplug.cli.terminal import print_json, print_table, shown_time
from tgplug.errors import LateEventError

if TYPE_CHECKING:
    from tgplug.graph import Events
    from tgplug.online import OnlineMetaWrapper

_METRICS = ("recall@20", "ndcg@20")
_POPULARITY_PERIODS = 30


@with_table_options
def update(
    folder: options.Folder,
    file: Annotated[Path, typer.Argument(help="The new events, laid out as the first ones were.")],
    table: TableOptions,
    late: Annotated[
        str, typer.Option(help="refuse, drop or clamp events that are older than the history.")
    ] = "refuse",
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Log how well the model predicted FILE, then update it. A repeated file changes nothing."""
    from tgplug.cli import deployment
    from tgplug.graph import as_events

    place = options.pick_device(device)
    deployment.saved_notes(folder)  # Before a lock file is made in what may be the wrong folder.
    with deployment.exclusive(folder):
        online, ids = deployment.open_deployment(folder, place)
        earlier = online.notes["read_options"]
        inherited = tuple(earlier.keys() - table.keys())
        reading = read_file(file, {**earlier, **table, "inherited": inherited}, ids=ids)
        events = as_events(reading.events)
        repeated = events.fingerprint() in online.notes["learned"]
        entry: dict[str, Any] = {}
        if len(events) and not repeated:
            online.ids = reading.ids
            dates = reading.options["time_format"] != "number"
            entry = {"file": file.name} | _learn(online, events, late, dates=dates)
            online.notes["learned"].append(events.fingerprint())
            online.notes["log"].append(entry)
            online.save(folder)
        deployment.write_log(folder, online.notes)
    size = len(online.logged.history)
    if as_json:
        print_json({"new_events": 0, **entry, "events": size, "already_learned": repeated})
        return
    if entry.get("before"):
        rows = [[name, *scores.values()] for name, scores in entry["before"].items()]
        print_table("On the new events, before the update", ["", "Recall@20", "NDCG@20"], rows)
    if repeated:
        print("These events were learned before, so nothing changed.")
    if entry.get("late"):
        print(f"Late events ({late}): {entry['late']:,}.")
    if entry.get("known"):
        print(f"Left out {entry['known']:,} events that the history already holds.")
    if entry.get("reason"):
        print(f"Kept the earlier weights: {entry['reason']}.")
    print(f"Added {entry.get('new_events', 0):,} events; the history holds {size:,}.")


def _learn(
    online: "OnlineMetaWrapper", events: "Events", late: str, *, dates: bool
) -> dict[str, Any]:
    from tgplug._common import require_choice
    from tgplug.online.late import LATE_POLICIES, settle_late

    require_choice("--late", late, LATE_POLICIES)
    history = online.logged.history
    events, newest = history.conform(events), history["t"][-1]
    older = events.t < newest
    if late == "refuse" and older.any():
        first, last = (shown_time(t.item(), is_date=dates) for t in (events.t[0], newest))
        raise LateEventError(
            f"{int(older.sum()):,} of the events are older than the history: they start at "
            f"{first}, and it has reached {last}. Add --late drop or --late clamp to take the "
            "file anyway."
        )
    admitted, late_count, known = settle_late(online.logged, events, late)
    before = _scores(online, admitted) if len(admitted) else {}
    report = asdict(online.update(admitted))
    kept = {name: report[name] for name in ("accepted", "reason", "seconds")}
    last_time = online.model.last_time
    return {
        "new_events": len(admitted),
        "late": late_count,
        "known": known,
        "last_time": last_time,
        "before": before,
    } | kept


def _scores(online: "OnlineMetaWrapper", events: "Events") -> dict[str, dict[str, float]]:
    """The model's and the heuristics' accuracy on `events`, which none of them has seen."""
    import torch

    from tgplug.cli.recipe import BASELINES
    from tgplug.evaluation.ranking import rank_period
    from tgplug.models import build_model
    from tgplug.online import OnlineMetaWrapper

    past = online.logged.history.events
    rivals = {"model": online}
    for name in BASELINES:
        rule = OnlineMetaWrapper(build_model(name, past).to(past.t.device))
        rivals[name] = rule.fit(past, periods=min(_POPULARITY_PERIODS, len(past)))
    destinations = torch.cat([past.dst, events.dst]).unique()
    ranked = {name: rank_period(one, events, past, destinations) for name, one in rivals.items()}
    return {name: {key: metrics[key] for key in _METRICS} for name, metrics in ranked.items()}
