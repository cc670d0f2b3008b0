"""Every option that names a behaviour also takes an object."""

import functools

import pytest
import torch
from torch import nn

import tgplug
from tests.user_models import stream
from tests.zoo import all_scores, assert_same, built_in, everything, user_tgat, user_tgn, wrap
from tgplug.errors import CheckpointError, SettingError
from tgplug.evaluation import evaluate_online
from tgplug.online import Guard, Preset, Restart, UniformNegatives

EVENTS = stream(320)


def run(model=None, **settings):
    online = wrap(
        user_tgat() if model is None else model, **{"steps": 2, "meta_steps": 1, **settings}
    )
    online.fit(EVENTS[:200], periods=4, epochs=1).update(EVENTS[200:240])
    online.update(EVENTS[240:280])
    return online


def mean_log_loss(logits, target):
    return -((logits.log_softmax(1) * target).sum(1) / target.sum(1)).mean()


@pytest.mark.parametrize(
    ("name", "same", "others"),
    [
        ({"restart": "average"}, {"restart": lambda start, end: (start + end) / 2}, {}),
        ({"restart": "global"}, {"restart": Restart(follow=0)}, {}),
        ({"loss": "softmax"}, {"loss": mean_log_loss}, {"guard": False, "fit_lr": 0}),
        ({"optimizer": "sgd"}, {"optimizer": torch.optim.SGD}, {"lr": 0.1}),
        ({"negatives": 3}, {"negatives": UniformNegatives(count=3)}, {}),
        ({"guard": True}, {"guard": Guard()}, {"serve": "newest"}),
    ],
)
def test_an_object_does_what_the_name_does(name, same, others):
    # Training magnifies float32's rounding, by an amount that depends on the processor.
    runs = (run(user_tgat().double(), **options, **others) for options in (name, same))
    torch.testing.assert_close(*map(all_scores, runs))


OBJECTS = [
    {"loss": nn.BCEWithLogitsLoss()},
    {"optimizer": functools.partial(torch.optim.AdamW, weight_decay=0.1)},
    {"restart": lambda start, trained: 2 * trained - start},
    {"negatives": lambda src, t, destinations, history: destinations[:2]},
    {"negatives": lambda src, t, destinations, history: destinations[src % 8].unsqueeze(1)},
    {"guard": lambda served, trained: "never"},
]


@pytest.mark.parametrize("options", OBJECTS)
def test_an_object_counts_and_is_asked_for_again_by_load(options, tmp_path):
    online = run(**options)
    assert not torch.equal(all_scores(online), all_scores(run()))
    online.save(tmp_path)
    blank = user_tgat()
    with pytest.raises(CheckpointError, match=f"Pass {next(iter(options))}= again"):
        tgplug.OnlineMetaWrapper.load(tmp_path, blank)
    assert_same(everything(blank), everything(user_tgat()))
    loaded = tgplug.OnlineMetaWrapper.load(tmp_path, blank, **options)
    for each in (online, loaded):
        each.update(EVENTS[280:])
    assert_same(all_scores(loaded), all_scores(online))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"loss": nn.BCEWithLogitsLoss}, r"Pass BCEWithLogitsLoss\(\)"),
        ({"loss": lambda logits, target: logits}, "one number"),
        ({"restart": lambda start, trained: 0.5}, "restart must return"),
        ({"negatives": lambda *_: [1, 2]}, "negatives must return"),
        ({"optimizer": torch.optim.LBFGS}, "score a batch again"),
        ({"optimizer": torch.optim.Adam, "second_order": True}, "second_order"),
        ({"callbacks": [print]}, "on_step"),
        ({"freeze": ["conv9"]}, "'conv9', which is no part"),
        ({"freeze": [nn.Linear(1, 1)]}, "a Linear, which is no part"),
    ],
)
def test_a_wrong_object_is_named(options, cause):
    with pytest.raises(SettingError, match=cause):
        run(**options)


def test_frozen_weights_never_move_and_stay_frozen_after_load(tmp_path):
    model = tgplug.RecencyPrior(base := user_tgat())
    before = everything(base)
    run(model, freeze=["conv1", base.features.table, base.gnn.conv2.lin_key.weight]).save(tmp_path)
    loaded = tgplug.OnlineMetaWrapper.load(tmp_path, tgplug.RecencyPrior(base := user_tgat()))
    loaded.update(EVENTS[280:])
    still = {name for name, weight in base.named_parameters() if weight.equal(before[name])}
    chosen = {name for name in before if "conv1" in name or name.startswith("features")}
    assert (
        chosen | {"gnn.conv2.lin_key.weight"} <= still and "gnn.conv2.lin_value.weight" not in still
    )
    assert all(weight.requires_grad for weight in base.parameters())


class Recorder:
    def __init__(self, stop_after=None):
        self.steps, self.epochs, self.updates, self.stop_after = [], [], [], stop_after

    def on_step(self, report):
        self.steps.append(report)

    def on_epoch_end(self, report):
        self.epochs.append(report)
        return report.epoch == self.stop_after

    def on_update_end(self, report):
        self.updates.append(report)


def test_callbacks_hear_everything_and_change_nothing(tmp_path):
    online = run(callbacks=[heard := Recorder()])
    assert_same(all_scores(online), all_scores(run()))
    in_fit = [step.loss.item() for step in heard.steps if step.phase == "fit"]
    assert heard.epochs[0].loss == pytest.approx(sum(in_fit) / len(in_fit))
    in_updates = [step.loss.item() for step in heard.steps if step.phase == "update"]
    assert in_updates == [loss for report in heard.updates for loss in report.losses]
    online.save(tmp_path)
    with pytest.raises(CheckpointError, match=r"callbacks Recorder.*callbacks=\[\]"):
        tgplug.OnlineMetaWrapper.load(tmp_path, user_tgat())
    assert not tgplug.OnlineMetaWrapper.load(tmp_path, user_tgat(), callbacks=[]).callbacks


def test_a_callback_stops_fit_early_and_a_resumed_fit_stays_stopped(tmp_path):
    heard = Recorder(stop_after=1)
    for _ in range(2):
        wrap(user_tgat(), callbacks=[heard]).fit(EVENTS, periods=3, epochs=9, checkpoint=tmp_path)
    assert [report.epoch for report in heard.epochs] == [0, 1]


def test_a_fit_resumes_under_settings_that_do_not_affect_it(tmp_path):
    def fit(**settings):
        wrap(user_tgat(), **settings).fit(EVENTS, periods=3, epochs=1, checkpoint=tmp_path)

    fit()
    fit(late="drop", lr=0.5, guard=False, max_history=99, callbacks=[heard := Recorder()])
    assert not heard.steps
    with pytest.raises(CheckpointError, match="other events, settings"):
        fit(fit_lr=0.1)


def test_a_setting_can_be_assigned_and_a_typo_is_caught():
    online = run()
    online.lr, online.support, online.restart = 0, 1, "previous"
    with pytest.raises(SettingError, match="lr must be"):
        online.lr = -1
    with pytest.raises(SettingError, match="Did you mean `steps`"):
        online.step = 3
    with pytest.warns(UserWarning, match="`learning_rate` is none of the settings"):
        online.learning_rate = 0
    assert online.update(EVENTS[280:]).support == 40 and online.lr == 0
    online = wrap(user_tgn())
    online.lr = 0
    online.update(EVENTS)
    (observer := wrap(user_tgn())).observe(EVENTS)
    assert_same(all_scores(online), all_scores(observer))


def test_presets_are_the_protocols_strategies():
    online = tgplug.OnlineMetaWrapper.from_preset("roland", user_tgat(), steps=3)
    assert (online.restart, online.sigma, online.steps) == ("average", None, 3)
    with pytest.raises(SettingError, match="retrain makes no updates"):
        tgplug.OnlineMetaWrapper.from_preset("retrain", user_tgat())
    model = built_in("attentive")
    own = Preset("mine", {"freeze": [model], "steps": 1})
    result = evaluate_online(model, EVENTS, strategy=own, periods=6, offline=3, epochs=1)
    untrained = evaluate_online(model, EVENTS, strategy="frozen", periods=6, offline=3, epochs=0)
    assert (result.name, result.test["ndcg@5"]) == ("mine", untrained.test["ndcg@5"])


@pytest.mark.parametrize("make", [user_tgn, user_tgat])
def test_tiny_updates_wait_and_then_train_as_one(make, tmp_path):
    online, observer, whole = (
        wrap(make(), meta_steps=0).fit(EVENTS[:200], periods=5, epochs=1) for _ in range(3)
    )
    for row in range(200, 206):
        assert online.update(EVENTS[row : row + 1]).waiting == row - 199
        observer.observe(EVENTS[row : row + 1])
    assert_same(all_scores(online), all_scores(observer))
    online.save(tmp_path)
    online = tgplug.OnlineMetaWrapper.load(tmp_path, make())
    report = online.update(EVENTS[206:230])
    assert (report.events, report.waiting) == (24, 0)
    assert report.losses == whole.update(EVENTS[200:230]).losses
    reports = [online.update(EVENTS[row : row + 5]) for row in range(230, 320, 5)]
    assert [report.support for report in reports if report.losses] == [30 + 75]
