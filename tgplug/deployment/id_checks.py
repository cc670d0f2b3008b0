"""Refuses a later table whose ids cannot mean what they say."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tgplug.errors import DataError
from tgplug.io.id_map import OTHER_ROLE, ROLES, IdMap, Role

Ends = dict[Role, np.ndarray]
"""The node [E] of each event, by role."""

_AS_WRITTEN = "If the table is right, pass as_written=True (--as-written)."
_RECURRING_NODES = 5
_COINCIDENCES = 2


def keep_to_their_sides(ends: Ends) -> bool:
    """Whether no node occurs at both ends, although enough of them recur to have done so."""
    sent, received = _counts(ends, 0).values()
    recurring = min((sent > 1).sum(), (received > 1).sum())
    return bool(recurring >= _RECURRING_NODES and not (sent * received).any())


def refuse_swap(ids: IdMap, table: Ends, past: Ends) -> None:
    """Raise if each column's ids are at home in the other. Among one kind of node, anything is."""
    if not (ids.bipartite or keep_to_their_sides(past)):
        return
    counts = _counts(past, len(ids) + 1)
    verdicts = []
    # Rows may also be swapped among right ones, as when two stores' files are joined.
    strange = np.full(len(table["source"]), ids.bipartite)
    for role, other in OTHER_ROLE.items():
        nodes, of_row = np.unique(table[role], return_inverse=True)
        namesakes = ids.extended(ids.names(nodes), other)[1].clip(max=len(ids))
        here = counts[role][nodes]
        there = counts[other][namesakes]
        wins = int((there > here).sum())
        losses = int((there < here).sum())
        # User 7 and item 7 may both exist, and then only many such pairs of counts can tell.
        is_clear = not here.any() or wins - losses > 3 * np.sqrt(wins + losses)
        verdicts.append(is_clear and 2 * wins > len(nodes))
        strange &= (there > 0)[of_row] & (not (here * there).any())
    if all(verdicts) or strange.sum() > _COINCIDENCES:
        source = ids.decode([table["source"][strange.argmax()]])[0]
        raise DataError(
            f"The ends look swapped: sources of the table, such as {source!r}, are known as "
            "destinations, and their destinations as sources. Name the columns with src= (--src) "
            f"and dst= (--dst). {_AS_WRITTEN}"
        )


def refuse_other_spelling(ids: IdMap, table: Ends, known: int) -> None:
    """Raise if new ids are among the first `known` but for leading zeros, which one side lost."""
    for role in ROLES:
        nodes = np.unique(table[role])
        old = ids.nodes(role)
        given = ids.names(nodes)
        new = given.filter(nodes >= known)
        new = new.filter(pc.ascii_is_decimal(new))
        if not len(new):
            continue
        earlier = ids.names(old[old < known])
        twins = pc.index_in(pc.ascii_ltrim(new, "0"), pc.ascii_ltrim(earlier, "0"))
        if len(found := twins.drop_null()) and _has_zeros(given) != _has_zeros(earlier):
            raise DataError(
                f"The {role} {new.filter(twins.is_valid())[0].as_py()!r} is new, but "
                f"{earlier[found[0].as_py()].as_py()!r} is known, so leading zeros were lost on "
                f"the way. Export the ids as they were written before. {_AS_WRITTEN}"
            )


def refuse_change_of_sides(ids: IdMap, table: Ends, past: Ends) -> None:
    """Raise if numbers that were only guessed to be shared by both ends first meet."""
    if not keep_to_their_sides(past):
        return
    for role, other in OTHER_ROLE.items():
        names = ids.decode(np.intersect1d(table[role], np.append(past[other], table[other])))
        for name in filter(str.isdecimal, names):
            raise DataError(
                f"{name!r} is the first id to occur as a source and as a destination. If that is "
                "one node, pass bipartite=False (--no-bipartite). If they are two kinds, such as "
                "users and items, fit again with bipartite=True (--bipartite)."
            )


def _counts(ends: Ends, size: int) -> Ends:
    size = max(size, *(int(nodes.max(initial=0)) + 1 for nodes in ends.values()))
    return {role: np.bincount(nodes, minlength=size) for role, nodes in ends.items()}


def _has_zeros(names: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(names, r"^0\d+$")).as_py())
