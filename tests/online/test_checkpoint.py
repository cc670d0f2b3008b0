import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.user_models import MeanAggregator, stock_tgn, stream
from tests.zoo import (
    NODES,
    all_scores,
    assert_same,
    briefly_fitted,
    built_in,
    every_model_and_own,
    everything,
    user_tgat,
    user_tgn,
    with_prior,
    wrap,
)
from tgplug import EdgeReducer, OnlineMetaWrapper, RecencyPrior, from_tgn, storage
from tgplug.errors import CheckpointError

EVENTS = stream(320)
GROWING = EVENTS.clone()
GROWING.dst[210::9] = NODES + 7


def started(model, events=GROWING):
    options = {"restart": "average", "reducer": EdgeReducer(random=True), "seed": 3}
    online = briefly_fitted(model, events[:200], **options)
    online.update(events[200:240])
    return online


def carried_on(online, events=GROWING):
    online.update(events[240:280])
    online.update(events[280:])
    return everything(online.model)


def test_a_new_process_carries_on_bit_for_bit(tmp_path):
    expected = []
    for index, make in enumerate((user_tgn, user_tgat)):
        online = started(make())
        online.save(tmp_path / str(index))
        expected.append(carried_on(online))
    script = (
        "from tests.online.test_checkpoint import *; torch.set_num_threads(1);"
        "d = Path(sys.argv[1]);"
        "torch.save([carried_on(OnlineMetaWrapper.load(d / str(i), make(seed=9)))"
        " for i, make in enumerate((user_tgn, user_tgat))], d / 'out.pt')"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path], check=True, cwd=Path(__file__).parents[2]
    )
    assert_same(torch.load(tmp_path / "out.pt"), expected)


@every_model_and_own
def test_every_model_carries_on_bit_for_bit(make, tmp_path):
    online = started(make(), EVENTS)
    online.notes["day"] = 4
    online.save(tmp_path)
    loaded = OnlineMetaWrapper.load(tmp_path, make())
    assert loaded.notes == {"day": 4}
    assert_same(carried_on(loaded, EVENTS), carried_on(online, EVENTS))


def _cut_off(file):
    file.write_bytes(file.read_bytes()[:-20])


def _flip(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


def _edit(old, new):
    return lambda file: file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.safetensors", _cut_off, "cut off or altered"),
        ("*.safetensors", _flip, "checksum"),
        ("*.safetensors", Path.unlink, "file is missing"),
        ("*.json", _cut_off, "not a whole manifest"),
        ("*.json", Path.unlink, "holds no checkpoint"),
        ("*.json", _edit('"steps": 4', '"steps": 5'), "altered"),
        ("*.json", _edit('"format": 3', '"format": 4'), "Upgrade tgplug"),
    ],
)
def test_damage_is_named(pattern, damage, message, tmp_path):
    wrap(user_tgn()).save(tmp_path)
    damage(next(tmp_path.glob(pattern)))
    with pytest.raises(CheckpointError, match=message):
        OnlineMetaWrapper.load(tmp_path, user_tgn())


@pytest.mark.parametrize(
    ("other", "message"),
    [(user_tgn, "only .* has the weight"), (lambda: user_tgat(dim=4), "shape")],
)
def test_another_model_is_refused_and_left_alone(other, message, tmp_path):
    started(user_tgat()).save(tmp_path)
    model = other()
    model.observe(EVENTS)
    before = everything(model)
    with pytest.raises(CheckpointError, match=message):
        OnlineMetaWrapper.load(tmp_path, model)
    assert_same(everything(model), before)


@pytest.mark.parametrize("commits", [0, 1])
def test_a_failed_save_leaves_the_last_checkpoint(commits, tmp_path, monkeypatch):
    online = started(user_tgn())
    online.save(tmp_path)
    before, allowed = everything(online.model), [storage.files.write_whole] * commits
    carried_on(online)
    monkeypatch.setattr(storage.files, "write_whole", lambda *a, **k: allowed.pop()(*a, **k))
    with pytest.raises(IndexError):
        online.save(tmp_path)
    assert_same(everything(OnlineMetaWrapper.load(tmp_path, user_tgn()).model), before)


def test_another_aggregator_is_refused(tmp_path):
    wrap(user_tgn()).save(tmp_path)
    parts = stock_tgn(NODES, 2)
    parts[0].aggr_module = MeanAggregator()
    with pytest.raises(CheckpointError, match="LastAggregator"):
        OnlineMetaWrapper.load(tmp_path, from_tgn(*parts))


def test_a_reducer_of_ones_own_must_be_passed_again(tmp_path):
    wrap(user_tgn(), reducer=max).save(tmp_path)
    with pytest.raises(CheckpointError, match="reducer="):
        OnlineMetaWrapper.load(tmp_path, user_tgn())
    assert OnlineMetaWrapper.load(tmp_path, user_tgn(), reducer=max).reducer is max


@pytest.mark.parametrize("make", [user_tgn, lambda: with_prior(built_in("attentive"))])
def test_an_interrupted_fit_resumes_to_the_same_result(make, tmp_path):
    told = []

    def stop_in_the_third_epoch(stage, done, total):
        if done == 8:
            raise KeyboardInterrupt

    options = {"periods": 3, "epochs": 3, "checkpoint": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        wrap(make()).fit(EVENTS, **options, progress=stop_in_the_third_epoch)
    with pytest.raises(CheckpointError, match="other events"):
        wrap(make()).fit(EVENTS[:300], **options)
    resumed = wrap(make()).fit(EVENTS, **options, progress=lambda *step: told.append(step))
    assert told[0] == ("training", 7, 9)
    assert_same(
        everything(resumed.model), everything(wrap(make()).fit(EVENTS, periods=3, epochs=3).model)
    )


@pytest.mark.parametrize(("name", "make"), [("tgn", user_tgn), ("tgat", user_tgat)])
def test_format_1_opens_whole_and_carries_on(name, make):
    """The folders were written by the first release, and are never written again."""
    folder = Path(__file__).parent / "format1" / name
    online = OnlineMetaWrapper.load(folder, RecencyPrior(make()))
    assert online.ids.decode([0, 12]) == ["user 0", "item 0"]
    assert (online.model.num_nodes, len(online.model.history)) == (NODES + 8, 240)
    assert (online.reducer.random, online.settings.steps) == (True, 4)
    scores = online.score(range(12), [[12, 13, 27]] * 12)
    torch.testing.assert_close(scores, torch.tensor(online.notes["scores"]), rtol=1e-4, atol=1e-4)
    assert online.update(GROWING[240:280]).support == 80


def test_a_fit_that_the_first_release_left_unfinished_resumes(tmp_path):
    shutil.copytree(Path(__file__).parent / "format1_unfinished", tmp_path / "fit")
    epochs, events = [], stream(120)
    callback = SimpleNamespace(on_epoch_end=lambda report: epochs.append(report.epoch))
    resumed = wrap(user_tgat(dim=4, dropout=0.0), late="drop", callbacks=[callback])
    resumed.fit(events, periods=3, epochs=2, checkpoint=tmp_path / "fit")
    unbroken = wrap(user_tgat(dim=4, dropout=0.0)).fit(events, periods=3, epochs=2)
    assert epochs == [1]
    torch.testing.assert_close(all_scores(resumed), all_scores(unbroken), rtol=1e-2, atol=1e-2)
