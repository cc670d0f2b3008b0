"""Small training loops with the traps of real ones. They know nothing of tgplug."""

import random
from collections import defaultdict

import numpy as np
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from tests.user_models import stock_tgn, stream

NODES = 120
EVENTS = stream(1200, sources=90, items=30)


class Loop:
    """`modules` and `state` are for `from_step`, and `seen()` gives copies of all the state."""

    def arguments(self):
        return {"step": self.step, "modules": self.modules, "state": self.state}

    def weights(self):
        named = nn.ModuleList(self.modules).named_parameters()
        return {name: weight.detach().clone() for name, weight in named if weight.requires_grad}

    @torch.no_grad()
    def watch(self, events, size=200):
        for first in range(0, len(events), size):
            self.step(events[first : first + size])


class PyGLoop(Loop):
    """Dicts of tuples, a loader that counts events, scratch space, and a loss for the batch."""

    def __init__(self, events=EVENTS, *, seed=0, nodes=NODES, dim=8, device="cpu"):
        self.events = events.clone().to(device)
        self.memory, self.gnn, self.head, self.loader = stock_tgn(nodes, 2, dim=dim, seed=seed)
        self.modules = [part.to(device) for part in (self.memory, self.gnn, self.head)]
        self.loader.__init__(nodes, 10, device)
        self.loader.neighbors.zero_()
        self.memory.reset_state()
        self.state = [self.memory, self.loader]
        self.assoc = torch.zeros(nodes, dtype=torch.long, device=device)
        self.destinations = self.events.dst.unique()

    def score(self, src, dst, t=None):
        n_id, edge_index, e_id = self.loader(torch.cat([src, dst]).unique())
        self.assoc[n_id] = torch.arange(len(n_id), device=n_id.device)
        z = self.gnn(*self.memory(n_id), edge_index, self.events.t[e_id], self.events.msg[e_id])
        return self.head(z[self.assoc[src]], z[self.assoc[dst]]).flatten()

    def step(self, batch):
        drawn = torch.randint(len(self.destinations), batch.dst.shape, device=batch.dst.device)
        dst = torch.cat([batch.dst, self.destinations[drawn]])
        positive, negative = self.score(batch.src.repeat(2), dst).chunk(2)
        self.memory.update_state(batch.src, batch.dst, batch.t, batch.msg)
        self.loader.insert(batch.src, batch.dst)
        return (softplus(-positive) + softplus(negative)).mean()

    def seen(self):
        stores = self.memory.msg_s_store, self.memory.msg_d_store
        tables = self.memory.memory, self.memory.last_update, self.loader.e_id
        messages = [{n: [part.tolist() for part in m] for n, m in s.items()} for s in stores]
        return [table.tolist() for table in tables], messages, self.loader.cur_e_id


class Mailbox(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.Parameter(torch.zeros(NODES, 4), requires_grad=False)
        self.now = nn.Parameter(torch.tensor(0.0), requires_grad=False)
        self.messages = defaultdict(list)
        self.visits = np.zeros(NODES, dtype=np.int64)
        self.cell = nn.GRUCell(4 + 2 + 4, 4)
        self.time = nn.Linear(1, 4)


class MailboxLoop(Loop):
    """Parameters as state, lists that keep their graphs, NumPy, and a label for each event."""

    def __init__(self, *, seed=0):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.box = Mailbox()
            self.head = nn.Linear(4 + 2, 1)
        self.modules = [self.box, self.head]
        self.state = [self.box]

    def step(self, batch):
        box = self.box
        src = batch.src.numpy()
        assert batch.t[0] >= box.now
        if waiting := [node for node in np.unique(src) if box.messages[node]]:
            mail = torch.stack([box.messages[node][-1][0] for node in waiting])
            times = torch.tensor([[float(box.messages[node][-1][1])] for node in waiting])
            box.memory[waiting] = box.cell(
                torch.cat([mail, box.time(times).cos()], 1), box.memory[waiting]
            )
        noise = 0.01 * (np.random.rand() + random.random())
        logits = self.head(torch.cat([box.memory[src], batch.msg], 1)).flatten() + noise
        for node in waiting:
            box.messages[node] = []
        for node, message, t in zip(
            src, torch.cat([box.memory[src], batch.msg], 1), batch.t.numpy(), strict=True
        ):
            box.messages[node].append((message, t))
        np.add.at(box.visits, src, 1)
        box.now.data = batch.t[-1:].float()
        return binary_cross_entropy_with_logits(logits, batch.y, reduction="none")

    def seen(self):
        box = self.box
        mail = [(n, [(m.tolist(), t) for m, t in held]) for n, held in box.messages.items()]
        return box.memory.tolist(), box.now.tolist(), box.visits.tolist(), mail


def labelled(events=EVENTS):
    events = events.clone()
    events.y = (events.msg[:, 0] > 0).float()
    return events
