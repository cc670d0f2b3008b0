import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch_geometric.data import TemporalData
from torch_geometric.nn import SAGEConv

from tests.continual.support import (
    DISTINCT,
    GRAPH,
    MODELS,
    DegreeModel,
    assert_same,
    briefly,  # noqa: F401
    everything,
    learn,
    nodes_of,
    quick,
    tgat,
    tgn,
    trains,
)
from tests.user_models import stock_tgat
from tgplug import ContinualClassifier, from_gnn
from tgplug.core import pack_model
from tgplug.errors import EventError, ModelError, SettingError
from tgplug.graph import Events, as_events
from tgplug.models import build_model

each_model = pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
each_strategy = pytest.mark.parametrize("strategy", DISTINCT)
EVERYONE = torch.arange(GRAPH.num_nodes)


@pytest.mark.parametrize(
    "names", [["b", "a"], [-1, 10**12], [7, "7"], [2**70, 2**70 + 1], ["nan", "None"]]
)
def test_any_labels_come_back_as_they_were_given(names, tmp_path):
    nodes = nodes_of(0)
    labels = [names[column] for column in GRAPH.y[nodes]]
    learner = ContinualClassifier(tgat())
    learner.learn_task(nodes, labels, GRAPH.task_events(0))
    learner.save(tmp_path)
    learner = ContinualClassifier.load(tmp_path, tgat())
    assert learner.predict(nodes).tolist() == labels
    assert [learner.classes[c] for c in learner.predict_proba(nodes).argmax(dim=1)] == labels
    assert set(learner.predict(nodes, among=names[:1])) == {names[0]}


@pytest.mark.parametrize(
    "labels",
    [
        [5, None, 9, None],
        np.array([5, np.nan, 9, np.nan]),
        torch.tensor([5, torch.nan, 9, torch.nan]),
        pd.Series([5, None, 9, None], dtype="Int64", index=[3, 2, 1, 0]),
    ],
)
def test_nodes_without_a_label_take_no_part(labels):
    with_gaps, without = ContinualClassifier(tgat()), ContinualClassifier(tgat())
    with_gaps.learn_task(EVERYONE < 4, labels)
    without.learn_task([0, 2], [5, 9])
    assert_same(everything(with_gaps), everything(without))


@each_strategy
@pytest.mark.parametrize("make", [tgat, tgn, DegreeModel])
def test_one_node_one_class_and_classes_that_come_back(make, strategy):
    batches = {"batch_size": 2} if trains(strategy) else {}
    learner = ContinualClassifier(make(), **quick(strategy), **batches)
    learner.learn_task([0], ["x"])
    assert learner.predict_proba([5]).tolist() == [[1]]
    learner.learn_task([20, 21, 22], ["a"] * 3, GRAPH.task_events(0), validation=([1], ["new"]))
    learner.learn_task([1, 40, 23], ["x", "c", "a"], GRAPH.task_events(1))
    assert learner.classes == ["x", "a", "c"]
    torch.testing.assert_close(learner.predict_proba(EVERYONE).sum(dim=1), torch.ones(120))
    assert learner.predict([]).shape == (0,) and learner.predict_proba([]).shape == (0, 3)


@each_model
def test_overlapping_tasks_are_replayed_in_time_order(make):
    learner, twin = ContinualClassifier(make()), make()
    for part in (1, 0):
        learner.observe(GRAPH.events[torch.arange(GRAPH.events.num_events) % 2 == part])
    twin.observe(GRAPH.events)
    torch.testing.assert_close(pack_model(learner.model)[1], pack_model(twin)[1], rtol=0, atol=0)


@each_model
def test_nodes_may_arrive_with_their_features(make):
    whole = learn(ContinualClassifier(make()), 0, 1)
    growing = learn(ContinualClassifier(make(GRAPH.x[:40])), 0)
    growing.learn_task(nodes_of(1), GRAPH.y[nodes_of(1)], GRAPH.task_events(1), x=GRAPH.x[40:80])
    growing.observe(GRAPH.task_events(2), x=GRAPH.x[80:])
    whole.observe(GRAPH.task_events(2))
    assert (growing.predict(EVERYONE) == whole.predict(EVERYONE)).all()


@pytest.mark.parametrize("sparse", [False, True])
def test_learned_ids_grow_and_need_no_features(sparse):
    gnn, link_pred, ids = stock_tgat(10, 0, sparse=sparse)
    learner = learn(ContinualClassifier(from_gnn(gnn, link_pred, x=ids), **quick("ewc")), 0, 1)
    assert ids.num_embeddings == 80 and learner.predict([200]).shape == (1,)


def test_lazy_layers(tmp_path):
    def make():
        return from_gnn(SAGEConv(-1, 8), x=GRAPH.x, call=lambda gnn, x, edges, *_: gnn(x, edges))

    learner = learn(ContinualClassifier(make(), **quick("nforgot")), 0, 1)
    learner.save(tmp_path)
    assert_same(everything(ContinualClassifier.load(tmp_path, make())), everything(learner))


def late_event(dst):
    return TemporalData(src=torch.tensor([0]), dst=torch.tensor([dst]), t=torch.tensor([5]))


@each_model
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"labels": [None, None]}, "no labelled node"),
        ({"nodes": [], "labels": []}, "no labelled node"),
        ({"labels": [1]}, "2 nodes"),
        ({"labels": [0.5, 1]}, "string or an integer"),
        ({"labels": [[1], [1, 2]]}, "one string or one integer"),
        ({"nodes": [40, 120]}, "Node 120 has no feature row"),
        ({"events": late_event(120)}, "Node 120 has no feature row"),
        ({"nodes": [40, -1]}, "start at 0"),
        ({"nodes": [True, True]}, "mask"),
        ({"x": torch.ones(1, 3)}, "3 features"),
        ({"x": torch.ones(1, 32), "events": late_event(120), "labels": [1]}, "2 nodes"),
        ({"validation": ([1, 2], [1])}, "2 nodes"),
        ({"validation": EVERYONE}, "pair"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(make, change, cause):
    learner = learn(ContinualClassifier(make(), strategy="vote"), 0)
    before = everything(learner)
    task = {"nodes": [40, 60], "labels": [2, 3], "events": GRAPH.task_events(1)}
    with pytest.raises(EventError, match=cause):
        learner.learn_task(**task | change)
    assert_same(everything(learner), before)


@each_model
def test_an_interrupted_task_changes_nothing(make):
    def interrupt(stage, done, total):
        raise KeyboardInterrupt

    learner = learn(ContinualClassifier(make(), **quick("nforgot")), 0)
    before = everything(learner)
    with pytest.raises(KeyboardInterrupt):
        learner.learn_task([40, 60], [2, 3], GRAPH.task_events(1), progress=interrupt)
    assert_same(everything(learner), before)
    unbroken = learn(ContinualClassifier(make(), **quick("nforgot")), 0, 1)
    assert_same(everything(learn(learner, 1)), everything(unbroken))


def test_a_task_that_diverges_changes_nothing():
    learner = ContinualClassifier(tgat(), strategy="finetune", lr=1e30)
    before = everything(learner)
    with pytest.raises(SettingError, match="diverged"):
        learn(learner, 0)
    assert_same(everything(learner), before)


@each_strategy
def test_the_callers_random_stream_modes_and_default_device_do_not_matter(strategy):
    first, second = (ContinualClassifier(tgn(), **quick(strategy)) for _ in range(2))
    stream = torch.get_rng_state()
    probabilities = learn(first, 0, 1).predict_proba(EVERYONE)
    assert torch.equal(torch.get_rng_state(), stream)
    assert all(part.training for part in first.model.modules())
    second.model.eval()
    # A tensor made without naming its device would land on `meta`, and fail.
    # In an older torch, so does Adam's own count of steps.
    default = torch.device("meta" if torch.__version__ >= "2.13" else "cpu")
    with torch.random.fork_rng(), torch.inference_mode(), default:
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16):
            learn(second, 0, 1)
        assert torch.equal(second.predict_proba(EVERYONE), probabilities)
    assert_same(everything(first), everything(second))


@each_strategy
def test_carries_on_from_the_cpu_on_a_gpu(strategy, device):
    learner = learn(ContinualClassifier(tgn(), **quick(strategy)), 0)
    on_cpu = learner.predict_proba(EVERYONE)
    learner.model.to(device)
    torch.testing.assert_close(learner.predict_proba(EVERYONE).cpu(), on_cpu, rtol=0, atol=1e-3)
    assert learn(learner, 1).predict_proba(EVERYONE).device.type == device.type


def test_bad_settings_and_models():
    for settings, cause in [
        ({"strategy": "magic"}, "'nforgot'"),
        ({"alpha": 1}, "no setting `alpha`"),
        ({"ridge": 0}, "ridge"),
        ({"strategy": "nforgot", "beta": -1}, "beta"),
        ({"strategy": "nforgot", "estimator": "cubic"}, "estimator"),
        ({"strategy": "rebalanced", "hops": 0.5}, "hops"),
        ({"strategy": "otgnet", "bottleneck": "no"}, "bottleneck"),
        ({"strategy": "joint", "loss_over": "all"}, "loss_over"),
    ]:
        with pytest.raises(SettingError, match=cause):
            ContinualClassifier(tgat(), **settings)
    with pytest.raises(ModelError, match="from_gnn"):
        ContinualClassifier(nn.Linear(1, 1))
    with pytest.raises(ModelError, match="learn_task"):
        ContinualClassifier(tgat()).predict([0])
    with pytest.raises(ModelError, match="embed"):
        ContinualClassifier(build_model("edgebank", GRAPH.events)).learn_task([0], [0])
    with pytest.raises(EventError, match="among"):
        learn(ContinualClassifier(tgat()), 0).predict([0], among=[9])
    used = DegreeModel()
    used.observe(GRAPH.events)
    with pytest.raises(ModelError, match="cannot replay"):
        ContinualClassifier(used)


def test_events_that_were_observed_before_are_refused():
    learner = learn(ContinualClassifier(tgat()), 0)
    before, nodes = everything(learner), nodes_of(1)
    for events, message in (
        (GRAPH.task_events(0), r"already observed (\d+) of these \1 events"),
        (GRAPH.task_events(0)[:5], "already observed 5 of these 5"),
        (GRAPH.events, f"already observed {len(GRAPH.task_events(0))} of these"),
        (
            Events.cat([as_events(GRAPH.task_events(n)[:5]) for n in (0, 1)]).to_pyg(),
            "5 of these 10",
        ),
    ):
        with pytest.raises(EventError, match=message):
            learner.learn_task(nodes, GRAPH.y[nodes], events)
        with pytest.raises(EventError, match=message):
            learner.observe(events)
    assert_same(everything(learner), before)
