"""`recommend` and `update` with the default model on a large stream, beside the first release."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.record import record
from benchmarks.release import ROOT, first_release

# It uses only what both releases have. Training changes no time, so random weights stand in for it.
MEASURE = """
import json, statistics, time, torch, tgplug
from torch_geometric.data import TemporalData

torch.set_num_threads(1)
torch.manual_seed(0)
NODES, PERIOD = 100_000, 2000
src = torch.randint(NODES, (1_000_000 + 5 * PERIOD,))
dst = NODES + (NODES * torch.rand(len(src)) ** 2).long()
events = TemporalData(src=src, dst=dst, t=torch.arange(len(src)))

def deployed(count):
    model = tgplug.models.build_model("attentive", events[:count], num_nodes=2 * NODES)
    model = tgplug.RecencyPrior(model)
    for weight in model.scorer.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    online = tgplug.OnlineMetaWrapper(model)
    online.observe(events[:count])
    online.observe(events[count : count + PERIOD])
    return online

def seconds(work, repeats=1):
    found = []
    for index in range(repeats):
        began = time.perf_counter()
        work(index)
        found.append(time.perf_counter() - began)
    return statistics.median(found)

def update(online):
    first = len(online.model.history)
    return seconds(lambda i: online.update(events[first + i * PERIOD :][:PERIOD]), 3)

online = deployed(1_000_000)
print(json.dumps({
    "`recommend`, the first call after a change": seconds(lambda i: online.recommend([0], 10)),
    "`recommend`, 1 source": seconds(lambda i: online.recommend([i + 1], 10), 3),
    "`recommend`, 1,000 sources": seconds(lambda i: online.recommend(range(1000), 10)),
    "`update`, 2,000 events": update(online),
    "The same at a tenth of the history": update(deployed(100_000)),
}))
"""


def measured(code: Path) -> dict[str, float]:
    env = os.environ | {"PYTHONPATH": str(code)}
    return json.loads(subprocess.check_output([sys.executable, "-c", MEASURE], cwd=code, env=env))


def main() -> None:
    torch.set_num_threads(1)  # As in MEASURE, so that the record says so.
    with tempfile.TemporaryDirectory() as folder:
        now, first = measured(ROOT), measured(first_release(Path(folder)))
    rows = [
        {
            "Work": work,
            "Seconds": round(seconds, 3),
            "First release": round(first[work], 3),
            "Speed-up": round(first[work] / seconds, 1),
        }
        for work, seconds in now.items()
    ]
    record("serving", rows, seeds=[0])


if __name__ == "__main__":
    main()
