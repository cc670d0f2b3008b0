"""Time and memory of loading a TGB folder, for the first and the second time, beside py-tgb.

Run as `python -m benchmarks tgb_loading`. The folder is generated in tgbl-coin's layout. Each
loading has its own process. Needs Linux.
"""

import os
import pickle
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.record import record
from benchmarks.speed.reader import in_new_process
from tgplug import datasets

ROWS, NODES, SEED = 1_000_000, 100_000, 0
NEGATIVES = {"val": 20, "test": 100}


def write_folder(folder: Path) -> None:
    random = np.random.default_rng(SEED)
    ends = random.integers(NODES, size=2 * ROWS)
    names = pd.Series(ends).map("0x{:040x}".format).to_numpy().reshape(-1, 2)
    table = pd.DataFrame({"day": np.arange(ROWS) // 3, "src": names[:, 0], "dst": names[:, 1]})
    table.assign(weight=2.5).to_csv(folder / "tgbl-coin_edgelist_v2.csv", index=False)
    numbers, t = pd.factorize(ends)[0].reshape(-1, 2), table["day"].to_numpy()
    first, second = np.quantile(t, [0.7, 0.85])
    for split, rows in (("val", (t > first) & (t <= second)), ("test", t > second)):
        keys = zip(*numbers[rows].T, t[rows], strict=True)
        negatives = {key: random.integers(NODES // 2, size=NEGATIVES[split]) for key in keys}
        with (folder / f"tgbl-coin_{split}_ns_v2.pkl").open("wb") as file:
            pickle.dump(negatives, file, pickle.HIGHEST_PROTOCOL)


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def cost(job: Callable[[], Any]) -> tuple[float, int]:
    """CPU seconds, and by how many bytes the job raised resident memory at its peak."""
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident_bytes("VmRSS"), time.process_time()
    job()
    return time.process_time() - start, resident_bytes("VmHWM") - before


def events_cost(folder: Path, ours: bool) -> tuple[float, int]:
    from tgb.linkproppred.dataset import LinkPropPredDataset

    if ours:
        return cost(lambda: datasets.load_tgb(folder))
    return cost(lambda: LinkPropPredDataset(**datasets.tgb_arguments(folder), download=False))


def negatives_cost(folder: Path, split: str, ours: bool) -> tuple[float, float]:
    dataset = datasets.load_tgb(folder)
    with (folder / f"tgbl-coin_{split}_ns_v2.pkl").open("rb") as file:
        seconds, peak = cost(lambda: dataset.negatives(split) if ours else pickle.load(file))
    return seconds, peak / int(getattr(dataset, f"{split}_mask").sum())


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as root:
        os.environ["XDG_CACHE_HOME"] = root
        (folder := Path(root) / "tgbl_coin").mkdir()
        write_folder(folder)
        turns = [("tgplug, first", True), ("tgplug, second", True), ("py-tgb, first", False)]
        for name, ours in turns:
            row = {
                "Load": name,
                "Events (s)": round(in_new_process(events_cost, folder, ours)[0], 2),
            }
            for split, count in NEGATIVES.items():
                seconds, peak = in_new_process(negatives_cost, folder, split, ours)
                row[f"{count} negatives (s)"] = round(seconds, 2)
                row[f"{count} negatives (peak bytes an event)"] = round(peak)
            rows.append(row)
            print(row)
    record("tgb_loading", rows, seeds=[SEED])


if __name__ == "__main__":
    main()
