"""Link models that were stored in format 2 score as they did, and go on learning."""

import json
import shutil

import pytest
import torch

from tests.releases.links import EVENTS, ORDERS, STORED, answers, blank, fit, scores
from tgplug import Deployment, OnlineMetaWrapper

EXPECTED = json.loads((STORED / "expected.json").read_text("utf-8"))


def assert_scores(online, name):
    torch.testing.assert_close(scores(online), EXPECTED[name], rtol=1e-4, atol=1e-4)


def copy_of(name, tmp_path):
    return shutil.copytree(STORED / name, tmp_path / name)


@pytest.mark.parametrize("name", ["prior", "tgn", "attributes"])
def test_a_wrapper_scores_as_it_did_and_goes_on(name, tmp_path):
    online = OnlineMetaWrapper.load(STORED / name, blank(name, seed=9))
    assert_scores(online, name)
    online.save(tmp_path)
    online = OnlineMetaWrapper.load(tmp_path, blank(name, seed=9))
    assert_scores(online, name)

    assert online.update(EVENTS[203:205]).waiting == 5  # Three were waiting when it was saved.
    report = online.update(EVENTS[205:])
    assert report.support > 0 and not report.waiting
    assert len(online.model.history) == len(EVENTS)
    assert torch.tensor(scores(online)).isfinite().all()


def test_a_fit_resumes_after_its_last_finished_epoch(tmp_path):
    steps = []
    fit(copy_of("fit_halfway", tmp_path), progress=lambda *step: steps.append(step))
    assert steps[0] == ("training", 5, 8)


def test_a_fit_that_finished_its_epochs_scores_as_it_did(tmp_path):
    assert_scores(fit(copy_of("fit_trained", tmp_path), seed=9), "fit_trained")


def test_a_deployment_shows_the_status_that_it_did():
    status, expected = Deployment.open(STORED / "deployment").status(), EXPECTED["status"]
    assert status["versions"] == expected["versions"]
    assert status["settings"].items() >= expected["settings"].items()
    for rule, lead in expected["lead"].items():
        for key in ("mean", "margin", "updates"):
            assert status["lead"][rule][key] == pytest.approx(lead[key], rel=0.005)


def test_each_version_of_a_deployment_answers_as_it_did_after_a_new_one(tmp_path):
    run = Deployment.open(copy_of("deployment", tmp_path))
    assert run.update(ORDERS[160:200])["already_learned"]
    result = run.update(ORDERS[203:])
    assert (result["version"], result["events"], result["waiting"]) == (5, len(ORDERS), 0)
    for version in (4, 3, 2, 1):
        run.rollback(to=version)
        assert answers(run) == pytest.approx(EXPECTED["deployment"][version - 1], abs=1e-4)


def test_a_wrapper_that_named_its_guard_goes_on_as_it_was():
    """The release wrote it after `observe(EVENTS[:160])`, with `guard="holdout"`."""
    online = OnlineMetaWrapper.load(STORED.with_name("holdout_format2"), blank("tgn"))
    assert (online.guard, online.serve, online.restart) == (True, "newest", "previous")
    assert online.update(EVENTS[160:]).support == len(EVENTS)
