"""Time and peak memory of `read_events` beside `pandas.read_csv`, on files with text ids.

Run as `python -m benchmarks reader`. Each reading has its own process, so that the peaks are
separate; imports are outside the timing and inside the peak. Needs Linux or macOS.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

READERS = ("pandas", "pandas_numbered_sorted", "tgplug")
SEED = 0
CHUNK_ROWS = 500_000


def write_log(file: Path, rows: int) -> None:
    """An unsorted year of events, with a user for every 10 rows and an item for every 100."""
    random = np.random.default_rng(SEED)
    for start in range(0, rows, CHUNK_ROWS):
        size = min(CHUNK_ROWS, rows - start)
        chunk = {
            "user_id": [f"user_{n:08x}" for n in random.integers(rows // 10, size=size).tolist()],
            "item_id": [f"item_{n:08x}" for n in random.integers(rows // 100, size=size).tolist()],
            "timestamp": 1_700_000_000 + random.integers(365 * 86_400, size=size),
        }
        pd.DataFrame(chunk).to_csv(file, mode="a", header=not start, index=False)


def read_number_sort(file: Path) -> pd.DataFrame:
    """What a user of pandas would write to get the same events."""
    table = pd.read_csv(file).sort_values("timestamp", kind="stable")
    return table.assign(**{end: pd.factorize(table[end])[0] for end in ("user_id", "item_id")})


def measure(reader: str, file: Path) -> tuple[float, float]:
    """Seconds, and the peak resident memory in GB."""
    read: Callable[[Path], Any] = pd.read_csv if reader == "pandas" else read_number_sort
    if reader == "tgplug":
        from tgplug.io import read_events as read
    start = time.perf_counter()
    read(file)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e9


def in_new_process(job: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--repeats", type=int, default=3, help="the median time is kept")
    parser.add_argument("--no-record", action="store_true", help="only print the figures")
    arguments = parser.parse_args()
    results = []
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "events.csv"
            in_new_process(write_log, file, rows)
            runs: dict[str, list[tuple[float, float]]] = {reader: [] for reader in READERS}
            for reader in list(runs) * arguments.repeats:
                runs[reader].append(in_new_process(measure, reader, file))
            row: dict[str, Any] = {"rows": rows, "file_mb": round(file.stat().st_size / 1e6)}
        for reader, figures in runs.items():
            seconds, peaks = zip(*figures, strict=True)
            row[f"{reader}_seconds"] = round(float(np.median(seconds)), 3)
            row[f"{reader}_peak_gb"] = round(max(peaks), 2)
        row["time_ratio"] = round(row["tgplug_seconds"] / row["pandas_seconds"], 2)
        results.append(row)
        print(row)
    if not arguments.no_record:
        # Imported late: a child's peak starts from its parent's, which torch would raise.
        from benchmarks.record import record

        record("reader", results, seeds=[SEED])


if __name__ == "__main__":
    main()
