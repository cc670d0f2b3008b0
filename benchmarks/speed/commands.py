"""Whole commands as a user runs them: their wall time and peak memory, beside the first release."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.record import data_file, record
from benchmarks.release import ROOT, first_release

BESIDE_THE_RELEASE = ("online", "online beauty/events.csv.gz")
RETRAINING = "online wikipedia.csv --model attentive --no-prior --strategy retrain,tgonline"


def run(command: str, code: Path = ROOT) -> tuple[dict, float, float]:
    """What it prints, its seconds and its peak memory in GB."""
    words = [str(data_file(word).resolve()) if ".csv" in word else word for word in command.split()]
    began, env = time.perf_counter(), os.environ | {"PYTHONPATH": str(code)}
    with subprocess.Popen(
        [sys.executable, "-m", "tgplug", *words, "--json"],
        stdout=subprocess.PIPE,
        cwd=code,
        env=env,
    ) as child:
        result = json.load(child.stdout)
        _, _, usage = os.wait4(child.pid, 0)
    return result, time.perf_counter() - began, usage.ru_maxrss / 2**20


def beside(command: str, old_code: Path) -> dict:
    (_, seconds, peak), (_, old_seconds, old_peak) = run(command), run(command, old_code)
    return {
        "Command": f"`tgplug {command}`",
        "Seconds": round(seconds),
        "First release": round(old_seconds),
        "Speed-up": round(old_seconds / seconds, 2),
        "Peak (GB), now / then": f"{peak:.2f} / {old_peak:.2f}",
    }


def against_retraining() -> list[dict]:
    found = {row["name"]: row for row in run(RETRAINING)[0]["results"]}
    return [
        {
            "Strategy": name,
            "Seconds": round(found[name]["update_seconds"], 3),
            "Speed-up": round(
                found["retrain"]["update_seconds"] / found[name]["update_seconds"], 1
            ),
            "Recall@20": round(found[name]["recall@20"], 3),
            "NDCG@20": round(found[name]["ndcg@20"], 3),
        }
        for name in ("retrain", "tgonline")
    ]


def main() -> None:
    record("command_retraining", against_retraining(), seeds=[0])
    with tempfile.TemporaryDirectory() as folder:
        old_code = first_release(Path(folder))
        record("commands", [beside(command, old_code) for command in BESIDE_THE_RELEASE], seeds=[0])


if __name__ == "__main__":
    main()
