"""DySAT (Sankar et al., WSDM 2020): attention over neighbours, then over a node's snapshots."""

import torch
from torch import Tensor, nn
from torch.nn.functional import elu
from torch_geometric.nn import GATConv

from benchmarks.rivals.baselines.graphs import DIM, SnapshotModel

HEADS = 4


class DySAT(SnapshotModel):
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
