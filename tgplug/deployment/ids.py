"""From the ids that a caller passes, of any type, to the nodes of a deployment's id map."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import pandas as pd
import torch
from torch import Tensor

from tgplug.errors import DataError, SettingError
from tgplug.io.id_map import ROLES, IdMap, Role, composed, fingerprint
from tgplug.storage import section
from tgplug.storage.store import Checkpoint

Ids = str | int | Iterable[str | int]
OTHER_ROLE: dict[Role, Role] = {"source": "destination", "destination": "source"}
FORGOTTEN = "forgotten"
"""The note with the fingerprints of forgotten ids. There it outlasts damage to the tensors."""


class HasIds(Protocol):
    @property
    def ids(self) -> IdMap | None: ...

    @ids.setter
    def ids(self, ids: IdMap) -> None: ...


def ids_of(state: HasIds) -> IdMap:
    assert state.ids is not None
    return state.ids


def as_names(given: Any, what: str) -> list[str]:
    """One id or many as text, as the reader spells them: pandas turns 7 into 7.0 beside a gap."""
    if isinstance(given, pd.DataFrame):
        raise SettingError(f"{what} must be a list of ids, not a table. Pass one of its columns.")
    listed = given.tolist() if hasattr(given, "tolist") else given
    names = []
    for name in listed if is_many(listed) else [listed]:
        if is_many(name) or pd.isna(name):
            raise DataError(f"{what} must hold ids, but holds {name!r}.")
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


def by_role(sources: Ids, destinations: Ids) -> dict[Role, list[str]]:
    """Whom to forget."""
    names = as_names(sources, "sources"), as_names(destinations, "destinations")
    if not any(names):
        raise SettingError(
            "Name whom to forget, with sources= (--source) or destinations= (--destination)."
        )
    return dict(zip(ROLES, names, strict=True))


def nodes_among(ids: IdMap, names: Mapping[Role, list[str]]) -> Tensor:
    """The nodes of those `names` that are in the map."""
    nodes = torch.cat([ids.encode(some, role, allow_unknown=True) for role, some in names.items()])
    return nodes[nodes < len(ids)]


def without_zeros(ids: IdMap, names: Mapping[Role, list[str]]) -> set[str]:
    """The fingerprints of `names` as a spreadsheet saves them, unless those are other ids."""
    numbers = ((name, role) for role, some in names.items() for name in some if name.isdecimal())
    short = ((name.lstrip("0") or "0", role) for name, role in numbers)
    return {fingerprint(name, role) for name, role in short if name not in ids.numbers(role)}


def require_known(versions: Iterable[Checkpoint], names: Mapping[Role, list[str]]) -> None:
    """Raise for an id that none of the `versions` holds or has forgotten, such as a typo."""
    unknown = dict(names)
    for meta, tensors in versions:
        forgotten = meta["notes"].get(FORGOTTEN, ())
        ids = IdMap.from_tensors(section("ids", tensors)).barring(forgotten)
        for role, some in unknown.items():
            strangers = (name for name in some if composed(name) not in ids.numbers(role))
            unknown[role] = [name for name in strangers if not ids.bars([name], role)[0]]
        if not any(unknown.values()):
            return
    for role, some in unknown.items():
        known(ids, some, role)


def is_many(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return False
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
