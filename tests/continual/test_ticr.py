import copy
import math

import pytest
import torch
from torch import nn

from tests.continual.support import DIM, GRAPH, MODELS, DegreeModel, nodes_of, tgat, tgn
from tgplug import TICRRegularizer
from tgplug.continual import boundary_loss, connectivity_loss
from tgplug.core import with_history
from tgplug.errors import EventError, ModelError, SettingError

each_model = pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)


def linear_head(classes):
    with torch.random.fork_rng():
        torch.manual_seed(classes)
        return nn.Linear(DIM, classes)


def second_task(make, **settings):
    """A model, its head and TICR, after the first task and with the second's events observed."""
    model, head = make().eval(), linear_head(6)
    ticr = TICRRegularizer(model, head, **settings)
    model.observe(GRAPH.task_events(0))
    ticr.end_task(nodes_of(0), GRAPH.y[nodes_of(0)])
    for observer in (model, ticr):
        observer.observe(GRAPH.task_events(1))
    return model, head, ticr


def penalty(model, head, ticr, nodes=None, t=None):
    nodes = nodes_of(1) if nodes is None else nodes
    z = with_history(model).embed(nodes, t)
    return ticr(nodes, z, head(z), GRAPH.y[nodes], t)


@torch.no_grad()
def drift(model):
    for weight in model.parameters():
        weight += 0.05 * weight.requires_grad * torch.arange(weight.numel()).cos().view_as(weight)


def test_boundary_loss_by_hand():
    # At τ = 2 the teacher says (1/4, 3/4) and the student (2/3, 1/3); its third class is new.
    teacher = torch.tensor([[0, 2 * math.log(3)]], requires_grad=True)
    student = torch.tensor([[2 * math.log(2), 0, 50]], requires_grad=True)
    loss = boundary_loss(student, teacher)
    assert loss.item() == pytest.approx(-math.log(2 / 3) / 4 - 3 * math.log(1 / 3) / 4)
    loss.backward()
    torch.testing.assert_close(student.grad, torch.tensor([[5 / 24, -5 / 24, 0]]))
    assert teacher.grad is None


def test_connectivity_loss_by_hand():
    prototypes = torch.tensor([[0.0, 0], [6, 0]])
    # Class 7's mean moves from (0, 0) to (3, 4), and class 2's from (6, 8) to (6, 0).
    z = torch.tensor([[2.0, 4], [4, 4], [6, 0], [99, 99]])
    teacher_z = torch.tensor([[1.0, 1], [-1, -1], [6, 8], [0, 0]])
    loss = connectivity_loss(z, teacher_z, torch.tensor([7, 7, 2, -1]), prototypes)
    assert float(loss) == pytest.approx(math.hypot(5 - 0, 5 - 6, 6 - 10, 0 - 8))


def test_connectivity_has_a_finite_gradient_where_distances_are_zero():
    z = torch.eye(2, requires_grad=True)
    connectivity_loss(z, z, torch.arange(2), torch.eye(2)).backward()
    assert not z.grad.any()


@each_model
def test_zero_on_the_first_task(make):
    model, head = make(), linear_head(6)
    ticr = TICRRegularizer(model, head)
    ticr.observe(GRAPH.task_events(0))
    loss = penalty(model, head, ticr)
    loss.backward()
    assert loss == 0


@pytest.mark.parametrize("make", [tgat, tgn, DegreeModel])
def test_equals_both_terms_against_a_twin_that_never_trained(make):
    model, head, ticr = second_task(make, connectivity=0.5, temperature=3)
    twin, old, new = with_history(make().eval()), nodes_of(0), nodes_of(1)
    twin.observe(GRAPH.task_events(0))
    prototypes = torch.stack([twin.embed(old[GRAPH.y[old] == c]).mean(dim=0) for c in (0, 1)])
    torch.testing.assert_close(ticr.prototypes, prototypes)
    drift(model)
    for observer in (model, ticr):
        observer.observe(GRAPH.task_events(2))
    for task in (1, 2):
        twin.observe(GRAPH.task_events(task))
    ticr.train()
    z, teacher_z = with_history(model).embed(new), twin.embed(new)
    boundaries = boundary_loss(head(z), head(teacher_z)[:, :2], temperature=3)
    distances = connectivity_loss(z, teacher_z, GRAPH.y[new], prototypes)
    assert distances > 0.01
    torch.testing.assert_close(penalty(model, head, ticr), boundaries + 0.5 * distances)


@each_model
def test_each_term_alone_changes_the_encoders_weights(make):
    gradients = []
    for connectivity in (0, 1):
        model, head, ticr = second_task(make, connectivity=connectivity)
        drift(model)
        penalty(model, head, ticr).backward()
        reached = [w.grad.flatten() for w in model.gnn.parameters() if w.grad is not None]
        gradients.append(torch.cat(reached))
        assert not list(ticr.parameters())
    boundaries, both = gradients
    assert boundaries.norm() > 1e-3 and (both - boundaries).norm() > 1e-3


@each_model
def test_the_teacher_embeds_a_node_once_between_events(make):
    model, head, ticr = second_task(make)
    drift(model)
    calls = []
    ticr._teacher.model.gnn.register_forward_hook(lambda *_: calls.append(1))
    penalty(model, head, ticr, nodes_of(1)[5:20])
    first = penalty(model, head, ticr)
    assert penalty(model, head, ticr) == first and len(calls) == 2
    torch.testing.assert_close(penalty(model, head, ticr, t=model.last_time + 1), first)
    marks = model.snapshot(), ticr.snapshot()
    for observer in (model, ticr):
        observer.observe(GRAPH.task_events(2))
    later = penalty(model, head, ticr)
    torch.testing.assert_close(penalty(model, head, ticr, t=model.last_time + 1), later)
    model.restore(marks[0])
    ticr.restore(marks[1])
    torch.testing.assert_close(penalty(model, head, ticr), first)


@each_model
def test_a_teacher_left_behind_is_refused_and_a_replay_mends_it(make):
    model, head, ticr = second_task(make)
    model.observe(GRAPH.task_events(2))
    with pytest.raises(ModelError, match=r"ticr\.observe"):
        penalty(model, head, ticr)
    for observer in (model, ticr):
        observer.reset()
        observer.observe(GRAPH.events)
    assert penalty(model, head, ticr).isfinite()


@each_model
def test_the_teacher_gets_the_features_of_new_nodes(make):
    model, head = make(GRAPH.x[:40]).eval(), linear_head(6)
    ticr = TICRRegularizer(model, head)
    model.observe(GRAPH.task_events(0))
    ticr.end_task(nodes_of(0), GRAPH.y[nodes_of(0)])
    model.grow(80, GRAPH.x[40:80])
    for observer in (model, ticr):
        observer.observe(GRAPH.task_events(1))
    torch.testing.assert_close(ticr._teacher(nodes_of(1), None)[0], model.embed(nodes_of(1)))


@each_model
def test_state_dict_round_trip_with_a_head_that_has_grown(make):
    model, head, ticr = second_task(make)
    ticr.end_task(nodes_of(1), GRAPH.y[nodes_of(1)], head=linear_head(4))
    drift(model)
    fresh = TICRRegularizer(model, head)
    nn.ModuleList([fresh]).load_state_dict(copy.deepcopy(nn.ModuleList([ticr]).state_dict()))
    assert penalty(model, head, fresh, nodes_of(2)) == penalty(model, head, ticr, nodes_of(2))
    fresh.load_state_dict(TICRRegularizer(model, head).state_dict())
    assert penalty(model, head, fresh) == 0


@each_model
def test_to_takes_the_teacher_along(make, to):
    parts = second_task(make)
    drift(parts[0])
    before = penalty(*parts).item()
    assert penalty(*(part.to(to) for part in parts)).item() == pytest.approx(before, rel=1e-3)


def test_under_autocast_and_after_it():
    parts = second_task(tgn)
    drift(parts[0])
    with torch.autocast("cpu", torch.bfloat16):
        inside = penalty(*parts)
    assert inside.dtype == torch.float32
    assert inside.item() == pytest.approx(penalty(*parts).item(), rel=0.05)


def test_a_class_that_comes_back_updates_its_prototype():
    model, head, ticr = second_task(tgat)
    before, node = ticr.prototypes.clone(), nodes_of(0)[:1]
    ticr.end_task(node.repeat(2), torch.tensor([0, -1]))
    torch.testing.assert_close(ticr.prototypes[0], (16 * before[0] + model.embed(node)[0]) / 17)
    torch.testing.assert_close(ticr.prototypes[1], before[1])
    assert penalty(model, head, ticr, node).isfinite()


def test_bad_input_changes_nothing():
    model, head, ticr = second_task(tgat)
    before, nodes = copy.deepcopy(ticr.state_dict()), nodes_of(1)
    for labels, cause in [
        (GRAPH.y[:3], "32 nodes"),
        (torch.full((32,), -1), "no labelled node"),
        (torch.full((32,), 6), "6 columns"),
        (torch.ones(32), "class numbers"),
    ]:
        with pytest.raises(EventError, match=cause):
            ticr.end_task(nodes, labels)
    torch.testing.assert_close(ticr.state_dict(), before)
    with pytest.raises(EventError, match="2 old classes"):
        penalty(model, linear_head(1), ticr)
    with pytest.raises(SettingError, match="temperature"):
        TICRRegularizer(model, head, temperature=0)
    with pytest.raises(ModelError, match="ModuleDict"):
        TICRRegularizer((head, head), head)


def test_labels_and_heads_that_do_not_fit_are_named():
    model, head, ticr = second_task(tgat)
    nodes = nodes_of(1)
    z = model.embed(nodes)
    with pytest.raises(EventError, match="class 6, but logits has 6 columns"):
        ticr(nodes, z, head(z), torch.full_like(nodes, 6))
    with pytest.raises(ModelError, match=f"embeddings, which are {DIM} wide"):
        ticr.end_task(nodes, GRAPH.y[nodes], head=nn.Linear(DIM + 1, 6))
