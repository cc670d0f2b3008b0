import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import TemporalData

from tests.user_models import stream
from tgplug import EdgeReducer
from tgplug.errors import SettingError
from tgplug.online import reducer as module

rows = st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7), st.integers(0, 9)), max_size=14)


def table(triples, delay=0):
    src, dst, t = torch.tensor(triples, dtype=torch.long).view(-1, 3).unbind(1)
    return TemporalData(src * 10**12, dst * 10**12, t + delay)


@given(new=rows, old=rows, hops=st.sampled_from([1, 2]), window=st.sampled_from([None, 6]))
def test_equals_a_brute_force_search(new, old, hops, window):
    start = 10 + min((t for *_, t in new), default=0)
    recent = {(u, v) for u, v, t in old if window is None or start - t <= window}
    near = recent | {(v, u) for u, v in recent}
    if hops == 2:
        near |= {(a, d) for a, b in near for c, d in near if b == c}
    mask = EdgeReducer(hops=hops, window=window)(table(new, delay=10), table(old))
    assert mask.tolist() == [(u, v) not in near for u, v, _ in new]


def test_a_hub_costs_no_more_walks_than_there_are_events(monkeypatch):
    walks, spread = [], module.spread
    monkeypatch.setattr(module, "spread", lambda a, n: walks.append(n.sum()) or spread(a, n))
    leaves = torch.arange(1, 5001)
    hub = torch.zeros_like(leaves)
    old = TemporalData(torch.cat([hub, leaves]), torch.cat([leaves, leaves + 5000]), hub.repeat(2))
    assert not EdgeReducer()(TemporalData(hub, leaves + 5000, hub + 1), old).any()
    assert sum(walks) == 5000


def test_the_random_control_drops_as_many_but_others():
    new, old = stream()[20:], stream()[:20]
    chosen, drawn = EdgeReducer()(new, old), EdgeReducer(random=True)(new, old)
    assert chosen.sum() == drawn.sum() and not torch.equal(chosen, drawn)
    assert torch.equal(drawn, EdgeReducer(random=True)(new, old))
    with pytest.raises(SettingError, match="hops"):
        EdgeReducer(hops=3)


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("shift", [0, 2**40])
def test_a_reducer_that_remembers_answers_as_a_new_one_does(window, shift):
    events, reducer = stream(300, sources=60, items=60, bipartite=False), EdgeReducer(window=window)
    events.dst[150:] += shift
    for first in (0, 10, 30, 31, 100, 60, 140, 200, 250, 280):
        if first == 250:
            events.src[:200] = events.src[:200].flip(0)
        batch, history = events[first : first + 20], events[:first]
        assert torch.equal(reducer(batch, history), EdgeReducer(window=window)(batch, history))


@pytest.mark.parametrize("window", [None, 20])
def test_a_growing_history_is_read_only_where_it_grew(window):
    events, reducer = stream(300), EdgeReducer(window=window)
    for first in (200, 220):
        reducer(events[first : first + 20], events[:first])
    events.src.numpy()[0] = -1  # Unseen by torch, and refused by any call that reads this row.
    assert reducer(events[240:260], events[:240]).shape == (20,)
