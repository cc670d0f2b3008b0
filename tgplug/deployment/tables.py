"""How a deployment takes a table of events. Each later one is read as the first was.

Repeats are left out. A table that cannot be meant is refused: one with a time that is too far from
all the others, with ids that cannot mean what they say, or with edited versions of held events.
"""

import os
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from tgplug._common import require_choice
from tgplug.core import HistoryModel
from tgplug.datasets import LinkDataset
from tgplug.deployment.base import Deployed, ids_of
from tgplug.errors import DataError, EventError, LateEventError, SettingError
from tgplug.graph import Events, History, as_events
from tgplug.graph.events import already_in
from tgplug.graph.ragged import pair_key
from tgplug.io.events import Reading, read_table
from tgplug.io.id_map import OTHER_ROLE, ROLES, IdMap, Role
from tgplug.io.parse.cells import STATED
from tgplug.io.parse.formats import Source
from tgplug.io.parse.table import READ_OPTIONS, ReadOptions
from tgplug.online.settings import LATE_POLICIES
from tgplug.online.update.arrival import Arrival, Overlap, chance_of_twins, settle
from tgplug.storage.manifest import Version

Layout = Mapping[str, Any]
"""How the events were read. Their encoding and zone are those of the other tables too."""
_DAY = 86_400
# Pauses in a dated stream that need no explanation. Within a table, one mistyped year is too long.
_WITHIN_A_TABLE = 300 * _DAY
_BETWEEN_TABLES = 3 * 365 * _DAY
_SPANS_IN_UNKNOWN_UNITS = 10
# The last few rows of a table are strays if they follow a pause several times the stream's longest.
_ROWS_FOR_A_STRAY = 40
_LEAST_ROWS = 10
_PAUSES = 3
_CURE = (
    "Correct the time or its unit or, if it is right, pass allow_time_jump=True "
    "(--allow-time-jump)."
)
Ends = dict[Role, np.ndarray]
"""The node [E] of each event, by role."""

_AS_WRITTEN = "If the table is right, pass as_written=True (--as-written)."
_RECURRING_NODES = 5
_COINCIDENCES = 2
_NEARLY_ALL = 0.9
_NO_ACCIDENT = 0.001
_MANY_ROWS = 10
_SAMPLED_EVENTS = 20_000


class Rules(NamedTuple):
    """How to take a table, as `Deployment.update` explains."""

    late: str
    replace: bool
    allow_time_jump: bool
    as_written: bool


def split_options(options: Layout) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of `read_events`, and the others."""
    own = {name: value for name, value in options.items() if name in READ_OPTIONS}
    return own, {name: value for name, value in options.items() if name not in own}


def read_first(
    source: Source | LinkDataset, options: Layout, earlier: Version, *, allow_time_jump: bool
) -> LinkDataset:
    """The events that a deployment starts from, without the ids that `earlier` had forgotten."""
    if isinstance(source, LinkDataset):
        # The encoding is also that of the attributes and of later tables.
        if needless := ", ".join(name for name in options if name != "encoding"):
            raise SettingError(f"A LinkDataset is read already, so leave out {needless}.")
        data = replace(source, read_options={**source.read_options, **options})
    else:
        found = _read(source, options, {}, None)
        if not allow_time_jump:
            _refuse_time_jump(found)
        ids = found.ids
        # Two lists of numbers that have not met yet will, as one of them grows.
        if found.guessed_shared and _keep_to_their_sides(ends := _ends(found.events)):
            are_numbers = all(map(str.isdecimal, ids.numbers("source")))
            ids = ids.separated(ends["destination"]) if are_numbers else ids
        is_open = found.guessed_shared and not ids.bipartite  # A later table may settle it.
        layout = found.options | {"bipartite": None if is_open else ids.bipartite}
        data = LinkDataset(name="", events=found.events, ids=ids, read_options=layout)
    return _without(data, earlier.forgotten) if earlier.forgotten else data


def admit(
    source: Source, options: Layout, state: Deployed, model: HistoryModel, rules: Rules
) -> tuple[Reading, Arrival]:
    """A later table, and what `model` is to take of it. The notes of `state` remember the table."""
    require_choice("late (--late)", rules.late, LATE_POLICIES)
    notes = state.notes
    earlier = notes["read_options"]
    ids = ids_of(state)
    history = model.history
    reading = _read(source, options, earlier, ids)
    events = as_events(reading.events)
    if not len(events):
        return reading, Arrival(events)
    if not rules.allow_time_jump:
        _refuse_time_jump(reading, history.events.t.cpu())
    if not rules.as_written:
        table = _ends(reading.events)
        past = _ends(history.events)
        _refuse_swap(reading.ids, table, past)
        _refuse_other_spelling(reading.ids, table, len(ids))
        if not ids.bipartite and {**earlier, **options}.get("bipartite", False) is None:
            _refuse_change_of_sides(reading.ids, table, past)
    # These answers hold for the tables to come.
    if earlier.get("weight") is None:
        earlier["weight"] = reading.options["weight"]
    for name, answer in (("timezone", STATED), ("placeholders", "keep"), ("split", [])):
        if earlier.get(name) is None and reading.options[name] == answer:
            earlier[name] = answer
    if _is_repeat(events, history, reading, rules, notes):
        return reading, Arrival(events[:0], known=len(events))
    if len(history) and (rules.replace or rules.late == "merge") and not rules.allow_time_jump:
        _refuse_distant_past(reading, history["t"])
    if not rules.replace and rules.late in ("refuse", "drop"):
        _refuse_late(model, reading, rules.late)
    policy = "merge" if rules.late == "refuse" else rules.late  # Repeats are no late events.
    arrival = settle(model, events, "replace" if rules.replace else policy)
    notes["learned"][events.fingerprint(attributes=True)] = len(arrival.events) + arrival.known
    if len(arrival.replaced):
        notes["has_replaced"] = True
    return reading, arrival


def counts(arrival: Arrival) -> dict[str, int]:
    sizes = {"new_events": len(arrival.events), "replaced": len(arrival.replaced)}
    return sizes | {"late": arrival.late, "known": arrival.known}


def file_name(source: Source | None) -> str | None:
    return Path(source).name if isinstance(source, str | os.PathLike) else None


def _read(source: Source, options: Layout, earlier: Layout, ids: IdMap | None) -> Reading:
    for name in options.keys() - READ_OPTIONS:
        raise SettingError(f"{name} is no option of read_events, nor of this call.")
    inherited = {name: value for name, value in earlier.items() if name not in options}
    reading = read_table(
        source, ReadOptions(**inherited, **options, inherited=tuple(inherited)), ids=ids
    )
    if reading.unsettled:
        raise DataError("\n".join(reading.unsettled))
    reading.warn(stacklevel=4)
    return reading


def _without(data: LinkDataset, forgotten: Collection[str]) -> LinkDataset:
    ids = data.ids.barring(forgotten)
    barred = [ids.nodes(role)[ids.bars(ids.decode(ids.nodes(role)), role)] for role in ROLES]
    nodes = torch.from_numpy(np.concatenate(barred))
    events = data.events[~(torch.isin(data.events.src, nodes) | torch.isin(data.events.dst, nodes))]
    x = None if data.x is None else data.x.index_fill(0, nodes, 0)
    return replace(data, events=events, ids=ids.without(nodes), x=x)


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


def _refuse_time_jump(reading: Reading, past: Tensor | None = None) -> None:
    """Raise if the events of `reading` leap ahead of each other, or of the sorted times `past`.

    Without a past, only the later half of the events is checked, since streams start sparsely.
    """
    t = reading.events.t.double().numpy()
    if past is not None and len(past):
        start, newest = past[[0, -1]].tolist()
        first = int(np.searchsorted(t, newest, side="right"))
    elif len(t) > 2:
        first = len(t) // 2 + 1
        start, newest = t[[0, first - 1]]
    else:
        return
    later = t[first:]
    before = np.concatenate([[newest], later])[:-1]
    second = _second(newest, reading)
    longest = _longest_pauses(start, before, later, second, new_table=first == 0)
    settled = t[:first] if past is None or not len(past) else past.numpy()
    few = 1 + len(t) // _ROWS_FOR_A_STRAY
    if past is None:  # A whole history may well end on the first day after a holiday.
        few = min(few, _LEAST_ROWS)
    strays = np.arange(first, len(t)) >= max(len(t) - few, _LEAST_ROWS)
    longest[strays] = np.minimum(longest, _usual_pause(settled, later[~strays], second))[strays]
    jumps = np.flatnonzero(later - before > longest)
    if len(jumps):
        row = first + int(jumps[0])
        more = f", with {len(t) - row - 1:,} more after it" if row + 1 < len(t) else ""
        raise EventError(
            f"The event in {reading.place(row)} is at {shown_time(t[row], reading)}{more}, but "
            f"the events before it run only from {shown_time(start, reading)} to "
            f"{shown_time(before[jumps[0]], reading)}. {_CURE}"
        )


def _refuse_distant_past(reading: Reading, past: Tensor) -> None:
    """Raise if events lie as far before the sorted times `past` as a mistyped year would."""
    start, newest = past[[0, -1]].tolist()
    t = reading.events.t.double().numpy()
    second = _second(newest, reading)
    span = newest - start
    longest = max(span, _WITHIN_A_TABLE * second) if second else _SPANS_IN_UNKNOWN_UNITS * span
    for row in np.flatnonzero(np.diff(t[t < start], append=start) > (longest or np.inf))[-1:]:
        raise EventError(
            f"The event in {reading.place(row)} is at {shown_time(t[row], reading)}, but the "
            f"history starts only at {shown_time(start, reading)}. {_CURE}"
        )


def shown_time(t: float, reading: Reading) -> str:
    if reading.options.get("time_format") != "number" and abs(t) < 1e10:
        return f"{datetime(1970, 1, 1) + timedelta(seconds=float(t))} UTC"
    return str(int(t) if t == int(t) else t)


def _longest_pauses(
    start: float, before: np.ndarray, later: np.ndarray, second: float | None, *, new_table: bool
) -> np.ndarray:
    """How long a gap from each of `before` to each of `later` may be."""
    span = before - start
    if second is None:
        return _SPANS_IN_UNKNOWN_UNITS * np.where(span > 0, span, np.maximum(abs(before), 1))
    believed = np.full_like(span, _WITHIN_A_TABLE * second)
    believed[: int(new_table)] = _BETWEEN_TABLES * second
    # Nothing vouches for a time in the future. A day allows for any zone.
    tomorrow = (time.time() + _DAY) * second
    leaves_the_present = (before <= tomorrow) & (later > tomorrow)
    return np.where(leaves_the_present, 0, np.maximum(span, believed))


def _usual_pause(settled: np.ndarray, later: np.ndarray, second: float | None) -> float:
    """The longest gap that is believed of a few rows, after the sorted times `settled`, `later`."""
    recent = settled[len(settled) // 2 :]
    pause = max(np.diff(part).max(initial=0) for part in (recent, later))
    if second is None:
        return float(_SPANS_IN_UNKNOWN_UNITS * pause or np.inf)
    return float(max(_PAUSES * pause, _DAY * second))


def _second(t: float, reading: Reading) -> float | None:
    """How long a second is, for dates and if `t` looks like a Unix time between 1985 and 2100."""
    if reading.options.get("time_format") != "number":
        return 1.0
    return next((unit for unit in (1, 1e3, 1e6, 1e9) if 5e8 <= t / unit < 4.1e9), None)


def _ends(events: Any) -> Ends:
    return {"source": events.src.cpu().numpy(), "destination": events.dst.cpu().numpy()}


def _keep_to_their_sides(ends: Ends) -> bool:
    """Whether no node occurs at both ends, although enough of them recur to have done so."""
    sent, received = _counts(ends, 0).values()
    recurring = min((sent > 1).sum(), (received > 1).sum())
    return bool(recurring >= _RECURRING_NODES and not (sent * received).any())


def _refuse_swap(ids: IdMap, table: Ends, past: Ends) -> None:
    """Raise if each column's ids are at home in the other. Among one kind of node, anything is."""
    if not (ids.bipartite or _keep_to_their_sides(past)):
        return
    counts = _counts(past, len(ids) + 1)
    verdicts = []
    # Rows may also be swapped among right ones, as when two stores' files are joined.
    strange = np.full(len(table["source"]), ids.bipartite)
    for role, other in OTHER_ROLE.items():
        nodes, of_row = np.unique(table[role], return_inverse=True)
        namesakes = ids.extended(ids.names(nodes), other)[1].clip(max=len(ids))
        here = counts[role][nodes]
        there = counts[other][namesakes]
        wins = int((there > here).sum())
        losses = int((there < here).sum())
        # User 7 and item 7 may both exist, and then only many such pairs of counts can tell.
        is_clear = not here.any() or wins - losses > 3 * np.sqrt(wins + losses)
        verdicts.append(is_clear and 2 * wins > len(nodes))
        strange &= (there > 0)[of_row] & (not (here * there).any())
    if all(verdicts) or strange.sum() > _COINCIDENCES:
        source = ids.decode([table["source"][strange.argmax()]])[0]
        raise DataError(
            f"The ends look swapped: sources of the table, such as {source!r}, are known as "
            "destinations, and their destinations as sources. Name the columns with src= (--src) "
            f"and dst= (--dst). {_AS_WRITTEN}"
        )


def _refuse_other_spelling(ids: IdMap, table: Ends, known: int) -> None:
    """Raise if new ids are among the first `known` but for leading zeros, which one side lost."""
    for role in ROLES:
        nodes = np.unique(table[role])
        old = ids.nodes(role)
        given = ids.names(nodes)
        new = given.filter(nodes >= known)
        new = new.filter(pc.ascii_is_decimal(new))
        if not len(new):
            continue
        earlier = ids.names(old[old < known])
        twins = pc.index_in(pc.ascii_ltrim(new, "0"), pc.ascii_ltrim(earlier, "0"))
        if len(found := twins.drop_null()) and _has_zeros(given) != _has_zeros(earlier):
            raise DataError(
                f"The {role} {new.filter(twins.is_valid())[0].as_py()!r} is new, but "
                f"{earlier[found[0].as_py()].as_py()!r} is known, so leading zeros were lost on "
                f"the way. Export the ids as they were written before. {_AS_WRITTEN}"
            )


def _refuse_change_of_sides(ids: IdMap, table: Ends, past: Ends) -> None:
    """Raise if numbers that were only guessed to be shared by both ends first meet."""
    if not _keep_to_their_sides(past):
        return
    for role, other in OTHER_ROLE.items():
        names = ids.decode(np.intersect1d(table[role], np.append(past[other], table[other])))
        for name in filter(str.isdecimal, names):
            raise DataError(
                f"{name!r} is the first id to occur as a source and as a destination. If that is "
                "one node, pass bipartite=False (--no-bipartite). If they are two kinds, such as "
                "users and items, fit again with bipartite=True (--bipartite)."
            )


def _counts(ends: Ends, size: int) -> Ends:
    size = max(size, *(int(nodes.max(initial=0)) + 1 for nodes in ends.values()))
    return {role: np.bincount(nodes, minlength=size) for role, nodes in ends.items()}


def _has_zeros(names: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(names, r"^0\d+$")).as_py())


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
