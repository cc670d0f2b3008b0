"""The baselines that run a recurrent network over single events."""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, normalize

from benchmarks.rivals.baselines.bases import DIM, IdModel, Period, PeriodModel, dots
from tgplug.core import TrainingStage

LENGTH = 10
DRIFT_EVENTS = 256


class GRU4Rec(IdModel):
    """GRU4Rec (Hidasi et al., ICLR 2016), with one item table for input and output.

    A session is a source's last `LENGTH` events. The source's own id plays no part.
    """

    def __init__(self, num_nodes: int) -> None:
        super().__init__(num_nodes)
        self.cell, self.bias = nn.GRUCell(DIM, DIM), nn.Embedding(num_nodes, 1)
        nn.init.zeros_(self.bias.weight)

    def score_rows(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        session = self.history.neighbors(src, t, LENGTH)
        items, state = self.ids(session.n_id), self.ids.weight.new_zeros(len(src), DIM)
        for step in reversed(range(LENGTH)):
            state = self.cell(items[:, step], state).where(session.mask[:, step, None], state)
        return torch.einsum("bd,bkd->bk", state, self.ids(dst)) + self.bias(dst).squeeze(2)


class JODIE(PeriodModel):
    """JODIE (Kumar et al., KDD 2019): at each event, two RNNs move its ends' states by each other.

    A source's state, projected in time, predicts its next destination's state and id. Learned ids
    stand for the authors' one-hot vectors, whose weights grow with sources times destinations.

    Events have `features` numbers each, and gaps are measured in units of `span`.
    """

    def __init__(self, num_nodes: int, features: int, span: float) -> None:
        super().__init__(num_nodes)
        self.span, self.first_state = span, nn.Parameter(torch.rand(DIM))
        self.cells = nn.ModuleList(nn.RNNCell(DIM + 1 + features, DIM) for _ in range(2))
        self.velocity, self.predict = nn.Parameter(torch.zeros(DIM)), nn.Linear(4 * DIM, 2 * DIM)

    def blank(self) -> Period:
        return {"states": self.ids.weight.new_zeros(self.num_nodes, DIM)}

    def carried(self, period: Period, end: int) -> Period:
        nodes = self.history.events[max(int(period["start"]), 0) : end].nodes.unique()
        return {"states": period["states"].index_copy(0, nodes, self.run(period, end, nodes)[0])}

    def run(self, period: Period, end: int, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """States of `nodes` [n] with `period` up to event `end`, and an event's mean change."""
        events = self.history.events[max(int(period["start"]), 0) : end]
        ends = torch.stack([events.src, events.dst])
        used, place = torch.cat([nodes, ends.flatten()]).unique(return_inverse=True)
        pairs, states = place[len(nodes) :].view(2, -1), period["states"][used]
        states = states.where(states.any(1, keepdim=True), normalize(self.first_state, dim=0))
        gaps = self.idle(ends.flatten(), events.t.repeat(2))[0].view(2, -1, 1)
        inputs = torch.cat([gaps, events.msg.expand(2, -1, -1)], dim=2)
        before, after = [states.new_zeros(2, 0, DIM)], [states.new_zeros(2, 0, DIM)]
        for batch in t_batches(pairs):
            before.append(states[pairs[:, batch]])
            each = zip(self.cells, before[-1], before[-1].flip(0), inputs[:, batch], strict=True)
            moved = [cell(torch.cat([other, x], dim=1), own) for cell, own, other, x in each]
            after.append(normalize(torch.stack(moved), dim=2))
            states = states.index_put((pairs[:, batch],), after[-1])
        change = mse_loss(torch.cat(after, 1), torch.cat(before, 1).detach(), reduction="sum")
        return states[place[: len(nodes)]], change / DIM / max(len(events), 1)

    def idle(self, nodes: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The time [n, 1] since each node's last event, its partner then, and if there was one."""
        last = self.history.neighbors(nodes, t, 1)
        gap = ((t.unsqueeze(1) - last.t) / self.span).to(self.dtype)
        return gap * last.mask, last.n_id[:, 0], last.mask

    def logits(self, src: Tensor, dst: Tensor, t: Tensor, seen: int) -> Tensor:
        gap, partner, met = self.idle(src, t)
        candidates, column = dst.unique(return_inverse=True)
        parts = [src, partner, candidates]
        states, _ = self.run(self.period(seen), seen, torch.cat(parts))
        own, of_partner, targets = states.split(list(map(len, parts)))
        inputs = own * (1 + gap * self.velocity), self.ids(src), of_partner * met
        predicted = self.predict(torch.cat([*inputs, self.ids(partner) * met], dim=1))
        # States and one-hot vectors have unit length, so the largest product is the nearest.
        return dots(predicted, torch.cat([targets, self.ids(candidates)], dim=1), column)

    def training_stages(self) -> list[TrainingStage]:
        return [TrainingStage(self, self.score, penalty=self.drift)]

    def drift(self, src: Tensor, dst: Tensor, t: Tensor) -> Tensor:
        """Keeps states smooth in time. A period's first events are a cheap sample."""
        period = self.period(seen := int(self.history.bound(t.max()[None])))
        return self.run(period, min(max(int(period["start"]), 0) + DRIFT_EVENTS, seen), src[:0])[1]


def t_batches(pairs: Tensor) -> tuple[Tensor, ...]:
    """Groups of the events [2, E] in which no node comes twice, and its events keep their order."""
    latest: dict[int, int] = {}
    numbers = []
    for src, dst in zip(*pairs.tolist(), strict=True):
        latest[src] = latest[dst] = max(latest.get(src, -1), latest.get(dst, -1)) + 1
        numbers.append(latest[src])
    number = pairs.new_tensor(numbers)
    return number.argsort().split(number.bincount().tolist()) if numbers else ()
