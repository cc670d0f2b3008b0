import numpy as np
import pytest
import torch

import tgplug
from tests.user_models import stream
from tests.zoo import NODES, Counting
from tgplug.errors import ModelError


class Leaks(Counting):
    def score(self, src, dst, t):
        return super().score(src, dst, t + 1)


class MixesRows(Counting):
    def score(self, src, dst, t):
        scores = super().score(src, dst, t)
        return scores - scores.mean()


class FlushesOnEval(Counting):
    def train(self, mode=True):
        self.dst = self.dst.flip(0) if mode else self.dst // 2
        return super().train(mode)


class ForgetsState(Counting):
    def restore(self, state):
        pass


class TakesLateEvents(Counting):
    def observe(self, events):
        self.dst, self.t = torch.cat([self.dst, events.dst]), torch.cat([self.t, events.t])


class RoundsTime(Counting):
    last_time = 0


class GivesNaN(Counting):
    def score(self, src, dst, t):
        return super().score(src, dst, t) * torch.nan


class DrawsNumbers(Counting):
    def score(self, src, dst, t):
        return super().score(src, dst, t) + 0 * torch.rand(())


class DrawsFromNumPy(Counting):
    def score(self, src, dst, t):
        return super().score(src, dst, t) + 0 * np.random.rand()


@pytest.mark.parametrize(
    ("kind", "guarantee"),
    [
        (Leaks, "own time or later. Hide"),
        (MixesRows, "rest of its batch"),
        (FlushesOnEval, "Reads change nothing"),
        (ForgetsState, "Replay is exact"),
        (TakesLateEvents, "Late events are refused"),
        (RoundsTime, "Time is exact"),
        (GivesNaN, "finite logits"),
        (DrawsNumbers, "random state"),
        (DrawsFromNumPy, "drew from NumPy"),
    ],
)
def test_each_fault_is_named(kind, guarantee):
    with pytest.raises(ModelError, match=guarantee):
        tgplug.check_model(kind(NODES), stream())


def test_a_bare_module_is_pointed_to_the_adapters():
    with pytest.raises(ModelError, match="from_tgn"):
        tgplug.check_model(torch.nn.Linear(1, 1), stream())


def test_one_exception_is_reported_once():
    class Crashes(Counting):
        def score(self, src, dst, t):
            raise KeyError("oops")

    with pytest.raises(ModelError, match=r"6 checks could not run\. It raised KeyError") as error:
        tgplug.check_model(Crashes(NODES), stream())
    assert str(error.value).count("oops") == 1
