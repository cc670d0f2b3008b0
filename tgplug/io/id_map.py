"""The two-way map between a user's own ids and dense node numbers."""

import copy
import hashlib
import json
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from tgplug._common import require_choice
from tgplug.errors import DataError

Role = Literal["source", "destination"]
ROLES: tuple[Role, Role] = ("source", "destination")
OTHER_ROLE: dict[Role, Role] = {"source": "destination", "destination": "source"}
# No table can hold an empty id.
_ERASED = pa.scalar("", pa.large_string())
_FEW = 128  # Arrow takes longer to start than to look up so many one by one.
_UNSEEN = str.maketrans("\u00a0\u2007\u202f", "   ", "\u00ad\u200b\u200e\u200f\u2060\ufeff")


class IdMap:
    """The user's ids, as text, and the node numbers `0 .. len(ids) - 1` that stand for them.

    In a bipartite map, sources and destinations are separate id spaces, so user "7" and item "7"
    are two nodes. A map never changes: reading more events gives an extended copy. It also
    remembers the names of the feature columns, so that later tables give the same `msg`.

    Args:
        bipartite: Whether sources and destinations are separate id spaces. A new map is empty;
            `read_events` returns a filled one.

    Example:
        >>> import pandas as pd
        >>> from tgplug.io import read_events
        >>> _, ids = read_events(pd.DataFrame({"user": ["7"], "item": ["7"], "time": [1]}))
        >>> ids.encode(["7"]), ids.encode(["7"], role="destination"), ids.decode([1])
        (tensor([0]), tensor([1]), ['7'])
    """

    def __init__(self, *, bipartite: bool = False) -> None:
        self.bipartite = bipartite
        """Whether sources and destinations are separate id spaces."""
        self._names = pa.array([], pa.large_string())
        self._in_destination_space = np.zeros(0, dtype=bool)
        self._hashes = np.zeros(0, dtype=np.int32)  # Of the first names, as far as it has come.
        self._lookups: dict[bool, _Numbers] = {}
        self.feature_columns: list[str] | None = None
        """The names of the feature columns that the map was first read with, if it knows them."""
        self.barred: frozenset[str] = frozenset()
        """The fingerprints of the ids whose rows the readers leave out. See `barring`."""
        self.edge_types: list[str] = []
        """The names of the events' types. A name's place is its number in `events.edge_type`."""
        self.edge_type_column: str | int | None = None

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

    def encode(
        self,
        names: Iterable[str | int] | str,
        role: Role = "source",
        *,
        allow_unknown: bool = False,
    ) -> Tensor:
        """The node numbers of `names`.

        Args:
            names: Your ids.
            role: Whether they are sources or destinations. It matters only in a bipartite map.
            allow_unknown: Give every unknown id the number `len(ids)`, which `recommend`, `score`
                and `embed` treat as a node without history. It is not for events to learn from.

        Returns:
            `[n]` int64 node numbers.

        Raises:
            DataError: An id is unknown.
        """
        require_choice("role", role, ROLES)
        lookup = self.numbers(role)
        listed = names.tolist() if hasattr(names, "tolist") else names
        texts = list(map(composed, [listed] if isinstance(listed, str | int) else listed))
        if not allow_unknown:
            for text in texts:
                if text not in lookup:
                    raise self._unknown(text, role)
        stranger = len(self)
        return torch.tensor([lookup.get(text, stranger) for text in texts], dtype=torch.long)

    def decode(self, nodes: Tensor | Iterable[Any]) -> list[Any]:
        """The user's ids of the node numbers `nodes`, in lists nested as `nodes` is.

        The -1 with which `recommend` pads a short row becomes `None`.

        Raises:
            DataError: A node is not in the map.
        """
        given = nodes.numpy(force=True) if isinstance(nodes, Tensor) else nodes
        numbers = np.atleast_1d(given if isinstance(given, np.ndarray) else list(given))
        if numbers.dtype.kind not in "iuf":
            raise DataError("decode takes node numbers. For the other way, use encode.")
        wrong = (numbers < -1) | (numbers >= len(self)) | (numbers % 1 != 0)
        if wrong.any():
            raise DataError(
                f"Node {numbers[wrong][0]} has no id: this map numbers its nodes from 0 to "
                f"{len(self) - 1}. Use the map that came with these events."
            )
        flat = numbers.astype(np.int64).ravel()
        if numbers.ndim == 1 and len(flat) < _FEW:
            return [(node >= 0 and self._names[node].as_py()) or None for node in flat.tolist()]
        names = self._names.take(pa.array(flat, mask=flat < 0)).to_numpy(zero_copy_only=False)
        names[names == ""] = None
        nested: list[Any] = names.reshape(numbers.shape).tolist()
        return nested

    def edge_type(self, name: str | int) -> int:
        """The number of a type of event. An unknown `name` raises a `DataError`."""
        if folded(name) not in (names := list(map(folded, self.edge_types))):
            known = ", ".join(map(repr, self.edge_types[:20])) or "none: see --edge-type COLUMN"
            raise DataError(f"There is no edge type {name!r}. The events' types are {known}.")
        return names.index(folded(name))

    def nodes(self, role: Role) -> np.ndarray:
        """The numbers of all sources or of all destinations; if they share their ids, of both."""
        return np.flatnonzero(self._in_destination_space == self._space(role))

    def numbers(self, role: Role) -> Mapping[str, int]:
        """The node number of each id that `role` has."""
        space = self._space(role)
        if space not in self._lookups:
            self._lookups[space] = _Numbers(self._names, self._hashed(), self.nodes(role))
        return self._lookups[space]

    def names(self, nodes: np.ndarray) -> pa.Array:
        """As `decode`, for very many. An erased id is empty."""
        return self._names.take(nodes)

    def holds_any(self, names: pa.Array) -> bool:
        """Whether one of `names` is an id, in either role."""
        return bool(pc.any(pc.is_in(self._names, names.cast(pa.large_string()))).as_py())

    def extended(self, names: pa.Array, role: Role) -> tuple["IdMap", np.ndarray]:
        """A copy that also holds the distinct `names`, and their node numbers."""
        names = names.cast(pa.large_string())
        known = self.nodes(role)
        numbers = np.full(len(names), -1)
        if len(known):
            # The new names are the ones hashed, since a daily file is far smaller than the map.
            places = pc.index_in(self._names.take(known), names).fill_null(-1).to_numpy()
            numbers[places[places >= 0]] = known[places >= 0]
        new = np.flatnonzero(numbers < 0)
        numbers[new] = len(self) + np.arange(len(new))
        listed = pa.concat_arrays([self._names, names.take(new) if len(known) else names])
        spaces = np.append(self._in_destination_space, np.full(len(new), self._space(role)))
        return self._with(_names=listed, _in_destination_space=spaces, _lookups={}), numbers

    def with_feature_columns(self, features: Sequence[str | int]) -> "IdMap":
        """The map with these feature columns, if they all have names and it has none yet."""
        names = [name for name in features if isinstance(name, str)]
        if self.feature_columns is not None or len(names) < len(features):
            return self
        return self._with(feature_columns=names)

    def with_edge_types(self, names: list[str], column: str | int) -> "IdMap":
        """The map with these names of types, which later tables have in `column` too."""
        return self._with(edge_types=names, edge_type_column=column)

    def without(self, nodes: Tensor | Iterable[int]) -> "IdMap":
        """A copy from which the ids of `nodes` are erased. All node numbers stay as they are.

        An erased id is unknown to `encode`, decodes as None, and is a new node if read again.

        Raises:
            DataError: A node is not in the map.
        """
        listed = nodes.tolist() if isinstance(nodes, Tensor) else list(nodes)
        self.decode(listed)
        erased = pa.array(np.isin(np.arange(len(self)), listed))
        names = pc.if_else(erased, _ERASED, self._names)
        return self._with(_names=names, _hashes=self._hashes[:0], _lookups={})

    def barring(self, fingerprints: Iterable[str]) -> "IdMap":
        """A copy that also bars the ids with these `fingerprints`."""
        return self._with(barred=self.barred.union(fingerprints))

    def bars(self, names: Iterable[str], role: Role) -> np.ndarray:
        """Which of `names` are barred in this `role`."""
        roles = (role,) if self.bipartite else ROLES
        found = (any(fingerprint(name, one) in self.barred for one in roles) for name in names)
        return np.fromiter(found, dtype=bool)

    def separated(self, destinations: np.ndarray) -> "IdMap":
        """A bipartite copy, in which these nodes are the destinations and all others sources."""
        spaces = np.isin(np.arange(len(self)), destinations)
        return self._with(bipartite=True, _in_destination_space=spaces, _lookups={})

    def check(self, events: Any) -> None:
        """Raise a `DataError` if `events.src` or `events.dst` cannot have come from this map."""
        src, dst = (end.detach().long().cpu().numpy().ravel() for end in (events.src, events.dst))
        cure = "Read them with `events, online.ids = read_events(file, ids=online.ids)`"
        for nodes in (src, dst):
            if len(beyond := nodes[(nodes < 0) | (nodes >= len(self))]):
                raise DataError(
                    f"The events have node {beyond[0]}, but the id map holds only {len(self)} ids, "
                    f"so it is not the map that came with them. {cure}, which keeps the new map."
                )
        if not self.bipartite:
            return
        for role, other, wrong in (
            ("source", "destination", src[self._in_destination_space[src]]),
            ("destination", "source", dst[~self._in_destination_space[dst]]),
        ):
            if len(wrong):
                raise DataError(
                    f"The events have node {wrong[0]} as a {role}, but in the id map it is the "
                    f"{other} {self.decode(wrong[:1])[0]!r}, so they were numbered without `ids=`. "
                    f"{cure}."
                )

    def to_tensors(self) -> dict[str, Tensor]:
        """The map as plain tensors, for a safetensors file."""
        lengths = pc.binary_length(self._names).to_numpy()
        whole = pa.LargeListArray.from_arrays([0, len(self)], self._names)
        tensors = {
            "bipartite": torch.tensor(self.bipartite),
            "text": _utf8(pc.binary_join(whole, _ERASED)[0].as_py()),
            "hashes": torch.tensor(self._hashed()),
            "lengths": torch.tensor(lengths, dtype=torch.long),
            "in_destination_space": torch.tensor(self._in_destination_space),
        }
        if self.feature_columns is not None:
            tensors["feature_columns"] = _utf8(json.dumps(self.feature_columns))
        if self.edge_types:
            tensors["edge_types"] = _utf8(json.dumps([self.edge_type_column, *self.edge_types]))
        if self.barred:
            tensors["barred"] = _utf8(" ".join(sorted(self.barred)))
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "IdMap":
        """The inverse of `to_tensors`."""
        try:
            ids = cls(bipartite=bool(tensors["bipartite"]))
            offsets = np.concatenate([[0], tensors["lengths"].cpu().numpy().cumsum()])
            buffers = offsets.astype(np.int64).tobytes(), _bytes(tensors["text"])
            ids._in_destination_space = tensors["in_destination_space"].cpu().numpy().astype(bool)
            count = len(ids._in_destination_space)
            ids._names = pa.LargeStringArray.from_buffers(count, *map(pa.py_buffer, buffers))
            ids._names.validate(full=True)
            if "hashes" in tensors:
                ids._hashes = tensors["hashes"].cpu().numpy().copy()
            if "feature_columns" in tensors:
                ids.feature_columns = json.loads(_bytes(tensors["feature_columns"]))
            if "edge_types" in tensors:
                ids.edge_type_column, *ids.edge_types = json.loads(_bytes(tensors["edge_types"]))
            if "barred" in tensors:
                ids.barred = frozenset(_bytes(tensors["barred"]).decode().split())
        except (KeyError, ValueError, pa.ArrowException) as error:
            raise DataError(
                f"These tensors are not an id map ({error}). Pass what to_tensors() returned."
            ) from error
        return ids

    def _with(self, **changes: Any) -> "IdMap":
        """A changed copy. A change of the names or their spaces must empty `_lookups`."""
        ids = copy.copy(self)
        vars(ids).update(changes)
        return ids

    def _hashed(self) -> np.ndarray:
        known = self._hashes
        if len(known) < len(self):
            added = map(_hash, map(composed, self._names[len(known) :].to_pylist()))
            self._hashes = np.append(known, np.fromiter(added, np.int32))
        return self._hashes

    def _space(self, role: Role) -> bool:
        return self.bipartite and role == "destination"

    def _unknown(self, name: str, role: Role) -> DataError:
        other = OTHER_ROLE[role]
        if name in self.numbers(other):
            cure = f'It is a {other} id: pass role="{other}".'
        else:
            cure = (
                "Ids are text, so write it exactly as it is written there. To rank for a "
                "newcomer, pass allow_unknown=True."
            )
        return DataError(f"The {role} id {name!r} is not in the data. {cure}")


class _Numbers(Mapping[str, int]):
    """Finds `nodes` by the `hashes` of their `names`. A dict of a million takes seconds to fill."""

    def __init__(self, names: pa.Array, hashes: np.ndarray, nodes: np.ndarray) -> None:
        self._names = names
        self._nodes = nodes[pc.binary_length(names).to_numpy()[nodes] > 0]
        self._keys = np.sort(hashes[self._nodes].astype(np.int64) << 32 | self._nodes)
        self._found: dict[str, int] = {}

    def __getitem__(self, name: str) -> int:
        if name not in self._found:
            key = _hash(name) << 32
            first, end = self._keys.searchsorted((key, key | 0xFFFFFFFF))
            for node in (self._keys[first:end] - key).tolist():
                if composed(self._names[node].as_py()) == name:
                    self._found[name] = node
        return self._found[name]

    def __iter__(self) -> Iterator[str]:
        return map(composed, self._names.take(self._nodes).to_pylist())

    def __len__(self) -> int:
        return len(self._nodes)


def _hash(name: str) -> int:
    """Checkpoints store it, for the `composed` ids."""
    return zlib.crc32(name.encode(errors="replace")) >> 1


def composed(name: object) -> str:
    """One spelling for "é", which some systems save as an "e" and an accent, and for spaces."""
    text = str(name)
    return text if text.isascii() else unicodedata.normalize("NFC", text.translate(_UNSEEN)).strip()


def folded(name: object) -> str:
    """One spelling for the name of a class or a type. "a" and "A" may be two grades."""
    text = unicodedata.normalize("NFKC", composed(name))
    return text.casefold().removesuffix(".") if len(text) > 2 else text


def fingerprint(name: str, role: Role) -> str:
    """Recognises an id that comes again. Only someone who guesses the id can tell which it is."""
    text = unicodedata.normalize("NFC", name)
    return hashlib.blake2b(text.encode(), digest_size=8, person=role.encode()).hexdigest()


def _utf8(text: str) -> Tensor:
    return torch.from_numpy(np.frombuffer(text.encode(), dtype=np.uint8).copy())


def _bytes(text: Tensor) -> bytes:
    return text.cpu().numpy().tobytes()
