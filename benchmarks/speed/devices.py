"""Runs the `gpu` tests, then times training, requests and opening on the CPU and on a GPU.

It needs no network and no data. Without a GPU the tests use the simulated device, and only the CPU
is timed.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import pandas as pd
import torch

import tgplug
from benchmarks.record import record
from benchmarks.speed import serving
from benchmarks.timing import timed
from tests.user_models import stock_tgn, stream
from tgplug.models import build_model

ROOT = Path(__file__).parents[2]
SOURCES, ITEMS, PERIOD, PAST_PERIODS, UPDATES = 4000, 1000, 4000, 6, 3
EVENTS = stream(PERIOD * (PAST_PERIODS + UPDATES), sources=SOURCES, items=ITEMS, msg_dim=16)
MODELS = {
    "attentive with the prior": lambda: tgplug.OnlineMetaWrapper(
        tgplug.RecencyPrior(build_model("attentive", EVENTS)), meta_steps=2
    ),
    "PyG TGN": lambda: tgplug.OnlineMetaWrapper(
        tgplug.from_tgn(*stock_tgn(SOURCES + ITEMS, 16, dim=100)), meta_steps=2, negatives=64
    ),
}


def run_tests() -> int:
    """All the `gpu` tests, or only the core ones where the other tests' packages are missing."""
    core = ["tests/devices", "tests/online/test_precision.py"]
    paths = ["tests"] if all(map(find_spec, ("hypothesis", "lightning", "tgb", "typer"))) else core
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *paths]
    return subprocess.call(command, cwd=ROOT)


def measure(make: Callable[[], tgplug.OnlineMetaWrapper], device: str) -> dict[str, float]:
    def seconds(work: Callable[..., Any], *args: Any, **options: Any) -> float:
        finish = torch.cuda.synchronize if device == "cuda" else lambda: None
        finish()
        return timed(lambda: (work(*args, **options), finish()))[0]

    online, past = make(), PERIOD * PAST_PERIODS
    online.model.to(device)
    online.fit(EVENTS[:200], periods=2, epochs=1)  # Loads the kernels and the optimisers.
    found = {"fit": seconds(online.fit, EVENTS[:past], periods=PAST_PERIODS, epochs=1)}
    updates, reads, hits, asked = [], [], [], EVENTS.src[:1000]
    for first in range(past, len(EVENTS), PERIOD):
        new = EVENTS[first : first + PERIOD]
        best = online.recommend(new.src[:1000], 20)[0].cpu()
        hits.append(float((best == new.dst[:1000, None]).any(1).float().mean()))
        updates.append(seconds(online.update, new))
        reads.append(seconds(online.recommend, asked, 20))
    return found | {"update": median(updates), "recommend": median(reads), "hits": median(hits)}


def measure_serving(folder: Path, table: pd.DataFrame, device: str) -> dict[str, float]:
    """Each answer ends on the host, so none returns before the device has finished."""
    users = table["user"].unique()[:1000]
    first, _ = timed(lambda: tgplug.Deployment.open(folder, device=device).recommend(users[0], 20))
    run = tgplug.Deployment.open(folder, device=device)
    one = [timed(lambda user=user: run.recommend(user, 20))[0] for user in users[:100]]
    return {
        "opening and the first answer": first,
        "one request": median(one),
        "1,000 sources": timed(lambda: run.recommend(users, 20))[0],
    }


def main() -> None:
    status, rows = run_tests(), []
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    table = serving.orders()
    folder = tempfile.TemporaryDirectory()
    serving.deployed(table, Path(folder.name))
    cases = {name: partial(measure, make) for name, make in MODELS.items()}
    cases["a deployment of 100,000 items"] = partial(measure_serving, Path(folder.name), table)
    for name, on in cases.items():
        on_cpu, on_gpu = on("cpu"), gpu and on("cuda")
        for work in (work for work in on_cpu if work != "hits"):
            row = {"Model": name, "Work": work, "CPU (s)": round(on_cpu[work], 4)}
            if on_gpu:
                row[f"{gpu} (s)"] = round(on_gpu[work], 4)
                row["Speed-up"] = round(on_cpu[work] / on_gpu[work], 2)
                hits = [f"{side['hits']:.3f}" for side in (on_cpu, on_gpu) if "hits" in side]
                row["Hits@20, CPU / GPU"] = " / ".join(hits)
            print(row, flush=True)
            rows.append(row)
    folder.cleanup()
    if gpu:
        record("devices", rows, seeds=[0])
    else:
        print("There is no CUDA device, so nothing was compared or recorded.")
    sys.exit(status)


if __name__ == "__main__":
    main()
