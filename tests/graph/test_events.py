from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import TemporalData

from tgplug.errors import EventError
from tgplug.graph.events import Events, already_in, as_events, as_ids, as_times, split_periods
from tgplug.io import read_events

FRAME = pd.DataFrame({"src": ["a"], "dst": ["b"], "t": [1]})


@pytest.mark.parametrize("ids", ["ann", ["ann"], [0, "ann"], np.array(["ann"]), FRAME.src])
def test_text_ids_are_pointed_to_the_map(ids):
    with pytest.raises(EventError, match=r"holds text.*ids\.encode"):
        as_ids(ids, "src")


def test_other_faults_keep_their_own_cure():
    with pytest.raises(EventError, match="Unix seconds"):
        as_times(["2024-01-01"])
    with pytest.raises(EventError, match="must be numbers, not list"):
        as_ids([[0], [1, 2]], "src")


@pytest.mark.parametrize(
    "data", ["a.csv", Path("a.csv"), FRAME, FRAME.add_prefix("my_"), read_events(FRAME)]
)
def test_what_is_not_yet_events_is_pointed_to_the_reader(data):
    with pytest.raises(EventError, match=r"events, ids = .*read_events"):
        as_events(data)


rows = st.lists(st.tuples(*[st.integers(0, 1)] * 2, st.integers(0, 3), st.integers(0, 1)))


def events_of(listed, width):
    src, dst, t, msg = torch.tensor(listed, dtype=torch.long).view(-1, 4).T.contiguous()
    return Events(src, dst, t, msg.float().view(-1, 1)[:, :width])


@given(rows, rows, st.integers(0, 1))
def test_already_in_is_a_multiset_lookup(new, old, width):
    left, expected = Counter(row[: 3 + width] for row in old), []
    for row in new:
        left[row[: 3 + width]] -= 1
        expected.append(left[row[: 3 + width]] >= 0)
    log = events_of(sorted(old, key=lambda row: row[2]), width)
    assert already_in(events_of(new, width), log).tolist() == expected


def test_already_in_compares_fractions_with_whole_times():
    ends = {"src": torch.tensor([0, 0]), "dst": torch.tensor([1, 1])}
    new, log = (as_events(TemporalData(**ends, t=torch.tensor(t))) for t in ([1.5, 2.0], [1, 2]))
    assert already_in(new, log).tolist() == [False, True]


@pytest.mark.parametrize("ticks", [1, 10**3, 10**9, 1.0])
@pytest.mark.parametrize(
    ("length", "sizes"),
    [("1d", [2, 2, 1, 1]), ("1d Europe/Berlin", [1, 2, 2, 1]), ("1w", [4, 1, 1]), ("2w", [5, 1])],
)
def test_periods_start_at_midnight_and_weeks_on_monday(length, sizes, ticks):
    # Summer time begins on Sunday the 31st.
    times = ["03-30 22:59", "03-30 23:00", "03-31 21:59", "03-31 22:00", "04-01 00:00", "04-20"]
    t = torch.tensor([int(pd.Timestamp(f"2024-{one}").timestamp()) for one in times])
    t = t.double() if isinstance(ticks, float) else t * ticks
    events = Events(torch.arange(6), torch.arange(6), t, torch.zeros(6, 0))
    assert [len(period) for period in split_periods(events, length)] == sizes
