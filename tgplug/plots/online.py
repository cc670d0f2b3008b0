"""Figures of the online protocol."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tgplug.errors import SettingError
from tgplug.evaluation import OnlineResult

Results = Sequence[OnlineResult]
_METRIC, _LABEL = "recall@20", "Recall@20"
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#000000", "#cc79a7", "#e69f00", "#56b4e9", "#777777")


def accuracy_per_period(results: Results) -> Figure:
    """Recall@20 of each strategy in each period."""
    return _figure(results, _per_period)


def accuracy_against_time(results: Results) -> Figure:
    """Test Recall@20 against the mean time of an update."""
    return _figure(results, _against_time)


def degree_quartiles(results: Results) -> Figure:
    """Test Recall@20 of the sources in each quartile of degree."""
    return _figure(results, _quartiles)


def online_overview(results: Results) -> Figure:
    """The three figures above, side by side."""
    return _figure(results, _per_period, _against_time, _quartiles)


def _figure(results: Results, *panels: Callable[[Axes, Results], None]) -> Figure:
    if not results or not all(result.test for result in results):
        raise SettingError("There is nothing to draw. Pass results of evaluate_online.")
    figure = Figure(figsize=(3.8 * len(panels) + 1.8, 3.6), dpi=150, layout="constrained")
    for index, draw in enumerate(panels):
        axes = figure.add_subplot(1, len(panels), index + 1)
        draw(axes, results)
        axes.set_ylabel(_LABEL)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    names = [result.name.replace("$", r"\$") for result in results]
    figure.legend(figure.axes[0].lines, names, loc="outside right upper", frameon=False)
    return figure


def _styled(results: Results) -> Iterator[tuple[OnlineResult, dict[str, Any]]]:
    """Marker and dash differ as well as colour."""
    looks = zip(cycle(_COLORS), cycle("os^Dv<>P"), cycle(("-", "--", "-.", ":")))
    for result, (color, marker, dash) in zip(results, looks, strict=False):
        yield result, {"color": color, "marker": marker, "linestyle": dash, "markersize": 6}


def _per_period(axes: Axes, results: Results) -> None:
    for result, style in _styled(results):
        numbers = [period.period + 1 for period in result.periods]
        axes.plot(numbers, [period.metrics[_METRIC] for period in result.periods], **style)
    validation = [period.period + 1 for period in results[0].periods if not period.is_test]
    if validation:
        axes.axvspan(validation[0] - 0.4, validation[-1] + 0.5, color="0.92", zorder=0)
    axes.set_xlabel("Period (shaded: validation)" if validation else "Period")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _against_time(axes: Axes, results: Results) -> None:
    for result, style in _styled(results):
        axes.plot(result.test["update_seconds"], result.test[_METRIC], **style)
    axes.set_xscale("log")
    axes.set_xlabel("Seconds per update")


def _quartiles(axes: Axes, results: Results) -> None:
    names = ["Q1", "Q2", "Q3", "Q4"]
    for result, style in _styled(results):
        axes.plot(names, [result.test[f"{name.lower()}/{_METRIC}"] for name in names], **style)
    axes.set_xlabel("Source degree (Q1: lowest)")
