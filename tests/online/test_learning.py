"""The arithmetic: losses, Eq. 2 and 3, and the meta-gradient."""

import math

import pytest
import torch
from torch import nn

from tests.user_models import stream
from tests.zoo import NODES, Counting, user_tgat, user_tgn, wrap
from tgplug import EdgeReducer, TemporalModel
from tgplug.core import with_history
from tgplug.graph import as_events
from tgplug.online.train.loop import Batch, MaskedEvents, visit_batches
from tgplug.online.train.objective import Objective
from tgplug.online.update.meta import Task
from tgplug.online.weights.descent import adaptation, kl_divergence, pac_bayes_term
from tgplug.online.weights.parameters import Trial, learning, row_gradient


def settings(**options):
    return wrap(Counting(NODES), **options).settings


def objective(destinations, **options):
    return Objective(
        with_history(Counting(NODES)), settings(**{"loss": "softmax", **options}), destinations
    )


def by_id(src, dst, t):
    return dst.double().log()


def one_query(dst, kept):
    zero = torch.zeros(1, dtype=torch.long)
    return Batch(
        zero, zero, zero.expand(len(dst)), torch.tensor(dst), torch.tensor(kept).float(), {}
    )


def test_losses_on_hand_worked_cases():
    softmax = objective(torch.tensor([1, 2, 3, 4]))
    both = softmax(by_id, one_query([1, 4], [True, True]))
    assert both == pytest.approx(-(math.log(0.1) + math.log(0.4)) / 2)
    assert softmax(by_id, one_query([1, 4], [True, False])) == pytest.approx(-math.log(1 / 6))
    equation_7 = objective(torch.tensor([2]), loss="bce", serve="newest")
    assert equation_7(by_id, one_query([3], [True])) == pytest.approx(-math.log(3 / 4 * 1 / 3))


def test_sampled_negatives_estimate_the_full_softmax_and_come_from_all_destinations():
    torch.manual_seed(0)
    sampled = objective(torch.arange(1, 201), negatives=50)
    totals = [sampled(by_id, one_query([1], [True])).exp() for _ in range(200)]
    assert sum(totals) / 200 == pytest.approx(200 * 201 / 2, rel=0.02)


def test_the_pac_bayes_term_by_hand():
    kl = kl_divergence([torch.tensor([3.0]), torch.tensor([4.0])], sigma=0.5)
    assert kl == 50
    assert pac_bayes_term(kl, 10) == pytest.approx(math.sqrt((50 + math.log(200)) / 19))


class Layers(nn.Sequential):
    parameter_groups = TemporalModel.parameter_groups


@pytest.mark.parametrize(
    ("optimizer", "held"), [("sgd", [0, 1, 2, 4]), (torch.optim.SGD, range(6))]
)
def test_steps_equal_dense_sgd_on_equation_2(optimizer, held):
    torch.manual_seed(0)
    ours, dense = (Layers(nn.Embedding(6, 3), nn.Linear(3, 1)).double() for _ in range(2))
    dense.load_state_dict(ours.state_dict())
    start = [p.detach().clone() for p in dense.parameters()]
    trial = Trial(ours)
    steps = adaptation(ours, settings(optimizer=optimizer, lr=0.1, sigma=0.2), 7, {}, trial)
    optimizer = torch.optim.SGD(dense.parameters(), lr=0.1)
    for rows in map(torch.tensor, ([0, 0, 4], [2], [4, 1], [2])):
        with learning(ours, statistics=False):
            steps.step(ours(rows).square().mean())
        kl = kl_divergence([p - s for p, s in zip(dense.parameters(), start, strict=True)], 0.2)
        optimizer.zero_grad()
        (dense(rows).square().mean() + pac_bayes_term(kl, 7)).backward()
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), dense.state_dict())
    assert steps.start["0.weight"].rows.tolist() == list(held)
    trial.undo()
    torch.testing.assert_close(list(ours.parameters()), start, rtol=0, atol=0)


def rehearse(model, how, **options):
    events = as_events(stream(60, ties=False))
    spans = [MaskedEvents.whole(events[first : first + 15]) for first in (15, 30, 45)]
    model.reset()
    model.observe(events[:15])
    objective = Objective(model, settings(steps=3, sigma=0.5, **options), events.dst.unique())
    torch.manual_seed(0)
    return how(Task(objective, spans[:2], spans[2:], list(model.gnn.time_enc.parameters())))


@pytest.mark.parametrize(("optimizer", "lr"), [("sgd", 0.5), ("normalized", 0.01)])
def test_the_second_order_gradient_equals_finite_differences(optimizer, lr):
    model, options = user_tgat(dim=4, dropout=0.0).double(), {"optimizer": optimizer, "lr": lr}
    exact = rehearse(model, Task.second_order, **options)
    rough = rehearse(model, Task.first_order, **options)

    for name in ("features.table.weight", "gnn.conv1.lin_value.weight"):
        weight = model.get_parameter(name)
        direction, values = torch.randn_like(weight), []
        for step in (1e-6, -2e-6, 1e-6):
            weight.data += step * direction
            values.append(rehearse(model, Task.unrolled_loss, **options).item())
        slope = (values[0] - values[1]) / 2e-6
        assert (exact[name] * direction).sum() == pytest.approx(slope, rel=1e-4)
        assert (rough[name].to_dense() * direction).sum() != pytest.approx(slope, rel=1e-3)


def test_the_two_orders_agree_as_the_inner_steps_vanish():
    model = user_tgn(dropout=0.0).double()
    exact = rehearse(model, Task.second_order, optimizer="sgd", lr=1e-7)
    rough = rehearse(model, Task.first_order, optimizer="sgd", lr=1e-7)
    torch.testing.assert_close(rough, exact, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("advance", ["period", "event"])
def test_no_training_batch_is_scored_from_a_memory_that_holds_it(advance, monkeypatch):
    """Each event has a source of its own, so a source in the history is an answer in memory."""
    events = stream(200, ties=False)
    events.src = torch.arange(200) + NODES
    model, calls = user_tgn(), []
    score_rows = model.score_rows

    def spy(src, dst, t):
        if model.training or not torch.is_grad_enabled():  # Not the search for time encoders.
            calls.append(torch.isin(src, model.history["src"]).any().item())
        return score_rows(src, dst, t)

    monkeypatch.setattr(model, "score_rows", spy)
    online = wrap(model, advance=advance, batch_size=8)
    online.fit(events[:160], periods=8, epochs=1)
    online.update(events[160:180])
    online.update(events[180:])
    assert len(calls) > 30 and not any(calls)


@pytest.mark.parametrize("advance", ["period", "event"])
def test_a_step_is_one_batch_of_kept_events(advance):
    events, model = as_events(stream(ties=False)), user_tgn()
    model.observe(events[:10])
    span = MaskedEvents(events[10:], EdgeReducer()(events[10:], events[:10]))
    batches = []
    visit_batches(model, [span], advance, 5, batches.append, steps=7)
    assert len(batches) == 7 and max(len(batch.src) for batch in batches) <= 5
    old = set(zip(events.src[:10].tolist(), events.dst[:10].tolist(), strict=True))
    for batch in batches:
        pairs = zip(batch.src[batch.row].tolist(), batch.dst.tolist(), strict=True)
        assert batch.weight.tolist() == [pair not in old for pair in pairs]
    assert len(model.history) == len(events)


def test_updates_leave_the_time_encoder_alone():
    model, events = user_tgn(), stream()
    online = wrap(model, guard=False)
    online.observe(events[:200])
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    online.update(events[200:])
    moved = [name for name, weight in model.named_parameters() if not weight.equal(before[name])]
    assert {name.split(".")[1] for name in moved} == {"conv", "link_pred", "cell"}


@pytest.mark.parametrize("moved", [[], [0, 3], [0, 1, 2, 3]])
def test_a_dense_gradient_of_a_table_keeps_only_its_rows_that_move(moved):
    dense = torch.zeros(4, 3)
    dense[moved, 1] = -2.0
    by_row = row_gradient(dense)
    assert by_row.indices().tolist() == [moved]
    assert torch.equal(by_row.to_dense(), dense)


def test_a_weight_learns_the_same_however_it_lies_in_memory():
    plain, transposed = user_tgat(), user_tgat()
    weight = transposed.gnn.conv1.lin_value.weight
    weight.data = weight.data.T.contiguous().T
    for model in (plain, transposed):
        wrap(model, meta_steps=0).fit(stream(), periods=3, epochs=1)
    torch.testing.assert_close(weight, plain.gnn.conv1.lin_value.weight, rtol=1e-3, atol=1e-4)
