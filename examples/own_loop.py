"""EdgeReducer and NodeDedup in a training loop of your own."""

import torch
from torch.nn.functional import softplus

import tgplug

events = tgplug.datasets.load("collegemsg").events[:4000]
table = torch.nn.Embedding(events.num_nodes, 16)
optimizer = torch.optim.Adam(table.parameters(), lr=0.01)


def encoder(nodes, t):  # Yours: any function or module of nodes and times.
    return table(nodes)


encode, reducer = tgplug.NodeDedup(encoder), tgplug.EdgeReducer(hops=2, window=7 * 86400)
for first in range(2000, len(events), 200):
    batch = events[first : first + 200]
    keep = reducer(batch, events[:first])  # A model with state must still observe all of `batch`.
    if not keep.any():
        continue
    negatives = torch.randint(events.num_nodes, batch.dst.shape)
    nodes = torch.stack([batch.src, batch.dst, negatives])[:, keep]
    z_src, z_dst, z_neg = encode(nodes, batch.t[keep])
    loss = softplus(-(z_src * z_dst).sum(-1)).mean() + softplus((z_src * z_neg).sum(-1)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"NodeDedup spared {encode.saved} of {encode.requested} rows.")
