"""From a log of who touched what to a class-incremental graph of items, by N-ForGOT's recipe."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from torch_geometric.data import TemporalData

from tgplug._common import require_count, require_number
from tgplug.datasets.kinds import (
    OpenTemporalGraph,
    build_open_graph,
    class_codes,
    node_numbers,
    sorted_events,
)
from tgplug.errors import DataError, SettingError

WEEK = 7 * 86_400
TEXT_FEATURES = 300
TEXT_PER_ITEM = 5_000
_BATCH_ROWS = 100_000
Encoder = Callable[[list[str]], Any]
"""Turns `N` texts into an `[N, F]` array or tensor."""


def build_from_interactions(
    user: ArrayLike,
    item: ArrayLike,
    t: ArrayLike,
    labels: ArrayLike,
    *,
    cuts: ArrayLike,
    classes_per_task: int,
    window: float,
    max_links: int | None = None,
    x: ArrayLike | None = None,
    seed: int = 0,
    name: str = "open graph",
) -> OpenTemporalGraph:
    """The recipe of N-ForGOT's Appendix E.1: items are nodes, and each period is a task.

    A period brings the classes, among those not yet seen, with the most items active in it.
    Those items stay in the graph from then on, linked by `co_interaction_graph`.

    Args:
        user: `[E]` ids of any kind.
        item: `[E]` item numbers in `0..N-1`.
        t: `[E]` times.
        labels: `[N]` each item's class; items with none are dropped.
        cuts: `[K + 1]` rising times; task `k` spans `cuts[k] <= t < cuts[k + 1]`.
        classes_per_task: How many classes a period brings at most.
        window: See `co_interaction_graph`.
        max_links: See `co_interaction_graph`.
        x: `[N, F]` item features. Without them, items get seeded random ones.
        seed: Seed of the split and the random features.
        name: What tables call the graph.

    Returns:
        The graph of items, with its tasks and splits.

    Raises:
        DataError: The arrays do not fit each other, or a period brings no class.
        SettingError: An option is out of range.

    Example:
        >>> log = ["ann", "ann", "ann"], [0, 1, 2], [1, 2, 11], ["tea", "tea", "jam"]
        >>> graph = build_from_interactions(*log, cuts=[0, 10, 20], classes_per_task=1, window=9)
        >>> graph.class_names
        ('tea', 'jam')
    """
    require_count("classes_per_task", classes_per_task)
    codes, names = class_codes(labels)
    users, items, times = _interactions(user, item, t, len(codes))
    edges = _times(np.asarray(cuts))
    if edges.ndim != 1 or len(edges) < 2 or (np.diff(edges) <= 0).any():
        raise SettingError("cuts must hold two or more rising times.")
    period = np.searchsorted(edges, times, side="right") - 1
    node_task = np.full(len(codes), -1)
    taken = np.zeros(len(names), bool)
    groups = []
    for task in range(len(edges) - 1):
        active = np.unique(items[(period == task) & (codes[items] >= 0)])
        sizes = np.bincount(codes[active], minlength=len(names)) * ~taken
        largest = np.argsort(-sizes, kind="stable")[:classes_per_task]
        groups.append(largest[sizes[largest] > 0])
        if not len(groups[-1]):
            raise DataError(
                f"No new class is active from {edges[task]} to {edges[task + 1]}. "
                "Use other cuts or fewer classes a task."
            )
        taken[groups[-1]] = True
        node_task[active[np.isin(codes[active], groups[-1])]] = task
    keep = (node_task[items] >= 0) & (node_task[items] <= period) & (period < len(groups))
    links = co_interaction_graph(
        users[keep], items[keep], times[keep], window=window, max_links=max_links
    )
    # Class -1 is in no task, so its items are dropped.
    y = np.where(node_task < 0, -1, codes)
    graph = build_open_graph(links, y, x=x, tasks=list(map(list, groups)), seed=seed, name=name)
    event_period = np.searchsorted(edges, graph.events.t.numpy(), side="right") - 1
    class_names = tuple(str(names[code]) for code in np.concatenate(groups))
    return replace(graph, class_names=class_names, event_task=torch.from_numpy(event_period))


def co_interaction_graph(
    user: ArrayLike, item: ArrayLike, t: ArrayLike, *, window: float, max_links: int | None = None
) -> TemporalData:
    """Link two items whenever one user touched both at most `window` apart.

    The event runs from the later item to the earlier one, at the later time. A user with `n`
    interactions in one window makes `n (n - 1) / 2` links; `max_links` looks back over only that
    many of the user's interactions.

    Args:
        user: `[E]` ids of any kind.
        item: `[E]` item numbers.
        t: `[E]` times.
        window: The longest time between two linked interactions.
        max_links: How many earlier interactions each one links to at most.

    Returns:
        The events among the items, in time order.

    Raises:
        DataError: The arrays do not fit each other.
        SettingError: An option is out of range.

    Example:
        >>> links = co_interaction_graph(["ann", "ann", "bo"], [0, 1, 2], [1, 2, 3], window=5)
        >>> links.src, links.dst
        (tensor([1]), tensor([0]))
    """
    require_number("window", window, zero=True)
    users, items, times = _interactions(user, item, t, np.iinfo(np.int64).max)
    by_user = np.lexsort((times, users))
    users, items, times = (column[by_user] for column in (users, items, times))
    reach = int(window) if times.dtype.kind == "i" else window
    # Ranks of times make (user, time) one sortable integer, whatever the times' size.
    ticks, rank = np.unique(times, return_inverse=True)
    base = users * len(ticks)
    first = np.searchsorted(base + rank, base + np.searchsorted(ticks, times - reach))
    count = np.arange(len(times)) - first
    if max_links is not None:
        require_count("max_links", max_links)
        count = np.minimum(count, max_links)
    later = np.repeat(np.arange(len(times)), count)
    earlier = later - (np.repeat(np.cumsum(count), count) - np.arange(len(later)))
    distinct = items[later] != items[earlier]
    return sorted_events(items[later[distinct]], items[earlier[distinct]], times[later[distinct]])


def _interactions(
    user: ArrayLike, item: ArrayLike, t: ArrayLike, num_items: int
) -> tuple[NDArray, NDArray, NDArray]:
    users, items, times = map(np.asarray, (user, item, t))
    if users.ndim != 1 or not users.shape == items.shape == times.shape:
        raise DataError("user, item and t must each hold one entry an interaction.")
    if pd.isna(users).any():
        raise DataError("An interaction has no user. Drop such rows.")
    return pd.factorize(users)[0], node_numbers(items, num_items), _times(times)


def _times(t: NDArray) -> NDArray:
    if t.dtype.kind not in "iuf" or not np.isfinite(t).all():
        raise DataError("Times must be finite numbers, such as Unix seconds.")
    return t.astype(np.float64 if t.dtype.kind == "f" else np.int64)


Interaction = tuple[str, str, float, str, str]
"""A user, an item, a time, the item's class, and any text."""


@dataclass(frozen=True)
class Recipe:
    """How a log is cut into tasks, each `length` calendar units (`"Y"`, `"M"` or `"D"`) long."""

    name: str
    num_tasks: int
    classes_per_task: int
    unit: str
    length: int = 1
    start: str | None = None
    max_links: int | None = None
    encoder: Encoder | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        require_count("num_tasks", self.num_tasks)
        require_count("classes_per_task", self.classes_per_task)

    def graph_with_text(self, log: Callable[[], Iterator[Interaction]]) -> OpenTemporalGraph:
        """Stream `log()` twice: for the graph, then for the text of the items in it."""
        graph, items, cuts = self.graph(_batched(log()))
        # Only text from before the end of an item's own task, so that features hold no future.
        ends = dict(zip(items, cuts[graph.node_task.numpy() + 1].tolist(), strict=True))
        texts = dict.fromkeys(items, "")
        for _, item, t, _, text in log():
            if t < ends.get(item, -np.inf) and len(texts[item]) < TEXT_PER_ITEM:
                texts[item] = f"{texts[item]} {text}".strip()[:TEXT_PER_ITEM]
        return replace(graph, x=self._encode(list(texts.values())))

    def graph(self, log: Iterable[pd.DataFrame]) -> tuple[OpenTemporalGraph, list[str], NDArray]:
        """The graph, with random features; each node's id; and the times that cut the tasks."""
        cuts = None if self.start is None else self._cuts(self._given_start())
        numbers: dict[str, int] = {}
        labels: list[str] = []
        parts = []
        for batch in log:
            rows = batch if cuts is None else batch[batch["t"].between(cuts[0], cuts[-1], "left")]
            firsts = rows.drop_duplicates("item")
            listed = [numbers.setdefault(item, len(numbers)) for item in firsts["item"].tolist()]
            known = np.array(listed, dtype=np.int64)
            labels += firsts["label"][known >= len(labels)].tolist()
            # Users are only compared, so a 64-bit hash stands in for a table of their names.
            users = pd.util.hash_array(rows["user"].to_numpy(object))
            items = known[pd.factorize(rows["item"])[0]]
            parts.append((users, items, rows["t"].to_numpy(copy=True)))
        if not numbers:
            since = f" in the tasks from {self.start}. Choose another start" if self.start else ""
            cure = since or ". Check them"
            raise DataError(f"The {self.name} files hold no usable interaction{cure}.")
        users, items, t = map(np.concatenate, zip(*parts, strict=True))
        del parts
        cuts = self._cuts(self._busiest_start(t)) if cuts is None else cuts
        how = {key: getattr(self, key) for key in ("classes_per_task", "max_links", "seed", "name")}
        try:
            graph = build_from_interactions(users, items, t, labels, cuts=cuts, window=WEEK, **how)
        except DataError as error:
            raise DataError(f"{error} Here, set start=, num_tasks= or classes_per_task=.") from None
        names = list(numbers)
        return graph, [names[item] for item in graph.n_id.tolist()], cuts

    def _given_start(self) -> int:
        try:
            return int(np.datetime64(str(self.start)).astype(f"M8[{self.unit}]").astype(np.int64))
        except ValueError:
            rule = "start must be a date like 2017-01-01"
            raise SettingError(f"{rule}, not {self.start!r}.") from None

    def _busiest_start(self, t: NDArray) -> int:
        """The first calendar unit of the span of tasks that holds the most interactions."""
        dates = t.astype(np.int64).astype("M8[s]").astype(f"M8[{self.unit}]")
        units, counts = np.unique(dates.astype(np.int64), return_counts=True)
        before = np.concatenate([[0], counts.cumsum()])
        ends = np.searchsorted(units, units + self.num_tasks * self.length)
        return int(units[np.argmax(before[ends] - before[:-1])])

    def _cuts(self, first_unit: int) -> NDArray:
        units = first_unit + self.length * np.arange(self.num_tasks + 1)
        return units.astype(f"M8[{self.unit}]").astype("M8[s]").astype(np.int64)

    def _encode(self, texts: list[str]) -> torch.Tensor:
        rows = self.encoder(texts) if self.encoder else _tfidf(texts, self.seed)
        dense = rows.toarray() if hasattr(rows, "toarray") else rows
        x = torch.as_tensor(dense).detach().cpu().float()
        if x.ndim != 2 or len(x) != len(texts) or not x.isfinite().all():
            raise DataError(
                f"The encoder must return one row of finite numbers for each of {len(texts)} "
                f"texts, but its result has the shape {tuple(x.shape)} or holds NaN."
            )
        return x


def _batched(log: Iterator[Interaction]) -> Iterator[pd.DataFrame]:
    while rows := [row[:-1] for row in islice(log, _BATCH_ROWS)]:
        yield pd.DataFrame(rows, columns=["user", "item", "t", "label"])


def _tfidf(texts: list[str], seed: int) -> Any:
    from sklearn.decomposition import TruncatedSVD
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectorizer = TfidfVectorizer(sublinear_tf=True, max_features=50_000, dtype=np.float32)
    try:
        weights = vectorizer.fit_transform(texts)
    except ValueError:
        raise DataError("The items' texts hold no word. Give features with encoder=.") from None
    if weights.shape[1] <= TEXT_FEATURES:
        return weights
    width = min(TEXT_FEATURES, len(texts))
    return TruncatedSVD(width, random_state=seed % 2**32).fit_transform(weights)
