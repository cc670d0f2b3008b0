"""From a table in your own ids to a model that is updated, asked, saved and opened again."""

import tempfile

import numpy as np
import pandas as pd

import tgplug
from tgplug.datasets import read_events

# Made-up orders stand in for your files; read_events takes a path just as well.
random = np.random.default_rng(0)
user = random.integers(60, size=3000)
item = (user % 6) * 10 + random.integers(10, size=3000)
orders = pd.DataFrame({"user": [f"U{n}" for n in user], "item": [f"P{n}" for n in item]})
orders["time"] = pd.date_range("2024-05-01", periods=3000, freq="10min")

history, ids = read_events(orders[:2800])


def build_model() -> tgplug.TemporalModel:
    """Or `from_tgn(...)` or `from_gnn(...)` around your own modules."""
    return tgplug.RecencyPrior(tgplug.models.build_model("attentive", history))


with tempfile.TemporaryDirectory() as folder:
    # Once.
    online = tgplug.OnlineMetaWrapper(build_model())
    online.ids = ids
    online.fit(history, periods=14, epochs=2).save(folder)

    # Every day. Reading with the old map gives the new one, with the day's new ids in it.
    online = tgplug.OnlineMetaWrapper.load(folder, build_model())
    today, online.ids = read_events(orders[2800:], ids=online.ids)
    print(online.update(today))
    online.save(folder)

users = online.ids.encode(["U7", "a stranger"], allow_unknown=True)
best, scores = online.recommend(users, k=3)
print(online.ids.decode(best))
