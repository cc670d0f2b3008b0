"""The built-in models read event features of any size and skew."""

from pathlib import Path

import pytest
import torch

from tests.user_models import stream
from tests.zoo import all_scores, assert_same, built_in, wrap
from tgplug import Deployment, OnlineMetaWrapper


def with_amounts(unit):
    events = stream()
    events.msg = unit * (3 * events.msg).exp()
    return events


@pytest.mark.parametrize("name", ["attentive", "tgat", "tgn"])
def test_the_unit_does_not_matter_and_is_stored(name, tmp_path):
    found = []
    for unit in (1e2, 1e6):
        events = with_amounts(unit)
        online = wrap(built_in(name, events))
        online.observe(events)
        found.append(all_scores(online))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    online.save(tmp_path)
    assert_same(all_scores(OnlineMetaWrapper.load(tmp_path, built_in(name))), found[1])


def test_a_later_outlier_is_bounded():
    found = []
    for outlier in (1e20, 1e30):
        events = with_amounts(1.0)
        online = wrap(built_in("attentive", events))
        events.msg[-1] = outlier
        online.observe(events)
        found.append(all_scores(online))
    assert_same(*found)
    assert found[0].abs().max() < 10


def test_amounts_near_a_million_cost_nothing(tmp_path):
    files = Path(__file__).parents[1] / "deployment" / "mistakes"
    run = Deployment.fit(files / "big_amount.csv", tmp_path / "run", periods=6, epochs=2)
    assert run.load_wrapper().model.history["msg"].max() > 1e5
    assert run.update(files / "big_amount_next.csv")["before"]["model"]["recall@20"] > 0.99
