"""DIDA (Zhang et al., NeurIPS 2022): attention splits a node's past into invariant and variant.

Only the invariant part predicts. A penalty asks that its loss stay the same when the prediction is
scaled by the variant part's for other pairs.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid
from torch_geometric.utils import scatter, softmax

from benchmarks.rivals.baselines.graphs import DIM, SnapshotModel
from tgplug.core import TrainingStage

HEADS, INTERVENTIONS, WEIGHT = 4, 1000, 0.01


class Disentangle(nn.Module):
    def __init__(self, snapshots: int) -> None:
        super().__init__()
        self.times = nn.Parameter(torch.randn(snapshots, 1, DIM) / DIM)
        self.project, self.mask = nn.Linear(DIM, 3 * DIM), nn.Parameter(torch.ones(DIM))
        wide = nn.Linear(DIM, 2 * DIM), nn.GELU(), nn.Linear(2 * DIM, DIM)
        self.feed_forward = nn.Sequential(nn.LayerNorm(DIM), *wide)

    def forward(self, x: Tensor, graphs: list[Tensor], first: int) -> Tensor:
        """Both parts [2, T - first, n, DIM] of `x` [T, n, DIM], from snapshot `first` on."""
        size, parts = x.size(1), []
        projected = self.project(x + self.times).flatten(0, 1)
        query, key, value = projected.unflatten(1, (3, HEADS, DIM // HEADS)).unbind(1)
        for now in range(first, len(graphs)):
            # A node attends to its neighbours in each snapshot so far, as they were then.
            other = torch.cat([graphs[then][0] + then * size for then in range(now + 1)])
            node = torch.cat([graph[1] for graph in graphs[: now + 1]])
            match = (query.index_select(0, node + now * size) * key.index_select(0, other)).sum(2)
            match, messages = match / (DIM // HEADS) ** 0.5, value.index_select(0, other)
            invariant, variant = (
                scatter(softmax(m, node, num_nodes=size)[..., None] * messages, node, 0, size)
                for m in (match, -match)
            )
            invariant = invariant.flatten(1) * self.mask.softmax(0) + x[now]
            parts.append(torch.stack([invariant, variant.flatten(1)]))
        z = torch.stack(parts, dim=1)
        return z + self.feed_forward(z)


class DIDA(SnapshotModel):
    def __init__(self, num_nodes: int, size: int) -> None:
        super().__init__(num_nodes, size)
        self.lower, self.upper = Disentangle(self.snapshots), Disentangle(self.snapshots)

    def parts(self, x: Tensor, graphs: list[Tensor]) -> Tensor:
        """Invariant and variant embeddings [2, n, DIM] after the last snapshot."""
        hidden = self.lower(x.expand(len(graphs), -1, -1), graphs, 0).sum(0).relu()
        return self.upper(hidden, graphs, len(graphs) - 1)[:, 0]

    def encode(self, x: Tensor, graphs: list[Tensor]) -> Tensor:
        return self.parts(x, graphs)[0]

    def training_stages(self) -> list[TrainingStage]:
        return [TrainingStage(self, self.score, penalty=self.invariance)]

    def invariance(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        """On the true links and as many false ones, at the scale of the authors' code."""
        nodes = torch.cat([src, dst, dst[torch.randperm(len(dst))]])
        x, asked, graphs = self.window(nodes, int(self.history.bound(t.min()[None])))
        z = self.parts(x, graphs).index_select(1, asked).view(2, 3, -1, DIM)
        (true, false), variant = (z[:, :1] * z[:, 1:]).sum(3)
        drawn = variant.detach().flatten()[torch.randint(variant.numel(), (INTERVENTIONS, 1))]
        scale = drawn.sigmoid().sigmoid()
        losses = -(logsigmoid(true) + scale.log() + (-scale * false.sigmoid()).log1p()).mean(1) / 2
        return WEIGHT * (losses.mean() + (INTERVENTIONS * losses).var())
