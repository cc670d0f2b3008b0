import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.user_models import stream
from tests.zoo import assert_same
from tgplug.errors import EventError
from tgplug.graph import History, as_events
from tgplug.graph.events import split_chunks, split_periods
from tgplug.graph.ragged import Column


def filled(events, size):
    history = History(torch.device("cpu"))
    for chunk in split_chunks(events, size):
        history.append(chunk)
    return history


def slow_neighbors(events, node, t, k):
    found = []
    for e_id, (u, v, when) in enumerate(zip(events.src, events.dst, events.t, strict=True)):
        ends = [(u, v), (v, u)] if when < t else []
        found += [(int(other), e_id) for own, other in ends if own == node]
    return found[::-1][:k]


@given(seed=st.integers(0, 99), size=st.integers(1, 50), t=st.integers(0, 70), undo=st.booleans())
def test_neighbors_equal_a_plain_search(seed, size, t, undo):
    events = as_events(stream(60, sources=5, items=5, bipartite=False, seed=seed))
    history = filled(events[:30], size)
    if undo:
        mark = history.snapshot(5)
        history.append(events[45:])
        history.restore(mark, partial=True)
    history.append(events[30:])
    found = history.neighbors(torch.arange(7), torch.full((7,), t), 4)
    for node in range(7):
        mask = found.mask[node]
        pairs = list(
            zip(found.n_id[node, mask].tolist(), found.e_id[node, mask].tolist(), strict=True)
        )
        assert pairs == slow_neighbors(events, node, t, 4)


def test_a_snapshot_survives_rewinding_and_writing_over_it():
    events = as_events(stream(40))
    history = filled(events[:20], 10)
    mark = history.snapshot(0)
    history.append(events[20:25])
    snapshot = history.snapshot()
    history.restore(mark, partial=True)
    history.append(events[30:35])
    assert_same(snapshot["t"], events.t[:25])


@pytest.mark.parametrize(("again", "indexed"), [(slice(20, 30), 0), (slice(30, 40), 1)])
def test_events_that_come_back_unchanged_are_not_indexed_again(again, indexed):
    events, calls = as_events(stream(50)), []
    history = filled(events[:20], 10)
    history.add_index("spy", lambda _, first: calls.append(first))
    mark = history.snapshot(0)
    history.append(events[20:30])
    history.restore(mark, partial=True)
    calls.clear()
    history.append(events[again])
    assert len(calls) == indexed
    history.append(events[40:])
    unbroken, nodes = filled(history.events, 50), torch.arange(20)
    assert_same(history.neighbors(nodes, None, 9), unbroken.neighbors(nodes, None, 9))


def test_a_column_reallocates_a_logarithmic_number_of_times():
    column, buffers = Column(torch.zeros(0)), []
    for row in range(1000):
        column.append(torch.tensor([float(row)]))
        buffers.append(column.data.untyped_storage().nbytes())
    assert column.data.tolist() == list(range(1000))
    assert len(set(buffers)) < 20


def test_cuts_move_to_the_end_of_a_tie():
    events = as_events(stream(8))
    events.t[:] = torch.tensor([1, 2, 2, 2, 2, 3, 4, 4])
    assert [len(period) for period in split_periods(events, 4)] == [5, 0, 1, 2]
    assert [len(chunk) for chunk in split_chunks(events, 1)] == [1, 4, 1, 2]
    assert [len(chunk) for chunk in split_chunks(events, 2)] == [5, 3]
    with pytest.raises(EventError, match="8 events are too few for 9 periods"):
        split_periods(events, 9)


def test_events_beyond_what_an_index_can_number_are_refused(monkeypatch):
    monkeypatch.setattr("tgplug.graph.history._MOST_EVENTS", 50)
    events = as_events(stream(60))
    history = filled(events[:40], 10)
    assert len(history.conform(events[40:50])) == 10
    with pytest.raises(EventError, match="up to 50 events"):
        history.conform(events[40:])
