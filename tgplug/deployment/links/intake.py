"""One update: decide which of a table's events are new, score the model on them, and learn."""

from typing import Any

from tgplug.deployment.links.rules import score_before
from tgplug.deployment.time_jumps import refuse_time_jump, shown_time
from tgplug.errors import LateEventError
from tgplug.graph import Events, as_events
from tgplug.graph.events import already_in
from tgplug.io.events import Reading
from tgplug.online import OnlineMetaWrapper
from tgplug.online.update.window import FEW_ROWS, Arrival, settle_late


def learn(
    online: OnlineMetaWrapper,
    reading: Reading,
    *,
    file: str | None,
    late: str,
    allow_time_jump: bool,
) -> dict[str, Any]:
    """Give `online` and its log the events of `reading` that are new, and say what happened."""
    events = as_events(reading.events)
    history = online.history_model.history
    if not len(events):
        return {}
    if _was_learned(online.notes, events, late):
        return {"already_learned": True}
    if not allow_time_jump:
        refuse_time_jump(reading, history["t"])
    arrival = _arrive(online, history.conform(events), late, reading)
    counts = {"new_events": len(arrival.events), "late": arrival.late, "known": arrival.known}
    if not len(arrival.events):
        return counts | {"already_learned": True}
    scores = score_before(online, arrival.events)
    stored = online.settings.late
    online.late = "refuse"  # Late events are settled already.
    report = online.update(arrival.events)
    online.late = stored
    entry = {
        "file": file,
        **counts,
        "last_time": online.model.last_time,
        **scores,
        **{key: getattr(report, key) for key in ("accepted", "reason", "waiting", "seconds")},
        "serving": report.serving,
        "reference_lead": report.lead,
        "reference_margin": report.margin,
        "lr": report.lr,
    }
    online.notes["learned"].append(events.fingerprint())
    online.notes["log"].append(entry)
    return entry


def _was_learned(notes: dict[str, Any], events: Events, late: str) -> bool:
    """Whether an earlier call took all that this one could take of the same events."""
    fingerprint = events.fingerprint()
    fitted, *later = notes["learned"]
    tries = [entry for seen, entry in zip(later, notes["log"], strict=False) if seen == fingerprint]
    if fingerprint == fitted or any(e["new_events"] + e["known"] == len(events) for e in tries):
        return True
    return late != "clamp" and any(entry["new_events"] for entry in tries)


def _arrive(online: OnlineMetaWrapper, events: Events, late: str, reading: Reading) -> Arrival:
    model = online.history_model
    newest = model.newest()
    if newest is None:
        return settle_late(model, events, late)
    older = int((events.t < newest).sum())
    if late == "refuse" and not older:
        # With whole dates, an export can overlap the history without a single late event.
        overlap = settle_late(model, events, "drop")
        return overlap if overlap.known > FEW_ROWS else settle_late(model, events, late)
    dated = reading.options["time_format"] != "number"
    first, last = (shown_time(t.item(), dated=dated) for t in (events.t[0], newest))
    times = f"they start at {first}, and it has reached {last}"
    if late == "refuse":
        raise LateEventError(
            f"{older:,} of the events are older than the history: {times}. To take the others, "
            'pass late="drop" (--late drop); to take all, late="clamp" (--late clamp).'
        )
    arrival = settle_late(model, events, late)
    if not len(arrival.events) and (lost := int((~already_in(events, model.history.events)).sum())):
        raise LateEventError(
            f"Dropping late events would leave nothing: all {lost:,} that the history lacks are "
            f'older than it, as {times}. To take them, pass late="clamp" (--late clamp). If the '
            "history's last time is the wrong one, go back with rollback."
        )
    return arrival
