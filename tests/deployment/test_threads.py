import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.continual.graphs import shop
from tests.deployment.support import DAYS, PAST, QUICK, answers
from tests.zoo import user_tgn
from tgplug.deployment import ClassifierDeployment, Deployment

TRAINED = {"strategy": "finetune", "epochs": 2}


def test_readers_get_whole_versions_and_do_not_change_them(run, tmp_path):
    alone = Deployment.open(shutil.copytree(run.folder, tmp_path / "alone"))
    expected = [answers(alone)]
    for day in DAYS[:2]:
        alone.update(day)
        expected.append(answers(alone))
    other, done = Deployment.open(run.folder), threading.Event()

    def read(deployment):
        seen = [answers(deployment)]
        while not done.wait(0.03):
            seen.append(answers(deployment))
        return [*seen, answers(deployment)]

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read, one) for one in (run, run, other)]
        try:
            for day in DAYS[:2]:
                run.update(day)
        finally:
            done.set()
    for reader in readers:
        versions = [expected.index(answer) for answer in reader.result()]
        assert versions == sorted(versions) and versions[-1] == 2


def test_a_reader_loads_and_answers_in_the_middle_of_a_training_step(tmp_path):
    seen = []

    def read():
        return answers(run), answers(Deployment.open(run.folder, model=user_tgn(), callbacks=[]))

    class Interrupter:
        def on_step(self, report):
            seen.extend(pool.submit(read).result(timeout=120))

    alone = Deployment.fit(PAST, tmp_path / "alone", model=user_tgn(), **QUICK)
    before, folder = answers(alone), shutil.copytree(alone.folder, tmp_path / "run")
    run = Deployment.open(folder, model=user_tgn(), callbacks=[Interrupter()])
    with ThreadPoolExecutor(1) as pool:
        run.update(DAYS[0])
    alone.update(DAYS[0])
    assert set(seen) == {before} and answers(run) == answers(alone) != before


def test_a_classifier_answers_from_the_old_version_while_it_learns(tmp_path):
    (events, labels), seen = shop(), []
    alone = ClassifierDeployment.fit(events, labels[:16], tmp_path / "alone", **TRAINED)
    before, folder = alone.predict(), shutil.copytree(alone.folder, tmp_path / "run")
    run = ClassifierDeployment.open(folder)

    def read(*_):
        for one in (run, ClassifierDeployment(folder)):
            seen.append(pool.submit(one.predict).result(timeout=30))

    with ThreadPoolExecutor(1) as pool:
        run.update(labels=labels[20:28], progress=read)
    alone.update(labels=labels[20:28])
    assert seen and all(answer.equals(before) for answer in seen)
    assert run.predict().equals(alone.predict()) and not run.predict().equals(before)
