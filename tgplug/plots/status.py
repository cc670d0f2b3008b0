"""A deployed model's accuracy and its lead over simple rules, update by update."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tgplug.deployment.monitoring import overall_leads

_STYLES = (("#D55E00", "--", "s"), ("#009E73", ":", "^"), ("#CC79A7", "-.", "D"))
_MODEL_COLOUR = "#0072B2"
_SMOOTHED_UPDATES = 7


def lead_over_time(status: Mapping[str, Any]) -> Figure:
    """Accuracy on each update's events, and below it the model's lead with a 95% interval.

    Args:
        status: What `Deployment.status` returns.

    Returns:
        Two panels. In the lower, dots are single updates, and lines and bands pool the last 7.

    Example:
        >>> before = {"model": {"recall@20": 0.4}, "recency": {"recall@20": 0.3}}
        >>> figure = lead_over_time({"updates": [{"new_events": 90, "before": before}]})
        >>> figure.axes[1].get_ylabel()
        'Lead in recall@20'
    """
    figure = Figure(figsize=(7.5, 5.5), dpi=150, layout="constrained")
    upper, lower = figure.subplots(2, sharex=True)
    lower.set_xlabel("Update")
    lower.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    lower.axhline(0, color="grey", linewidth=0.8)
    for panel in (upper, lower):
        panel.spines[["top", "right"]].set_visible(False)
    numbers = [n for n, entry in enumerate(status["updates"], start=1) if entry.get("before")]
    log = [status["updates"][number - 1] for number in numbers]
    if not log:
        upper.set_title("No update has been scored yet")
        return figure
    metric = next(iter(log[-1]["before"]["model"]))

    def scores(name: str) -> np.ndarray:
        return np.array([e["before"].get(name, {}).get(metric) for e in log], dtype=float)

    pooled = [overall_leads(log[max(n - _SMOOTHED_UPDATES, 0) : n]) for n in range(1, len(log) + 1)]
    upper.plot(numbers, scores("model"), color=_MODEL_COLOUR, marker="o", ms=3, label="model")
    for rule, (colour, line, marker) in zip(pooled[-1], _STYLES, strict=False):
        mean, margin = (
            np.array([leads.get(rule, {}).get(key) for leads in pooled], dtype=float)
            for key in ("mean", "margin")
        )
        upper.plot(numbers, scores(rule), color=colour, ls=line, marker=marker, ms=3, label=rule)
        lower.plot(numbers, scores("model") - scores(rule), marker, color=colour, ms=3, alpha=0.6)
        lower.plot(numbers, mean, color=colour, ls=line, label=f"over {rule}")
        lower.fill_between(numbers, mean - margin, mean + margin, color=colour, alpha=0.15)
    # An interval from two or three updates can be so wide that it would flatten all else.
    dots = np.concatenate([[0], *(scores("model") - scores(rule) for rule in pooled[-1])])
    low = np.nanmin(dots)
    high = np.nanmax(dots)
    room = max((high - low) / 2, 0.05)
    lower.set_ylim(low - room, high + room)
    upper.set(title="On each update's events, before learning them", ylabel=metric.capitalize())
    lower.set_title(f"The last {_SMOOTHED_UPDATES} updates together, with a 95% interval")
    lower.set_ylabel(f"Lead in {metric}")
    for panel in (upper, lower):
        panel.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure
