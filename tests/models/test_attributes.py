import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import TemporalData

import tgplug
from tests.user_models import stream
from tests.zoo import NODES, all_scores, assert_same, user_tgn, wrap
from tgplug.errors import EventError, ModelError
from tgplug.models import NodeAttributes, build_model

ITEMS = pd.DataFrame(
    {
        "price": [1.0, 2.0, None, 90.0],
        "brand": ["a", "a", None, "b"],
        "tags": [["x", "y"], ("y",), [], {"z"}],
        "new": [True, False, False, True],
    },
    index=[12, 13, 14, 15],
)


def tokens(attributes, node):
    return set(attributes.tokens_of(torch.tensor([node]))[1].tolist())


def described(attributes, events):
    model = build_model("attentive", events, attributes=attributes, dim=8, num_neighbors=4)
    return wrap(tgplug.RecencyPrior(model), meta_steps=0)


def test_each_kind_of_column_and_a_change_of_one():
    attributes = NodeAttributes(destinations=ITEMS)
    assert [len(tokens(attributes, node)) for node in (12, 13, 14, 15, 3, 99)] == [6, 4, 0, 5, 0, 0]
    assert len(tokens(attributes, 12) & tokens(attributes, 13)) == 2  # The brand and a tag.
    before = tokens(attributes, 13)
    attributes.set(destinations=pd.DataFrame({"brand": ["b", "b"]}, index=[13, 30]))
    assert tokens(attributes, 13) - before == tokens(attributes, 30) < tokens(attributes, 15)
    assert len(before - tokens(attributes, 13)) == 1
    attributes.erase(torch.tensor([13, 99]))
    assert not tokens(attributes, 13) and attributes.destinations().tolist() == [12, 14, 15, 30]


def test_vectors_share_more_the_closer_they_are():
    rows = np.random.default_rng(0).normal(size=(50, 40))
    rows[1] = rows[0] + 0.2 * rows[1]
    attributes = NodeAttributes(destinations=pd.DataFrame(rows))
    shared = [len(tokens(attributes, 0) & tokens(attributes, node)) for node in range(1, 50)]
    assert shared[0] > 2 * max(shared[1:])


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (pd.DataFrame({"price": ["cheap"]}, index=[12]), "must hold numbers"),
        (pd.DataFrame({"price": [np.inf]}, index=[12]), "finite"),
        (pd.DataFrame({"brand": ["a", "b"]}, index=[12, 12]), "only one row"),
        (pd.DataFrame({"brand": ["a"]}, index=["mug"]), "ids.encode"),
        (pd.DataFrame({"brand": ["a"]}, index=[10**9]), "ids must be below"),
        (torch.ones(2, 2), "DataFrame"),
    ],
)
def test_a_bad_table_changes_nothing(table, cause):
    online = described(NodeAttributes(destinations=ITEMS), stream())
    before = online.model.snapshot()
    with pytest.raises(EventError, match=cause):
        online.set_attributes(sources=pd.DataFrame({"age": [30]}), destinations=table)
    assert_same(online.model.snapshot(), before)


def test_a_new_item_is_recommended_to_those_who_like_its_kind():
    generator = torch.Generator().manual_seed(0)
    src = torch.randint(40, (600,), generator=generator)
    dst = 40 + 4 * torch.randint(50, (600,), generator=generator) + src % 4
    events = TemporalData(src, dst, torch.arange(600))
    kinds = pd.DataFrame({"kind": list("abcd") * 50}, index=range(40, 240))
    online = described(NodeAttributes(destinations=kinds), events).fit(events, periods=8, epochs=3)
    online.set_attributes(destinations=pd.DataFrame({"kind": list("abcd")}, index=range(300, 304)))
    users = torch.arange(40)
    assert torch.equal(
        online.recommend(users, 1, candidates=range(300, 304))[0][:, 0], 300 + users % 4
    )
    assert (online.recommend(users, 60)[0] == 300 + users[:, None] % 4).any(1).all()


@pytest.mark.parametrize("own_model", [False, True])
def test_attributes_are_saved_and_rolled_back(own_model, tmp_path):
    def make(attributes):
        if own_model:
            return wrap(tgplug.RecencyPrior(user_tgn(), attributes=attributes), meta_steps=0)
        return described(attributes, stream())

    online = make(NodeAttributes(destinations=ITEMS)).fit(stream(), periods=3, epochs=2)
    before, state, nodes = all_scores(online), online.model.snapshot(), torch.arange(NODES)
    torch.testing.assert_close(online.score(nodes, nodes.repeat(NODES, 1)), before)
    online.set_attributes(destinations=pd.DataFrame({"brand": ["a", "c"]}, index=[15, 25]))
    assert not torch.equal(all_scores(online), before)
    online.save(tmp_path)
    loaded = tgplug.OnlineMetaWrapper.load(tmp_path, make(NodeAttributes()).model)
    assert_same(loaded.recommend(nodes, 9), online.recommend(nodes, 9))
    online.model.restore(state)
    assert_same(all_scores(online), before)


def test_attributes_on_a_device(device):
    online = described(NodeAttributes(destinations=ITEMS), stream())
    online.model.to(device)
    online.fit(stream(30), periods=2, epochs=1)
    online.set_attributes(destinations=pd.DataFrame({"brand": ["a"]}, index=[25]))
    assert 25 in online.recommend([0], 20)[0].tolist()[0]


def test_features_are_given_by_id_and_a_whole_table_is_not_appended():
    x = torch.randn(NODES + 2, 3, generator=torch.Generator().manual_seed(0))
    online = wrap(build_model("attentive", stream(), x=x[:NODES].clone(), dim=8))
    online.observe(stream(), x=x)
    assert torch.equal(online.model.features.weight, x)
    online.set_features([24, 1], torch.ones(2, 3))
    assert online.model.features.weight[[1, 22, 23, 24]].sum(1).tolist() == [3, 0, 0, 3]
    later = stream()[-1:]
    with pytest.raises(EventError, match="whole table"):
        online.observe(later, x=torch.cat([x, x]))
    with pytest.raises(EventError, match="whole table"):
        online.observe(later, x=2 * online.model.features.weight)
    later.src, later.dst = torch.tensor([25]), torch.tensor([26])
    with pytest.warns(UserWarning, match="set_features"):
        online.observe(later, x=x[:1])
    with pytest.raises(ModelError, match="without attributes"):
        online.set_attributes(destinations=ITEMS)
