"""Recall@20 on items without an event before their period, for a rule that matches attributes.

The default model gets the same measure in `updates`. The rule's settings are chosen on the eight
periods before the test, once for each of the two lists in which such items are ranked. Few are
left in the last periods, so the table also shows what a random order finds.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from benchmarks.accuracy.links import GROCERIES_WITH_ITEMS, WITH_ITEMS, Runs, items_of, protocol
from benchmarks.record import record
from benchmarks.rivals.boosted import metrics, tag_matrices, true_links
from benchmarks.shapes.search import tuned_row
from tgplug.graph import Events

METRICS = ("cold recall@20", "cold recall@20, among all")
Rank = Callable[[Events, torch.Tensor], Mapping]
"""Ranks the given destinations for the given links, with `recall@20` in its result."""
CHOICES = {
    "decay": (0.9, 0.5, 0.7, 0.97, 1),
    "rarity": (1, 0, 2, 3, 4, 6),
    "saturation": (0.5, 0.25, 1),
    "length": (0.5, 0, 0.25, 1),
    "trend": (0.01, 0.1, 0.3, 1, 3),
}
COLUMN_WEIGHTS = (1, 0, 0.3, 3, 10)


def cold_links(periods: list[Events], index: int) -> tuple[Events, torch.Tensor]:
    """The period's links to items without earlier events, and all such items of the data set."""
    warm = Events.cat(periods[:index]).dst
    later = Events.cat(periods[index:]).dst.unique()
    cold = later[~torch.isin(later, warm)]
    return periods[index][torch.isin(periods[index].dst, cold)], cold


def recalls(rank: Rank, periods: list[Events], index: int) -> dict[str, float]:
    """Of the period's cold items: ranked among the cold items, and among all."""
    links, cold = cold_links(periods, index)
    pools = cold, Events.cat(periods).dst.unique()
    return {
        name: float(torch.as_tensor(rank(links, pool)["recall@20"]).mean())
        for name, pool in zip(METRICS, pools, strict=True)
    }


class Matcher:
    """Scores an item by the values that it shares with a source's items, and with new items."""

    def __init__(self, periods: list[Events], items: pd.DataFrame) -> None:
        self.periods = periods
        self.nodes = Events.cat(periods).dst.unique().numpy()
        columns = tag_matrices(items, self.nodes)
        self.values = sparse.hstack(columns, format="csr").sign()
        self.column_of_value = np.repeat(list(items), [column.shape[1] for column in columns])
        self.rarity = np.log(1 + len(self.nodes) / self.values.sum(0))
        self.known = cache(self._known)

    def _known(self, index: int) -> tuple[Events, np.ndarray, pd.DataFrame, np.ndarray]:
        """The cold links and items, their sources' events, and the values of recent debuts."""
        links, cold = cold_links(self.periods, index)
        past = Events.cat(self.periods[:index])
        events = pd.DataFrame(
            {"src": past.src, "column": np.searchsorted(self.nodes, past.dst.numpy())}
        )
        events["t"] = past.t
        own = events[events.src.isin(links.src.numpy())]
        own = own.assign(visits_ago=own.groupby("src").t.rank(method="dense", ascending=False) - 1)
        debuts = events.column.drop_duplicates()
        recent = debuts[debuts.index >= sum(map(len, self.periods[: index - 8]))]
        is_cold = np.isin(self.nodes, cold.numpy())
        arrived = self.values[recent.to_numpy()].sum(0)
        return links, is_cold, own, arrived / (arrived + is_cold @ self.values + 5)

    def recall(
        self,
        index: int,
        seed: int,
        *,
        among_all: bool,
        decay: float,
        rarity: float,
        saturation: float,
        length: float,
        trend: float,
        **column_weights: float,
    ) -> float:
        """Ties between items with the same values are broken at random.

        Args:
            index: The period.
            seed: Of the ties.
            among_all: Whether items with events are ranked too, but for the source's own.
            decay: What a visit counts for, against the source's next one.
            rarity: The power of a value's inverse frequency.
            saturation: The power of how often the source chose a value.
            length: The power of an item's total weight, by which its score is divided.
            trend: The weight of the rate at which cold items with a value lately got an event.
            **column_weights: By the name of the column.
        """
        links, is_cold, own, debut_rate = self.known(index)
        pool = np.flatnonzero(is_cold | among_all)
        src, true_row, true_column = true_links(links, self.nodes[pool])
        cells = np.searchsorted(src, own.src), own.column
        chosen = sparse.csr_array((decay**own.visits_ago, cells), (len(src), len(self.nodes)))
        profile = (chosen @ self.values).power(saturation).toarray()
        profile = profile / (profile.max(1, keepdims=True) + 1e-9) + trend * debut_rate
        weight = self.rarity**rarity * pd.Series(column_weights)[self.column_of_value].to_numpy()
        items = self.values[pool] * weight
        scores = (items @ profile.T).T / (items.sum(1) + 1e-9) ** length
        scores += 1e-9 * np.random.default_rng(seed).random(len(pool))
        scores[chosen[:, pool].nonzero()] = -np.inf
        return metrics(torch.from_numpy(scores), true_row, true_column)["recall@20"]

    def evaluate(self, split: range, seed: int, **settings: float) -> list[dict]:
        return [{"recall@20": self.recall(index, seed, **settings)} for index in split]


def main() -> None:
    seeds = Runs(__doc__).seeds
    rows = []
    for data in WITH_ITEMS, GROCERIES_WITH_ITEMS:
        periods, offline, validation = protocol(data)
        first = offline + validation
        splits = {"validation": range(first - 8, first), "test": range(first, len(periods))}
        matcher = Matcher(periods, items_of(data))
        choices = CHOICES | dict.fromkeys(items_of(data), COLUMN_WEIGHTS)
        for metric, among_all in zip(METRICS, (False, True), strict=True):
            evaluate = partial(matcher.evaluate, among_all=among_all)
            row = tuned_row(evaluate, choices, seeds=seeds, by=["recall@20"], **splits)
            rows.append({"data": data, "model": "matching attributes", "metric": metric} | row)
        sizes = [len(cold_links(periods, index)[1]) for index in splits["test"]]
        chance = {"recall@20": [float(np.minimum(20 / np.array(sizes), 1).mean())]}
        rows.append({"data": data, "model": "random order", "metric": METRICS[0]} | chance)
    record("cold_items", rows, seeds=seeds)


if __name__ == "__main__":
    main()
