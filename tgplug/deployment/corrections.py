"""Tells a corrected export from a table that overlaps the history or comes from another store."""

from collections.abc import Callable
from dataclasses import replace

from tgplug.deployment.time_jumps import shown_time
from tgplug.errors import DataError
from tgplug.graph import Events, History
from tgplug.graph.events import already_in
from tgplug.graph.ragged import pair_key
from tgplug.io.events import Reading
from tgplug.online.update.arrival import Overlap, chance_of_twins

_NEARLY_ALL = 0.9
_NO_ACCIDENT = 0.001
_MANY_ROWS = 10
_SAMPLED_EVENTS = 20_000


def refuse_correction(events: Events, history: History, reading: Reading) -> None:
    """Raise if `events` look like another edition of what `history` holds for their span."""
    if not len(events) or not len(history):
        return
    overlap = Overlap(history.conform(events), history)
    if _is_correction(overlap, history):
        first, last = (shown_time(t, reading) for t in events.t[[0, -1]].tolist())
        raise DataError(
            f"The table looks like a corrected export: it lacks {int(overlap.missing.sum()):,} of "
            f"the {len(overlap.held):,} events that the history holds from {first} to {last}, and "
            "has others in their place. To replace all events of that span, pass replace=True "
            "(--replace), or undo the first export with rollback. To keep both, pass "
            "as_written=True (--as-written)."
        )


def _is_correction(overlap: Overlap, history: History) -> bool:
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
