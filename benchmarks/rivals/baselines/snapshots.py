"""The baselines that read the last few periods as a sequence of graphs."""

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import elu, logsigmoid, softplus
from torch_geometric.nn import GATConv, GCNConv, LGConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.nn.models import GCN
from torch_geometric.utils import add_self_loops, scatter, softmax, to_torch_csr_tensor

from benchmarks.rivals.baselines.bases import DIM, SnapshotModel
from tgplug.core import TrainingStage

HEADS = 4
INTERVENTIONS = 1000
PENALTY_WEIGHT = 0.01


class EvolveGCN(SnapshotModel):
    """EvolveGCN-O (Pareja et al., AAAI 2020): a GCN whose weights a GRU moves at each snapshot."""

    def __init__(self, num_nodes: int, size: int) -> None:
        super().__init__(num_nodes, size)
        self.first_weights = nn.Parameter(torch.empty(2, DIM, DIM).uniform_(-1, 1) / DIM**0.5)
        self.cells = nn.ModuleList(nn.GRUCell(DIM, DIM) for _ in self.first_weights)
        self.conv, self.activation = LGConv(), nn.RReLU()

    def encode(self, x: Tensor, graphs: list[Tensor]) -> Tensor:
        # The weights evolve without looking at the graphs, so only the last graph counts.
        edges, _ = add_self_loops(graphs[-1], num_nodes=len(x))
        for columns, cell in zip(self.first_weights, self.cells, strict=True):
            for _ in graphs:
                columns = cell(columns, columns)
            x = self.activation(self.conv(x @ columns.T, edges))
        return x


class Euler(SnapshotModel):
    """Euler (King and Huang, NDSS 2022): a GCN on each snapshot, then a GRU along each node.

    Unlike the authors' code, it drops no edges in training.
    """

    def __init__(self, num_nodes: int, size: int) -> None:
        super().__init__(num_nodes, size)
        self.gcn, self.dropout = GCN(DIM, DIM, num_layers=2, dropout=0.25), nn.Dropout(0.25)
        self.gru, self.out = nn.GRU(DIM, DIM), nn.Linear(DIM, DIM)

    def encode(self, x: Tensor, graphs: list[Tensor]) -> Tensor:
        steps = torch.stack([self.gcn(x, graph) for graph in graphs]).tanh()
        return self.out(self.dropout(self.gru(self.dropout(steps))[0][-1]))


class DySAT(SnapshotModel):
    """DySAT (Sankar et al., WSDM 2020): attention over neighbours, then over a node's snapshots.

    Unlike the authors' code, it has no random-walk loss and no dropout of attention.
    """

    def __init__(self, num_nodes: int, size: int) -> None:
        super().__init__(num_nodes, size)
        self.structural = GATConv(DIM, DIM // HEADS, heads=HEADS)
        self.positions = nn.Parameter(nn.init.xavier_uniform_(torch.empty(self.snapshots, DIM)))
        self.query, self.key, self.value = (nn.Linear(DIM, DIM, bias=False) for _ in range(3))
        self.feed_forward = nn.Linear(DIM, DIM)

    def encode(self, x: Tensor, graphs: list[Tensor]) -> Tensor:
        steps = torch.stack([elu(self.structural(x, g)) for g in graphs], dim=1) + self.positions
        # Only the last snapshot's output is needed, and it may attend to all the others.
        query, key, value = (
            z.view(len(x), -1, HEADS, DIM // HEADS)
            for z in (self.query(steps[:, -1]), self.key(steps), self.value(steps))
        )
        attention = ((query * key).sum(3, keepdim=True) / len(graphs) ** 0.5).softmax(1)
        z = (attention * value).sum(1).flatten(1)
        return z + self.feed_forward(z).relu()


def conv(inputs: int, outputs: int) -> GCNConv:
    return GCNConv(inputs * DIM, outputs * DIM, normalize=False)


def gaussian(both: Tensor) -> Normal:
    mean, spread = both.chunk(2, dim=1)
    return Normal(mean, softplus(spread) + 1e-6, validate_args=False)


class VGRNN(SnapshotModel):
    """VGRNN (Hajiramezanali et al., NeurIPS 2019): a VAE a snapshot, whose prior a GRU carries.

    The prior's mean predicts the next snapshot. The authors train on the variational bound alone;
    here that bound is added to the loss on the predicted links.
    """

    def __init__(self, num_nodes: int, size: int) -> None:
        super().__init__(num_nodes, size)
        self.encoder, self.posterior = conv(2, 1), conv(1, 2)
        self.prior = nn.Sequential(nn.Linear(DIM, DIM), nn.ReLU(), nn.Linear(DIM, 2 * DIM))
        self.of_latent = nn.Linear(DIM, DIM)
        self.gates, self.candidate = conv(3, 2), conv(3, 1)

    def unroll(self, x: Tensor, graphs: list[Tensor]) -> tuple[Tensor, list[tuple]]:
        """The last state, and each snapshot's earlier state, posterior and latent vectors."""
        x, state, steps = x.relu(), torch.zeros_like(x), []
        for graph in graphs:
            adjacency = to_torch_csr_tensor(*gcn_norm(graph, num_nodes=len(x)), size=len(x))
            hidden = self.encoder(torch.cat([x, state], dim=1), adjacency).relu()
            posterior = gaussian(self.posterior(hidden, adjacency))
            z = posterior.rsample() if self.training else posterior.mean
            steps.append((state, posterior, z))
            inputs = torch.cat([x, self.of_latent(z).relu()], dim=1)
            gates = self.gates(torch.cat([inputs, state], dim=1), adjacency)
            keep, reset = gates.sigmoid().chunk(2, dim=1)
            candidate = self.candidate(torch.cat([inputs, reset * state], dim=1), adjacency)
            state = candidate.tanh().lerp(state, keep)
        return state, steps

    def encode(self, x: Tensor, graphs: list[Tensor]) -> Tensor:
        return gaussian(self.prior(self.unroll(x, graphs)[0])).mean

    def training_stages(self) -> list[TrainingStage]:
        return [TrainingStage(self, self.score, penalty=self.negative_bound)]

    def negative_bound(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        """The mean over the snapshots, with the authors' weight of 1 / nodes on the divergence."""
        x, _, graphs = self.window(src[:0], int(self.history.bound(t.min()[None])))
        total = x.new_zeros(())
        for graph, (state, posterior, z) in zip(graphs, self.unroll(x, graphs)[1], strict=True):
            if graph.numel():
                one, other, false = (
                    z[graph[0]],
                    z[graph[1]],
                    z[torch.randint_like(graph[1], len(z))],
                )
                misses = softplus(-(one * other).sum(1)) + softplus((one * false).sum(1))
                divergence = kl_divergence(posterior, gaussian(self.prior(state))).sum(1).mean()
                total = total + misses.mean() / 2 + divergence / len(z)
        return total / len(graphs)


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
    """DIDA (Zhang et al., NeurIPS 2022): attention splits the past into invariant and variant.

    Only the invariant part predicts. A penalty asks that its loss stay the same when the prediction
    is scaled by the variant part's for other pairs.
    """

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
        return PENALTY_WEIGHT * (losses.mean() + (INTERVENTIONS * losses).var())
