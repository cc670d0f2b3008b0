"""Recommendations, audiences, similar nodes and embeddings, as tables in the user's own ids."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tgplug._common import require_choice, require_count
from tgplug.deployment.ids import Ids, as_names, ids_of, is_many, known
from tgplug.errors import SettingError
from tgplug.graph import History
from tgplug.graph.ragged import find, reduce_by
from tgplug.io.id_map import OTHER_ROLE, IdMap, Role
from tgplug.online import OnlineMetaWrapper
from tgplug.online.serving import Ranker, Recommender

Among = Ids | Iterable[Ids] | Mapping[Any, Ids]
Kind = str | int | None
"""The name of a type of event."""
Part = tuple[Tensor, Tensor, Tensor]
"""Of some rows of an answer: the place of the id that was asked about, a node or -1, a score."""
_COLUMNS = ("source", "destination", "score")
_NODES_AT_ONCE = 1 << 12
_PAIRS_AT_ONCE = 1 << 24
_SOURCES_SCORED = 2048
_SPARE_SOURCES = 48
_WALK_WIDTH = 64


class Question(NamedTuple):
    """The options of `Deployment.recommend`."""

    k: int
    among: Among | None = None
    exclude: Among | None = None
    exclude_seen: bool = False
    only_seen: bool = False
    edge_type: Kind = None


def recommend(online: OnlineMetaWrapper, sources: Ids | None, question: Question) -> pd.DataFrame:
    ids = ids_of(online)
    if sources is None and isinstance(question.among, Mapping):
        sources = list(question.among)
    if sources is None:
        names = ids.decode(_nodes_in_role(online, "source"))
    else:
        names = as_names(sources, "sources")
    src, unknown = encoded(ids, names, "source")
    src = src.masked_fill(src == len(ids), max(len(ids), online.model.num_nodes))
    table = ranked(online, online.ranker, names, src, question)
    table.attrs["unknown_sources"] = unknown
    return table


def ranked(
    online: OnlineMetaWrapper, ranker: Ranker, names: list[str], src: Tensor, question: Question
) -> pd.DataFrame:
    """The answers of `ranker` for the nodes `src` [B], which have these `names`."""
    k, among, exclude, exclude_seen, only_seen, edge_type = question
    require_count("k", k)
    if exclude_seen and only_seen:
        raise SettingError("exclude_seen and only_seen leave nothing. Give one of them.")
    ids = ids_of(online)
    model = ranker.model
    now = model.read_times(None, 1)
    groups = defaultdict(list)
    lists = _list_of_each(among, names, "among"), _list_of_each(exclude, names, "exclude", ())
    for place, group in enumerate(zip(*lists, strict=True)):
        groups[group].append(place)
    parts = [(src[:0].cpu(), src[:0].cpu(), torch.zeros(0))]
    unknown = []
    for (listed, excluded), rows in groups.items():
        barred = _retired(online) if online.notes["retired"] or excluded else None
        if barred is not None and excluded:
            nodes, missing = encoded(ids, [*excluded], "destination")
            barred = barred.index_fill(0, nodes.to(model.device), True)
            unknown += missing
        pool = None
        if listed is not None:
            nodes, missing = encoded(ids, [*listed], "destination")
            pool = nodes[nodes < len(ids)].unique().to(model.device)
            unknown += missing
        row = torch.tensor(rows)
        best = Recommender(ranker, k, exclude_seen, only_seen=only_seen, barred=barred)
        query = typed(online, edge_type, len(row))
        found, scores = (part.cpu() for part in best(src[row].to(model.device), now, query, pool))
        parts.append((row.repeat_interleave(found.size(1)), found.flatten(), scores.flatten()))
    return _table(_COLUMNS, ids, names, parts, unknown)


def audience(
    online: OnlineMetaWrapper, given: Ids, k: int, exclude_seen: bool, edge_type: Kind
) -> pd.DataFrame:
    require_count("k", k)
    ids = ids_of(online)
    model = online.history_model
    names = as_names(given, "destinations")
    everyone = _nodes_in_role(online, "source").to(model.device)
    parts = [(everyone[:0], everyone[:0], torch.zeros(0, device=model.device))]
    for row, dst in enumerate(known(ids, names).to(model.device).view(-1, 1)):
        visits = model.history.index("incoming").newest(dst, None, None if exclude_seen else 0)[1]
        left_out = torch.cat([dst, model.history.other_end(visits)])
        most = len(everyone) if len(everyone) <= _SOURCES_SCORED else k + _SPARE_SOURCES
        src = everyone if most >= len(everyone) else _close_to(model.history, dst, most)
        src = src[find(everyone, src)[1] & ~torch.isin(src, left_out)][:most]
        if len(src) and not _retired(online)[dst]:
            query = typed(online, edge_type, len(src))
            asked = src, dst, model.read_times(None, 1), query
            scores = torch.cat(online.ranker.each_block(lambda _, block: block[:, 0], *asked))
            order = scores.argsort(descending=True, stable=True)[:k]
            parts.append((torch.full_like(order, row), src[order], scores[order]))
    return _table(("destination", "source", "score"), ids, names, parts, [])[list(_COLUMNS)]


def similar(
    online: OnlineMetaWrapper, given: Ids, k: int, role: Role, among: Ids | None
) -> pd.DataFrame:
    require_count("k", k)
    ids = ids_of(online)
    names = as_names(given, "ids")
    nodes = known(ids, names, role)
    pool, unknown = encoded(ids, [] if among is None else as_names(among, "among"), role)
    pool = _nodes_in_role(online, role) if among is None else pool[pool < len(ids)].unique()
    pool = _offered(online, pool) if role == "destination" else pool
    z, z_pool = (torch.nn.functional.normalize(_embed(online, some)) for some in (nodes, pool))
    blocks = z.split(max(_PAIRS_AT_ONCE // max(len(pool), 1), 1))
    tops = [(block @ z_pool.T).topk(min(k + 1, len(pool))) for block in blocks]
    scores, places = (torch.cat(part).cpu() for part in zip(*tops, strict=True))
    best = pool[places]
    shown = best != nodes.unsqueeze(1)
    shown &= shown.cumsum(1) <= k
    part = shown.nonzero()[:, 0], best[shown], scores[shown]
    return _table(("id", "similar", "score"), ids, names, [part], unknown)


def embeddings(online: OnlineMetaWrapper, given: Ids | None, role: Role) -> pd.DataFrame:
    ids = ids_of(online)
    nodes = _nodes_in_role(online, role) if given is None else known(ids, given, role)
    z = _embed(online, nodes).cpu().numpy()
    index = pd.Index(ids.decode(nodes), name=role)
    return pd.DataFrame(z, index=index, columns=[f"z{column}" for column in range(z.shape[1])])


def encoded(ids: IdMap, names: Sequence[str], role: Role) -> tuple[Tensor, list[str]]:
    """The nodes of `names`, with `len(ids)` for each unknown one; and those unknown ones."""
    nodes = ids.encode(names, role, allow_unknown=True)
    unknown = [names[place] for place in (nodes == len(ids)).nonzero().flatten().tolist()]
    other = OTHER_ROLE[role]
    if len(unknown) == len(names) > 1 and all(name in ids.numbers(other) for name in names):
        found = f"None of the {role}s given is a known {role}, but all are {other}s"
        warnings.warn(f"{found}, such as {names[0]!r}.", stacklevel=5)
    return nodes, unknown


def typed(online: OnlineMetaWrapper, edge_type: Kind, rows: int) -> dict[str, Tensor]:
    """The query attributes [rows] that ask for the type with this name."""
    given = {} if edge_type is None else {"edge_type": ids_of(online).edge_type(edge_type)}
    return online.history_model.read_attributes(given, rows)


def _list_of_each(
    given: Any, names: list[str], what: str, default: tuple[()] | None = None
) -> Sequence[frozenset[str] | None]:
    """The ids that `given` lists for each source. Without a `default`, a dict must have all."""
    if given is None:
        return [None] * len(names)
    if isinstance(given, Mapping):
        by_name = dict(zip(as_names(list(given), what), given.values(), strict=True))
        for name in names:
            if name not in by_name and default is None:
                raise SettingError(f"{what} has no list for the source {name!r}.")
        lists = [by_name.get(name, default) for name in names]
    else:
        lists = list(given) if is_many(given) and not isinstance(given, pd.DataFrame) else []
        if not any(map(is_many, lists)):
            return [frozenset(as_names(lists or given, what))] * len(names)  # It keeps its hash.
        if len(lists) != len(names):
            raise SettingError(
                f"{what} holds {len(lists)} lists for {len(names)} sources. Give one list of ids, "
                "or one for each source."
            )
    return [frozenset(as_names(listed, what)) for listed in lists]


def _close_to(history: History, node: Tensor, count: int) -> Tensor:
    """The nodes that walks of up to three steps from `node` [1] reach most, then recent sources."""
    ends = history["src"][-4 * count :]
    masses = torch.zeros(len(ends), device=node.device)
    mass = torch.ones(1, device=node.device)
    for width in (4 * count, _WALK_WIDTH, _WALK_WIDTH):
        row, entries = history.index().newest(node[:_WALK_WIDTH], None, width)
        node, mass = _heaviest(history.other_end(entries), mass[row] / row.bincount()[row])
        ends = torch.cat([ends, node])
        masses = torch.cat([masses, mass])
    return _heaviest(ends, masses)[0]


def _heaviest(nodes: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:
    nodes, group = nodes.unique(return_inverse=True)
    mass, order = reduce_by(group, mass, len(nodes), "sum").sort(descending=True, stable=True)
    return nodes[order], mass


def _nodes_in_role(online: OnlineMetaWrapper, role: Role) -> Tensor:
    require_choice("role", role, ("source", "destination"))
    history = online.history_model.history
    if role == "source":
        return online.ranker.remembered("sources", lambda: history["src"].unique().cpu())
    return _offered(online, online.ranker.catalogue().cpu())


def _retired(online: OnlineMetaWrapper) -> Tensor:
    """Whether each node is, up to the one that stands for unknown ids."""

    def mask() -> Tensor:
        ids = ids_of(online)
        retired = torch.zeros(len(ids) + 1, dtype=torch.bool)
        retired[ids.encode(online.notes["retired"], "destination")] = True
        return retired.to(online.history_model.device)

    return online.ranker.remembered("retired", mask)


def _offered(online: OnlineMetaWrapper, destinations: Tensor) -> Tensor:
    return destinations[~_retired(online).cpu()[destinations]]


def _embed(online: OnlineMetaWrapper, nodes: Tensor) -> Tensor:
    # One node for none, since only a real embedding shows the width.
    blocks = (nodes if len(nodes) else nodes.new_zeros(1)).split(_NODES_AT_ONCE)
    return torch.cat([online.embed(block).float() for block in blocks])[: len(nodes)]


def _table(
    columns: Sequence[str], ids: IdMap, names: list[str], parts: list[Part], unknown: list[str]
) -> pd.DataFrame:
    row, found, scores = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
    order = row.numpy().argsort(kind="stable")
    order = order[found.numpy()[order] >= 0]
    asked = np.array(names, dtype=object)[row.numpy()[order]]
    cells = asked, np.array(ids.decode(found[order]), dtype=object), scores.double().numpy()[order]
    table = pd.DataFrame(dict(zip(columns, cells, strict=True)), copy=False)
    table.attrs["unknown_ids"] = sorted(set(unknown))
    return table
