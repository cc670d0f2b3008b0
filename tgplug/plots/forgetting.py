"""The forgetting matrix: the accuracy on each task after learning each task."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from tgplug.errors import SettingError

if TYPE_CHECKING:
    from tgplug.evaluation import ContinualResult

_PANELS_A_ROW = 4
_MOST_TASKS_WITH_NUMBERS = 8


def forgetting_matrix(results: ContinualResult | Sequence[ContinualResult]) -> Figure:
    """One panel a strategy. A column that fades from top to bottom is a task being forgotten."""
    results = list(results) if isinstance(results, Iterable) else [results]
    if not results:
        raise SettingError("There is nothing to draw. Pass results of evaluate_continual.")
    rows = math.ceil(len(results) / _PANELS_A_ROW)
    columns = math.ceil(len(results) / rows)
    figure = Figure(figsize=(2.6 * columns + 1.2, 2.7 * rows + 0.3), dpi=150, layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(len(results))]
    images = [_draw(panel, result) for panel, result in zip(panels, results, strict=True)]
    for panel in panels[::columns]:
        panel.set_ylabel("After learning task")
    figure.colorbar(images[0], ax=panels, label="Class-incremental accuracy (%)", shrink=0.85)
    return figure


def _draw(panel: Axes, result: ContinualResult) -> AxesImage:
    count = len(result.accuracy)
    # One hue from light to dark, so that it reads the same in greyscale.
    extent = (0.5, count + 0.5, count + 0.5, 0.5)
    image = panel.imshow(
        result.accuracy, cmap="Blues", vmin=0, vmax=100, extent=extent, aspect="auto"
    )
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
