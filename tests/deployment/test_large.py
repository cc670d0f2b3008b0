"""What only a large folder has: mapped files, and a catalogue that is prepared for its readers."""

import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

from tests.deployment.support import contents
from tests.deployment.test_recovery import cut, files_of, flip
from tgplug.deployment import Deployment
from tgplug.errors import CheckpointError
from tgplug.graph.history import NodeIndex
from tgplug.storage import Store
from tgplug.storage.files import tensor_file

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Windows maps nothing.")
_USER, _ITEM = np.random.default_rng(0).integers([[900], [4000]], size=(2, 6600))
ORDERS = pd.DataFrame({"user": _USER, "item": _ITEM, "time": range(6600)})
ORDERS["user"] = "user-" + ORDERS["user"].astype(str).str.zfill(3)
DAYS = ORDERS[6000:6300], ORDERS[6300:]


def answers(run):
    return run.recommend(ORDERS["user"][:5], k=5).values.tolist()


def catalogue_file(run):
    return tensor_file(run.folder, Store(run.folder).manifest().derived)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    return Deployment.fit(ORDERS[:6000], folder, epochs=0, steps=3, negatives=32).folder


@pytest.fixture
def large(fitted, tmp_path, monkeypatch):
    monkeypatch.setenv("TGPLUG_MAP_MB", "0")
    return Deployment.open(shutil.copytree(fitted, tmp_path / "run"))


def test_mapped_files_give_the_same_bits_and_are_never_written_to(large, tmp_path, monkeypatch):
    copied = Deployment(shutil.copytree(large.folder, tmp_path / "copied"))

    def life(run):
        for table in (DAYS[0], DAYS[1][::2], DAYS[1][1::2]):  # The last is late.
            run.update(table)
        run.forget(sources="user-001")
        assert not run.verify()["damaged"]
        run.update(DAYS[1].assign(time=7000))
        return answers(run), [one.files for one in Store(run.folder).manifest().versions]

    mapped = life(large)
    monkeypatch.setenv("TGPLUG_MAP_MB", "inf")
    assert life(copied) == mapped


def test_opening_indexes_nothing_and_embeds_no_catalogue(large, monkeypatch):
    large.update(DAYS[0])
    online = large.load_wrapper()
    history = online.history_model.history
    history.restore(history.snapshot())  # Which builds the indexes anew.
    users = online.ids.encode(ORDERS["user"][:5])
    expected = online.recommend(users, 5)[1].flatten()
    kind = type(online.model.model)
    encode = kind.encode
    monkeypatch.delattr(NodeIndex, "append")
    monkeypatch.setattr(kind, "encode", lambda self, nodes, t: encode(self, nodes[:9], t))
    found = torch.tensor([score for *_, score in answers(Deployment.open(large.folder))])
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("damage", [flip, cut])
def test_a_mapped_file_that_is_damaged_is_not_served_and_can_be_put_back(damage, large):
    large.update(DAYS[0])
    expected = answers(large)
    file = files_of(large.folder, 1)[0]
    whole = file.read_bytes()
    then = file.stat()
    damage(file)
    os.utime(file, ns=(then.st_atime_ns, then.st_mtime_ns))
    assert file.name in large.status()["stale"]
    with pytest.raises(CheckpointError, match=f"{file.name} is damaged"):
        answers(large)
    file.write_bytes(whole)
    assert answers(large) == expected
    shutil.rmtree(large.folder)
    assert answers(large) == expected


def test_damage_in_the_middle_of_an_answer_or_a_change_counts_for_nothing(large):
    file = files_of(large.folder, 1)[0]
    with pytest.raises(CheckpointError, match="while it was in use"):
        large._answer(lambda _: flip(file) or pd.DataFrame())
    flip(file)

    class Vandal:
        def on_update_end(self, report):
            flip(file)

    with pytest.raises(CheckpointError, match="while it was in use"):
        Deployment.open(large.folder, callbacks=[Vandal()]).update(DAYS[0])
    flip(file)
    assert large.verify()["whole"] == [1] and not large.verify()["damaged"]


@pytest.mark.parametrize("damage", [flip, cut, os.unlink])
def test_losing_the_prepared_catalogue_only_costs_time(damage, large):
    expected = answers(large)
    file = catalogue_file(large)
    damage(file)
    assert answers(large) == answers(Deployment.open(large.folder)) == expected
    assert (
        large.verify().items() >= {"whole": [1]}.items() and file.name in large.verify()["damaged"]
    )
    large.rollback(to=1)
    assert not large.verify()["damaged"] and answers(large) == expected


def test_no_file_keeps_what_was_derived_from_a_forgotten_item(large):
    first = catalogue_file(large)
    large.update(DAYS[0])
    assert not first.exists()
    item = str(ORDERS["item"][0])
    tensors = Store(large.folder).read(large.KIND)[1]
    node = int(large.load_wrapper().ids.encode(item, "destination"))
    prepared = catalogue_file(large)
    large.forget(destinations=item)
    assert not prepared.exists() and Store(large.folder).manifest().derived is None
    for number in (1, 2):
        left = Store(large.folder).read(large.KIND, number)[1]
        assert left["ids/hashes"][node] == 0 != tensors["ids/hashes"][node]
        counts = [count for name, count in left.items() if name.endswith("/count")]
        assert len(counts) > 1 and not any(count[node : node + 1].any() for count in counts)


def test_the_log_is_appended_and_outlasts_damage_to_either_copy(rule, tmp_path):
    def update(number):
        time = pd.Timestamp("2024-01-10") + pd.Timedelta(hours=number)
        rule.update(pd.DataFrame({"user": ["user-01"], "item": ["i1"], "time": [time]}))
        return len(contents(rule.folder)["checkpoint.json"])

    log = rule.folder / "log.jsonl"
    with log.open() as tail:
        sizes = list(map(update, range(12)))
        assert [json.loads(line)["new_events"] for line in tail] == [1] * 12
    assert sizes[-1] - sizes[5] < len(log.read_bytes()) / 2
    os.link(log, tmp_path / "snapshot")
    update(12)
    assert len((tmp_path / "snapshot").read_text().splitlines()) == 12
    expected = rule.status()["updates"]
    flip(log)
    assert rule.status()["updates"] == expected and len(expected) == 13
    update(13)
    flip(rule.folder / "log.spare")
    assert rule.rollback()["version"] == 14 and rule.status()["updates"] == expected
    assert not rule.verify()["damaged"]
    for name in ("log.jsonl", "log.spare"):
        (rule.folder / name).unlink()
    assert "starts a new log" in rule.verify()["advice"]
    update(13)
    assert len(rule.status()["updates"]) == 1 and not rule.verify()["damaged"]


@pytest.mark.parametrize("least", ["0", "inf"])
def test_a_version_that_was_loaded_in_inference_mode_can_go_on(least, large, monkeypatch):
    monkeypatch.setenv("TGPLUG_MAP_MB", least)
    with torch.inference_mode():
        events = [large.update(day)["events"] for day in DAYS]
        visitor = large.recommend_for(ORDERS["item"][:2])
    assert events == [6300, 6600] and large.recommend_for(ORDERS["item"][:2]).equals(visitor)
