"""Chooses an update's settings on validation periods."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from torch_geometric.data import TemporalData

from tgplug._common import Progress, require_count, silent
from tgplug._defaults import EPOCHS
from tgplug.core import TemporalModel
from tgplug.errors import SettingError
from tgplug.evaluation.online import OnlineResult, rank_then_update, wrapped_copy
from tgplug.graph import Events, as_events
from tgplug.graph.events import split_periods


def tune_online(
    model: TemporalModel,
    events: TemporalData | Events,
    *,
    periods: int = 32,
    validation: int = 6,
    lr: Sequence[float] = (3e-4, 1e-3, 3e-3),
    sigma: Sequence[float | None] = (0.1, 0.3),
    restart: Sequence[str] = ("meta", "global", "average", "previous"),
    epochs: int = EPOCHS,
    progress: Progress = silent,
    **settings: Any,
) -> dict[str, Any]:
    """The `lr`, `sigma` and `restart` with the best Recall@20 plus NDCG@20 on the last periods.

    One copy of the untrained `model` is fitted on the earlier periods, and every combination
    goes on from it. Give only events that you may train on. Pass the result to `OnlineMetaWrapper`
    with the same other `settings`.

    Args:
        model: Any `TemporalModel`. It is left as it is.
        events: The past.
        periods: Periods of equal size to cut it into.
        validation: How many of the last ones to compare the settings on.
        lr: Step sizes to try.
        sigma: Widths of the PAC-Bayes term to try.
        restart: Starting points to try.
        epochs: Epochs of `fit`.
        progress: Called with `(stage, done, total)`.
        **settings: Other options of `OnlineMetaWrapper`.

    Returns:
        The best combination, by the names of the options.

    Raises:
        SettingError: If no period is left to fit on, or there is no value to try.

    Example:
        >>> import tgplug
        >>> events = tgplug.datasets.load("collegemsg").events[:400]
        >>> model = tgplug.models.build_model("attentive", events, dim=8)
        >>> grid = {"lr": [1e-3], "sigma": [0.3], "restart": ["meta"]}
        >>> tune_online(model, events, periods=4, validation=2, epochs=1, steps=2, **grid)
        {'lr': 0.001, 'sigma': 0.3, 'restart': 'meta'}
    """
    require_count("validation", validation, least=2)
    events = as_events(events)
    parts, first = split_periods(events, periods), periods - validation
    grid = [{"lr": a, "sigma": b, "restart": c} for a, b, c in product(lr, sigma, restart)]
    if first < 1 or not grid:
        raise SettingError("Leave a period before validation, and a value for each setting.")
    fitted = wrapped_copy(model, settings)
    trials = [replace(fitted.settings, **choice) for choice in grid]  # type: ignore[arg-type]
    fitted.model.grow(max(events.num_nodes, fitted.model.num_nodes))
    fitted.fit(Events.cat(parts[:first]), periods=first, progress=progress, epochs=epochs)
    merits = []
    for trial in trials:
        online = copy.deepcopy(fitted)
        online.settings = trial
        results = list(rank_then_update(online, parts, first, validation))
        means = OnlineResult(name="", periods=results).validation
        merits.append(means.get("recall@20", 0) + means.get("ndcg@20", 0))
        progress("settings", len(merits), len(grid))
    return grid[merits.index(max(merits))]
