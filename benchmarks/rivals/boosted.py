"""The rival that a practitioner would build: LightGBM over hand-made signals.

Each rule proposes its best destinations for a source, and the trees order the proposals. They are
trained on earlier periods, each described from the state at its start, and refitted as time passes.
Run as a script, this compares their settings on periods 29 to 32, before any test period.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple

import lightgbm
import numpy as np
import pandas as pd
import torch
from scipy import sparse

from benchmarks.accuracy.links import DATA, events_of
from benchmarks.record import record
from tgplug.evaluation.online import recall_and_ndcg, target_ranks
from tgplug.graph import Events
from tgplug.graph.events import split_periods

HALF_LIVES = (0.1, 0.5, 3.0, np.inf)
"""In periods."""
PROPOSALS = 60
MOST_FOR_EASE = 4000
NEGATIVES = 60
GRID = {"objective": ("binary", "lambdarank"), "num_leaves": (7, 31), "periods": (12, 28)}


class Proposals(NamedTuple):
    """The P proposed pairs of a period's sources, and its true links, as rows and columns."""

    row: np.ndarray
    column: np.ndarray
    features: np.ndarray | pd.DataFrame
    is_true: np.ndarray
    true_row: np.ndarray
    true_column: np.ndarray

    def metrics(self, predicted: np.ndarray, width: int) -> dict[str, float]:
        """Of the proposals in the order of `predicted` [P], ahead of all other columns."""
        scores = torch.full((self.true_row[-1] + 1, width), -1e9)
        scores[self.row, self.column] = torch.tensor(predicted).float()
        return metrics(scores, self.true_row, self.true_column)


def true_links(period: Events, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The period's sources, and its distinct links as rows of those and columns of `nodes`."""
    src, row = np.unique(period.src.numpy(), return_inverse=True)
    cells = np.unique(row * len(nodes) + np.searchsorted(nodes, period.dst.numpy()))
    return src, *np.divmod(cells, len(nodes))


def metrics(scores: torch.Tensor, true_row: np.ndarray, true_column: np.ndarray) -> dict:
    """Recall@20 and NDCG@20 of `scores` [B, C], as the online protocol counts them."""
    row = torch.from_numpy(true_row)
    ranks = target_ranks(scores, row, torch.from_numpy(true_column), 20)
    recall, ndcg = recall_and_ndcg(ranks, row, 20)
    return {"recall@20": float(recall.mean()), "ndcg@20": float(ndcg.mean())}


@dataclass(frozen=True)
class Past:
    """Events as rows (nodes) and columns (the data set's destinations), with ages in periods."""

    src: np.ndarray
    dst: np.ndarray
    age: np.ndarray
    elapsed: np.ndarray
    """The ages by the clock, which differ where the pace of events changes."""
    nodes: np.ndarray
    """The node of each column."""
    size: int

    def matrix(self, values: np.ndarray) -> sparse.csr_array:
        cells = self.src, np.searchsorted(self.nodes, self.dst)
        return sparse.csr_array((values.astype("f"), cells), shape=(self.size, len(self.nodes)))

    def decayed(self, half_life: float) -> np.ndarray:
        return 0.5 ** (self.age / half_life)

    def about(self, ends: np.ndarray) -> np.ndarray:
        """For each node as one of `ends`: decayed counts, age and idle time."""
        both = pd.DataFrame({"age": self.age, "elapsed": self.elapsed})
        ages = both.groupby(ends).agg(["max", "min"]).reindex(range(self.size))
        counts = [np.bincount(ends, self.decayed(life), self.size) for life in HALF_LIVES]
        return np.column_stack([*counts, ages])


def cosine(visits: sparse.csr_array) -> sparse.csr_array:
    unit = visits * (visits.power(2).sum(0) + 1) ** -0.5
    return (unit.T @ unit).tocsr()


def ease(visited: sparse.csr_array, penalty: float = 100) -> np.ndarray:
    """Item-to-item weights [C, C] that predict each column from the others (Steck, 2019)."""
    gram = torch.from_numpy((visited.T @ visited).toarray())
    inverse = (gram + penalty * torch.eye(len(gram))).inverse()
    return (-inverse / inverse.diag()).fill_diagonal_(0).numpy()


def pair_rules(past: Past, src: np.ndarray, tags: list[sparse.csr_array]) -> list[sparse.csr_array]:
    """Each rule's scores [B, C]."""
    frame = pd.DataFrame({"src": past.src, "column": np.searchsorted(past.nodes, past.dst)})
    back = frame.groupby("src").cumcount(ascending=False).to_numpy()
    visited = past.matrix(np.ones_like(back)).sign()
    own = [visited[src], past.matrix(0.7**back)[src]]
    rules = [past.matrix(past.decayed(life))[src] for life in HALF_LIVES] + own[1:]
    for similar in cosine(visited), cosine(past.matrix(past.age < 3).sign()):
        rules += [profile @ similar for profile in own]
    follows = sparse.csr_array((len(past.nodes),) * 2, dtype="f")
    for lag in range(1, 5):
        earlier = frame.groupby("src").column.shift(lag).dropna()
        cells = earlier.to_numpy(int), frame.column[earlier.index].to_numpy()
        follows += sparse.csr_array((np.full(len(earlier), 1 / lag, "f"), cells), follows.shape)
    rules.append(own[1] @ (follows * (follows.sum(1)[:, None] + 1) ** -0.5))
    if len(past.nodes) < MOST_FOR_EASE:
        rules.append(own[0] @ ease(visited))
    if np.isin(past.src, past.nodes).any():  # One id space: replies, and friends of friends.
        for life in HALF_LIVES:
            links = sparse.csr_array((past.decayed(life), (past.dst, past.src)), (past.size,) * 2)
            rules.append(links[src][:, past.nodes])
        friends = (links + links.T).sign()
        rules.append((friends[src] * np.log(friends.sum(0) + 2) ** -1) @ friends[:, past.nodes])
    for column in tags:
        rules += [(profile @ column) @ column.T for profile in own]
    return rules


def tag_matrices(table: pd.DataFrame | None, nodes: np.ndarray) -> list[sparse.csr_array]:
    """For each column of attributes, which destination has which value; rare ones count more."""
    matrices = []
    for name in [] if table is None else table:
        cells = table[name].reindex(nodes).reset_index(drop=True).explode().dropna()
        value, values = pd.factorize(cells)
        rarity = np.log(len(nodes) / np.bincount(value)).astype("f") ** 0.5
        shape = len(nodes), len(values)
        matrices.append(sparse.csr_array((rarity[value], (cells.index, value)), shape))
    return matrices


class BoostedRanker:
    """Evaluates the trees on `periods`. The signals of a period are computed once."""

    refit_every = 4

    def __init__(self, periods: list[Events], attributes: pd.DataFrame | None = None) -> None:
        self.periods, self.events = periods, Events.cat(periods)
        self.nodes = self.events.dst.unique().numpy()
        self.tags = tag_matrices(attributes, self.nodes)
        self.proposals = cache(self._proposals)

    def evaluate(self, first: int, end: int, seed: int, **settings: object) -> list[dict]:
        """Recall@20 and NDCG@20 of each of the periods from `first` to before `end`."""
        results = []
        for index in range(first, end):
            if (index - first) % self.refit_every == 0:
                trees = self._fit(index, seed, **settings)
            found = self.proposals(index)
            predicted = trees.predict(found.features, raw_score=True, num_threads=1)
            results.append(found.metrics(predicted, len(self.nodes)))
        return results

    def _fit(self, end: int, seed: int, *, periods: int, **settings: object) -> lightgbm.Booster:
        random, parts = np.random.default_rng(seed), []
        for found in map(self.proposals, range(max(end - periods, 1), end)):
            hits = np.bincount(found.row, found.is_true)[found.row]
            chance = (NEGATIVES + 4 * hits) / np.bincount(found.row)[found.row]
            kept = (hits > 0) & (found.is_true | (random.random(len(hits)) < chance))
            groups = np.unique(found.row[kept], return_counts=True)[1]
            parts.append((found.features[kept], found.is_true[kept], groups))
        features, labels, groups = map(np.concatenate, zip(*parts, strict=True))
        fixed = {"learning_rate": 0.05, "feature_fraction": 0.7, "min_data_in_leaf": 100}
        quiet = {"seed": seed, "num_threads": 1, "verbose": -1, "max_bin": 63}
        data = lightgbm.Dataset(features, labels, group=groups)
        return lightgbm.train(fixed | quiet | settings, data, num_boost_round=150)

    def past(self, index: int) -> Past:
        """What is known at the start of a period."""
        count = sum(map(len, self.periods[:index]))
        age = np.arange(count)[::-1] * len(self.periods) / len(self.events)
        before = self.events[:count]
        ends, elapsed = (before.src.numpy(), before.dst.numpy()), (before.t[-1] - before.t).numpy()
        return Past(*ends, age, elapsed, self.nodes, self.events.num_nodes)

    def _proposals(self, index: int) -> Proposals:
        src, true_row, true_column = true_links(self.periods[index], self.nodes)
        row, column, features = self._propose(index, src)
        width = len(self.nodes)
        is_true = np.isin(row * width + column, true_row * width + true_column)
        return Proposals(row, column, features, is_true, true_row, true_column)

    def _propose(self, index: int, src: np.ndarray) -> tuple:
        """The rows, columns and signals [P, F] of the pairs that are proposed for `src`."""
        past = self.past(index)
        width = len(self.nodes)
        is_early = pd.Series(past.src).groupby(past.src).cumcount().to_numpy() < 5
        early = [np.bincount(past.dst, is_early * past.decayed(h), past.size) for h in (1, np.inf)]
        sending, receiving = past.about(past.src), past.about(past.dst)
        items = np.column_stack([receiving, *early, sending])[self.nodes].astype("f")
        users = np.column_stack([sending, receiving])[src].astype("f")
        popular = np.argsort(-items[:, [0, 1, 2, 3, 8, 9]], axis=0)[:PROPOSALS].ravel()
        rules, parts = pair_rules(past, src, self.tags), []
        for first in range(0, len(src), 256):
            grids = [rule[first : first + 256] for rule in rules]
            grids = [grid.toarray() if sparse.issparse(grid) else grid for grid in grids]
            proposed = np.zeros(grids[0].shape, bool)
            proposed[:, popular] = True
            for grid in grids:
                best, column = torch.from_numpy(grid).topk(min(PROPOSALS, width), sorted=False)
                proposed[(best > 0).nonzero()[:, 0], column[best > 0]] = True
            row, column = proposed.nonzero()
            signals = np.column_stack([grid[row, column] for grid in grids]).astype("f")
            parts.append((row + first, column, signals))
        row, column, signals = map(np.concatenate, zip(*parts, strict=True))
        is_self = src[row] == self.nodes[column]
        return row, column, np.column_stack([signals, items[column], users[row], is_self])


def main() -> None:
    torch.set_num_threads(1)
    rows = [dict(zip(GRID, values, strict=True)) for values in product(*GRID.values())]
    merits: list[dict] = [{} for _ in rows]
    for data in DATA:
        ranker = BoostedRanker(split_periods(events_of(data), 40))
        for settings, merit in zip(rows, merits, strict=True):
            merit[data] = float(
                pd.DataFrame(ranker.evaluate(28, 32, 0, **settings)).mean(axis=None)
            )
    means = [merit | {"mean": float(np.mean(list(merit.values())))} for merit in merits]
    record("boosted_tuning", [a | b for a, b in zip(rows, means, strict=True)], seeds=[0])


if __name__ == "__main__":
    main()
