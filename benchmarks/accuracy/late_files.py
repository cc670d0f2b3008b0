"""One store's daily file arrives a day late: Recall@20 afterwards, and the cost of merging it.

The groceries name no store, so every eighth household stands for one. The default model is fitted
on three weeks. Four days follow, in which files are late, and then three on which it is scored.
`--skip N` leaves out the newest N days of the data, for trials, and records nothing.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import pandas as pd

from benchmarks.record import data_file, record
from tgplug import Deployment

FITTED, DISTURBED, SCORED = 21, 4, 3
COLUMNS = {"src": "household_id", "dst": "product_id", "bipartite": True}
# The days on which the store's file is missing, and whether it comes after the next day's.
RUNS = {
    "in order": ((), False),
    "one file a day late": ((2,), True),
    "three files, each a day late": ((0, 1, 2), True),
    "one file never sent": ((2,), False),
}


def in_store(day: pd.DataFrame) -> pd.Series:
    return day["household_id"] % 8 == 0


def timed_update(run: Deployment, table: pd.DataFrame) -> float:
    began = time.process_time()
    run.update(table)
    return time.process_time() - began


def recall(results: list[dict]) -> float:
    return round(statistics.mean(one["before"]["model"]["recall@20"] for one in results), 4)


def operate(run: Deployment, days: list[pd.DataFrame], missing: tuple, is_sent: bool) -> dict:
    ordinary = []
    merging = []
    for number, day in enumerate(days[:DISTURBED]):
        ordinary.append(timed_update(run, day[~in_store(day)] if number in missing else day))
        if is_sent and number - 1 in missing:
            merging.append(timed_update(run, days[number - 1][in_store(days[number - 1])]))
    store = []
    everyone = []
    for day in days[DISTURBED:]:
        store.append(run.observe(day[in_store(day)], dry_run=True))
        everyone.append(run.update(day))
    cost = statistics.mean(merging) / statistics.mean(ordinary) if merging else None
    return {
        "Recall@20": recall(everyone),
        "Recall@20 in that store": recall(store),
        "Merging, in ordinary updates": "" if cost is None else round(cost, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip", type=int, default=0)
    skip = parser.parse_args().skip
    events = pd.read_csv(data_file("groceries/events.csv.gz"))
    # The shops are quietest at 08:00 UTC, and the data end in the middle of a day.
    days = [day for _, day in events.groupby((events["time"] - 8 * 3600) // 86_400)][: -1 - skip]
    days = days[-FITTED - DISTURBED - SCORED :]
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        fitted = Path(scratch) / "fitted"
        Deployment.fit(pd.concat(days[:FITTED]), fitted, periods=FITTED, epochs=1, **COLUMNS)
        for name, plan in RUNS.items():
            run = Deployment.open(shutil.copytree(fitted, Path(scratch) / name))
            rows.append({"Files": name} | operate(run, days[FITTED:], *plan))
            print(rows[-1], flush=True)
    if not skip:
        record("late_files", rows, seeds=[0])


if __name__ == "__main__":
    main()
