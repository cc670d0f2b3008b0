"""TGB's official negatives, streamed from their pickles into one packed array.

Nothing in a pickle is run. Not even NumPy's own constructors are exposed, since a forged dtype can
make them treat bytes as pointers. Inert stand-ins take their place.
"""

import pickle
import re
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import torch
from tgb.utils.info import DATA_NS_STRATEGY_DICT
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug.datasets.files import Arrays, cached
from tgplug.datasets.tgb.folder import RECIPE, TgbFolder
from tgplug.errors import DataError

_CURE = "Take the edge list and the negatives from the same download or export."
Sink = TypeVar("Sink")
_ALWAYS_REMEMBERED = 1024


@dataclass(frozen=True, eq=False)
class Negatives(Sequence[Tensor]):
    """Each event's negative destinations, made into an int64 tensor only when it is asked for."""

    nodes: np.ndarray
    spans: np.ndarray
    """`[E, 2]` where each event's part of `nodes` starts and stops."""
    all_but: np.ndarray | None = None
    """If given, `nodes` holds what to leave out of these destinations."""

    @property
    def longest(self) -> int:
        listed = int(np.diff(self.spans).max(initial=0))
        return listed if self.all_but is None else len(self.all_but)

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: Any) -> Any:
        spans = self.spans[index.numpy(force=True) if isinstance(index, Tensor) else index]
        if spans.ndim > 1:
            return replace(self, spans=spans)
        nodes = self.nodes[spans[0] : spans[1]].astype(np.int64)
        return torch.from_numpy(nodes if self.all_but is None else np.delete(self.all_but, nodes))


def read_negatives(
    folder: TgbFolder, events: TemporalData, masks: Mapping[str, Tensor], num_nodes: int, split: str
) -> Sequence[Tensor]:
    file = folder.negatives(split)
    if not file.is_file():
        raise DataError(f"{file}, with the official {split} negatives, is missing. {_CURE}")
    fields = ("src", "dst", "t") if folder.task == "tgbl" else ("t", "src", "edge_type")
    wanted = torch.stack([events[field][masks[split]] for field in fields], dim=1).numpy()
    arrays = cached([file, folder.edge_list], RECIPE, partial(_match, file, wanted, num_nodes))
    if DATA_NS_STRATEGY_DICT.get(folder.name) == "time-filtered":
        # These files list each query's true answers, and every other node is a negative.
        return Negatives(**arrays, all_but=np.arange(num_nodes))
    return Negatives(**arrays)


def _match(file: Path, wanted: np.ndarray, num_nodes: int) -> Arrays:
    """The file's negatives, and the span of them for each of the keys `wanted` `[E, 3]`."""
    packed = read_pickled_dict(file, partial(_Packer, file, num_nodes))
    # As strings of bytes, keys of three numbers can be sorted and searched in one step.
    keys = np.frombuffer(packed.keys, "S24")
    asked = wanted.view("S24").ravel()
    order = keys.argsort()
    places = np.searchsorted(keys, asked, sorter=order)
    rows = order[places.clip(max=len(keys) - 1)] if len(keys) else places
    for missing in wanted[keys[rows] != asked if len(keys) else slice(None)][:1].tolist():
        raise DataError(f"{file} has no negatives for the event {tuple(missing)}. {_CURE}")
    stops = np.asarray(packed.stops)
    return {"nodes": np.asarray(packed.nodes), "spans": np.stack([stops[rows], stops[rows + 1]], 1)}


class _Packer:
    """Takes the entries of TGB's dictionary one by one, and keeps only their numbers."""

    def __init__(self, file: Path, num_nodes: int) -> None:
        self._file = file
        self._limit = num_nodes
        self.keys = array("q")
        self.stops = array("q", [0])
        self.nodes = array("H" if num_nodes <= 1 << 16 else "i")

    def __setstate__(self, state: object) -> None:
        raise TypeError("a dictionary has no attributes to set")

    def __setitem__(self, key: Any, listed: Any) -> None:
        nodes = np.asarray(listed)
        if nodes.ndim != 1 or (len(nodes) and not 0 <= nodes.min() <= nodes.max() < self._limit):
            raise DataError(f"{self._file} names unknown nodes for the event {key}. {_CURE}")
        first, second, third = map(int, key)
        self.keys.extend((first, second, third))
        self.nodes.frombytes(nodes.astype(self.nodes.typecode).tobytes())
        self.stops.append(len(self.nodes))


class _Dtype:
    def __init__(self, code: str, *flags: object) -> None:
        if not re.fullmatch(r"[iuf][1248]", code):
            raise pickle.UnpicklingError(f"it holds an array of type {code!r}, not of numbers")
        self._code = code
        self._type = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._type = np.dtype((">" if state[1] == ">" else "<") + self._code)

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


class _Forgotten(Exception):
    """The pickle refers back to an object that was let go."""


class _ShortMemo(dict[int, Any]):
    """Holds the first objects, and types. The usual memo would keep the whole file alive."""

    _count = 0

    def __len__(self) -> int:
        return self._count

    def __setitem__(self, index: int, value: Any) -> None:
        self._count += 1
        if index < _ALWAYS_REMEMBERED or type(value) in (_Dtype, str) or callable(value):
            super().__setitem__(index, value)

    def __missing__(self, index: int) -> None:
        raise _Forgotten


# The unpickler written in C offers no way to replace its memo or its dictionaries.
class _Unpickler(pickle._Unpickler):
    def __init__(self, stream: BinaryIO, sink: Any, memo: dict[int, Any]) -> None:
        super().__init__(stream)
        self.memo = memo
        start = {pickle.EMPTY_DICT[0]: lambda unpickler: unpickler.append(sink)}
        self.dispatch = self.dispatch | start  # type: ignore[misc]

    def find_class(self, module: str, name: str) -> Any:
        try:
            return _STAND_INS[module.replace("._core.", ".core."), name]
        except KeyError:
            raise pickle.UnpicklingError(f"it asks to run {module + '.' + name!r}") from None


def read_pickled_dict(path: Path, new_sink: Callable[[], Sink]) -> Sink:
    """A sink that was given each entry of the pickled dictionary, as `sink[key] = value`.

    Arrays come flat, as objects that `np.asarray` accepts.
    """
    try:
        for memo in (_ShortMemo(), dict[int, Any]()):
            sink = new_sink()
            with suppress(_Forgotten), path.open("rb") as stream:
                _Unpickler(stream, sink, memo).load()
                break
    except DataError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise DataError(
            f"{path} is not a pickle of arrays and plain containers: {error}. "
            "Nothing in it was run. Get the file again from its publisher."
        ) from error
    return sink
