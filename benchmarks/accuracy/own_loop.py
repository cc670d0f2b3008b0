"""The default update of a PyG TGN that its owner trained, beside frozen weights and that loop.

The loop trains for 5 epochs on the first 60% of at most 40,000 events. The rest come in 8 periods,
each tested and then learned. The figure is the MRR against 20 random destinations over the last 7.
"""

import argparse
import copy
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import mean, stdev
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import TemporalData

import tgplug
from benchmarks.accuracy.links import events_of
from benchmarks.record import record
from benchmarks.rivals.owner import Owner, batches
from benchmarks.tables import with_spread

DATA = ("Wikipedia", "CollegeMsg", "Bitcoin-OTC", "Enron")
RATES = (1e-4, 1e-3, 3e-3)
EVENTS = 40_000
FITTED_SHARE = 0.6
PERIODS = 8
NEGATIVES = 20
MISHAP = 3
"""The period that is corrupt, or from which behaviour has changed."""


class Run(NamedTuple):
    mrr: list[float]
    """Of each period, before it was learned."""
    seconds: float


class Deployed:
    """A trained `owner` and the periods to come.

    With `validation`, all lie within the fitted share. The defaults were chosen on that.
    """

    def __init__(self, data: str, seed: int, *, validation: bool = False) -> None:
        events = events_of(data)[:EVENTS]
        events = events[: int(len(events) * FITTED_SHARE)] if validation else events
        msg = events.msg if events.msg.size(1) else torch.zeros(len(events), 1)
        t = (events.t - events.t[0]).long()
        self.events = TemporalData(src=events.src, dst=events.dst, t=t, msg=msg.float())
        self.fitted = int(len(events) * FITTED_SHARE)
        self.seed = seed
        self.owner = Owner(self.events, dim=32, seed=seed)
        torch.manual_seed(seed)
        began = time.process_time()
        self.owner.fit(self.events[: self.fitted], epochs=5)
        self.training_seconds = time.process_time() - began
        cuts = torch.linspace(self.fitted, len(events), PERIODS + 1).long().tolist()
        self.periods = [self.events[first:end] for first, end in pairwise(cuts)]

    def own_loop(
        self, periods: Sequence[TemporalData], lr: float | None, *, is_scored: bool = True
    ) -> Run:
        """Without `lr`, the state moves on and the weights stay frozen."""
        owner = self.owner.copy()
        owner.optimizer.param_groups[0]["lr"] = lr

        def test(period: TemporalData) -> float:
            twin = owner.copy()
            twin.gnn.eval()  # The memory stays in train mode, in which it applies its messages.
            return self._mrr(period, twin.score, twin.observe)

        torch.manual_seed(self.seed)
        return _run(
            periods, test if is_scored else None, owner.watch if lr is None else owner.learn
        )

    def default(
        self, periods: Sequence[TemporalData], *, is_scored: bool = True, **settings: object
    ) -> Run:
        owner = self.owner.copy()
        parts = owner.memory, owner.gnn, owner.link_pred, owner.neighbors
        model = tgplug.from_tgn(*parts, history=self.events[: self.fitted], take_over=True)
        online = tgplug.OnlineMetaWrapper(model, seed=self.seed, **settings)

        def test(period: TemporalData) -> float:
            twin = copy.deepcopy(model).eval()
            return self._mrr(period, twin.score, twin.observe)

        return _run(periods, test if is_scored else None, online.update)

    def shuffled(self) -> list[TemporalData]:
        """One period's destinations are in the wrong rows."""
        periods = [period.clone() for period in self.periods[: MISHAP + 2]]
        corrupt = periods[MISHAP]
        corrupt.dst = corrupt.dst[torch.randperm(len(corrupt), generator=self._generator())]
        return periods

    def changed(self) -> list[TemporalData]:
        """From one period on, the destinations have swapped their parts for good."""
        known = self.owner.destinations
        swapped = torch.arange(self.events.num_nodes)
        swapped[known] = known[torch.randperm(len(known), generator=self._generator())]
        periods = [period.clone() for period in self.periods[: MISHAP + 4]]
        for period in periods[MISHAP:]:
            period.dst = swapped[period.dst]
        return periods

    @torch.no_grad()
    def _mrr(self, period: TemporalData, score: Callable[..., Tensor], observe: Callable) -> float:
        known = self.owner.destinations
        generator = self._generator()
        ranks = []
        for batch in batches(period):
            drawn = known[torch.randint(len(known), (len(batch), NEGATIVES), generator=generator)]
            logits = score(batch.src, torch.cat([batch.dst.unsqueeze(1), drawn], dim=1))
            is_beaten = (logits[:, 1:] < logits[:, :1]) | (drawn == batch.dst.unsqueeze(1))
            ranks.append(1 + NEGATIVES - is_beaten.sum(1))
            observe(batch)
        return float(torch.cat(ranks).reciprocal().mean())

    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)


def _run(periods: Sequence[TemporalData], test: Callable | None, learn: Callable) -> Run:
    mrr = []
    seconds = 0.0
    for period in periods:
        mrr += [test(period)] if test else []
        began = time.process_time()
        learn(period)
        seconds += time.process_time() - began
    return Run(mrr, seconds)


def figures(deployed: Deployed) -> tuple[dict[str, float], dict[str, float]]:
    """The MRR of each way to go on, and the MRR after each mishap."""
    periods = deployed.periods
    runs = {"Frozen": deployed.own_loop(periods, None)}
    runs |= {f"Own loop at {lr:g}": deployed.own_loop(periods, lr) for lr in RATES}
    runs["`update`"] = deployed.default(periods)
    mrr = {name: mean(run.mrr[1:]) for name, run in runs.items()}
    mishaps = {
        "A rate of 0.3/Frozen": mrr["Frozen"],
        "A rate of 0.3/Own loop": mean(deployed.own_loop(periods, 0.3).mrr[1:]),
        "A rate of 0.3/`update`": mean(deployed.default(periods, lr=0.3).mrr[1:]),
    }
    for name, spoiled in (
        ("The period after a corrupt one", deployed.shuffled()),
        ("Three periods after a lasting change", deployed.changed()),
    ):
        mishaps[f"{name}/Frozen"] = deployed.own_loop(spoiled, None).mrr[-1]
        mishaps[f"{name}/Own loop"] = deployed.own_loop(spoiled, 1e-3).mrr[-1]
        mishaps[f"{name}/`update`"] = deployed.default(spoiled).mrr[-1]
    return mrr, mishaps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    seeds = parser.parse_args().seeds
    torch.set_num_threads(1)
    rows = []
    mishap_rows: dict[tuple[str, str], dict[str, str]] = {}
    for data in DATA:
        mrr, mishaps = zip(*(figures(Deployed(data, seed)) for seed in seeds), strict=True)
        print(data, mrr, mishaps, flush=True)
        rows.append({"data": data} | {name: _summary(mrr, name) for name in mrr[0]})
        for key in mishaps[0]:
            mishap, name = key.split("/")
            row = mishap_rows.setdefault((mishap, data), {"mishap": mishap, "data": data})
            row[name] = _summary(mishaps, key)
    record("own_loop", rows, seeds=seeds)
    record("mishaps", [row for _, row in sorted(mishap_rows.items())], seeds=seeds)


def _summary(by_seed: Sequence[dict[str, float]], name: str) -> str:
    values = [one[name] for one in by_seed]
    return with_spread(mean(values), stdev(values) if len(values) > 1 else None)


if __name__ == "__main__":
    main()
