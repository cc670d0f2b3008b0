import numpy as np
import pandas as pd

QUICK = {"periods": 3, "epochs": 1, "steps": 2, "meta_steps": 1}


def orders(count=400, seed=0):
    """Hourly orders, in which each user mostly returns to one favourite item."""
    random = np.random.default_rng(seed)
    user = random.integers(12, size=count)
    item = np.where(random.random(count) < 0.7, user % 8, random.integers(8, size=count))
    table = pd.DataFrame({"user": [f"user-{n:02}" for n in user], "item": [f"i{n}" for n in item]})
    return table.assign(time=pd.date_range("2024-01-01", periods=count, freq="h"))


ORDERS = orders()
PAST, DAYS = ORDERS[:200], [ORDERS[first : first + 40] for first in range(200, 400, 40)]


def answers(run):
    return tuple(run.recommend(k=3).itertuples(index=False, name=None))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.suffix != ".lock"}


def rows_of(table):
    """A table's (user, item, Unix time), sorted."""
    seconds = (table["time"] - pd.Timestamp(0)) // pd.Timedelta(seconds=1)
    return sorted(zip(table["user"], table["item"], seconds, strict=True))


def history_of(run):
    """Likewise for the history that `run` has stored, which must be in time order."""
    online = run.load_wrapper()
    events = online.history_model.history.events
    assert events.t.diff().ge(0).all()
    ends = map(online.ids.decode, (events.src, events.dst))
    return sorted(zip(*ends, events.t.tolist(), strict=True))
