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
from tgplug.graph.events import Events, already_in, as_events, as_ids, as_times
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
