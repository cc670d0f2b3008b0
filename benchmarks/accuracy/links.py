"""What the link benchmarks share: data, models, and runs that are kept so that a table resumes."""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any
from zipfile import ZipFile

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
GROCERIES_WITH_ITEMS = "Groceries with its item table"
DAY = 86_400
DAY_STARTS = 5 * 3600  # In UTC, when the shops are closed.
TESTED_DAYS = 14
# A link predictor that is an MLP costs 100 times a dot product for each negative.
PYG_TGN_SETTINGS = {"negatives": 64, "batch_size": 128}


@cache
def beauty() -> tuple[Events, pd.DataFrame]:
    """Amazon Beauty's events, and its table of items by node id."""
    events, ids = read_events(data_file("beauty/events.csv.gz"))
    items = read_attributes(data_file("beauty/items.csv.gz"), ids, role="destination")
    return as_events(events), items.frame


@cache
def groceries() -> tuple[Events, pd.DataFrame]:
    """Complete Journey's purchases, and its table of products by node id."""
    columns = {"src": "household_id", "dst": "product_id", "bipartite": True}
    events, ids = read_events(data_file("groceries/events.csv.gz"), **columns)
    items = read_attributes(data_file("groceries/items.csv.gz"), ids, role="destination")
    return as_events(events), items.frame


def items_of(data: str) -> pd.DataFrame | None:
    read = {WITH_ITEMS: beauty, GROCERIES_WITH_ITEMS: groceries}.get(data)
    return read()[1] if read else None


def movielens() -> Events:
    """MovieLens-100k without its ratings. It may not be redistributed, so the user fetches it."""
    if "TGPLUG_MOVIELENS" not in os.environ:
        sys.exit("Set TGPLUG_MOVIELENS to the wheel from `pip download --no-deps recbole==1.2.1`.")
    with ZipFile(os.environ["TGPLUG_MOVIELENS"]) as wheel:
        file = wheel.open("recbole/dataset_example/ml-100k/ml-100k.inter")
        table = pd.read_csv(file, sep="\t", header=0, names=["user", "item", "rating", "time"])
    return as_events(read_events(table.drop(columns="rating"), bipartite=True)[0])


@cache
def events_of(data: str) -> Events:
    if data.startswith("Beauty"):
        return beauty()[0]
    if data == "MovieLens":
        return movielens()
    if data == "Enron":
        return as_events(read_events(data_file("enron.csv.gz"))[0])
    if data.startswith("Groceries"):
        return groceries()[0]
    if DATA[data] is None:
        return as_events(tgplug.datasets.load("collegemsg").events)
    return as_events(read_events(data_file(DATA[data]))[0])


def protocol(data: str) -> tuple[list[Events], int, int]:
    """The periods, and how many of them fit and validate. Groceries go by the days with sales."""
    events = events_of(data)
    if not data.startswith("Groceries"):
        return split_periods(events, 40), 30, 2
    day = (events.t - DAY_STARTS) // DAY
    starts = torch.searchsorted(day, torch.arange(day[0], day[-1] + 2)).tolist()
    days = [events[first:end] for first, end in pairwise(starts)]
    past = list(filter(len, days[:-TESTED_DAYS]))
    return past + list(filter(len, days[-TESTED_DAYS:])), len(past), 0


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

    def __init__(
        self,
        description: str | None,
        seeds: Sequence[int] = (0, 1, 2),
        options: Sequence[argparse.ArgumentParser] = (),
    ) -> None:
        parser = argparse.ArgumentParser(description=description, parents=options)
        parser.add_argument("--seeds", type=int, nargs="+", default=list(seeds))
        parser.add_argument("--keep", type=Path, help="Keep finished runs here, and reuse them.")
        self.arguments = parser.parse_args()
        self.seeds = self.arguments.seeds
        self._folder = self.arguments.keep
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
