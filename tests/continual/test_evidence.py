import warnings

import pytest
import torch
from torch_geometric.data import TemporalData

from tests.continual.graphs import accuracy, learner_for, planted
from tests.continual.support import few_inner_steps
from tgplug.continual import WeakClassifierWarning
from tgplug.continual.labels import KnownLabels
from tgplug.continual.strategies.evidence import expert_scores, fit_expert
from tgplug.continual.votes import Neighborhood, VoteCounter

pytestmark = pytest.mark.filterwarnings("ignore::tgplug.continual.WeakClassifierWarning")
TRAIN, TEST = torch.arange(300), torch.arange(300, 400)


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def history_of(events):
    learner = learner_for(events)
    learner.observe(events)
    return learner.model.history


@pytest.mark.parametrize("step", [0, 1], ids=["like links to like", "unlike"])
@few_inner_steps(40)
def test_it_learns_from_labels_alone_and_forgets_nothing(step):
    events, y = planted(step=step)
    learner = learner_for(events)
    learner.observe(events)
    for classes in (y[TRAIN] < 2, y[TRAIN] >= 2):
        report = learner.learn_task(TRAIN[classes], y[TRAIN][classes])
    assert accuracy(learner, TEST, y) > 0.95
    assert report.held_out and report.accuracy > 0.95 > 0.4 > report.majority


def test_the_vote_is_the_mean_one_hop_away_plus_the_mean_two_hops_away():
    events, _ = planted(40, degree=2)
    y = (noise(40) > 0).long()
    learner = learner_for(events, strategy="vote")
    learner.learn_task(range(30), y[:30], events)
    step = torch.zeros(40, 40).index_put((events.src, events.dst), torch.tensor(1.0), True)
    step = (step + step.T) / (step + step.T).sum(dim=1, keepdim=True)
    step.fill_diagonal_(0)
    votes = ((step + step @ step)[:, :30] @ torch.eye(2)[y[:30]])[30:]
    loops = torch.isin(torch.arange(40), events.src[events.src == events.dst]).float()
    clean = (step @ loops)[30:] == 0
    expected = votes / votes.sum(dim=1, keepdim=True)
    found = learner.predict_proba(range(30, 40))
    assert clean.any()
    torch.testing.assert_close(found[clean], expected[clean], atol=1e-4, rtol=0)


@pytest.mark.parametrize("t", [None, torch.full((12,), 30)])
def test_no_way_of_counting_shows_a_node_its_own_label(t):
    events, y = planted(12, degree=4)  # Dense, with repeats and loops, so walks come back.
    history, nodes = history_of(events), torch.arange(12)

    def tallies(labels):
        around = Neighborhood(history, nodes, t, hops=4, width=8)
        ways = VoteCounter(around, KnownLabels(nodes, labels, t), 4).all_tallies()
        return torch.stack([tally.mass for tally in ways.values()], dim=1)

    for node in nodes:
        changed = tallies(torch.where(nodes == node, (y + 1) % 4, y))
        assert torch.equal(changed[node], tallies(y)[node]) and not torch.equal(changed, tallies(y))


def test_the_order_of_simultaneous_events_changes_no_vote(monkeypatch):
    """Tasks bring their events one after another, so that order would tell a node's task."""
    monkeypatch.setattr("tgplug.continual.votes.NEARBY_EVENTS", 16)  # So that none is cut off.
    events, y = planted(40, degree=2, step=1)
    events.t, nodes, found = events.t // 30, torch.arange(40), []
    for order in (torch.arange(80), (events.t * 4 + y[events.dst]).argsort()):
        around = Neighborhood(history_of(events[order]), nodes, None, hops=2, width=64)
        ways = VoteCounter(around, KnownLabels(nodes, y), 4).all_tallies()
        found.append({name: tally.mass for name, tally in ways.items()})
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("strategy", ["evidence", "joint"])
def test_random_labels_cannot_be_read_back_from_the_graph(strategy):
    events, _ = planted()
    y = (noise(400) > 0).long()
    learner = learner_for(events, torch.zeros(400, 1), strategy=strategy)
    report = learner.learn_task(range(400), y, events)
    assert accuracy(learner, torch.arange(400), y) < 0.7 and report.accuracy < 0.7


@pytest.mark.parametrize("strategy", ["evidence", "vote"])
@few_inner_steps()
def test_validation_labels_change_no_prediction(strategy):
    events, y = planted(80)
    found = []
    for validation in (None, (range(60, 80), y[60:]), (range(60, 80), 3 - y[60:])):
        learner = learner_for(events, strategy=strategy)
        learner.learn_task(range(60), y[:60], events, validation=validation)
        found.append(learner.predict_proba(range(80)))
    assert torch.equal(found[0], found[1]) and torch.equal(found[0], found[2])


def test_an_experts_score_of_a_row_does_not_depend_on_that_rows_label():
    x, y = noise(30, 40), torch.arange(30) % 3
    state, scores = fit_expert(x, y, 3, ridge=0.1, scored=30)
    _, changed = fit_expert(x, y.index_fill(0, torch.tensor(0), 2), 3, ridge=0.1, scored=30)
    torch.testing.assert_close(changed[0], scores[0], atol=1e-4, rtol=0)
    assert (expert_scores(state, x).argmax(dim=1) == y).all() > (scores.argmax(dim=1) == y).all()


def test_a_hub_costs_no_more_than_the_budget_and_the_batch_changes_nothing():
    leaves = torch.arange(1, 5001)
    history = history_of(TemporalData(src=leaves, dst=leaves * 0, t=leaves))
    around = Neighborhood(history, torch.tensor([0, 7]), None, hops=3, width=16)
    assert [len(walks.node) for walks in around.hops[1:3]] == [16 + 1, 64]
    alone = Neighborhood(history, torch.tensor([7]), None, hops=3, width=16)
    assert torch.equal(alone.hops[2].node, around.hops[2].node)


@few_inner_steps(40)
def test_balance_is_a_choice_and_a_cap_on_labels_spares_rare_classes(monkeypatch):
    monkeypatch.setattr("tgplug.continual.strategies.evidence.FITTED_LABELS", 150)
    events, _ = planted()
    y = (torch.arange(400) % 10 == 0).long()
    x = y.unsqueeze(1) + noise(400, 1)
    rare = []
    for balance in (False, True):
        learner = learner_for(events, x, balance=balance, hops=0, encoder=False)
        learner.learn_task(range(400), y)
        rare.append(learner.predict_proba(range(400))[:, 1].mean())
    assert rare[0] == pytest.approx(0.1, abs=0.04) and rare[1] > 0.3


@few_inner_steps(40)
def test_every_setting_may_be_changed():
    events, y = planted(80)
    learner = learner_for(events, ridge=0.3, hops=1, num_neighbors=5, encoder=False, balance=True)
    learner.learn_task(range(60), y[:60], events)
    assert accuracy(learner, torch.arange(60, 80), y) > 0.9


@pytest.mark.parametrize("strategy", ["evidence", "analytic"])
@few_inner_steps(40)
def test_wide_features_are_projected_down(strategy):
    events, y = planted(120)
    x = noise(120, 4096) + noise(124, 4096)[120 + y] / 2
    learner = learner_for(events, x, strategy=strategy, hops=0)
    learner.learn_task(range(100), y[:100])
    assert accuracy(learner, torch.arange(100, 120), y) > 0.9 and learner.stored_bytes < 10**7


@pytest.mark.parametrize(
    ("settings", "option"),
    [
        ({"strategy": "joint", "lr": 0.01, "epochs": 4}, "votes"),
        ({"strategy": "analytic"}, "structure"),
    ],
)
def test_other_strategies_turn_to_the_graph_when_there_are_no_features(
    settings, option, monkeypatch
):
    monkeypatch.setattr("tgplug.continual.strategies.analytic.SKETCH_COLUMNS", 256)
    events, y = planted()
    found = []
    for chosen in (None, False):
        learner = learner_for(events, noise(400, 8), **settings, **{option: chosen})
        learner.learn_task(TRAIN, y[TRAIN], events)
        found.append(accuracy(learner, TEST, y))
    assert found[0] > 0.95 and found[1] < 0.85


@few_inner_steps(40)
def test_a_task_that_loses_to_a_rule_warns():
    events, y = planted(80)
    task = range(60), y[:60], events
    with pytest.warns(WeakClassifierWarning, match="a vote of the neighbours gets 100.0%"):
        weak = learner_for(events, strategy="finetune", epochs=0, votes=False)
        report = weak.learn_task(*task, validation=(range(60, 80), y[60:]))
    assert (report.scored, report.held_out, report.majority, report.vote) == (20, True, 0.25, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        learner_for(events).learn_task(*task)
