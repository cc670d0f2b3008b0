"""Every kind of model, small, and ways to compare two of them."""

import pytest
import torch
from torch import nn

import tgplug
from tests.user_models import stock_tgat, stock_tgn, stream
from tgplug.models import build_model

NODES = 20


class Counting(tgplug.TemporalModel):
    """A user's own subclass: learned ids plus a weight on each destination's visits."""

    def __init__(self, num_nodes):
        super().__init__()
        values = torch.randn(num_nodes, 4, generator=torch.Generator().manual_seed(0))
        self.ids = nn.Embedding.from_pretrained(values, freeze=False)
        self.weight = nn.Parameter(torch.ones(()))
        self.num_nodes = num_nodes
        self.reset()

    @property
    def last_time(self):
        return self.t[-1].item() if len(self.t) else None

    def score(self, src, dst, t):
        wide = dst.view(len(src), -1)
        earlier = self.t < t[:, None, None]
        visits = ((self.dst == wide[..., None]) & earlier).sum(-1)
        dot = (self.ids(src)[:, None] * self.ids(wide)).sum(-1)
        return (dot + self.weight * visits.log1p()).view(dst.shape)

    def observe(self, events):
        if len(self.t) and events.t[0] < self.t[-1]:
            raise ValueError("late")
        self.dst, self.t = torch.cat([self.dst, events.dst]), torch.cat([self.t, events.t])

    def snapshot(self):
        return {"dst": self.dst, "t": self.t}

    def restore(self, state):
        self.dst, self.t = state["dst"], state["t"]

    def reset(self):
        self.dst = self.t = torch.zeros(0, dtype=torch.long, device=self.weight.device)


def user_tgn(num_nodes=NODES, msg_dim=2, **options):
    model = tgplug.from_tgn(*stock_tgn(num_nodes, msg_dim, **options))
    model.chunk_size = 16
    return model


def user_tgat(num_nodes=NODES, msg_dim=2, **options):
    gnn, link_pred, ids = stock_tgat(num_nodes, msg_dim, **options)
    return tgplug.from_gnn(gnn, link_pred, x=ids, num_neighbors=3)


def built_in(name, events=None):
    events = stream() if events is None else events
    return build_model(name, events, num_nodes=NODES, dim=8, num_neighbors=4)


def with_prior(model):
    """With random weights, since the prior's own start at zero and would hide its faults."""
    prior, generator = tgplug.RecencyPrior(model), torch.Generator().manual_seed(0)
    for parameter in prior.scorer.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return prior


BUILT_IN = ("attentive", "tgat", "tgn", "edgebank", "recency", "popularity")
MODELS = {
    "user tgn": user_tgn,
    "user tgn, mean": lambda: user_tgn(mean=True),
    "user tgat": user_tgat,
    **{name: lambda name=name: built_in(name) for name in BUILT_IN},
    "prior on attentive": lambda: with_prior(built_in("attentive")),
    "prior on user tgn": lambda: with_prior(user_tgn()),
}
every_model = pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
every_model_and_own = pytest.mark.parametrize(
    "make", [*MODELS.values(), lambda: Counting(NODES)], ids=[*MODELS, "own subclass"]
)
both_adapters = pytest.mark.parametrize("make", [user_tgn, user_tgat])


def everything(model):
    """Copies of the weights and the temporal state."""
    return {name: value.clone() for name, value in (model.state_dict() | model.snapshot()).items()}


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def all_scores(model, t=None):
    """Each node against each, from a model in eval mode or from a wrapper."""
    nodes = torch.arange(NODES)
    if t is None and isinstance(model, nn.Module):
        t = model.last_time + 1
    with torch.no_grad():
        times = None if t is None else torch.tensor(t).expand(NODES)
        return model.score(nodes, nodes.expand(NODES, -1), times)


def wrap(model, **settings):
    return tgplug.OnlineMetaWrapper(model, **{"steps": 4, "meta_steps": 2, **settings})


def briefly_fitted(model, events, **settings):
    """The shortest `fit` that still trains and meta-trains."""
    online = wrap(model, **{"steps": 2, "meta_steps": 1, **settings})
    return online.fit(events, periods=4, epochs=1)
