"""One update: decide which of a table's events are new, score the model on them, and take them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tgplug._common import require_choice
from tgplug.deployment import tables
from tgplug.deployment.corrections import refuse_correction
from tgplug.deployment.ids import ids_of
from tgplug.deployment.links.attributes import AttributeTables, NewAttributes
from tgplug.deployment.links.builder import hand_over
from tgplug.deployment.links.rules import score_before
from tgplug.deployment.time_jumps import refuse_distant_past, shown_time
from tgplug.errors import LateEventError
from tgplug.graph import Events, History, as_events
from tgplug.io.events import Reading
from tgplug.io.parse.formats import Source
from tgplug.online import OnlineMetaWrapper, UpdateReport
from tgplug.online.settings import LATE_POLICIES
from tgplug.online.update.arrival import Arrival, as_sent, settle

Earlier = Callable[[int], OnlineMetaWrapper | None]
"""Loads the kept version with so many events, if only updates have followed it."""


@dataclass(frozen=True)
class Rules:
    """How to take a table. `Deployment.update` explains all but whether to `learn` from it."""

    learn: bool
    late: str | None
    replace: bool
    allow_time_jump: bool
    as_written: bool

    def __post_init__(self) -> None:
        if self.late is not None:
            require_choice("late (--late)", self.late, LATE_POLICIES)


def take(
    online: OnlineMetaWrapper,
    events: Source | None,
    features: AttributeTables,
    options: Mapping[str, Any],
    rules: Rules,
    earlier: Earlier,
) -> tuple[OnlineMetaWrapper, dict[str, Any]]:
    """The wrapper that has taken what is new in the tables, and what happened."""
    layout = online.notes["read_options"]
    if events is not None:
        reading = tables.read_later(
            events,
            options,
            layout,
            ids_of(online),
            online.history_model.history.events,
            allow_time_jump=rules.allow_time_jump,
            as_written=rules.as_written,
        )
        online.ids = reading.ids
        if "timezone" not in options:  # It tells the next table whether this one had zones.
            layout["timezone"] = reading.options["timezone"]
    encoding = options.get("encoding") or layout.get("encoding")
    schemas = online.notes.get("attributes", {})
    described = NewAttributes.read(features, ids_of(online), schemas, encoding)
    result = {
        "new_events": 0,
        "already_learned": False,
        "described": described.give_to(online),
        "forgotten": described.forgotten,
    }
    if events is None:
        return online, result
    result["forgotten"] += reading.forgotten
    if not len(table := as_events(reading.events)):
        return online, result
    arrival = _admit(online, table, reading, rules)
    counts = {
        "new_events": len(arrival.events),
        "late": arrival.late,
        "known": arrival.known,
        "replaced": len(arrival.replaced),
    }
    if not (counts["new_events"] or counts["replaced"]):
        return online, result | counts | {"already_learned": True}
    scores = score_before(online, _future(arrival, online.history_model.history))
    if rules.learn:
        online, report = _learn(online, arrival, earlier)
    else:
        report = online._take(arrival, learn=False)
    entry = {
        "file": tables.file_name(events),
        **counts,
        "last_time": online.model.last_time,
        **scores,
        **{key: getattr(report, key) for key in ("accepted", "reason", "waiting", "seconds")},
        "serving": report.serving,
        "reference_lead": report.lead,
        "reference_margin": report.margin,
        "lr": report.lr,
    }
    online.notes["learned"].append(_digest(table))
    online.notes["log"].append(entry)
    return online, result | entry


def _admit(online: OnlineMetaWrapper, events: Events, reading: Reading, rules: Rules) -> Arrival:
    model = online.history_model
    late = rules.late or online.settings.late
    nothing = Arrival(events[:0], known=len(events))
    if not rules.replace:
        if _was_learned(online.notes, _digest(events), len(events), late):
            return nothing
        if not rules.as_written:
            refuse_correction(events, model.history, reading)
        # The fingerprints of formats 1 and 2 left out the weights.
        if _was_learned(online.notes, events.fingerprint(), len(events), late):
            return nothing
    if len(model.history) and (rules.replace or late == "merge") and not rules.allow_time_jump:
        refuse_distant_past(reading, model.history["t"])
    if rules.replace or late in ("merge", "clamp"):
        return settle(model, events, "replace" if rules.replace else late)
    arrival = settle(model, events, "merge")
    if arrival.late and (late == "refuse" or arrival.late == len(arrival.events)):
        first = shown_time(arrival.events.t[0].item(), reading)
        last = shown_time(model.history["t"][-1].item(), reading)
        cause = f"{arrival.late:,} of the events are older than the history"
        if late == "drop":
            cause = f"Dropping late events would leave nothing: all {arrival.late:,} are late"
        raise LateEventError(
            f"{cause}: they start at {first}, and it has reached {last}. To take them at their "
            'own times, pass late="merge" (--late merge). If the history\'s last time is the wrong '
            "one, go back with rollback."
        )
    return settle(model, events, "drop") if late == "drop" else arrival


def _learn(
    online: OnlineMetaWrapper, arrival: Arrival, earlier: Earlier
) -> tuple[OnlineMetaWrapper, UpdateReport]:
    """Update `online` or, for a file of the past, the version from before its periods.

    That version learns those periods again, so that its weights too are those of files in order.
    """
    past = online.history_model.history.events
    merge = online._merge_of(arrival)
    before = past[: len(past) - merge.depth]
    again = earlier(len(before)) if merge.depth and not len(merge.on_time) else None
    if again is None or _digest(again.history_model.history.events) != _digest(before):
        return online, online._take(arrival, learn=True)
    hand_over(online, again)
    reports = [again._take(Arrival(period), learn=True) for period in merge.periods()]
    return again, replace(reports[-1], seconds=sum(report.seconds for report in reports))


def _was_learned(notes: dict[str, Any], fingerprint: str, rows: int, late: str) -> bool:
    """Whether an earlier call took all that this one could take of the same table.

    Unlike the history, this also knows a table whose events have been replaced or have expired.
    """
    fitted, *later = notes["learned"]
    tries = [entry for seen, entry in zip(later, notes["log"], strict=False) if seen == fingerprint]
    if fingerprint == fitted or any(e["new_events"] + e["known"] == rows for e in tries):
        return True
    return late in ("refuse", "drop") and any(entry["new_events"] for entry in tries)


def _future(arrival: Arrival, history: History) -> Events:
    """The events to score the model on. It has seen what followed a late or a corrected one."""
    events = arrival.events
    if not len(history):
        return events
    t = as_sent(events).t
    newest = history["t"][-1]
    return events[t > newest if len(arrival.replaced) else t >= newest]


def _digest(events: Events) -> str:
    return events.fingerprint(attributes=True)
