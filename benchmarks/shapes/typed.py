"""The default model on temporal knowledge graphs, under their published protocol.

Each fact is asked in both directions, one time step ahead, against all nodes but the other true
answers of that step. The model is fitted on the training split. Published figures have frozen
weights, so those stand apart from `update`.
"""

import argparse
import copy
from collections.abc import Callable
from functools import cache, lru_cache, partial

import pandas as pd
import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from benchmarks.accuracy.links import Runs, spread
from benchmarks.record import data_file, record
from tgplug import OnlineMetaWrapper, RecencyPrior
from tgplug.evaluation import OnlineResult, PeriodResult
from tgplug.graph import Events, as_events
from tgplug.models import build_model

GRAPHS = {"ICEWS14": "icews14.csv.gz", "YAGO": "yago.csv.gz"}
STRATEGIES = {"frozen": OnlineMetaWrapper.observe, "default": OnlineMetaWrapper.update}
QUESTIONS_AT_ONCE = 1024

Score = Callable[[Tensor, Tensor], Tensor]
"""From sources [B] and types [B] to the scores [B, N] of all nodes."""


@cache
def steps_of(data: str) -> dict[str, list[Events]]:
    """The time steps of `train`, `valid` and `test`. A reversed fact has a type of its own."""
    facts = pd.read_csv(data_file(GRAPHS[data]))
    reverse = facts.rename(columns={"source": "destination", "destination": "source"})
    reverse["edge_type"] += facts.edge_type.max() + 1
    steps: dict[str, list[Events]] = {"train": [], "valid": [], "test": []}
    columns = {"src": "source", "dst": "destination", "t": "time", "edge_type": "edge_type"}
    for (_, split), step in pd.concat([facts, reverse]).groupby(["time", "split"]):
        fields = {name: torch.tensor(step[column].to_numpy()) for name, column in columns.items()}
        steps[split].append(as_events(TemporalData(**fields)))
    return steps


@cache
def all_facts(data: str) -> Events:
    return Events.cat([step for split in steps_of(data).values() for step in split])


def reciprocal_ranks(score: Score, step: Events, every: int = 1) -> Tensor:
    """Of the facts that answer each `every`th question of `step`. Ties get their mean rank."""
    asked = torch.stack([step.src, step.attributes["edge_type"]], dim=1)
    questions, question_of = asked.unique(dim=0, return_inverse=True)
    ranks = []
    for chunk in torch.arange(0, len(questions), every).split(QUESTIONS_AT_ONCE):
        is_asked = torch.isin(question_of, chunk)
        row = torch.searchsorted(chunk, question_of[is_asked])
        answer = step.dst[is_asked]
        scores = score(*questions[chunk].T.contiguous())
        if scores.isnan().any():
            raise ValueError("A score is NaN.")
        own = scores[row, answer].unsqueeze(1)
        scores[row, answer] = torch.nan  # No true answer is ahead of another, or level with it.
        others = scores[row]
        ranks.append(1 + (others > own).sum(1) + (others == own).sum(1) / 2)
    return 1 / torch.cat(ranks)


@lru_cache(maxsize=1)
def fitted(data: str, seed: int) -> OnlineMetaWrapper:
    past = Events.cat(steps_of(data)["train"])
    model = build_model("attentive", past, num_nodes=all_facts(data).num_nodes, seed=seed)
    return OnlineMetaWrapper(RecencyPrior(model), seed=seed).fit(past)


def scores_of(online: OnlineMetaWrapper, t: Tensor, src: Tensor, edge_type: Tensor) -> Tensor:
    nodes = torch.arange(online.model.num_nodes)
    query = {"edge_type": edge_type}
    return torch.cat(online.ranker.each_block(lambda _, block: block.clone(), src, nodes, t, query))


def run(data: str, strategy: str, seed: int, split: str, every: int) -> OnlineResult:
    """The MRR over the facts of `split`, as one period."""
    online = copy.deepcopy(fitted(data, seed))
    take = partial(STRATEGIES[strategy], online)
    if split == "test":
        for step in steps_of(data)["valid"]:
            take(step)
    ranks = []
    for step in steps_of(data)[split]:
        ranks.append(reciprocal_ranks(partial(scores_of, online, step.t[:1]), step, every))
        take(step)
    metrics = {"mrr": float(torch.cat(ranks).mean())}
    period = PeriodResult(period=0, is_test=True, metrics=metrics, update_seconds=0)
    return OnlineResult(name=strategy, periods=[period])


def main() -> None:
    options = argparse.ArgumentParser(add_help=False)
    part = options.add_argument_group("a part of the table, which is only printed")
    part.add_argument("--data", choices=GRAPHS)
    part.add_argument("--strategy", choices=STRATEGIES)
    part.add_argument("--split", choices=("valid", "test"), default="test")
    part.add_argument("--every", type=int, default=1, help="Ask only every nth question.")
    runs = Runs(__doc__, options=[options])
    asked = runs.arguments
    results: dict[tuple[str, str], list[OnlineResult]] = {}
    for data in [asked.data] if asked.data else GRAPHS:
        for seed in runs.seeds:
            for strategy in [asked.strategy] if asked.strategy else STRATEGIES:
                key = data, strategy, seed, asked.split, asked.every
                results.setdefault((data, strategy), []).append(runs.get(key, partial(run, *key)))
    rows = [
        {"data": data, "model": strategy, **spread(found, "mrr")}
        for (data, strategy), found in results.items()
    ]
    if asked.data or asked.strategy or asked.split != "test" or asked.every > 1:
        print(*rows, sep="\n")
    else:
        record("typed", rows, seeds=runs.seeds)


if __name__ == "__main__":
    main()
