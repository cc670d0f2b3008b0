import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.continual.graphs import planted, shop
from tests.continual.support import (
    GRAPH,
    DegreeModel,
    assert_same,
    briefly,  # noqa: F401
    everything,
    few_inner_steps,
    learn,
    quick,
    tgat,
    tgn,
)
from tgplug import ClassifierDeployment, ContinualClassifier
from tgplug.continual.strategies import STRATEGIES
from tgplug.errors import CheckpointError
from tgplug.models import build_model

HERE = Path(__file__).parent
FORMAT_2 = json.loads((HERE / "format2" / "expected.json").read_text())
CASES = [(tgn, strategy) for strategy in STRATEGIES]
CASES += [(tgat, "analytic"), (tgat, "nforgot"), (DegreeModel, "nforgot")]
# A new process takes seconds to start, so this one also shows what the plug-ins do not import.
SCRIPT = """
import gc, sys
gc.disable()
from tgplug import ContinualClassifier, OnlineMetaWrapper
assert not {{"matplotlib", "typer"}} & set(sys.modules)
from tests.continual.test_checkpoint import carry_on
gc.freeze()
carry_on({folder!r})
"""


@few_inner_steps()
def carry_on(folder):
    """Runs in the new process, on models that start from other weights."""
    torch.set_num_threads(1)
    for number, (make, _) in enumerate(CASES):
        path = Path(folder) / str(number)
        learn(ContinualClassifier.load(path, make(seed=9)), 0).save(path)


def test_saving_loading_in_a_new_process_and_carrying_on_is_bit_identical(tmp_path):
    # Task 0 comes last, so that the loaded history has to be replayed too.
    learners = [learn(ContinualClassifier(make(), **quick(s), seed=3), 1, 2) for make, s in CASES]
    for number, learner in enumerate(learners):
        learner.save(tmp_path / str(number))
    script = SCRIPT.format(folder=str(tmp_path))
    subprocess.run([sys.executable, "-c", script], cwd=HERE.parents[1], check=True)
    for number, ((make, _), learner) in enumerate(zip(CASES, learners, strict=True)):
        resumed = ContinualClassifier.load(tmp_path / str(number), make(seed=5))
        assert_same(everything(resumed), everything(learn(learner, 0)))
        assert torch.equal(resumed.predict_proba(range(120)), learner.predict_proba(range(120)))


def test_a_grown_checkpoint_loads_into_a_model_of_the_old_size(tmp_path):
    learner = ContinualClassifier(tgn(GRAPH.x[:5]), ridge=np.float32(0.5))
    learner.observe(None, x=GRAPH.x[5:])
    learn(learner, 0).save(tmp_path)
    loaded = ContinualClassifier.load(tmp_path, tgn(GRAPH.x[:5]))
    assert_same(everything(loaded), everything(learner))


def test_a_wrong_model_or_a_damaged_file_is_refused(tmp_path):
    learn(ContinualClassifier(tgat()), 0).save(tmp_path)
    other = learn(ContinualClassifier(tgn()), 0)
    before = everything(other)
    with pytest.raises(CheckpointError, match="another model"):
        ContinualClassifier.load(tmp_path, other.model)
    assert_same(everything(other), before)
    (file,) = tmp_path.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match="damaged"):
        ContinualClassifier.load(tmp_path, tgat())


@pytest.mark.parametrize(("strategy", "make"), [("analytic", tgat), ("nforgot", tgn)])
def test_format_1_still_opens_predicts_and_learns(strategy, make):
    """The folders were written by the first release. Never write them again."""
    learner = ContinualClassifier.load(HERE / "format1" / strategy, make(torch.zeros(8, 2)))
    expected = json.loads((HERE / "format1" / "probabilities.json").read_text())[strategy]
    assert learner.strategy == strategy and learner.classes == ["a", "b", 7]
    found = learner.predict_proba(range(8))
    torch.testing.assert_close(found, torch.tensor(expected), rtol=0, atol=1e-4)
    learner.learn_task([6, 7], ["c", "a"])
    assert learner.classes == ["a", "b", 7, "c"] and learner.num_tasks == 3


@pytest.mark.parametrize("case", [case for case in FORMAT_2 if not case.startswith("run")])
def test_format_2_still_opens_predicts_and_learns(case):
    """The folders were written by the second release. Never write them again."""
    events, _ = planted(16, 3, degree=2)
    model = build_model("tgat", events, x=torch.zeros(16, 2), dim=4, num_neighbors=2)
    learner = ContinualClassifier.load(HERE / "format2" / case, model)
    assert learner.strategy == case.removesuffix("-timed") and learner.classes == ["a", "b", 7]
    found = learner.predict_proba(range(10, 16))
    torch.testing.assert_close(found, torch.tensor(FORMAT_2[case]), rtol=0, atol=1e-4)
    learner.forget([0])
    assert not len(learner._state.get("ltdo/cache", ()))  # It did not say whose rows it held.
    learner.learn_task([14, 15], ["c", "a"], t=[30, 31] if case.endswith("timed") else None)
    assert learner.classes == ["a", "b", 7, "c"] and learner.num_tasks == 3


def test_a_deployed_classifier_of_format_2_keeps_both_versions_and_goes_on(tmp_path):
    run = ClassifierDeployment.open(shutil.copytree(HERE / "format2" / "run", tmp_path / "run"))

    def assert_answers_as(version):
        nodes, labels, probabilities = map(list, zip(*FORMAT_2[f"run {version}"], strict=True))
        found = run.predict(nodes)
        assert found["label"].tolist() == labels
        assert found["probability"].tolist() == pytest.approx(probabilities, abs=1e-4)

    assert_answers_as(2)
    run.rollback()
    assert_answers_as(1)
    assert run.update(*shop())["labels"] == 40
    assert run.refit()["report"]["lacking"] == {}
