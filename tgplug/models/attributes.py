"""What is known about nodes apart from their events.

A table's cells are kept as tokens: numbers that each stand for a value in a column.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from tgplug.core import HistoryModel, State, TemporalModel, TemporalState
from tgplug.core.features import NodeFeatures
from tgplug.core.history_model import refuse_large_ids
from tgplug.errors import EventError
from tgplug.graph.arrays import cast, library
from tgplug.graph.events import as_ids, refuse_rows
from tgplug.graph.ragged import find, gather, rank_in_group, sum_of_rows, where_set

if TYPE_CHECKING:
    import pandas as pd

_NONE = -1
_EMBEDDINGS = 8191

Column = dict[str, Any]
"""How one column is read, as plain JSON: its `role`, `names` and `kind`, and what that needs."""

_HASH_BITS = 20
_MOST_COLUMNS = 2047
_MOST_VALUES = 32
_BINS = (4, 16)
# More numeric columns than this are taken together as one vector, such as a text's embedding.
_MOST_NUMBERS = 16
_BANDS = 24
_BITS_PER_BAND = 4


class _Table(NamedTuple):
    """Never changed in place, so a snapshot needs no copy. The last row answers for all beyond."""

    columns: list[Column]
    tokens: Tensor
    """[N + 1, M]"""
    is_destination: Tensor
    """[N + 1]"""


class NodeAttributes(TemporalState):
    """Numeric, categorical and multi-valued columns for sources and destinations.

    Give it to `build_model` or `RecencyPrior`. It is then part of the model's state: it is saved,
    loaded and rolled back with it, and `OnlineMetaWrapper.set_attributes` changes it. To load a
    checkpoint, build the model with an empty one.

    Args:
        sources: A table indexed by node id. A column of a numeric type is a number, a cell that is
            a list holds several values (up to 32 count), and anything else is a category. NaN and
            `None` are missing values. More than 16 numeric columns are read as one vector.
        destinations: The same. These nodes can be recommended before they have events.

    Raises:
        EventError: If an id is no node id or is listed twice, or a number is infinite.

    Example:
        >>> import pandas as pd
        >>> films = pd.DataFrame({"year": [1977, 1982], "genres": [["space"], ["space", "noir"]]})
        >>> attributes = NodeAttributes(destinations=films.set_axis([10, 11]))
        >>> attributes.destinations()
        tensor([10, 11])
    """

    def __init__(
        self, *, sources: pd.DataFrame | None = None, destinations: pd.DataFrame | None = None
    ) -> None:
        with torch.device("cpu"):
            self._table = _Table([], torch.zeros(1, 0).int(), torch.zeros(1).bool())
        self._holders: tuple[Tensor, Tensor, Tensor] | None = None
        self.revision = 0
        self.set(sources=sources, destinations=destinations)

    @property
    def num_nodes(self) -> int:
        """One more than the largest id that was described."""
        return len(self._table.tokens) - 1

    def set(
        self,
        *,
        sources: pd.DataFrame | None = None,
        destinations: pd.DataFrame | None = None,
        id_limit: int = TemporalModel.max_nodes,
    ) -> None:
        """Add or change the given columns of the given nodes, or raise and change nothing."""
        table = self._table
        for role, frame in (("sources", sources), ("destinations", destinations)):
            if frame is not None:
                table = _changed(table, frame, role, id_limit)
        self._adopt(table)

    def erase(self, nodes: Tensor) -> None:
        """Remove all that is known about `nodes` [n]."""
        columns, tokens, is_destination = self._table
        rows = self._rows(nodes.to(tokens.device))
        blanked = tokens.index_fill(0, rows, _NONE), is_destination.index_fill(0, rows, False)
        self._adopt(_Table(columns, *blanked))

    def destinations(self) -> Tensor:
        """The sorted ids of the nodes that were described as destinations."""
        return where_set(self._table.is_destination)

    def is_destination(self, nodes: Tensor) -> Tensor:
        return self._table.is_destination[self._rows(nodes)]

    def tokens_of(self, nodes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens of `nodes` [n]: the place [P] of each one's node, itself [P], offsets [n]."""
        padded = gather(self._table.tokens, self._rows(nodes))
        is_set = padded != _NONE
        owner, place = library(nodes).argwhere(is_set).T
        count = is_set.sum(1)
        return owner, cast(padded[owner, place], owner.dtype), count.cumsum(0) - count

    def holders(self, tokens: Tensor) -> Tensor:
        """How many nodes have each of `tokens`, which some node has."""
        everyone = self._table.tokens
        counted = self._holders
        if counted is None or counted[0] is not everyone:
            values, counts = everyone[everyone != _NONE].unique(return_counts=True)
            self._holders = counted = everyone, values.long(), counts
        return counted[2][find(counted[1], tokens)[0]]

    def attach(self, model: HistoryModel) -> None:
        """Become part of the state of `model`."""
        columns, *tensors = self._table
        self._adopt(_Table(columns, *(tensor.to(model.device) for tensor in tensors)))
        model.grow(max(self.num_nodes, model.num_nodes))
        model.add_state("node_attributes", self)

    def snapshot(self, nodes: Tensor | None = None) -> State:
        if nodes is not None:
            return {}
        columns, tokens, is_destination = self._table
        text = torch.frombuffer(bytearray(json.dumps(columns).encode()), dtype=torch.uint8)
        return {"columns": text, "tokens": tokens, "is_destination": is_destination}

    def restore(self, state: State, *, partial: bool = False) -> None:
        if state:
            columns = json.loads(bytes(state["columns"].tolist()))
            self._adopt(_Table(columns, state["tokens"], state["is_destination"]))

    def append(self, events: object) -> None:
        """Events change no attribute."""

    def reset(self) -> None:
        """Attributes outlast the events."""

    def _adopt(self, table: _Table) -> None:
        self._table = table
        self.revision += 1

    def _rows(self, nodes: Tensor) -> Tensor:
        return nodes.clip(max=self.num_nodes)


class DescribedFeatures(NodeFeatures):
    """A learned embedding of each id, plus the mean of those of its attributes' values."""

    def __init__(self, ids: nn.Embedding, attributes: NodeAttributes) -> None:
        super().__init__(ids)
        self.attributes = attributes
        self.values = nn.Embedding(_EMBEDDINGS, ids.embedding_dim)
        nn.init.normal_(self.values.weight, std=0.1)

    def forward(self, n_id: Tensor) -> Tensor:
        owner, tokens, offsets = self.attributes.tokens_of(n_id)
        rows, places = (tokens % _EMBEDDINGS).unique(return_inverse=True)
        count = offsets.diff(append=offsets.new_full((1,), len(tokens))).clamp(min=1)
        total = sum_of_rows(self.values(rows), places, owner, offsets)
        return super().forward(n_id) + total / count.unsqueeze(1)


def _changed(table: _Table, frame: pd.DataFrame, role: str, id_limit: int) -> _Table:
    if not hasattr(frame, "columns"):
        raise EventError(
            f"`{role}` must be a DataFrame indexed by node id, not {type(frame).__name__}."
        )
    frame = frame.rename(columns=str)
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()][0]
        raise EventError(f"`{role}` has two columns named `{name}`.")
    nodes = as_ids(frame.index.tolist(), f"{role}.index")
    refuse_large_ids(nodes, f"{role}.index", id_limit)
    twice = torch.from_numpy(frame.index.duplicated())
    refuse_rows(twice, nodes, f"{role}.index", "each node may have only one row")
    if not len(nodes):
        return table
    columns = _with_columns_of(frame, role, table.columns)
    earlier = table.tokens.cpu()
    old = earlier[nodes.clamp(max=len(earlier) - 1)].long()
    parts = list(_tokens_in(frame, role, columns))
    replaced = torch.from_numpy(np.array([number for number, _, _ in parts], dtype=np.int64))
    row, place = ((old != _NONE) & ~torch.isin(column_of(old), replaced)).nonzero().T
    keys = [(row << 32) | old[row, place]]
    keys += [torch.from_numpy((rows << 32) | new) for _, rows, new in parts]
    key = torch.cat(keys).unique()
    row = key >> 32
    place = rank_in_group(row)
    size = max(int(nodes.max()) + 2, len(earlier))
    width = max(int(place.max()) + 1 if len(place) else 0, earlier.size(1))
    tokens = earlier.new_full((size, width), _NONE)
    tokens[: len(earlier), : earlier.size(1)] = earlier
    tokens[nodes] = _NONE
    tokens[nodes[row], place] = (key & 0xFFFFFFFF).int()

    is_destination = pad(table.is_destination.cpu(), (0, size - len(earlier)))
    if role == "destinations":
        is_destination = is_destination.index_fill(0, nodes, True)
    device = table.tokens.device
    return _Table(columns, tokens.to(device), is_destination.to(device))


def column_of(tokens: Tensor) -> Tensor:
    return tokens >> _HASH_BITS


def _with_columns_of(table: pd.DataFrame, role: str, known: list[Column]) -> list[Column]:
    """`known`, and after them a way to read each new column of `table` that holds a value."""
    seen = {name for column in known if column["role"] == role for name in column["names"]}
    columns = []
    numbers = []
    for name, cells in table.items():
        if name in seen or cells.isna().all():
            continue
        if cells.dtype.kind not in "biuf":
            columns.append({"names": [name], "kind": "values"})
        elif cells.dropna().isin((0, 1)).all():
            columns.append({"names": [name], "kind": "flag"})
        else:
            numbers.append(name)
    values = _numbers(table, numbers)
    if len(numbers) > _MOST_NUMBERS:
        mean = np.nanmean(values, 0).tolist()
        deviation = np.nanstd(values, 0).tolist()
        columns.append({"names": numbers, "kind": "vector", "mean": mean, "deviation": deviation})
    else:
        for name, own in zip(numbers, values.T, strict=True):
            edges = [np.nanquantile(own, np.arange(1, bins) / bins).tolist() for bins in _BINS]
            columns.append({"names": [name], "kind": "number", "edges": edges})
    if len(known) + len(columns) > _MOST_COLUMNS:
        raise EventError(f"Attributes may have {_MOST_COLUMNS} columns, apart from a vector's.")
    return known + [{"role": role} | column for column in columns]


def _tokens_in(
    table: pd.DataFrame, role: str, columns: list[Column]
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each of `columns` in `table`: its number, and the row [P] of each of its tokens [P]."""
    for number, column in enumerate(columns):
        missing = [name for name in column["names"] if name not in table]
        if column["role"] != role or len(missing) == len(column["names"]):
            continue
        if missing:
            raise EventError(f"`{missing[0]}` is missing. The columns of a vector change together.")
        row, codes = _READERS[column["kind"]](table, column)
        yield number, row, (number << _HASH_BITS) | (codes & ((1 << _HASH_BITS) - 1))


def _values(table: pd.DataFrame, column: Column) -> tuple[np.ndarray, np.ndarray]:
    cells = table[column["names"][0]].astype(object).reset_index(drop=True)
    # A set has no order that another process would repeat.
    cells = cells.map(
        lambda cell: sorted(cell, key=str) if isinstance(cell, set | frozenset) else cell
    )
    cells = cells.explode().dropna().groupby(level=0).head(_MOST_VALUES)
    which, values = cells.factorize()
    hashes = np.array([zlib.crc32(str(value).encode()) for value in values], dtype=np.int64)
    return cells.index.to_numpy(np.int64), hashes[which]


def _flag(table: pd.DataFrame, column: Column) -> tuple[np.ndarray, np.ndarray]:
    (row,) = np.nan_to_num(_numbers(table, column["names"])[:, 0]).nonzero()
    return row, np.zeros_like(row)


def _number(table: pd.DataFrame, column: Column) -> tuple[np.ndarray, np.ndarray]:
    """A coarse and a fine bin, so that close numbers share more than distant ones."""
    values = _numbers(table, column["names"])[:, 0]
    (row,) = (~np.isnan(values)).nonzero()
    bins = [np.searchsorted(edges, values[row]) + len(edges) * 2 for edges in column["edges"]]
    return np.tile(row, len(bins)), np.concatenate(bins)


def _vector(table: pd.DataFrame, column: Column) -> tuple[np.ndarray, np.ndarray]:
    """The sides of random planes, so that vectors share more tokens the smaller their angle."""
    values = _numbers(table, column["names"]) - column["mean"]
    (row,) = (~np.isnan(values).all(1)).nonzero()
    standard = np.nan_to_num(values[row] / np.where(column["deviation"], column["deviation"], 1))
    # NumPy promises that this generator's numbers never change.
    planes = np.random.RandomState(0).standard_normal((values.shape[1], _BANDS * _BITS_PER_BAND))
    sides = (standard @ planes > 0).reshape(len(row), _BANDS, _BITS_PER_BAND)
    codes = sides @ (1 << np.arange(_BITS_PER_BAND)) + (np.arange(_BANDS) << _BITS_PER_BAND)
    return row.repeat(_BANDS), codes.ravel()


_READERS = {"values": _values, "flag": _flag, "number": _number, "vector": _vector}


def _numbers(table: pd.DataFrame, names: list[str]) -> np.ndarray:
    values = np.empty((len(table), len(names)))
    for place, name in enumerate(names):
        try:
            values[:, place] = table[name].to_numpy(float, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise EventError(f"The attribute `{name}` must hold numbers: {error}.") from None
        if np.isinf(values[:, place]).any():
            raise EventError(f"The attribute `{name}` must be finite, or NaN where it is missing.")
    return values
