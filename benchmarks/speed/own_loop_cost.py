"""The time of a default update of an owner's TGN, beside one pass of its loop and retraining."""

from statistics import median

import torch

from benchmarks.accuracy.own_loop import DATA, FITTED_SHARE, PERIODS, Deployed
from benchmarks.record import record
from benchmarks.timing import in_turns

REPEATS = 3


def row(data: str) -> dict[str, object]:
    deployed = Deployed(data, seed=0)
    sides = (
        lambda: deployed.default(deployed.periods, is_scored=False),
        lambda: deployed.own_loop(deployed.periods, 1e-3, is_scored=False),
    )
    ours, theirs = map(median, in_turns(lambda run: run().seconds / PERIODS, sides, REPEATS))
    # Retraining covers the fitted share at first, and all events in the end.
    retraining = deployed.training_seconds * (1 + 1 / FITTED_SHARE) / 2
    return {
        "data": data,
        "`update` (s)": round(ours, 3),
        "One pass of the loop (s)": round(theirs, 3),
        "Ratio": round(ours / theirs, 1),
        "Retraining for 5 epochs, in updates": round(retraining / ours),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    record("own_loop_cost", [row(data) for data in DATA], seeds=[0])
