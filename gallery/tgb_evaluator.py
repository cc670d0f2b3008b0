# %% [markdown]
# # Does it work with TGB's loader and evaluator?
#
# Put a model between the Temporal Graph Benchmark's own classes, on a data set of your own.
#
# `export_tgb` writes any events in TGB's layout, with its time split and its lists of negatives.
# From there on, the script is the same as for `tgbl-wiki`, which would need a download.

# %%
import tempfile
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from tgb.linkproppred.dataset_pyg import PyGLinkPropPredDataset
from tgb.linkproppred.evaluate import Evaluator
from torch_geometric.loader import TemporalDataLoader

import tgplug
from tgplug.models import build_model

messages = tgplug.datasets.load("collegemsg")
with tempfile.TemporaryDirectory() as root:
    folder = tgplug.datasets.export_tgb(replace(messages, events=messages.events[:6000]), root)
    dataset = PyGLinkPropPredDataset(**tgplug.datasets.tgb_arguments(folder), download=False)
    dataset.load_val_ns()

data, evaluator = dataset.get_TemporalData(), Evaluator(dataset.name)
train, validation = data[dataset.train_mask], data[dataset.val_mask]
print(f"{len(train)} events to train on, {len(validation)} to validate on")

# %% [markdown]
# TGB ranks each true destination among its negatives, and reports the mean reciprocal rank (MRR).
# Its leaderboard lets a model see the events that it has been tested on, but forbids training on
# them. So the loop calls `observe`, and not `update`.

# %%
models = {
    "EdgeBank": build_model("edgebank", train),
    "recency rule": build_model("recency", train, by_last_time=True),
    "attentive + prior": tgplug.RecencyPrior(build_model("attentive", train, dim=32)),
}
mrr = pd.Series(dtype=float)
for name, model in models.items():
    online = tgplug.OnlineMetaWrapper(model).fit(train, periods=20, epochs=2)
    figures = []
    for batch in TemporalDataLoader(validation, batch_size=50):
        negatives = dataset.negative_sampler.query_batch(batch.src, batch.dst, batch.t, None, "val")
        candidates = torch.cat([batch.dst[:, None], torch.tensor(np.array(negatives))], dim=1)
        scores = online.score(batch.src, candidates, batch.t)
        asked = {"y_pred_pos": scores[:, 0], "y_pred_neg": scores[:, 1:], "eval_metric": ["mrr"]}
        figures.append(evaluator.eval(asked)["mrr"])
        online.observe(batch)
    mrr[name] = np.mean(figures)
print(mrr.round(3).to_string())

mrr[::-1].plot.barh(xlabel="Validation MRR, by TGB's evaluator")
plt.show()

# %% [markdown]
# Both the rule and the model are well ahead of EdgeBank. `tgplug tgb DATA` runs the whole protocol
# in one command, and [the TGB bridge](../tgb-bridge.md) covers TGB's published data sets.

# %% tags=["check"]
assert mrr.drop("EdgeBank").min() > mrr["EdgeBank"] + 0.05
