"""A data set for link prediction."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug._common import require_choice
from tgplug.io.id_map import IdMap

Affinities = tuple[int, Tensor, Tensor]
"""A time, some nodes `[n]`, and from then on their affinities `[n, C]` for nodes `0 .. C - 1`."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LinkDataset:
    """Events with their ids and, for a TGB data set, the official splits and negatives.

    Attributes:
        name: What tables call it.
        events: `src`, `dst`, `t` and perhaps `msg` and `edge_type`, in time order.
        ids: The map between node numbers and the data's own ids.
        x: `[N, F]` node features, if there are any.
        node_type: `[N]` the type of each node, in a `thgl-` set.
        train_mask: `[E]` the official training events, if there is an official split.
        val_mask: `[E]` the official validation events.
        test_mask: `[E]` the official test events.
        read_options: Options of `read_events` that read a later file like the one this came from.

    Example:
        >>> import pandas as pd
        >>> from tgplug.io import read_events
        >>> events, ids = read_events(pd.DataFrame({"user": ["ann"], "item": ["mug"], "time": [1]}))
        >>> LinkDataset(name="shop", events=events, ids=ids)
        LinkDataset('shop', events=1, nodes=2, bipartite=True)
    """

    name: str
    events: TemporalData
    ids: IdMap
    x: Tensor | None = None
    node_type: Tensor | None = None
    train_mask: Tensor | None = None
    val_mask: Tensor | None = None
    test_mask: Tensor | None = None
    read_options: dict[str, Any] = field(default_factory=dict)
    _read_negatives: Callable[[str], Sequence[Tensor]] | None = None
    _read_affinities: Callable[[str], Iterator[Affinities]] | None = None

    def negatives(self, split: str) -> Sequence[Tensor] | None:
        """The official negative destinations of each event of a split. Each call reads the disk.

        Args:
            split: `"val"` or `"test"`.

        Returns:
            One int64 tensor for each event, in order and of any length; None if there are none.

        Raises:
            DataError: The file of negatives is missing, or belongs to other events.
        """
        require_choice("split", split, ("val", "test"))
        return self._read_negatives(split) if self._read_negatives else None

    def affinities(self, split: str) -> Iterator[Affinities] | None:
        """The labels of a `tgbn-` set.

        Args:
            split: `"train"`, `"val"` or `"test"`.

        Returns:
            `(t, nodes, y)` for each label time in order, where `y` `[n, C]` holds the affinities of
            `nodes` `[n]` for the nodes `0 .. C - 1`. None if the data set has no such labels.
        """
        require_choice("split", split, ("train", "val", "test"))
        return self._read_affinities(split) if self._read_affinities else None

    def __repr__(self) -> str:
        return (
            f"LinkDataset({self.name!r}, events={len(self.events.t)}, nodes={len(self.ids)}, "
            f"bipartite={self.ids.bipartite})"
        )
