"""Wrap a two-layer TGAT, then fit, update, recommend, save and load."""

import tempfile

import torch
from torch_geometric.nn import TransformerConv
from torch_geometric.nn.models.tgn import TimeEncoder

import tgplug

events, dim = tgplug.datasets.load("collegemsg").events[:3300], 16
history, today = events[:3000], events[3000:]


class TGAT(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.time_enc = TimeEncoder(dim)
        self.conv1, self.conv2 = (TransformerConv(dim, dim, edge_dim=dim) for _ in range(2))

    def forward(self, x, edge_index, rel_t, msg):
        age = self.time_enc(rel_t)
        return self.conv2(self.conv1(x, edge_index, age).relu(), edge_index, age)


def build():
    ids = torch.nn.Embedding(history.num_nodes, dim)
    return tgplug.from_gnn(TGAT(), x=ids, num_layers=2, num_neighbors=5, time_unit=3600)


online = tgplug.OnlineMetaWrapper(build())
online.fit(history, periods=5, epochs=1)
report = online.update(today)  # New nodes just work.
print(f"Trained on {report.kept} events; accepted: {report.accepted}")

with tempfile.TemporaryDirectory() as folder:
    online.save(folder)
    online = tgplug.OnlineMetaWrapper.load(folder, build())
best, scores = online.recommend([0, 1], k=5, exclude_seen=True)
print(best)
