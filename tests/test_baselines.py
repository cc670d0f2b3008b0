import ast
import importlib
from pathlib import Path

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, normalize
from torch_geometric.nn.models import LightGCN as PyGLightGCN

import tgplug
from benchmarks.rivals import baselines
from benchmarks.rivals.baselines import metadygnn
from tests.user_models import stream
from tests.zoo import NODES

EVENTS = stream(120, ties=False)


def build(name):
    return baselines.build(name, EVENTS, NODES, periods=6, seed=0)


@pytest.mark.parametrize("name", baselines.NAMES)
def test_each_keeps_the_contract_learns_and_runs_under_the_prior(name):
    model = build(name)
    tgplug.check_model(model, stream(40))
    tgplug.OnlineMetaWrapper(model, steps=1, meta_steps=1).fit(EVENTS[:40], periods=5, epochs=1)

    link_losses = []  # The report's losses hold a model's own penalty too, which may be random.

    def recorded(logits, target):
        link_losses.append(cross_entropy(logits, target))
        return link_losses[-1]

    settings = {"optimizer": torch.optim.Adam, "lr": 3e-3, "steps": 4, "guard": False}
    online = tgplug.OnlineMetaWrapper.from_preset("finetune", model, loss=recorded, **settings)
    online.update(EVENTS[40:100])
    assert link_losses[-1] < link_losses[0]

    online = tgplug.OnlineMetaWrapper(tgplug.RecencyPrior(model), steps=2)
    losses = online.update(EVENTS[100:]).losses
    assert losses and torch.tensor(losses).isfinite().all()


def test_lightgcn_is_pygs_and_igc_is_lightgcn_on_one_period():
    ours, incremental, pyg = build("LightGCN"), build("IGC"), PyGLightGCN(NODES, 64, 3)
    pyg.embedding = incremental.ids = ours.ids
    ours.observe(EVENTS)
    incremental.observe(EVENTS)
    expected = pyg(ours.graph(0, len(EVENTS)), torch.stack([EVENTS.src, EVENTS.dst]))
    torch.testing.assert_close(ours.score(EVENTS.src, EVENTS.dst), expected)
    torch.testing.assert_close(incremental.score(EVENTS.src, EVENTS.dst), expected)


def test_jodies_batches_and_periods_equal_one_event_at_a_time():
    model, last = build("JODIE"), {}
    states = [normalize(model.first_state, dim=0)] * NODES
    for *ends, t, msg in zip(
        EVENTS.src.tolist(), EVENTS.dst.tolist(), EVENTS.t, EVENTS.msg, strict=True
    ):
        before = [states[node] for node in ends]
        for cell, node, own, other in zip(model.cells, ends, before, before[::-1], strict=True):
            gap, last[node] = (t - last.get(node, t)) / model.span, t
            states[node] = normalize(cell(torch.cat([other, gap[None], msg]), own), dim=0)
    model.observe(EVENTS[:70])
    model.observe(EVENTS[70:])
    found, _ = model.run(model.period(len(EVENTS)), len(EVENTS), torch.arange(NODES))
    torch.testing.assert_close(found, torch.stack(states))


def test_sml_trains_its_two_parts_apart_and_serves_what_it_fitted():
    model, new = build("SML"), EVENTS[80:]
    model.observe(EVENTS[:40])
    model.observe(EVENTS[40:80])
    for stage in model.training_stages():
        model.zero_grad()
        fitted = stage.score(new.src, new.dst[:, None], new.t)
        fitted.sum().backward()
        learning = {weight for weight in model.parameters() if weight.grad is not None}
        assert learning == set(stage.module.parameters())
    model.observe(new)
    torch.testing.assert_close(model.score(new.src, new.dst[:, None]), fitted)


def test_metadygnn_steps_on_the_encoder_and_then_on_the_head():
    weights = dict(build("MetaDyGNN").own)
    z_src, z_dst = torch.randn(2, 3, 2, 64, generator=torch.Generator().manual_seed(0))
    z_src, fast = z_src[:, :1], dict(weights)
    for names in (["out"], ["hidden", "hidden_bias", "last", "last_bias"]):
        pairs = torch.cat([z_src.expand_as(z_dst) @ fast["out"], z_dst @ fast["out"]], dim=2)
        hidden = (pairs @ fast["hidden"] + fast["hidden_bias"]).relu()
        logits = (hidden @ fast["last"] + fast["last_bias"]).squeeze(2)
        loss = binary_cross_entropy_with_logits(logits, torch.tensor([[1.0, 0.0]] * 3))
        slopes = torch.autograd.grad(loss, [fast[name] for name in names])
        fast |= {n: fast[n] - metadygnn.INNER_LR * s for n, s in zip(names, slopes, strict=True)}
    first_only = torch.tensor([[True] * 3, [False] * 3])
    support = z_src.expand(2, -1, -1, -1), z_dst.expand(2, -1, -1, -1), first_only
    torch.testing.assert_close(metadygnn.adapt(weights, *support), fast)


@pytest.mark.parametrize("name", ["JODIE", "VGRNN", "DIDA"])
def test_a_penalty_reaches_the_weights(name):
    model, new = build(name), EVENTS[80:]
    model.observe(EVENTS[:80])
    (stage,) = model.training_stages()
    stage.penalty(new.src, new.dst, new.t).backward()
    slopes = torch.cat([w.grad.flatten() for w in model.parameters() if w.grad is not None])
    assert slopes.isfinite().all() and slopes.any()


def test_they_import_only_public_names():
    for file in Path(baselines.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("tgplug"):
                public = importlib.import_module(node.module).__all__
                assert {name.name for name in node.names} <= set(public), file.name
