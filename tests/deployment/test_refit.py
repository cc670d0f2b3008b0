"""A new fit in the same folder, and retired destinations."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from tests.cli.support import run as command
from tests.deployment.support import DAYS, PAST, QUICK, answers, contents
from tests.zoo import assert_same, everything, user_tgat
from tgplug import Deployment
from tgplug.errors import DataError

HERE = Path(__file__).parent


def test_a_refit_is_a_fit_on_the_history_and_the_old_version_serves_meanwhile(run, tmp_path):
    run.update(DAYS[0])
    before = answers(run)
    meanwhile = []
    result = run.refit(progress=lambda *_: meanwhile.append(answers(run)))
    assert result == {"version": 3, "events": 240} and set(meanwhile) == {before}
    fresh = Deployment.fit(pd.concat([PAST, DAYS[0]]), tmp_path / "fresh", **QUICK)
    assert_same(*(everything(one.load_wrapper().model) for one in (run, fresh)))
    assert len(run.status()["updates"]) == 1 and run.update(DAYS[0])["already_learned"]
    run.rollback()
    assert answers(run) == before


def test_an_interrupted_refit_does_not_block_one_after_the_next_update(run):
    def stop(stage, done, total):
        if done > 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run.refit(epochs=2, progress=stop)
    run.update(DAYS[0])
    assert run.refit()["version"] == 3 and not (run.folder / "unfinished-fit").exists()


def test_a_refit_of_your_own_model_leaves_out_a_forgotten_row(tmp_path):
    run = Deployment.fit(PAST, tmp_path, model=user_tgat(msg_dim=0), **QUICK)
    node = run.load_wrapper().ids.encode("user-01")
    run.forget(sources="user-01")
    run.refit(epochs=0)
    assert not run.load_wrapper().model.features.weight[node].any()


def test_forgetting_reaches_the_versions_of_an_earlier_fit(rule):
    later = DAYS[0][DAYS[0]["user"] != "user-01"]
    Deployment.fit(later, rule.folder, model="popularity", overwrite=True)
    left = rule.forget(sources=["user-01", "user-02"])["events"]
    assert left == (later["user"] != "user-02").sum()
    assert not any(b"user-01" in data for data in contents(rule.folder).values())
    assert rule.rollback()["events"] == (~PAST["user"].isin(["user-01", "user-02"])).sum()


def test_a_preset_replaces_the_one_of_the_earlier_fit(tmp_path):
    Deployment.fit(PAST, tmp_path, model="recency", preset="frozen", max_history=999)
    run = Deployment.fit(PAST, tmp_path, model="recency", preset="default", overwrite=True)
    assert run.load_wrapper().steps != 0 and run.load_wrapper().max_history == 999


def test_a_retired_item_is_in_no_answer_and_keeps_its_events(run, capsys):
    before = answers(run)
    result = command(capsys, "retire", run.folder, "i1", "i2")
    assert result == {"version": 2, "events": 200, "retired": ["i1", "i2"]} == run.retire("i1")
    offered = (
        run.recommend(k=99)["destination"],
        run.recommend("user-01", among=["i1", "i3"])["destination"],
        run.similar("i1", k=99)["similar"],
        run.similar("i3", among=["i1", "i4"])["similar"],
        run.embeddings().index,
    )
    assert all(len(ids) and not {"i1", "i2"} & set(ids) for ids in offered)
    assert run.recommend("user-01", among="i1").empty
    with pytest.raises(DataError, match="no destination 'typo'"):
        run.retire("typo")
    assert command(capsys, "restore", run.folder, "i1", "i2")["retired"] == []
    assert answers(run) == before
    run.retire("i5")
    run.forget(destinations="i5")
    assert not any(b'"i5"' in data for data in contents(run.folder).values())


@pytest.mark.parametrize("stored", ["format1", "format2"])
def test_an_old_folder_merges_forgets_retires_and_refits(stored, tmp_path):
    run = Deployment.open(shutil.copytree(HERE / stored / "run", tmp_path / "run"))
    assert run.status()["settings"]["late"] == "merge"
    assert run.update(HERE / "format1" / "dropped.csv")["late"] == 5
    left = run.forget(sources="ann")["events"]
    assert run.update(HERE / "format1" / "monday.csv")["events"] == left
    item = run.recommend("bo", k=1)["destination"][0]
    run.retire(item)
    assert run.refit(epochs=1, periods=2)["events"] == left
    assert item not in set(run.recommend("bo", k=99)["destination"])
    run.rollback(to=1)
    assert run.recommend("ann").attrs["unknown_sources"] == ["ann"]


def test_an_old_folder_keeps_what_its_owner_chose_for_late_events(tmp_path):
    stored = HERE.parent / "releases" / "links_format2" / "deployment"
    run = Deployment.open(shutil.copytree(stored, tmp_path / "run"))
    assert run.status()["settings"]["late"] == run.load_wrapper().late == "drop"
