"""The two papers' figures: the online protocol's panels, and the forgetting matrix."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from tgplug.errors import SettingError

if TYPE_CHECKING:
    from tgplug.evaluation import ContinualResult, OnlineResult

Results = Sequence["OnlineResult"]
_Panel = Callable[[Axes, Results], None]
_Range = tuple[float, float]
_METRIC = "recall@20"
_LABEL = "Recall@20"
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#000000", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
# Marker and dash differ as well as colour.
_STYLES: list[dict[str, Any]] = [
    {"color": color, "marker": marker, "linestyle": dash, "markersize": 6}
    for color, marker, dash in zip(_COLORS, "os^Dv<>P", cycle(("-", "--", "-.", ":")))
]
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


def _figure(results: Results, *panels: _Panel) -> Figure:
    if not results or not all(result.test for result in results):
        raise SettingError("There is nothing to draw. Pass results of evaluate_online.")
    figure = Figure(figsize=(3.8 * len(panels) + 1.8, 3.6), dpi=150, layout="constrained")
    grid = figure.add_gridspec(2, len(panels), height_ratios=(4, 1))
    for column, draw in enumerate(panels):
        axes = _axes(figure, grid[:, column], draw, results)
        if ranges := _ranges_across_gap(axes):
            axes.remove()
            axes, below = (_axes(figure, grid[row, column], draw, results) for row in (0, 1))
            _join_broken(axes, below, *ranges)
        axes.set_ylabel(_LABEL)
    names = [result.name.replace("$", r"\$") for result in results]
    series = figure.axes[0].lines[: len(results)]
    figure.legend(series, names, loc="outside right upper", frameon=False)
    return figure


def _axes(figure: Figure, place: SubplotSpec, draw: _Panel, results: Results) -> Axes:
    axes = figure.add_subplot(place)
    draw(axes, results)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _ranges_across_gap(axes: Axes) -> tuple[_Range, _Range] | None:
    """The upper and the lower series' ranges, if a gap between them would squash the upper."""
    series = ([y for y in np.asarray(line.get_ydata()) if math.isfinite(y)] for line in axes.lines)
    spans = sorted((min(values), max(values)) for values in series if values)
    # At least two stay above, or there would be no differences to bring out.
    for cut in range(1, len(spans) - 1):
        lower = spans[0][0], max(high for _, high in spans[:cut])
        upper = spans[cut][0], max(high for _, high in spans[cut:])
        gap = upper[0] - lower[1]
        if gap > (upper[1] - lower[0]) / 2 and gap > upper[1] / 4:
            return upper, lower
    return None


def _join_broken(above: Axes, below: Axes, upper: _Range, lower: _Range) -> None:
    """Make two drawings of one panel into the two parts of a broken y axis."""
    below.sharex(above)
    slash: dict[str, Any] = {"marker": [(-1, -0.5), (1, 0.5)], "markersize": 10, "color": "black"}
    for axes, (low, high), margin, edge in ((above, upper, 0.1, 0), (below, lower, 0.4, 1)):
        pad = max(margin * (high - low), 0.005)
        axes.set_ylim(low - pad, high + pad)
        axes.plot(0, edge, transform=axes.transAxes, clip_on=False, **slash)
    above.spines["bottom"].set_visible(False)
    above.tick_params(axis="x", which="both", bottom=False, labelbottom=False)
    above.set_xlabel("")
    below.yaxis.set_major_locator(MaxNLocator(2))


def _per_period(axes: Axes, results: Results) -> None:
    for result, style in zip(results, cycle(_STYLES)):
        numbers = [period.period + 1 for period in result.periods]
        axes.plot(numbers, [period.metrics[_METRIC] for period in result.periods], **style)
    validation = [period.period + 1 for period in results[0].periods if not period.is_test]
    if validation:
        axes.axvspan(validation[0] - 0.4, validation[-1] + 0.5, color="0.92", zorder=0)
    axes.set_xlabel("Period (shaded: validation)" if validation else "Period")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _against_time(axes: Axes, results: Results) -> None:
    for result, style in zip(results, cycle(_STYLES)):
        axes.plot(result.test["update_seconds"], result.test[_METRIC], **style)
    axes.set_xscale("log")
    axes.set_xlabel("Seconds per update")


def _quartiles(axes: Axes, results: Results) -> None:
    names = ["Q1", "Q2", "Q3", "Q4"]
    for result, style in zip(results, cycle(_STYLES)):
        axes.plot(names, [result.test[f"{name.lower()}/{_METRIC}"] for name in names], **style)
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
