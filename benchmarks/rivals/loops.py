"""The training loops of four libraries around their real, unedited classes. None uses tgplug.

A line marked `# +` is what the body of the loop needs in order to take a `TemporalData`.
"""

import importlib
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits
from torch_geometric.data import TemporalData
from torch_geometric.nn.models.tgn import LastAggregator

BATCH, DIM, NEIGHBORS = 200, 32, 10


def imported(checkout: Path, *names: str) -> list:
    """Modules of a checkout. Several libraries have a `utils` or a `modules` of their own."""
    for name in list(sys.modules):
        if name.partition(".")[0] in ("model", "models", "modules", "utils"):
            del sys.modules[name]
    sys.path.insert(0, str(checkout))
    try:
        return list(map(importlib.import_module, names))
    finally:
        sys.path.pop(0)


class Loop:
    """A subclass gives `modules`, `state`, and `scores` of the true links and then of negatives."""

    modules: nn.Module
    state: list
    criterion = staticmethod(binary_cross_entropy_with_logits)
    added_lines = 1

    def step(self, batch: TemporalData) -> Tensor:
        scores = self.scores(batch).flatten()
        return self.criterion(scores, (torch.arange(len(scores)) < len(batch)).float())

    def learn(self, events: TemporalData, optimizer: torch.optim.Optimizer) -> None:
        for batch in batches(events):
            optimizer.zero_grad()
            self.step(batch).backward()
            optimizer.step()
            self.detach()

    def detach(self) -> None:
        pass

    def reset(self) -> None:
        for part in self.state:
            part.reset_state()


def batches(events: TemporalData) -> list[TemporalData]:
    return [events[first : first + BATCH] for first in range(0, len(events), BATCH)]


def arrays(events: TemporalData) -> list[np.ndarray]:
    return [field.numpy() for field in (events.src, events.dst, events.t, events.row + 1)]


def zero_features(events: TemporalData) -> tuple[np.ndarray, np.ndarray]:
    """Of nodes and of edges. The file has none, so zeros stand in."""
    return np.zeros((events.num_nodes, DIM)), np.zeros((len(events) + 1, DIM))


class OriginalTGN(Loop):
    criterion = staticmethod(binary_cross_entropy)

    def __init__(self, folder: Path, events: TemporalData) -> None:
        names = "model.tgn", "utils.utils", "utils.data_processing"
        tgn, utils, processing = imported(folder / "tgn", *names)
        data = processing.Data(*arrays(events), np.zeros(len(events)))
        finder = utils.get_neighbor_finder(data, uniform=False)
        self.sampler = utils.RandEdgeSampler(data.sources, data.destinations)
        sizes = {"n_layers": 1, "memory_dimension": DIM, "n_neighbors": NEIGHBORS}
        self.modules = tgn.TGN(
            finder,
            *zero_features(events),
            "cpu",
            use_memory=True,
            message_function="identity",
            **sizes,
        )
        self.state = [self.modules.memory]

    def scores(self, batch: TemporalData) -> Tensor:
        src, dst, t, edges = arrays(batch)  # +
        _, negatives = self.sampler.sample(len(src))
        predict = self.modules.compute_edge_probabilities
        return torch.cat(predict(src, dst, negatives, t, edges, NEIGHBORS))

    def detach(self) -> None:
        self.modules.memory.detach_memory()

    def reset(self) -> None:
        self.modules.memory.__init_memory__()


class DyGLib(Loop):
    def __init__(self, name: str, folder: Path, events: TemporalData) -> None:
        names = "models.MemoryModel", "models.CAWN", "models.modules", "utils.utils"
        memory, cawn, layers, utils = imported(folder / "DyGLib", *names)
        src, dst, t, edges = arrays(events)
        t = t.astype(float)
        data = utils.Data(src, dst, t, edges, np.zeros(len(events)))
        self.negatives = utils.NegativeEdgeSampler(src, dst, t)
        if name == "CAWN":
            sampler = utils.get_neighbor_sampler(data, "time_interval_aware", 1e-6, seed=0)
            model = cawn.CAWN(*zero_features(events), sampler, DIM, DIM, walk_length=1)
            self.state = [sampler.random_state]
        else:
            sampler = utils.get_neighbor_sampler(data, "recent")
            shifts = memory.compute_src_dst_node_time_shifts(src, dst, t)
            model = memory.MemoryModel(
                *zero_features(events), sampler, DIM, name, 1, 2, 0.1, *shifts
            )
            self.state = [model.memory_bank]
        self.has_memory = name != "CAWN"
        self.modules = nn.Sequential(model, layers.MergeLayer(DIM, DIM, DIM, 1))

    def scores(self, batch: TemporalData) -> Tensor:
        src, dst, t, edges = arrays(batch)  # +
        model, link_predictor = self.modules
        embed = partial(model.compute_src_dst_node_temporal_embeddings, num_neighbors=NEIGHBORS)
        _, negatives = self.negatives.sample(len(src))
        false = embed(src, negatives, t, *((None, False) if self.has_memory else ()))
        true = embed(src, dst, t, *((edges, True) if self.has_memory else ()))
        return torch.cat([link_predictor(*true), link_predictor(*false)])

    def detach(self) -> None:
        if self.has_memory:
            self.state[0].detach_memory_bank()

    def reset(self) -> None:
        if self.has_memory:
            self.state[0].__init_memory_bank__()


class TGB(Loop):
    """As in its example, the decoder's probabilities go into the loss as if they were logits.

    PyG's `LastAggregator` stands in for TGB's copy of it, which needs the compiled torch_scatter.
    """

    added_lines = 0

    def __init__(self, folder: Path, events: TemporalData) -> None:
        names = "memory_module", "msg_func", "emb_module", "decoder", "neighbor_loader"
        memory, message, embedding, decoder, loader = imported(
            folder / "TGB", *(f"modules.{name}" for name in names)
        )
        width = events.msg.size(1)
        parts = message.IdentityMessage(width, DIM, DIM), LastAggregator()
        memory = memory.TGNMemory(events.num_nodes, width, DIM, DIM, *parts)
        gnn = embedding.GraphAttentionEmbedding(DIM, DIM, width, memory.time_enc)
        self.modules = nn.ModuleList([memory, gnn, decoder.LinkPredictor(DIM)])
        self.state = [memory, loader.LastNeighborLoader(events.num_nodes, NEIGHBORS)]
        self.events = events
        self.range = int(events.dst.min()), int(events.dst.max()) + 1
        self.assoc = torch.empty(events.num_nodes, dtype=torch.long)

    def scores(self, batch: TemporalData) -> Tensor:
        memory, gnn, link_pred = self.modules
        loader = self.state[1]
        dst = torch.cat([batch.dst, torch.randint(*self.range, batch.dst.shape)])
        n_id, edge_index, e_id = loader(torch.cat([batch.src, dst]).unique())
        self.assoc[n_id] = torch.arange(len(n_id))
        z = gnn(*memory(n_id), edge_index, self.events.t[e_id], self.events.msg[e_id])
        scores = link_pred(z[self.assoc[batch.src.repeat(2)]], z[self.assoc[dst]])
        memory.update_state(batch.src, batch.dst, batch.t, batch.msg)
        loader.insert(batch.src, batch.dst)
        return scores

    def detach(self) -> None:
        self.state[0].detach()


class TGM(Loop):
    """Its loader's hooks draw the negatives and keep the neighbours, so the step calls them."""

    added_lines = 2

    def __init__(self, folder: Path, events: TemporalData) -> None:
        tgm, data, hooks, layers = imported(
            folder / "tgm", "tgm", "tgm.data", "tgm.hooks", "tgm.nn"
        )
        ends = torch.stack([events.src, events.dst], 1).int()
        self.graph = tgm.DGraph(data.DGData.from_raw(events.t, ends, events.msg))
        self.make_batch = tgm.DGBatch
        seeds = ["edge_src", "edge_dst", "neg"], ["edge_time", "edge_time", "neg_time"]
        self.state = [hooks.RecencyNeighborHook(events.num_nodes, [NEIGHBORS], *seeds)]
        self.hooks = hooks.HookManager(keys=["train"])
        for hook in (
            hooks.RandomNegativeEdgeSamplerHook(int(events.dst.min()), int(events.dst.max())),
            self.state[0],
            hooks.DeduplicationHook(seed_nodes_keys=["neg", "nbr_nids"]),
        ):
            self.hooks.register("train", hook)
        self.hooks.set_active_hooks("train")
        self.modules = nn.ModuleList(
            [*self.encoder(events), layers.LinkPredictor(DIM, hidden_dim=DIM)]
        )

    def scores(self, batch: TemporalData) -> Tensor:
        own = self.make_batch(batch.src.int(), batch.dst.int(), batch.t, edge_x=batch.msg)  # +
        return self.hooked_scores(self.hooks.execute_active_hooks(self.graph, own))  # +


class TGMsTGN(TGM):
    def encoder(self, events: TemporalData) -> list[nn.Module]:
        from tgm.nn.encoder import tgn

        width = events.msg.size(1)
        parts = tgn.IdentityMessage(width, DIM, DIM), tgn.LastAggregator()
        memory = tgn.TGNMemory(events.num_nodes, width, DIM, DIM, *parts)
        self.state.append(memory)
        return [memory, tgn.GraphAttentionEmbedding(DIM, DIM, width, memory.time_enc)]

    def hooked_scores(self, batch) -> Tensor:
        memory, gnn, decoder = self.modules
        local = batch.global_to_local
        real = batch.nbr_nids[0] >= 0
        seeds = torch.cat([batch.edge_src, batch.edge_dst, batch.neg]).unsqueeze(1).expand_as(real)
        edge_index = torch.stack([local(seeds[real]), local(batch.nbr_nids[0][real])]).long()
        edges = edge_index, batch.nbr_edge_time[0][real], batch.nbr_edge_x[0][real]
        z = gnn(*memory(batch.unique_nids), *edges)
        dst = torch.cat([batch.edge_dst, batch.neg])
        scores = decoder(z[local(batch.edge_src.repeat(2))], z[local(dst)])
        memory.update_state(batch.edge_src, batch.edge_dst, batch.edge_time, batch.edge_x)
        return scores

    def detach(self) -> None:
        self.modules[0].detach()


class TGMsTPNet(TGM):
    def encoder(self, events: TemporalData) -> list[nn.Module]:
        from tgm.nn.encoder import tpnet

        self.x = torch.randn(events.num_nodes, DIM)
        projections = tpnet.RandomProjectionModule(
            events.num_nodes, 2, 1e-6, int(events.t[0]), use_matrix=False, enforce_dim=2 * DIM
        )
        self.state.append(projections)
        sizes = DIM, events.msg.size(1), DIM, DIM, NEIGHBORS
        return [tpnet.TPNet(*sizes, num_layers=1, random_projections=projections)]

    def hooked_scores(self, batch) -> Tensor:
        encoder, decoder = self.modules
        neighbors = batch.nbr_nids[0], batch.nbr_edge_time[0], batch.nbr_edge_x[0]
        scores = []
        for name in ("edge_dst", "neg"):
            rows = torch.cat([batch.seed_node_nbr_mask[end] for end in ("edge_src", name)])
            links = torch.stack([batch.edge_src, getattr(batch, name)])
            z = encoder(self.x, links, batch.edge_time, *(field[rows] for field in neighbors))
            scores.append(decoder(*z))
        self.state[1].update(batch.edge_src, batch.edge_dst, batch.edge_time)
        return torch.cat(scores)

    def reset(self) -> None:
        self.state[0].reset_state()
        self.state[1].reset_random_projections()


LOOPS = {
    "The original TGN": OriginalTGN,
    **{f"DyGLib's {name}": partial(DyGLib, name) for name in ("TGN", "JODIE", "DyRep", "CAWN")},
    "TGM's TGN": TGMsTGN,
    "TGM's TPNet": TGMsTPNet,
    "TGB's TGN": TGB,
}
