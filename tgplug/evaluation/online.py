"""TGOnline's protocol: train on the first periods, then test on each later one before updating.

A test ranks all destinations, from the state at the period's start. A source is asked once for each
type of its events, whatever the model. Ties and NaN never favour the target.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug._common import Progress, copied, is_mine, require_count, silent, summed
from tgplug._defaults import EPOCHS
from tgplug.adapters.step.model import StepModel
from tgplug.core import TemporalModel
from tgplug.errors import EventError, SettingError
from tgplug.graph import Events, as_events
from tgplug.graph.events import in_time_order, split_periods
from tgplug.graph.ragged import find, pair_key, rank_in_group, reduce_by, where_set
from tgplug.online import OnlineMetaWrapper, Preset
from tgplug.online.serving import Ranker, largest
from tgplug.online.settings import as_preset
from tgplug.online.train.loop import Batch, MaskedEvents, Queries

CUTOFFS = (5, 10, 20)


@dataclass(frozen=True, kw_only=True)
class PeriodResult:
    """The test on one period.

    Attributes:
        period: Its number, from 0.
        is_test: False for a validation period.
        metrics: `recall@K` and `ndcg@K` for K = 5, 10 and 20, and at 20 also over `repeat/` and
            `novel/` pairs and the degree quartiles `q1/` to `q4/`. NaN for an empty group.
        update_seconds: The time of the update that followed the test.
    """

    period: int
    is_test: bool
    metrics: dict[str, float]
    update_seconds: float


@dataclass(frozen=True, kw_only=True)
class OnlineResult:
    """A strategy's `periods`, with their means."""

    name: str
    periods: Sequence[PeriodResult]

    @property
    def test(self) -> dict[str, float]:
        """Each metric, and `update_seconds`, averaged over the test periods."""
        return _mean([period for period in self.periods if period.is_test])

    @property
    def validation(self) -> dict[str, float]:
        """The same over the validation periods. Choose settings on these."""
        return _mean([period for period in self.periods if not period.is_test])


def evaluate_online(
    model: TemporalModel,
    events: TemporalData | Events,
    *,
    strategy: str | Preset | Mapping[str, Any] = "default",
    periods: int | str = 40,
    offline: int = 30,
    validation: int = 2,
    epochs: int = EPOCHS,
    progress: Progress = silent,
    **settings: Any,
) -> OnlineResult:
    """Run the paper's protocol on a copy of the untrained `model`.

    Args:
        model: Any `TemporalModel`. It is left as it is.
        events: The whole stream.
        strategy: `default`, `frozen`, `finetune`, `retrain`, `roland`, `spmf`, `tgonline` or
            `tgonline-paper`; or a `Preset` of your own.
        periods: Periods of equal size to cut the stream into, or a length such as `"1d"`.
        offline: How many of them `fit` gets.
        validation: How many of the following ones validate. The rest are the test.
        epochs: Epochs of `fit`.
        progress: Called with `(stage, done, total)`.
        **settings: Options of `OnlineMetaWrapper`, which override the strategy's.

    Returns:
        The figures of each period after the `offline` ones.

    Raises:
        SettingError: For an unknown strategy, or if no period is left to test on.
        EventError: If the events have too few distinct times for the periods.

    Example:
        >>> import tgplug
        >>> events = tgplug.datasets.load("collegemsg").events[:2000]
        >>> result = evaluate_online(tgplug.models.build_model("recency", events), events)
        >>> len(result.periods), 0 < result.test["recall@20"] < 1
        (10, True)
    """
    preset = as_preset(strategy)
    events = _events_for(model, events)
    parts = split_for_protocol(events, periods, offline, validation)
    loan = ExitStack()

    def fitted(count: int) -> OnlineMetaWrapper:
        loan.close()
        loan.enter_context(_lent(model))
        online = wrapped_copy(model, {**preset.settings, **settings})
        online.model.grow(max(events.num_nodes, online.model.num_nodes))
        past = Events.cat(parts[:count])
        return online.fit(past, periods=first_of(periods, count), progress=progress, epochs=epochs)

    refit = fitted if preset.refits else None
    results = []
    with loan:
        for result in rank_then_update(fitted(offline), parts, offline, validation, refit):
            results.append(result)
            progress("periods", result.period + 1 - offline, len(parts) - offline)
    return OnlineResult(name=preset.name, periods=results)


def first_of(periods: int | str, count: int) -> int | str:
    """What cuts the first `count` of these `periods` in the same way."""
    return periods if isinstance(periods, str) else count


def split_for_protocol(
    events: Events, periods: int | str, offline: int, validation: int
) -> list[Events]:
    """The periods, if some are left to test on."""
    require_count("offline", offline)
    require_count("validation", validation, least=0)
    parts = split_periods(events, periods)
    if offline + validation > len(parts) or offline == len(parts):
        raise SettingError(f"offline and validation must leave some of the {len(parts)} periods.")
    if not any(map(len, parts[offline + validation :] or parts[offline:])):
        raise EventError(
            f"The events have too few distinct times for {periods} periods: "
            "none is left to test on. Give finer times or fewer periods."
        )
    return parts


def _events_for(model: TemporalModel, events: TemporalData | Events) -> Events:
    if isinstance(model, StepModel):
        return in_time_order(model.received(events))
    return as_events(events)


@contextmanager
def _lent(model: TemporalModel) -> Iterator[None]:
    """A model from `from_step` cannot be copied, so it stands for its copy and is then put back."""
    is_fitted = model.is_fitted
    with model.transaction(commit=False) if isinstance(model, StepModel) else nullcontext():
        try:
            yield
        finally:
            model.is_fitted = is_fitted


def wrapped_copy(model: TemporalModel, settings: Mapping[str, Any]) -> OnlineMetaWrapper:
    """A wrapper around a copy of `model`. The modules in `freeze` stand for their copies."""
    if isinstance(model, StepModel):
        return OnlineMetaWrapper(model, **settings)
    twin, freeze = copied((model, settings.get("freeze")))
    return OnlineMetaWrapper(twin, **{**settings, "freeze": freeze})


def rank_then_update(
    online: OnlineMetaWrapper,
    periods: Sequence[Events],
    first: int,
    validation: int,
    refit: Callable[[int], OnlineMetaWrapper] | None = None,
) -> Iterator[PeriodResult]:
    """Rank all the data's destinations for each period from `first` on, and then learn from it."""
    everything = Events.cat(periods)
    destinations = everything.dst.unique()
    for index in range(first, len(periods)):
        period = periods[index]
        past = everything[: sum(map(len, periods[:index]))]
        if not len(period):
            continue
        metrics = rank_period(online, period, past, destinations)
        began = time.perf_counter()
        if refit is None:
            online.update(period)
        else:
            online = refit(index + 1)
        yield PeriodResult(
            period=index,
            is_test=index >= first + validation,
            metrics=metrics,
            update_seconds=time.perf_counter() - began,
        )


def _mean(periods: Sequence[PeriodResult]) -> dict[str, float]:
    rows = [period.metrics | {"update_seconds": period.update_seconds} for period in periods]
    return dict(pd.DataFrame(rows).mean().to_dict())


def tune_online(
    model: TemporalModel,
    events: TemporalData | Events,
    *,
    periods: int | str = 32,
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
        periods: Periods of equal size to cut it into, or a length such as `"1d"`.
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
    events = _events_for(model, events)
    parts = split_periods(events, periods)
    first = len(parts) - validation
    grid = [{"lr": a, "sigma": b, "restart": c} for a, b, c in product(lr, sigma, restart)]
    if first < 1 or not grid:
        raise SettingError("Leave a period before validation, and a value for each setting.")
    fitted = wrapped_copy(model, settings)
    for choice in grid:
        replace(fitted.settings, **choice)  # type: ignore[arg-type]  # Refuse before the long fit.
    merits = []
    with _lent(model):
        fitted.model.grow(max(events.num_nodes, fitted.model.num_nodes))
        past = Events.cat(parts[:first])
        fitted.fit(past, periods=first_of(periods, first), progress=progress, epochs=epochs)
        for choice in grid:
            is_step = isinstance(model, StepModel)
            online = wrapped_copy(model, settings) if is_step else copied(fitted)
            for name, value in choice.items():
                setattr(online, name, value)
            with _lent(model):
                results = list(rank_then_update(online, parts, first, validation))
            means = OnlineResult(name="", periods=results).validation
            merits.append(means.get("recall@20", 0) + means.get("ndcg@20", 0))
            progress("settings", len(merits), len(grid))
    return grid[merits.index(max(merits))]


def rank_period(
    online: OnlineMetaWrapper, period: Events, past: Events, destinations: Tensor
) -> dict[str, float]:
    """Metrics per source active in `period`, over its distinct destinations, averaged.

    `destinations` is sorted and holds all of the period's. `past` defines repeats and degrees.
    """
    rank, links = rank_links(online.ranker, period, destinations)
    past = past.to(rank.device)
    repeat = torch.isin(pair_key(links.src[links.row], links.dst), pair_key(past.src, past.dst))
    degree = torch.bincount(past.nodes, minlength=period.num_nodes)[links.src]
    quartile = (4 * degree.argsort(stable=True).argsort() // max(len(degree), 1))[links.row]
    groups = {"repeat/": repeat, "novel/": ~repeat}
    groups |= {f"q{q + 1}/": quartile == q for q in range(4)}
    tables = [("", k, torch.ones_like(repeat)) for k in CUTOFFS]
    means: dict[str, Tensor] = {}
    for prefix, k, mask in tables + [(name, max(CUTOFFS), mask) for name, mask in groups.items()]:
        recall, ndcg = recall_and_ndcg(rank[mask], links.row[mask], k)
        means |= {f"{prefix}recall@{k}": recall.mean(), f"{prefix}ndcg@{k}": ndcg.mean()}
    return dict(zip(means, torch.stack(list(means.values())).tolist(), strict=True))


def rank_sources(ranker: Ranker, period: Events, destinations: Tensor) -> dict[str, Tensor]:
    """`recall@20` and `ndcg@20` [S] of each query with a target in `period`, and its attributes."""
    rank, links = rank_links(ranker, period, destinations)
    recall, ndcg = recall_and_ndcg(rank, links.row, 20)
    return {"recall@20": recall, "ndcg@20": ndcg, **links.attributes}


def rank_links(ranker: Ranker, period: Events, destinations: Tensor) -> tuple[Tensor, Batch]:
    """The ranks [P] of the period's distinct links with a weight above 0, and those links.

    A link to anything but the `destinations` ranks behind every cutoff.
    """
    model = ranker.model
    period = period.to(model.device)
    destinations = destinations.to(model.device)
    targets = period[MaskedEvents.whole(period).kept]
    now = model.read_times(None, 1)
    queries = Queries(
        MaskedEvents.whole(targets), now, sorted({"edge_type", *model.query_attributes})
    )
    links = queries.batch(torch.arange(len(queries), device=model.device))
    column, is_listed = find(destinations, links.dst)
    listed = where_set(is_listed)
    rank = torch.zeros_like(links.row)
    starts = [*torch.searchsorted(listed, queries.first).tolist(), len(listed)]

    def note_ranks(rows: slice, scores: Tensor) -> None:
        own = listed[starts[rows.start] : starts[rows.start + len(scores)]]
        rank[own] = target_ranks(scores, links.row[own] - rows.start, column[own], max(CUTOFFS))

    query = {k: v for k, v in links.attributes.items() if k in model.query_attributes}
    ranker.each_block(note_ranks, links.src, destinations, now, query, is_mine)
    return summed(rank).where(is_listed, max(CUTOFFS) + 1), links


def target_ranks(scores: Tensor, row: Tensor, column: Tensor, depth: int) -> Tensor:
    """The rank [P], from 1, of each target (`row`, `column`) in `scores` [B, C]; `row` is sorted.

    A target comes after every other candidate with its score, and a NaN target after all. Ranks
    are exact up to `depth`; a worse one is only known to be larger.
    """
    own = scores[row, column]
    others = scores.nan_to_num(torch.inf, torch.inf, -torch.inf)
    others[row, column] = -torch.inf
    best = largest(others, min(depth, scores.size(1)))[0]
    misses = scores.size(1) - torch.bincount(row, minlength=len(scores))
    misses_ahead = torch.minimum((best[row] >= own.unsqueeze(1)).sum(1), misses[row])
    place = own.nan_to_num(-torch.inf).argsort(descending=True).argsort()
    targets_ahead = torch.empty_like(row)
    targets_ahead[pair_key(row, place).argsort()] = rank_in_group(row)
    return (1 + misses_ahead + targets_ahead).masked_fill(own.isnan(), depth + 1)


def recall_and_ndcg(ranks: Tensor, row: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Recall@k and NDCG@k [S] of each source that has a target among `ranks` [P]."""
    _, source, count = row.unique(return_inverse=True, return_counts=True)
    hit = (ranks <= k).double()
    gain = reduce_by(source, hit / (ranks + 1).double().log2(), len(count), "sum")
    ideal = (1 / torch.arange(2, k + 2, device="cpu").double().log2()).cumsum(0).to(row.device)
    recall = reduce_by(source, hit, len(count), "sum") / count
    return recall, gain / ideal[count.clamp(max=k) - 1]
