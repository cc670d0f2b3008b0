"""DyGLib's real TGAT, trained by its own loop and then updated by tgplug's defaults.

python -m benchmarks libraries FOLDER_OF_A_DYGLIB_CHECKOUT
"""

import copy
import importlib
import sys
import time

import numpy as np
import torch
from sklearn.metrics import average_precision_score
from torch import nn

import tgplug
from benchmarks.record import data_file, record

TRAINED, PERIOD, UPDATES, BATCH = 20_000, 1_000, 3, 200
SIZES = ((1, 20), (2, 5))


class OwnLoop:
    """The TGAT with DyGLib's own sampler and tables, scored and trained as DyGLib does."""

    def __init__(self, events, layers, neighbors):
        tgat, modules, utils, loader = map(
            importlib.import_module,
            ("models.TGAT", "models.modules", "utils.utils", "utils.DataLoader"),
        )
        self.src, self.dst, self.t = (
            events.src.numpy(),
            events.dst.numpy(),
            events.t.double().numpy(),
        )
        data = loader.Data(self.src, self.dst, self.t, np.arange(len(events)) + 1, self.t * 0)
        edges = np.zeros((len(events) + 1, 172))  # The file has no features, so zeros stand in.
        nodes, sampler = (
            np.zeros((events.num_nodes, 172)),
            utils.get_neighbor_sampler(data, "recent"),
        )
        self.model = nn.Sequential(
            tgat.TGAT(nodes, edges, sampler, 100, layers), modules.MergeLayer(172, 172, 172, 1)
        )
        self.neighbors = neighbors

    def logits(self, model, rows, rng):
        """Of the true links, and then of one random negative each."""
        embed, src, t = (
            model[0].compute_src_dst_node_temporal_embeddings,
            self.src[rows],
            self.t[rows],
        )
        ends = self.dst[rows], rng.choice(np.unique(self.dst), len(src))
        return torch.cat([model[1](*embed(src, dst, t, self.neighbors)) for dst in ends]).flatten()

    def train(self):
        """One epoch, and the CPU seconds of a batch."""
        optimizer, rng = (
            torch.optim.Adam(self.model.parameters(), lr=1e-4),
            np.random.default_rng(0),
        )
        target, began = (torch.arange(2 * BATCH) < BATCH).float(), time.process_time()
        for first in range(0, TRAINED, BATCH):
            logits = self.logits(self.model, slice(first, first + BATCH), rng)
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits, target).backward()
            optimizer.step()
        return (time.process_time() - began) / (TRAINED / BATCH)

    @torch.no_grad()
    def average_precision(self, model, start):
        rng, target = np.random.default_rng(start), np.arange(2 * BATCH) < BATCH
        batches = (slice(first, first + BATCH) for first in range(start, start + PERIOD, BATCH))
        scores = [self.logits(model.eval(), rows, rng) for rows in batches]
        return float(np.mean([average_precision_score(target, each) for each in scores]))


def rows_for(events, layers, neighbors):
    torch.manual_seed(0)
    own = OwnLoop(events, layers, neighbors)
    batch_seconds, before = own.train(), copy.deepcopy(own.model)
    model = tgplug.from_dyglib(*own.model, history=events[:TRAINED], num_neighbors=neighbors)
    online = tgplug.OnlineMetaWrapper(model)
    for number, start in enumerate(range(TRAINED, TRAINED + UPDATES * PERIOD, PERIOD), 1):
        began = time.process_time()
        online.update(events[start : start + PERIOD])
        seconds = time.process_time() - began
        row = {
            "layers, neighbours": f"{layers}, {neighbors}",
            "update": number,
            "CPU seconds": round(seconds, 1),
            "in batches of its own loop": round(seconds / batch_seconds, 1),
            "next AP, never updated": round(own.average_precision(before, start + PERIOD), 3),
            "next AP, updated": round(own.average_precision(own.model, start + PERIOD), 3),
        }
        print(row, flush=True)
        yield row


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    sys.argv[1] = "DYGLIB_FOLDER"
    events = tgplug.io.read_events(data_file("wikipedia.csv"))[0][
        : TRAINED + (UPDATES + 1) * PERIOD
    ].clone()
    events.src, events.dst = events.src + 1, events.dst + 1  # DyGLib keeps id 0 for padding.
    record("libraries", [row for size in SIZES for row in rows_for(events, *size)], seeds=[0])
