"""The two kinds of data set: a stream of links, and an open temporal graph.

In the second, the nodes' classes arrive task by task. It is built from labelled events, or drawn
at random for trying things out with no download.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug._common import require_choice, require_count, seeded
from tgplug.errors import DataError, SettingError
from tgplug.graph import as_events
from tgplug.io.id_map import IdMap

Affinities = tuple[int, Tensor, Tensor]
"""A time, some nodes `[n]`, and from then on their affinities `[n, C]` for nodes `0 .. C - 1`."""

SPLITS = ("train", "val", "test")
RANDOM_FEATURES = 64

# The synthetic graph's shape.
FEATURES = 32
NOISE = 2.5
EVENTS_PER_NODE = 3
SAME_CLASS = 0.75
TASK_SECONDS = 30 * 86_400


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LinkDataset:
    """Events with their ids and, for a TGB data set, the official splits and negatives.

    Attributes:
        name: What tables call it.
        events: `src`, `dst`, `t` and perhaps `msg` and `edge_type`, in time order.
        ids: The map between node numbers and the data's own ids.
        x: `[N, F]` node features, if there are any.
        node_type: `[N]` the type of each node, in a `thgl-` set.
        train_mask: `[E]` the official training events, if there is an official split.
        val_mask: `[E]` the official validation events.
        test_mask: `[E]` the official test events.
        read_options: Options of `read_events` that read a later file like the one this came from.

    Example:
        >>> import pandas as pd
        >>> from tgplug.io import read_events
        >>> events, ids = read_events(pd.DataFrame({"user": ["ann"], "item": ["mug"], "time": [1]}))
        >>> LinkDataset(name="shop", events=events, ids=ids)
        LinkDataset('shop', events=1, nodes=2, bipartite=True)
    """

    name: str
    events: TemporalData
    ids: IdMap
    x: Tensor | None = None
    node_type: Tensor | None = None
    train_mask: Tensor | None = None
    val_mask: Tensor | None = None
    test_mask: Tensor | None = None
    read_options: dict[str, Any] = field(default_factory=dict)
    _read_negatives: Callable[[str], Sequence[Tensor]] | None = None
    _read_affinities: Callable[[str], Iterator[Affinities]] | None = None

    def negatives(self, split: str) -> Sequence[Tensor] | None:
        """The official negative destinations of each event of a split. Each call reads the disk.

        Args:
            split: `"val"` or `"test"`.

        Returns:
            One int64 tensor for each event, in order and of any length; None if there are none.

        Raises:
            DataError: The file of negatives is missing, or belongs to other events.
        """
        require_choice("split", split, ("val", "test"))
        return self._read_negatives(split) if self._read_negatives else None

    def affinities(self, split: str) -> Iterator[Affinities] | None:
        """The labels of a `tgbn-` set.

        Args:
            split: `"train"`, `"val"` or `"test"`.

        Returns:
            `(t, nodes, y)` for each label time in order, where `y` `[n, C]` holds the affinities of
            `nodes` `[n]` for the nodes `0 .. C - 1`. None if the data set has no such labels.
        """
        require_choice("split", split, ("train", "val", "test"))
        return self._read_affinities(split) if self._read_affinities else None

    def __repr__(self) -> str:
        return (
            f"LinkDataset({self.name!r}, events={len(self.events.t)}, nodes={len(self.ids)}, "
            f"bipartite={self.ids.bipartite})"
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OpenTemporalGraph:
    """A class-incremental data set in TGB's shape: `TemporalData` and masks.

    Attributes:
        name: What tables call it.
        events: `src`, `dst` and `t`, each `[E]`, in time order.
        x: `[N, F]` node features.
        y: `[N]` index into `class_names`, or -1 for a node with no label.
        class_names: The classes, in order of arrival.
        node_task: `[N]` the task in which a node arrives.
        event_task: `[E]` the task in which an event arrives, never before either of its ends.
        split: `[N]` 0 for training, 1 for validation, 2 for testing, -1 for no label.
        n_id: `[N]` each node's number in the input that the graph was built from.

    Example:
        >>> from tgplug.datasets import synthetic_open_graph
        >>> graph = synthetic_open_graph(num_tasks=2, nodes_per_class=10)
        >>> graph.y[graph.mask(1, "test")]
        tensor([3, 4, 5])
    """

    name: str
    events: TemporalData
    x: Tensor
    y: Tensor
    class_names: tuple[str, ...]
    node_task: Tensor
    event_task: Tensor
    split: Tensor
    n_id: Tensor

    @property
    def num_nodes(self) -> int:
        return len(self.y)

    @property
    def num_tasks(self) -> int:
        return int(self.node_task.max()) + 1

    def mask(self, task: int, split: str) -> Tensor:
        """`[N]` which nodes are the `"train"`, `"val"` or `"test"` nodes of `task`."""
        require_choice("task", task, range(self.num_tasks))
        require_choice("split", split, SPLITS)
        return (self.node_task == task) & (self.split == SPLITS.index(split))

    def task_events(self, task: int) -> TemporalData:
        """The events that arrive with `task`. They may be older than an earlier task's."""
        require_choice("task", task, range(self.num_tasks))
        mine = self.event_task == task
        return TemporalData(**{key: self.events[key][mine] for key in ("src", "dst", "t")})

    def __repr__(self) -> str:
        return (
            f"OpenTemporalGraph({self.name!r}, nodes={self.num_nodes}, "
            f"events={len(self.event_task)}, classes={len(self.class_names)}, "
            f"tasks={self.num_tasks})"
        )


def build_open_graph(
    events: TemporalData,
    labels: ArrayLike,
    *,
    x: ArrayLike | None = None,
    tasks: int | Sequence[Sequence[Any]],
    order: Literal["time", "random"] = "time",
    seed: int = 0,
    name: str = "open graph",
) -> OpenTemporalGraph:
    """Cut a node-labelled event stream into tasks, and split each class 80/10/10.

    An event belongs to the later task of its two ends. Nodes with no label are there from the
    start. Nodes of a class that is in no task are dropped, and the rest renumbered (see `n_id`).

    Args:
        events: Events among the nodes `0..N-1`. Their `msg` is not kept.
        labels: `[N]` strings or integers; `None` or NaN for no label.
        x: `[N, F]` node features. Without them, nodes get seeded random ones.
        tasks: The number of classes a task, or each task's classes.
        order: With a number of classes, whether they arrive by their first event or at random.
        seed: Seed of the split, the random order and the random features.
        name: What tables call the graph.

    Returns:
        The graph, with its tasks and splits.

    Raises:
        DataError: The events, labels and features do not fit each other.
        SettingError: `tasks` lists a class twice, or one that no node has.

    Example:
        >>> events = TemporalData(*torch.tensor([[0, 2], [1, 1], [10, 20]]))
        >>> build_open_graph(events, ["tea", "tea", "jam"], tasks=1).event_task
        tensor([0, 1])
    """
    require_choice("order", order, ("time", "random"))
    codes, names = class_codes(labels)
    rows = as_events(events).to(torch.device("cpu"))
    src, dst = (node_numbers(end.numpy(), len(codes)) for end in (rows.src, rows.dst))
    if isinstance(tasks, Sequence):
        groups = _named_groups(tasks, names)
    else:
        require_count("tasks", tasks)
        if order == "random":
            arrival = np.random.default_rng([abs(seed), 0]).permutation(len(names))
        else:
            ends = np.stack([src, dst], axis=1).ravel()
            arrival = pd.unique(np.concatenate([codes[ends], codes]))
            arrival = arrival[arrival >= 0]
        groups = [arrival[start : start + tasks] for start in range(0, len(names), tasks)]
    task_of_class = np.full(len(names), -1)
    for task, group in enumerate(groups):
        task_of_class[group] = task
    node_task = np.where(codes < 0, 0, task_of_class[codes])
    kept = node_task >= 0
    number = np.cumsum(kept) - 1
    inside = kept[src] & kept[dst]
    links = sorted_events(number[src[inside]], number[dst[inside]], rows.t.numpy()[inside])
    arrival = np.concatenate(groups)
    y = pd.Index(arrival).get_indexer(codes[kept]).astype(np.int64)
    arrives = torch.from_numpy(node_task[kept])
    return OpenTemporalGraph(
        name=name,
        events=links,
        x=_features(x, kept, seed),
        y=torch.from_numpy(y),
        class_names=tuple(str(names[code]) for code in arrival),
        node_task=arrives,
        event_task=torch.maximum(arrives[links.src], arrives[links.dst]),
        split=torch.from_numpy(_split(y, seed)),
        n_id=torch.from_numpy(np.flatnonzero(kept)),
    )


def _split(y: NDArray, seed: int) -> NDArray:
    """A tenth of each class to test and a tenth to validate; a class of three has one of each."""
    shuffled = np.random.default_rng([abs(seed), 1]).permutation(len(y))
    by_class = pd.Series(y[shuffled]).groupby(y[shuffled])
    rank = by_class.cumcount().to_numpy()
    size = by_class.transform("size").to_numpy()
    tenth = np.maximum((size + 5) // 10, size >= 3)
    split = np.empty(len(y), np.int64)
    split[shuffled] = np.select([rank < tenth, rank < 2 * tenth], [2, 1], 0)
    return np.where(y < 0, -1, split)


def _features(x: ArrayLike | None, kept: NDArray, seed: int) -> Tensor:
    if x is None:
        with seeded(torch.device("cpu"), seed, "node features"):
            return torch.randn(int(kept.sum()), RANDOM_FEATURES, device="cpu")
    rows = np.asarray(x.detach().cpu() if isinstance(x, Tensor) else x)
    if rows.ndim != 2 or len(rows) != len(kept) or rows.dtype.kind not in "biuf":
        raise DataError(f"x must hold a row of numbers for each of {len(kept)} nodes: {rows.shape}")
    features = torch.from_numpy(rows[kept]).float()
    if not features.isfinite().all():
        raise DataError("x holds NaN or infinite values. Fill them in or drop those nodes.")
    return features


def class_codes(labels: ArrayLike) -> tuple[NDArray, list[Any]]:
    values = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels, dtype=object)
    if values.ndim != 1 or pd.isna(values).all():
        raise DataError("labels must hold one entry a node, and at least one node needs a label.")
    codes, names = pd.factorize(values)
    return codes, list(names)


def _named_groups(tasks: Sequence[Sequence[Any]], names: list[Any]) -> list[NDArray]:
    groups = [pd.Index(names, dtype=object).get_indexer(list(task)) for task in tasks]
    if not groups or not all(len(group) and group.min() >= 0 for group in groups):
        raise SettingError("Each task must list one or more classes that occur in labels.")
    if not pd.Index(np.concatenate(groups)).is_unique:
        raise SettingError("A class is listed twice in tasks. List it where it first arrives.")
    return groups


def node_numbers(ids: NDArray, count: int) -> NDArray:
    if len(ids) and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= count):
        raise DataError(f"Nodes must be whole numbers from 0 to {count - 1}, one for each label.")
    return ids.astype(np.int64)


def sorted_events(src: NDArray, dst: NDArray, t: NDArray) -> TemporalData:
    order = np.argsort(t, kind="stable")
    columns = {"src": src, "dst": dst, "t": t}
    return TemporalData(**{key: torch.from_numpy(value[order]) for key, value in columns.items()})


def synthetic_open_graph(
    *, num_tasks: int = 4, classes_per_task: int = 3, nodes_per_class: int = 200, seed: int = 0
) -> OpenTemporalGraph:
    """Synthetic data: Gaussian classes that arrive month by month and link mostly to their own.

    Features alone are noisy, so a model has to use the graph. Figures measured on this stream say
    nothing about real data.

    Args:
        num_tasks: How many groups of classes arrive.
        classes_per_task: How many classes arrive at once.
        nodes_per_class: The size of each class.
        seed: Seed of the graph and its split.

    Returns:
        The graph, with its tasks and splits.

    Raises:
        SettingError: A count is not a whole number of at least 1.

    Example:
        >>> synthetic_open_graph(num_tasks=2, nodes_per_class=10).num_nodes
        60
    """
    require_count("num_tasks", num_tasks)
    require_count("classes_per_task", classes_per_task)
    require_count("nodes_per_class", nodes_per_class, least=2)
    random = np.random.default_rng([abs(seed), 2])
    num_classes = num_tasks * classes_per_task
    y = np.repeat(np.arange(num_classes), nodes_per_class)
    x = random.normal(size=(num_classes, FEATURES))[y]
    x += NOISE * random.normal(size=x.shape)
    src = np.repeat(np.arange(len(y)), EVENTS_PER_NODE)
    task = y[src] // classes_per_task
    arrived = random.integers((task + 1) * classes_per_task)
    other = np.where(random.random(len(src)) < SAME_CLASS, y[src], arrived)
    # A step of at least one within the class rules out self-loops.
    place = (src + random.integers(1, nodes_per_class, len(src))) % nodes_per_class
    t = task * TASK_SECONDS + random.integers(TASK_SECONDS, size=len(src))
    return build_open_graph(
        sorted_events(src, other * nodes_per_class + place, t),
        y,
        x=x / NOISE,
        tasks=np.arange(num_classes).reshape(num_tasks, -1).tolist(),
        seed=seed,
        name="synthetic",
    )
