"""Everything follows the model's device and float type."""

import pytest
import torch

import tgplug
from tests.user_models import stream
from tests.zoo import MODELS, all_scores, both_adapters, briefly_fitted, every_model, wrap
from tgplug.evaluation import evaluate_online, evaluate_tgb

EVENTS = stream(150)


def life_cycle(model, blank, folder, **settings):
    options = {"reducer": tgplug.EdgeReducer(), "max_history": 70, "negatives": 4, "support": 1}
    online = briefly_fitted(model, EVENTS[:100], **options, **settings)
    assert online.update(EVENTS[100:135]).waiting == 0
    online.save(folder)
    online = tgplug.OnlineMetaWrapper.load(folder, blank)
    evaluate_tgb(online, EVENTS[135:], destinations=EVENTS.dst, batch_size=10)
    return online.recommend([0, 1, 99], 3, exclude_seen=True)


@pytest.mark.parametrize(
    ("name", "settings"),
    [(name, {}) for name in MODELS]
    # One model that looks back and one that cannot, which is all that the walk tells apart.
    + [(name, {"advance": "event", "loss": "bce"}) for name in ("attentive", "prior on user tgn")],
)
def test_no_tensor_is_made_on_the_default_device(name, settings, tmp_path):
    """With `meta` as the default, a tensor made without naming a device has no data, and fails."""
    make = MODELS[name]
    expected = life_cycle(make(), make(), tmp_path, **settings)
    models = make(), make()
    with torch.device("meta"):
        found = life_cycle(*models, tmp_path, **settings)
    torch.testing.assert_close(found, expected)


def test_the_protocol_makes_no_tensor_on_the_default_device():
    model, options = tgplug.models.build_model("recency", EVENTS), {"periods": 8, "offline": 4}
    expected = evaluate_online(model, EVENTS, **options).test["ndcg@5"]
    with torch.device("meta"):
        assert evaluate_online(model, EVENTS, **options).test["ndcg@5"] == expected


@every_model
def test_bfloat16_autocast_keeps_times_exact(make):
    events = EVENTS.clone()
    events.t += 2**24
    with torch.autocast("cpu", dtype=torch.bfloat16):
        online = briefly_fitted(make(), events[:100])
        online.update(events[100:])
        assert online.recommend([0], 3)[1].isfinite().all()
    assert torch.equal(online.model.history["t"], events.t)
    assert all(p.dtype == torch.float32 for p in online.model.parameters())


@both_adapters
def test_autocast_does_not_serve_stale_weights(make):
    online = wrap(make(), lr=0.01, guard=False)
    online.observe(EVENTS[:100])
    with torch.autocast("cpu", dtype=torch.bfloat16):
        all_scores(online)
        online.update(EVENTS[100:])
        inside = all_scores(online)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        torch.testing.assert_close(inside, all_scores(online), rtol=0, atol=0)


@every_model
def test_the_state_follows_a_change_of_float_type(make):
    model = make().eval()
    model.observe(EVENTS)
    before = all_scores(model)
    torch.testing.assert_close(all_scores(model.double()), before.double(), rtol=1e-4, atol=1e-4)
