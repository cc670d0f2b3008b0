import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.data import TemporalData

import tgplug
from tests.step_models import EVENTS, NODES, MailboxLoop, PyGLoop, labelled
from tgplug.errors import EventError, LateEventError, ModelError, SettingError
from tgplug.online.settings import PRESETS

LABELLED = labelled()
PERIODS = [LABELLED[first : first + 300] for first in range(0, 1200, 300)]
both_loops = pytest.mark.parametrize("Loop", [PyGLoop, MailboxLoop])


def wrap(loop, **settings):
    return tgplug.OnlineMetaWrapper(tgplug.from_step(**loop.arguments()), **settings)


def same(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


class Regression:
    """Notes each batch, and whether it was for training. Its state counts each node's events."""

    def __init__(self, *, each=True):
        self.line = nn.Linear(2, 1)
        nn.init.zeros_(self.line.weight)
        nn.init.zeros_(self.line.bias)
        self.counts = torch.zeros(NODES)
        self.each = each
        self.trained = []

    def step(self, batch):
        loss = (self.line(batch.msg).flatten() - batch.y) ** 2
        if torch.is_grad_enabled() and self.line.training:
            self.trained.append((batch, int(self.counts.sum())))
        self.counts.index_add_(0, batch.src, torch.ones(len(batch)))
        return loss if self.each else loss.mean()

    def arguments(self):
        return {"step": self.step, "modules": [self.line], "state": [self.counts]}


@both_loops
@pytest.mark.parametrize("settings", [{"steps": 0}, {"lr": 0}, {"lr": 0, "support": 2}])
@pytest.mark.parametrize("training", [True, False])
def test_with_fixed_weights_the_state_is_that_of_the_users_own_loop(Loop, settings, training):
    ours = Loop()
    theirs = Loop()
    for module in (*ours.modules, *theirs.modules):
        module.train(training)
    online = wrap(ours, batch_size=100, **settings)
    for period in PERIODS[:3]:
        online.update(period)
        theirs.watch(period, 100)
    assert ours.seen() == theirs.seen()
    assert all(part.training == training for module in ours.modules for part in module.modules())


@both_loops
def test_an_update_trains_all_but_the_time_encoder_and_leaves_the_generators(Loop):
    loop = Loop()
    online = wrap(loop)
    before = loop.weights()
    draws = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    reports = [online.update(period) for period in PERIODS[:2]]
    assert draws == (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
    )
    assert reports[-1].serving == "learner"
    fixed = {name for name, weight in loop.weights().items() if weight.equal(before[name])}
    assert {name for name in fixed if "key" not in name} == {n for n in before if ".time" in n}


@both_loops
@pytest.mark.parametrize("failing_call", [0, 2, 3, 4, 5, 7])
def test_a_step_that_raises_changes_nothing(Loop, failing_call):
    loop = Loop()
    calls = iter(range(-100, 0))

    def step(batch):
        loss = loop.step(batch)
        if next(calls) == failing_call:
            raise KeyboardInterrupt
        return loss

    online = tgplug.OnlineMetaWrapper(tgplug.from_step(**loop.arguments() | {"step": step}))
    online.update(PERIODS[0])
    state = loop.seen()
    weights = loop.weights()
    calls = iter(range(100))
    with pytest.raises(KeyboardInterrupt):
        online.update(PERIODS[1])
    assert loop.seen() == state
    assert same(loop.weights(), weights)
    assert online.update(PERIODS[1]).events == 300


@both_loops
@pytest.mark.parametrize("done", [0, 2])
def test_a_loaded_wrapper_goes_on_exactly(Loop, done, tmp_path):
    loop = Loop()
    loop.watch(PERIODS[0])
    online = wrap(loop, support=2)
    for period in PERIODS[1 : 1 + done]:
        online.update(period)
    online.save(tmp_path)
    other = Loop(seed=1)
    loaded = tgplug.OnlineMetaWrapper.load(tmp_path, tgplug.from_step(**other.arguments()))
    assert other.seen() == loop.seen()
    assert loaded.update(PERIODS[1 + done]).losses == online.update(PERIODS[1 + done]).losses
    assert other.seen() == loop.seen()
    assert same(other.weights(), loop.weights())


def test_the_user_may_put_a_copy_of_their_state_in_its_place():
    loops = MailboxLoop(), MailboxLoop()
    for loop in loops:
        online = wrap(loop, support=2)
        online.update(PERIODS[0])
        if loop is loops[0]:  # As an evaluation with a backup does.
            box = loop.box
            backup = copy.deepcopy((box.memory.data, box.now.data, box.messages, box.visits))
            loop.watch(PERIODS[1])
            box.memory.data, box.now.data, box.messages, box.visits = backup
        online.update(PERIODS[1])
    assert loops[0].seen() == loops[1].seen()


def test_every_attribute_reaches_the_step_as_it_was_given():
    given = TemporalData(
        src=torch.tensor([0, 1], dtype=torch.int32),
        dst=torch.tensor([2, 3]),
        t=torch.tensor([0.5, 1.5]),
        msg=torch.tensor([2**24 + 1, 4]),
        y=torch.tensor([1, 0]),
        weight=torch.tensor([-3.0, 0.1], dtype=torch.float64),
        neg_dst=torch.tensor([4, 4]),
    )
    line = nn.Linear(1, 1)
    batches = []

    def step(batch):
        batches.append(batch)
        return line(batch.t[:, None]).square()

    assert tgplug.OnlineMetaWrapper(tgplug.from_step(step, modules=line)).update(given).kept == 2
    for batch in batches:
        torch.testing.assert_close(batch.to_dict(), given.to_dict(), rtol=0, atol=0)
    assert batches[0].n_id.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("each", [True, False])
def test_the_reducer_skips_events_in_the_loss_and_not_in_the_state(each):
    loop = Regression(each=each)
    wrap(loop, reducer=lambda events, history: events.src % 2 == 0).update(PERIODS[0])
    learned = torch.cat([batch.src for batch, _ in loop.trained])
    assert learned.equal(PERIODS[0].src[PERIODS[0].src % 2 == 0])
    assert [seen for _, seen in loop.trained] == [0, 200]
    assert loop.counts.equal(PERIODS[0].src.bincount(minlength=NODES).float())


@pytest.mark.parametrize("each", [True, False])
def test_a_wreck_and_a_corrupt_period_are_not_served(each):
    loop = Regression(each=each)
    assert not wrap(loop, lr=100.0).update(PERIODS[0]).accepted
    assert not loop.line.weight.any()
    loop = Regression(each=each)
    online = wrap(loop, lr=0.05)
    reports = [online.update(period) for period in PERIODS[:3]]
    assert reports[-1].lead > 0
    corrupt = PERIODS[3].clone()
    corrupt.y = -20 * corrupt.y
    assert not online.update(corrupt).accepted
    assert loop.line.weight[0, 0] >= 0


def test_the_users_metric_chooses_in_place_of_the_loss():
    loop = Regression()
    model = tgplug.from_step(
        lambda batch: (loop.step(batch), loop.line(batch.msg)),
        modules=[loop.line],
        state=[loop.counts],
        metric=lambda batch, guess: -guess.abs(),
    )
    assert not tgplug.OnlineMetaWrapper(model, lr=0.05).update(PERIODS[0]).accepted
    assert wrap(loop, lr=0.05).update(PERIODS[0]).accepted


def unlabelled(period):
    period = period.clone()
    period.y = torch.full_like(period.y, torch.nan)
    return period


def test_late_labels_are_learned_from_the_state_that_their_events_had(tmp_path):
    online = wrap(Regression(), label_delay=2)
    for period in PERIODS[:3]:
        assert not online.update(unlabelled(period)).losses
    online.save(tmp_path)
    loop = Regression()
    online = tgplug.OnlineMetaWrapper.load(tmp_path, tgplug.from_step(**loop.arguments()))
    counts = loop.counts.clone()
    some = LABELLED[250:520]
    report = online.learn(TemporalData(some.src, some.dst, some.t, y=some.y))
    assert (report.kept, report.accepted) == (270, True)
    assert [(len(batch), seen) for batch, seen in loop.trained] == [
        (50, 200),
        (200, 300),
        (20, 500),
    ]
    assert loop.line.weight[0, 0] > 0
    assert loop.counts.equal(counts)
    assert online.model.history.attributes["y"][250:520].equal(some.y)
    with pytest.raises(EventError, match="no such event"):
        online.learn(PERIODS[3])


def test_labels_beyond_the_delay_are_refused():
    online = wrap(Regression())
    for period in PERIODS[:2]:
        online.observe(unlabelled(period))
    with pytest.raises(LateEventError, match="label_delay"):
        online.learn(PERIODS[0])


def test_late_events_are_merged_and_repeats_left_out():
    loop = MailboxLoop()
    online = wrap(loop, steps=0, late="merge")
    is_late = PERIODS[1].t % 7 == 0
    for period in (PERIODS[0], PERIODS[1][~is_late], PERIODS[2], PERIODS[1][is_late], PERIODS[2]):
        report = online.update(period)
    assert report.known == 300
    assert loop.box.visits.tolist() == LABELLED[:900].src.bincount(minlength=NODES).tolist()


@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "retrain"])
def test_the_presets_work_through_a_step(preset):
    loop = Regression(each=False)
    model = tgplug.from_step(**loop.arguments())
    online = tgplug.OnlineMetaWrapper.from_preset(preset, model)
    online.fit(LABELLED[:900], periods=6, epochs=1)
    fitted = loop.line.weight.clone()
    online.update(PERIODS[3])
    assert fitted.any()
    assert loop.line.weight.equal(fitted) == (preset == "frozen")
    assert loop.counts.equal(LABELLED.src.bincount(minlength=NODES).float())


def test_ticr_and_ltdo_work_inside_the_step():
    encoder = tgplug.models.build_model("tgat", EVENTS, dim=8)
    head = nn.Linear(8, 2)
    ticr = tgplug.TICRRegularizer(encoder, head)
    ltdo = tgplug.LTDOLoss(encoder)
    encoder.observe(PERIODS[0])
    ticr.end_task(PERIODS[0].src, PERIODS[0].y.long())
    ltdo.end_task(PERIODS[0].src)
    penalties = []

    def step(batch):
        layers = encoder.layers(batch.src)
        logits = head(layers[-1])
        labels = batch.y.long()
        penalties.append([ticr(batch.src, layers[-1], logits, labels), ltdo(batch.src, layers)])
        encoder.observe(batch)
        ticr.observe(batch)
        return nn.functional.cross_entropy(logits, labels) + sum(penalties[-1])

    model = tgplug.from_step(step, modules=[encoder, head], state=[encoder, ticr, ltdo])
    online = tgplug.OnlineMetaWrapper(model)
    assert all(online.update(period).losses for period in PERIODS[1:3])
    assert len(encoder.history) == 900
    assert all(penalty != 0 for penalty in penalties[-1])


def test_with_a_scoring_function_it_recommends_and_is_evaluated():
    loop = PyGLoop()
    model = tgplug.from_step(**loop.arguments(), score=loop.score)
    state = loop.seen()
    weights = loop.weights()
    protocol = {"periods": 5, "validation": 2, "epochs": 1}
    for strategy in ("default", "retrain"):
        result = tgplug.evaluation.evaluate_online(
            model, EVENTS[:400], strategy=strategy, offline=2, **protocol
        )
        assert 0 < result.test["recall@20"] <= 1
    assert tgplug.evaluation.tune_online(
        model, EVENTS[:400], lr=[0.01], sigma=[1], restart=["global"], **protocol
    )
    assert loop.seen() == state
    assert same(loop.weights(), weights)

    loop.watch(PERIODS[0])
    model = tgplug.from_step(**loop.arguments(), score=loop.score, history=PERIODS[0])
    online = tgplug.OnlineMetaWrapper(model)
    online.update(PERIODS[1])
    ids, scores = online.recommend([3], k=2)
    loop.gnn.eval()
    torch.testing.assert_close(scores[0], loop.score(torch.tensor([3, 3]), ids[0]))
    rivals = {"destinations": loop.destinations, "batch_size": 100}
    assert 0 < tgplug.evaluation.evaluate_tgb(model, PERIODS[2], **rivals)["mrr"] < 1
    assert loop.loader.cur_e_id == 900


def test_tables_may_grow_between_updates():
    parts = nn.ModuleDict({"ids": nn.Embedding(50, 1)})
    state = SimpleNamespace(counts=torch.zeros(50))

    def step(batch):
        state.counts.index_add_(0, batch.src, torch.ones(len(batch)))
        return (parts["ids"](batch.src).flatten() - batch.y) ** 2

    model = tgplug.from_step(step, modules=[parts], state=[state])
    online = tgplug.OnlineMetaWrapper(model, support=2)
    first = PERIODS[0][PERIODS[0].src < 50]
    online.update(first)
    grown = torch.cat([parts["ids"].weight.detach(), torch.zeros(40, 1)])
    parts["ids"] = nn.Embedding.from_pretrained(grown, freeze=False)
    state.counts = torch.cat([state.counts, torch.zeros(40)])
    online.update(PERIODS[1])
    assert parts["ids"].weight[50:].any()
    assert state.counts.sum() == len(first) + 300


def test_what_it_cannot_do_is_refused_with_the_cure():
    loop = PyGLoop()
    online = wrap(loop)
    for period in PERIODS[:2]:
        online.observe(period)
    for call, cure in (
        (lambda: online.recommend([1], k=2), "score="),
        (lambda: online.fit(EVENTS), "Reset it"),
        (tgplug.from_step(**loop.arguments(), history=EVENTS[:600]).reset, "Reset it"),
        (lambda: online.forget([1]), "only you"),
        (lambda: copy.deepcopy(online), "`save` and `load`"),
        (lambda: tgplug.from_step(loop.step, modules=[loop.loader]), "state="),
        (lambda: tgplug.from_step(loop.step, modules=[], state=[0]), "holds it"),
    ):
        with pytest.raises(ModelError, match=cure):
            call()
    with pytest.raises(SettingError, match="own step"):
        online.negatives = 5
    for result in (1.0, torch.zeros(7)):
        model = tgplug.from_step(lambda batch, result=result: result, modules=[loop.head])
        with pytest.raises(ModelError, match="must return"):
            tgplug.OnlineMetaWrapper(model).update(PERIODS[0])


def test_a_memory_that_is_left_out_of_state_is_refused_at_the_first_step():
    loop = PyGLoop()
    model = tgplug.from_step(loop.step, modules=loop.modules, state=[loop.loader])
    with pytest.raises(ModelError, match=r"`TGNMemory\."):
        tgplug.OnlineMetaWrapper(model).update(PERIODS[0])


@both_loops
@pytest.mark.filterwarnings("error")
def test_check_model_passes_a_complete_listing(Loop):
    loop = Loop()
    before = loop.seen()
    tgplug.check_model(tgplug.from_step(**loop.arguments()), LABELLED)
    assert loop.seen() == before


def test_check_model_names_what_was_forgotten():
    loop = PyGLoop()
    before = loop.seen()
    generator = np.random.default_rng(0)
    calls = 0

    def counting(batch):
        nonlocal calls
        calls += 1
        return loop.step(batch) * calls

    for changes, name in (
        ({"state": [loop.memory]}, r"self\.loader"),
        ({"modules": loop.modules[:2]}, r"\[1, 8\]"),
        ({"step": lambda batch: loop.step(batch) * generator.random()}, "`generator`"),
        ({"step": counting}, "`calls`"),
        ({"step": lambda batch: loop.step(batch).detach()}, "no gradient"),
    ):
        with pytest.raises(ModelError, match=name):
            tgplug.check_model(tgplug.from_step(**loop.arguments() | changes), EVENTS)
        assert (loop.seen(), calls) == (before, 0)


def test_it_runs_on_a_device_and_loads_on_the_host(device, tmp_path, monkeypatch):
    monkeypatch.setattr("tgplug.adapters.step.recording.LARGE", 5000)  # The loader's tables are.
    loop = PyGLoop(device=device)
    online = wrap(loop, support=2)
    assert all(online.update(period).losses for period in PERIODS[:2])
    state = loop.seen()
    assert online.learn(PERIODS[1][::2]).kept == 150 + 300  # With the support set.
    assert loop.seen() == state
    online.save(tmp_path)
    other = PyGLoop()
    loaded = tgplug.OnlineMetaWrapper.load(tmp_path, tgplug.from_step(**other.arguments()))
    assert other.seen() == loop.seen()
    loaded.update(PERIODS[2])
    assert other.loader.cur_e_id == 900
