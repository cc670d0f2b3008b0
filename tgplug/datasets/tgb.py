"""Reads a folder in TGB's layout, with its official splits, negatives and labels.

TGB's own parsers are used, since its files of negatives need their numbering. Its data set classes
are bypassed, because they unpickle cache files that may be stale and write beside the data.
"""

import csv
import io
import json
import os
import pickle
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from tgb.utils import pre_process
from tgb.utils.info import DATA_NS_STRATEGY_DICT, DATA_NUM_CLASSES, DATA_VERSION_DICT
from tgb.utils.utils import add_inverse_quadruples
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug.datasets.files import Arrays, cached
from tgplug.datasets.kinds import Affinities, LinkDataset
from tgplug.errors import DataError
from tgplug.io.id_map import IdMap, Role
from tgplug.storage import section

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
_CURE = "Take the edge list and the negatives from the same download or export."


def load_tgb(folder: str | os.PathLike[str]) -> LinkDataset:
    """The data set in `folder`: any of TGB's own, or one that `export_tgb` wrote.

    Node numbers, features and splits are TGB's. The folder is only read; what is parsed from large
    files is kept in the user's cache folder.

    Args:
        folder: The folder that holds `NAME_edgelist.csv`.

    Returns:
        The data set. The events of `tkgl-` and `thgl-` sets have an `edge_type`, and `tgbn-` sets
        have `affinities` in place of `negatives`.

    Raises:
        DataError: A file is missing, or not in the layout that its name promises.

    Warns:
        UserWarning: The folder lacks the version that the installed py-tgb uses.

    Example:
        >>> import tempfile
        >>> from tgplug.datasets import export_tgb, synthetic_open_graph
        >>> graph = synthetic_open_graph(num_tasks=2, nodes_per_class=4)
        >>> with tempfile.TemporaryDirectory() as root:
        ...     toy = load_tgb(export_tgb(graph, root, name="toy"))
        ...     len(toy.negatives("test")) == int(toy.test_mask.sum())
        True
    """
    files = TgbFolder(folder)
    if files.name not in PARSERS and not (files.path / MANIFEST).is_file():
        raise DataError(
            f"{files.edge_list} belongs to none of TGB's data sets ({', '.join(PARSERS)}), and "
            f"there is no {MANIFEST} from export_tgb beside it. Give the file itself to read it as "
            "a table."
        )
    if files.node_file and not files.node_file.is_file():
        raise DataError(f"{files.node_file} is missing. Take it from the same download.")
    try:
        sources = [file for file in (files.edge_list, files.node_file) if file]
        arrays = cached(sources, RECIPE, partial(_parse, files))
    except (ValueError, LookupError, TypeError, csv.Error) as error:
        raise DataError(
            f"{files.edge_list} is not in the layout of {files.name}: {error}. "
            "Download or export it again."
        ) from error
    tensors = {name: torch.from_numpy(values) for name, values in arrays.items()}
    events = TemporalData(**section("events", tensors))
    ids = IdMap.from_tensors(section("ids", tensors))
    masks = split_masks(events.t, held_out=0.1 if files.name == "tkgl-yago" else 0.15)
    labels = section("labels", tensors)
    negatives = partial(_read_negatives, files, events, masks, len(ids))
    return LinkDataset(
        name=files.name,
        events=events,
        ids=ids,
        x=tensors["x"].float() if "x" in tensors else None,
        node_type=tensors.get("node_type"),
        train_mask=masks["train"],
        val_mask=masks["val"],
        test_mask=masks["test"],
        _read_negatives=None if labels else negatives,
        _read_affinities=partial(_affinities, labels, events.t, masks) if labels else None,
    )


def split_masks(t: Tensor, held_out: float = 0.15) -> dict[str, Tensor]:
    """TGB's split, at quantiles of the times: the share `held_out` each for validation and test."""
    times = t.numpy()
    cuts = np.quantile(times, [1 - held_out - held_out, 1 - held_out])
    after = [torch.from_numpy(times > cut) for cut in cuts]
    return {"train": ~after[0], "val": after[0] & ~after[1], "test": after[1]}


def _affinities(
    labels: Mapping[str, Tensor], t: Tensor, masks: Mapping[str, Tensor], split: str
) -> Iterator[Affinities]:
    """A split's labels. As in TGB's scripts, a label is due at the first event after its time."""
    times, counts = labels["t"].unique_consecutive(return_counts=True)
    due = torch.searchsorted(t, times, right=True)
    belongs = torch.cat([masks[split], torch.tensor([False])])[due]
    stops = counts.cumsum(0)
    for time, start, stop in torch.stack([times, stops - counts, stops], 1)[belongs].tolist():
        nodes, row = labels["node"][start:stop].long().unique(return_inverse=True)
        y = torch.zeros(len(nodes), int(labels["width"]))
        y[row, labels["destination"][start:stop].long()] = labels["affinity"][start:stop]
        yield time, nodes, y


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


def _parse(folder: TgbFolder) -> Arrays:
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


@dataclass(frozen=True, eq=False)
class _Negatives(Sequence[Tensor]):
    """Each event's negative destinations, made into an int64 tensor only when it is asked for."""

    lists: np.ndarray
    """`[E]` an array of nodes for each event."""
    all_but: np.ndarray | None
    """If given, the lists hold what to leave out of these destinations."""

    def __len__(self) -> int:
        return len(self.lists)

    def __getitem__(self, index: Any) -> Any:
        found = self.lists[index.numpy(force=True) if isinstance(index, Tensor) else index]
        if found.dtype == object:
            return replace(self, lists=found)
        nodes = found.astype(np.int64)
        return torch.from_numpy(nodes if self.all_but is None else np.delete(self.all_but, nodes))


def _read_negatives(
    folder: TgbFolder, events: TemporalData, masks: Mapping[str, Tensor], num_nodes: int, split: str
) -> Sequence[Tensor]:
    file = folder.negatives(split)
    if not file.is_file():
        raise DataError(f"{file}, with the official {split} negatives, is missing. {_CURE}")
    listed = read_pickled_arrays(file)
    for key, nodes in listed.items():
        if nodes.ndim != 1 or (len(nodes) and not 0 <= nodes.min() <= nodes.max() < num_nodes):
            raise DataError(f"{file} names unknown nodes for the event {key}. {_CURE}")
    fields = ("src", "dst", "t") if folder.task == "tgbl" else ("t", "src", "edge_type")
    keys = zip(*(events[field][masks[split]].tolist() for field in fields), strict=True)
    try:
        lists = np.fromiter((listed[key] for key in keys), object)
    except KeyError as missing:
        raise DataError(f"{file} has no negatives for the event {missing}. {_CURE}") from None
    # These files list each query's true answers, and every other node is a negative.
    lists_answers = DATA_NS_STRATEGY_DICT.get(folder.name) == "time-filtered"
    return _Negatives(lists, np.arange(num_nodes) if lists_answers else None)


def read_pickled_arrays(path: Path) -> dict[tuple[int, ...], np.ndarray]:
    """A pickled dictionary from tuples of numbers to flat arrays. Nothing in the file is run."""
    try:
        with path.open("rb") as stream:
            entries = _Unpickler(stream).load().items()
        return {tuple(map(int, key)): np.asarray(nodes, np.int64) for key, nodes in entries}
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise DataError(
            f"{path} is not a pickle of arrays and plain containers: {error}. "
            "Nothing in it was run. Get the file again from its publisher."
        ) from error


class _Unpickler(pickle.Unpickler):
    """Offers only inert stand-ins, since a forged dtype can make NumPy take bytes for pointers."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            return _STAND_INS[module.replace("._core.", ".core."), name]
        except KeyError:
            raise pickle.UnpicklingError(f"it asks to run {module + '.' + name!r}") from None


class _Dtype:
    def __init__(self, code: str, *flags: object) -> None:
        if not re.fullmatch(r"[iuf][1248]", code):
            raise pickle.UnpicklingError(f"it holds an array of type {code!r}, not of numbers")
        self._type = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._type = self._type.newbyteorder(">" if state[1] == ">" else "<")

    def read(self, data: bytes) -> np.ndarray:
        return np.frombuffer(data, self._type)


class _Array:
    def __init__(self, *ignored: object) -> None:
        self.values = np.zeros(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, dtype, _, data = state
        self.values = dtype.read(data)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.values, dtype)


_STAND_INS: dict[tuple[str, str], Any] = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): _Array,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: dtype.read(data).item(),
    ("numpy.core.numeric", "_frombuffer"): lambda data, dtype, *layout: dtype.read(data),
    # How protocol 2 spells bytes.
    ("_codecs", "encode"): lambda text, encoding: text.encode("latin-1"),
    ("__builtin__", "bytes"): lambda: b"",
}
