"""A deployment of a million events: serving through updates, kills, disk, and waiting times.

Name any of `serving`, `kills`, `disk` and `speed` to run only those. `--events N` is for trying
it at a smaller size, and records nothing.
"""

import argparse
import mmap
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.record import record
from benchmarks.timing import timed
from tgplug.deployment import Deployment
from tgplug.storage import MANIFEST, Store

EVENTS, LATER, UPDATES, READERS = 1_000_000, 20_000, 20, 4
KILLS = {"update": 18, "rollback": 24, "forget": 9}
STAGES = ("before writing", "while writing", "from the commit on")
REPEATED = 2
LOAD = """
import statistics, sys, timeit, tgplug
tgplug.OnlineMetaWrapper, tgplug.RecencyPrior, tgplug.Deployment
load = lambda: tgplug.Deployment.open(sys.argv[1])
print(statistics.median(timeit.repeat(load, "import gc; gc.enable()", number=1, repeat=3)))
"""


def stream(size: int) -> pd.DataFrame:
    """A user and an item for every ten events. Some items are far more popular than others."""
    draw, count, nodes = np.random.default_rng(0), size + LATER, size // 10
    items = (nodes * draw.random(count) ** 2).astype(int)
    times = 1_700_000_000 + 10 * np.arange(count)
    return pd.DataFrame({"user": draw.integers(nodes, size=count), "item": items, "time": times})


def python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def copy(folder: Path) -> Path:
    """By hard links, which is safe because a deployment changes no linked file in place."""
    skip = shutil.ignore_patterns("*.lock")
    target = Path(tempfile.mkdtemp(dir=folder.parent)) / "run"
    return shutil.copytree(folder, target, copy_function=os.link, ignore=skip)


def with_short_updates(folder: Path) -> Path:
    """A copy whose updates take 3 steps on the new events, for the parts that need many."""
    run = Deployment(copy(folder))
    run.configure(steps=3, support=1, keep=2)
    return run.folder


def state(folder: Path) -> list[list[str]]:
    """The checksums of all versions, after checking the files against them."""
    Store(folder).read(Deployment.KIND)
    return [version.files for version in Store(folder).manifest().versions]


def serving(folder: Path, new: pd.DataFrame) -> list[dict]:
    folder = with_short_updates(folder)
    days = [new[100 * day : 100 * day + 100] for day in range(UPDATES)]
    users = days[0]["user"][:4]
    items = days[0]["item"].unique()
    run, done = Deployment.open(copy(folder)), threading.Event()

    def answer() -> tuple:
        return tuple(run.recommend(users, among=items).itertuples(index=False, name=None))

    def read() -> Counter:
        seen: Counter = Counter()
        while not done.wait(3):
            try:
                seen[answer()] += 1
            except Exception:
                seen[None] += 1
        return seen

    def after(day: pd.DataFrame) -> tuple:
        run.update(day)
        return answer(), state(run.folder)

    first = answer()
    with ThreadPoolExecutor(READERS) as pool:
        readers = [pool.submit(read) for _ in range(READERS)]
        try:
            versions = list(map(after, days))
        finally:
            done.set()
    seen = sum((reader.result() for reader in readers), Counter())
    whole, run = {first, *(one for one, _ in versions)}, Deployment(copy(folder))
    same = list(map(after, days[:REPEATED])) == versions[:REPEATED]
    return [
        {
            "Readers": READERS,
            "Updates": UPDATES,
            "Answers": seen.total(),
            "Versions seen": len(seen.keys() & whole),
            "Errors": seen.pop(None, 0),
            "Mixed answers": sum(count for one, count in seen.items() if one not in whole),
            f"First {REPEATED} updates, without readers": "same bits" if same else "different",
        }
    ]


def forked(work: Callable[[], object], stage: int = -1, delay: float = 0) -> np.ndarray | None:
    """Run `work` in a child, which dies `delay` seconds into `stage`, if it lasts that long.

    Returns the seconds that each of the `STAGES` took, or `None` if the child was killed.
    """
    marks = np.frombuffer(mmap.mmap(-1, 8 * (len(STAGES) + 1)))

    def reach(now: int) -> None:
        if not marks[now]:
            marks[now] = time.perf_counter()
            if now == stage:
                signal.setitimer(signal.ITIMER_REAL, max(delay, 1e-6))

    def watch(event: str, details: tuple) -> None:
        if event == "open" and str(details[0]).endswith(".draft"):
            reach(1)
        elif event == "os.rename" and str(details[1]).endswith(MANIFEST):
            reach(2)

    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)  # Then it ends a process as SIGKILL does.
            sys.addaudithook(watch)
            reach(0)
            work()
            signal.setitimer(signal.ITIMER_REAL, 0)
            reach(3)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGALRM:
        return None
    if not marks.all():
        raise RuntimeError("The change failed, or did not pass through every stage.")
    return np.diff(marks)


def kills(folder: Path, new: pd.DataFrame) -> list[dict]:
    """Writing is a small share of a change's time, so each stage gets its own share of kills."""
    changes = {
        "update": lambda path: Deployment(path).update(new[:100]),
        "rollback": lambda path: Deployment(path).rollback(),
        "forget": lambda path: Deployment(path).forget(sources=new["user"].iloc[0]),
    }
    start, draw, rows = with_short_updates(folder), random.Random(0), []
    for name, change in changes.items():
        whole = copy(start)
        seconds = forked(partial(change, whole))
        names = {str(state(start)): "Old state", str(state(whole)): "New state"}
        for stage, title in enumerate(STAGES):
            outcomes = Counter(dict.fromkeys([*names.values(), "Neither"], 0))
            while outcomes.total() < KILLS[name] // len(STAGES):
                path = copy(start)
                finished = forked(partial(change, path), stage, seconds[stage] * draw.random())
                if finished is None:
                    outcomes[names.get(str(state(path)), "Neither")] += 1
                else:
                    seconds = np.minimum(seconds, finished)
                shutil.rmtree(path)
            about = {"Killed in": f"`{name}`", "Aimed at": title, "Kills": outcomes.total()}
            rows.append(about | outcomes)
        start = whole if name == "update" else start
    return rows


def embeddings(folder: Path) -> torch.Tensor:
    return Store(folder).read(Deployment.KIND)[1]["model/weights/model.features.table.weight"]


def disk(folder: Path, new: pd.DataFrame) -> list[dict]:
    run, rows, first = Deployment(copy(folder)), [], 0
    for count in (1, 100, 1_000, 10_000):
        before, old = run.status()["bytes"], embeddings(run.folder)
        run.update(new[first : first + count])
        added, first = run.status()["bytes"] - before, first + count
        changed = (embeddings(run.folder)[: len(old)] != old).any(1)
        rows.append(
            {
                "New events": f"{count:,}",
                "Embeddings changed": f"{int(changed.sum()):,} of {len(old):,}",
                "Folder before (MB)": round(before / 1e6, 1),
                "The version adds (MB)": round(added / 1e6, 3),
            }
        )
    return rows


def speed(folder: Path, new: pd.DataFrame) -> list[dict]:
    day = folder.with_name("day.csv")
    loading = float(python("-c", LOAD, folder))

    def command(*words: object) -> float:
        return timed(lambda: python("-m", "tgplug", *words))[0]

    new[:100].to_csv(day, index=False)
    path = copy(folder)
    start_up, _ = timed(lambda: python("-c", "from tgplug.deployment import Deployment"))
    update = command("update", path, day)
    needed = start_up + loading + Deployment(path).status()["updates"][-1]["seconds"]
    forget = command("forget", path, "--source", new["user"].iloc[0])
    rows = [
        ("`tgplug update`, 100 events", update, "start-up, loading and learning alone", needed),
        ("`tgplug forget`, 2 versions", forget, "start-up with torch", start_up),
        ("`tgplug status`", command("status", path), "start-up with torch", start_up),
        ("`tgplug rollback`", command("rollback", path), "start-up with torch", start_up),
    ]
    return [{"Work": "Loading", "Seconds": round(loading, 2)}] + [
        {"Work": work, "Seconds": round(ours, 2), "Beside": beside, "Its seconds": round(theirs, 2)}
        for work, ours, beside, theirs in rows
    ]


def main() -> None:
    torch.set_num_threads(1)  # A forked child cannot use its parent's pool of threads.
    parts = {part.__name__: part for part in (serving, kills, disk, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--events", type=int, default=EVENTS)
    asked = parser.parse_args()
    for name in set(asked.parts) - parts.keys():
        parser.error(f"There is no part {name}.")
    with tempfile.TemporaryDirectory() as place:
        events, history = stream(asked.events), Path(place) / "history.csv"
        events[: asked.events].to_csv(history, index=False)
        # Training changes no size and no waiting time, so the model learns only in its updates.
        folder = Deployment.fit(history, history.with_name("run"), epochs=0).folder
        for name in asked.parts or parts:
            rows = parts[name](folder, events[asked.events :])
            print(*rows, sep="\n", flush=True)
            if asked.events == EVENTS:
                record(f"deployment_{name}", rows, seeds=[0])


if __name__ == "__main__":
    main()
