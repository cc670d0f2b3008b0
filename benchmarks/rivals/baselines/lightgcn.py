"""LightGCN (He et al., SIGIR 2020): the mean of the ids after 0 to 3 rounds of smoothing."""

from torch import Tensor, nn
from torch_geometric.nn import LGConv

from benchmarks.rivals.baselines.graphs import StaticModel


class Smoothing(nn.Module):
    def __init__(self, layers: int = 3) -> None:
        super().__init__()
        self.conv, self.layers = LGConv(normalize=False), layers

    def forward(self, x: Tensor, graph: Tensor) -> Tensor:
        depths = [x]
        for _ in range(self.layers):
            depths.append(self.conv(depths[-1], graph))
        return sum(depths) / len(depths)


class LightGCN(StaticModel):
    def __init__(self, num_nodes: int) -> None:
        super().__init__(num_nodes, Smoothing())

    def prepared(self, edge_index: Tensor) -> Tensor:
        return self.normalised(edge_index, self_loops=False)
