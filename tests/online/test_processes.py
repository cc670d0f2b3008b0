"""Two processes share out `fit` and evaluation, and end where one process does."""

import subprocess
import sys
from collections import Counter
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tgplug
from tests.user_models import stock_tgat, stream
from tests.zoo import (
    NODES,
    Counting,
    all_scores,
    briefly_fitted,
    built_in,
    user_tgat,
    user_tgn,
    with_prior,
    wrap,
)
from tgplug import OnlineMetaWrapper
from tgplug.evaluation import evaluate_tgb
from tgplug.evaluation.ranking import rank_period
from tgplug.graph import as_events

EVENTS = stream(120)


class Normalised(nn.Module):
    def __init__(self, gnn, norm):
        super().__init__()
        self.gnn, self.norm = gnn, norm

    def forward(self, x, edge_index, rel_t, msg):
        return self.norm(self.gnn(x, edge_index, rel_t, msg))


def with_batch_norm(**options):
    gnn, link_pred, ids = stock_tgat(NODES, 2, dropout=0)
    gnn = Normalised(gnn, nn.BatchNorm1d(8, **options))
    return tgplug.from_gnn(gnn, link_pred, x=ids, num_layers=1)


# The model, its settings, and which of its parts should see fewer rows in each process.
CASES = {
    "id table": (lambda: built_in("attentive"), {"negatives": 5}, {"gnn"}),
    "encoder and decoder": (lambda: user_tgat(dropout=0), {}, {"gnn", "link_pred"}),
    "dropout": (user_tgn, {"negatives": 5}, {"link_pred"}),
    "by event": (lambda: user_tgn(dropout=0), {"advance": "event", "loss": "bce"}, {"link_pred"}),
    "batch norm": (with_batch_norm, {}, {"link_pred"}),
    "mixed rows": (lambda: with_batch_norm(track_running_stats=False), {}, {"link_pred"}),
    "own subclass": (lambda: Counting(NODES), {}, {"ids"}),
    "prior": (lambda: with_prior(built_in("attentive")), {"meta_tasks": 2}, {"gnn"}),
}


def fitted(model, periods=4, epochs=1, **settings):
    """Weights, scores, and how many rows each part was trained on."""
    rows = Counter()

    def note(name):
        return lambda part, inputs, output: rows.update({name: len(output) * output.requires_grad})

    for name, part in model.named_modules():
        if (name := name.rpartition(".")[2]) in ("gnn", "link_pred", "ids"):
            part.register_forward_hook(note(name))
    # In float32, Adam would scale the rounding noise of a zero gradient up to whole steps.
    online = wrap(model.double(), steps=2, meta_steps=1, support=1, **settings)
    online.fit(EVENTS, periods=periods, epochs=epochs)
    return model.state_dict(), all_scores(online), dict(rows)


def evaluated_model():
    return with_prior(user_tgn()).double()


def evaluated(folder):
    events = as_events(stream(150))
    past = events[:120]
    online = briefly_fitted(evaluated_model(), past, meta_tasks=2, fit_lr=0.01)
    online.save(folder)
    ranked = rank_period(online, events[120:], past, events.dst.unique())
    return ranked["ndcg@5"], evaluate_tgb(online, events[120:], destinations=events.dst)["mrr"]


def work(rank, folder):
    found = {name: fitted(make(), **settings) for name, (make, settings, _) in CASES.items()}
    stop = SimpleNamespace(on_epoch_end=lambda report: rank == 0)
    found["stopped"] = fitted(built_in("attentive"), epochs=2, callbacks=[stop])
    found["apart"] = fitted(built_in("attentive"), periods=3 - rank)
    return found | {"figures": evaluated(folder)}


def work_as_one_of_two(rank, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        # Several blocks of everything, to share out.
        patch.setattr("tgplug.online.train.processes._LEAST_GRID", 0)
        patch.setattr("tgplug.online.serving._SOURCES_AT_ONCE", 4)
        patch.setattr("tgplug.core.history_model.PAIRS_AT_ONCE", 32)
        meeting = (folder / "meet").as_uri()
        dist.init_process_group("gloo", meeting, timedelta(minutes=3), world_size=2, rank=rank)
        try:
            found = work(rank, folder / str(rank))
            dist.barrier()  # torch 2.4 can hang if the group ends right after a message.
            return found
        finally:
            dist.destroy_process_group()


def results_in(folder):
    """What this process finds alone, then as the first of two, and what the second finds."""
    command = [sys.executable, "-m", "tests.online.test_processes", folder]
    second = subprocess.Popen(command, cwd=Path(__file__).parents[2])
    try:
        alone = work(0, folder / "alone")
        first = work_as_one_of_two(0, folder)
        assert second.wait(timeout=180) == 0
    finally:
        second.kill()
    return alone, first, torch.load(folder / "second.pt")


def test_two_processes_do_less_each_and_equal_one(tmp_path):
    results = results_in(tmp_path)
    for name, (*_, shared) in CASES.items():
        alone, first, second = (result[name] for result in results)
        torch.testing.assert_close({name: first[:2]}, {name: alone[:2]}, rtol=1e-5, atol=1e-6)
        torch.testing.assert_close({name: first[:2]}, {name: second[:2]}, rtol=0, atol=0)
        for part in shared:
            assert max(first[2][part], second[2][part]) < alone[2][part], (name, part)

    # One process's callback stops all.
    alone, _, second = (result["stopped"][:2] for result in results)
    torch.testing.assert_close(second, alone, rtol=1e-5, atol=1e-6)

    # Processes that were given different jobs share nothing.
    alone, first, _ = (result["apart"] for result in results)
    torch.testing.assert_close(first, alone, rtol=0, atol=0)

    alone, first, second = (result["figures"] for result in results)
    torch.testing.assert_close([first, second], [alone, alone])

    # Only the first process writes.
    stored = (OnlineMetaWrapper.load(tmp_path / name, evaluated_model()) for name in ("alone", "0"))
    torch.testing.assert_close(*(online.model.state_dict() for online in stored))
    assert not (tmp_path / "1").exists()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.save(work_as_one_of_two(1, Path(sys.argv[1])), Path(sys.argv[1]) / "second.pt")
