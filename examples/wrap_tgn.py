"""Wrap a stock PyG TGN, train it, update it and ask it for recommendations."""

import torch
from torch_geometric.nn import TGNMemory, TransformerConv
from torch_geometric.nn.models.tgn import IdentityMessage, LastAggregator, LastNeighborLoader

import tgplug

events = tgplug.datasets.load("collegemsg").events[:2400]
history, today = events[:2000], events[2000:]
torch.manual_seed(0)
dim = 32


# The model that you already have.
class Attention(torch.nn.Module):
    def __init__(self, time_enc):
        super().__init__()
        self.time_enc = time_enc
        self.conv = TransformerConv(dim, dim // 2, heads=2, dropout=0.1, edge_dim=dim)

    def forward(self, z, last_update, edge_index, t, msg):
        age = self.time_enc((last_update[edge_index[0]] - t).to(z.dtype))
        return self.conv(z, edge_index, torch.cat([age, msg], dim=-1))


class LinkPredictor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.src, self.dst, self.out = (torch.nn.Linear(dim, n) for n in (dim, dim, 1))

    def forward(self, z_src, z_dst):
        return self.out((self.src(z_src) + self.dst(z_dst)).relu())


memory = TGNMemory(events.num_nodes, 0, dim, dim, IdentityMessage(0, dim, dim), LastAggregator())
gnn, link_pred = Attention(memory.time_enc), LinkPredictor()
neighbor_loader = LastNeighborLoader(events.num_nodes, size=10)

# What tgplug adds.
model = tgplug.from_tgn(
    memory, gnn, link_pred, neighbor_loader, time_origin=events.t[0], time_unit=3600
)
tgplug.check_model(model, history)
online = tgplug.OnlineMetaWrapper(tgplug.RecencyPrior(model), negatives=64)
online.fit(history, periods=5, epochs=1)

report = online.update(today)
print(f"Added {report.events} events, and serves the {report.serving} weights.")
best, scores = online.recommend([8, 40], k=5)
print(best)
print(scores)
