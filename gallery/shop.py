# %% [markdown]
# # How do I run a shop's week?
#
# Learn each day's orders, survive a late file and a bad one, and answer a product team's questions.
#
# The orders are generated. Each customer buys from two of six shelves, in one of two stores.

# %%
import tempfile

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import tgplug

random = np.random.default_rng(0)
shelves = np.array(["tea", "pasta", "soap", "wine", "bread", "paint"])
customer = random.integers(300, size=7000)
shelf = np.where(random.random(7000) < 0.5, customer % 6, customer // 50)
number = (30 * random.random(7000) ** 2).astype(int)
orders = pd.DataFrame({"customer": [f"c{n}" for n in customer]})
orders["item"] = [f"{name}-{n}" for name, n in zip(shelves[shelf], number, strict=True)]
orders["time"] = pd.date_range("2024-03-04", "2024-04-01", periods=7001)[:-1].floor("s")
day = (orders["time"] - orders["time"][0]).dt.days - 21
in_north = customer % 4 == 0

folder = tempfile.TemporaryDirectory()
run = tgplug.Deployment.fit(orders[day < 0], folder.name, periods="1d", epochs=2)

# %% [markdown]
# ## Every night
#
# `update` scores the model on a day's orders, and then learns them. Tuesday's file from the north
# comes a day late, and its orders join at their own times. On Friday a broken export shuffles
# the items, so the score collapses and the day is undone.

# %%
recall = {}
for number, name in enumerate(["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]):
    today = orders[day == number]
    sent = orders[(day == number) & ~in_north] if name == "Tue" else today
    if name == "Fri":
        sent = today.assign(item=random.permutation(today["item"]))
    recall[name] = run.update(sent)["before"]["model"]["recall@20"]
    if name == "Wed":
        late = run.update(orders[(day == 1) & in_north])["late"]
        print(f"Wed: {late} late orders joined Tuesday's.")
    if recall[name] < 0.7 * np.median(list(recall.values())):
        print(f"{name}: undone, back at version {run.rollback()['version']}.")
        run.update(today)  # The repaired file.

pd.Series(recall).plot.bar(rot=0, ylabel="Recall@20 before the update")
plt.show()

# %% [markdown]
# ## During the day
#
# Sold-out items are left out of one answer, and the next best take their place. A visitor who is
# not logged in is known only by their basket, and nothing about them is stored.

# %%
sold_out = run.recommend("c1", k=2)["destination"]
offers = run.recommend("c1", k=3, exclude=sold_out, exclude_seen=True)
print(offers)
visitor = run.recommend_for(["wine-3", "wine-5"], k=3, exclude_seen=True)
print(visitor)

# %% [markdown]
# ## Why this item, and for whom else?
#
# An `effect` is how far the score would fall without the customer's orders of that item. `audience`
# turns the question round, as for a campaign.

# %%
reasons = run.explain("c1", offers["destination"][0], k=3)
print(reasons)
audience = run.audience("paint-4", k=3, exclude_seen=True)
print(audience)

# %% tags=["check"]
assert late == ((day == 1) & in_north).sum() and min(recall, key=recall.get) == "Fri"
assert run.status()["events"] == len(orders) and len(run.status()["updates"]) == 8
assert not offers["destination"].isin(sold_out).any()
assert visitor["destination"].str.startswith("wine").all()
assert reasons["effect"][0] > 0 and len(audience) == 3
