"""Two processes share out `fit` and evaluation, and end with the same model."""

import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tgplug
from tests.step_models import MailboxLoop, labelled
from tests.user_models import stock_tgat, stream
from tests.zoo import (
    NODES,
    Counting,
    assert_same,
    built_in,
    everything,
    user_tgn,
    with_prior,
    wrap,
)
from tgplug import OnlineMetaWrapper
from tgplug.evaluation import evaluate_tgb
from tgplug.evaluation.online import rank_period
from tgplug.graph import as_events
from tgplug.online.train.fit import Exchange, Processes

EVENTS = labelled(stream(120))


class Normalised(nn.Module):
    def __init__(self, gnn, norm):
        super().__init__()
        self.gnn, self.norm = gnn, norm

    def forward(self, x, edge_index, rel_t, msg):
        return self.norm(self.gnn(x, edge_index, rel_t, msg))


def with_batch_norm():
    gnn, link_pred, ids = stock_tgat(NODES, 2, dropout=0)
    gnn = Normalised(gnn, nn.BatchNorm1d(8))
    return tgplug.from_gnn(gnn, link_pred, x=ids, num_layers=1)


def default_model():
    return with_prior(built_in("attentive"))


CASES = {
    "default": (default_model, {}),
    "dropout, by event": (user_tgn, {"advance": "event", "loss": "bce"}),
    "batch norm": (with_batch_norm, {}),
    "own subclass": (lambda: Counting(NODES), {}),
    "own step": (lambda: tgplug.from_step(**MailboxLoop().arguments()), {}),
}


def fitted(model, *, periods=4, epochs=1, checkpoint=None, on_epoch_end=bool, **settings):
    """The weights with the state, the number of steps, and the epochs' losses."""
    steps = []
    losses = []

    def ended(report):
        losses.append(report.loss)
        return on_epoch_end(report.epoch)

    watcher = SimpleNamespace(on_step=steps.append, on_epoch_end=ended)
    brief = {"steps": 2, "meta_steps": 1, "support": 1, "batch_size": 4}
    online = wrap(model, callbacks=[watcher], **brief, **settings)
    online.fit(EVENTS, periods=periods, epochs=epochs, checkpoint=checkpoint)
    return everything(model), len(steps), losses


def crash_in_second(epoch):
    if epoch:
        raise KeyboardInterrupt


def merged(rank):
    """A table whose rows nobody moves, one process moves, both move apart, and both move alike."""
    table = torch.zeros(4, 2)
    exchange = Exchange(Processes(default_model(), tuple), {"table": table})
    for _ in range(1 + 4 * rank):  # The second is still busy when the first has ended.
        table[1, 0] += rank
        exchange.after_step()
    table[2, rank] += 1
    exchange.after_period()
    table[3] += 2
    exchange.after_period()
    return table


def evaluated_model():
    return with_prior(user_tgn()).double()


def evaluated(folder):
    """Meta-training alone gives the weights of one process, so the figures can be compared."""
    events = as_events(stream(150))
    past = events[:120]
    online = wrap(evaluated_model(), steps=2, meta_steps=1, meta_tasks=2, fit_lr=0.01)
    online.fit(past, periods=4, epochs=0)
    online.save(folder)
    ranked = rank_period(online, events[120:], past, events.dst.unique())
    return ranked["ndcg@5"], evaluate_tgb(online, events[120:], destinations=events.dst)["mrr"]


def work(rank, folder):
    found = {name: fitted(make(), **settings) for name, (make, settings) in CASES.items()}
    found["apart"] = fitted(built_in("attentive"), periods=3 - rank)
    return found | {"figures": evaluated(folder / "saved")}


def teamwork(rank, folder):
    found = {"merged": merged(rank), "unbroken": fitted(default_model(), epochs=2)[0]}
    found["stopped"] = fitted(built_in("attentive"), epochs=2, on_epoch_end=lambda _: rank == 1)
    resumable = {"epochs": 2, "checkpoint": folder / "epochs"}
    with pytest.raises(KeyboardInterrupt):
        fitted(default_model(), on_epoch_end=crash_in_second, **resumable)
    return found | {"resumed": fitted(default_model(), **resumable)}


def work_as_one_of_two(rank, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        # Several blocks of everything, to share out.
        patch.setattr("tgplug.online.train.fit._LOCAL_STEPS", 2)
        patch.setattr("tgplug.online.serving._SOURCES_AT_ONCE", 4)
        patch.setattr("tgplug.core.history_model.PAIRS_AT_ONCE", 32)
        meeting = (folder / "meet").as_uri()
        dist.init_process_group("gloo", meeting, timedelta(minutes=3), world_size=2, rank=rank)
        try:
            found = work(rank, folder / str(rank)) | teamwork(rank, folder / str(rank))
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


def test_two_processes_take_fewer_steps_each_and_end_alike(tmp_path):
    results = results_in(tmp_path)
    for name in CASES:
        alone, first, second = (result[name] for result in results)
        assert_same({name: first[0]}, {name: second[0]})
        assert 0 < first[1] < alone[1] and 0 < second[1] < alone[1], name
        assert first[2] == second[2] == pytest.approx(alone[2], rel=0.1), name

    # Unrelated moves add up, and equal ones do not.
    for result in results[1:]:
        torch.testing.assert_close(
            result["merged"], torch.tensor([[0.0, 0], [5, 0], [1, 1], [3, 3]])
        )

    # A fit resumes exactly, from a checkpoint that only the first process sees.
    for result in results[1:]:
        state, _, losses = result["resumed"]
        assert len(losses) == 1
        assert_same(state, result["unbroken"])

    # One process's callback stops all.
    assert [len(result["stopped"][2]) for result in results[1:]] == [1, 1]

    # Processes that were given different jobs share nothing.
    assert_same(results[1]["apart"], results[0]["apart"])

    # Shared tasks and evaluation equal one process's, and only the first process writes.
    alone, first, second = (result["figures"] for result in results)
    torch.testing.assert_close([first, second], [alone, alone])
    stored = (
        OnlineMetaWrapper.load(tmp_path / name / "saved", evaluated_model())
        for name in ("alone", "0")
    )
    torch.testing.assert_close(*(online.model.state_dict() for online in stored))
    assert not (tmp_path / "1").exists()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.save(work_as_one_of_two(1, Path(sys.argv[1])), Path(sys.argv[1]) / "second.pt")
