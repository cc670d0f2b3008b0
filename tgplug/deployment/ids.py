"""From the ids that a caller passes, of any type, to the nodes of a deployment's id map."""

from collections.abc import Iterable
from typing import Any, Protocol

import pandas as pd
import torch
from torch import Tensor

from tgplug.errors import DataError, SettingError
from tgplug.io.id_map import IdMap, Role

Ids = str | int | Iterable[str | int]
OTHER_ROLE: dict[Role, Role] = {"source": "destination", "destination": "source"}


class HasIds(Protocol):
    @property
    def ids(self) -> IdMap | None: ...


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


def to_forget(ids: IdMap, sources: Ids, destinations: Ids) -> Tensor:
    """The nodes of these ids. An id has the same number in every version that knows it."""
    nodes = torch.cat([known(ids, sources, "source"), known(ids, destinations)])
    if not len(nodes):
        raise SettingError(
            "Name whom to forget, with sources= (--source) or destinations= (--destination)."
        )
    return nodes


def is_many(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return False
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
