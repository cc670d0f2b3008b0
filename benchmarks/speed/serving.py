"""`recommend` and `update` with the default model on a large stream."""

import statistics
from collections.abc import Callable

import torch
from torch_geometric.data import TemporalData

import tgplug
from benchmarks.record import record
from benchmarks.timing import timed

EVENTS = 1_000_000
NODES = 100_000
PERIOD = 2000


def stream() -> TemporalData:
    src = torch.randint(NODES, (EVENTS + 5 * PERIOD,))
    dst = NODES + (NODES * torch.rand(len(src)) ** 2).long()
    return TemporalData(src=src, dst=dst, t=torch.arange(len(src)))


def deployed(events: TemporalData, count: int) -> tgplug.OnlineMetaWrapper:
    """Training changes no time, so random weights stand in for it."""
    model = tgplug.models.build_model("attentive", events[:count], num_nodes=2 * NODES)
    prior = tgplug.RecencyPrior(model)
    for weight in prior.scorer.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    online = tgplug.OnlineMetaWrapper(prior)
    online.observe(events[:count])
    online.observe(events[count : count + PERIOD])
    return online


def seconds(work: Callable[[int], object], repeats: int = 1) -> float:
    return statistics.median(timed(lambda i=i: work(i))[0] for i in range(repeats))


def update(online: tgplug.OnlineMetaWrapper, events: TemporalData) -> float:
    first = len(online.model.history)
    return seconds(lambda i: online.update(events[first + i * PERIOD :][:PERIOD]), 3)


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    events = stream()
    online = deployed(events, EVENTS)
    times = {
        "`recommend`, the first call after a change": seconds(lambda i: online.recommend([0], 10)),
        "`recommend`, 1 source": seconds(lambda i: online.recommend([i + 1], 10), 3),
        "`recommend`, 1,000 sources": seconds(lambda i: online.recommend(range(1000), 10)),
        "`update`, 2,000 events": update(online, events),
        "The same at a tenth of the history": update(deployed(events, EVENTS // 10), events),
    }
    rows = [{"Work": work, "Seconds": round(time, 3)} for work, time in times.items()]
    record("serving", rows, seeds=[0])


if __name__ == "__main__":
    main()
