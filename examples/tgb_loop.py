"""The plug-ins between TGB's own loader and TGB's own evaluator."""

import tempfile
from dataclasses import replace

import torch
from tgb.linkproppred.dataset_pyg import PyGLinkPropPredDataset
from tgb.linkproppred.evaluate import Evaluator
from torch_geometric.loader import TemporalDataLoader

import tgplug
from tgplug import datasets

# A small export stands in for PyGLinkPropPredDataset("tgbl-wiki"), which would download.
messages = datasets.load("collegemsg")
with tempfile.TemporaryDirectory() as root:
    first = replace(messages, events=messages.events[:1500])
    folder = datasets.export_tgb(first, root, num_negatives=20)
    dataset = PyGLinkPropPredDataset(**datasets.tgb_arguments(folder), download=False)
    dataset.load_val_ns()
data, evaluator = dataset.get_TemporalData(), Evaluator(dataset.name)
train, val = data[dataset.train_mask], data[dataset.val_mask]

model = tgplug.RecencyPrior(tgplug.models.build_model("attentive", train))
online = tgplug.OnlineMetaWrapper(model, reducer=tgplug.EdgeReducer(), meta_steps=2)
online.fit(train, periods=5, epochs=1)

figures = []
for batch in TemporalDataLoader(val, batch_size=50):
    lists = dataset.negative_sampler.query_batch(batch.src, batch.dst, batch.t, split_mode="val")
    for src, dst, t, negatives in zip(batch.src, batch.dst, batch.t, lists, strict=True):
        scores = online.score(src, torch.tensor([[dst, *negatives]]), t)
        asked = {"y_pred_pos": scores[:, 0], "y_pred_neg": scores[:, 1:], "eval_metric": ["mrr"]}
        figures.append(evaluator.eval(asked)["mrr"])
    online.observe(batch)  # TGB's leaderboard forbids `update` here.
print(f"Validation MRR {sum(figures) / len(figures):.3f}")
