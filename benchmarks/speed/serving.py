"""A deployment's questions on a large stream, beside ALS and the bare product with a top k."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_matrix

import tgplug
from benchmarks.record import record
from benchmarks.timing import timed

EVENTS = 1_000_000
NODES = 100_000
FACTORS = 64
ROUNDS = 10
CALLS = 30
K = 20
Work = Callable[[int], object]


def orders(events: int = EVENTS, nodes: int = NODES) -> pd.DataFrame:
    random = np.random.default_rng(0)
    user = random.integers(nodes, size=events)
    item = (nodes * random.random(events) ** 2).astype(int)
    names = {"user": np.char.add("u", user.astype(str)), "item": np.char.add("i", item.astype(str))}
    return pd.DataFrame(names).assign(time=np.arange(events))


def deployed(table: pd.DataFrame, folder: Path) -> tgplug.Deployment:
    """Training changes no time, so random weights stand in for it."""
    online = tgplug.Deployment.fit(table, folder, epochs=0).load_wrapper()
    generator = torch.Generator().manual_seed(0)
    for weight in online.model.scorer.parameters():
        weight.data += 0.01 * torch.randn(weight.shape, generator=generator)
    online.save(folder)
    tgplug.Deployment(folder).configure(keep=1)  # Only its own versions hold the catalogue.
    return tgplug.Deployment.open(folder)


def peers(table: pd.DataFrame) -> tuple[dict[str, Work], dict[str, Work]]:
    """For one source, and for a thousand."""
    from implicit.als import AlternatingLeastSquares

    ends = [table[name].factorize()[0] for name in ("user", "item")]
    counts = csr_matrix((np.ones(len(table), dtype=np.float32), ends))
    als = AlternatingLeastSquares(FACTORS, iterations=1, num_threads=1, use_gpu=False)
    als.fit(counts, show_progress=False)
    users = torch.from_numpy(als.user_factors)
    items = torch.from_numpy(als.item_factors).T.contiguous()

    def by_als(rows: int | np.ndarray) -> object:
        return als.recommend(rows, None, K, filter_already_liked_items=False)

    def bare(rows: slice) -> object:
        return [(block @ items).topk(K) for block in users[rows].split(40)]

    one = {"implicit's ALS": by_als, "The bare product and top k": lambda i: bare(slice(i, i + 1))}
    many = {
        "1,000 sources, implicit's ALS": lambda i: by_als(np.arange(1000)),
        "1,000 sources, the bare product and top k": lambda i: bare(slice(1000)),
    }
    return one, many


def milliseconds(works: dict[str, Work], rounds: int, calls: int) -> dict[str, np.ndarray]:
    """The works take turns, so that the machine's drift meets all alike. Each turn warms up."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for first in range(0, rounds * calls, calls):
        for name, work in works.items():
            if calls > 1:
                work(rounds * calls)
            times[name] += [timed(lambda i=i, w=work: w(i))[0] for i in range(first, first + calls)]
    return {name: 1000 * np.array(found) for name, found in times.items()}


def questions(run: tgplug.Deployment, table: pd.DataFrame) -> dict[str, Work]:
    users = table["user"][:2000].tolist()
    items = table["item"][:2000].tolist()
    return {
        "`recommend`": lambda i: run.recommend(users[i], K),
        "With 1,000 ids in `exclude`": lambda i: run.recommend(users[i], K, exclude=items[:1000]),
        "With `only_seen`": lambda i: run.recommend(users[i], K, only_seen=True),
        "`recommend_for`, 3 items": lambda i: run.recommend_for(items[i : i + 3], K),
        "`audience`": lambda i: run.audience(items[i], K),
        "`explain`": lambda i: run.explain(users[i], items[i + 1]),
    }


def main() -> None:
    from threadpoolctl import threadpool_limits  # It comes with implicit.

    torch.set_num_threads(1)
    table = orders()
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        run = deployed(table, Path(folder))
        one, many = peers(table)
        thousand = table["user"].unique()[:1000]
        many = {"1,000 sources": lambda i: run.recommend(thousand, K), **many}
        times = milliseconds(questions(run, table) | one, ROUNDS, CALLS) | milliseconds(many, 3, 1)
    plain = np.median(times["`recommend`"])
    rows = [
        {
            "Work": work,
            "Median (ms)": round(np.median(found), 1),
            "99th percentile": round(np.percentile(found, 99), 1) if len(found) > 100 else "",
            "In plain requests": round(np.median(found) / plain, 2),
        }
        for work, found in times.items()
    ]
    record("serving", rows, seeds=[0])


if __name__ == "__main__":
    main()
