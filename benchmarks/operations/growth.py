"""What a deployment's work costs as its history grows, and as it ages.

Name any of `costs` (1 and 10 million events), `ageing` (1,000 updates) and `largest` (50 million
events, about 10 GB of memory and as much disk; Linux only). `--cpu` counts the processor's time,
for a busy machine.
"""

import argparse
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.record import record
from benchmarks.speed.reader import in_new_process
from tgplug.deployment import Deployment

ITEMS = 100_000
MOST_USERS = 1_000_000
LATER = 40_000
SHARE = 0.002
AGES = (20, 190, 1000)
TURNS = 34  # The patches are merged every seventeen updates.
Clock = Callable[[], float]


def stream(size: int, items: int = ITEMS) -> pd.DataFrame:
    """`size` events and some later ones, with a user for every ten. A few items are popular."""
    draw = np.random.default_rng(0)
    count = size + LATER
    users = draw.integers(min(size // 10, MOST_USERS), size=count)
    chosen = (items * draw.random(count) ** 2).astype(int)
    return pd.DataFrame({"user": users, "item": chosen, "time": 1_700_000_000 + np.arange(count)})


def seconds(clock: Clock, work: Callable[..., object], *arguments: object) -> float:
    began = clock()
    work(*arguments)
    return clock() - began


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.iterdir()) / 1e6


def opening(folder: Path, clock: Clock) -> float:
    """For a new process. A tiny deployment brings in the imports."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as tiny:
        Deployment.fit(stream(1000, 100)[:1000], tiny, epochs=0)
        Deployment.open(tiny).recommend([1])
    return seconds(clock, lambda: Deployment.open(folder).recommend([1]))


def usual_opening(folder: Path, clock: Clock) -> float:
    return statistics.median(in_new_process(opening, folder, clock) for _ in range(3))


def costs_at(size: int, folder: Path, clock: Clock) -> dict[str, float]:
    events = stream(size)
    # Training changes no size and no waiting time, so the model learns only in its updates.
    writer = Deployment.fit(events[:size], folder, epochs=0)
    fitted = megabytes(folder)
    found = {"Opening and the first answer, after the fit (s)": usual_opening(folder, clock)}
    writer.update(events[size : size + 100])
    added = megabytes(folder) - fitted
    reader = Deployment.open(folder)
    rounds = [
        (
            seconds(clock, writer.update, events[first : first + 1000]),
            seconds(clock, writer.recommend, [1]),
            seconds(clock, reader.recommend, [1]),
        )
        for first in range(size + 100, size + 5100, 1000)
    ]
    update, own, other = map(statistics.median, zip(*rounds, strict=True))
    return found | {
        "The same after six updates (s)": usual_opening(folder, clock),
        "An update of 1,000 events (s)": update,
        "The first request after it (s)": own,
        "The same in a reader, which loads the version (s)": other,
        "The folder after the fit (MB)": fitted,
        "Added by an update of 100 events (MB)": added,
    }


def costs(place: Path, clock: Clock) -> list[dict]:
    small, large = (costs_at(size, place / str(size), clock) for size in (10**6, 10**7))
    return [
        {"Work": work, "1M events": round(small[work], 3), "10M events": round(large[work], 3)}
        for work in small
    ]


def ageing(place: Path, clock: Clock, model: str | None = "recency") -> list[dict]:
    """A rule has nothing to train, so nothing hides what the folder costs.

    Copies of one deployment at three ages take turns, so that the machine's drift meets all alike.
    """
    events = stream(20_000, 500)
    run = Deployment.fit(events[:20_000], place / "ageing", model=model, epochs=0)

    def table(number: int) -> pd.DataFrame:
        return events[20_000 + 20 * number :][:20]

    copies = {}
    for number in range(max(AGES)):
        run.update(table(number))
        if (age := number + 1) in AGES:
            run.backup(place / str(age))
            copies[age] = Deployment.open(place / str(age))
    taken = [
        [seconds(clock, copy.update, table(age + turn)) for age, copy in copies.items()]
        for turn in range(TURNS)
    ]
    means = np.mean(taken, axis=0).tolist()
    return [
        {"Update": age, "Seconds": round(mean, 3), "Ratio": round(mean / means[0], 2)}
        for age, mean in zip(copies, means, strict=True)
    ]


def gigabytes(field: str) -> float:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return round(int(kilobytes) / 2**20, 2)


def step(work: str, place: Path, clock: Clock) -> dict:
    """For a new process. Its peak includes the mapped pages that it shares with the others."""
    torch.set_num_threads(1)
    run = Deployment(place / "largest")
    began = clock()
    if work == "fit":
        run = Deployment.fit(place / "past.parquet", run.folder, epochs=1, share=SHARE)
    elif work == "update":
        run.update(place / "next.parquet")
    else:
        for users in np.arange(0, MOST_USERS, 1000).reshape(-1, 10):
            run.recommend(users)
    return {
        "Seconds": round(clock() - began, 1),
        "Peak (GB)": gigabytes("VmHWM"),
        "Its own at the end (GB)": gigabytes("RssAnon"),
    }


def write_tables(place: Path, size: int) -> None:
    events = stream(size)
    events[:size].to_parquet(place / "past.parquet")
    events[size : size + 1000].to_parquet(place / "next.parquet")


def largest(place: Path, clock: Clock) -> list[dict]:
    in_new_process(write_tables, place, 50_000_000)
    works = {
        "fit": f"`fit(epochs=1, share={SHARE})`",
        "update": "Opening, and `update` with 1,000 events",
        "recommend": "Opening, and `recommend` for 1,000 users",
    }
    return [
        {"Work": said} | in_new_process(step, work, place, clock) for work, said in works.items()
    ]


def main() -> None:
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (costs, ageing, largest)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--cpu", action="store_true")
    asked = parser.parse_args()
    for name in asked.parts:
        with tempfile.TemporaryDirectory() as place:
            rows = parts[name](Path(place), time.process_time if asked.cpu else time.perf_counter)
        print(*rows, sep="\n", flush=True)
        record(f"deployment_{name}", rows, seeds=[0])


if __name__ == "__main__":
    main()
