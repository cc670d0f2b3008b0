"""From the ids that a caller passes, of any type, to the nodes of a deployment's id map."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import pandas as pd
import torch
from torch import Tensor

from tgplug.errors import DataError, SettingError
from tgplug.io.id_map import OTHER_ROLE, IdMap, Role, composed, fingerprint

Ids = str | int | Iterable[str | int]


class Deployed(Protocol):
    notes: dict[str, Any]
    ids: Any

    def forget(self, nodes: Tensor, /) -> object: ...

    def _to_state(self) -> tuple[dict[str, Any], dict[str, Tensor]]: ...


def ids_of(state: Deployed) -> IdMap:
    assert isinstance(state.ids, IdMap)
    return state.ids


def as_names(given: Any, what: str) -> list[str]:
    """One id or many as text, as the reader spells them: pandas turns 7 into 7.0 beside a gap."""
    if isinstance(given, pd.DataFrame):
        raise SettingError(f"{what} must be a list of ids, not a table. Pass one of its columns.")
    listed = given.tolist() if hasattr(given, "tolist") else given
    names = []
    for name in listed if is_many(listed) else [listed]:
        if is_many(name) or pd.isna(name) or re.search("[\ud800-\udfff]", str(name)):
            raise DataError(f"{what} must hold ids, as numbers or UTF-8, but holds {name!r}.")
        names.append(str(int(name) if isinstance(name, float) and name.is_integer() else name))
    return names


def known(ids: IdMap, given: Ids, role: Role = "destination") -> Tensor:
    """The nodes of ids that must all be in the map."""
    names = as_names(given, f"{role}s")
    nodes = ids.encode(names, role, allow_unknown=True)
    for place in (nodes == len(ids)).nonzero().flatten()[:1].tolist():
        other = OTHER_ROLE[role]
        if int(ids.encode(names[place], other, allow_unknown=True)) < len(ids):
            cure = f"There is a {other} with that id, so ask for it in that role."
        else:
            cure = "Ids are text, so write it exactly as the events do."
        raise DataError(f"There is no {role} {names[place]!r}. {cure}")
    return nodes


class Subjects:
    """Whom to forget. They go by name, since a new fit numbers the nodes anew."""

    def __init__(self, sources: Ids, destinations: Ids) -> None:
        given: dict[Role, Ids] = {"source": sources, "destination": destinations}
        self.named = [
            (composed(name), role) for role in given for name in as_names(given[role], f"{role}s")
        ]
        if not self.named:
            raise SettingError(
                "Name whom to forget, with sources= (--source) or destinations= (--destination)."
            )

    def require_known(self, maps: Sequence[IdMap]) -> None:
        """Raise for an id that none of the `maps` holds or has forgotten, such as a typo."""
        for name, role in self.named:
            if not any(name in ids.numbers(role) or ids.bars([name], role)[0] for ids in maps):
                known(maps[-1], name, role)

    def are_gone_from(self, ids: IdMap) -> bool:
        return not len(self.nodes(ids)) and self.barred_from(ids).barred == ids.barred

    def nodes(self, ids: IdMap) -> Tensor:
        found = (ids.numbers(role).get(name) for name, role in self.named)
        return torch.tensor([node for node in found if node is not None], dtype=torch.long)

    def barred_from(self, ids: IdMap) -> IdMap:
        """Also as a spreadsheet saves them, without leading zeros, unless those are other ids."""
        short = ((name.lstrip("0") or "0", role) for name, role in self.named if name.isdecimal())
        free = [(name, role) for name, role in short if name not in ids.numbers(role)]
        return ids.barring(fingerprint(name, role) for name, role in self.named + free)


def is_many(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return False
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
