"""Which of a table's events are taken: no repeats, no unannounced correction, and late ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tgplug._common import require_choice
from tgplug.core import HistoryModel
from tgplug.deployment.time_jumps import refuse_distant_past, shown_time
from tgplug.errors import DataError, LateEventError
from tgplug.graph import Events, History, as_events
from tgplug.graph.events import already_in
from tgplug.graph.ragged import pair_key
from tgplug.io.events import Reading
from tgplug.online.settings import LATE_POLICIES
from tgplug.online.update.arrival import Arrival, Overlap, chance_of_twins, settle

_NEARLY_ALL = 0.9
_NO_ACCIDENT = 0.001
_MANY_ROWS = 10
_SAMPLED_EVENTS = 20_000


@dataclass(frozen=True)
class Rules:
    """How to take a table, as `Deployment.update` explains."""

    late: str
    replace: bool
    allow_time_jump: bool
    as_written: bool

    def __post_init__(self) -> None:
        require_choice("late (--late)", self.late, LATE_POLICIES)


def admit(model: HistoryModel, reading: Reading, rules: Rules, notes: dict[str, Any]) -> Arrival:
    """What `model` is to take of `reading`. The `notes` remember the table."""
    events = as_events(reading.events)
    history = model.history
    if not len(events) or _is_repeat(events, history, reading, rules, notes):
        return Arrival(events[:0], known=len(events))
    if len(history) and (rules.replace or rules.late == "merge") and not rules.allow_time_jump:
        refuse_distant_past(reading, history["t"])
    if not rules.replace and rules.late in ("refuse", "drop"):
        _refuse_late(model, reading, rules.late)
    policy = "merge" if rules.late == "refuse" else rules.late  # Repeats are no late events.
    arrival = settle(model, events, "replace" if rules.replace else policy)
    notes["learned"][events.fingerprint(attributes=True)] = len(arrival.events) + arrival.known
    if len(arrival.replaced):
        notes["has_replaced"] = True
    return arrival


def counts(arrival: Arrival) -> dict[str, int]:
    return {
        "new_events": len(arrival.events),
        "late": arrival.late,
        "known": arrival.known,
        "replaced": len(arrival.replaced),
    }


def _is_repeat(
    events: Events, history: History, reading: Reading, rules: Rules, notes: dict[str, Any]
) -> bool:
    """Whether an earlier call took all that this one could. Raises for another edition of it.

    Unlike the history, the notes also know a table whose events have been replaced or have expired.
    """

    def was_taken(fingerprint: str) -> bool:
        least = 1 if rules.late in ("refuse", "drop") else len(events)
        return bool(notes["learned"].get(fingerprint, 0) >= least)

    if rules.replace:
        return False
    overlap = Overlap(history.conform(events), history)
    is_correction = bool(len(history)) and _is_correction(overlap, history)
    first, last = (shown_time(t, reading) for t in events.t[[0, -1]].tolist())
    if was_taken(events.fingerprint(attributes=True)):
        is_gone = 2 * overlap.known.sum() < len(events) and not is_correction
        if not (is_gone and notes.get("has_replaced")):
            return True
        if not rules.as_written:
            raise DataError(
                f"This table was learned before, but its events from {first} to {last} have been "
                "replaced since. If they are another store's and belong in the history, pass "
                "as_written=True (--as-written)."
            )
        return False
    if is_correction and not rules.as_written:
        raise DataError(
            f"The table looks like a corrected export: it lacks {int(overlap.missing.sum()):,} of "
            f"the {len(overlap.held):,} events that the history holds from {first} to {last}, and "
            "has others in their place. To replace all events of that span, pass replace=True "
            "(--replace), or undo the first export with rollback. To keep both, pass "
            "as_written=True (--as-written)."
        )
    return was_taken(events.fingerprint())  # Formats 1 and 2 left out the weights.


def _refuse_late(model: HistoryModel, reading: Reading, policy: str) -> None:
    new = settle(model, reading.events, "merge")
    if new.late and (policy == "refuse" or new.late == len(new.events)):
        first = shown_time(new.events.t[0].item(), reading)
        last = shown_time(model.history["t"][-1].item(), reading)
        cause = f"{new.late:,} of the events are older than the history"
        if policy == "drop":
            cause = f"Dropping late events would leave nothing: all {new.late:,} are late"
        raise LateEventError(
            f"{cause}: they start at {first}, and it has reached {last}. To take them at their "
            'own times, pass late="merge" (--late merge). If the history\'s last time is the wrong '
            "one, go back with rollback."
        )


def _is_correction(overlap: Overlap, history: History) -> bool:
    """Whether the rows are another edition of what is held, and no overlap or other store."""
    rows = overlap.rows
    added = rows[~overlap.known & (rows.t <= history["t"][-1])]
    gone = overlap.held[overlap.missing]
    if len(added) and added.t[0] > rows.t[0]:  # An export may begin amid the events of one time.
        gone = gone[gone.t > rows.t[0]]
    if not len(added) or not len(gone):
        return False
    known = int(overlap.known.sum())
    if known >= _NEARLY_ALL * (known + max(len(added), len(gone))):
        return True
    if len(added) == len(gone) and already_in(_but_for_values(added), _but_for_values(gone)).all():
        return True
    samples = rows, overlap.held, history.events[-_SAMPLED_EVENTS:]

    def is_edit(key: Callable[[Events], Events], least: float) -> bool:
        """Whether at least so many added rows, and more than by chance, match one that is gone."""
        found = int(already_in(key(added), key(gone)).sum())
        chance = chance_of_twins(found, len(added), *map(key, samples)) if found >= least else 1
        return chance < _NO_ACCIDENT

    most = max(len(added) / 2, _MANY_ROWS)
    # Rows that differ in an id are weak evidence, unless the other rows are as they were.
    some = 1 if known >= len(added) else most
    return (
        is_edit(_but_for_values, 1)
        or is_edit(lambda events: replace(events, src=events.dst), some)
        or is_edit(lambda events: replace(events, dst=events.src), some)
        or is_edit(_but_for_times, most)
    )


def _but_for_values(events: Events) -> Events:
    return replace(events, msg=events.msg[:, :0])


def _but_for_times(events: Events) -> Events:
    """Times that are shifted or rounded leave each pair after the same one as before."""
    before = pair_key(events.src, events.dst).roll(1)
    return replace(events, t=before)[before.argsort()]
