"""MRR on Wikipedia under TGB's protocol, from the command that a user would run."""

import argparse
from statistics import mean, stdev

from benchmarks.record import record
from benchmarks.speed.commands import run

HEURISTICS = [
    "tgb wikipedia.csv --model edgebank --batch-size 200",
    "tgb wikipedia.csv --model recency --batch-size 1",
]


def row(command: str, seeds: tuple[int, ...]) -> dict:
    results, figures = [run(f"{command} --seed {seed}")[0] for seed in seeds], {}
    for label, key in (("Validation MRR", "val_mrr"), ("Test MRR", "test_mrr")):
        values = [result[key] for result in results]
        figures[label] = f"{mean(values):.4f}" + (f" ± {stdev(values):.4f}" if values[1:] else "")
    return {"Command": f"`tgplug {command}`", **figures}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = tuple(range(parser.parse_args().seeds))
    rows = [row(command, seeds[:1]) for command in HEURISTICS]
    record("tgb", [*rows, row("tgb wikipedia.csv --batch-size 1", seeds)], seeds=list(seeds))
