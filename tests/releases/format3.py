"""The program that wrote `all_format3`. It ran once, and is never run again."""

import json
from pathlib import Path

import torch

from tests.releases.links import EVENTS, ORDERS, answers, blank, scores
from tests.step_models import MailboxLoop, labelled
from tgplug import ClassifierDeployment, Deployment, OnlineMetaWrapper, from_step

STORED = Path(__file__).parent / "all_format3"
TABLES = Path(__file__).parents[1] / "deployment" / "mistakes"
LABELLED = labelled()


def classes(run):
    found = run.predict([f"p{n}" for n in range(1, 6)])
    return dict(zip(found["label"] + " " + found["node"], found["probability"], strict=True))


def purchases(run):
    table = run.recommend(["user-1", "user-4", "stranger"], k=40, edge_type="buy")
    return {f"{row.source} {row.destination}": row.score for row in table.itertuples()}


def standing(report):
    return [report.serving, report.accepted, report.lead, report.lr]


def _wrapper():
    """With scaled features, a reference, a tuned rate, and a learner that is not served."""
    online = OnlineMetaWrapper(blank("prior"), steps=3).fit(EVENTS[:140], periods=4, epochs=2)
    assert online.update(EVENTS[140:180]).accepted
    online.lr = 0.03
    corrupt = EVENTS[180:220].clone()
    corrupt.dst = corrupt.dst.flip(0)
    report = online.update(corrupt)
    assert report.serving == "earlier" and not report.discarded, report
    online.save(STORED / "wrapper")
    return {"scores": scores(online), "next": standing(online.update(EVENTS[220:]))}


def _step():
    """With events that still wait for their labels."""
    loop = MailboxLoop()
    online = OnlineMetaWrapper(from_step(**loop.arguments()))
    online.update(LABELLED[:100])
    unlabelled = LABELLED[100:200].clone()
    unlabelled.y = torch.full_like(unlabelled.y, torch.nan)
    online.update(unlabelled)
    online.save(STORED / "step")
    return {"seen": loop.seen()[:3], "head": loop.head.weight.tolist()}


def _deployment():
    """With a late file, a forgotten user, a retired item, and a second fit."""
    options = {"features": ["price"], "periods": 4, "epochs": 1, "steps": 2}
    run = Deployment.fit(ORDERS[:160], STORED / "deployment", **options)
    run.update(ORDERS[160:200:2])
    run.update(ORDERS[161:200:2])
    run.forget(sources=["user-7"])
    run.retire(["item-12"])
    versions = [answers(run)]
    run.refit()
    return [*versions, answers(run)]


def _typed():
    """With types and dislikes."""
    orders = ORDERS.assign(
        action=["view", "buy", "view", "view", "buy"] * 52, stars=ORDERS["stars"] - 1
    )
    columns = {"edge_type": "action", "weight": "stars", "features": []}
    options = {"periods": 4, "epochs": 1, "steps": 2}
    run = Deployment.fit(orders[:200], STORED / "typed", **columns, **options)
    run.update(orders[200:])
    return purchases(run)


def _classifier():
    tables = TABLES / "shop.csv", TABLES / "shelves.csv"
    run = ClassifierDeployment.fit(*tables, STORED / "classifier", label="shelf")
    run.forget(sources=["u7"])
    return classes(run)


if __name__ == "__main__":
    STORED.mkdir()
    writers = _wrapper, _step, _deployment, _typed, _classifier
    expected = {write.__name__[1:]: write() for write in writers}
    (STORED / "expected.json").write_text(json.dumps(expected))
    for lock in STORED.rglob("*.lock"):
        lock.unlink()
