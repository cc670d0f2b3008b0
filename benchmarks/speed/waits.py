"""How often the host would wait for a GPU in a default update, counted on the simulated device."""

import tgplug
from benchmarks.record import record
from tests.devices.simulated import simulated_device
from tests.devices.waits import waits_of_an_update
from tests.user_models import stock_tgn, stream
from tgplug.models import build_model


def main() -> None:
    streams = {
        "Synthetic, 800 destinations": stream(6000, sources=700, items=800),
        "Synthetic, 3,000 destinations": stream(6000, sources=700, items=3000),
        "CollegeMsg": tgplug.datasets.load("collegemsg").events,
    }
    models = {
        "`attentive`": lambda events: build_model("attentive", events),
        "`attentive` with the prior": lambda e: tgplug.RecencyPrior(build_model("attentive", e)),
        "PyG TGN": lambda events: tgplug.from_tgn(*stock_tgn(events.num_nodes, 2)),
    }
    rows = []
    with simulated_device() as device:
        for name, make in models.items():
            row = {"Model": name}
            for data, events in streams.items():
                row[data] = waits_of_an_update(make(events).to(device), events, 1000).total()
            print(row, flush=True)
            rows.append(row)
    record("waits", rows, seeds=[0])


if __name__ == "__main__":
    main()
