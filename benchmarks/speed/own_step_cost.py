"""What `from_step` adds to PyG's TGN: the time to capture its state, and waits for a device."""

import linecache
import signal
import time
from pathlib import Path
from statistics import mean

import tgplug
from benchmarks.record import record
from tests.devices.simulated import simulated_device
from tests.devices.waits import HostWaits, waits_of_an_update
from tests.step_models import PyGLoop
from tests.user_models import stream
from tgplug.adapters import step

NODES, PERIOD, UPDATES, DIM = 1_000_000, 1_000, 10, 100


def is_capturing(frame) -> bool:
    """Python takes a signal at the next call, so a function's first line stands for its caller."""
    if frame.f_lineno == frame.f_code.co_firstlineno:
        frame = frame.f_back
    file = frame.f_code.co_filename
    runs_the_steps_operation = "result = func(" in linecache.getline(file, frame.f_lineno or 0)
    return Path(file).parent == Path(step.__file__).parent and not runs_the_steps_operation


def share_of_capture() -> tuple[float, float]:
    """Among the samples of a profiler; and the CPU seconds of an update."""
    events = stream((UPDATES + 1) * PERIOD, sources=NODES - 5000, items=5000)
    loop = PyGLoop(events, nodes=NODES, dim=DIM)
    online = tgplug.OnlineMetaWrapper(tgplug.from_step(**loop.arguments()))
    online.update(events[:PERIOD])
    samples = []
    signal.signal(signal.SIGPROF, lambda _, frame: samples.append(is_capturing(frame)))
    began = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, 0.004, 0.004)
    for first in range(PERIOD, len(events), PERIOD):
        online.update(events[first : first + PERIOD])
    signal.setitimer(signal.ITIMER_PROF, 0)
    return mean(samples), (time.process_time() - began) / UPDATES


def waits() -> dict[str, int]:
    events = stream(5000, sources=700, items=800)
    with simulated_device() as device:
        loop = PyGLoop(events, nodes=events.num_nodes, device=device)
        adapted = tgplug.from_tgn(*PyGLoop(events, nodes=events.num_nodes).modules).to(device)
        inside = 0

        def counted(batch):
            nonlocal inside
            with HostWaits() as own:
                loss = loop.step(batch)
            inside += own.lines.total()
            return loss

        online = tgplug.OnlineMetaWrapper(tgplug.from_step(**loop.arguments() | {"step": counted}))
        online.observe(events[: -2 * PERIOD])
        online.update(events[-2 * PERIOD : -PERIOD])
        inside = 0
        with HostWaits() as everything:
            online.update(events[-PERIOD:])
        return {
            "Host waits inside the user's step": inside,
            "Host waits that tgplug adds": everything.lines.total() - inside,
            "Host waits with `from_tgn`": waits_of_an_update(adapted, events, PERIOD).total(),
        }


def main() -> None:
    share, seconds = share_of_capture()
    row = {"CPU seconds": round(seconds, 2), "Share of capture": round(share, 2), **waits()}
    print(row)
    record("own_step_cost", [row], seeds=[0])


if __name__ == "__main__":
    main()
