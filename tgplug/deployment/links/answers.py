"""What a served link model answers, as tables in the user's own ids."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tgplug._common import require_choice, require_count
from tgplug.core import HistoryModel
from tgplug.deployment.base import Ids, as_names, ids_of, is_many, known
from tgplug.errors import SettingError
from tgplug.graph import Events, History
from tgplug.graph.history import hiding
from tgplug.graph.ragged import find, reduce_by
from tgplug.io.id_map import OTHER_ROLE, Role
from tgplug.online import OnlineMetaWrapper
from tgplug.online.serving import CATALOGUE, Ranker, Recommender

Among = Ids | Iterable[Ids] | Mapping[Any, Ids]
Kind = str | int | None
"""The name of a type of event."""
Part = tuple[np.ndarray, Tensor, Tensor]
"""Of some rows of an answer: the place of the id that was asked about, a node or -1, a score."""
_COLUMNS = ("source", "destination", "score")
_NODES_AT_ONCE = 1 << 12
_PAIRS_AT_ONCE = 1 << 24
_SOURCES_SCORED = 2048
_SPARE_SOURCES = 48
_WALK_WIDTH = 64
_PREPARED_ANEW = 4096
_RECENT = 1024
_PARTNERS = 32
_USUAL = 8
_ROUNDING = 1e-5


class Question(NamedTuple):
    """The options of `Deployment.recommend`."""

    k: int
    among: Among | None = None
    exclude: Among | None = None
    exclude_seen: bool = False
    only_seen: bool = False
    edge_type: Kind = None


class Answers:
    """The questions of `Deployment`, put to one version."""

    def __init__(self, online: OnlineMetaWrapper) -> None:
        self.online = online
        self.model = online.history_model
        self.ranker = online.ranker
        self.ids = ids_of(online)
        self.stranger = len(self.ids)
        """The node that stands for every unknown id."""

    def recommend(self, sources: Ids | None, question: Question) -> pd.DataFrame:
        if sources is None and isinstance(question.among, Mapping):
            sources = list(question.among)
        if sources is None:
            names = self.ids.decode(self._nodes_in_role("source"))
        else:
            names = as_names(sources, "sources")
        src, unknown = self._encoded(names, "source")
        if unknown:
            src[src == self.stranger] = max(self.stranger, self.model.num_nodes)
        table = self._ranked(self.ranker, names, src, question)
        table.attrs["unknown_sources"] = unknown
        return table

    def recommend_for(
        self, copy: Callable[..., OnlineMetaWrapper], given: Ids, asked: Question
    ) -> pd.DataFrame:
        """Visitors join and leave the history of one `copy` of the served version, in turns."""
        if isinstance(asked.among, Mapping) or isinstance(asked.exclude, Mapping):
            raise SettingError("A visitor has no id, so give among and exclude as lists.")
        dst, unknown = self._encoded(as_names(given, "destinations"), "destination")
        twin, turn = self.ranker.remembered("twin", lambda: (copy(self.online), threading.Lock()))
        model = twin.history_model
        dst = dst[dst < self.stranger].to(model.device)
        questions = [asked]
        catalogue = self.ranker.catalogue()
        if len(catalogue) <= _PREPARED_ANEW:
            prepared = {CATALOGUE: torch.cat([catalogue, dst]).unique()}
        elif asked.among is None:
            # The visit changes little about other destinations, so only its own are prepared anew.
            prepared = self.ranker.export()
            if not asked.exclude_seen:
                questions = [asked._replace(among=self.ids.decode(dst))]
                questions += [] if asked.only_seen else [asked._replace(exclude_seen=True)]
        with turn:
            model.grow(self.stranger + 1)
            visit = _visit(model, self.stranger, dst)
            with model.transaction(visit.nodes, commit=False):
                if len(visit):
                    model.append(visit)
                ranker = Ranker(model).fix()
                if asked.among is None:
                    ranker.adopt(prepared)
                src = dst.new_tensor([self.stranger])
                tables = [self._ranked(ranker, [""], src, question) for question in questions]
        both = pd.concat(tables).sort_values("score", ascending=False, kind="stable")
        table = both.iloc[: asked.k, 1:].reset_index(drop=True)
        table.attrs["unknown_ids"] = unknown + tables[0].attrs["unknown_ids"]
        return table

    def audience(self, given: Ids, k: int, exclude_seen: bool, edge_type: Kind) -> pd.DataFrame:
        require_count("k", k)
        history = self.model.history
        names = as_names(given, "destinations")
        everyone = self._nodes_in_role("source").to(history.device)
        most = len(everyone) if len(everyone) <= _SOURCES_SCORED else k + _SPARE_SOURCES
        parts = []
        for row, dst in enumerate(known(self.ids, names).to(history.device).view(-1, 1)):
            visits = history.index("incoming").newest(dst, None, None if exclude_seen else 0)[1]
            left_out = torch.cat([dst, history.other_end(visits)])
            src = everyone if most >= len(everyone) else _close_to(history, dst, most)
            src = src[find(everyone, src)[1] & ~torch.isin(src, left_out)][:most]
            if len(src) and not self._retired()[dst]:
                asked = src, dst, self.model.read_times(None, 1), self._typed(edge_type, len(src))
                scores = torch.cat(self.ranker.each_block(lambda _, block: block[:, 0], *asked))
                order = scores.argsort(descending=True, stable=True)[:k]
                parts.append((np.full(len(order), row), src[order], scores[order].double()))
        return self._table(("destination", "source", "score"), names, parts, [])[list(_COLUMNS)]

    def explain(
        self, source: str | int, destination: str | int, k: int, kind: Kind
    ) -> pd.DataFrame:
        """How far the score falls when the source's events with one partner are left out.

        The source is scored many times in one batch, and each row finds another partner missing
        from the history. That works for every model that reads the history, and changes nothing.
        """
        require_count("k", k)
        model = self.model
        history = model.history
        src = known(self.ids, source, "source").to(model.device)
        dst = known(self.ids, destination).to(model.device)
        if not len(src) == len(dst) == 1:
            raise SettingError("explain takes one source and one destination.")
        entries = history.index().newest(src, None, None)[1]
        partners, partner = history.other_end(entries).unique(return_inverse=True)
        last = reduce_by(partner, entries >> 1, len(partners), "amax")
        urgency = last.masked_fill(partners == dst, len(history))
        chosen = urgency.argsort(descending=True)[:_PARTNERS]
        nodes = partners[chosen]
        # The row after those of the partners has the whole past, and the last one none of it.
        missing = torch.cat([nodes, src.new_tensor([-1, -2])])

        def hides(asked: Tensor, row: Tensor, entries: Tensor) -> Tensor:
            lacks = missing[((asked == src).cumsum(0) - 1) % len(missing)][row]
            entries = entries.clamp(max=2 * len(history) - 1)  # An empty place may hold anything.
            is_own = (asked[row] == src) & (history.other_end(entries ^ 1) == src)
            return is_own & ((lacks == -2) | (lacks == history.other_end(entries)))

        usual = history["dst"][:: len(history) // _USUAL + 1]
        query = self._typed(kind, len(missing))
        token = hiding.set(hides)
        try:
            with self.ranker.reading():
                asked = src.repeat(len(missing)), torch.cat([dst, usual])[None]
                scores = model.score_rows(*asked, model.read_times(None, 1), **query).double()
        finally:
            hiding.reset(token)
        effects = scores[-2, 0] - scores[:-2, 0]
        cells = nodes == dst, partner.bincount()[chosen], history["t"][last[chosen]], effects
        names = self.ids.decode(nodes)
        rows = [
            ("met before" if is_own else "related", name, *rest)
            for name, is_own, *rest in zip(names, *(c.tolist() for c in cells), strict=True)
            if abs(rest[-1]) > _ROUNDING
        ]
        newest, visits = history.index("incoming").nth_newest(dst, None, torch.ones_like(dst))
        when = history["t"][newest >> 1].item() if visits else None
        appeal = float(scores[-1, 0] - scores[-1, 1:].mean())
        rows.append(("popularity", *self.ids.decode(dst), int(visits), when, appeal))
        rows.sort(key=lambda row: row[-1], reverse=True)
        table = pd.DataFrame(rows[:k], columns=["reason", "id", "events", "last_time", "effect"])
        table["last_time"] = np.array([row[3] for row in rows[:k]], dtype=object)  # Stays exact.
        table.attrs["score"] = float(scores[-2, 0])
        return table

    def similar(self, given: Ids, k: int, role: Role, among: Ids | None) -> pd.DataFrame:
        require_count("k", k)
        names = as_names(given, "ids")
        nodes = known(self.ids, names, role)
        pool, unknown = self._encoded([] if among is None else as_names(among, "among"), role)
        pool = self._nodes_in_role(role) if among is None else pool[pool < self.stranger].unique()
        pool = self._offered(pool) if role == "destination" else pool
        z, z_pool = (torch.nn.functional.normalize(self._embed(some)) for some in (nodes, pool))
        blocks = z.split(max(_PAIRS_AT_ONCE // max(len(pool), 1), 1))
        tops = [(block @ z_pool.T).topk(min(k + 1, len(pool))) for block in blocks]
        scores, places = (torch.cat(part).cpu() for part in zip(*tops, strict=True))
        best = pool[places]
        shown = best != nodes.unsqueeze(1)
        shown &= shown.cumsum(1) <= k
        part = shown.numpy().nonzero()[0], best[shown], scores[shown]
        return self._table(("id", "similar", "score"), names, [part], unknown)

    def embeddings(self, given: Ids | None, role: Role) -> pd.DataFrame:
        nodes = self._nodes_in_role(role) if given is None else known(self.ids, given, role)
        z = self._embed(nodes).cpu().numpy()
        index = pd.Index(self.ids.decode(nodes), name=role)
        return pd.DataFrame(z, index=index, columns=[f"z{column}" for column in range(z.shape[1])])

    def _ranked(
        self, ranker: Ranker, names: list[str], src: Tensor, question: Question
    ) -> pd.DataFrame:
        """The answers of `ranker` for the nodes `src` [B], which have these `names`."""
        k, among, exclude, exclude_seen, only_seen, edge_type = question
        require_count("k", k)
        if exclude_seen and only_seen:
            raise SettingError("exclude_seen and only_seen leave nothing. Give one of them.")
        model = ranker.model
        now = ranker.remembered("now", lambda: model.read_times(None, 1))
        groups = defaultdict(list)
        lists = _list_of_each(among, names, "among"), _list_of_each(exclude, names, "exclude", ())
        for place, group in enumerate(zip(*lists, strict=True)):
            groups[group].append(place)
        parts = []
        unknown = []
        for (listed, excluded), rows in groups.items():
            barred = self._retired() if self.online.notes["retired"] or excluded else None
            if barred is not None and excluded:
                nodes, missing = self._encoded([*excluded], "destination")
                barred = barred.index_fill(0, nodes.to(model.device), True)
                unknown += missing
            pool = None
            if listed is not None:
                nodes, missing = self._encoded([*listed], "destination")
                pool = nodes[nodes < self.stranger].unique().to(model.device)
                unknown += missing
            best = Recommender(ranker, k, exclude_seen, only_seen=only_seen, barred=barred)
            query = self._typed(edge_type, len(rows))
            asking = src if len(groups) == 1 else src[rows]
            found, scores = best(asking.to(model.device), now, query, pool)
            parts.append((np.array(rows).repeat(found.size(1)), found, scores.double()))
        return self._table(_COLUMNS, names, parts, unknown)

    def _encoded(self, names: Sequence[str], role: Role) -> tuple[Tensor, list[str]]:
        """The nodes of `names`, with `stranger` for each unknown one; and those unknown ones."""
        nodes = self.ids.encode(names, role, allow_unknown=True)
        unknown = [names[at] for at, node in enumerate(nodes.tolist()) if node == self.stranger]
        other = OTHER_ROLE[role]
        if len(unknown) == len(names) > 1 and all(one in self.ids.numbers(other) for one in names):
            found = f"None of the {role}s given is a known {role}, but all are {other}s"
            warnings.warn(f"{found}, such as {names[0]!r}.", stacklevel=6)
        return nodes, unknown

    def _typed(self, edge_type: Kind, rows: int) -> dict[str, Tensor]:
        """The query attributes [rows] that ask for the type with this name."""
        given = {} if edge_type is None else {"edge_type": self.ids.edge_type(edge_type)}
        return self.model.read_attributes(given, rows)

    def _nodes_in_role(self, role: Role) -> Tensor:
        require_choice("role", role, ("source", "destination"))
        history = self.model.history
        if role == "source":
            return self.ranker.remembered("sources", lambda: history["src"].unique().cpu())
        return self._offered(self.ranker.catalogue().cpu())

    def _retired(self) -> Tensor:
        """Whether each node is, up to the one that stands for unknown ids."""

        def mask() -> Tensor:
            retired = torch.zeros(self.stranger + 1, dtype=torch.bool)
            retired[self.ids.encode(self.online.notes["retired"], "destination")] = True
            return retired.to(self.model.device)

        return self.ranker.remembered("retired", mask)

    def _offered(self, destinations: Tensor) -> Tensor:
        return destinations[~self._retired().cpu()[destinations]]

    def _embed(self, nodes: Tensor) -> Tensor:
        # One node for none, since only a real embedding shows the width.
        blocks = (nodes if len(nodes) else nodes.new_zeros(1)).split(_NODES_AT_ONCE)
        return torch.cat([self.online.embed(block).float() for block in blocks])[: len(nodes)]

    def _table(
        self, columns: Sequence[str], names: list[str], parts: list[Part], unknown: list[str]
    ) -> pd.DataFrame:
        arrays = ((row, *(one.numpy(force=True).ravel() for one in rest)) for row, *rest in parts)
        row, found, scores = map(np.concatenate, zip([np.arange(0)] * 3, *arrays, strict=True))
        order = row.argsort(kind="stable")
        order = order[found[order] >= 0]
        asked = np.array(names, dtype=object)[row[order]]
        given = np.array(self.ids.decode(found[order]), dtype=object)
        cells = asked, given, scores[order].astype(float)
        table = pd.DataFrame(dict(zip(columns, cells, strict=True)), copy=False)
        table.attrs["unknown_ids"] = sorted(set(unknown))
        return table


def _list_of_each(
    given: Any, names: list[str], what: str, default: tuple[()] | None = None
) -> Sequence[frozenset[str] | None]:
    """The ids that `given` lists for each source. Without a `default`, a dict must have all."""
    if given is None:
        return [None] * len(names)
    if isinstance(given, pd.Series) and any(map(is_many, given)):  # As `groupby` gives.
        is_keyed = given.index.name is not None or given.index.inferred_type == "string"
        if is_keyed and given.index.is_unique and {*as_names(given.index, what)} & {*names}:
            given = dict(given)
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
    index = history.wanted()
    ends = history["src"][-4 * count :]
    masses = torch.zeros(len(ends), device=node.device)
    mass = torch.ones(1, device=node.device)
    for width in (4 * count, _WALK_WIDTH, _WALK_WIDTH):
        row, entries = index.newest(node[:_WALK_WIDTH], None, width)
        node, mass = _heaviest(history.other_end(entries), mass[row] / row.bincount()[row])
        ends = torch.cat([ends, node])
        masses = torch.cat([masses, mass])
    return _heaviest(ends, masses)[0]


def _heaviest(nodes: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:
    nodes, group = nodes.unique(return_inverse=True)
    mass, order = reduce_by(group, mass, len(nodes), "sum").sort(descending=True, stable=True)
    return nodes[order], mass


def _visit(model: HistoryModel, visitor: int, dst: Tensor) -> Events:
    """Events just after the history's, with the weight, type and features usual of late."""
    recent = model.history.events[-_RECENT:]
    wanted = recent if recent.weight is None else recent[recent.weight > 0]

    def usual(rows: Tensor) -> Tensor:
        middle = torch.median if rows.is_floating_point() else torch.mode
        value = middle(rows.cpu(), 0).values if len(rows) else rows.new_zeros(rows.shape[1:])
        return value.to(dst.device).expand(len(dst), *value.shape)

    attributes = {name: usual(rows) for name, rows in wanted.attributes.items() if len(rows)}
    t = model.read_times(None, 1).expand(len(dst))
    return Events(torch.full_like(dst, visitor), dst, t, usual(wanted.msg), attributes)
