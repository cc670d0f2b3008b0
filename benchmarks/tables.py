"""Rewrites the tables between `<!-- table NAME -->` and `<!-- end -->` in the docs.

python -m benchmarks tables [PAGE ...]
"""

import json
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [p for p in sorted(ROOT.glob("docs/**/*.md")) if "<!-- table " in p.read_text("utf-8")]
_REGION = re.compile(r"(<!-- table (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_MAIN = {"recall@20": "Recall@20", "ndcg@20": "NDCG@20"}
_GROUPS = {f"{g.lower()}/recall@20": g for g in ("Repeat", "Novel", "Q1", "Q2", "Q3", "Q4")}


def load(name: str) -> dict:
    return json.loads((ROOT / "benchmarks" / "results" / f"{name}.json").read_text("utf-8"))


def markdown(rows: list[dict]) -> str:
    def cell(value: object) -> str:
        return f"{round(value, 4):g}" if isinstance(value, float) else str(value)

    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [[name[:1].upper() + name[1:] for name in columns], ["---"] * len(columns)]
    lines += [[cell(row.get(name, "")) for name in columns] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def with_spread(mean: float, deviation: float | None = None) -> str:
    return f"{mean:.3f} (one seed)" if deviation is None else f"{mean:.3f} ± {deviation:.3f}"


def by_data_set(rows: list[dict], label: str) -> str:
    """One table for each data set, of means ± standard deviations over seeds."""
    tables = []
    for data in dict.fromkeys(row["data"] for row in rows):
        shown = [
            {data: row[label]} | {t: with_spread(*row[k]) for k, t in _MAIN.items()}
            for row in rows
            if row["data"] == data
        ]
        tables.append(markdown(shown))
    return "\n".join(tables)


def groups(rows: list[dict]) -> str:
    return markdown(
        [
            {"model": row["model"]}
            | {title: f"{row[key][0]:.3f}" for key, title in _GROUPS.items()}
            for row in rows
            if row["data"] == "Wikipedia"
        ]
    )


def classes(rows: list[dict]) -> str:
    shown = "Model", "Strategy", "AP", "AF", "BWT", "Just learned", "Task-aware AP"
    return markdown(
        [
            {name: row[name] for name in shown}
            | {"AP": f"{row['AP']} ± {row['AP, standard deviation']}"}
            | {"CPU s": row["CPU seconds, one thread"], "Stored kB": row["Stored bytes"] // 1000}
            for row in rows
        ]
    )


def reader(rows: list[dict]) -> str:
    titles = {
        "rows": "Rows",
        "tgplug_seconds": "`read_events` (s)",
        "pandas_seconds": "`read_csv` (s)",
        "time_ratio": "Ratio",
        "pandas_numbered_sorted_seconds": "`read_csv`, numbering and sorting (s)",
        "tgplug_peak_gb": "Peak (GB)",
    }
    return markdown([{title: row[key] for key, title in titles.items()} for row in rows])


LAYOUTS = {
    "continual": ("continual", classes),
    "reader": ("reader", reader),
    "ablation": ("ablation", lambda rows: by_data_set(rows, "strategy")),
    "backbones": ("backbones", lambda rows: by_data_set(rows, "model")),
    "rivals": ("rivals", lambda rows: by_data_set(rows, "model")),
    "groups": ("backbones", groups),
}


def table(name: str) -> str:
    source, layout = LAYOUTS.get(name, (name, markdown))
    report = load(source)
    hardware, seeds = report["hardware"], ", ".join(map(str, report["seeds"]))
    method = (
        f"`{report['command']}` · seeds {seeds} · {hardware['cpu']}, {hardware['threads']} of "
        f"{hardware['cores']} threads · torch {report['versions']['torch']}"
    )
    return f"\n{layout(report['rows'])}\n<small>{method}</small>\n\n"


def rewritten(page: Path) -> str:
    return _REGION.sub(lambda m: m[1] + table(m[2]) + m[3], page.read_text("utf-8"))


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:] or PAGES):
        page.write_text(rewritten(page), "utf-8")
