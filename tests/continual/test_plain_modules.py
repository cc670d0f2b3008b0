import copy

import pytest
import torch
from torch import nn
from torch_geometric.nn import GraphSAGE

from tests.continual.support import GRAPH, nodes_of
from tests.user_models import stock_tgn
from tgplug import LTDOLoss, TICRRegularizer
from tgplug.continual import boundary_loss, connectivity_loss, quadratic_mmd
from tgplug.errors import EventError, ModelError, SettingError

OLD, NEW = nodes_of(0), nodes_of(1)


def on(nodes, device="cpu"):
    x, edge_index = GRAPH.x.to(device), GRAPH.events.edge_index.to(device)
    return lambda encoder: encoder(x, edge_index)[nodes]


def after_a_task():
    torch.manual_seed(0)
    encoder, head = GraphSAGE(32, 8, 2, norm="batch_norm"), nn.Linear(8, 4)
    ticr, twin = TICRRegularizer(encoder, head, connectivity=0.5), copy.deepcopy(encoder).eval()
    assert penalty(encoder.eval(), head, ticr) == 0
    ticr.end_task(on(OLD), GRAPH.y[OLD])
    with torch.no_grad():
        encoder.convs[0].lin_l.weight.mul_(1.5)
    return encoder, head, ticr, twin


def penalty(encoder, head, ticr, device="cpu"):
    z = on(NEW, device)(encoder)
    return ticr(on(NEW, device), z, head(z), GRAPH.y[NEW].to(device))


def test_ticr_equals_both_terms_against_a_twin_and_trains_the_encoder():
    encoder, head, ticr, twin = after_a_task()
    z, old_z = on(NEW)(encoder), on(NEW)(twin)
    means = torch.stack([on(OLD[GRAPH.y[OLD] == c])(twin).mean(dim=0) for c in (0, 1)])
    distances = connectivity_loss(z, old_z, GRAPH.y[NEW], means)
    found = penalty(encoder, head, ticr)
    torch.testing.assert_close(found, boundary_loss(head(z), head(old_z)[:, :2]) + distances / 2)
    found.backward()
    assert encoder.convs[0].lin_l.weight.grad.norm() > 0.01 and not list(ticr.parameters())


def test_both_survive_a_state_dict_and_follow_the_batch_to_a_gpu(device):
    encoder, head, ticr, _ = after_a_task()
    ltdo, expected = LTDOLoss().eval(), penalty(encoder, head, ticr).item()
    ltdo.end_task([GRAPH.x[OLD]])
    fresh = nn.ModuleList([TICRRegularizer(encoder, head, connectivity=0.5), LTDOLoss()]).eval()
    fresh.load_state_dict(nn.ModuleList([ticr, ltdo]).state_dict())
    found = penalty(encoder.to(device), head.to(device), fresh[0], device)
    assert found.item() == pytest.approx(expected, rel=1e-3)
    shift = fresh[1]([GRAPH.x[NEW].to(device)])
    assert shift.item() == pytest.approx(ltdo([GRAPH.x[NEW]]).item(), abs=1e-4)


def test_a_tgns_memory_is_copied_mid_loop_left_alone_and_brought_along():
    memory, *_ = stock_tgn(GRAPH.num_nodes, 1, dim=8)
    ticr, events = TICRRegularizer(memory, nn.Linear(8, 4)), GRAPH.events

    def step(rows):
        return lambda memory: memory.update_state(
            events.src[rows], events.dst[rows], events.t[rows], torch.ones(20, 1)
        )

    def embed(memory):
        return memory(OLD)[0]

    step(slice(20))(memory)
    step(slice(20, 40))(memory)
    before = memory.memory.clone()
    assert before.grad_fn is not None
    ticr.end_task(embed, GRAPH.y[OLD])
    assert memory.training and torch.equal(memory.memory, before)
    step(slice(40, 60))(memory)
    ticr.observe(step(slice(40, 60)))
    memory.eval()
    assert torch.equal(ticr._teacher.model.last_update, memory.last_update)


def test_ltdo_is_the_mmd_summed_over_depths_against_a_detached_cache():
    ltdo, x = LTDOLoss(estimator="quadratic"), GRAPH.x.clone().requires_grad_()
    assert ltdo([x[OLD], x[OLD, :4]]) == 0
    ltdo.end_task([x[OLD], x[OLD, :4]])
    found = ltdo([x[NEW], x[NEW, :4]])
    expected = quadratic_mmd(x[NEW], x[OLD]) + quadratic_mmd(x[NEW, :4], x[OLD, :4])
    torch.testing.assert_close(found, expected)
    found.backward()
    assert x.grad[NEW].any() and not x.grad[OLD].any()


def test_mistakes_are_named():
    encoder, _, ticr, _ = after_a_task()
    with pytest.raises(ModelError, match="Use its argument"):
        ticr.end_task(lambda _: on(OLD)(encoder), GRAPH.y[OLD])
    with pytest.raises(ModelError, match="plain module"):
        ticr.end_task(OLD, GRAPH.y[OLD])
    ltdo = LTDOLoss()
    ltdo.end_task([GRAPH.x[OLD]])
    for given, cause in [(NEW, r"\[B, D\]"), ([GRAPH.x[NEW, :3]], "same depths")]:
        with pytest.raises(EventError, match=cause):
            ltdo(given)
    with pytest.raises(SettingError, match="need a model"):
        LTDOLoss(reembed=True)
