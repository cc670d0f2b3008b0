import itertools
import math

import pytest
import torch

from tgplug.continual import linear_mmd, quadratic_mmd
from tgplug.continual.losses import ltdo
from tgplug.errors import EventError, SettingError

ESTIMATORS = [linear_mmd, quadratic_mmd]


def kernel(squared_distance, bandwidth):
    return sum(math.exp(-squared_distance / (bandwidth * s)) for s in (0.25, 0.5, 1, 2, 4)) / 5


def samples(m, n, shift=0.0):
    generator = torch.Generator().manual_seed(0)
    x, y = (torch.randn(size, 3, generator=generator, dtype=torch.float64) for size in (m, n))
    return x, y + shift


def test_linear_by_hand():
    x, y = torch.tensor([[0.0], [1.0], [99.0]]), torch.tensor([[3.0], [5.0]])
    # Squared distances: 1 and 4 within, 25 and 4 across, so the median is 4. Row 99 has no pair.
    expected = kernel(1, 4) + kernel(4, 4) - kernel(25, 4) - kernel(4, 4)
    assert float(linear_mmd(x, y)) == pytest.approx(expected)


def test_quadratic_equals_the_double_sum(monkeypatch):
    monkeypatch.setattr(ltdo, "BLOCK_ROWS", 3)
    x, y = samples(7, 5, shift=1)

    def mean(pairs):
        values = [kernel(float((a - b).square().sum()), 2) for a, b in pairs]
        return sum(values) / len(values)

    within = mean(itertools.permutations(x, 2)) + mean(itertools.permutations(y, 2))
    expected = within - 2 * mean(itertools.product(x, y))
    assert float(quadratic_mmd(x, y, bandwidth=2)) == pytest.approx(expected)


def test_linear_averages_to_quadratic_over_all_pairings():
    x, y = samples(4, 4, shift=0.7)
    orders = [list(order) for order in itertools.permutations(range(4))]
    estimates = [linear_mmd(x[a], y[b], bandwidth=3) for a in orders for b in orders]
    assert min(estimates) < max(estimates)
    torch.testing.assert_close(torch.stack(estimates).mean(), quadratic_mmd(x, y, bandwidth=3))


def test_blocks_change_nothing(monkeypatch):
    x, y = samples(40, 40, shift=1)
    whole = linear_mmd(x, y)
    monkeypatch.setattr(ltdo, "BLOCK_ROWS", 3)
    torch.testing.assert_close(linear_mmd(x, y), whole)


@pytest.mark.parametrize("estimate", ESTIMATORS)
def test_detects_a_shift_in_any_unit(estimate):
    assert abs(estimate(*samples(1500, 1500))) < 0.03
    x, y = samples(1500, 1500, shift=1)
    assert estimate(x, y) > 0.15
    torch.testing.assert_close(estimate(1e3 * x + 1e6, 1e3 * y + 1e6), estimate(x, y))


@pytest.mark.parametrize("estimate", ESTIMATORS)
def test_gradient_is_right_and_skips_the_median(estimate):
    x, y = samples(2, 2, shift=1)
    x.requires_grad_()
    assert torch.autograd.gradcheck(lambda x: estimate(x, y, bandwidth=2), x)
    # With a gradient through the median, scaling both samples would have none.
    scale = torch.ones((), requires_grad=True)
    estimate(scale * x, scale * y).backward()
    assert abs(scale.grad) > 1e-3


@pytest.mark.parametrize("estimate", ESTIMATORS)
@pytest.mark.parametrize("rows", [0, 1, 6])
def test_too_few_or_equal_rows_give_zero_and_a_finite_gradient(estimate, rows):
    x = torch.ones(rows, 3, requires_grad=True)
    value = estimate(x, torch.ones(6, 3))
    value.backward()
    assert value == 0 and not x.grad.any()


@pytest.mark.parametrize("estimate", ESTIMATORS)
def test_autocast_does_not_round_the_distances(estimate):
    x, y = (sample.float() for sample in samples(30, 30, shift=1))
    with torch.autocast("cpu", torch.bfloat16):
        inside = estimate(x, y)
    torch.testing.assert_close(inside, estimate(x, y))


@pytest.mark.parametrize("estimate", ESTIMATORS)
def test_bad_input(estimate):
    with pytest.raises(EventError, match=r"\[4, 2\] and \[4, 3\]"):
        estimate(torch.ones(4, 2), torch.ones(4, 3))
    with pytest.raises(SettingError, match="bandwidth"):
        estimate(*samples(4, 4), bandwidth=0)
