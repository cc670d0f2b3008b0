"""What was stored in format 3 opens whole, and goes on."""

import json
import shutil

import pytest
import torch

from tests.releases.format3 import LABELLED, STORED, TABLES, classes, purchases, standing
from tests.releases.links import EVENTS, ORDERS, answers, blank, scores
from tests.step_models import MailboxLoop
from tgplug import ClassifierDeployment, Deployment, OnlineMetaWrapper, from_step

EXPECTED = json.loads((STORED / "expected.json").read_text("utf-8"))


def test_a_wrapper_keeps_its_scores_its_reference_and_its_learner():
    online = OnlineMetaWrapper.load(STORED / "wrapper", blank("prior", seed=9))
    torch.testing.assert_close(scores(online), EXPECTED["wrapper"]["scores"], rtol=0, atol=1e-4)
    report = online.update(EVENTS[220:])
    assert standing(report) == pytest.approx(EXPECTED["wrapper"]["next"], abs=0.01)


def test_a_step_gets_its_state_back_and_learns_the_labels_that_were_missing():
    loop = MailboxLoop(seed=9)
    online = OnlineMetaWrapper.load(STORED / "step", from_step(**loop.arguments()))
    assert list(loop.seen()[:3]) == EXPECTED["step"]["seen"]
    assert loop.head.weight.tolist() == EXPECTED["step"]["head"]
    assert online.learn(LABELLED[100:200]).losses
    assert loop.box.visits.sum() == 200


def test_a_deployment_keeps_its_versions_and_its_forgotten_and_retired_ids(tmp_path):
    run = Deployment.open(shutil.copytree(STORED / "deployment", tmp_path / "run"))
    before_refit, newest = EXPECTED["deployment"]
    assert answers(run) == pytest.approx(newest, abs=1e-4)
    run.rollback()
    assert answers(run) == pytest.approx(before_refit, abs=1e-4)
    assert run.update(ORDERS[200:])["forgotten"] == (ORDERS[200:]["user"] == "user-7").sum() > 0
    assert not any(pair.endswith("item-12") for pair in answers(run))


def test_a_deployment_keeps_its_types_and_dislikes_with_or_without_its_catalogue(tmp_path):
    run = Deployment.open(shutil.copytree(STORED / "typed", tmp_path / "run"))
    assert purchases(run) == pytest.approx(EXPECTED["typed"], abs=1e-4)
    run.configure(lr=0.002)  # The next version prepares its catalogue anew.
    assert purchases(run) == pytest.approx(EXPECTED["typed"], abs=1e-4)


def test_a_classifier_keeps_its_answers_and_its_forgotten_ids(tmp_path):
    run = ClassifierDeployment.open(shutil.copytree(STORED / "classifier", tmp_path / "run"))
    assert classes(run) == pytest.approx(EXPECTED["classifier"], abs=1e-4)
    assert run.update(TABLES / "next.csv")["forgotten"] > 0
