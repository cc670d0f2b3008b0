"""MRR on Wikipedia under TGB's protocol, from the command that a user would run."""

from statistics import mean, stdev

from benchmarks.commands import HEURISTICS, run
from benchmarks.record import record

SEEDS = (0, 1, 2)


def row(command: str, seeds: tuple[int, ...]) -> dict:
    results, figures = [run(f"{command} --seed {seed}")[0] for seed in seeds], {}
    for label, key in (("Validation MRR", "val_mrr"), ("Test MRR", "test_mrr")):
        values = [result[key] for result in results]
        figures[label] = f"{mean(values):.4f}" + (f" ± {stdev(values):.4f}" if values[1:] else "")
    return {"Command": f"`tgplug {command}`", **figures}


if __name__ == "__main__":
    rows = [row(command, SEEDS[:1]) for command in HEURISTICS]
    record("tgb", [*rows, row("tgb wikipedia.csv --batch-size 1", SEEDS)], seeds=list(SEEDS))
