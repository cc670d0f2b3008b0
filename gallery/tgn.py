# %% [markdown]
# # Does my TGN stay accurate after I deploy it?
#
# Wrap the model of PyG's TGN example without editing it, and compare frozen weights with updates.
#
# The data is the start of CollegeMsg, a log of private messages between students (Panzarasa, Opsahl
# and Carley 2009). The task is to predict whom each student will write to next.
#
# ## The model that you already have

# %%
import matplotlib.pyplot as plt
import torch
from torch_geometric.nn import TGNMemory, TransformerConv
from torch_geometric.nn.models.tgn import IdentityMessage, LastAggregator, LastNeighborLoader

import tgplug

torch.manual_seed(0)
events, dim = tgplug.datasets.load("collegemsg").events[:9000], 32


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

# %% [markdown]
# ## Wrap it
#
# `from_tgn` borrows the four objects. The two time options make the model count in hours from the
# first message, since an untrained time encoder cannot cope with raw Unix times.
#
# We try two additions as well. The first gives each student a learned embedding, and scores a pair
# by a dot product. The second is `RecencyPrior`, which adds a learned score for how often and how
# lately two nodes have met.

# %%
hours = {"time_origin": events.t[0], "time_unit": 3600}
as_it_is = tgplug.from_tgn(memory, gnn, link_pred, neighbor_loader, **hours)

ids = torch.nn.Embedding(events.num_nodes, dim)
torch.nn.init.normal_(ids.weight, std=0.1)
with_ids = tgplug.from_tgn(memory, gnn, None, neighbor_loader, x=ids, **hours)
with_prior = tgplug.RecencyPrior(with_ids)

# %% [markdown]
# ## Replay a deployment
#
# `evaluate_online` cuts the messages into 12 periods and trains a copy of the model on the first 6.
# It tests on each later period, and only then lets the model learn from it. Recall@20 is the share
# of a student's next recipients that are among the model's top 20.
#
# A frozen TGN still updates its memory, but never its weights. The recency rule is not trained at
# all: it lists a student's last recipients first.


# %%
def replay(name, model, style, **settings):
    protocol = {"periods": 12, "offline": 6, "validation": 0, "epochs": 2}
    result = tgplug.evaluation.evaluate_online(model, events, **protocol, **settings)
    plt.plot(range(1, 7), [p.metrics["recall@20"] for p in result.periods], style, label=name)
    print(f"{name:27} Recall@20 {result.test['recall@20']:.3f}")
    return result.test["recall@20"]


recall = [
    replay("TGN, frozen", as_it_is, "C0--", strategy="frozen", negatives=64),
    replay("TGN, updated", as_it_is, "C0-o", negatives=64),
    replay("with ids, frozen", with_ids, "C1--", strategy="frozen"),
    replay("with ids, updated", with_ids, "C1-s"),
    replay("with ids and prior, updated", with_prior, "C2-^"),
    replay("recency rule", tgplug.models.build_model("recency", events), "k:"),
]
plt.xlabel("Periods since deployment")
plt.ylabel("Recall@20")
plt.ylim(bottom=0)
plt.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
plt.show()

# %% [markdown]
# The TGN as it is keeps all that it knows about a student in its memory, which moves on even when
# frozen, so updates add only a little. Embeddings do go stale, so the model with ids gains more.
# Both stay behind the untrained rule, and it takes the prior to beat it.
#
# [Wrap a TGN](../wrap-tgn.md) covers models that are already trained.

# %% tags=["check"]
frozen, updated, ids_frozen, ids_updated, prior, rule = recall
assert abs(updated - frozen) < 0.05 and ids_updated > ids_frozen + 0.02
assert max(recall[:4]) < rule < prior
