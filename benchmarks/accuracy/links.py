"""What the link benchmarks share: data, models, and runs that are kept so that a table resumes."""

import argparse
import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import tgplug
from benchmarks.record import data_file
from tests.user_models import stock_tgn
from tgplug.evaluation import OnlineResult, PeriodResult
from tgplug.graph import Events, as_events
from tgplug.graph.events import split_periods
from tgplug.io import read_attributes, read_events
from tgplug.models import build_model

DATA = {"Wikipedia": "wikipedia.csv", "CollegeMsg": None, "Bitcoin-OTC": "bitcoin-otc.csv"}
WITH_ITEMS = "Beauty with its item table"
# A link predictor that is an MLP costs 100 times a dot product for each negative.
PYG_TGN_SETTINGS = {"negatives": 64, "batch_size": 128}


@cache
def beauty() -> tuple[Events, pd.DataFrame]:
    """Amazon Beauty's events, and its table of items by node id."""
    events, ids = read_events(data_file("beauty/events.csv.gz"))
    items = read_attributes(data_file("beauty/items.csv.gz"), ids, role="destination")
    return as_events(events), items.frame


@cache
def events_of(data: str) -> Events:
    if data.startswith("Beauty"):
        return beauty()[0]
    if data == "Enron":
        return as_events(read_events(data_file("enron.csv.gz"))[0])
    if data == "Groceries":
        columns = {"src": "household_id", "dst": "product_id", "bipartite": True}
        return as_events(read_events(data_file("groceries/events.csv.gz"), **columns)[0])
    if DATA[data] is None:
        return as_events(tgplug.datasets.load("collegemsg").events)
    return as_events(read_events(data_file(DATA[data]))[0])


def first_periods(data: str, count: int) -> Events:
    return Events.cat(split_periods(events_of(data), 40)[:count])


def untrained(name: str, data: str, seed: int, offline: int = 30) -> tgplug.TemporalModel:
    """A built-in model, or `PyG TGN`: the one of PyG's example, with its sizes."""
    events = events_of(data)
    if name == "PyG TGN":
        return tgplug.from_tgn(*stock_tgn(events.num_nodes, events.msg.size(1), dim=100, seed=seed))
    return build_model(name, first_periods(data, offline), num_nodes=events.num_nodes, seed=seed)


def trained(data: str, seed: int, offline: int = 30) -> tgplug.TemporalModel:
    """`attentive` after ordinary training. `epochs=0` goes on from it as one whole `fit` would."""
    online = tgplug.OnlineMetaWrapper(untrained("attentive", data, seed, offline), seed=seed)
    return online.fit(first_periods(data, offline), periods=offline).model


class Runs:
    """Results by name, in the folder of `--keep` if one is given."""

    def __init__(self, description: str | None, seeds: Sequence[int] = (0, 1, 2)) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--seeds", type=int, nargs="+", default=list(seeds))
        parser.add_argument("--keep", type=Path, help="Keep finished runs here, and reuse them.")
        arguments = parser.parse_args()
        self.seeds, self._folder = arguments.seeds, arguments.keep
        torch.set_num_threads(1)

    def get(self, key: tuple[Any, ...], run: Callable[[], OnlineResult]) -> OnlineResult:
        file = self._folder and self._folder / ("_".join(map(str, key)) + ".json")
        if file and file.exists():
            periods = [PeriodResult(**one) for one in json.loads(file.read_text())]
            return OnlineResult(name="", periods=periods)
        result = run()
        print(*key, flush=True)
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps([asdict(period) for period in result.periods]))
        return result


def spread(results: list[OnlineResult], *metrics: str) -> dict[str, list[float]]:
    """The mean over seeds of each test metric, and its standard deviation if there are several."""
    columns = {metric: [result.test[metric] for result in results] for metric in metrics}
    return {
        metric: [statistics.mean(values)] + ([statistics.stdev(values)] if len(values) > 1 else [])
        for metric, values in columns.items()
    }
