"""The graph attention network (Veličković et al., ICLR 2018), with two layers."""

from torch import Tensor
from torch_geometric.nn import models

from benchmarks.rivals.baselines.graphs import DIM, StaticModel


class GAT(StaticModel):
    def __init__(self, num_nodes: int) -> None:
        super().__init__(num_nodes, models.GAT(DIM, DIM, num_layers=2, heads=2, act="elu"))

    def prepared(self, edge_index: Tensor) -> Tensor:
        return edge_index
