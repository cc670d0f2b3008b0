"""The model's lead over simple rules on each update's events, and how sure that lead is.

A day's accuracy swings with the day, and the rules' accuracy swings with it. So the figure to
watch is the difference, taken source by source.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from tgplug.storage.migrations import cases_scored, was_discarded

_RECENT_UPDATES = 30
_WATCHED_UPDATES = 7
_PERSISTENT = 3
"""So many updates are more than one bad day."""


def compared(scores: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """A log entry's figures, from `scores[name][metric]`: a tensor [n] over the same n cases.

    One name is "model". Its lead over each other one is measured by the first metric.
    """
    metric, own = next(iter(scores["model"].items()))
    if not len(own):
        return {"before": {}}
    gaps = {name: own.double() - rival[metric].double() for name, rival in scores.items()}
    return {
        "before": {
            name: {key: float(values.double().mean()) for key, values in metrics.items()}
            for name, metrics in scores.items()
        },
        "scored": len(own),
        "lead_error": {
            name: float(gap.std()) / math.sqrt(len(gap)) if len(gap) > 1 else None
            for name, gap in gaps.items()
            if name != "model"
        },
    }


def leads(entry: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By rule: the `mean` lead in one update, and the `margin` of its 95% interval if known."""
    before = entry.get("before") or {}
    found = {}
    for rule in (name for name in before if name != "model"):
        metric, own = next(iter(before["model"].items()))
        error = entry.get("lead_error", {}).get(rule)
        margin = None if error is None else error * _quantile(entry["scored"] - 1)
        found[rule] = {"metric": metric, "mean": own - before[rule][metric], "margin": margin}
    return found


def overall_leads(log: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """As `leads`, over the newest updates together, each weighted by its number of cases."""
    scored = [(entry, leads(entry)) for entry in log if entry.get("before")][-_RECENT_UPDATES:]
    found = {}
    for rule, newest in scored[-1][1].items() if scored else ():
        rows = [(cases_scored(entry), by[rule]) for entry, by in scored if rule in by]
        total = sum(count for count, _ in rows)
        mean = sum(count * lead["mean"] for count, lead in rows) / total
        margins = []
        if all(lead["margin"] is not None for _, lead in rows):
            margins.append(math.hypot(*(count * lead["margin"] for count, lead in rows)) / total)
        if (spare := len(rows) - 1) > 0:
            # Days differ by more than chance within a day explains, so the wider interval counts.
            spread = math.hypot(*(count * (lead["mean"] - mean) for count, lead in rows)) / total
            margins.append(spread * math.sqrt(len(rows) / spare) * _quantile(spare))
        margin = max(margins, default=None)
        found[rule] = newest | {"mean": mean, "margin": margin, "updates": len(rows)}
    return found


def leads_by_type(log: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """`overall_leads` for each type of event that the newest updates scored."""
    typed = [entry.get("by_type", {}) for entry in log[-_RECENT_UPDATES:]]
    names = dict.fromkeys(name for entry in typed for name in entry)
    return {name: overall_leads([one[name] for one in typed if name in one]) for name in names}


def served_weights(log: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """How the newest update that trained left the weights. None stands for what it did not log."""
    trained = [entry for entry in log if entry.get("lr") is not None]
    newest = trained[-1] if trained else {}
    return {key: newest.get(key) for key in ("serving", "reference_lead", "reference_margin", "lr")}


def rejections(log: Sequence[Mapping[str, Any]]) -> dict[int, str]:
    """Why trainings were thrown away, by the number of the update."""
    return {n: entry["reason"] for n, entry in enumerate(log, start=1) if was_discarded(entry)}


def concerns(log: Sequence[Mapping[str, Any]]) -> list[str]:
    """Why the model with this `log` needs attention, in sentences."""
    found = []
    scored = [entry for entry in log if entry.get("before")]
    for rule, lead in overall_leads(scored[-_WATCHED_UPDATES:]).items():
        is_clear = lead["margin"] is not None and lead["mean"] < -lead["margin"]
        if is_clear or (lead["mean"] < 0 and lead["updates"] >= _PERSISTENT):
            found.append(
                f"The lead over {rule} is gone: {lead['mean']:+.3f} in {lead['metric']} over the "
                f"last {lead['updates']} update(s)."
            )
    trained = [entry for entry in log if entry.get("reason") or entry.get("lr") is not None]
    rejected = list(takewhile(was_discarded, reversed(trained)))
    if len(rejected) >= _PERSISTENT:
        found.append(
            f"The last {len(rejected)} updates were rejected. The newest: {rejected[0]['reason']}."
        )
    return found


def _quantile(freedom: int) -> float:
    """Student's t at 97.5%."""
    from scipy.special import stdtrit  # Here, so that `--help` and `rollback` do not wait for it.

    return float(stdtrit(freedom, 0.975))
