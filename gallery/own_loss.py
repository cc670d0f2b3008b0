# %% [markdown]
# # Is my own loss or update rule any better?
#
# Plug in two small functions, and test them against the built-in strategies under one protocol.
#
# A loss gets a row of `logits` for each source, and a `target` that marks the true links. This
# focal loss dwells on the links that the model gets wrong. A restart policy says where a weight
# starts in the next update. This one lets the start move only a little each time.

# %%
import matplotlib.pyplot as plt
import pandas as pd

import tgplug
from tgplug.online import Preset


def focal(logits, target):
    log_p = logits.log_softmax(dim=1)
    return -(target * (1 - log_p.exp()) ** 2 * log_p).sum() / target.sum()


def small_steps(start, trained):
    return start + (trained - start).clamp(-0.01, 0.01)


# %% [markdown]
# A *strategy* is a `Preset`: settings of `OnlineMetaWrapper` under a name. `evaluate_online` takes
# yours just as it takes a built-in one, and trains a fresh copy of the model for each.

# %%
strategies = [
    "frozen",
    "finetune",
    "default",
    Preset("focal loss", {"loss": focal}),
    Preset("small steps", {"restart": small_steps}),
]
events = tgplug.datasets.load("collegemsg").events[:8000]
model = tgplug.models.build_model("attentive", events, dim=32, num_neighbors=5)
protocol = {"periods": 12, "offline": 6, "validation": 2, "epochs": 2}

rows = {}
for strategy in strategies:
    result = tgplug.evaluation.evaluate_online(model, events, strategy=strategy, **protocol)
    rows[result.name] = {
        "validation": result.validation["recall@20"],
        "test": result.test["recall@20"],
    }
recall = pd.DataFrame(rows).T
print(recall.round(3))

recall.plot.bar(rot=0, ylabel="Recall@20")
plt.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
plt.show()

# %% [markdown]
# Every kind of update beats frozen weights. To choose among them, use the validation periods and
# several seeds, since one short run cannot settle a small difference.
# [Extending tgplug](../extending.md) lists all that you can replace, including the strategy for
# learning new classes.

# %% tags=["check"]
assert recall["test"].idxmin() == "frozen"
