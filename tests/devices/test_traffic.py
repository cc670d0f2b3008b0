"""What passes between the host and the device, and between processes."""

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import tgplug
from tests.devices.waits import waits_of_an_update
from tests.user_models import stream
from tests.zoo import built_in, user_tgat, wrap
from tgplug.graph import as_events

EVENTS = as_events(stream(100))


def test_a_small_default_update_seldom_waits_for_the_device(device):
    model = tgplug.RecencyPrior(built_in("attentive")).to(device)
    waits = waits_of_an_update(model, stream(400), 100)
    assert 0 < waits.total() <= 280, waits.most_common()


class Downloads(TorchDispatchMode):
    """Counts the floats that are copied to the host."""

    floats = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator is torch.ops.aten._to_copy.default and result.is_cpu and not args[0].is_cpu:
            self.floats += result.numel() * result.is_floating_point()
        return result


def test_ranking_copies_only_its_figures_to_the_host(device):
    ranking = pytest.importorskip("tgplug.evaluation.online")  # It needs the data packages.
    figures, arguments = [], (EVENTS[60:], EVENTS[:60], EVENTS.dst.unique())
    for place in ("cpu", device):
        online = wrap(built_in("attentive").to(place))
        online.observe(EVENTS[:60])
        with Downloads() as downloads:
            figures.append(ranking.rank_period(online, *arguments))
    assert figures[1] == pytest.approx(figures[0], abs=0.02, nan_ok=True)
    assert downloads.floats == len(figures[1])


def test_processes_send_only_what_nccl_takes(device, monkeypatch):
    """The other process is an echo of this one."""
    evaluation, sent = pytest.importorskip("tgplug.evaluation"), []

    def all_reduce(tensor):
        sent.append((tensor.device, tensor.is_sparse, tensor.is_contiguous()))
        tensor.mul_(2)

    group = {"is_initialized": lambda: True, "get_rank": lambda: 0, "get_world_size": lambda: 2}
    group |= {"all_reduce": all_reduce, "broadcast_object_list": lambda box, device: None}
    for name, stand_in in group.items():
        monkeypatch.setattr(dist, name, stand_in)
    online = wrap(user_tgat(dropout=0).to(device), steps=1, meta_steps=1, support=1)
    for work in (
        lambda: online.fit(EVENTS[:60], periods=4, epochs=1),
        lambda: evaluation.online.rank_period(
            online, EVENTS[60:], EVENTS[:60], EVENTS.dst.unique()
        ),
        lambda: evaluation.evaluate_tgb(online, EVENTS[60:70], destinations=EVENTS.dst),
    ):
        sent.clear()
        work()
        assert set(sent) == {(device, False, True)}
