import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from tests.continual.support import GRAPH, MODELS, nodes_of
from tgplug import ContinualClassifier
from tgplug.continual import Analytic
from tgplug.continual.strategies.analytic import RunningSums


def rows_and_labels(sizes=(30, 5, 1)):
    y = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    noise = torch.randn(len(y), 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return (noise + y[:, None]) * torch.tensor([1, 10, 0.01, 1]) + 3, y


def reference(x, y, ridge):
    """scikit-learn's ridge regression on standardised features, as a function."""
    x = x.numpy()
    fitted = Ridge(alpha=ridge * len(x)).fit(x / x.std(axis=0), np.eye(int(y.max()) + 1)[y])
    return lambda rows: torch.from_numpy(fitted.predict(rows.numpy() / x.std(axis=0)))


def test_sums_give_ridge_regression():
    x, y = rows_and_labels()
    sums = RunningSums.of(x[:20], y[:20], 1).plus(RunningSums.of(x[20:], y[20:], 3))
    weight, bias = sums.solve(0.3, balance=False)
    torch.testing.assert_close(x @ weight + bias, reference(x, y, 0.3)(x))


def test_balance_is_ridge_regression_on_equal_classes_with_the_pooled_scatter():
    x, y = rows_and_labels()
    means = torch.stack([x[y == c].mean(dim=0) for c in range(3)])
    equal = torch.cat([x - means[y] + mean for mean in means])
    expected = reference(equal, torch.arange(3).repeat_interleave(len(x)), 0.3)
    weight, bias = RunningSums.of(x, y, 3).solve(0.3, balance=True)
    torch.testing.assert_close(x @ weight + bias, expected(x))


def test_constant_features_get_no_weight():
    x, y = rows_and_labels()
    x[:, 0], x[:, 1] = 0, 0.1
    weight, _ = RunningSums.of(x, y, 3).solve(0.3, balance=True)
    assert not weight[:2].any() and weight[2:].all()


def test_sums_follow_an_affine_drift_that_some_rows_show():
    x, y = rows_and_labels()
    moved = x @ x[:4] + x[5]
    drifted = RunningSums.of(x, y, 3).drifted(x[:12], moved[:12], ridge=1e-12)
    torch.testing.assert_close(drifted, RunningSums.of(moved, y, 3))


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("balance", [False, True])
def test_analytic_equals_joint_ridge_regression_in_any_task_order(make, balance):
    model, everyone = make().eval(), torch.arange(GRAPH.num_nodes)
    model.observe(GRAPH.events)
    train = torch.cat([nodes_of(task) for task in range(3)])
    # Tasks of different sizes, which cut through classes. The classes are equal in the end.
    tasks = train.split([10, 50, 36])
    with torch.no_grad():
        x = Analytic().features(model, {}, model.embed, everyone, None)
    expected = reference(x[train], GRAPH.y[train], 0.5)(x)
    for order in (tasks, tasks[::-1], (*tasks[1:], tasks[0])):
        learner = ContinualClassifier(model, strategy="analytic", ridge=0.5, balance=balance)
        for nodes in order:
            learner.learn_task(nodes, GRAPH.y[nodes])
        scores = learner.logits(everyone) / learner._state["head/sharpness"]
        torch.testing.assert_close(scores, expected[:, learner.classes], rtol=0, atol=1e-5)


def test_what_analytic_stores_does_not_grow_with_the_nodes():
    learner = ContinualClassifier(MODELS["tgat"](), strategy="analytic", hops=1)
    for nodes in (nodes_of(0)[::8], nodes_of(0)):
        learner.learn_task(nodes, GRAPH.y[nodes])
        width = 2 * 32 + 8
        assert learner.stored_bytes == 8 * (2 + 2 * width + width * width)
