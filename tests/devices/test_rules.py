"""The device refuses what CUDA refuses. On a real one, this checks the simulation's rules."""

import pytest
import torch
from torch import nn

from tests.devices.waits import HostWaits

REFUSED = {
    "mixed sum": lambda x: x + torch.ones(3),
    "mixed cat": lambda x: torch.cat([x, torch.ones(3)]),
    "mixed index_select": lambda x: x.index_select(0, torch.tensor([0])),
    "host tensor, device index": lambda x: torch.ones(3)[x.long()],
    "numpy": lambda x: x.numpy(),
    "host generator": lambda x: x.normal_(generator=torch.Generator()),
    "integer product": lambda x: x.long()[None] @ x.long()[:, None],
    "recurrent layer in eval mode": lambda x: (
        nn.GRU(3, 2).to(x.device).eval()(x[None])[0].sum().backward()
    ),
}


@pytest.mark.parametrize("act", REFUSED.values(), ids=REFUSED)
def test_refusals(act, device):
    with pytest.raises((RuntimeError, TypeError), match=r"device|implemented for|training mode"):
        act(torch.ones(3, device=device))


NONDETERMINISTIC = {
    "cumsum": lambda x: x.cumsum(0),
    "weighted bincount": lambda x: x.long().bincount(x),
    "median with its place": lambda x: x.median(0),
    "product": lambda x: x.scatter_reduce(0, x.long(), x, "prod"),
    "put": lambda x: x.put_(x.long(), x.clone()),
}


@pytest.mark.parametrize("act", NONDETERMINISTIC.values(), ids=NONDETERMINISTIC)
def test_refusals_under_deterministic_algorithms(act, device, request):
    if device.type == "cuda":
        torch.use_deterministic_algorithms(True)
        request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    with pytest.raises(RuntimeError, match="deterministic"):
        act(torch.ones(3, device=device))


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])
@torch.no_grad()
def test_recurrent_cells_equal_the_cpus(kind, device):
    cell, x = kind(3, 2), torch.randn(4, 3)
    expected = cell(x, cell(x))[0]
    cell, x = cell.to(device), x.to(device)
    torch.testing.assert_close(cell(x, cell(x))[0].cpu(), expected, rtol=1e-3, atol=1e-3)


def test_autocast_narrows_products_and_widens_sums(device):
    x = torch.full((2, 2), 300.0, device=device)
    with torch.autocast(device.type):
        assert (x @ x).isinf().all()
        assert x.half().sum().dtype == torch.float32


def test_waits_are_counted(device):
    x = torch.arange(4, device=device)
    with HostWaits() as free:
        (x + 1).sort().values[x].repeat_interleave(x, output_size=6)
    with HostWaits() as waits:
        x.unique(), x[x > 1], int(x[0]), x.tolist(), x.bincount(), x.repeat_interleave(x)
        torch.ones(2).to(device), torch.tensor([1, 2], device=device)
    assert (free.lines.total(), waits.lines.total()) == (0, 8)
