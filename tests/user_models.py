"""Models written the way a user would write them, knowing nothing of tgplug."""

import torch
from torch import nn
from torch_geometric.data import TemporalData
from torch_geometric.nn import TGNMemory, TransformerConv
from torch_geometric.nn.models.tgn import (
    IdentityMessage,
    LastAggregator,
    LastNeighborLoader,
    MeanAggregator,
    TimeEncoder,
)


class GraphAttention(nn.Module):
    def __init__(self, in_channels, out_channels, msg_dim, time_enc, dropout=0.1):
        super().__init__()
        self.time_enc = time_enc
        edge_dim = msg_dim + time_enc.out_channels
        self.conv = TransformerConv(
            in_channels, out_channels // 2, heads=2, dropout=dropout, edge_dim=edge_dim
        )

    def forward(self, x, last_update, edge_index, t, msg):
        age = self.time_enc((last_update[edge_index[0]] - t).to(x.dtype))
        return self.conv(x, edge_index, torch.cat([age, msg], dim=-1))


class LinkPredictor(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.src, self.dst, self.out = nn.Linear(dim, dim), nn.Linear(dim, dim), nn.Linear(dim, 1)

    def forward(self, z_src, z_dst):
        return self.out((self.src(z_src) + self.dst(z_dst)).relu())


class MLPMessage(nn.Module):
    def __init__(self, msg_dim, dim):
        super().__init__()
        self.out_channels = dim
        self.lin = nn.Linear(msg_dim + 3 * dim, dim)

    def forward(self, z_src, z_dst, raw_msg, t_enc):
        return self.lin(torch.cat([z_src, z_dst, raw_msg, t_enc], dim=-1)).tanh()


class TGAT(nn.Module):
    def __init__(self, in_channels, dim, msg_dim, dropout=0.1):
        super().__init__()
        self.time_enc = TimeEncoder(dim)
        options = {"heads": 2, "dropout": dropout, "edge_dim": dim + msg_dim}
        self.conv1 = TransformerConv(in_channels, dim // 2, **options)
        self.conv2 = TransformerConv(dim, dim // 2, **options)

    def forward(self, x, edge_index, rel_t, msg):
        edge_attr = torch.cat([self.time_enc(rel_t), msg], dim=-1)
        return self.conv2(self.conv1(x, edge_index, edge_attr).relu(), edge_index, edge_attr)


def stock_tgn(num_nodes, msg_dim, *, dim=8, x_dim=0, mean=False, dropout=0.1, size=10, seed=0):
    """`memory, gnn, link_pred, neighbor_loader`; with `mean`, its own messages, averaged."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        message = MLPMessage(msg_dim, dim) if mean else IdentityMessage(msg_dim, dim, dim)
        aggregator = MeanAggregator() if mean else LastAggregator()
        memory = TGNMemory(num_nodes, msg_dim, dim, dim, message, aggregator)
        gnn = GraphAttention(dim + x_dim, dim, msg_dim, memory.time_enc, dropout)
        return memory, gnn, LinkPredictor(dim), LastNeighborLoader(num_nodes, size)


def stock_tgat(num_nodes, msg_dim, *, dim=8, sparse=False, dropout=0.1, seed=0):
    """`gnn, link_pred, ids`."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        ids = nn.Embedding(num_nodes, dim, sparse=sparse)
        return TGAT(dim, dim, msg_dim, dropout), LinkPredictor(dim), ids


def stream(count=240, *, sources=12, items=8, msg_dim=2, bipartite=True, ties=True, seed=0):
    """Events in which each source mostly returns to one favourite destination."""
    generator = torch.Generator().manual_seed(seed)

    def draw(high):
        return torch.randint(high, (count,), generator=generator)

    src = draw(sources)
    dst = torch.where(draw(10) < 7, (src + 1) % items, draw(items)) + (sources if bipartite else 0)
    t = (draw(3) + (not ties)).cumsum(0) + 1
    msg = torch.randn(count, msg_dim, generator=generator) if msg_dim else None
    return TemporalData(src=src, dst=dst, t=t, msg=msg)
