"""Small graphs without features, whose labels follow a known rule."""

import numpy as np
import pandas as pd
import torch
from torch_geometric.data import TemporalData

from tgplug import ContinualClassifier
from tgplug.models import build_model

SHELVES = ["kitchen", "office", "garden", "toys"]


def planted(size=400, classes=4, *, step=0, degree=4, seed=0):
    """Node n has the class n % classes, and links to nodes of the class `step` further on."""
    random = torch.Generator().manual_seed(seed)
    src = torch.arange(size).repeat(degree)
    dst = torch.randint(size // classes, src.shape, generator=random) * classes
    t = torch.randperm(len(src), generator=random)
    order = t.argsort()
    events = TemporalData(src=src[order], dst=(dst + (src + step) % classes)[order], t=t[order])
    return events, torch.arange(size) % classes


def learner_for(events, x=None, model="tgat", **settings):
    return ContinualClassifier(build_model(model, events, x=x, dim=8, num_neighbors=2), **settings)


def accuracy(learner, nodes, y, **when):
    return float((learner.predict(nodes, **when) == y[nodes].numpy()).mean())


def shop():
    """Orders of 40 users, each from one shelf of 10 items, and every item's shelf."""
    orders = [
        (f"u{user}", f"{SHELVES[user % 4]}{(user // 4 + visit) % 10}", 100 * visit + user)
        for visit in range(4)
        for user in range(40)
    ]
    shelves = [(f"{shelf}{n}", shelf) for shelf in SHELVES for n in range(10)]
    return (
        pd.DataFrame(orders, columns=["user", "item", "time"]),
        pd.DataFrame(shelves, columns=["item", "shelf"]),
    )


def catalogue(size=800):
    """Orders that tell about 70% of the items' shelves, and the items, whose aisles tell 95%."""
    random = np.random.default_rng(0)
    user = random.integers(size // 3, size=6 * size)
    kind = np.where(random.random(len(user)) < 0.42, user % 4, random.integers(4, size=len(user)))
    item = random.integers(size // 4, size=len(user)) * 4 + kind
    orders = pd.DataFrame({"user": user, "item": item, "time": range(len(user))})
    shelf = np.arange(size) % 4
    aisle = np.where(random.random(size) < 0.93, shelf, random.integers(4, size=size))
    items = {"shelf": np.array(SHELVES)[shelf], "aisle": np.array(list("wxyz"))[aisle]}
    return orders, pd.DataFrame({"item": range(size), **items})
