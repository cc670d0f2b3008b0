"""Finds the files of a folder in TGB's layout, and parses them into arrays.

TGB's own parsers are used, since its files of negatives need their numbering.
"""

import io
import json
import os
import re
import warnings
from collections.abc import Iterable
from contextlib import redirect_stderr
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa
from tgb.utils import pre_process
from tgb.utils.info import DATA_NUM_CLASSES, DATA_VERSION_DICT
from tgb.utils.utils import add_inverse_quadruples

from tgplug.datasets.files import Arrays
from tgplug.errors import DataError
from tgplug.io.id_map import IdMap, Role

NAME = r"(?:tgbl|tkgl|thgl|tgbn)-[\w-]+"
EDGE_LISTS = "t???-*_edgelist*.csv"
MANIFEST = "tgplug.json"
NODE_FEATURES = "node_features.npy"
RECIPE = f"1, py-tgb {version('py-tgb')}"
"""How the cached arrays were made."""
_EDGE_LIST = re.compile(rf"({NAME})(?<!_static)_edgelist(?:_v(\d+))?\.csv")
_LAYOUTS = {
    pre_process.load_edgelist_wiki: "tgbl-enron tgbl-lastfm tgbl-subreddit tgbl-uci tgbl-wiki",
    pre_process.csv_to_pd_data_sc: "tgbl-coin tgbl-review",
    pre_process.csv_to_pd_data_rc: "tgbl-comment",
    pre_process.csv_to_pd_data: "tgbl-flight",
    pre_process.csv_to_tkg_data: "tkgl-icews tkgl-polecat tkgl-yago",
    pre_process.csv_to_wikidata: "tkgl-smallpedia tkgl-wikidata",
    pre_process.csv_to_forum_data: "thgl-forum",
    pre_process.csv_to_thg_data: "thgl-github thgl-myket thgl-software",
    pre_process.load_edgelist_datetime: "tgbn-genre",
    pre_process.load_edgelist_sr: "tgbn-reddit",
    pre_process.load_edgelist_token: "tgbn-token",
    pre_process.load_edgelist_trade: "tgbn-trade",
}
PARSERS = {name: parser for parser, names in _LAYOUTS.items() for name in names.split()}
_Parsed = tuple[pd.DataFrame, np.ndarray, IdMap, Arrays]


class TgbFolder:
    """One data set, in the version that py-tgb pins or else, with a warning, the highest."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.path = path = Path(folder).expanduser()
        matches = (_EDGE_LIST.fullmatch(file.name) for file in sorted(path.glob(EDGE_LISTS)))
        found = [match for match in matches if match]
        if len(names := {match[1] for match in found}) != 1:
            raise DataError(
                f"{path} holds the edge lists of {len(names)} TGB data sets. Name the folder that "
                "holds one NAME_edgelist.csv and its other files, such as datasets/tgbl_wiki."
            )
        self.name = name = names.pop()
        self.task = name[:4]
        """`"tgbl"`, `"tkgl"`, `"thgl"` or `"tgbn"`."""
        versions = {int(match[2] or 1): match[0] for match in found}
        pinned = DATA_VERSION_DICT.get(name, max(versions))
        if pinned not in versions:
            warnings.warn(
                f"{path} holds version {max(versions)} of {name}, but py-tgb uses version "
                f"{pinned}, so the figures will match no leaderboard. Put version {pinned} there.",
                stacklevel=3,
            )
        self.edge_list = path / versions.get(pinned, versions[max(versions)])
        self._version = self.edge_list.stem.rpartition("_edgelist")[2]

    @property
    def node_file(self) -> Path | None:
        """The file of node features, types or labels that belongs to the edge list."""
        if self.task in ("thgl", "tgbn"):
            kind = "nodetype" if self.task == "thgl" else "node_labels"
            return self.path / f"{self.name}_{kind}.csv"
        flights = f"airport_node_feat{self._version}.csv"
        features = self.path / (flights if self.name == "tgbl-flight" else NODE_FEATURES)
        return features if features.is_file() else None

    def negatives(self, split: str) -> Path:
        return self.path / f"{self.name}_{split}_ns{self._version}.pkl"


def parse(folder: TgbFolder) -> Arrays:
    """The events in time order as `events/`, the id map as `ids/`, and what nodes have."""
    read = _affinity_set if folder.task == "tgbn" else _link_set
    with redirect_stderr(io.StringIO()):  # TGB's parsers draw progress bars.
        table, msg, ids, arrays = read(folder) if folder.name in PARSERS else _export(folder)
    names = {"u": "src", "i": "dst", "ts": "t", "edge_type": "edge_type"}
    columns = {names[key]: table[key].to_numpy() for key in names if key in table}
    if table.empty or not all(np.isfinite(values).all() for values in (*columns.values(), msg)):
        raise ValueError("it is empty or has a cell that is no finite number")
    events = {name: values.astype(np.int64) for name, values in columns.items()}
    if not all(events[end].min() >= 0 and events[end].max() < len(ids) for end in ("src", "dst")):
        raise ValueError("a node number is out of range")
    if msg.shape[1]:
        events["msg"] = msg.astype(np.float32)
    order = np.argsort(events["t"], kind="stable")
    arrays |= {f"events/{name}": values[order] for name, values in events.items()}
    return arrays | {f"ids/{name}": tensor.numpy() for name, tensor in ids.to_tensors().items()}


def _link_set(folder: TgbFolder) -> _Parsed:
    name = folder.name
    arrays: Arrays = {}
    table, msg, numbers, *_ = PARSERS[name](str(folder.edge_list))
    if folder.task == "tkgl":
        table = add_inverse_quadruples(table)
    if name in ("tgbl-coin", "tgbl-review"):
        msg = table[["w"]].to_numpy()
    elif name == "tgbl-comment":
        msg = np.hstack([msg, table[["w"]].to_numpy()])
    elif folder.task != "tgbl" and name != "thgl-forum":
        msg = np.zeros((len(table), 0))  # TGB fills in a column of zeros
    if folder.task == "thgl":
        types = pre_process.process_node_type(str(folder.node_file), numbers)
        arrays["node_type"] = types.astype(np.int64)
    elif name == "tgbl-flight" and folder.node_file:
        arrays["x"] = pre_process.process_node_feat(str(folder.node_file), numbers)
    if numbers is not None:
        return table, msg, _id_map(source=numbers), arrays
    # TGB numbers the destinations on from the last source.
    sources = int(table["u"].max()) + 1
    ids = _id_map(source=range(sources), destination=range(int(table["i"].max()) + 1 - sources))
    return table, np.asarray(msg, dtype=np.float32), ids, arrays


def _affinity_set(folder: TgbFolder) -> _Parsed:
    room = DATA_NUM_CLASSES[folder.name]
    table, msg, nodes, *rest = PARSERS[folder.name](str(folder.edge_list), label_size=room)
    classes = rest[0] if rest else nodes
    ids = _id_map(source=nodes)
    if rest:
        if len(classes) > room:
            raise ValueError(f"it has {len(classes)} destinations, where TGB has room for {room}")
        # TGB keeps the first numbers for the destinations, even those that none takes.
        ids = _id_map(destination=[*classes, *[""] * (room - len(classes))], source=nodes)
    if folder.name == "tgbn-token":
        np.log(msg[:, 0], out=msg[:, 0], where=msg[:, 0] > 0)
    labels = _labels(str(folder.node_file), nodes, classes)
    arrays = {f"labels/{name}": labels[name].to_numpy(copy=True) for name in labels}
    return table, msg, ids, arrays | {"labels/width": np.array(len(classes))}


def _labels(file: str, nodes: dict[str, int], classes: dict[str, int]) -> pd.DataFrame:
    """The labels as sparse rows, in time order. TGB's own reader makes a dense vector of each."""
    kinds = {"t": np.int64, "node": "category", "destination": "category", "affinity": np.float32}
    layout = {"header": None, "skiprows": 1, "names": list(kinds), "usecols": range(4)}
    rows = pd.read_csv(file, **layout, dtype=kinds, na_filter=False)
    for column, numbers in (("node", nodes), ("destination", classes)):
        for name in sorted(set(rows[column].cat.categories) - numbers.keys()):
            raise ValueError(f"{name!r} has labels but no event")
        rows[column] = rows[column].map(numbers).astype(np.int32)
    rows = rows.drop_duplicates(["t", "node", "destination"], keep="last")
    return rows.sort_values("t", kind="stable")


def _export(folder: TgbFolder) -> _Parsed:
    if not (folder.path / MANIFEST).is_file():
        raise DataError(
            f"{folder.edge_list} belongs to none of TGB's data sets ({', '.join(PARSERS)}), and "
            f"there is no {MANIFEST} from export_tgb beside it. Give the file itself to read it as "
            "a table."
        )
    manifest = json.loads((folder.path / MANIFEST).read_text("utf-8"))
    table = pd.read_csv(folder.edge_list)
    arrays = {"x": np.load(folder.node_file, allow_pickle=False)} if folder.node_file else {}
    ids = _id_map(**dict(zip(("source", "destination"), manifest["ids"], strict=False)))
    return table, table.iloc[:, 3:].to_numpy(np.float32), ids, arrays


def _id_map(**names: Iterable[Any]) -> IdMap:
    """Numbers the ids in the order given: `source=` alone, or both roles for a bipartite map."""
    ids = IdMap(bipartite=len(names) > 1)
    for role, listed in names.items():
        ids, _ = ids.extended(pa.array(map(str, listed), pa.large_string()), cast(Role, role))
    return ids
