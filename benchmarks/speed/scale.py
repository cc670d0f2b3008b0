"""Costs on synthetic power-law streams as the history grows, and over 400 updates."""

import resource
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from statistics import mean, median

import torch
from torch import Tensor

from benchmarks.record import record
from benchmarks.speed.reader import in_new_process
from tgplug import OnlineMetaWrapper
from tgplug.graph import Events
from tgplug.models import build_model
from tgplug.online.train.fit import Adam
from tgplug.online.train.loop import MaskedEvents
from tgplug.online.train.objective import Objective
from tgplug.online.weights.descent import gradients
from tgplug.online.weights.parameters import learning

PERIOD, REPEATS, UPDATES = 4000, 11, 400


def power_law(count: int, nodes: int) -> Events:
    """A node's share of the events is inversely proportional to its rank."""
    generator = torch.Generator().manual_seed(0)
    ranks = nodes ** torch.rand(2, count, generator=generator, dtype=torch.float64) - 1
    src, dst = torch.randperm(nodes, generator=generator)[ranks.long()]
    return Events(src, dst, torch.arange(count), torch.zeros(count, 0))


def peak_gb() -> float:
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2)


def timings(name: str, count: int) -> Iterator[tuple[str, float]]:
    """Each piece of work and its seconds, on a history of `count` events."""
    events = power_law(count + 2 * REPEATS * PERIOD, count // 10)
    model = build_model(name, events, num_nodes=count // 10)
    online = OnlineMetaWrapper.from_preset("tgonline", model)
    model.chunk_size = 100_000  # Only to load a TGN's history quickly.
    for first in range(0, count, 500_000):
        model.observe(events[first : first + 500_000])
    model.chunk_size = 200
    periods = [events[first : first + PERIOD] for first in range(count, len(events), PERIOD)]
    yield from (("observe", online.observe(period).seconds) for period in periods[:REPEATS])
    yield from (("update", online.update(period).seconds) for period in periods[REPEATS:])
    yield from (("step", seconds) for seconds in step_seconds(online))


def step_seconds(online: OnlineMetaWrapper) -> Iterator[float]:
    """Of steps of ordinary training, optimiser included."""
    model = online.model
    past, adam = model.history.events, Adam(model, 1e-3)
    objective = Objective(model, online.settings, model.history.index("incoming").nodes())
    ends = [time.perf_counter()]

    def step(loss: Tensor) -> None:
        adam.step(gradients(loss, adam.parameters))
        ends.append(time.perf_counter())

    with learning(model, statistics=True):
        objective.train([MaskedEvents.whole(past[-PERIOD:])], step, REPEATS, finish=False)
    return (end - start for start, end in pairwise(ends))


def scale_rows(name: str) -> list[dict]:
    """The two streams take turns in one process, so that the machine's drift meets both alike."""
    pairs, rows = defaultdict(list), []
    for (work, small), (_, large) in zip(timings(name, 10**6), timings(name, 10**7), strict=True):
        pairs[work].append((small, large))
    for work, found in pairs.items():
        small, large = map(median, zip(*found, strict=True))
        rows.append(
            {
                "Model": name,
                "Work": work,
                "1M events (ms)": round(1e3 * small, 1),
                "10M events (ms)": round(1e3 * large, 1),
                "Ratio": round(large / small, 2),
                "Peak with both (GB)": peak_gb(),
            }
        )
    return rows


def long_run(past: int, max_history: int | None) -> dict:
    events = power_law(past + UPDATES * 1000, 5000)
    model = build_model("tgn", events, dim=32, num_neighbors=8)
    online = OnlineMetaWrapper.from_preset(
        "tgonline", model, steps=4, negatives=64, max_history=max_history
    )
    # In two parts, or the whole past would be one period of the first update's support set.
    online.observe(events[: max(past - 1000, 0)])
    online.observe(events[max(past - 1000, 0) : past])
    seconds, memory = [], []
    for first in range(past, len(events), 1000):
        seconds.append(online.update(events[first : first + 1000]).seconds)
        memory.append(peak_gb())
    tenth = UPDATES // 10
    return {
        "Events at the start": past,
        "max_history": max_history or "none",
        "First tenth (ms)": round(1e3 * mean(seconds[:tenth]), 1),
        "Last tenth (ms)": round(1e3 * mean(seconds[-tenth:]), 1),
        "Ratio": round(mean(seconds[-tenth:]) / mean(seconds[:tenth]), 2),
        "Events kept": len(model.history),
        "Peak after the first tenth (GB)": memory[tenth],
        "Peak at the end (GB)": memory[-1],
    }


def main() -> None:
    rows = [row for name in ("attentive", "tgn") for row in in_new_process(scale_rows, name)]
    record("scale", rows, seeds=[0])
    starts = (200_000, None), (0, None), (0, 50_000)
    record("long_run", [in_new_process(long_run, *start) for start in starts], seeds=[0])


if __name__ == "__main__":
    main()
