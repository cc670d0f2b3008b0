"""One update: score the model on the admitted events, and take them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tgplug.deployment.admission import counts
from tgplug.deployment.links.builder import hand_over
from tgplug.deployment.links.rules import score_before
from tgplug.graph import Events, History
from tgplug.online import OnlineMetaWrapper, UpdateReport
from tgplug.online.update.arrival import Arrival, as_sent

Earlier = Callable[[int], OnlineMetaWrapper | None]
"""Loads the kept version with so many events, if only updates have followed it."""
_REPORTED = ("accepted", "reason", "discarded", "waiting", "seconds", "serving", "lr")


def take(
    online: OnlineMetaWrapper, arrival: Arrival, earlier: Earlier, *, learn: bool
) -> tuple[OnlineMetaWrapper, dict[str, Any]]:
    """The wrapper that has taken `arrival`, and the log's entry."""
    scores = score_before(online, _future(arrival, online.history_model.history))
    if learn:
        online, report = _learn(online, arrival, earlier)
    else:
        report = online._take(arrival, learn=False)
    return online, {
        **counts(arrival),
        "last_time": online.model.last_time,
        **scores,
        **{key: getattr(report, key) for key in _REPORTED},
        "reference_lead": report.lead,
        "reference_margin": report.margin,
    }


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
