from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.continual.support import (
    DISTINCT,
    GRAPH,
    MODELS,
    briefly,  # noqa: F401
    everything,
    learn,
    nodes_of,
    quick,
    tgat,
)
from tgplug import ContinualClassifier
from tgplug.datasets import load, synthetic_open_graph
from tgplug.errors import EventError, ModelError, SettingError
from tgplug.evaluation import ContinualEvaluator, ContinualResult, evaluate_continual
from tgplug.models import build_model

nan = np.nan


def metrics(matrix):
    matrix = np.array(matrix, dtype=float)
    return ContinualResult("x", matrix, matrix + 1, np.zeros(0), 0, 0, np.zeros(0)).metrics()


def test_metrics_by_hand():
    found = metrics([[80, nan, nan], [90, 70, nan], [50, 75, 100]])
    expected = {"ap": 75, "af": (-40 + 5) / 2, "bwt": (-30 + 5) / 2, "just_learned": 250 / 3}
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    assert found["ap_task_aware"] == 76


def test_a_single_task_and_a_task_with_no_test_node():
    assert metrics([[80]])["ap"] == 80 and np.isnan(metrics([[80]])["af"])
    assert metrics([[nan, nan], [nan, 60]])["ap"] == 60


def test_the_matrices_are_what_a_plain_loop_measures():
    result = evaluate_continual(ContinualClassifier(tgat(), **quick("lwf")), GRAPH)
    learner, expected = ContinualClassifier(tgat(), **quick("lwf")), np.full((2, 3, 3), nan)
    for learned in range(3):
        learn(learner, learned)
        for task in range(learned + 1):
            nodes = nodes_of(task, "test")
            p, y = learner.predict_proba(nodes).numpy(), GRAPH.y[nodes].numpy()
            aware = 2 * task + p[:, 2 * task : 2 * task + 2].argmax(axis=1)
            expected[:, learned, task] = (p.argmax(axis=1) == y).mean(), (aware == y).mean()
    np.testing.assert_allclose([result.accuracy, result.task_aware], 100 * expected)
    assert result.shift.shape == (2,) and (result.shift > 0.05).all()


def test_an_untrained_model_scores_at_chance():
    graph = synthetic_open_graph(nodes_per_class=100)
    runs = []
    for seed in range(8):
        model = build_model("tgat", graph.events, x=graph.x, dim=8, seed=seed)
        learner = ContinualClassifier(model, strategy="finetune", epochs=0, seed=seed)
        runs.append(evaluate_continual(learner, graph).metrics())
    assert np.mean([run["ap"] for run in runs]) == pytest.approx(100 / 12, abs=3)
    assert np.mean([run["ap_task_aware"] for run in runs]) == pytest.approx(100 / 3, abs=5)


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("strategy", DISTINCT)
def test_no_test_label_and_no_future_node_reaches_training(make, strategy):
    def after_two_tasks(graph):
        learner, seen = ContinualClassifier(make(graph.x), **quick(strategy)), {}

        def stop(stage, done, total):
            if done == 2:
                seen.update(everything(learner)[2])
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            evaluate_continual(learner, graph, progress=stop)
        return {name: value for name, value in seen.items() if "features" not in name}

    future = GRAPH.node_task == 2
    altered = replace(
        GRAPH,
        y=torch.where(future | (GRAPH.split == 2), 5 - GRAPH.y, GRAPH.y),
        x=torch.where(future[:, None], 100.0, GRAPH.x),
    )
    seen = after_two_tasks(altered)
    torch.testing.assert_close(seen, after_two_tasks(GRAPH), rtol=0, atol=0)
    assert not future[seen["state/history/src"]].any()
    assert not future[seen["state/history/dst"]].any()


def test_a_used_learner_is_refused():
    with pytest.raises(ModelError, match="leak"):
        evaluate_continual(learn(ContinualClassifier(tgat()), 0), GRAPH)


def test_evaluator_takes_classes_or_scores_and_ties_favour_no_one():
    evaluator, y_true = ContinualEvaluator(), np.array([0, 1, 2, 5])
    assert evaluator.eval({"y_true": y_true, "y_pred": [0, 1, 1, 1]}) == {"accuracy": 0.5}
    scores = torch.tensor([[2.0, 1, 0], [1, 1, 0], [0, 1, 0], [0, 0, 1]], requires_grad=True)
    given = {"y_true": y_true, "y_pred": scores, "eval_metric": ["accuracy"]}
    assert evaluator.eval(given) == {"accuracy": (1 + 0.5) / 4}
    for change, cause in [
        ({"y_pred": scores * nan}, "finite"),
        ({"y_pred": scores[:1]}, r"\[1, 3\]"),
        ({"y_pred": [0.5, 0.1, 0.2, 0.9]}, "whole"),
        ({"y_true": [-1, 0, 0, 0]}, "from 0"),
    ]:
        with pytest.raises(EventError, match=cause):
            evaluator.eval(given | change)
    with pytest.raises(EventError, match="no 'y_pred'"):
        evaluator.eval({"y_true": y_true})
    with pytest.raises(SettingError, match="accuracy"):
        evaluator.eval(given | {"eval_metric": ["mrr"]})


def test_the_rules_on_a_real_graph_and_balanced_accuracy():
    graph = load("pubmed")
    assert (graph.num_nodes, graph.num_tasks, len(graph.events.t)) == (19_717, 2, 44_335)
    model = build_model("tgat", graph.events, x=graph.x, dim=2)
    found = evaluate_continual(ContinualClassifier(model, strategy="majority"), graph)
    assert sorted(found.balanced) == [0, 0, 100]
    assert found.metrics()["balanced_ap"] == pytest.approx(100 / 3)
