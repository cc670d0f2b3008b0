# %% [markdown]
# # How do I give my TGAT a history?
#
# Hand tgplug a plain message-passing module, and let it keep the events and sample the neighbours.
#
# A TGAT has no memory. It embeds a node by attending to the node's latest events, so someone has to
# store those events and look them up. With `from_gnn` you write only the layers.

# %%
import copy

import matplotlib.pyplot as plt
import torch
from torch_geometric.nn import TransformerConv
from torch_geometric.nn.models.tgn import TimeEncoder

import tgplug

torch.manual_seed(0)
events, dim = tgplug.datasets.load("collegemsg").events[:10000], 32


class TGAT(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.time_enc = TimeEncoder(dim)
        self.conv = TransformerConv(dim, dim, edge_dim=dim)

    def forward(self, x, edge_index, rel_t, msg):
        return self.conv(x, edge_index, self.time_enc(rel_t))


ids = torch.nn.Embedding(events.num_nodes, dim)  # These students have no features.
torch.nn.init.normal_(ids.weight, std=0.1)
model = tgplug.from_gnn(TGAT(), x=ids, num_layers=1, num_neighbors=10, time_unit=3600)
tgplug.check_model(model, events)

# %% [markdown]
# `check_model` raises an error if a model can see the future, or if scoring changes its state. This
# one passes, so train it on the first 6,000 messages and ask whom two students will write to.

# %%
online = tgplug.OnlineMetaWrapper(model).fit(events[:6000], periods=12)
best, scores = online.recommend([8, 40], k=5)
print(best)

# %% [markdown]
# ## Test, then update
#
# The other messages arrive in batches of 500. Before each update, count how many of them go to one
# of the sender's top 20. A copy of the wrapper only *observes* the messages: they become neighbours
# that it can attend to, but its weights stay as they are.

# %%
frozen = copy.deepcopy(online)


def hit_rate(wrapper, batch):
    best, _ = wrapper.recommend(batch.src, k=20)
    return (best == batch.dst[:, None]).any(dim=1).float().mean().item()


hits = {"observe": [], "update": []}
for first in range(6000, 10000, 500):
    batch = events[first : first + 500]
    hits["observe"].append(hit_rate(frozen, batch))
    hits["update"].append(hit_rate(online, batch))
    frozen.observe(batch)
    online.update(batch)

for (name, rates), style in zip(hits.items(), ["-o", "-s"], strict=True):
    print(f"{name:8} {sum(rates) / len(rates):.1%}")
    plt.plot(range(1, 9), rates, style, label=name)
plt.xlabel("Batch of new messages")
plt.ylabel("Share sent to the top 20")
plt.ylim(bottom=0)
plt.legend()
plt.show()

# %% [markdown]
# Both start from the same model, and the updated one pulls ahead. [Wrap a TGAT](../wrap-tgat.md)
# lists everything that your `forward` can ask for, such as edge types.

# %% tags=["check"]
assert hits["update"][0] == hits["observe"][0]
assert sum(hits["update"]) > 1.1 * sum(hits["observe"])
