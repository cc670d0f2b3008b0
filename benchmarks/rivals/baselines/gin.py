"""The graph isomorphism network (Xu et al., ICLR 2019): an MLP over the sum of neighbours."""

from torch_geometric.nn import models

from benchmarks.rivals.baselines.graphs import DIM, StaticModel


class GIN(StaticModel):
    def __init__(self, num_nodes: int) -> None:
        super().__init__(num_nodes, models.GIN(DIM, DIM, num_layers=2, norm="batch_norm"))
