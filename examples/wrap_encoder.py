"""A model that samples its own neighbours: it averages the ids of a node's last ten partners."""

import torch

import tgplug


class RecentPartners(torch.nn.Module):
    def __init__(self, num_nodes):
        super().__init__()
        self.ids, self.mix = torch.nn.Embedding(num_nodes, 32), torch.nn.Linear(64, 32)

    def forward(self, nodes, t, history):
        near = history.neighbors(nodes, t, 10)  # Strictly before `t`.
        heard = (self.ids(near.n_id) * near.mask.unsqueeze(-1)).mean(1)
        return self.mix(torch.cat([self.ids(nodes), heard], dim=1))


events = tgplug.datasets.load("collegemsg").events[:2400]
model = tgplug.from_encoder(RecentPartners(events.num_nodes))
online = tgplug.OnlineMetaWrapper(model).fit(events[:2000], periods=4, epochs=1)
print(online.update(events[2000:]))
