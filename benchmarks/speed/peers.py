"""A TGN's training epoch and its TGB evaluation, beside the loops that people use today.

All use PyG's example sizes, batches of 200, one negative and Adam. Needs `pip install tgm-lib`.
"""

import copy
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from statistics import median

import torch
from tgb.linkproppred.evaluate import Evaluator
from torch import nn
from torch.nn.functional import softplus
from torch_geometric.loader import TemporalDataLoader

import tgplug
from benchmarks.accuracy.links import events_of
from benchmarks.record import record
from benchmarks.timing import comparison, timed
from tests.user_models import LinkPredictor, stock_tgn
from tgplug.evaluation import evaluate_tgb, tgb_split
from tgplug.graph import Events
from tgplug.graph.events import split_chunks

BATCH, DIM, LR, QUERIES = 200, 100, 1e-4, 1000


def adam(*modules: nn.Module) -> torch.optim.Adam:
    return torch.optim.Adam(nn.ModuleList(modules).parameters(), lr=LR)


def descend(optimizer, link_pred, z_src, z_dst, z_neg, observe) -> None:
    loss = softplus(-link_pred(z_src, z_dst)).mean() + softplus(link_pred(z_src, z_neg)).mean()
    observe()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def stock_embeddings(parts, events: Events, nodes: torch.Tensor):
    """A function from node ids to the embeddings that PyG's example computes for `nodes`."""
    memory, gnn, _, neighbors = parts
    n_id, edge_index, e_id = neighbors(nodes)
    z = gnn(*memory(n_id), edge_index, events.t[e_id], events.msg[e_id])
    return lambda ids: z[neighbors._assoc[ids]]


def stock_observe(parts, batch) -> None:
    parts[0].update_state(batch.src, batch.dst, batch.t, batch.msg)
    parts[3].insert(batch.src, batch.dst)


def pyg_epoch(parts, train: Events):
    optimizer = adam(*parts[:3])
    loader = TemporalDataLoader(train.to_pyg(), batch_size=BATCH, neg_sampling_ratio=1.0)

    def steps() -> Iterator[None]:
        for batch in loader:
            ends = map(
                stock_embeddings(parts, train, batch.n_id), (batch.src, batch.dst, batch.neg_dst)
            )
            descend(optimizer, parts[2], *ends, lambda batch=batch: stock_observe(parts, batch))
            parts[0].detach()
            yield

    return steps()


def tgm_epoch(train: Events, num_nodes: int):
    from tgm import DGraph, hooks
    from tgm.data import DGData, DGDataLoader
    from tgm.nn.encoder import tgn

    message = tgn.IdentityMessage(1, DIM, DIM)
    memory = tgn.TGNMemory(num_nodes, 1, DIM, DIM, message, tgn.LastAggregator())
    gnn, link_pred = tgn.GraphAttentionEmbedding(DIM, DIM, 1, memory.time_enc), LinkPredictor(DIM)
    optimizer, manager = adam(memory, gnn, link_pred), hooks.HookManager(keys=["train"])
    seeds = ["edge_src", "edge_dst", "neg"], ["edge_time", "edge_time", "neg_time"]
    for hook in (
        hooks.NegativeEdgeSamplerHook(int(train.dst.min()), int(train.dst.max())),
        hooks.RecencyNeighborHook(num_nodes, [10], *seeds),
        hooks.DeduplicationHook(),
    ):
        manager.register("train", hook)
    graph = DGraph(
        DGData.from_raw(train.t, torch.stack([train.src, train.dst], 1).int(), train.msg)
    )

    def step(batch) -> None:
        ends, local = (batch.edge_src, batch.edge_dst, batch.neg), batch.global_to_local
        real = batch.nbr_nids[0] >= 0
        centres = torch.cat(ends).unsqueeze(1).expand_as(real)
        edge_index = torch.stack([local(centres[real]), local(batch.nbr_nids[0][real])]).long()
        edges = edge_index, batch.nbr_edge_time[0][real], batch.nbr_edge_x[0][real]
        z = gnn(*memory(batch.unique_nids), *edges)
        new = batch.edge_src, batch.edge_dst, batch.edge_time, batch.edge_x
        descend(
            optimizer,
            link_pred,
            *(z[local(end)] for end in ends),
            lambda: memory.update_state(*new),
        )
        memory.detach()

    def steps() -> Iterator[None]:
        with manager.activate("train"):
            yield from map(step, DGDataLoader(graph, BATCH, hook_manager=manager))

    return steps()


def epoch_seconds(online, train: Events, peers: list[Iterator[None]]) -> list[float]:
    """Of our epoch and of each peer's. They take turns, so the machine's drift meets all alike."""
    seconds, batches, began = [0.0] * (1 + len(peers)), len(train) / BATCH, time.perf_counter()

    def peers_turn(stage: str, done: int, total: int) -> None:
        nonlocal began
        seconds[0] += time.perf_counter() - began
        for index, steps in enumerate(peers, start=1):
            turn = steps if done == total else islice(steps, int(batches / total))
            seconds[index] += timed(partial(list, turn))[0]
        began = time.perf_counter()

    online.fit(train, epochs=1, progress=peers_turn)
    return seconds


@torch.no_grad()
def query_loop(score, observe, queries: Events, negatives) -> float:
    """One forward pass and one call of TGB's evaluator per query, as in TGB's examples."""
    evaluator, figures, lists = Evaluator("tgbl-wiki"), [], iter(negatives)
    for batch in split_chunks(queries, BATCH):
        for src, dst, t in zip(batch.src, batch.dst, batch.t, strict=True):
            scores = score(src[None], torch.cat([dst[None], next(lists)])[None], t)
            asked = {"y_pred_pos": scores[:, 0], "y_pred_neg": scores[:, 1:]}
            figures.append(float(evaluator.eval(asked | {"eval_metric": ["mrr"]})["mrr"]))
        observe(batch)
    return sum(figures) / len(figures)


def stock_score(parts, events: Events, src, candidates, t):
    z = stock_embeddings(parts, events, torch.cat([src, candidates[0]]).unique())
    return parts[2](z(src.expand_as(candidates)), z(candidates)).view(1, -1)


def main() -> None:
    torch.manual_seed(0)
    events = events_of("Wikipedia")
    # The peers need at least one edge feature.
    events = Events(events.src, events.dst, events.t, torch.zeros(len(events), 1))
    train, val, _ = tgb_split(events)
    queries, pages = val[:QUERIES], events.dst.unique()
    negatives = [pages[pages != dst] for dst in queries.dst]
    ours, stock = (stock_tgn(events.num_nodes, 1, dim=DIM) for _ in range(2))
    settings = {"advance": "event", "loss": "bce", "batch_size": BATCH}
    online = tgplug.OnlineMetaWrapper(tgplug.from_tgn(*ours), fit_lr=LR, **settings)
    peers = [pyg_epoch(stock, train), tgm_epoch(train, events.num_nodes)]
    epoch, pyg, tgm = epoch_seconds(online, train, peers)

    twin = copy.deepcopy(online.model).eval()
    # Ours is over in half a second, so one run of it would be mostly noise.
    copies = [copy.deepcopy(online) for _ in range(5)]
    runs = [timed(partial(evaluate_tgb, one, queries, negatives=negatives)) for one in copies]
    batched, figures = median(seconds for seconds, _ in runs), runs[0][1]
    own_loop, own_mrr = timed(lambda: query_loop(twin.score, twin.observe, queries, negatives))
    # PyG's weights on a state that is built as ours is: by a replay once training is over.
    adopted = evaluate_tgb(tgplug.from_tgn(*stock, history=train), queries, negatives=negatives)
    stock[0].eval()
    stock[1].eval()
    calls = partial(stock_score, stock, events), partial(stock_observe, stock)
    pyg_loop, pyg_mrr = timed(lambda: query_loop(*calls, queries, negatives))
    training, ranking = "A TGN's training epoch", f"TGB evaluation of {QUERIES:,} events"
    apart = f"MRR {figures['mrr']:.3f} / {pyg_mrr:.3f}, each with its own weights and state"
    replayed = f"MRR {figures['mrr']:.3f} / {adopted['mrr']:.3f}, both after a replay"
    same = f"MRR {figures['mrr']:.5f} / {own_mrr:.5f}"
    rows = [
        comparison(training, "PyG's example loop", epoch, pyg, replayed),
        comparison(training, "tgm-lib's TGN", epoch, tgm, "not measured"),
        comparison(ranking, "a loop over queries, on the same model", batched, own_loop, same),
        comparison(ranking, "a loop over queries, on PyG's modules", batched, pyg_loop, apart),
    ]
    record("peers", rows, seeds=[0])


if __name__ == "__main__":
    main()
