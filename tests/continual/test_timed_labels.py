import pytest
import torch
from torch_geometric.data import TemporalData

from tests.continual.graphs import learner_for, planted
from tests.continual.support import DISTINCT, assert_same, everything, few_inner_steps, quick
from tgplug import ContinualClassifier
from tgplug.continual.labels import KnownLabels
from tgplug.errors import EventError, LateEventError

pytestmark = pytest.mark.filterwarnings("ignore::tgplug.continual.WeakClassifierWarning")


def moods(size=400):
    """Each user's state, just after each of their events, is the sign of that event's feature."""
    random = torch.Generator().manual_seed(0)
    src, dst = torch.randint(10, (2, size), generator=random)
    msg, t = torch.randn(size, 1, generator=random), 10**18 + 2 * torch.arange(size)
    return TemporalData(src=src, dst=10 + dst, t=t, msg=msg), (msg[:, 0] > 0).long()


def test_a_label_holds_from_its_time_until_the_next():
    known = KnownLabels(*torch.tensor([[5, 5, 7], [1, 0, 2], [20, 10, 20]]))
    nodes, t = torch.tensor([[5, 5, 5, 5, 6, 7], [9, 10, 20, 21, 30, 20]])
    assert known.at(nodes, known.moment(t, inclusive=True)).tolist() == [-1, 0, 1, 1, -1, 2]
    assert known.at(nodes, known.moment(t, inclusive=False)).tolist() == [-1, -1, 0, 1, -1, -1]


@pytest.mark.parametrize("model", ["tgat", "tgn"])
@few_inner_steps(40)
def test_states_are_predicted_from_what_came_before(model, tmp_path):
    events, y = moods()
    learner = learner_for(events, model=model)
    learner.learn_task(events.src[:300], y[:300], events[:350], t=events.t[:300] + 1)
    learner.save(tmp_path)
    learner = ContinualClassifier.load(tmp_path, learner_for(events, model=model).model)
    nodes, t = events.src[300:350], events.t[300:350] + 1
    assert (learner.predict(nodes, t=t) == y[300:350].numpy()).mean() > 0.9
    assert (learner.predict(nodes, t=t - 1) == y[300:350].numpy()).mean() < 0.75
    before = learner.predict_proba(nodes, t=t)
    learner.observe(events[350:])
    torch.testing.assert_close(learner.predict_proba(nodes, t=t), before)


@pytest.mark.parametrize("strategy", DISTINCT)
@few_inner_steps()
def test_every_strategy_takes_times_and_uses_no_later_event(strategy):
    events, y = moods(60)
    found = []
    for seen in (50, 60):
        learner = learner_for(events, torch.eye(20), **quick(strategy))
        learner.observe(events[:seen])
        for train, val in ((slice(15), slice(15, 20)), (slice(20, 40), slice(40, 45))):
            validation = events.src[val], y[val], events.t[val]
            learner.learn_task(
                events.src[train], y[train], t=events.t[train], validation=validation
            )
        found.append(learner.predict_proba(range(10), t=events.t[48]))
    torch.testing.assert_close(*found)


def test_a_memory_cannot_be_trained_on_the_past():
    events, y = moods(20)
    with pytest.raises(LateEventError, match="cannot look back"):
        learner_for(events, model="tgn", strategy="finetune").learn_task(
            events.src, y, events, t=events.t
        )


@pytest.mark.parametrize("strategy", ["evidence", "analytic", "joint"])
def test_two_labels_at_once_are_refused_by_node(strategy):
    learner = learner_for(planted(8)[0], **quick(strategy))
    with pytest.raises(EventError, match="Node 3 has both the labels 'a' and 'b'"):
        learner.learn_task([1, 3, 3], ["a", "a", "b"])
    with pytest.raises(EventError, match=r"Node 3 .* at one time"):
        learner.learn_task([3, 3, 3], ["a", "a", "b"], t=[1, 2, 2])
    learner.learn_task([1, 3, 3], ["a", "b", "b"])
    assert learner.classes == ["a", "b"]


def test_a_kept_label_changes_only_if_asked():
    events, _ = planted(8)
    learner = learner_for(events, strategy="vote")
    learner.learn_task([0, 1], ["a", "b"], events)
    before = everything(learner)
    with pytest.raises(EventError, match=r"Node 0 .* relabel=True"):
        learner.learn_task([0], ["c"])
    with pytest.raises(EventError, match="Give all a time"):
        learner.learn_task([2], ["c"], t=[5])
    assert_same(everything(learner), before)
    learner.learn_task([0], ["c"], relabel=True)
    assert learner.predict([4, 5]).tolist() == ["c", "b"]
