"""Rivals on baskets that repeat: a blend of frequencies, and LightGBM over shopping habits.

Both see each day's purchases before the next. Settings are chosen on the week before the test.
"""

import numpy as np
import pandas as pd

from benchmarks.accuracy.links import DAY, Runs, protocol
from benchmarks.record import record
from benchmarks.rivals.boosted import BoostedRanker
from benchmarks.shapes.search import tuned_row
from tgplug.graph import Events

HALF_LIVES = (1, 7, 20, 45, 90, np.inf)
"""In days."""
COUNTS = [f"count {life}" for life in HALF_LIVES]
POPULAR = 100
BLENDS = {"half_life": (45, 20, 90, np.inf), "weight": (1.5, 1, 2, 3)}
TREES = {"objective": ("lambdarank",), "num_leaves": (15, 31), "periods": (14, 28)}


def purchases(past: Events, nodes: np.ndarray) -> pd.DataFrame:
    """A row for each event, with its age in days and in trips, and its decayed weights."""
    age = (past.t[-1] - past.t).numpy() / DAY
    frame = pd.DataFrame(
        {"src": past.src, "column": np.searchsorted(nodes, past.dst.numpy()), "age": age}
    )
    frame[["quantity", "value"]] = past.msg.numpy()
    frame["trips ago"] = frame.groupby("src").age.rank(method="dense") - 1
    return frame.assign(**{f"count {life}": 0.5 ** (age / life) for life in HALF_LIVES})


def habits(bought: pd.DataFrame, src: np.ndarray) -> pd.DataFrame:
    """Signals by (`src`, `column`), for all that each of `src` has bought and for popular items."""
    by_pair = bought.groupby(["src", "column"])
    pairs = by_pair[COUNTS].sum()
    pairs[["days since", "trips since"]] = by_pair[["age", "trips ago"]].min()
    pairs[["quantity", "value"]] = by_pair[["quantity", "value"]].mean()
    repeats = pairs["count inf"] - 1
    pairs["usual gap"] = (by_pair.age.max() - pairs["days since"]) / repeats

    by_item = pairs.groupby("column")
    items = by_item[COUNTS].sum().join(by_item[["usual gap", "quantity", "value"]].mean())
    items["repurchase"] = repeats.groupby("column").sum() / (items["count inf"] + 5)
    items["rebuyers"] = (repeats > 0).groupby("column").mean()

    by_household = bought.groupby("src")
    households = by_household.agg(idle=("age", "min"), trips=("trips ago", "nunique"))
    households["basket"] = by_household.size() / households.trips
    households["repurchase"] = repeats.groupby("src").sum() / by_household.size()

    own = pairs.index[pairs.index.isin(src, level="src")]
    popular = items["count 7"].nlargest(POPULAR).index
    table = pairs.reindex(own.union(pd.MultiIndex.from_product([src, popular], names=own.names)))
    table[COUNTS] = table[COUNTS].fillna(0)
    table = table.join(items.add_prefix("item ")).join(households.add_prefix("household "))
    table["overdue"] = table["days since"] / (table["usual gap"] + 1)
    table["share of trips"] = table["count inf"] / (table["household trips"] + 1)
    table["blend"] = blend(table, half_life=45, weight=1.5)
    return table.astype("f")


def blend(table: pd.DataFrame, *, half_life: float, weight: float) -> np.ndarray:
    """The household's own count, plus the root of the item's popularity against the largest."""
    popularity = table["item count 7"] / table["item count 7"].max()
    return (table[f"count {half_life}"] + weight * popularity**0.5).to_numpy()


class HabitRanker(BoostedRanker):
    """The periods are days, and the trees are fitted again every week."""

    refit_every = 7

    def _propose(self, index: int, src: np.ndarray) -> tuple:
        table = habits(purchases(Events.cat(self.periods[:index]), self.nodes), src)
        row = np.searchsorted(src, table.index.get_level_values("src"))
        return row, np.array(table.index.get_level_values("column")), table


def main() -> None:
    seeds = Runs(__doc__).seeds
    days, first, _ = protocol("Groceries")
    ranker = HabitRanker(days)

    def blended(split: range, seed: int, **settings: float) -> list[dict]:
        return [
            found.metrics(blend(found.features, **settings), len(ranker.nodes))
            for found in map(ranker.proposals, split)
        ]

    def boosted(split: range, seed: int, **settings: object) -> list[dict]:
        return ranker.evaluate(split.start, split.stop, seed, **settings)

    splits = {"validation": range(first - 7, first), "test": range(first, len(days))}
    rivals = {
        "blend of frequencies": tuned_row(blended, BLENDS, **splits),
        "boosted": tuned_row(boosted, TREES, seeds=seeds, **splits),
    }
    rows = [{"data": "Groceries", "model": name} | row for name, row in rivals.items()]
    record("baskets", rows, seeds=seeds)


if __name__ == "__main__":
    main()
