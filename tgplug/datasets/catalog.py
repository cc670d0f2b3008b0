"""The data sets that come by name. Those of links have the filters of the TGOnline paper."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tgb.utils.info import DATA_URL_DICT

from tgplug.datasets import class_sets
from tgplug.datasets.class_sets import OTGNET_SHAPES, load_newsgroups, news_archive
from tgplug.datasets.files import Folders, Record, bundled, read_records
from tgplug.datasets.interactions import Encoder
from tgplug.datasets.kinds import LinkDataset, OpenTemporalGraph, synthetic_open_graph
from tgplug.datasets.tgb import NAME as TGB_NAME
from tgplug.datasets.tgb import PARSERS, load_tgb
from tgplug.errors import DataError, SettingError
from tgplug.io.events import read_table
from tgplug.io.parse.formats import Source, open_bytes
from tgplug.io.parse.table import ReadOptions

JODIE_URL = "https://snap.stanford.edu/jodie/{}.csv"
YELP_FIRST_DAY = "2011-01-01"
YELP_LEAST_STARS = 4
YELP_LEAST_REVIEWS = 8
TWITTER_TOP_USERS = 10
TWITTER_TOP_HASHTAGS = 20
TWITTER_LEAST_EVENTS = 15


def _jodie(name: str, folders: Folders) -> LinkDataset:
    # The second place is where PyG's JODIEDataset keeps its download.
    places = (f"{name}.csv", f"{name}/raw/{name}.csv", f"{name}.csv.*")
    found = [file for files in folders.matching(*places) for file in files]
    files = [file for file in found if not _is_otgnets(file)]
    if found and not files:
        raise DataError(
            f"{found[0]} is OTGNet's graph of classes, not JODIE's stream of links. Load it as "
            f"otgnet-{name}, or get {JODIE_URL.format(name)} and put it at "
            f"{found[0].parent / places[1]}."
        )
    file = files[0] if files else folders.fetch(JODIE_URL.format(name))
    return _dataset(name, file, bipartite=True)


def _is_otgnets(file: Path) -> bool:
    with open_bytes(file) as stream:
        return b"label_u" in stream.readline()


def _tgb(name: str, folders: Folders) -> LinkDataset:
    home = name.replace("-", "_")
    edges = f"{name}_edgelist*.csv"
    if files := folders.find(f"{home}/{edges}", f"{name}/{edges}", edges):
        return load_tgb(files[0].parent)
    if name not in DATA_URL_DICT:
        raise DataError(
            f"TGB publishes no {name}, and there is no export at {folders.roots[0] / home}. "
            "Check the name, or give the folder that holds it."
        )
    return load_tgb(folders.fetch(DATA_URL_DICT[name], home))


def _yelp(folders: Folders) -> LinkDataset:
    first_time = class_sets.unix_seconds(YELP_FIRST_DAY)

    def liked(review: Record) -> tuple[str, str, int] | None:
        row = class_sets.yelp_review(review)
        return row if float(review["stars"]) >= YELP_LEAST_STARS and row[2] >= first_time else None

    rows = read_records([class_sets.yelp_file(folders, "review")], liked)
    table = pd.DataFrame(rows, columns=["user", "item", "time"])
    active = table.groupby("user")["user"].transform("size") >= YELP_LEAST_REVIEWS
    return _filtered("yelp", table[active], f"{YELP_LEAST_REVIEWS} good reviews a user after 2010")


def _twitter(folders: Folders) -> LinkDataset:
    what = "Twitter's table of user, hashtag and time, which was never published,"
    file = folders.require(what, "twitter.csv", "twitter.*")[0]
    whole = _dataset("twitter", file, bipartite=True, features=[])
    src, dst, t = (whole.events[key].numpy() for key in ("src", "dst", "t"))
    kept = _ordinary(src, TWITTER_TOP_USERS) & _ordinary(dst, TWITTER_TOP_HASHTAGS)
    columns = {"user": whole.ids.decode(src[kept]), "item": whole.ids.decode(dst[kept])}
    rule = f"{TWITTER_LEAST_EVENTS} events a user and a hashtag, without the most active"
    return _filtered("twitter", pd.DataFrame({**columns, "time": t[kept]}), rule)


def _ordinary(nodes: np.ndarray, top: int) -> np.ndarray:
    """Which events have a node that is neither rare nor among the `top` most active."""
    counts = np.bincount(nodes)
    counts[np.argsort(-counts, kind="stable")[:top]] = 0
    return counts[nodes] >= TWITTER_LEAST_EVENTS


def _filtered(name: str, table: pd.DataFrame, rule: str) -> LinkDataset:
    if table.empty:
        raise DataError(
            f"No {name} event passes the paper's filter ({rule}). "
            "Use the whole dump, or read the file unfiltered with read_events."
        )
    return _dataset(name, table, time_format="number")


def _dataset(name: str, source: Source, **options: Any) -> LinkDataset:
    reading = read_table(source, ReadOptions(**options))
    layout = {} if isinstance(source, pd.DataFrame) else reading.options
    return LinkDataset(name=name, events=reading.events, ids=reading.ids, read_options=layout)


def _otgnet(name: str, folders: Folders, **options: Any) -> OpenTemporalGraph:
    places = (f"otgnet/{name}.csv", f"{name}/{name}.csv", f"{name}.csv")
    return class_sets.load_otgnet(folders.require(f"OTGNet's {name}.csv", *places)[0], **options)


LINK_SETS: dict[str, Callable[[Folders], LinkDataset]] = {
    "collegemsg": lambda _: _dataset("collegemsg", bundled("collegemsg/collegemsg.csv.gz")),
    "wikipedia": partial(_jodie, "wikipedia"),
    "reddit": partial(_jodie, "reddit"),
    "twitter": _twitter,
    "yelp": _yelp,
    **{name: partial(_tgb, name) for name in PARSERS},
}

_GIVEN_TASKS = ("classes_per_task",)
_GENERATED = (*_GIVEN_TASKS, "num_tasks")
_LOG = (*_GENERATED, "start", "max_links")
_LOG_WITH_TEXT = (*_LOG, "encoder")
# Each loader, and the options of `load` that it takes.
CLASS_SETS: dict[str, tuple[Callable[..., OpenTemporalGraph], tuple[str, ...]]] = {
    "newsgroups": (lambda where, **how: load_newsgroups(news_archive(where), **how), _GIVEN_TASKS),
    "pubmed": (class_sets.pubmed, _GIVEN_TASKS),
    "synthetic": (lambda _, **options: synthetic_open_graph(**options), _GENERATED),
    "yelp-classes": (class_sets.yelp, _LOG_WITH_TEXT),
    "reddit-classes": (class_sets.reddit, _LOG_WITH_TEXT),
    "taobao": (class_sets.theme_clicks, _LOG),
    "taobao-userbehavior": (class_sets.user_behavior, _LOG),
    "amazon": (class_sets.amazon, _LOG_WITH_TEXT),
    **{f"otgnet-{name}": (partial(_otgnet, name), _GIVEN_TASKS) for name in OTGNET_SHAPES},
}


def load(
    name: str,
    root: str | os.PathLike[str] | None = None,
    *,
    seed: int = 0,
    classes_per_task: int | None = None,
    num_tasks: int | None = None,
    start: str | None = None,
    max_links: int | None = None,
    encoder: Encoder | None = None,
) -> LinkDataset | OpenTemporalGraph:
    """A data set by name: a `LinkDataset` for links, an `OpenTemporalGraph` for classes.

    Args:
        name: Such as `"collegemsg"`, `"wikipedia"`, `"tgbl-review"` or `"newsgroups"`.
        root: The folder of the files. By default, the one that TGPLUG_DATA names and then the
            user's cache folder, into which free data sets are downloaded.
        seed: Seed of a class set's split and of whatever else it draws.
        classes_per_task: For class sets, in place of the paper's number.
        num_tasks: For class sets from raw dumps, in place of the paper's number.
        start: For raw dumps, a date in the first task's first year, month or day. By default the
            tasks cover the busiest span.
        max_links: For raw dumps, how many of a user's earlier interactions each one links to.
        encoder: For raw dumps, turns a list of `N` texts into `[N, F]` features, in place of
            TF-IDF and SVD.

    Returns:
        The data set.

    Raises:
        DataError: The name is unknown, or a file is missing or broken.
        SettingError: The data set does not take one of the options.

    Example:
        >>> load("collegemsg")
        LinkDataset('collegemsg', events=59835, nodes=1899, bipartite=False)
    """
    options = {k: v for k, v in locals().items() if k in _LOG_WITH_TEXT and v is not None}
    key = str(name).lower()
    folders = Folders(root)
    if key not in CLASS_SETS and not is_link_set(key):
        raise DataError(
            f"There is no data set called {name!r}. For links: {', '.join(LINK_SETS)}. "
            f"For classes: {', '.join(CLASS_SETS)}. Your own file goes to read_events."
        )
    loader, accepted = CLASS_SETS.get(key, (None, ()))
    if refused := [option for option in options if option not in accepted]:
        raise SettingError(f"{key} does not take {', '.join(refused)}. Leave that out.")
    if loader is not None:
        return loader(folders, seed=seed, **options)
    return LINK_SETS.get(key, partial(_tgb, key))(folders)


def is_link_set(name: str) -> bool:
    return name in LINK_SETS or bool(re.fullmatch(TGB_NAME, name))
