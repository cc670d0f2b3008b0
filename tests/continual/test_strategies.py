from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.continual.support import (
    GRAPH,
    MODELS,
    briefly,  # noqa: F401
    learn,
    nodes_of,
    quick,
    tgat,
)
from tgplug import ContinualClassifier, LTDOLoss, TICRRegularizer
from tgplug._common import silent
from tgplug.continual.strategies import finetune, nforgot
from tgplug.continual.strategies.finetune import Batch, Head
from tgplug.continual.strategy import Task
from tgplug.datasets import synthetic_open_graph
from tgplug.evaluation import evaluate_continual
from tgplug.models import build_model


def start_second_task(learner):
    learner.observe(GRAPH.task_events(1))
    nodes = nodes_of(1)
    task = Task(nodes, GRAPH.y[nodes], nodes[:0], nodes[:0], 2, 4, silent)
    student = learner._strategy.student(learner.model, learner._state, task).eval()
    return student, task, learner._strategy.penalties(student, learner._state, task)


def whole_batch(student, task):
    layers = student.model.layers(task.nodes)
    return Batch(torch.arange(len(task.y)), task.nodes, task.y, layers, student.head(layers[-1]))


def encoder_after_two_tasks(strategy, **settings):
    learner = learn(ContinualClassifier(tgat(), **quick(strategy), lr=0.01, **settings), 0, 1)
    return torch.cat([weight.flatten() for weight in learner.model.gnn.parameters()])


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_nforgot_adds_what_the_two_modules_give(make):
    settings = {"alpha": 2, "beta": 3, "connectivity": 0.5, "estimator": "quadratic"}
    learner = learn(ContinualClassifier(make().eval(), **quick("nforgot"), **settings), 0)
    ticr = TICRRegularizer(learner.model, Head(learner._state), connectivity=0.5)
    ltdo = LTDOLoss(learner.model, estimator="quadratic")
    ticr.end_task(nodes_of(0), GRAPH.y[nodes_of(0)])
    ltdo.end_task(nodes_of(0))
    ticr.observe(GRAPH.task_events(1))
    student, task, penalties = start_second_task(learner)
    with torch.no_grad():
        for weight in student.trainable().values():
            weight *= 1.2
    batch = whole_batch(student, task)
    expected = [
        2 * ticr(batch.nodes, batch.layers[-1], batch.logits, batch.y),
        3 * ltdo(batch.nodes, batch.layers),
    ]
    torch.testing.assert_close([penalty(batch) for penalty in penalties], expected)


def test_each_module_changes_the_encoder_and_without_both_it_is_finetuning():

    nforgot = partial(encoder_after_two_tasks, "nforgot")
    plain = encoder_after_two_tasks("finetune", loss_over="task")
    assert torch.equal(nforgot(alpha=0, beta=0), plain)
    boundaries = nforgot(alpha=1, beta=0, connectivity=0)
    for changed, base in [
        (boundaries, plain),
        (nforgot(alpha=1, beta=0, connectivity=1), boundaries),
        (nforgot(alpha=0, beta=1), plain),
    ]:
        assert (changed - base).abs().max() > 1e-3
    assert torch.equal(encoder_after_two_tasks("lwf", alpha=1), boundaries)


def test_ewc_penalty_by_hand():
    learner = learn(ContinualClassifier(tgat(), **quick("ewc"), strength=6), 0)
    student, _, (stiffness,) = start_second_task(learner)
    assert stiffness(None) == 0
    with torch.no_grad():
        student.head.weights["class_bias"] += 2
    # The two new classes' biases move freely.
    expected = 6 / 2 * 2**2 * learner._state["fisher/head.weights.class_bias"].sum()
    torch.testing.assert_close(stiffness(None), expected)


def test_ewc_estimates_the_fisher_diagonal(monkeypatch):
    monkeypatch.setattr(nforgot, "FISHER_BATCHES", 200)
    learner = ContinualClassifier(tgat(), strategy="ewc", epochs=0)
    nodes = nodes_of(0).repeat(100)
    learner.learn_task(nodes, GRAPH.y[nodes])
    p = learner.predict_proba(nodes)
    found = learner._state["fisher/head.weights.class_bias"]
    torch.testing.assert_close(found, (p * (1 - p)).mean(dim=0), rtol=0.3, atol=0)


def test_er_gnn_keeps_and_replays_the_nodes_nearest_each_class_mean():
    settings = {"per_class": 3, "strength": 2}
    learner = learn(ContinualClassifier(tgat().eval(), **quick("er-gnn"), **settings), 0)
    expected = []
    for label in (0, 1):
        nodes = nodes_of(0)[GRAPH.y[nodes_of(0)] == label]
        z = learner.model.embed(nodes)
        expected += nodes[(z - z.mean(dim=0)).norm(dim=1).argsort()[:3]].tolist()
    assert learner._state["kept/nodes"].tolist() == expected
    student, _, (replay,) = start_second_task(learner)
    loss = cross_entropy(student(torch.tensor(expected)), GRAPH.y[expected])
    torch.testing.assert_close(replay(None), 2 * loss)


def test_twp_is_ewc_plus_two_terms_that_each_count():
    twp = partial(encoder_after_two_tasks, "twp")
    plain = encoder_after_two_tasks("ewc")
    assert torch.equal(twp(topology=0, sparsity=0), plain)
    for changed in (twp(topology=100, sparsity=0), twp(topology=0, sparsity=0.1)):
        assert (changed - plain).abs().max() > 1e-3


def test_otgnet_keeps_closed_and_open_triads_of_each_class_and_trains_on_them():
    state = learn(ContinualClassifier(tgat(), **quick("otgnet"), per_class=2), 0)._state
    links = set(
        zip(GRAPH.task_events(0).src.tolist(), GRAPH.task_events(0).dst.tolist(), strict=True)
    )
    ends, closed = state["triads/ends"], state["triads/closed"].tolist()
    assert closed == [True, True, False, False] * 2
    assert closed == [(p, q) in links or (q, p) in links for p, q in ends.tolist()]
    assert GRAPH.y[ends].tolist() == [[0, 0]] * 4 + [[1, 1]] * 4
    assert (
        torch.isin(ends, state["kept/nodes"]).all()
        and (GRAPH.split[state["kept/nodes"]] == 0).all()
    )
    with_loss, without = (encoder_after_two_tasks("otgnet", closure=weight) for weight in (1, 0))
    assert (with_loss - without).abs().max() > 1e-3


@pytest.mark.parametrize(("loss_over", "moves"), [("task", False), ("seen", True)])
def test_the_loss_reaches_old_classes_only_if_asked(loss_over, moves):
    learner = learn(ContinualClassifier(tgat(), **quick("finetune"), loss_over=loss_over), 0)
    before = learner._state["head/class_weight"]
    assert torch.equal(learn(learner, 1)._state["head/class_weight"][:2], before) != moves


def test_early_stopping_returns_to_the_best_epoch(monkeypatch):
    losses, seen = iter([3.0, 1.0, 2.0, 2.0, 0.0]), []

    def scripted(student, task):
        seen.append(student.head.weights["class_bias"].detach().clone())
        return next(losses)

    monkeypatch.setattr(finetune, "_validation_loss", scripted)
    learner = learn(ContinualClassifier(tgat(), strategy="finetune", epochs=9, patience=2), 0)
    assert len(seen) == 4 and torch.equal(learner._state["head/class_bias"], seen[1])


def test_finetuning_forgets_and_the_rest_do_not():
    graph = synthetic_open_graph(num_tasks=3, classes_per_task=2, nodes_per_class=60)

    def ap(strategy, **settings):
        model = build_model("tgat", graph.events, x=graph.x, dim=16)
        learner = ContinualClassifier(model, strategy=strategy, **settings)
        return evaluate_continual(learner, graph).metrics()["ap"]

    fast = {"lr": 0.01, "epochs": 6, "batch_size": 48}
    assert ap("finetune", loss_over="seen", **fast) < 45
    assert (
        min(ap("analytic"), *(ap(name, **fast) for name in ("joint", "er-gnn", "rebalanced"))) > 75
    )
