import pandas as pd
import pytest
import torch
from safetensors.torch import load, save
from torch_geometric.data import TemporalData

from tgplug.errors import DataError
from tgplug.io import IdMap, read_events


def shop(users, items, ids=None):
    return read_events(pd.DataFrame({"user": users, "item": items, "t": 1}), ids=ids)[1]


def test_both_ways_in_two_spaces():
    ids = shop(["7", "007"], ["é", "7"])
    assert ids.encode(["007", 7]).tolist() == [1, 0]
    assert ids.encode(["7", "e\u0301"], role="destination").tolist() == [3, 2]
    assert ids.decode(torch.tensor([2, 1])) == ["é", "007"]
    with pytest.raises(DataError, match="source id 'é'"):
        ids.encode(["é"])
    for node in (-2, 4):
        with pytest.raises(DataError, match="has no id"):
            ids.decode(torch.tensor([node]))


def test_decode_keeps_the_nesting_and_the_padding():
    ids = shop(["a", "b"], ["x", "y"])
    assert ids.decode(torch.tensor([[3, 2], [2, -1]])) == [["y", "x"], ["x", None]]
    assert ids.decode([[0], [1]]) == [["a"], ["b"]]
    assert ids.decode(torch.zeros(2, 0, dtype=torch.long)) == [[], []] and ids.decode([]) == []
    with pytest.raises(DataError, match="use encode"):
        ids.decode(["a"])


def test_unknown_ids_are_explained_or_allowed():
    ids = shop(["a", "b"], ["x", "y"])
    with pytest.raises(DataError, match='pass role="destination"'):
        ids.encode(["x"])
    with pytest.raises(DataError, match="allow_unknown=True"):
        ids.encode(["c"])
    assert ids.encode(["c", "b", "d"], allow_unknown=True).tolist() == [4, 1, 4]


@pytest.mark.parametrize(
    ("src", "dst", "message"),
    [
        (0, 4, "node 4, but the id map holds only 4"),
        (2, 3, "node 2 as a source, but in the id map it is the destination 'x'"),
        (0, 1, "node 1 as a destination, .* without `ids=`"),
    ],
)
def test_check_refuses_events_of_another_map(src, dst, message):
    ids = shop(["a", "b"], ["x", "y"])
    events = TemporalData(src=torch.tensor([1, src]), dst=torch.tensor([3, dst]))
    ids.check(events[:1])
    ids.check(events[:0])
    with pytest.raises(DataError, match=message):
        ids.check(events)


def test_check_takes_either_role_in_a_shared_map():
    events, ids = read_events(pd.DataFrame({"src": ["a"], "dst": ["b"], "t": 1}))
    ids.check(TemporalData(src=events.dst, dst=events.src))
    assert ids.nodes("source").tolist() == ids.nodes("destination").tolist() == [0, 1]
    with pytest.raises(DataError, match="holds only 2 ids"):
        ids.check(TemporalData(src=events.dst + 1, dst=events.src))


def test_new_ids_are_appended_to_a_copy():
    old = shop(["a"], ["x"])
    new = shop(["b", "a"], ["x", "a"], old)
    assert new.decode(range(4)) == ["a", "x", "b", "a"]
    assert new.encode(["a", "x"], "destination").tolist() == [3, 1]
    assert (new.numbers("source"), new.nodes("destination").tolist()) == ({"a": 0, "b": 2}, [1, 3])
    assert len(old) == 2


@pytest.mark.parametrize("ids", [IdMap(), shop(["a\0b", "太郎"], ["x\ny", "太郎"])])
def test_round_trip_through_safetensors(ids):
    assert IdMap.from_tensors(load(save(ids.to_tensors()))) == ids


def test_an_erased_id_is_gone_and_comes_back_as_a_new_node():
    whole = shop(["ann", "bo"], ["x", "y"])
    ids = IdMap.from_tensors(whole.without(whole.encode(["ann"])).to_tensors())
    assert (ids.decode(range(4)), whole.decode([0])) == ([None, "bo", "x", "y"], ["ann"])
    assert ids.encode(["ann", ""], allow_unknown=True).tolist() == [4, 4]
    assert shop(["ann"], ["x"], ids).encode(["ann"]).tolist() == [4]


def test_other_tensors_are_refused():
    tensors = shop(["a"], ["x"]).to_tensors() | {"lengths": torch.tensor([1, 99])}
    with pytest.raises(DataError, match="not an id map"):
        IdMap.from_tensors(tensors)


@pytest.mark.parametrize("spelled", ["1,200", "1.200", "1\u00a0200"])
def test_a_later_file_may_group_the_digits_of_known_ids(spelled):
    ids = shop(["1200", "7"], ["x", "x"])
    assert shop([spelled, "7"], ["x", "x"], ids) == ids
    both = shop(["1200", spelled], ["x", "x"])
    later = pd.DataFrame({"user": [spelled], "item": "x", "t": 1})
    assert read_events(later, ids=both)[0].src.tolist() == [1]
