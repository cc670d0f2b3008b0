# %% [markdown]
# # Can a fraud model keep up when its labels come late?
#
# Wrap your own training step, and learn each chargeback three days after its payment.
#
# The payments are generated. Fraud is likelier when a card's last amounts were large, and among
# payments with a certain pattern. That pattern drifts a little every day.

# %%
import matplotlib.pyplot as plt
import pandas as pd
import torch
from sklearn.metrics import average_precision_score
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch_geometric.data import TemporalData

import tgplug

torch.manual_seed(0)
CARDS, SHOPS, PER_DAY, DELAY = 500, 50, 2000, 3
spending = torch.zeros(CARDS)


def payments(day):
    src = torch.randint(CARDS, (PER_DAY,))
    msg = torch.randn(PER_DAY, 3)  # The amount, and two numbers that describe the payment.
    turn = torch.tensor(day / 10)
    risk = 2 * (turn.cos() * msg[:, 1] + turn.sin() * msg[:, 2]) + 2 * spending[src] - 4.5
    spending.mul_(0.5).index_add_(0, src, 0.25 * msg[:, 0])
    dst = CARDS + torch.randint(SHOPS, (PER_DAY,))
    t = day * PER_DAY + torch.arange(PER_DAY)
    return TemporalData(src, dst, t, msg, y=risk.sigmoid().bernoulli())


days = [payments(day) for day in range(30)]

# %% [markdown]
# The detector knows nothing of tgplug. Its state is a running mean of each card's amounts, and its
# `step` is the body of an ordinary training loop. Five days of labelled payments train it.


# %%
class Detector:
    def __init__(self):
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
        self.amounts = torch.zeros(CARDS)
        optimizer = torch.optim.Adam(self.net.parameters(), lr=0.02)
        for day in days[:5]:
            for first in range(0, PER_DAY, 200):
                optimizer.zero_grad()
                self.step(day[first : first + 200]).mean().backward()
                optimizer.step()

    def risk(self, batch):
        return self.net(torch.column_stack([batch.msg, self.amounts[batch.src]])).flatten()

    def step(self, batch):
        loss = binary_cross_entropy_with_logits(self.risk(batch), batch.y, reduction="none")
        self.amounts.mul_(0.93).index_add_(0, batch.src, 0.25 * batch.msg[:, 0])
        return loss


# %% [markdown]
# Each day's payments move the state at once, with NaN for their labels. When the labels come,
# `learn` goes back to the state that those payments had, so it trains on what the detector could
# have known. With `steps=0` the weights are frozen.


# %%
def deployed(**settings):
    detector = Detector()
    model = tgplug.from_step(detector.step, modules=[detector.net], state=[detector.amounts])
    online = tgplug.OnlineMetaWrapper(model, label_delay=DELAY, **settings)
    precision = {}
    for day in range(5, len(days)):
        today = days[day].clone()
        precision[day] = average_precision_score(today.y, detector.risk(today).detach())
        today.y = torch.full_like(today.y, torch.nan)
        online.update(today)
        if day - DELAY >= 5:
            online.learn(days[day - DELAY])
    return precision


precision = pd.DataFrame({"frozen": deployed(steps=0), "updated": deployed()})
print(precision.tail(10).mean().round(2))

precision.plot(xlabel="Day", ylabel="Average precision")
plt.show()

# %% [markdown]
# The frozen detector ends no better than guessing. The updated one falls at first too,
# until its labels arrive and its rate has risen, and then follows the drift.
# [Start from your loop](../wrap-step.md) has the other options.

# %% tags=["check"]
last = precision.tail(10).mean()
assert last["frozen"] < 0.15
assert last["updated"] > 3 * last["frozen"]
