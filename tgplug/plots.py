"""The papers' main figures, and a deployed model's lead over simple rules.

Each function returns a matplotlib `Figure`, readable in greyscale.
"""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from tgplug.deployment.folder import overall_leads, rejections
from tgplug.errors import SettingError

if TYPE_CHECKING:  # Plotting a status should not wait for torch.
    from tgplug.evaluation import ContinualResult, OnlineResult

__all__ = [
    "accuracy_against_time",
    "accuracy_per_period",
    "degree_quartiles",
    "forgetting_matrix",
    "lead_over_time",
    "online_overview",
]

Results = Sequence["OnlineResult"]
_METRIC = "recall@20"
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#000000", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
# Marker and dash differ as well as colour.
_STYLES = {"color": _COLORS, "marker": [*"os^Dv<>P"], "linestyle": ("-", "--", "-.", ":") * 2}
# On a broken axis, the heights at which the lower range starts and ends, and then the upper.
_BREAK = (0, 0.2, 0.25, 1)
_PANELS_A_ROW = 4
_MOST_TASKS_WITH_NUMBERS = 8

_RULE_STYLES = (("#D55E00", "--", "s"), ("#009E73", ":", "^"), ("#CC79A7", "-.", "D"))
_MODEL_COLOUR = "#0072B2"
_SERVED = {"learner": (_MODEL_COLOUR, "o"), "earlier": ("#E69F00", "D"), "reference": ("grey", "s")}
_SMOOTHED_UPDATES = 7
_SHOWN_REASONS = 6


def accuracy_per_period(results: Results) -> Figure:
    """Recall@20 of each strategy in each period.

    It is one panel of `online_overview`, and takes, returns and raises the same.
    """
    return _figure(results, _per_period)


def accuracy_against_time(results: Results) -> Figure:
    """Test Recall@20 against the mean time of an update.

    It is one panel of `online_overview`, and takes, returns and raises the same.
    """
    return _figure(results, _against_time)


def degree_quartiles(results: Results) -> Figure:
    """Test Recall@20 of the sources in each quartile of degree.

    It is one panel of `online_overview`, and takes, returns and raises the same.
    """
    return _figure(results, _quartiles)


def online_overview(results: Results) -> Figure:
    """Accuracy per period, against time and by degree, side by side.

    Args:
        results: What `evaluate_online` returned, for one or more strategies.

    Returns:
        A Matplotlib figure.

    Raises:
        SettingError: If there is no result, or one has no test period.

    Example:
        >>> import tgplug
        >>> events = tgplug.datasets.load("collegemsg").events[:2000]
        >>> rule = tgplug.models.build_model("recency", events)
        >>> len(online_overview([tgplug.evaluation.evaluate_online(rule, events)]).axes)
        3
    """
    return _figure(results, _per_period, _against_time, _quartiles)


def _figure(results: Results, *panels: Callable[[Axes, Results], None]) -> Figure:
    if not results or not all(result.test for result in results):
        raise SettingError("There is nothing to draw. Pass results of evaluate_online.")
    figure = Figure(figsize=(3.8 * len(panels) + 1.8, 3.6), dpi=150, layout="constrained")
    for place, draw in enumerate(panels, start=1):
        axes = figure.add_subplot(1, len(panels), place, ylabel="Recall@20")
        axes.set_prop_cycle(**_STYLES)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes, results)
        if ends := _ends_around_gap(axes):
            _break(axes, ends)
    names = [result.name.replace("$", r"\$") for result in results]
    figure.legend(axes.lines[: len(results)], names, loc="outside right upper", frameon=False)
    return figure


def _ends_around_gap(axes: Axes) -> list[float]:
    """The lower series' range and the upper's, if a gap between them would squash the upper."""
    series = ([y for y in np.asarray(line.get_ydata()) if math.isfinite(y)] for line in axes.lines)
    spans = sorted((min(values), max(values)) for values in series if values)
    # At least two stay above, or there would be no differences to bring out.
    for cut in range(1, len(spans) - 1):
        lowest, below, above, highest = (
            end(part) for part in (spans[:cut], spans[cut:]) for end in (np.min, np.max)
        )
        gap = above - below
        if gap > (highest - lowest) / 2 and gap > highest / 4:
            return [lowest - gap / 40, below + gap / 40, above - gap / 80, highest + gap / 80]
    return []


def _break(axes: Axes, ends: list[float]) -> None:
    """Squeeze out of the y axis what lies between the inner two of the four `ends`."""
    scale = partial(np.interp, xp=ends, fp=_BREAK), partial(np.interp, xp=_BREAK, fp=ends)
    axes.set_yscale("function", functions=scale)
    ticks = []
    for (low, high), most in ((ends[:2], 2), (ends[2:], 6)):
        nice = MaxNLocator(most, steps=[1, 2, 5, 10]).tick_values(low, high)
        ticks += [tick for tick in nice if low <= tick <= high]
    axes.set(yticks=ticks, ylim=(ends[0], ends[3]))
    slash: dict[str, Any] = {"marker": [(-1, -0.5), (1, 0.5)], "markersize": 10, "color": "black"}
    axes.plot([0, 0], _BREAK[1:3], ls="", transform=axes.transAxes, clip_on=False, **slash)


def _per_period(axes: Axes, results: Results) -> None:
    for result in results:
        numbers = [period.period + 1 for period in result.periods]
        axes.plot(numbers, [period.metrics[_METRIC] for period in result.periods])
    validation = [period.period + 1 for period in results[0].periods if not period.is_test]
    if validation:
        axes.axvspan(validation[0] - 0.4, validation[-1] + 0.5, color="0.92", zorder=0)
    axes.set_xlabel("Period (shaded: validation)" if validation else "Period")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _against_time(axes: Axes, results: Results) -> None:
    for result in results:
        axes.plot(result.test["update_seconds"], result.test[_METRIC])
    axes.set(xlabel="Seconds per update", xscale="log")


def _quartiles(axes: Axes, results: Results) -> None:
    names = ["Q1", "Q2", "Q3", "Q4"]
    for result in results:
        axes.plot(names, [result.test[f"{name.lower()}/{_METRIC}"] for name in names])
    axes.set_xlabel("Source degree (Q1: lowest)")


def forgetting_matrix(results: ContinualResult | Sequence[ContinualResult]) -> Figure:
    """One panel a strategy. A column that fades from top to bottom is a task being forgotten."""
    results = list(results) if isinstance(results, Iterable) else [results]
    if not results:
        raise SettingError("There is nothing to draw. Pass results of evaluate_continual.")
    rows = math.ceil(len(results) / _PANELS_A_ROW)
    columns = math.ceil(len(results) / rows)
    figure = Figure(figsize=(2.6 * columns + 1.2, 2.7 * rows + 0.3), dpi=150, layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(len(results))]
    images = [_matrix(panel, result) for panel, result in zip(panels, results, strict=True)]
    for panel in panels[::columns]:
        panel.set_ylabel("After learning task")
    figure.colorbar(images[0], ax=panels, label="Class-incremental accuracy (%)", shrink=0.85)
    return figure


def _matrix(panel: Axes, result: ContinualResult) -> AxesImage:
    count = len(result.accuracy)
    # One hue from light to dark, so that it reads the same in greyscale.
    edges = (0.5, count + 0.5, count + 0.5, 0.5)
    image = panel.imshow(result.accuracy, "Blues", vmin=0, vmax=100, extent=edges, aspect="auto")
    panel.set_title(f"{result.name}: AP {result.metrics()['ap']:.1f}", fontsize=11)
    panel.set_xlabel("Tested on task")
    panel.spines[["top", "right"]].set_visible(False)
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_locator(MaxNLocator(_MOST_TASKS_WITH_NUMBERS, integer=True, min_n_ticks=1))
    if count <= _MOST_TASKS_WITH_NUMBERS:
        for row, column in np.argwhere(~np.isnan(result.accuracy)):
            value = result.accuracy[row, column]
            ink = "white" if value > 60 else "black"
            panel.text(
                column + 1, row + 1, f"{value:.0f}", color=ink, ha="center", va="center", size=9
            )
    return image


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
    for rule, (colour, line, marker) in zip(pooled[-1], _RULE_STYLES, strict=False):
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
