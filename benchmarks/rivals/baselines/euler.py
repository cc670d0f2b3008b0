"""Euler (King and Huang, NDSS 2022): a GCN on each snapshot, then a GRU along each node."""

import torch
from torch import Tensor, nn
from torch_geometric.nn.models import GCN

from benchmarks.rivals.baselines.graphs import DIM, SnapshotModel


class Euler(SnapshotModel):
    def __init__(self, num_nodes: int, size: int) -> None:
        super().__init__(num_nodes, size)
        self.gcn, self.dropout = GCN(DIM, DIM, num_layers=2, dropout=0.25), nn.Dropout(0.25)
        self.gru, self.out = nn.GRU(DIM, DIM), nn.Linear(DIM, DIM)

    def encode(self, x: Tensor, graphs: list[Tensor]) -> Tensor:
        steps = torch.stack([self.gcn(x, graph) for graph in graphs]).tanh()
        return self.out(self.dropout(self.gru(self.dropout(steps))[0][-1]))
