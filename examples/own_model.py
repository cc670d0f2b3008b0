"""Any other model: subclass TemporalModel. This one is matrix factorisation."""

import torch

import tgplug


class Factors(tgplug.TemporalModel):
    scores_pairs = False  # Scoring is cheap, so train against many negatives.

    def __init__(self, num_nodes):
        super().__init__()
        self.num_nodes, self.last_time = num_nodes, None
        self.src, self.dst = (torch.nn.Embedding(num_nodes, 8) for _ in range(2))

    def score(self, src, dst, t):
        pairs = self.src(src).unsqueeze(1) * self.dst(dst.view(len(src), -1))
        return pairs.sum(-1).view(dst.shape)

    def observe(self, events):
        if self.last_time is not None and events.t[0] < self.last_time:
            raise ValueError("These events are older than the last one.")
        self.last_time = events.t[-1].item()

    def snapshot(self):
        return {} if self.last_time is None else {"last_time": torch.tensor(self.last_time)}

    def restore(self, state):
        self.last_time = state["last_time"].item() if state else None

    def reset(self):
        self.last_time = None


events = tgplug.datasets.load("collegemsg").events[:3000]
model = Factors(events.num_nodes)
tgplug.check_model(model, events)
online = tgplug.OnlineMetaWrapper(model).fit(events, periods=4)
print(online.recommend([0], k=5)[0])
