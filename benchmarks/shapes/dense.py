"""Rivals on a dense catalogue: EASE alone, and LightGBM with EASE and item cosines.

A period of MovieLens has about 60 users, so settings are chosen on the eight before the test.
"""

from functools import cache

import numpy as np
import torch

from benchmarks.accuracy.links import Runs, protocol
from benchmarks.record import record
from benchmarks.rivals.boosted import GRID, BoostedRanker, ease, metrics, true_links
from benchmarks.shapes.search import tuned_row

EASE = {"penalty": (300, 100, 1000), "half_life": (3, 0.5, np.inf)}


def main() -> None:
    seeds = Runs(__doc__).seeds
    periods, offline, validation = protocol("MovieLens")
    first = offline + validation
    ranker = BoostedRanker(periods)

    @cache
    def unseen_by_ease(index: int, penalty: float) -> np.ndarray:
        past = ranker.past(index)
        visited = past.matrix(np.ones(len(past.src))).sign()
        own = visited[periods[index].src.unique().numpy()].toarray()
        return np.where(own, -np.inf, own @ ease(visited, penalty))

    def alone(split: range, seed: int, penalty: float, half_life: float) -> list[dict]:
        """Popularity with this `half_life` breaks ties, which is all that a new user gets."""
        results = []
        for index in split:
            past = ranker.past(index)
            popularity = past.matrix(past.decayed(half_life)).sum(0)
            scores = torch.from_numpy(unseen_by_ease(index, penalty) + 1e-9 * popularity)
            results.append(metrics(scores, *true_links(periods[index], ranker.nodes)[1:]))
        return results

    def boosted(split: range, seed: int, **settings: object) -> list[dict]:
        return ranker.evaluate(split.start, split.stop, seed, **settings)

    splits = {"validation": range(first - 8, first), "test": range(first, len(periods))}
    rivals = {
        "EASE": tuned_row(alone, EASE, **splits),
        "boosted": tuned_row(boosted, GRID, seeds=seeds, **splits),
    }
    rows = [{"data": "MovieLens", "model": name} | row for name, row in rivals.items()]
    record("dense", rows, seeds=seeds)


if __name__ == "__main__":
    main()
