"""Whole commands as a user runs them: their wall time and peak memory."""

import json
import os
import subprocess
import sys
import time

from benchmarks.record import data_file, record

HEURISTICS = [
    "tgb wikipedia.csv --model edgebank --batch-size 200",
    "tgb wikipedia.csv --model recency --batch-size 1",
]
ONLINE = [
    "online",
    "online wikipedia.csv",
    "online wikipedia.csv --model attentive --strategy frozen,finetune,tgonline "
    "--plot docs/assets/online.png",
]


def run(command: str) -> tuple[dict, dict]:
    words = [str(data_file(w)) if w.endswith(".csv") else w for w in command.split()]
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "tgplug", *words, "--json"], stdout=subprocess.PIPE
    ) as child:
        result = json.load(child.stdout)
        _, _, usage = os.wait4(child.pid, 0)
    cost = {
        "Seconds": round(time.perf_counter() - began),
        "Peak (GB)": round(usage.ru_maxrss / 2**20, 2),
    }
    return result, cost


def row(command: str) -> dict:
    return {"Command": f"`tgplug {command.partition(' --plot')[0]}`", **run(command)[1]}


if __name__ == "__main__":
    record("commands", [row(command) for command in ONLINE + HEURISTICS], seeds=[0])
