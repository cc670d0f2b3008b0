"""Eight real training loops through `from_step`, beside frozen weights and each loop continued.

python -m benchmarks own_steps FOLDER

FOLDER holds checkouts of twitter-research/tgn, yule-BUAA/DyGLib, tgm-team/tgm and
shenyangHuang/TGB. The defaults were chosen on the events before the deployed periods.
"""

import copy
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from sklearn.metrics import average_precision_score
from torch_geometric.data import TemporalData

import tgplug
from benchmarks.record import data_file, record
from benchmarks.rivals.loops import LOOPS, Loop, batches
from tgplug.adapters.step.journal import Writer

TRAINED, PERIOD, PERIODS, EPOCHS = 12_000, 1_000, 7, 2
OWN_RATES = (1e-4, 1e-3)


def wikipedia(count: int) -> TemporalData:
    """Ids start at 1, since two of the libraries pad with 0."""
    data = tgplug.io.read_events(data_file("wikipedia.csv"))[0][:count]
    row = torch.arange(count)
    return TemporalData(data.src + 1, data.dst + 1, data.t.long(), torch.zeros(count, 1), row=row)


def seed(number: int) -> None:
    torch.manual_seed(number)
    np.random.seed(number)


def trained(make, folder: Path, events: TemporalData, count: int) -> Loop:
    seed(0)
    loop = make(folder, events)
    optimizer = torch.optim.Adam(loop.modules.parameters(), lr=1e-3)
    for _ in range(EPOCHS):
        loop.reset()
        loop.learn(events[:count], optimizer)
    return loop


def without_dropout(loop: Loop) -> Loop:
    """A copy. The memory keeps its mode, since `eval()` would change its state."""
    loop = copy.deepcopy(loop)
    for part in set(loop.modules.modules()) - set(loop.state):
        part.training = False
    return loop


@torch.no_grad()
def average_precision(loop: Loop, period: TemporalData) -> float:
    """It moves the state."""
    figures = []
    for batch in batches(period):
        seed(int(batch.row[0]))
        scores = loop.scores(batch).flatten()
        figures.append(average_precision_score(np.arange(len(scores)) < len(batch), scores))
    return mean(figures)


def deployed(loop: Loop, learn, periods: list[TemporalData]) -> tuple[float, float]:
    """The AP of each period but the first before it is learned, and the CPU seconds of learning."""
    figures = []
    seconds = 0.0
    for period, following in pairwise(periods):
        began = time.process_time()
        learn(period)
        seconds += time.process_time() - began
        figures.append(average_precision(without_dropout(loop), following))
    return mean(figures), seconds


def wrapped(loop: Loop, **settings) -> tgplug.OnlineMetaWrapper:
    model = tgplug.from_step(loop.step, modules=[loop.modules], state=loop.state)
    return tgplug.OnlineMetaWrapper(model, **settings)


def continued(start: Loop, rate: float, periods: list[TemporalData]) -> tuple[float, float]:
    loop = copy.deepcopy(start)
    optimizer = torch.optim.Adam(loop.modules.parameters(), lr=rate)
    return deployed(loop, lambda period: loop.learn(period, optimizer), periods)


def frozen(start: Loop, periods: list[TemporalData]) -> tuple[float, bool]:
    """The AP of the loop without gradients, and whether `steps=0` leaves the same state."""
    torch.use_deterministic_algorithms(True)  # It fills `empty` tensors, which TGB's loader keeps.
    theirs = without_dropout(start)
    figures = [average_precision(theirs, period) for period in periods]
    ours = without_dropout(start)

    def step(batch: TemporalData) -> torch.Tensor:
        seed(int(batch.row[0]))  # The negatives leave a trace in some states.
        return ours.step(batch)

    model = tgplug.from_step(step, modules=[ours.modules], state=ours.state)
    online = tgplug.OnlineMetaWrapper(model, steps=0)
    for period in periods:
        online.update(period)
    torch.use_deterministic_algorithms(False)
    return mean(figures[1:]), state_of(ours) == state_of(theirs)


def state_of(loop: Loop) -> dict[str, bytes]:
    stored = Writer(only_read={}).tensors({"state": loop.state})
    return {name: values.numpy().tobytes() for name, values in stored.items()}


def row_for(name: str, start: Loop, periods: list[TemporalData]) -> dict:
    loop = copy.deepcopy(start)
    online = wrapped(loop)
    tgplug.check_model(online.model, periods[0])
    ours, seconds = deployed(loop, online.update, periods)
    own = [continued(start, rate, periods) for rate in OWN_RATES]
    unchanged, is_identical = frozen(start, periods)
    row = {
        "Loop": name,
        "Lines added": loop.added_lines + 1,  # And the one that wraps it.
        "Frozen": round(unchanged, 3),
        **{
            f"Own loop, {rate:g}": round(ap, 3)
            for rate, (ap, _) in zip(OWN_RATES, own, strict=True)
        },
        "`from_step`": round(ours, 3),
        "Time, in passes": round(seconds / mean(seconds for _, seconds in own), 1),
        "Same state with `steps=0`": "yes" if is_identical else "no",
    }
    print(row, flush=True)
    return row


def main() -> None:
    folder = Path(sys.argv[1])
    sys.argv[1] = "FOLDER"
    events = wikipedia(TRAINED + PERIODS * PERIOD)
    periods = [events[first : first + PERIOD] for first in range(TRAINED, len(events), PERIOD)]
    starts = ((name, trained(make, folder, events, TRAINED)) for name, make in LOOPS.items())
    record("own_steps", [row_for(name, start, periods) for name, start in starts], seeds=[0])


if __name__ == "__main__":
    main()
