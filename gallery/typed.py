# %% [markdown]
# # What will they buy, and what will they only look at?
#
# Name the column that holds each event's type, and ask for the type that you care about.
#
# The shop is generated. Shoppers view many products, mostly the showpieces on the front page. Now
# and then they put an ordinary one on a wish list, and they often buy that a few days later.

# %%
import tempfile

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import tgplug

random = np.random.default_rng(0)
SHOPPERS, PRODUCTS, SHOWPIECES, DAYS = 100, 150, 20, 30
rows = []
for day in range(DAYS):
    for shopper in random.choice(SHOPPERS, 40, replace=False):
        viewed = [*random.integers(SHOWPIECES, size=3), *random.integers(PRODUCTS, size=3)]
        rows += [(shopper, product, day, "view") for product in viewed]
        if random.random() < 0.6:
            wished = random.integers(SHOWPIECES, PRODUCTS)
            rows.append((shopper, wished, day, "wish"))
            if random.random() < 0.7:
                rows.append((shopper, wished, day + random.integers(1, 6), "purchase"))

log = pd.DataFrame(rows, columns=["user", "item", "time", "action"]).sort_values("time")
log["user"] = "shopper " + log["user"].astype(str)
log["item"] = "product " + log["item"].astype(str)
print(log["action"].value_counts())

# %% [markdown]
# ## Fit with and without the types
#
# Nobody tells the model that a wish leads to a purchase. It learns what each type says about each
# other type. On each of the last five days, we count how often a purchase was among its buyer's
# three recommendations.

# %%
FIRST_TESTED = DAYS - 5


def hit_rate(run, events, **asked):
    hits = []
    for day in range(FIRST_TESTED, DAYS):
        bought = log[(log["time"] == day) & (log["action"] == "purchase")]
        top = run.recommend(bought["user"].unique(), k=3, **asked)
        offered = set(zip(top["source"], top["destination"], strict=True))
        hits += [pair in offered for pair in zip(bought["user"], bought["item"], strict=True)]
        run.observe(events[events["time"] == day])
    return np.mean(hits)


def fitted(events, folder, **columns):
    past = events.query("time < @FIRST_TESTED")
    return tgplug.Deployment.fit(past, folder, periods=12, epochs=1, **columns)


untyped = log.drop(columns="action")
with tempfile.TemporaryDirectory() as folder:
    plain = fitted(untyped, f"{folder}/plain")
    typed = fitted(log, f"{folder}/typed", edge_type="action")
    rates = {
        "without types": hit_rate(plain, untyped),
        "with types": hit_rate(typed, log, edge_type="purchase"),
    }
    shopper = log.query("action == 'wish' and time < @DAYS")["user"].iloc[-1]
    answers = {
        action: typed.recommend([shopper], k=3, edge_type=action)["destination"].tolist()
        for action in ("view", "purchase")
    }

rates = pd.Series(rates)
print(rates.round(2))
rates.plot.bar(rot=0, ylabel="Purchases among the top 3")
plt.show()

# %% [markdown]
# Without types, a wish is one event among many views, and most purchases are missed. With them,
# most are found, since this shop sells nothing that was not wished for. The same model gives
# a shopper a list for each type: showpieces to view, and a product from the wish list to buy.

# %%
wishes = log.query("user == @shopper and action == 'wish'")["item"].tolist()
print("Latest wishes:", wishes[-3:])
print(pd.DataFrame(answers))

# %% tags=["check"]
assert rates["without types"] < 0.5
assert rates["with types"] > 0.7
assert answers["purchase"][0] in wishes
assert all(int(product.split()[1]) < SHOWPIECES for product in answers["view"])
