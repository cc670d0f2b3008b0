"""Whole commands as a user runs them: their figures, wall time and peak memory."""

import json
import os
import subprocess
import sys
import time

from benchmarks.record import data_file, record

TGB = [
    "tgb wikipedia.csv --model edgebank --batch-size 200",
    "tgb wikipedia.csv --model recency --batch-size 1",
    "tgb wikipedia.csv --batch-size 1",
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


def tgb_row(command: str) -> dict:
    result, cost = run(command)
    figures = {
        "Validation MRR": round(result["val_mrr"], 4),
        "Test MRR": round(result["test_mrr"], 4),
    }
    return {"Command": f"`tgplug {command}`", **figures, **cost}


def online_row(command: str) -> dict:
    return {"Command": f"`tgplug {command.partition(' --plot')[0]}`", **run(command)[1]}


if __name__ == "__main__":
    record("online_commands", [online_row(command) for command in ONLINE], seeds=[0])
    record("tgb", [tgb_row(command) for command in TGB], seeds=[0])
