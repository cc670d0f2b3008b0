"""MRR on Wikipedia under TGB's protocol, from the command that a user would run."""

from benchmarks.commands import HEURISTICS, run
from benchmarks.record import record


def row(command: str) -> dict:
    result, _ = run(command)
    figures = {"Validation MRR": result["val_mrr"], "Test MRR": result["test_mrr"]}
    return {"Command": f"`tgplug {command}`", **figures}


if __name__ == "__main__":
    commands = [*HEURISTICS, "tgb wikipedia.csv --batch-size 1"]
    record("tgb", [row(command) for command in commands], seeds=[0])
