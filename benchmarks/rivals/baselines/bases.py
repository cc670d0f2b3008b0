"""What the baselines share: learned ids, and the three ways in which they read the past."""

import torch
from torch import Tensor, nn
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_torch_csr_tensor, to_undirected

from tgplug.core import HistoryModel, TemporalState
from tgplug.graph import Events

DIM = 64


def dots(z_src: Tensor, z_dst: Tensor, column: Tensor) -> Tensor:
    """Products [B, K] of `z_src` [B, D] with the rows `column` [B or 1, K] of `z_dst`."""
    return (z_src @ z_dst.T).gather(1, column.expand(len(z_src), -1))


class IdModel(HistoryModel):
    """Learns a vector for each of a fixed set of ids, and scores dot products of `embeddings`."""

    def __init__(self, num_nodes: int) -> None:
        super().__init__(num_nodes)
        self.max_nodes = num_nodes
        self.ids = nn.Embedding(num_nodes, DIM)
        nn.init.normal_(self.ids.weight, std=0.1)

    def embeddings(self, nodes: Tensor, seen: int) -> Tensor:
        """[n, DIM] for distinct `nodes` [n], from the first `seen` events of the history."""
        raise NotImplementedError

    def logits(self, src: Tensor, dst: Tensor, t: Tensor, seen: int) -> Tensor:
        """As `score_rows`, for times `t` [B] that all come after the same `seen` events."""
        nodes, place = torch.cat([src, dst.flatten()]).unique(return_inverse=True)
        z = self.embeddings(nodes, seen).index_select(0, place)
        return torch.einsum("bd,bkd->bk", z[: len(src)], z[len(src) :].view(*dst.shape, -1))

    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        seen, t = self.history.bound(t).expand(len(src)), t.expand(len(src))
        logits = self.ids.weight.new_zeros(len(src), dst.size(1))
        for count in seen.unique().tolist():
            rows = seen == count
            targets = dst if len(dst) == 1 else dst[rows]
            logits[rows] = self.logits(src[rows], targets, t[rows], count)
        return logits

    def graph(self, first: int, end: int) -> Tensor:
        """The distinct pairs among those events, in both directions [2, E]."""
        events = self.history.events[max(first, 0) : max(end, 0)]
        return to_undirected(torch.stack([events.src, events.dst]), num_nodes=self.num_nodes)


class StaticModel(IdModel):
    """Runs `gnn(x, graph)` on the graph of all pairs so far."""

    def __init__(self, num_nodes: int, gnn: nn.Module) -> None:
        super().__init__(num_nodes)
        self.gnn = gnn
        self._cached: tuple[tuple[int, int], Tensor] | None = None

    def prepared(self, edge_index: Tensor) -> Tensor:
        """The graph as `gnn` takes it. A sparse matrix is far faster than an edge list."""
        return to_torch_csr_tensor(edge_index, size=self.num_nodes)

    def edges(self, seen: int) -> Tensor:
        key = self.history.revision, seen
        if self._cached is None or self._cached[0] != key:
            self._cached = key, self.prepared(self.graph(0, seen))
        return self._cached[1]

    def normalised(self, edge_index: Tensor, *, self_loops: bool) -> Tensor:
        """The sparse matrix with each edge divided by the root of its ends' degrees."""
        edges = gcn_norm(edge_index, num_nodes=self.num_nodes, add_self_loops=self_loops)
        return to_torch_csr_tensor(*edges, size=self.num_nodes)

    def __getstate__(self) -> dict:
        return super().__getstate__() | {"_cached": None}  # A sparse matrix cannot be copied.

    def embeddings(self, nodes: Tensor, seen: int) -> Tensor:
        return self.gnn(self.ids.weight, self.edges(seen)).index_select(0, nodes)


class SnapshotModel(IdModel):
    """Runs `encode` on the last few snapshots, each the graph of `size` events."""

    snapshots = 3

    def __init__(self, num_nodes: int, size: int) -> None:
        super().__init__(num_nodes)
        self.size = size

    def encode(self, x: Tensor, graphs: list[Tensor]) -> Tensor:
        """Embeddings [n, DIM] after the last of `graphs`, which are oldest first."""
        raise NotImplementedError

    def window(self, nodes: Tensor, seen: int) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The ids' vectors, the rows of `nodes` among them, and the snapshots over those rows."""
        ends = [seen - age * self.size for age in reversed(range(self.snapshots))]
        parts = [nodes, *(self.graph(end - self.size, end).flatten() for end in ends)]
        # Other nodes have no edge in these snapshots, and so no effect.
        used, place = torch.cat(parts).unique(return_inverse=True)
        asked, *graphs = place.split(list(map(len, parts)))
        return self.ids(used), asked, [graph.view(2, -1) for graph in graphs]

    def embeddings(self, nodes: Tensor, seen: int) -> Tensor:
        x, asked, graphs = self.window(nodes, seen)
        return self.encode(x, graphs).index_select(0, asked)


Period = dict[str, Tensor]
"""What came before a period, and under `start` the number of its first event."""


class PeriodModel(IdModel):
    """A period is one call of `observe`."""

    looks_back = False

    def __init__(self, num_nodes: int) -> None:
        super().__init__(num_nodes)
        self.stored = Stored(self)
        self.add_state("stored", self.stored)

    def blank(self) -> Period:
        """The tensors before any event."""
        raise NotImplementedError

    def carried(self, period: Period, end: int) -> Period:
        """The tensors that `period` hands on, if it ends before event `end`."""
        raise NotImplementedError

    def period(self, seen: int) -> Period:
        """The one that holds the last of the first `seen` events."""
        previous, newest = self.stored.periods
        return newest if seen > newest["start"] else previous


class Stored(TemporalState):
    """The last two periods. The older answers a query at the very time when the newest began."""

    def __init__(self, model: PeriodModel) -> None:
        self.model = model
        self.reset()

    def append(self, events: Events) -> None:
        t, newest = self.model.history.events.t, self.periods[1]
        start = len(t) - len(events)
        if not start or t[start] > t[start - 1]:
            carried = self.model.carried(newest, start)
            self.periods = newest, carried | {"start": torch.tensor(start)}

    def snapshot(self, nodes: Tensor | None = None) -> dict[str, Tensor]:
        return {f"{k}{age}": v for age in (0, 1) for k, v in self.periods[age].items()}

    def restore(self, state: dict[str, Tensor], *, partial: bool = False) -> None:
        self.periods = tuple({k: state[f"{k}{age}"] for k in self.periods[0]} for age in (0, 1))

    def reset(self) -> None:
        blank = self.model.blank() | {"start": torch.tensor(0)}
        self.periods = blank, blank

    def truncate(self, count: int) -> None:
        self.periods = tuple(p | {"start": p["start"] - count} for p in self.periods)
