# %% [markdown]
# # Can I wrap a model that samples its own neighbours?
#
# Any module that turns nodes and times into embeddings will do, and it can read the history itself.
#
# Models such as GraphMixer take no `edge_index`. They look up a node's last events on their own. If
# your `forward` has an argument named `history`, `from_encoder` passes it the events so far. This
# model joins a student's own embedding to the mean of their last ten partners.

# %%
import matplotlib.pyplot as plt
import pandas as pd
import torch

import tgplug

torch.manual_seed(0)
events = tgplug.datasets.load("collegemsg").events[:12000]


class RecentPartners(torch.nn.Module):
    def __init__(self, num_nodes, dim=32):
        super().__init__()
        self.ids = torch.nn.Embedding(num_nodes, dim)
        torch.nn.init.normal_(self.ids.weight, std=0.1)
        self.mix = torch.nn.Linear(2 * dim, dim)

    def forward(self, nodes, t, history):
        near = history.neighbors(nodes, t, 10)  # Only events strictly before `t`.
        partners = (self.ids(near.n_id) * near.mask.unsqueeze(-1)).mean(dim=1)
        return self.mix(torch.cat([self.ids(nodes), partners], dim=1))


model = tgplug.from_encoder(RecentPartners(events.num_nodes))
tgplug.check_model(model, events)

# %% [markdown]
# ## Whom do the updates help?
#
# `evaluate_online` reports Recall@20 apart for *repeated* pairs, where the sender has written
# to that recipient before, and for *novel* ones. The untrained recency rule is there
# for comparison. `loss="softmax"` trains the model to rank all students, as this test asks.

# %%
protocol = {"periods": 16, "offline": 8, "validation": 0, "loss": "softmax"}
runs = {
    "frozen": (model, "frozen"),
    "updated": (model, "default"),
    "recency rule": (tgplug.models.build_model("recency", events), "frozen"),
}
groups = {"all pairs": "recall@20", "repeated": "repeat/recall@20", "novel": "novel/recall@20"}

recall = pd.DataFrame(index=list(groups))
for name, (candidate, strategy) in runs.items():
    result = tgplug.evaluation.evaluate_online(candidate, events, strategy=strategy, **protocol)
    recall[name] = [result.test[key] for key in groups.values()]
print(recall.round(3))

recall.plot.bar(rot=0, ylabel="Recall@20")
plt.show()

# %% [markdown]
# Updates help the model, most of all with repeated pairs. The rule is still better at those, which
# is the gap that [`RecencyPrior`](../recency-prior.md) closes. DyGLib's and TGM's models have
# [adapters of their own](../wrap-encoder.md).

# %% tags=["check"]
gain = recall["updated"] - recall["frozen"]
assert gain["all pairs"] > 0 and gain["repeated"] > gain["novel"]
assert recall["recency rule"]["repeated"] > recall["updated"]["repeated"]
