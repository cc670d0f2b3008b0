"""The inputs of the stored link models, and the program that wrote `links_format2`.

It ran once, with the package of commit ae976d0, and is never run again: the folders stand for
what users have on their disks.
"""

import json
from contextlib import suppress
from pathlib import Path

import pandas as pd
import torch
from torch_geometric.data import TemporalData

from tgplug import Deployment, OnlineMetaWrapper, RecencyPrior
from tgplug.models import NodeAttributes, build_model

STORED = Path(__file__).parent / "links_format2"
USERS = 10
ITEMS = 12
QUICK = {"steps": 3, "meta_steps": 1}


def _events(count=260):
    """Made without random numbers, and with features far from unit scale."""
    n = torch.arange(count)
    src = (n * n + n // 3) % USERS
    item = torch.where(n % 3 > 0, src + n % 2, n * 7 // 5) % ITEMS
    msg = torch.stack([20 + n * 37 % 200, n % 2], dim=1).float()
    return TemporalData(src=src, dst=USERS + item, t=1_700_000_000 + 1800 * (n + n // 4), msg=msg)


EVENTS = _events()
ORDERS = pd.DataFrame(
    {
        "user": [f"user-{n}" for n in EVENTS.src.tolist()],
        "item": [f"item-{n}" for n in EVENTS.dst.tolist()],
        "time": pd.to_datetime(EVENTS.t.numpy(), unit="s"),
        "price": EVENTS.msg[:, 0].numpy(),
        "stars": [n % 4 for n in range(len(EVENTS))],
    }
)


def _attributes():
    items = range(USERS, USERS + ITEMS + 1)  # The last has no event.
    films = {"year": [1950.0 + 3 * n for n in items], "tags": [["a", f"b{n % 3}"] for n in items]}
    people = {"town": [f"town-{n % 3}" for n in range(USERS)]}
    return NodeAttributes(sources=pd.DataFrame(people), destinations=pd.DataFrame(films, items))


def blank(name, *, seed=0, described=False):
    """The untrained model of a stored wrapper."""
    attributes = None
    if name == "attributes":
        attributes = _attributes() if described else NodeAttributes()
    kind = "tgn" if name == "tgn" else "attentive"
    options = {"dim": 4, "num_neighbors": 4, "attributes": attributes, "seed": seed}
    model = build_model(kind, EVENTS[:160], **options)
    return model if name == "tgn" else RecencyPrior(model)


def fit(checkpoint, *, seed=0, **options):
    online = OnlineMetaWrapper(blank("prior", seed=seed), meta_steps=0)
    return online.fit(EVENTS[:160], periods=4, epochs=2, checkpoint=checkpoint, **options)


def scores(online):
    """Each user against each item, an item without events, and an unknown node."""
    return online.score(range(USERS), [list(range(USERS, USERS + ITEMS + 2))] * USERS).tolist()


def answers(run):
    """By pair, since the order of nearly equal scores is up to the processor."""
    table = run.recommend(["user-1", "user-4", "stranger"], k=ITEMS)
    return {f"{row.source} {row.destination}": row.score for row in table.itertuples()}


def _stop_in_the_second_epoch(stage, done, total):
    if done == 6:
        raise KeyboardInterrupt


def _write():
    STORED.mkdir()
    expected = {}
    for name in ("prior", "tgn", "attributes"):
        online = OnlineMetaWrapper(blank(name, described=True), **QUICK)
        online.fit(EVENTS[:160], periods=4, epochs=2).update(EVENTS[160:200])
        assert online.update(EVENTS[200:203]).waiting == 3
        online.save(STORED / name)
        expected[name] = scores(online)

    with suppress(KeyboardInterrupt):
        fit(STORED / "fit_halfway", progress=_stop_in_the_second_epoch)
    expected["fit_trained"] = scores(fit(STORED / "fit_trained"))

    options = {"features": ["price"], "weight": "stars", "periods": 4, "epochs": 2, **QUICK}
    run = Deployment.fit(ORDERS[:160], STORED / "deployment", **options)
    versions = [answers(run)]
    run.update(ORDERS[160:200])
    versions.append(answers(run))
    run.configure(late="drop")
    versions.append(answers(run))
    run.update(ORDERS[200:203])
    expected["deployment"] = [*versions, answers(run)]
    expected["status"] = {key: run.status()[key] for key in ("versions", "settings", "lead")}
    (STORED / "expected.json").write_text(json.dumps(expected))
    for lock in STORED.rglob("*.lock"):
        lock.unlink()


if __name__ == "__main__":
    _write()
