import errno
import os
import stat
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.storage.support import to_bytes
from tgplug.errors import CheckpointError
from tgplug.storage import Store, files, read_checkpoint, write_checkpoint
from tgplug.storage.tensors import difference, from_bytes, patched


def size(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.suffix != ".lock"}


def day(n):
    """A log that grows by 10 rows a day, and a table with one more row changed each day."""
    table = torch.zeros(2000, 16)
    table[:n] = 1
    return {"log": torch.arange(20_000 + 10 * n), "table": table}


def commit(store, n, keep=3):
    store.commit("test", {"day": n}, day(n), action="update", keep=keep)


def holds(store, n):
    meta, tensors = store.read("test")
    return meta == {"day": n} and to_bytes(tensors) == to_bytes(day(n))


@st.composite
def tensor_sets(draw):
    def tensor():
        rows, width = draw(st.integers(0, 40)), draw(st.sampled_from([(), (8,), (8,), (0,)]))
        value = torch.ones(rows, *width) if draw(st.integers(0, 9)) else torch.tensor(1.0)
        if value.dim() and rows:
            value[draw(st.integers(0, rows - 1))] = draw(st.sampled_from([torch.nan, 0.0, -0.0]))
        return value.to(draw(st.sampled_from([torch.float32] * 4 + [torch.bfloat16, torch.bool])))

    return {name: tensor() for name in ("a/b", "c") if draw(st.integers(0, 9))}


@settings(max_examples=80)
@given(st.lists(tensor_sets(), min_size=2, max_size=6))
def test_patches_give_back_every_bit(states):
    patches = [from_bytes(to_bytes(p)) for p in map(difference, states, states[1:])]
    assert to_bytes(patched([from_bytes(to_bytes(states[0])), *patches])) == to_bytes(states[-1])
    assert difference(states[0], from_bytes(to_bytes(states[0]))) == {}


def test_a_version_costs_what_it_changed_and_old_ones_are_merged(tmp_path):
    store = Store(tmp_path)
    commit(store, 0)
    whole = size(tmp_path)
    for n in range(1, 25):
        before = size(tmp_path)
        commit(store, n)
        assert size(tmp_path) - before < whole / 100 and holds(store, n)
    assert len(list(tmp_path.glob("*.safetensors"))) < 10
    assert [version.number for version in store.manifest().versions] == [23, 24, 25]
    store.rollback(23)
    assert holds(store, 22)
    with pytest.raises(CheckpointError, match=r"no version 24. It keeps: 23"):
        store.rollback(24)
    commit(store, 7)
    assert store.manifest().newest.number == 26 and holds(store, 7)


def test_a_plain_save_keeps_one_version_and_replaces_a_damaged_one(tmp_path):
    for n in range(3):
        write_checkpoint(tmp_path, "test", {"day": n}, day(n))
        (file,) = tmp_path.glob("*.safetensors")
        assert holds(Store(tmp_path), n)
        (file if n else tmp_path / "checkpoint.json").write_text("broken")


def test_rewriting_reaches_every_version(tmp_path):
    store = Store(tmp_path)
    for n in range(5):
        commit(store, n)
    store.rewrite(lambda old: ({"day": old[0]["day"] + 10}, day(old[0]["day"] + 10)))
    assert holds(store, 14) and len(list(tmp_path.glob("*.safetensors"))) == 3
    store.rollback(3)
    assert holds(store, 12)


@pytest.mark.parametrize("syncs", [0, 2])
def test_a_full_disk_is_named_and_changes_nothing(syncs, tmp_path, monkeypatch):
    store = Store(tmp_path)
    commit(store, 0)
    before, allowed = contents(tmp_path), [None] * syncs

    def fsync(descriptor):
        if not allowed:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        allowed.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(CheckpointError, match="No space left"):
        commit(store, 1)
    assert contents(tmp_path) == before


def test_leftovers_go_and_all_files_get_one_mode(tmp_path):
    store = Store(tmp_path)
    commit(store, 0)
    for name in ("checkpoint.draft", f"tensors-{'0' * 16}.safetensors", "mine.txt"):
        (tmp_path / name).write_text("left")
    commit(store, 1)
    assert [name for name, data in contents(tmp_path).items() if data == b"left"] == ["mine.txt"]
    assert len({stat.S_IMODE((tmp_path / name).stat().st_mode) for name in contents(tmp_path)}) == 1


def test_loading_during_saves_never_fails(tmp_path):
    write_checkpoint(tmp_path, "test", {"day": 0}, day(0))
    saves = [(tmp_path, "test", {"day": n}, day(n)) for n in range(1, 60)]
    writer = threading.Thread(target=lambda: [write_checkpoint(*save) for save in saves])
    writer.start()
    while writer.is_alive():
        meta, tensors = read_checkpoint(tmp_path, "test")
        assert len(tensors["log"]) == 20_000 + 10 * meta["day"]
    assert holds(Store(tmp_path), 59)


def test_a_save_outlasts_a_reader_that_holds_the_file_as_on_windows(tmp_path, monkeypatch):
    refusals, replace = [PermissionError()] * 3, Path.replace

    def held_at_first(path, target):
        if refusals:
            raise refusals.pop()
        return replace(path, target)

    monkeypatch.setattr(files, "_PATIENCE", 5.0)
    monkeypatch.setattr(Path, "replace", held_at_first)
    commit(Store(tmp_path), 1)
    assert not refusals and holds(Store(tmp_path), 1)


def test_the_draft_of_a_killed_output_goes_and_a_living_writers_stays(tmp_path):
    killed, living = (tmp_path / f".out[1].csv.{pid}.draft" for pid in (1, 2))
    killed.touch()
    living.touch()
    os.utime(killed, (0, 0))
    files.write_whole(tmp_path / "out[1].csv", b"new")
    assert not killed.exists() and living.exists()
