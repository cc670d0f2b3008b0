"""TICR and LTDO in the loop of PyG's TGN example. The lines marked `# +` are all that they add."""

# ruff: noqa: B023, E731
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch_geometric.loader import TemporalDataLoader
from torch_geometric.nn import TGNMemory, TransformerConv
from torch_geometric.nn.models.tgn import IdentityMessage, LastAggregator, LastNeighborLoader

import tgplug

torch.manual_seed(0)
graph = tgplug.datasets.synthetic_open_graph(num_tasks=3, nodes_per_class=100)
x, size = graph.x, graph.num_nodes
labels = graph.y.where(graph.split == 0, -100)  # Only training nodes have a label.


class TGN(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = TGNMemory(size, 1, 16, 16, IdentityMessage(1, 16, 16), LastAggregator())
        self.gnn = TransformerConv(16 + x.size(1), 16, heads=2)

    def forward(self, n_id, edge_index):
        return self.gnn(torch.cat([self.memory(n_id)[0], x[n_id]], dim=1), edge_index)


tgn, head, neighbors = TGN(), nn.Linear(32, 9), LastNeighborLoader(size, size=5)
optimizer = torch.optim.Adam([*tgn.parameters(), *head.parameters()], lr=0.01)
ticr, ltdo = tgplug.TICRRegularizer(tgn, head), tgplug.LTDOLoss()  # +

for task in range(graph.num_tasks):
    for batch in TemporalDataLoader(graph.task_events(task), batch_size=100):
        n_id, edge_index, _ = neighbors(batch.src.unique())
        rows, y = torch.searchsorted(n_id, batch.src), labels[batch.src]
        embed = lambda tgn: tgn(n_id, edge_index)[rows]  # +
        z = embed(tgn)
        logits = head(z)
        loss = cross_entropy(logits, y)
        loss += ticr(embed, z, logits, y) + ltdo([x[batch.src], z])  # +

        events = batch.src, batch.dst, batch.t, torch.zeros(len(y), 1)
        tgn.memory.update_state(*events)
        ticr.observe(lambda tgn: tgn.memory.update_state(*events))  # +
        neighbors.insert(batch.src, batch.dst)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        tgn.memory.detach()
    ticr.end_task(embed, y)  # +
    ltdo.end_task([x[batch.src], z])  # +

    n_id, edge_index, _ = neighbors(torch.arange(size))
    test = graph.mask(0, "test")
    right = head(tgn(n_id, edge_index))[test, :3].argmax(dim=1) == graph.y[test]
    print(f"After task {task + 1}: {right.float().mean():.0%} right among the first task's classes")
