"""Small models with the interfaces of DyGLib's and TGM's, knowing nothing of tgplug."""

import numpy as np
import torch
from torch import nn


class Time2Vec(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.device = "cpu"  # As those libraries keep it, in nested modules too.
        self.w = nn.Linear(1, dim)
        self.w.weight.data = torch.logspace(0, -9, dim).unsqueeze(1)

    def forward(self, t):
        return self.w(t.unsqueeze(-1).float().to(self.device)).cos()


class Merge(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(2 * dim, dim), nn.ReLU(), nn.Linear(dim, 1))

    def forward(self, input_1, input_2):
        return self.mlp(torch.cat([input_1, input_2], dim=1))


class WholeGraphSampler:
    """Knows all events from the start. Node 0 and event 0 are padding."""

    sample_neighbor_strategy = "recent"

    def __init__(self, events):
        self.rows = list(
            zip(*(c.tolist() for c in (events.src, events.dst, events.t)), strict=True)
        )

    def before(self, node, t):
        found = [
            (u + v - node, e_id, when)
            for e_id, (u, v, when) in enumerate(self.rows, start=1)
            if node in (u, v) and when < t
        ]
        return np.array(found, dtype=np.int64).reshape(-1, 3)

    def get_historical_neighbors(self, node_ids, node_interact_times, num_neighbors=20):
        table = np.zeros((len(node_ids), num_neighbors, 3), dtype=np.int64)
        for row, query in zip(table, zip(node_ids, node_interact_times, strict=True), strict=True):
            newest = self.before(*query)[-num_neighbors:]
            row[num_neighbors - len(newest) :] = newest
        return table[..., 0], table[..., 1], table[..., 2].astype(np.float32)

    def get_all_first_hop_neighbors(self, node_ids, node_interact_times):
        found = [self.before(*query) for query in zip(node_ids, node_interact_times, strict=True)]
        return tuple([rows[:, column] for rows in found] for column in range(3))


class Backbone(nn.Module):
    def __init__(self, events, num_nodes, dim=4):
        super().__init__()
        self.node_raw_features = torch.randn(num_nodes, dim)
        self.edge_raw_features = nn.functional.pad(events.msg, (0, 1, 1, 0))
        self.neighbor_sampler, self.time_encoder = WholeGraphSampler(events), Time2Vec(dim)
        self.mix, self.num_layers = nn.Linear(2 * dim + events.msg.size(1) + 1, dim), 2

    def heard(self, z, e_id, age):
        edges = self.edge_raw_features[torch.from_numpy(e_id)]
        times = self.time_encoder(torch.from_numpy(age))
        return self.mix(torch.cat([z, edges, times], dim=-1)).tanh()


class ByNode(Backbone):
    """As TGAT: recursive, and each place in the list counts, padding included."""

    def compute_node_temporal_embeddings(
        self, node_ids, node_interact_times, current_layer_num, num_neighbors=20
    ):
        own = self.node_raw_features[torch.from_numpy(node_ids)]
        if not current_layer_num:
            return own
        n_id, e_id, t = self.neighbor_sampler.get_historical_neighbors(
            node_ids, node_interact_times, num_neighbors
        )
        z = self.compute_node_temporal_embeddings(
            n_id.flatten(), t.flatten(), current_layer_num - 1, num_neighbors
        )
        heard = self.heard(z.view(*n_id.shape, -1), e_id, node_interact_times[:, None] - t)
        place = torch.from_numpy(np.arange(1, num_neighbors + 1)).to(heard)
        return own + (heard * place.unsqueeze(-1)).mean(1)

    def compute_src_dst_node_temporal_embeddings(self, src, dst, t, num_neighbors=20):
        compute = self.compute_node_temporal_embeddings
        return tuple(compute(end, t, self.num_layers, num_neighbors) for end in (src, dst))


class ByPair(Backbone):
    """As DyGFormer: each end's embedding depends on the other end."""

    max_input_sequence_length = 5

    def compute_src_dst_node_temporal_embeddings(self, src, dst, t):
        return self.one_end(src, dst, t), self.one_end(dst, src, t)

    def one_end(self, nodes, others, times):
        rows, found = [], self.neighbor_sampler.get_all_first_hop_neighbors(nodes, times)
        for other, now, *lists in zip(others, times, *found, strict=True):
            n_id, e_id, t = (values[-4:] for values in lists)
            heard = self.heard(self.node_raw_features[torch.from_numpy(n_id)], e_id, now - t)
            rows.append(heard.sum(0) + float((n_id == other).sum()))
        return torch.stack(rows)


class HandedNeighbors(nn.Module):
    """As TGM's DyGFormer: the sources' neighbours and then the destinations', padded with -1."""

    def __init__(self, dim, edge_dim):
        super().__init__()
        self.time_encoder, self.mix = Time2Vec(dim), nn.Linear(2 * dim + edge_dim, dim)

    def forward(self, x, edge_index, t, neighbors, neighbor_t, neighbor_msg):
        age = self.time_encoder(t.repeat(2).unsqueeze(1) - neighbor_t)
        heard = self.mix(torch.cat([x[neighbors], age, neighbor_msg], dim=-1)).tanh()
        place = torch.arange(1, neighbors.size(1) + 1, device=x.device) * (neighbors != -1)
        return (x[edge_index.flatten()] + (heard * place.unsqueeze(-1)).mean(1)).chunk(2)
