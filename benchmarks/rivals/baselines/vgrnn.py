"""VGRNN (Hajiramezanali et al., NeurIPS 2019): a graph VAE a snapshot, whose prior a GRU carries.

The prior's mean predicts the next snapshot. The authors train on the variational bound alone; here
that bound is added to the loss on the predicted links.
"""

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import softplus
from torch_geometric.nn import GCNConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_torch_csr_tensor

from benchmarks.rivals.baselines.graphs import DIM, SnapshotModel
from tgplug.core import TrainingStage


def conv(inputs: int, outputs: int) -> GCNConv:
    return GCNConv(inputs * DIM, outputs * DIM, normalize=False)


def gaussian(both: Tensor) -> Normal:
    mean, spread = both.chunk(2, dim=1)
    return Normal(mean, softplus(spread) + 1e-6, validate_args=False)


class VGRNN(SnapshotModel):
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
