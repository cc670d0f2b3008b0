"""Taobao's two click logs as class-incremental graphs of items."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from tgplug.datasets.builders.interactions import Recipe, graph_of
from tgplug.datasets.folders import Folders
from tgplug.datasets.open_graph import OpenTemporalGraph
from tgplug.errors import DataError
from tgplug.io.parse import cells, column_names
from tgplug.io.parse.columns import ColumnFinder
from tgplug.io.parse.formats import open_table
from tgplug.io.parse.table import ReadOptions
from tgplug.io.parse.times import parse_times

_THEME_CLICKS = ("theme_click_log.csv*", "taobao/theme_click_log.csv*")
_USER_BEHAVIOR = ("UserBehavior.csv*", "taobao/UserBehavior.csv*")
_CATEGORY = ("leafcateid", "category", "categoryid", "itemcategory", "cateid", "catid")


def theme_clicks(folders: Folders, recipe: Recipe) -> OpenTemporalGraph:
    """The papers' data: Tianchi's data set 9716, with its item embeddings if they are beside it."""
    if not folders.find(*_THEME_CLICKS) and folders.find(*_USER_BEHAVIOR):
        warnings.warn(
            "Reading UserBehavior.csv, which is not N-ForGOT's Taobao data. For that, add "
            "theme_click_log.csv from Tianchi's data set 9716; for this, load taobao-userbehavior.",
            stacklevel=4,
        )
        return replace(user_behavior(folders, recipe), name="taobao")
    file = folders.require("Taobao's click log (Tianchi's data set 9716)", *_THEME_CLICKS)[0]
    graph, items, _ = graph_of("taobao", _batches(file), recipe)
    embeddings = Folders(file.parent).find("item_embedding.csv*")
    return replace(graph, x=_embeddings(embeddings[0], items)) if embeddings else graph


def user_behavior(folders: Folders, recipe: Recipe) -> OpenTemporalGraph:
    file = folders.require("Taobao's UserBehavior log", *_USER_BEHAVIOR)[0]
    return graph_of("taobao-userbehavior", _batches(file), recipe)[0]


def _embeddings(file: Path, items: list[str]) -> torch.Tensor:
    """`[N, F]`, with zeros for an item that the file lacks."""
    try:
        parts = pd.read_csv(file, usecols=["item_id", "emb"], dtype=str, chunksize=100_000)
        rows = pd.concat(part[part["item_id"].isin(items)] for part in parts).dropna()
        rows = rows.drop_duplicates("item_id", keep="last")
        vectors = np.stack([np.array(cell.split(), np.float32) for cell in rows["emb"]])
    except ValueError as error:
        raise DataError(
            f"{file} does not give the items' embeddings in the columns item_id and emb ({error}). "
            "Download it again, or remove it."
        ) from error
    x = np.zeros((len(items), vectors.shape[1]), np.float32)
    x[pd.Index(items).get_indexer(rows["item_id"])] = vectors
    return torch.from_numpy(x)


def _batches(file: Path) -> Iterator[pd.DataFrame]:
    with open_table(file, ReadOptions()) as table:
        positions = None
        for block in table.blocks:
            positions = positions or _columns(ColumnFinder(table.names, block), file)
            *names, time = (cells.as_text(block.columns[column]) for column in positions)
            times = parse_times(pa.chunked_array([time]), ReadOptions(), None)
            batch = pd.DataFrame({"t": times.values})
            batch["user"], batch["item"], batch["label"] = (name.to_pandas() for name in names)
            filled = (batch[["user", "item", "label"]] != "").to_numpy()
            blank = ~filled.any(axis=1) & ~times.valid
            whole = filled.all(axis=1) & times.valid
            if broken := [line for line, _ in block.broken] + list(
                compress(block.lines, ~whole & ~blank)
            ):
                raise DataError(
                    f"{file}: line {min(broken)} lacks a user, an item, a category or a time. "
                    "Correct or remove it."
                )
            yield batch[whole]


def _columns(finder: ColumnFinder, file: Path) -> list[int]:
    """The positions of the user, the item, the category and the time."""
    if finder.names is None and len(finder.all) >= 4:
        return [0, 1, 2, finder.all[-1]]
    keys = list(map(column_names.key, finder.names or []))
    category = [keys.index(key) for key in _CATEGORY if key in keys]
    if not category:
        raise DataError(
            f"{file} needs the columns user, item, category and time. Add the category."
        )
    roles = finder.find(ReadOptions(features=[]))
    return [roles.src, roles.dst, category[0], roles.time[0]]
