"""Recommendations, similar nodes and embeddings, as tables in the user's own ids."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tgplug._common import require_choice, require_count
from tgplug.core.history_model import with_cold_destinations
from tgplug.deployment.ids import Ids, as_names, ids_of, is_many, known
from tgplug.errors import SettingError
from tgplug.io.id_map import OTHER_ROLE, Role, composed
from tgplug.online import OnlineMetaWrapper

Among = Ids | Iterable[Ids] | Mapping[Any, Ids]
_NODES_AT_ONCE = 1 << 12
_PAIRS_AT_ONCE = 1 << 24


def recommend(
    online: OnlineMetaWrapper, sources: Ids | None, k: int, among: Among | None, exclude_seen: bool
) -> pd.DataFrame:
    require_count("k", k)
    if sources is None and isinstance(among, Mapping):
        sources = list(among)
    if sources is None:
        names = ids_of(online).decode(_nodes_in_role(online, "source"))
    else:
        names = as_names(sources, "sources")
    numbering = _Numbering(online)
    src = numbering.encode(names, "source")
    parts = [(torch.zeros(0, dtype=torch.long),) * 2 + (torch.zeros(0),)]
    for listed, rows in _candidate_lists(among, names).items():
        if listed == ():
            continue
        pool = None if listed is None else numbering.encode(listed, "destination")
        if online.notes["retired"]:
            pool = _nodes_in_role(online, "destination") if pool is None else _offered(online, pool)
        row = torch.tensor(rows, dtype=torch.long)
        best, scores = online.recommend(src[row], k + 1, candidates=pool, exclude_seen=exclude_seen)
        parts.append(_first_others(row, src[row], best.cpu(), scores.cpu(), k))
    row, best, scores = (torch.cat(part) for part in zip(*parts, strict=True))
    order = row.argsort(stable=True)
    columns = "source", "destination", "score"
    table = _table(columns, names, row[order], numbering.decode(best[order]), scores[order])
    unknown = (src >= len(ids_of(online))).tolist()
    table.attrs["unknown_sources"] = [name for name, new in zip(names, unknown, strict=True) if new]
    return table


def similar(
    online: OnlineMetaWrapper, given: Ids, k: int, role: Role, among: Ids | None
) -> pd.DataFrame:
    require_count("k", k)
    ids = ids_of(online)
    names = as_names(given, "ids")
    nodes = known(ids, names, role)
    if among is None:
        pool = _nodes_in_role(online, role)
    else:
        pool = ids.encode(as_names(among, "among"), role, allow_unknown=True).unique()
        pool = pool[pool < len(ids)]
        pool = _offered(online, pool) if role == "destination" else pool
    z, z_pool = (torch.nn.functional.normalize(_embed(online, some)) for some in (nodes, pool))
    blocks = z.split(max(_PAIRS_AT_ONCE // max(len(pool), 1), 1))
    tops = [(block @ z_pool.T).topk(min(k + 1, len(pool))) for block in blocks]
    scores, places = (torch.cat(part).cpu() for part in zip(*tops, strict=True))
    row, best, scores = _first_others(torch.arange(len(nodes)), nodes, pool[places], scores, k)
    return _table(("id", "similar", "score"), names, row, ids.decode(best), scores)


def embeddings(online: OnlineMetaWrapper, given: Ids | None, role: Role) -> pd.DataFrame:
    ids = ids_of(online)
    nodes = _nodes_in_role(online, role) if given is None else known(ids, given, role)
    z = _embed(online, nodes).cpu().numpy()
    index = pd.Index(ids.decode(nodes), name=role)
    return pd.DataFrame(z, index=index, columns=[f"z{column}" for column in range(z.shape[1])])


class _Numbering:
    """An id map in which each unknown id gets a node of its own, beyond the model's."""

    def __init__(self, online: OnlineMetaWrapper) -> None:
        self.ids = ids_of(online)
        self.first_spare = max(len(self.ids), online.model.num_nodes)
        self.spares: dict[tuple[bool, str], int] = {}

    def encode(self, names: list[str] | tuple[str, ...], role: Role) -> Tensor:
        nodes = self.ids.encode(names, role, allow_unknown=True)
        places = (nodes == len(self.ids)).nonzero().flatten()
        space = self.ids.bipartite and role == "destination"
        keys = [(space, composed(names[place])) for place in places.tolist()]
        spares = [self.spares.setdefault(key, len(self.spares)) for key in keys]
        nodes[places] = self.first_spare + torch.tensor(spares, dtype=torch.long)
        if self.ids.bipartite and len(names) > 1 and len(places) == len(names):
            other = OTHER_ROLE[role]
            if (self.ids.encode(names, other, allow_unknown=True) < len(self.ids)).all():
                warnings.warn(
                    f"None of the {role}s given is a known {role}, but all are {other}s, such as "
                    f"{names[0]!r}. They are ranked as new.",
                    stacklevel=4,
                )
        return nodes

    def decode(self, nodes: Tensor) -> list[str]:
        spares = [name for _, name in self.spares]
        known = self.ids.decode(nodes.where(nodes < self.first_spare, -1))
        pairs = zip(known, (nodes - self.first_spare).tolist(), strict=True)
        return [spares[spare] if spare >= 0 else name for name, spare in pairs]


def _candidate_lists(among: Any, names: list[str]) -> dict[tuple[str, ...] | None, list[int]]:
    """Each distinct list of candidates, with the positions of the sources that it is for."""
    everyone = list(range(len(names)))
    if among is None:
        return {None: everyone}
    if isinstance(among, Mapping):
        by_name = dict(zip(as_names(list(among), "among"), among.values(), strict=True))
        for name in names:
            if name not in by_name:
                raise SettingError(f"among has no list for the source {name!r}.")
        lists = [by_name[name] for name in names]
    else:
        lists = list(among) if is_many(among) and not isinstance(among, pd.DataFrame) else []
        if not any(map(is_many, lists)):
            return {tuple(as_names(lists or among, "among")): everyone}
        if len(lists) != len(names):
            raise SettingError(
                f"among holds {len(lists)} lists for {len(names)} sources. Give one list of ids, "
                "or one for each source."
            )
    groups: dict[tuple[str, ...] | None, list[int]] = defaultdict(list)
    for row, listed in enumerate(lists):
        groups[tuple(as_names(listed, "among"))].append(row)
    return groups


def _nodes_in_role(online: OnlineMetaWrapper, role: Role) -> Tensor:
    require_choice("role", role, ("source", "destination"))
    model = online.history_model
    if role == "source":
        return model.history["src"].unique().cpu()
    destinations = with_cold_destinations(model, model.history.index("incoming").nodes())
    return _offered(online, destinations.cpu())


def _offered(online: OnlineMetaWrapper, destinations: Tensor) -> Tensor:
    retired = ids_of(online).encode(online.notes["retired"], "destination")
    return destinations[~torch.isin(destinations, retired)]


def _embed(online: OnlineMetaWrapper, nodes: Tensor) -> Tensor:
    # One node for none, since only a real embedding shows the width.
    blocks = (nodes if len(nodes) else nodes.new_zeros(1)).split(_NODES_AT_ONCE)
    return torch.cat([online.embed(block).float() for block in blocks])[: len(nodes)]


def _first_others(
    row: Tensor, own: Tensor, best: Tensor, scores: Tensor, k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Flat rows, nodes and scores: the first `k` of `best` [B, K] that are not `own` [B]."""
    shown = (best >= 0) & (best != own.unsqueeze(1))
    shown &= shown.cumsum(1) <= k
    return row.unsqueeze(1).expand_as(best)[shown], best[shown], scores[shown].double()


def _table(
    columns: tuple[str, str, str], names: list[str], row: Tensor, found: list[str], scores: Tensor
) -> pd.DataFrame:
    asked = np.array(names, dtype=object)[row.numpy()]
    cells = asked, np.array(found, dtype=object), scores.double().numpy()
    return pd.DataFrame(dict(zip(columns, cells, strict=True)))
