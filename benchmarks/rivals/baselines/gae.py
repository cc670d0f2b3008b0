"""The graph auto-encoder (Kipf and Welling, 2016): two GCN layers and a dot product."""

from torch import Tensor
from torch_geometric.nn import models

from benchmarks.rivals.baselines.graphs import DIM, StaticModel


class GAE(StaticModel):
    def __init__(self, num_nodes: int) -> None:
        super().__init__(num_nodes, models.GCN(DIM, DIM, num_layers=2, normalize=False))

    def prepared(self, edge_index: Tensor) -> Tensor:
        return self.normalised(edge_index, self_loops=True)
