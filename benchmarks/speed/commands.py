"""Whole commands as a user runs them: their wall time and peak memory."""

import json
import os
import subprocess
import sys
import time

from benchmarks.record import data_file, record

COMMANDS = ("online", "online beauty/events.csv.gz")
RETRAINING = "online wikipedia.csv --model attentive --no-prior --strategy retrain,tgonline"


def run(command: str) -> tuple[dict, float, float]:
    """What it prints, its seconds and its peak memory in GB."""
    words = [str(data_file(word)) if ".csv" in word else word for word in command.split()]
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "tgplug", *words, "--json"], stdout=subprocess.PIPE
    ) as child:
        result = json.load(child.stdout)
        _, _, usage = os.wait4(child.pid, 0)
    return result, time.perf_counter() - began, usage.ru_maxrss / 2**20


def cost(command: str) -> dict:
    _, seconds, peak = run(command)
    return {
        "Command": f"`tgplug {command}`",
        "Seconds": round(seconds),
        "Peak (GB)": round(peak, 2),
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


if __name__ == "__main__":
    record("command_retraining", against_retraining(), seeds=[0])
    record("commands", [cost(command) for command in COMMANDS], seeds=[0])
