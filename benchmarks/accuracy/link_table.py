"""The standard link table on Wikipedia, trained against uniform and against hard negatives."""

import argparse
import json
from functools import partial
from itertools import product
from pathlib import Path

import torch

import tgplug
from benchmarks.accuracy.links import events_of
from benchmarks.record import record
from benchmarks.tables import with_spread
from tgplug.evaluation import LinkResult, evaluate_links, tgb_split
from tgplug.models import build_model

EPOCHS = 2
HARD = {"negatives": "historical"}
UPDATED = {"update_every": 4000, "strategy": "tgonline", "meta_steps": 0}
ROWS = {
    "edgebank": {},
    "recency": {},
    "attentive": {},
    "attentive, hard negatives": HARD | UPDATED,
    "attentive + prior": {},
    "attentive + prior, hard negatives": HARD,
}


def untrained(name: str, seed: int) -> tgplug.TemporalModel:
    past = tgb_split(events_of("Wikipedia"))[0]
    model = build_model(name.replace(",", " ").split()[0], past, by_last_time=True, seed=seed)
    return tgplug.RecencyPrior(model) if "prior" in name else model


def run(name: str, seed: int, keep: Path | None) -> LinkResult:
    file = keep and keep / f"links_{name}_{seed}.json"
    if file and file.exists():
        return LinkResult(json.loads(file.read_text()))
    model, events = partial(untrained, name), events_of("Wikipedia")
    result = evaluate_links(model, events, name=name, seeds=[seed], epochs=EPOCHS, **ROWS[name])
    print(result.to_markdown("validation"), flush=True)
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(result.runs))
    return result


def table(result: LinkResult, setting: str) -> list[dict[str, str]]:
    lines: dict[str, dict[str, str]] = {}
    for metric, row in product(("ap", "auc"), result.rows()):
        if row["setting"] == setting:
            cell = with_spread(row[metric], row.get(f"{metric}_std")).removesuffix(" (one seed)")
            line = lines.setdefault(row["name"], {"model": row["name"]})
            line[f"{metric.upper()}, {row['negatives']}"] = cell
    return list(lines.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--keep", type=Path, help="Keep finished runs here, and reuse them.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    runs = (run(name, seed, arguments.keep) for seed, name in product(arguments.seeds, ROWS))
    result = sum(runs, LinkResult([]))
    record("links_all", table(result, "transductive"), seeds=arguments.seeds)
    record("links_new_nodes", table(result, "inductive"), seeds=arguments.seeds)


if __name__ == "__main__":
    main()
