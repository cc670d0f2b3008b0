"""What NodeDedup and EdgeReducer save on a 2-layer, 16-neighbour TGAT."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import median
from unittest.mock import patch

import torch

import tgplug
from benchmarks.accuracy.links import events_of
from benchmarks.record import record
from benchmarks.timing import comparison, in_turns, timed
from tests.user_models import stock_tgat
from tgplug.evaluation.online import rank_period
from tgplug.graph import Events
from tgplug.graph.events import split_chunks, split_periods

DIM, BATCH, REPEATS = 32, 200, 5


def tgat(history: Events) -> tgplug.TemporalModel:
    gnn, link_pred, ids = stock_tgat(events_of("Wikipedia").num_nodes, 0, dim=DIM)
    return tgplug.from_gnn(gnn, link_pred, x=ids, history=history, time_unit=3600)


def forward_and_backward(model, batches, pages) -> torch.Tensor:
    outputs = []
    for batch in batches:
        scores = model.score(
            batch.src, torch.stack([batch.dst, pages[batch.src % len(pages)]], 1), batch.t
        )
        scores.sum().backward()
        outputs.append(scores.detach())
    return torch.cat(outputs)


@contextmanager
def without_dedup() -> Iterator[None]:
    """The adapters and their sampler take every row for a distinct one."""

    def as_they_are(nodes, t):
        return nodes, t, torch.arange(len(nodes), device=nodes.device)

    with (
        patch("tgplug.adapters.encoder_model.unique_pairs", as_they_are),
        patch("tgplug.graph.dedup.unique_pairs", as_they_are),
    ):
        yield


def dedup_rows(periods: list[Events]) -> list[dict]:
    model, rows = tgat(Events.cat(periods[:32])).eval(), []
    support, pages = Events.cat(periods[30:32]), Events.cat(periods).dst.unique()
    forward_and_backward(model, [support[:BATCH]], pages)
    for size, count in ((BATCH, 10), (2000, 2)):
        batches, runs = [support[i * size : (i + 1) * size] for i in range(count)], []
        for how in (nullcontext(), without_dedup()):
            with how:
                runs.append(timed(partial(forward_and_backward, model, batches, pages)))
        (ours, scores), (theirs, plain) = runs
        work = f"Forward and backward at batch {size:,}"
        gap = f"scores differ by {(scores - plain).abs().max():.0e}"
        rows.append(comparison(work, "no NodeDedup", ours / count, theirs / count, gap))
    return rows


def reducer_rows(periods: list[Events]) -> list[dict]:
    support, lookback = Events.cat(periods[30:32]), Events.cat(periods[28:30])
    model, pages = tgat(Events.cat(periods[:30])), Events.cat(periods).dst.unique()
    steps = sum(len(split_chunks(period, BATCH)) for period in periods[30:32])  # One pass.
    settings = {"advance": "event", "loss": "bce", "batch_size": BATCH, "guard": False}
    settings["serve"] = "newest"

    def update(reducer: tgplug.EdgeReducer | None) -> tuple:
        online = tgplug.OnlineMetaWrapper(
            copy.deepcopy(model), steps=steps, restart="average", reducer=reducer, **settings
        )
        online.observe(periods[30])
        return online.update(periods[31]), online

    sides = in_turns(update, (tgplug.EdgeReducer(), None), REPEATS)
    ours, theirs = (median(report.seconds for report, _ in runs) for runs in sides)
    (reduced, with_reducer), (_, without) = (runs[0] for runs in sides)
    recall, whole_recall = (
        rank_period(online, periods[32], support, pages)["recall@20"]
        for online in (with_reducer, without)
    )
    own, _ = timed(lambda: tgplug.EdgeReducer()(support, lookback))
    work = (
        f"One pass over the support set, {1 - reduced.kept / reduced.support:.0%} dropped; "
        f"the reducer takes {own / ours:.1%}"
    )
    accuracy = f"Recall@20 {recall:.3f} / {whole_recall:.3f}, from untrained weights"
    return [comparison(work, "no EdgeReducer", ours, theirs, accuracy)]


def main() -> None:
    periods = split_periods(events_of("Wikipedia"), 40)
    record("acceleration", dedup_rows(periods) + reducer_rows(periods), seeds=[0])


if __name__ == "__main__":
    main()
