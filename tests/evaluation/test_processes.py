"""Two processes on loopback give the one-process result."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.user_models import stream
from tests.zoo import user_tgn, with_prior, wrap
from tgplug import OnlineMetaWrapper
from tgplug.core import history_model
from tgplug.evaluation import evaluate_tgb, ranking
from tgplug.graph import as_events
from tgplug.online import serving


def model():
    # Adam magnifies float32's rounding, by an amount that depends on the processor.
    return with_prior(user_tgn()).double()


def work(folder):
    events = as_events(stream(300))
    online = wrap(model(), meta_tasks=2, fit_lr=0.01)
    online.fit(events[:250], periods=8, epochs=1).save(folder)
    ranked = ranking.rank_period(online, events[250:], events[:250], events.dst.unique())
    return ranked["ndcg@5"], evaluate_tgb(online, events[250:], destinations=events.dst)["mrr"]


def test_two_processes_equal_one(tmp_path):
    command = [sys.executable, "-m", "tests.evaluation.test_processes", tmp_path]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    root = Path(__file__).parents[2]
    workers = [subprocess.Popen([*command, rank], cwd=root, env=environment) for rank in "01"]
    try:
        alone = work(tmp_path / "alone")
        assert [worker.wait(timeout=180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / f"figures{rank}.pt"), alone)
    stored = (OnlineMetaWrapper.load(tmp_path / name, model()) for name in ("alone", "0"))
    torch.testing.assert_close(*(online.model.state_dict() for online in stored))
    assert not (tmp_path / "1").exists()


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    torch.set_num_threads(1)
    history_model.PAIRS_AT_ONCE = 32  # Several blocks, to share out.
    serving._SOURCES_AT_ONCE = 4
    dist.init_process_group("gloo", init_method=(folder / "meet").as_uri(), rank=rank, world_size=2)
    torch.save(work(folder / str(rank)), folder / f"figures{rank}.pt")
    dist.destroy_process_group()
