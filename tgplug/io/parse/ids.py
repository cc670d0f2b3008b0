"""Columns of ids: their spelling, cells that are not one id, and the numbers of their nodes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tgplug.io.id_map import ROLES, IdMap, composed, folded
from tgplug.io.parse import cells
from tgplug.io.parse.table import Block, require_within

# Like 1.23457E+18, which may stand for several ids.
ROUNDED_ID = r"^\d([.,]\d+)?[eE]\+\d\d$"
_GROUPED_ID = r"^[1-9]\d{0,2}([,.'’\pZ]\d{3})+$"
_PLACEHOLDER = re.compile(
    r"-1|\W?(unknown|undefined|deleted|guest|anon|anonymous|unregistered|not.set|walk.?in)"
    r"([ _-]?(user|customer))?\W?"
)
_ZEROS_OR_NINES = re.compile(r"[0-]+|-?9+")
# A printed list, a printed object, or two addresses.
_SURELY_SEVERAL = r"""^\[(['"{].*|.*,.*)\]$|^\{.*[:,].*\}$|\w@[^ ,;]+[,;].*\w@"""
_SMALL_NUMBER = re.compile(r"0|[1-9][0-9]{0,2}")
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

    def __getitem__(self, rows: np.ndarray) -> "IdColumn":
        return IdColumn(self.names, self.codes[rows])

    def suspects(self, *, are_customers: bool) -> Iterator[tuple[str, int, str]]:
        """Ids that may stand for "unknown", their rows, and the sign: "word", "lead" or "share"."""
        total = len(self.codes)
        counts = np.bincount(self.codes, minlength=2)
        second, most = np.partition(counts, -2)[-2:]
        many = np.flatnonzero((counts >= max(most, 2)) | (counts > max(total / 100, 2)))
        for name, count in zip(self.names.take(many).to_pylist(), counts[many], strict=True):
            is_filler = _ZEROS_OR_NINES.fullmatch(name) and second
            is_a_crowd = are_customers and len(counts) > 10 and count >= max(total / 4, 100)
            if name.lower() in cells.MISSING or _PLACEHOLDER.fullmatch(name.lower()):
                yield name, count, "word"
            elif count > 10 * second and (is_filler or is_a_crowd):
                yield name, count, "lead"
            elif count > max(total / 2, 2) and (is_filler or len(counts) > 10):
                yield name, count, "share"


def several_in_one(names: pa.Array) -> str | None:
    """A name that is a list or an object. The parts of "Lee, Ann", unlike a list's, stay put."""
    found = names.filter(cells.matches(names, r"[,;|].|^[\[{]"))[:1000]
    for name in found.filter(cells.matches(found, _SURELY_SEVERAL))[:1]:
        return str(name)
    found = found.filter(~cells.matches(found, _GROUPED_ID))
    lists = pc.split_pattern_regex(found, r" *[,;|] *")
    alone = set(names.filter(pc.is_in(names, lists.flatten())).to_pylist())
    split = [parts for parts in lists.to_pylist() if len(parts) > 1]
    free = alone | ({parts[0] for parts in split} & {p for parts in split for p in parts[1:]})
    likely = [parts for parts in split if free.intersection(parts[:1]) and parts[-1] in free]
    return ", ".join(likely[0]) if 3 * len(likely) > len(split) else None


def one_id_a_row(block: Block, column: int, *, split: bool) -> Block:
    """`block` with a row for each id of a list in `column`; with `split`, also of one in text."""
    values = block.columns[column]
    if cells.is_list(values) and not pa.types.is_nested(values.type.value_type):
        text = cells.as_text(pc.binary_join(values.cast(pa.list_(pa.string())), "\x1f"))
        lists = pc.split_pattern(text, "\x1f")
    elif split:
        text = pc.utf8_trim(cells.as_text(values), "[]{},;|'\" ")
        lists = pc.split_pattern_regex(text, r"""['" ]*[,;|]['" ]*""")
    else:
        return block
    rows = pc.list_parent_indices(lists)
    columns = [other.take(rows) for other in block.columns]
    columns[column] = lists.flatten()
    return replace(block, columns=columns, lines=np.asarray(block.lines, int)[rows.to_numpy()])


def tidy_ids(names: pa.Array, earlier: IdMap | None) -> pa.Array:
    """`names` without the differences between ids that saving a file makes."""
    require_within("bytes in an id", pc.max(pc.binary_length(names)).as_py() or 0)
    accented = pc.invert(pc.string_is_ascii(names))
    given = names.filter(accented).to_pylist()
    odd = {name: usual for name in given if (usual := composed(name)) != name}
    for role in ROLES:
        if earlier and odd:  # It may hold or bar an id with its no-break space, which then stays.
            is_held = earlier.extended(pa.array(list(odd)), role)[1] < len(earlier)
            odd = dict(compress(odd.items(), ~(is_held | earlier.bars(odd, role))))
    respelled = pa.array([odd.get(name, name) for name in given], names.type)
    names = pc.replace_with_mask(names, accented, respelled)
    # A spreadsheet may have written the earlier id 1001 as "1,001".
    if earlier and (grouped := cells.matches(names, _GROUPED_ID)).any():
        digits = pc.replace_substring_regex(names.filter(grouped), r"\D", "")
        if earlier.holds_any(digits) and not earlier.holds_any(names.filter(grouped)):
            return pc.replace_with_mask(names, pa.array(grouped), digits)
    # A column that is all "7.0", "12.0" and so on held whole numbers before it was saved.
    if cells.matches(names, r"^(\d+\.0)?$").all() and not (earlier and earlier.holds_any(names)):
        return pc.utf8_slice_codeunits(names, 0, -2)
    return names


def number_nodes(
    ids: IdMap, sources: IdColumn, destinations: IdColumn
) -> tuple[IdMap, np.ndarray, np.ndarray]:
    """Extend `ids` in order of first appearance; in a bipartite map, by the sources first."""
    if ids.bipartite:
        (src, first_src), (dst, first_dst) = map(pd.factorize, (sources.codes, destinations.codes))
        ids, source_numbers = ids.extended(sources.names.take(first_src), "source")
        ids, numbers = ids.extended(destinations.names.take(first_dst), "destination")
        return ids, source_numbers[src], numbers[dst]
    both = IdColumn.of(sources.names, destinations.names)
    pairs = both.codes[sources.codes], both.codes[len(sources.names) + destinations.codes]
    ranks, firsts = pd.factorize(np.stack(pairs, axis=1).ravel())
    ids, numbers = ids.extended(both.names.take(firsts), "source")
    return ids, numbers[ranks[0::2]], numbers[ranks[1::2]]


def number_types(kinds: IdColumn, known: list[str]) -> tuple[list[str], np.ndarray]:
    """The `known` names of types followed by the new ones, and the number of each row's type."""
    codes, firsts = pd.factorize(kinds.codes)
    given = kinds.names.take(firsts).to_pylist()
    spellings = {folded(name): name for name in reversed(known + given)}
    names = list(dict.fromkeys(spellings[folded(name)] for name in known + given))
    require_within("types", len(names))
    if all(map(_SMALL_NUMBER.fullmatch, names)):  # These keep their numbers.
        names = list(map(str, range(max(map(int, names), default=-1) + 1)))
    return names, pd.Index(map(folded, names)).get_indexer(list(map(folded, given)))[codes]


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
