"""The two-way map between a user's own ids and dense node numbers."""

import unicodedata
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from tgplug._common import require_choice
from tgplug.errors import DataError

Role = Literal["source", "destination"]


class IdMap:
    """The user's ids, as text, and the node numbers `0 .. len(ids) - 1` that stand for them.

    In a bipartite map, sources and destinations are separate id spaces, so user "7" and item "7"
    are two nodes. A map never changes: reading more events gives an extended copy.
    """

    def __init__(self, *, bipartite: bool = False) -> None:
        self._bipartite = bipartite
        self._names = pa.array([], pa.large_string())
        self._in_destination_space = np.zeros(0, dtype=bool)
        self._lookups: dict[bool, dict[str, int]] = {}

    @property
    def bipartite(self) -> bool:
        """Whether sources and destinations are separate id spaces."""
        return self._bipartite

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"IdMap({len(self)} ids, bipartite={self.bipartite})"

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, IdMap)
            and self.bipartite == other.bipartite
            and self._names.equals(other._names)
            and np.array_equal(self._in_destination_space, other._in_destination_space)
        )

    def encode(self, names: Iterable[str | int] | str, role: Role = "source") -> Tensor:
        """The node numbers of `names`. `role` matters only in a bipartite map."""
        require_choice("role", role, ("source", "destination"))
        space = self._space(role)
        if space not in self._lookups:
            nodes = self._nodes(role)
            known = self._names.take(nodes).to_pylist()
            self._lookups[space] = dict(zip(map(composed, known), nodes.tolist(), strict=True))
        listed = names.tolist() if hasattr(names, "tolist") else names
        listed = [listed] if isinstance(listed, str | int) else listed
        try:
            numbers = [self._lookups[space][composed(name)] for name in listed]
        except KeyError as error:
            raise DataError(
                f"The {role} id {error.args[0]!r} is not in the data. Ids are text, so write it "
                "exactly as it is written there."
            ) from None
        return torch.tensor(numbers, dtype=torch.long)

    def decode(self, nodes: Tensor | Iterable[int]) -> list[str]:
        """The user's ids of the node numbers `nodes`, as one flat list."""
        given = nodes if isinstance(nodes, Tensor) else torch.as_tensor(list(nodes))
        numbers = given.detach().cpu().reshape(-1).numpy()
        wrong = (numbers < 0) | (numbers >= len(self)) | (numbers % 1 != 0)
        if wrong.any():
            raise DataError(
                f"Node {numbers[wrong][0]} has no id: this map numbers its nodes from 0 to "
                f"{len(self) - 1}. Use the map that came with these events."
            )
        names: list[str] = self._names.take(numbers.astype(np.int64)).to_pylist()
        return names

    def to_tensors(self) -> dict[str, Tensor]:
        """The map as plain tensors, for a safetensors file."""
        lengths = pc.binary_length(self._names).to_numpy()
        text = "".join(self._names.to_pylist()).encode()
        return {
            "bipartite": torch.tensor(self.bipartite),
            "text": torch.from_numpy(np.frombuffer(text, dtype=np.uint8).copy()),
            "lengths": torch.tensor(lengths, dtype=torch.long),
            "in_destination_space": torch.tensor(self._in_destination_space),
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "IdMap":
        """The inverse of `to_tensors`."""
        try:
            ids = cls(bipartite=bool(tensors["bipartite"]))
            offsets = np.concatenate([[0], tensors["lengths"].cpu().numpy().cumsum()])
            buffers = offsets.astype(np.int64).tobytes(), tensors["text"].cpu().numpy().tobytes()
            ids._in_destination_space = tensors["in_destination_space"].cpu().numpy().astype(bool)
            count = len(ids._in_destination_space)
            ids._names = pa.LargeStringArray.from_buffers(count, *map(pa.py_buffer, buffers))
            ids._names.validate(full=True)
        except (KeyError, pa.ArrowException) as error:
            raise DataError(
                f"These tensors are not an id map ({error}). Pass what to_tensors() returned."
            ) from error
        return ids

    def _space(self, role: Role) -> bool:
        return self.bipartite and role == "destination"

    def _nodes(self, role: Role) -> np.ndarray:
        return np.flatnonzero(self._in_destination_space == self._space(role))

    def _holds_any(self, names: pa.Array) -> bool:
        return bool(pc.any(pc.is_in(self._names, names.cast(pa.large_string()))).as_py())

    def _extended(self, names: pa.Array, role: Role) -> tuple["IdMap", np.ndarray]:
        """A copy that also holds the distinct `names`, and their node numbers."""
        names = names.cast(pa.large_string())
        known = self._nodes(role)
        numbers = np.full(len(names), -1)
        if len(known):
            # The new names are the ones hashed, since a daily file is far smaller than the map.
            places = pc.index_in(self._names.take(known), names).fill_null(-1).to_numpy()
            numbers[places[places >= 0]] = known[places >= 0]
        new = np.flatnonzero(numbers < 0)
        numbers[new] = len(self) + np.arange(len(new))
        grown = IdMap(bipartite=self.bipartite)
        grown._names = pa.concat_arrays([self._names, names.take(new) if len(known) else names])
        spaces = np.full(len(new), self._space(role))
        grown._in_destination_space = np.concatenate([self._in_destination_space, spaces])
        return grown, numbers


def map_of(sources: pa.Array, destinations: pa.Array | None = None) -> IdMap:
    """The map that numbers these distinct ids in order; with `destinations`, a bipartite one."""
    ids, _ = IdMap(bipartite=destinations is not None)._extended(sources, "source")
    return ids if destinations is None else ids._extended(destinations, "destination")[0]


def composed(name: object) -> str:
    """One spelling for "é", which some systems save as an "e" and an accent."""
    return unicodedata.normalize("NFC", str(name))
