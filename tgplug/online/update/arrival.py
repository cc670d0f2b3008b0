"""Which of the events that arrive are taken: those that are new, and the late ones as is asked."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug.core import HistoryModel
from tgplug.graph import History
from tgplug.graph.events import WEIGHT, Events, already_in, checked_rows, in_time_order, row_kinds
from tgplug.graph.ragged import where_set

_CLAMPED = "clamped"
"""The attribute [E, 2] that says by how much an event's time was moved, and what it was."""
_FEW_ROWS = 2  # So few rows may equal the history's last ones by chance.
_UNLIKELY = 0.05


class Arrival(NamedTuple):
    """The `events` to take, the counts of `UpdateReport`, and the `e_id`s that they replace."""

    events: Events
    late: int = 0
    known: int = 0
    replaced: Tensor = torch.zeros(0, dtype=torch.long, device="cpu")


class Overlap:
    """Events beside those that the history holds for their span of time.

    Attributes:
        rows: The events, which are in time order, with all their values in `msg`.
        held: Likewise the history's, at the times with which they were sent.
        known: [rows] Which of the rows are held. One that is held n times marks at most n.
        missing: [held] Which of the held events are not among the rows.
        e_id: [held] Where those are in the history.
    """

    def __init__(self, events: Events, history: History) -> None:
        first = int(history.bound(events.t[:1]))
        tail = as_sent(history.events[first:])
        inside = where_set((tail.t >= events.t[0]) & (tail.t <= events.t[-1]))
        inside = inside[tail.t[inside].argsort(stable=True)]
        self.rows = _with_values(events)
        self.held = _with_values(tail[inside])
        self.known = already_in(self.rows, self.held)
        self.missing = ~already_in(self.held, self.rows)
        self.e_id = first + inside


def settle(model: HistoryModel, data: TemporalData | Events, policy: str) -> Arrival:
    """The events that `model` admits under `policy`, a value of `late` or `"replace"`."""
    newest = model.newest()
    history = model.history
    if policy == "refuse" or newest is None or (policy != "drop" and not len(history)):
        return Arrival(model.validate(data))
    rows = in_time_order(history.conform(checked_rows(data)))
    if not len(rows):
        return Arrival(rows)
    overlap = Overlap(rows, history)
    late = rows.t < newest
    known = overlap.known if policy == "replace" or late.any() else _sent_twice(overlap)
    if policy == "drop":
        taken = model.validate(rows[~known & ~late])
        return Arrival(taken, int(late.sum()), int((known & ~late).sum()))
    counts = int((late & ~known).sum()), int(known.sum())
    rows = rows[~known]
    clamped = model.validate(replace(rows, t=rows.t.maximum(newest)))
    if policy == "merge":
        return Arrival(rows, *counts)
    if policy == "replace":
        return Arrival(rows, *counts, overlap.e_id[overlap.missing])
    if counts[0]:
        moved = torch.stack([(clamped.t - rows.t).double(), rows.t.double()], dim=1)
        clamped = replace(clamped, attributes={**clamped.attributes, _CLAMPED: moved})
    return Arrival(clamped, *counts)


def as_sent(events: Events) -> Events:
    """`events` with the times that they had before any was clamped, and so in no order."""
    if _CLAMPED not in events.attributes:
        return events
    shift, own = events.attributes[_CLAMPED].unbind(1)
    # Each way is exact for its type of time.
    t = own.where(shift > 0, events.t) if events.t.is_floating_point() else events.t - shift.long()
    return replace(events, t=t)


def chance_of_twins(found: int, among: int, *samples: Events) -> float:
    """How likely it is that `found` or more of `among` rows equal another row by accident.

    The rate of accidents is the highest share of rows with a twin inside one of the `samples`.
    """
    from scipy.special import bdtrc

    sizes = (np.bincount(row_kinds(sample)) for sample in samples if len(sample))
    rate = max(size[size > 1].sum() / size.sum() for size in sizes)
    return float(bdtrc(found - 1, among, rate))


def _sent_twice(overlap: Overlap) -> Tensor:
    """Which known rows were sent before, where none is late, as happens with whole dates.

    A row can also truly occur twice in a day. That is believed of a table that goes on with the
    history's last day, if no more of its rows match than the twins within either one explain.
    """
    known = overlap.known
    held = overlap.held
    is_a_day = len(held.src.unique()) > _FEW_ROWS  # Or else it is one basket or one message.
    if not (is_a_day and known.any() and overlap.missing.any()):
        return known
    rows = overlap.rows[overlap.rows.t == held.t[-1]]
    found = int(known.sum())
    if found == len(rows):
        return known
    is_last = (overlap.rows.src == held.src[-1]) & (overlap.rows.dst == held.dst[-1])
    for length in reversed((where_set(known.cumprod(0).bool() & is_last) + 1).tolist()):
        if length > _FEW_ROWS and torch.equal(rows[:length].nodes, held[-length:].nodes):
            return torch.arange(len(known), device=known.device) < length
    is_accident = chance_of_twins(found, len(rows), rows, held) >= _UNLIKELY
    return torch.zeros_like(known) if is_accident else known


def _with_values(events: Events) -> Events:
    ones = torch.ones_like(events.src)
    others = events.attributes.get(WEIGHT, ones), events.attributes.get("edge_type", ones - 1)
    values = torch.column_stack([part.float() for part in (events.msg, *others)])
    return Events(events.src, events.dst, events.t, values)
