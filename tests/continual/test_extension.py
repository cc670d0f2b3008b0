from dataclasses import dataclass

import pytest
import torch
from torch import nn

from tests.continual.support import (
    DISTINCT,
    GRAPH,
    assert_same,
    everything,
    few_inner_steps,
    learn,
    nodes_of,
    quick,
    tgat,
    trains,
)
from tgplug import ContinualClassifier, from_gnn
from tgplug.continual import EWC, Finetune, Strategy, Vote
from tgplug.errors import CheckpointError, ModelError, SettingError
from tgplug.evaluation import evaluate_continual

pytestmark = pytest.mark.filterwarnings("ignore::tgplug.continual.WeakClassifierWarning")


@dataclass(frozen=True, kw_only=True)
class ClassSums(Strategy):
    scale: float = 1.0

    def learn(self, model, state, task):
        x = model.layers(task.nodes)[0]
        sums = torch.cat([state.get("sums", x[:0]), x.new_zeros(2, x.size(1))])
        return {"sums": sums.index_add(0, task.y, x)}

    def logits(self, model, state, nodes):
        return self.scale * model.layers(nodes)[0] @ state["sums"].T


class Recorder:
    def __init__(self):
        self.steps, self.epochs = [], []

    def on_step(self, report):
        self.steps.append((report.phase, report.step))

    def on_epoch_end(self, report):
        self.epochs.append(report.epoch)
        return report.epoch == 1


def test_a_name_is_only_a_name_for_an_object_that_reopens_by_itself(tmp_path):
    by_name = learn(ContinualClassifier(tgat(), **quick("ewc"), strength=10), 0, 1)
    learn(ContinualClassifier(tgat(), strategy=EWC(strength=10, epochs=2), hidden=8), 0).save(
        tmp_path
    )
    loaded = ContinualClassifier.load(tmp_path, tgat())
    assert loaded.strategy == "ewc"
    assert_same(everything(learn(loaded, 1)), everything(by_name))


def test_an_own_strategy_is_evaluated_saved_and_passed_again(tmp_path):
    learner = ContinualClassifier(tgat(), strategy=ClassSums(scale=2))
    result = evaluate_continual(learner, GRAPH)
    assert result.name == "ClassSums" and result.metrics()["ap"] > 50
    learner.save(tmp_path)
    with pytest.raises(CheckpointError, match=r"ClassSums.*Pass strategy= again"):
        ContinualClassifier.load(tmp_path, tgat())
    with pytest.raises(CheckpointError, match="ewc cannot use"):
        ContinualClassifier.load(tmp_path, tgat(), strategy=EWC())
    loaded = ContinualClassifier.load(tmp_path, tgat(), strategy=ClassSums(scale=2))
    assert torch.equal(loaded.predict_proba(range(120)), learner.predict_proba(range(120)))


def test_a_strategy_that_breaks_the_contract_is_named_and_changes_nothing():
    for given in (EWC, 3):
        with pytest.raises(SettingError, match=r"such as tgplug\.continual\.EWC\(\)"):
            ContinualClassifier(tgat(), strategy=given)
    learner = ContinualClassifier(tgat(), strategy=ClassSums())
    with pytest.raises(ModelError, match=r"ClassSums\.logits has shape \[1, 2\]"):
        learner.learn_task([0], ["a"], GRAPH.task_events(0))
    assert learner.num_tasks == 0 and learner.model.last_time is None


def test_callbacks_hear_each_step_and_can_stop_a_task(tmp_path):
    heard = Recorder()
    settings = {"epochs": 5, "patience": 5, "batch_size": 16, "callbacks": [heard]}
    learn(ContinualClassifier(tgat(), strategy="finetune", **settings), 0).save(tmp_path)
    assert heard.epochs == [0, 1] and heard.steps == [("task", step) for step in range(4)]
    with pytest.raises(CheckpointError, match=r"callbacks Recorder.*callbacks=\[\]"):
        ContinualClassifier.load(tmp_path, tgat())
    learn(ContinualClassifier.load(tmp_path, tgat(), callbacks=[heard]), 1)
    assert heard.epochs == [0, 1, 0, 1]


def test_frozen_weights_stay_also_after_loading(tmp_path):
    model = tgat()
    before = {name: value.clone() for name, value in model.gnn.named_parameters()}
    learn(ContinualClassifier(model, **quick("ewc"), freeze=[model.gnn.conv1]), 0).save(tmp_path)
    gnn = learn(ContinualClassifier.load(tmp_path, tgat()), 1).model.gnn
    moved = {name.split(".")[0] for name, w in gnn.named_parameters() if (w != before[name]).any()}
    assert "conv2" in moved and "conv1" not in moved
    assert all(weight.requires_grad for weight in gnn.parameters())


@pytest.mark.parametrize("strategy", ["ewc", "rebalanced"])
def test_a_recurrent_layer_is_never_differentiated_in_eval_mode(strategy, device):
    model = from_gnn(nn.GRU(32, 4), x=GRAPH.x, call=lambda gru, x, *_: gru(x[None])[0][0])
    learner = ContinualClassifier(model.to(device), strategy=strategy, epochs=1, votes=True)
    assert learn(learner, 0, 1).predict_proba([0]).isfinite().all()


def test_forgetting_a_node_goes_through_the_strategys_own_hook():
    class Marks(ClassSums):
        def forget(self, nodes, state):
            return state | {"forgotten": nodes}

    learner = learn(ContinualClassifier(tgat(), strategy=Marks()), 0)
    learner.forget([3, 5])
    assert learner.pack()[1]["strategy/forgotten"].tolist() == [3, 5]


@pytest.mark.parametrize("base", [ClassSums, Vote])
def test_a_hook_without_the_state_erases_what_is_kept_outside_it(base):
    erased = []

    class Outside(base):
        def forget(self, nodes):
            erased.extend(nodes.tolist())

    learner = learn(ContinualClassifier(tgat(), strategy=Outside()), 0)
    gone = nodes_of(0)[:2]
    learner.forget(gone)
    assert erased == gone.tolist() and learner.predict_proba([0]).isfinite().all()
    assert base is ClassSums or torch.equal(learner._state["labels/nodes"], nodes_of(0)[2:])


class Remembers(Finetune):
    def remember(self, student, state, task):
        return {"nodes": task.nodes, "y": task.y}


@pytest.mark.parametrize("strategy", [ClassSums(), Remembers(epochs=0)])
def test_an_own_state_is_never_guessed_at(strategy):
    learner = learn(ContinualClassifier(tgat(), strategy=strategy), 0)
    before = everything(learner)
    with pytest.raises(ModelError, match=r"Give it a method forget\(nodes, state\)"):
        learner.forget(nodes_of(0)[:2])
    assert_same(everything(learner), before)


@pytest.mark.parametrize("strategy", DISTINCT)
@few_inner_steps()
def test_a_built_in_strategy_forgets_the_rows_of_a_node_and_no_others(strategy):
    settings = quick(strategy) | ({"votes": True, "epochs": 0} if trains(strategy) else {})
    learner = learn(ContinualClassifier(tgat(), **settings), 0)
    before = learner._state
    gone = torch.cat([nodes_of(0)[::2], nodes_of(0, "val")[:1]])
    learner.forget(gone)
    for name, rows in learner._state.items():
        if name.endswith("nodes"):
            assert torch.equal(rows, before[name][~torch.isin(before[name], gone)])
        elif name.endswith("ltdo/cache"):
            inputs = rows[:, : GRAPH.x.size(1)].tolist()
            assert sorted(inputs) == sorted(GRAPH.x[nodes_of(0)[1::2]].tolist())
        elif "head/" in name:
            assert torch.equal(rows, before[name])
    assert learn(learner, 1).predict_proba([0]).isfinite().all()
