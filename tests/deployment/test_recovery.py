"""Damage, backups, locks and stale readers, as one who is on call meets them."""

import errno
import os
import pickle
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from filelock import FileLock

from tests.cli.support import run as command
from tests.continual.graphs import shop
from tests.deployment.support import DAYS, ORDERS, PAST, answers, contents
from tests.storage.support import to_bytes
from tgplug.deployment import ClassifierDeployment, Deployment
from tgplug.errors import CheckpointError
from tgplug.storage import Store, write_checkpoint
from tgplug.storage.files import tensor_file

HERE = Path(__file__).parent


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def cut(file):
    file.write_bytes(file.read_bytes()[:100])


def files_of(folder, version):
    (found,) = (one for one in Store(folder).manifest().versions if one.number == version)
    return [tensor_file(folder, checksum) for checksum in found.files]


def readable(folder):
    """The tensors of each of the first five versions that can be read."""
    found = {}
    for number in range(1, 6):
        with suppress(CheckpointError):
            found[number] = to_bytes(Store(folder).read_version(Deployment.KIND, number)[1][1])
    return found


@pytest.fixture(scope="module")
def made_once(tmp_path_factory):
    run = Deployment.fit(PAST, tmp_path_factory.mktemp("five"), model="recency")
    for day in DAYS[:2]:
        run.update(day)
    Deployment.fit(ORDERS[:280], run.folder, model="recency", overwrite=True).update(DAYS[2])
    return run.folder


@pytest.fixture
def five(made_once, tmp_path):
    """Five versions, of which the fourth is a new fit."""
    return shutil.copytree(made_once, tmp_path / "run")


@pytest.mark.parametrize("damage", [flip, cut, Path.unlink])
def test_damage_to_any_file_is_named_and_does_not_spread(damage, five, tmp_path, capsys):
    wrapper = Deployment(five).load_wrapper()
    expected = answers(Deployment(five))
    stored = readable(five)
    changes = [  # Each with the versions that it is meant to drop or to alter.
        (lambda run: run.rollback(), {5}),
        (lambda run: run.rollback(to=2), {3, 4, 5}),
        (lambda run: run.update(DAYS[3]), {1}),
        (lambda run: run.configure(lr=0.5), {1}),
        (lambda run: wrapper.save(run.folder), {1}),
        (lambda run: Deployment.fit(PAST, run.folder, model="recency", overwrite=True), {1}),
        (lambda run: run.forget(sources="user-01"), set(stored)),
    ]
    assert len(contents(five)) == 9
    for name in contents(five):
        folder = shutil.copytree(five, tmp_path / name)
        reader = Deployment.open(folder)
        whole = {n: data for n, data in stored.items() if folder / name not in files_of(folder, n)}
        damage(folder / name)
        found = reader.verify()
        assert list(found["damaged"]) == [name] and found["newest_whole"] == max(whole)
        assert readable(folder) == whole and answers(reader) == expected
        for asked in ("verify", "status"):
            command(capsys, asked, folder, code=1)
        for place, (change, touched) in enumerate(changes):
            run = Deployment(shutil.copytree(folder, tmp_path / f"{name}-{place}"))
            try:
                change(run)
            except CheckpointError:
                assert contents(run.folder) == contents(folder)
                continue
            left = readable(run.folder)
            spared = whole.keys() - touched if len(whole) == 5 or place < 2 else whole
            assert all(left.get(number) == whole[number] for number in spared)
            assert run.verify()["newest_whole"] == run.version
        reader.rollback(to=max(whole))
        assert readable(folder) == whole and reader.version == max(whole) and not reader.stale
        if len(whole) == 5:
            assert contents(folder) == contents(five)


def test_a_flip_that_keeps_the_meaning_is_blamed_on_the_right_file(rule):
    rule.configure(lr=1e-05)
    file = rule.folder / "checkpoint.json"
    file.write_bytes(file.read_bytes().replace(b"1e-05", b"1E-05"))
    assert list(rule.verify()["damaged"]) == ["checkpoint.json"]


def test_a_folder_without_a_whole_version_can_be_repaired_or_fitted_again(rule, tmp_path):
    rule.update(DAYS[0])
    rule.backup(tmp_path / "copy")
    first = files_of(rule.folder, 1)[0]
    flip(first)
    assert "No version is whole" in rule.verify()["advice"]
    with pytest.raises(CheckpointError, match=f"{first.name} is damaged"):
        rule.backup(tmp_path / "bad")
    assert not contents(tmp_path / "bad")
    Deployment.fit(ORDERS[:250], rule.folder, model="recency", overwrite=True)
    assert rule.verify()["whole"] == [3]
    shutil.copy(tmp_path / "copy" / first.name, first)
    assert rule.verify()["whole"] == [1, 2, 3]


def test_an_older_manifest_that_was_put_back_deletes_nothing(rule):
    manifest = rule.folder / "checkpoint.json"
    older = manifest.read_bytes()
    rule.update(DAYS[0])
    manifest.write_bytes(older)
    before = contents(rule.folder)
    assert rule.update(PAST)["already_learned"] and contents(rule.folder) == before


@pytest.mark.parametrize("name", ["format1", "format2"])
def test_older_formats_verify_and_are_backed_up_as_they_are(name, tmp_path):
    run = Deployment(shutil.copytree(HERE / name / "run", tmp_path / "run"))
    assert not run.verify()["damaged"]
    run.backup(tmp_path / "copy")
    assert contents(tmp_path / "copy").items() <= contents(run.folder).items()
    assert answers(Deployment.open(tmp_path / "copy")) == answers(run)
    Deployment(tmp_path / "copy").configure(keep=3)
    assert Store(tmp_path / "copy").manifest().format == 3
    assert not Deployment(tmp_path / "copy").verify()["damaged"]

    wrapper = run.load_wrapper()
    (run.folder / "checkpoint.json").unlink()
    before = contents(run.folder)
    assert run.verify()["newest_whole"] is None
    with pytest.raises(CheckpointError, match="is missing"):
        wrapper.save(run.folder)
    assert contents(run.folder) == before


def test_undoing_the_save_of_a_bare_wrapper_brings_the_log_back(rule):
    rule.update(DAYS[0])
    log = rule.status()["updates"]
    wrapper = rule.load_wrapper()
    wrapper.notes = {}
    wrapper.save(rule.folder)
    rule.rollback()
    assert rule.status()["updates"] == log != [] and not rule.verify()["damaged"]


def test_a_checkpoint_of_another_kind_does_not_replace_a_deployment(rule):
    before = contents(rule.folder)
    events, labels = shop()
    with pytest.raises(CheckpointError, match="another folder"):
        write_checkpoint(rule.folder, "test", {}, {})
    with pytest.raises(CheckpointError, match="another folder"):
        ClassifierDeployment.fit(events, labels, rule.folder, overwrite=True)
    assert contents(rule.folder) == before


def test_a_reader_keeps_serving_until_all_files_have_arrived(rule, tmp_path, caplog):
    ahead = Deployment(shutil.copytree(rule.folder, tmp_path / "ahead"))
    ahead.update(DAYS[0])
    before = answers(rule)
    shutil.copy(ahead.folder / "checkpoint.json", rule.folder)
    assert answers(rule) == before and "is missing" in rule.status()["stale"]
    assert rule.recommend().attrs.items() >= {"version": 1, "stale": True}.items()
    assert caplog.text.count("Version 1 is stale") == 1
    shutil.copy(files_of(ahead.folder, 2)[-1], rule.folder)
    assert rule.recommend().attrs.items() >= {"version": 2, "stale": False}.items()
    shutil.rmtree(rule.folder)
    assert answers(rule) == answers(ahead) != before and "no checkpoint" in rule.stale


def test_a_kept_version_opens_read_only(rule):
    before = answers(rule)
    rule.update(DAYS[0])
    old = Deployment.open(rule.folder, version=1)
    rule.update(DAYS[1])
    assert answers(old) == answers(pickle.loads(pickle.dumps(old))) == before != answers(rule)
    for change in (old.rollback, lambda: old.update(DAYS[2]), lambda: old.configure(keep=1)):
        with pytest.raises(CheckpointError, match="read-only"):
            change()
    with pytest.raises(CheckpointError, match=r"no version 9. It keeps: 1, 2, 3"):
        Deployment.open(rule.folder, version=9)
    rule.forget(destinations="i1")
    assert "i1" not in set(old.recommend()["destination"]) and old.version == 1


def test_a_deployment_travels_as_its_resolved_path(rule, tmp_path, monkeypatch):
    monkeypatch.chdir(rule.folder)
    run = Deployment.open(".")
    monkeypatch.chdir(tmp_path)
    sent = pickle.dumps(run)
    rule.update(DAYS[0])
    assert len(sent) < 1000 and answers(pickle.loads(sent)) == answers(run) == answers(rule)


def test_a_classifier_recovers_in_the_same_way(tmp_path):
    events, labels = shop()
    run = ClassifierDeployment.fit(events, labels[:16], tmp_path / "run", strategy="vote")
    first = run.predict()
    ClassifierDeployment(run.folder).update(labels=labels[20:28])
    flip(files_of(run.folder, 2)[-1])
    assert run.predict().equals(first) and run.predict().attrs["stale"]
    assert ClassifierDeployment.open(run.folder, version=1).predict().equals(first)
    run.rollback()
    assert run.backup(tmp_path / "copy")["version"] == 1
    assert pickle.loads(pickle.dumps(run)).predict().equals(first)


def test_backups_taken_during_updates_all_verify_and_open(rule, tmp_path):
    rule.configure(keep=2)  # So that files are soon merged and deleted.
    reader = Deployment(rule.folder)
    taken = []
    with ThreadPoolExecutor(1) as pool:
        for first in range(200, 300, 10):
            update = pool.submit(rule.update, ORDERS[first : first + 10])
            for number in range(5):
                copy = tmp_path / f"copy-{first}-{number}"
                taken.append((copy, reader.backup(copy), first))
                assert not reader.verify()["damaged"]
            update.result()
    for copy, result, first in taken:
        run = Deployment.open(copy)
        assert not run.verify()["damaged"] and run.version == result["version"]
        assert result["events"] in (first, first + 10)


def test_a_backup_outlasts_a_change_that_deletes_its_files(five, tmp_path, monkeypatch):
    write = Store._write

    def after_a_change(*arguments):
        monkeypatch.undo()
        Deployment(five).forget(sources="user-01")
        write(*arguments)

    monkeypatch.setattr(Store, "_write", after_a_change)
    Deployment(five).backup(tmp_path / "copy")
    assert contents(tmp_path / "copy") == contents(five)


def test_a_backup_replaces_nothing(five, rule, capsys):
    before = contents(five)
    assert "not empty" in command(capsys, "backup", rule.folder, five, code=2)
    assert contents(five) == before


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EACCES, errno.EIO])
def test_what_is_said_of_a_folder_that_cannot_be_synced_is_true(code, five, monkeypatch, caplog):
    sync = os.fsync

    def files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", files_only)
    run = Deployment(five)
    assert run.rollback()["version"] == run.version == 4
    if code == errno.EIO:
        assert "a power cut may undo" in caplog.text and len(contents(five)) > 9
        with pytest.raises(CheckpointError, match=r"Input/output error. What it held is unchanged"):
            run.update(DAYS[2])
        assert run.version == 4
    else:
        assert run.update(DAYS[2])["version"] == 6 and not caplog.text
    assert not run.verify()["damaged"]


def test_a_change_gives_up_on_a_lock(rule, monkeypatch):
    monkeypatch.setenv("TGPLUG_LOCK_TIMEOUT", "0.05")
    refused = pytest.raises(CheckpointError, match="Another change still holds")
    with FileLock(rule.folder / "deployment.lock"), ThreadPoolExecutor(1) as pool, refused:
        pool.submit(rule.update, DAYS[0]).result()
    assert rule.update(DAYS[0])["version"] == 2


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK])
def test_nothing_hangs_where_the_file_system_cannot_lock(code, rule, monkeypatch):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setenv("TGPLUG_LOCK_TIMEOUT", "1")
    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    if code == errno.ENOLCK:  # It has locks, which another writer may hold.
        with pytest.raises(CheckpointError, match="nothing was changed: No locks"):
            rule.update(DAYS[0])
    else:
        assert [rule.update(day)["version"] for day in DAYS[:2]] == [2, 3]


def test_a_first_fit_that_is_refused_leaves_no_folder(tmp_path):
    with pytest.raises(ValueError, match="epochs"):
        Deployment.fit(PAST, tmp_path / "run", model="recency", epochs=-1)
    assert not list(tmp_path.iterdir())
