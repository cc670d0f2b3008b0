"""The two papers' figures: the online protocol's panels, and the forgetting matrix."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from tgplug.errors import SettingError

if TYPE_CHECKING:
    from tgplug.evaluation import ContinualResult, OnlineResult

Results = Sequence["OnlineResult"]
_METRIC = "recall@20"
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#000000", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
# Marker and dash differ as well as colour.
_STYLES = {"color": _COLORS, "marker": [*"os^Dv<>P"], "linestyle": ("-", "--", "-.", ":") * 2}
# On a broken axis, the heights at which the lower range starts and ends, and then the upper.
_BREAK = (0, 0.2, 0.25, 1)
_PANELS_A_ROW = 4
_MOST_TASKS_WITH_NUMBERS = 8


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
