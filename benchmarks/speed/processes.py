"""`fit` and evaluation in 2 single-thread processes under `torchrun`, beside 1."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from statistics import mean
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.accuracy.links import events_of, first_periods, untrained
from benchmarks.record import record
from benchmarks.timing import timed
from tgplug import OnlineMetaWrapper, RecencyPrior
from tgplug.evaluation import evaluate_tgb

DATA, PERIODS, REPEATS = "Wikipedia", 8, 2


def fit(name: str, *, prior: bool = False, epochs: int, **settings: Any) -> Callable[[], Any]:
    model = untrained(name, DATA, 0)
    online = OnlineMetaWrapper(RecencyPrior(model) if prior else model, **settings)
    return partial(online.fit, first_periods(DATA, PERIODS), periods=PERIODS, epochs=epochs)


def after_the_past() -> tuple[OnlineMetaWrapper, Any]:
    online = OnlineMetaWrapper.from_preset("tgonline", untrained("attentive", DATA, 0))
    past = first_periods(DATA, PERIODS)
    online.observe(past)
    return online, events_of(DATA)[len(past) :]


def ranking() -> Callable[[], Any]:
    online, future = after_the_past()
    online.model.refresh = 200
    destinations = events_of(DATA).dst
    return partial(evaluate_tgb, online, future[:15_000], destinations=destinations, batch_size=1)


def updates() -> Callable[[], Any]:
    online, future = after_the_past()
    return lambda: [online.update(future[first : first + 4000]) for first in (0, 4000)][-1]


WORK = {
    "`fit`, PyG's TGN": partial(fit, "PyG TGN", epochs=1),
    "`fit`, `attentive`": partial(fit, "attentive", epochs=2, meta_steps=1),
    "`fit`, `attentive` with the prior": partial(
        fit, "attentive", prior=True, epochs=1, meta_steps=1
    ),
    "Meta-training, `meta_tasks=2`": partial(
        fit, "attentive", epochs=0, meta_steps=1, meta_tasks=2
    ),
    "TGB evaluation": ranking,
    "`update`, which is not shared": updates,
}


def worker() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    torch.optim.Adam([torch.zeros(1)])  # The first optimiser imports much of torch.
    found = {}
    for name, prepare in WORK.items():
        seconds = []
        for _ in range(REPEATS):
            work = prepare()
            dist.barrier()
            took, result = timed(work)
            seconds.append(took)
        if isinstance(result, OnlineMetaWrapper):
            future = events_of(DATA)[len(first_periods(DATA, PERIODS)) :][:500]
            result = evaluate_tgb(result, future, destinations=events_of(DATA).dst, batch_size=500)
        found[name] = mean(seconds), result["mrr"] if isinstance(result, dict) else None
    if dist.get_rank() == 0:
        print(json.dumps(found))
    dist.destroy_process_group()


def launch(processes: int) -> dict[str, Any]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={processes}", "-m", "benchmarks.speed.processes"]
    output = subprocess.check_output(
        command, text=True, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    )
    return json.loads(output.splitlines()[-1])


def main() -> None:
    torch.set_num_threads(1)
    alone, together, rows = launch(1), launch(2), []
    for name in WORK:
        (one, one_mrr), (two, two_mrr) = alone[name], together[name]
        row = {"Work": name, "1 process (s)": round(one, 2), "2 processes (s)": round(two, 2)}
        row["Speed-up"] = round(one / two, 2)
        row["MRR, 1 / 2"] = "" if one_mrr is None else f"{one_mrr:.4f} / {two_mrr:.4f}"
        print(row)
        rows.append(row)
    record("processes", rows, seeds=[0])


if __name__ == "__main__":
    worker() if "RANK" in os.environ else main()
