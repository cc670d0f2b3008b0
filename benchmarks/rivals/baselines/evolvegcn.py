"""EvolveGCN-O (Pareja et al., AAAI 2020): a GCN whose weights a GRU moves at each snapshot."""

import torch
from torch import Tensor, nn
from torch_geometric.nn import LGConv
from torch_geometric.utils import add_self_loops

from benchmarks.rivals.baselines.graphs import DIM, SnapshotModel


class EvolveGCN(SnapshotModel):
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
