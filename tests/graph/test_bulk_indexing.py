import pytest
import torch

from tests.user_models import stream
from tgplug import RecencyPrior
from tgplug.graph.ragged import sort_by
from tgplug.models import build_model
from tgplug.models.prior.signals import INDEXES


@pytest.mark.parametrize("count", [100, 5000])
@pytest.mark.parametrize("largest", [40, 2**48, 2**49, 2**62])
def test_sort_by_is_a_stable_sort(count, largest):
    keys = largest - torch.randint(40, (count,), generator=torch.Generator().manual_seed(0))
    rising, (expected, order) = 3 * torch.arange(count), keys.sort(stable=True)
    assert torch.equal(torch.stack(sort_by(keys, rising)), torch.stack([expected, rising[order]]))


def test_indexes_built_at_once_equal_those_built_bit_by_bit():
    events = stream(6000, sources=300, items=400, bipartite=False)
    whole, gradual = (RecencyPrior(build_model("attentive", events, dim=2)) for _ in range(2))
    whole.observe(events[:5900])
    whole.observe(events[5900:])
    for first in range(0, 6000, 200):
        gradual.observe(events[first : first + 200])
    for name in ("all", *INDEXES):
        a, b = (
            m.history.index(name).newest(torch.arange(400), None, None) for m in (whole, gradual)
        )
        assert torch.equal(torch.stack(a), torch.stack(b))
