"""From two columns of ids to node numbers."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tgplug.io.id_map import IdMap, composed
from tgplug.io.parse import cells

_PLACEHOLDERS = cells.MISSING | {"-1", "unknown", "anonymous", "guest", "[deleted]", "undefined"}
_EVENTS_TO_JUDGE = 200_000


@dataclass(frozen=True)
class IdColumn:
    """Row `r` has the id `names[codes[r]]`. The names are distinct; some may have no row."""

    names: pa.Array
    codes: np.ndarray

    @classmethod
    def of(cls, *parts: pa.Array) -> "IdColumn":
        coded = pa.chunked_array(part.cast(pa.large_string()) for part in parts).dictionary_encode()
        whole = coded.combine_chunks()
        return cls(whole.dictionary, whole.indices.to_numpy())

    def tidied(self, earlier: IdMap | None) -> "IdColumn":
        """The column without the differences between ids that saving a file makes."""
        names = tidy_ids(self.names, earlier)
        if names.equals(self.names):
            return self
        merged = IdColumn.of(names)
        return IdColumn(merged.names, merged.codes[self.codes])

    def rows_like(self, pattern: str) -> np.ndarray:
        """The positions of the rows whose id matches a regular expression."""
        matches = np.asarray(pc.match_substring_regex(self.names, pattern))
        return np.flatnonzero(matches[self.codes]) if matches.any() else np.arange(0)

    def placeholder(self) -> tuple[str, int] | None:
        """The commonest id and its number of rows, if it seems to stand for "unknown"."""
        counts = np.bincount(self.codes, minlength=1)
        if (count := int(counts.max())) < 2:
            return None
        name, share = self.names[counts.argmax()].as_py(), count / len(self.codes)
        odd = len(counts) > 10 or (count > 2 and len(counts) > 1 and set(name) in ({"0"}, {"9"}))
        return (name, count) if name.lower() in _PLACEHOLDERS or (odd and share > 0.5) else None


def tidy_ids(names: pa.Array, earlier: IdMap | None) -> pa.Array:
    names = pc.utf8_trim_whitespace(names)
    accented = pc.invert(pc.string_is_ascii(names))
    if pc.any(accented).as_py():
        respelled = pa.array(map(composed, names.filter(accented).to_pylist()), names.type)
        names = pc.replace_with_mask(names, accented, respelled)
    # A column that is all "7.0", "12.0" and so on held whole numbers before it was saved.
    floats = (pc.match_substring_regex(part, r"^(\d+\.0)?$") for part in (names[:100], names))
    if all(pc.all(part).as_py() for part in floats) and not (earlier and earlier._holds_any(names)):
        return pc.utf8_slice_codeunits(names, 0, -2)
    return names


def number_nodes(
    ids: IdMap, sources: IdColumn, destinations: IdColumn
) -> tuple[IdMap, np.ndarray, np.ndarray]:
    """Extend `ids` in order of first appearance; in a bipartite map, by the sources first."""
    if ids.bipartite:
        (src, first_src), (dst, first_dst) = map(pd.factorize, (sources.codes, destinations.codes))
        ids, source_numbers = ids._extended(sources.names.take(first_src), "source")
        ids, numbers = ids._extended(destinations.names.take(first_dst), "destination")
        return ids, source_numbers[src], numbers[dst]
    both = IdColumn.of(sources.names, destinations.names)
    pairs = both.codes[sources.codes], both.codes[len(sources.names) + destinations.codes]
    ranks, firsts = pd.factorize(np.stack(pairs, axis=1).ravel())
    ids, numbers = ids._extended(both.names.take(firsts), "source")
    return ids, numbers[ranks[0::2]], numbers[ranks[1::2]]


def may_be_two_kinds(ids: IdMap, src: np.ndarray, dst: np.ndarray) -> bool:
    """Whether the ids that both ends have could be user 7 and item 7, equal by accident.

    Among nodes of one kind, pairs are returned more often than chance has it, or nodes avoid
    themselves.
    """
    shared = np.flatnonzero(np.isin(np.arange(len(ids)), src) & np.isin(np.arange(len(ids)), dst))
    if not any(map(str.isdecimal, ids.decode(shared[:100]))):
        return False
    src, dst = np.divmod(pd.unique((src * len(ids) + dst)[:_EVENTS_TO_JUDGE]), len(ids))

    def loops_and_returns(dst: np.ndarray) -> tuple[int, int]:
        returned = np.isin(dst * len(ids) + src, src * len(ids) + dst) & (src != dst)
        return int((src == dst).sum()), int(returned.sum())

    loops, returns = loops_and_returns(dst)
    chance_loops, chance_returns = loops_and_returns(np.random.default_rng(0).permutation(dst))
    return returns < 2 * chance_returns + 20 and (loops > 0 or chance_loops < 10)
