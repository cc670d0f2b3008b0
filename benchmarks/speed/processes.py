"""The default `fit` in several single-thread processes under `torchrun`, beside one."""

import argparse
import json
import os
import subprocess
import sys
import time
from statistics import mean, median
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from benchmarks.accuracy.links import events_of, first_periods, untrained
from benchmarks.record import record
from benchmarks.timing import timed
from tgplug import OnlineMetaWrapper, RecencyPrior
from tgplug.evaluation.online import OnlineResult, rank_then_update
from tgplug.graph.events import split_periods
from tgplug.online.train.fit import Exchange

PERIODS = 40
OFFLINE = 30
VALIDATION = 2
ROUNDS = 3
DIGITS = {"fit (s)": 1, "Compute (s)": 1, "MB sent": 1, "Ranking (s)": 1, "Recall@20": 4}


def measured(data: str, seed: int) -> dict[str, float]:
    """This process's figures. The weights stay as fitted, so that no update evens out a loss."""
    steps: list[object] = []
    sent = []
    all_reduce = dist.all_reduce

    def counting(tensor: torch.Tensor) -> None:
        sent.append(tensor.nbytes)
        all_reduce(tensor)

    model = RecencyPrior(untrained("attentive", data, seed))
    counter = SimpleNamespace(on_step=steps.append)
    online = OnlineMetaWrapper.from_preset("frozen", model, seed=seed, callbacks=[counter])
    past = first_periods(data, OFFLINE)
    dist.barrier()
    with (
        patch.object(dist, "all_reduce", counting),
        patch.object(Exchange, "_merge", autospec=True, side_effect=Exchange._merge) as merge,
    ):
        began = time.thread_time()  # Without gloo's thread, which spins while it waits.
        seconds, _ = timed(lambda: online.fit(past))
        cpu = time.thread_time() - began
    parts = split_periods(events_of(data), PERIODS)
    ranking, periods = timed(lambda: list(rank_then_update(online, parts, OFFLINE, VALIDATION)))
    return {
        "fit (s)": seconds,
        "Compute (s)": cpu,
        "Steps": len(steps),
        "Exchanges": merge.call_count,
        "MB sent": sum(sent) / 1e6,
        "Ranking (s)": ranking,
        "Recall@20": OnlineResult(name=data, periods=periods).test["recall@20"],
    }


def worker(options: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    torch.optim.Adam([torch.zeros(1)])  # The first optimiser imports much of torch.
    found = {}
    for data in options.data:
        runs = [measured(data, seed) for seed in options.seeds]
        means = torch.tensor([mean(run[name] for run in runs) for name in runs[0]]).double()
        dist.all_reduce(means, dist.ReduceOp.MAX)
        found[data] = dict(zip(runs[0], means.tolist(), strict=True))
    if dist.get_rank() == 0:
        print(json.dumps(found))
    dist.destroy_process_group()


def launch(processes: int) -> dict[str, Any]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    script = ["-m", "benchmarks.speed.processes", *sys.argv[1:]]
    output = subprocess.check_output(
        [*torchrun, f"--nproc-per-node={processes}", *script],
        text=True,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
    )
    return json.loads(output.splitlines()[-1])


def main(options: argparse.Namespace) -> None:
    # They take turns, since a machine's pace drifts by more than they differ.
    rounds = [{count: launch(count) for count in options.processes} for _ in range(ROUNDS)]
    rows = []
    for data in options.data:
        for processes in options.processes:
            runs = [found[processes][data] for found in rounds]
            figures = {name: median(run[name] for run in runs) for name in runs[0]}
            row = {"Data": data, "Processes": processes}
            row |= {name: round(value, DIGITS.get(name)) for name, value in figures.items()}
            first = median(found[options.processes[0]][data]["fit (s)"] for found in rounds)
            row["Speed-up of fit"] = round(first / figures["fit (s)"], 2)
            print(row)
            rows.append(row)
    record("processes", rows, seeds=options.seeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", default=["Wikipedia", "CollegeMsg", "Beauty"])
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    torch.set_num_threads(1)
    (worker if "RANK" in os.environ else main)(parser.parse_args())
