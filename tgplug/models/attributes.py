"""What is known about nodes apart from their events."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, pad

from tgplug.core import HistoryModel, State, TemporalModel, TemporalState
from tgplug.core.features import NodeFeatures
from tgplug.core.queries import refuse_large_ids
from tgplug.errors import EventError
from tgplug.graph.events import as_ids, refuse_rows
from tgplug.graph.ragged import find, rank_in_group, where_set
from tgplug.models.attribute_tokens import Column, column_of, tokens_in, with_columns_of

if TYPE_CHECKING:
    import pandas as pd

_NONE, _EMBEDDINGS = -1, 8191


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
        padded = self._table.tokens.index_select(0, self._rows(nodes))
        is_set = padded != _NONE
        owner, place = is_set.nonzero().T
        count = is_set.sum(1)
        return owner, padded[owner, place].long(), count.cumsum(0) - count

    def holders(self, tokens: Tensor) -> Tensor:
        """How many nodes have each of `tokens`, which some node has."""
        everyone, counted = self._table.tokens, self._holders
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
        return nodes.clamp(max=self.num_nodes)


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


def sum_of_rows(table: Tensor, places: Tensor, owner: Tensor, offsets: Tensor) -> Tensor:
    """For each node of `tokens_of`, the sum [n, D] of the rows `places` [P] of `table`."""
    if not table.requires_grad:  # This is faster, but has no second derivative.
        return embedding_bag(places, table, offsets, mode="sum")
    rows = table.index_select(0, places)
    return rows.new_zeros(len(offsets), rows.size(1)).index_add(0, owner, rows)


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
    columns = with_columns_of(frame, role, table.columns)
    added = max(int(nodes.max()) + 2 - len(table.tokens), 0)
    tokens = pad(table.tokens.cpu(), (0, 0, 0, added), value=_NONE)

    old = tokens[nodes].long()
    parts = list(tokens_in(frame, role, columns))
    replaced = torch.from_numpy(np.array([number for number, _, _ in parts], dtype=np.int64))
    row, place = ((old != _NONE) & ~torch.isin(column_of(old), replaced)).nonzero().T
    keys = [(row << 32) | old[row, place]]
    keys += [torch.from_numpy((rows << 32) | new) for _, rows, new in parts]
    key = torch.cat(keys).unique()
    row = key >> 32
    place = rank_in_group(row)
    wider = max(int(place.max()) + 1 - tokens.size(1), 0) if len(place) else 0
    tokens = pad(tokens, (0, wider), value=_NONE).index_fill(0, nodes, _NONE)
    tokens[nodes[row], place] = (key & 0xFFFFFFFF).int()

    is_destination = pad(table.is_destination.cpu(), (0, added))
    if role == "destinations":
        is_destination = is_destination.index_fill(0, nodes, True)
    device = table.tokens.device
    return _Table(columns, tokens.to(device), is_destination.to(device))
