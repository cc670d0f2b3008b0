"""Models and the wrapper on a second device."""

import pytest
import torch

import tgplug
from tests.user_models import stream
from tests.zoo import MODELS, all_scores, every_model, wrap

EVENTS = stream(120)


def assert_close(found, expected):
    torch.testing.assert_close(found.cpu(), expected.cpu(), rtol=1e-3, atol=1e-3)


@every_model
def test_scores_equal_the_cpus(make, device):
    cpu, there, moved = make().eval(), make().to(device).eval(), make().eval()
    for model in (cpu, there, moved):
        model.observe(EVENTS[:50])
    for model in (there, moved.to(device)):
        assert_close(all_scores(model), all_scores(cpu))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("prior on attentive", {"reducer": tgplug.EdgeReducer(), "max_history": 20}),
        ("user tgn", {"advance": "event", "loss": "bce", "max_history": 20}),
        ("user tgat", {"second_order": True, "negatives": 4}),
    ],
)
def test_a_life_cycle_and_its_checkpoints_on_both_devices(name, settings, device, tmp_path):
    make = MODELS[name]
    online = wrap(make().to(device), steps=2, meta_steps=1, support=1, **settings)
    online.fit(EVENTS[:60], periods=4, epochs=1).update(EVENTS[60:80])
    for place in ("cpu", device):
        expected = all_scores(online)
        online.save(tmp_path)
        online = tgplug.OnlineMetaWrapper.load(tmp_path, make().to(place))
        assert_close(all_scores(online), expected)
    assert online.update(EVENTS[80:100]).losses
    ids, scores = online.recommend([0, 1, 99], 3, exclude_seen=True)
    assert ids.device == scores.device == device
