"""The baselines that ignore the order of events."""

from torch import Tensor, nn
from torch_geometric.nn import LGConv, models

from benchmarks.rivals.baselines.bases import DIM, IdModel, StaticModel


class MF(IdModel):
    """Matrix factorisation (Rendle et al., UAI 2009): the dot product of two learned vectors.

    Read against the version in LightGCN's code. It has no L2 penalty.
    """

    def embeddings(self, nodes: Tensor, seen: int) -> Tensor:
        return self.ids(nodes)


class GAE(StaticModel):
    """The graph auto-encoder (Kipf and Welling, 2016): two GCN layers and a dot product."""

    def __init__(self, num_nodes: int) -> None:
        super().__init__(num_nodes, models.GCN(DIM, DIM, num_layers=2, normalize=False))

    def prepared(self, edge_index: Tensor) -> Tensor:
        return self.normalised(edge_index, self_loops=True)


class GAT(StaticModel):
    """The graph attention network (Veličković et al., ICLR 2018), with two layers."""

    def __init__(self, num_nodes: int) -> None:
        super().__init__(num_nodes, models.GAT(DIM, DIM, num_layers=2, heads=2, act="elu"))

    def prepared(self, edge_index: Tensor) -> Tensor:
        return edge_index


class GIN(StaticModel):
    """The graph isomorphism network (Xu et al., ICLR 2019): an MLP over the sum of neighbours."""

    def __init__(self, num_nodes: int) -> None:
        super().__init__(num_nodes, models.GIN(DIM, DIM, num_layers=2, norm="batch_norm"))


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
    """LightGCN (He et al., SIGIR 2020): the mean of the ids after 0 to 3 rounds of smoothing."""

    def __init__(self, num_nodes: int) -> None:
        super().__init__(num_nodes, Smoothing())

    def prepared(self, edge_index: Tensor) -> Tensor:
        return self.normalised(edge_index, self_loops=False)
