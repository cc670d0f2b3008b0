"""A PyG TGN with the plain loop that its owner wrote. Nothing here uses tgplug."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch_geometric.data import TemporalData

from tests.user_models import stock_tgn

BATCH_SIZE = 200


class Owner:
    """Trains by binary cross-entropy against one random destination, in batches, with Adam.

    The time encoder is fixed, with frequencies over ten orders of magnitude. On raw times that is
    more accurate than training it.
    """

    def __init__(self, events: TemporalData, *, dim: int, seed: int) -> None:
        self.events = events
        self.destinations = events.dst.unique()
        parts = stock_tgn(events.num_nodes, events.msg.size(1), dim=dim, seed=seed)
        self.memory, self.gnn, self.link_pred, self.neighbors = parts
        waves = self.memory.time_enc.lin.requires_grad_(False)
        waves.weight.copy_(torch.logspace(0, -9, dim).unsqueeze(1))
        waves.bias.zero_()
        self.modules = nn.ModuleList([self.memory, self.gnn, self.link_pred])
        self.optimizer = torch.optim.Adam(self.modules.parameters(), lr=1e-3)

    def score(self, src: Tensor, dst: Tensor) -> Tensor:
        """Logits [B, K] for `src` [B] and `dst` [B, K]."""
        n_id, edge_index, e_id = self.neighbors(torch.cat([src, dst.flatten()]).unique())
        z = self.gnn(*self.memory(n_id), edge_index, self.events.t[e_id], self.events.msg[e_id])
        z_src = z[torch.searchsorted(n_id, src)]
        return self.link_pred(z_src.unsqueeze(1), z[torch.searchsorted(n_id, dst)]).squeeze(2)

    def observe(self, batch: TemporalData) -> None:
        self.memory.update_state(batch.src, batch.dst, batch.t, batch.msg)
        self.neighbors.insert(batch.src, batch.dst)

    def fit(self, history: TemporalData, epochs: int) -> None:
        for _ in range(epochs):
            self.memory.reset_state()
            self.neighbors.reset_state()
            self.learn(history)

    def learn(self, period: TemporalData) -> None:
        """One pass, which also moves the state."""
        self.modules.train()
        for batch in batches(period):
            drawn = self.destinations[torch.randint(len(self.destinations), batch.dst.shape)]
            logits = self.score(batch.src, torch.stack([batch.dst, drawn], dim=1))
            loss = softplus(-logits[:, 0]).mean() + softplus(logits[:, 1]).mean()
            self.observe(batch)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.memory.detach()

    @torch.no_grad()
    def watch(self, period: TemporalData) -> None:
        """Move the state, and learn nothing."""
        for batch in batches(period):
            self.observe(batch)

    def copy(self) -> "Owner":
        """The stored messages are shared, since the loop only ever replaces them."""
        stores = self.memory.msg_s_store, self.memory.msg_d_store
        shared = {id(store): dict(store) for store in stores} | {id(self.events): self.events}
        return copy.deepcopy(self, shared)


def batches(events: TemporalData) -> list[TemporalData]:
    return [events[first : first + BATCH_SIZE] for first in range(0, len(events), BATCH_SIZE)]
