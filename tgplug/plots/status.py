"""A deployed model's accuracy and its lead over simple rules, update by update."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tgplug.deployment.monitoring import overall_leads, rejections

_STYLES = (("#D55E00", "--", "s"), ("#009E73", ":", "^"), ("#CC79A7", "-.", "D"))
_MODEL_COLOUR = "#0072B2"
_SERVED = {"learner": (_MODEL_COLOUR, "o"), "earlier": ("#E69F00", "D"), "reference": ("grey", "s")}
_SMOOTHED_UPDATES = 7
_SHOWN_REASONS = 6


def lead_over_time(status: Mapping[str, Any]) -> Figure:
    """Accuracy on each update's events, and below it the model's lead with a 95% interval.

    Args:
        status: What `Deployment.status` returns.

    Returns:
        Two panels. In the second, dots are single updates, and lines and bands pool the last 7.
        For a link model that learns, two more show the served weights and the rate.

    Example:
        >>> before = {"model": {"recall@20": 0.4}, "recency": {"recall@20": 0.3}}
        >>> figure = lead_over_time({"updates": [{"new_events": 90, "before": before}]})
        >>> figure.axes[1].get_ylabel()
        'Lead in recall@20'
    """
    has_trained = any(entry.get("lr") is not None for entry in status["updates"])
    heights = [2.75, 2.75, 2.25, 1.5] if has_trained else [2.75, 2.75]
    figure = Figure(figsize=(7.5, sum(heights)), dpi=150, layout="constrained")
    upper, lower, *further = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    figure.axes[-1].set_xlabel("Update")
    lower.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    lower.axhline(0, color="grey", linewidth=0.8)
    if has_trained:
        _draw_training(status["updates"], *further)
    reasons = [
        f"Update {n} was rejected: {why}." for n, why in rejections(status["updates"]).items()
    ]
    caption = "\n".join(textwrap.fill(reason, 120) for reason in reasons[-_SHOWN_REASONS:])
    figure.supxlabel(caption, x=0.01, ha="left", size=8, parse_math=False)
    for panel in figure.axes:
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


def _draw_training(log: Sequence[Mapping[str, Any]], weights: Axes, rate: Axes) -> None:
    numbers = np.arange(1, len(log) + 1)
    lead, margin, lr = (
        np.array([entry.get(key) for entry in log], dtype=float)
        for key in ("reference_lead", "reference_margin", "lr")
    )
    serving = np.array([entry.get("serving") for entry in log])
    lead[serving == "reference"] = 0
    weights.axhline(0, color="grey", linewidth=0.8)
    weights.fill_between(numbers, lead - margin, lead + margin, color=_MODEL_COLOUR, alpha=0.15)
    for name, (colour, marker) in _SERVED.items():
        shown = serving == name
        weights.plot(numbers[shown], lead[shown], marker, color=colour, ms=4, label=name)
    weights.set(title="The served weights' lead over those of the fit", ylabel="Lead in MRR")
    rejected = np.isin(numbers, list(rejections(log)))
    rate.plot(numbers, lr, color=_MODEL_COLOUR, marker="o", ms=3)
    rate.plot(numbers[rejected], lr[rejected], "x", color="#D55E00", ms=7, label="rejected")
    rate.set(ylabel="Learning rate", yscale="log")
    for panel in (weights, rate):
        panel.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
