"""Rewrites the tables between `<!-- table NAME -->` and `<!-- end -->` from the results.

python -m benchmarks tables [PAGE ...]
"""

import re
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import results
from benchmarks.results import find, load

ROOT = Path(__file__).parents[1]
GRIDS = results.FOLDER / "README.md"
PAGES = [
    page
    for page in (ROOT / "README.md", GRIDS, *sorted(ROOT.glob("docs/**/*.md")))
    if "<!-- table " in page.read_text("utf-8")
]
_REGION = re.compile(r"(<!-- table (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_MAIN = {"recall@20": "Recall@20", "ndcg@20": "NDCG@20"}
_GROUPS = {f"{g.lower()}/recall@20": g for g in ("Repeat", "Novel", "Q1", "Q2", "Q3", "Q4")}
_SHAPES = [
    ("Repeated visits", "Wikipedia", _MAIN),
    ("Messages", "CollegeMsg", _MAIN),
    ("Links that never repeat", "Bitcoin-OTC", _MAIN),
    ("A sparse catalogue", "Beauty", _MAIN),
    ("A sparse catalogue", "Beauty with its item table", _MAIN),
    ("A dense catalogue", "MovieLens", _MAIN),
    ("Baskets", "Groceries", _MAIN),
    ("Typed events", "ICEWS14", {"mrr": "MRR"}),
    ("Typed facts that last", "YAGO", {"mrr": "MRR"}),
    *(
        (f"Cold items, {among}", f"{data} with its item table", {metric: "Recall@20"})
        for among, metric in (
            ("alone", "cold recall@20"),
            ("among all", "cold recall@20, among all"),
        )
        for data in ("Beauty", "Groceries")
    ),
]

Rows = list[dict]
Layout = Callable[[Rows], Rows]


def markdown(rows: Rows) -> str:
    def cell(value: object) -> str:
        return f"{round(value, 4):g}" if isinstance(value, float) else str(value)

    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [[name[:1].upper() + name[1:] for name in columns], ["---"] * len(columns)]
    lines += [[cell(row.get(name, "")) for name in columns] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def with_spread(mean: float, deviation: float | None = None) -> str:
    return f"{mean:.3f}" if deviation is None else f"{mean:.3f} ± {deviation:.3f}"


def scores(rows: Rows, label: str) -> Rows:
    return [
        {"data": row["data"], label: row[label]}
        | {title: with_spread(*row[key]) for key, title in _MAIN.items()}
        for row in rows
    ]


def recalls(label: str, *shown: str) -> Layout:
    """Recall@20, with a row for each of `shown` and a column for each data set."""
    return lambda rows: [
        {label: f"`{name}`"}
        | {row["data"]: with_spread(*row["recall@20"]) for row in rows if row[label] == name}
        for name in shown
    ]


def default_model(strategy: str) -> Rows:
    """Its rows in the table of updates, under the name of the `strategy`."""
    wanted = {"model": "attentive + prior", "strategy": strategy}
    rows = load("updates")["rows"]
    return [row | {"model": strategy} for row in rows if wanted.items() <= row.items()]


def updates(rows: Rows) -> Rows:
    lines: dict[tuple[str, str], dict] = {}
    for row in rows:
        line = lines.setdefault((row["data"], row["model"]), {k: row[k] for k in ("data", "model")})
        line |= {
            f"{name}, {row['strategy']}": with_spread(*row[key]) for key, name in _MAIN.items()
        }
    return list(lines.values())


def groups(rows: Rows) -> Rows:
    return [
        {"model": row["model"]} | {title: f"{row[key][0]:.3f}" for key, title in _GROUPS.items()}
        for row in rows
        if row["data"] == "Wikipedia"
    ]


def baselines_headline(rows: Rows) -> Rows:
    with_prior = load("baselines_with_prior")["rows"]
    # MF's one published figure stands in two rows, so the range would count it twice.
    once = [row for row in rows if row["baseline"] != "MF, retrained"]
    columns = {
        "Published": [row["Published Recall@20"] for row in once],
        "Ours": [row["Recall@20"] for row in once],
        "Ours, with the prior": [row["Recall@20"] for row in with_prior],
    }
    summaries = {"Lowest": min, "Median": statistics.median, "Highest": max}
    return [
        {f"Recall@20 of {len(once)} baselines": name}
        | {title: f"{summary(map(float, values)):.3f}" for title, summary in summaries.items()}
        for name, values in columns.items()
    ]


def without(*columns: str) -> Layout:
    """The layout that leaves out each column whose name starts with one of these."""
    return lambda rows: [{k: row[k] for k in row if not k.startswith(columns)} for row in rows]


def default_updates(rows: Rows) -> Rows:
    return without("Speed-up")([row for row in rows if row["Work"].endswith("defaults")])


def classes(rows: Rows) -> Rows:
    shown = "Model", "Strategy", "AP", "AF", "BWT", "Just learned", "Task-aware AP"
    return [
        {name: row[name] for name in shown}
        | {"AP": f"{row['AP']} ± {row['AP, standard deviation']}"}
        | {"CPU s": row["CPU seconds, one thread"], "Stored kB": row["Stored bytes"] // 1000}
        for row in rows
    ]


def class_rows() -> Rows:
    """Our strategies and their rivals on the four graphs."""
    return load("classes")["rows"] + load("classes_rivals")["rows"]


def mean_ap(row: dict) -> float:
    return float(row["AP"].partition(" ")[0])


def classes_headline(_: Rows) -> Rows:
    shown = "evidence (default)", "label propagation", "joint", "vote", "analytic", "majority"
    return [
        {"AP": name} | {row["Graph"]: row["AP"] for row in class_rows() if row["Strategy"] == name}
        for name in shown
    ]


def continual_headline(rows: Rows) -> Rows:
    shown = "joint", "rebalanced", "er-gnn", "lwf", "ewc", "nforgot", "finetune"
    found = {row["Strategy"]: row for row in classes(rows) if row["Model"] == "TGAT"}
    columns = "Strategy", "AP", "Task-aware AP"
    return [{key: found[name][key] for key in columns} for name in shown]


def reader(rows: Rows) -> Rows:
    titles = {
        "rows": "Rows",
        "tgplug_seconds": "`read_events` (s)",
        "pandas_seconds": "`read_csv` (s)",
        "time_ratio": "Ratio",
        "pandas_numbered_sorted_seconds": "`read_csv`, numbering and sorting (s)",
        "tgplug_peak_gb": "Peak (GB)",
    }
    return [{title: row[key] for key, title in titles.items()} for row in rows]


def spread_cells(rows: Rows) -> Rows:
    """Shows each mean with its deviation."""
    titles = _MAIN | {"mrr": "MRR"}
    return [
        {titles.get(k, k): with_spread(*v) if k in titles else v for k, v in row.items()}
        for row in rows
    ]


def shapes() -> Rows:
    """The default on each shape of log, beside the rival that is best in the first metric."""
    ours = default_model("frozen") + default_model("default") + load("typed")["rows"]
    sources = "rivals", "dense", "baskets", "typed_rivals"
    rivals = [row for name in sources for row in load(name)["rows"]]
    rivals += [row | {row["metric"]: row["recall@20"]} for row in load("cold_items")["rows"]]

    def line(shape: str, data: str, metrics: dict[str, str]) -> dict:
        def measured(rows: Rows) -> dict[str, dict]:
            found = (row for row in rows if row["data"] == data and metrics.keys() <= row.keys())
            return {row["model"]: row for row in found if row["model"] != "prior alone"}

        def cell(row: dict) -> str:
            return " / ".join(with_spread(*row[metric]) for metric in metrics)

        best = max(measured(rivals).values(), key=lambda row: row[next(iter(metrics))][0])
        return {
            "shape": shape,
            "data": data,
            "metric": " / ".join(metrics.values()),
            **{name: cell(measured(ours)[name]) for name in ("frozen", "default")},
            "best rival": f"{cell(best)} ({best['model']})",
        }

    return [line(*shape) for shape in _SHAPES]


def front_page() -> Rows:
    """The README's table, which draws on several benchmarks."""

    def recall(data: str, model: str) -> str:
        rows = load("rivals")["rows"] + load("baskets")["rows"] + default_model("default")
        (row,) = (row for row in rows if (row["data"], row["model"]) == (data, model))
        return with_spread(*row["recall@20"])

    def continued(column: str) -> str:
        means = (float(row[column].partition(" ")[0]) for row in load("own_loop")["rows"])
        return with_spread(statistics.mean(means))

    def cost(column: str) -> str:
        values = [row[column] for row in load("own_loop_cost")["rows"]]
        return f"{min(values)} to {max(values)}"

    def mrr(options: str) -> str:
        row = find("tgb", Command=f"`tgplug tgb wikipedia.csv {options}`")
        return with_spread(*map(float, row["Test MRR"].split(" ± ")))

    def new_classes(graph: str) -> tuple[str, str, str]:
        rivals = [row for row in load("classes_rivals")["rows"] if row["Graph"] == graph]
        best = max(rivals, key=mean_ap)
        name = {"joint": "training on all tasks together"}.get(best["Strategy"], best["Strategy"])
        return (
            f"New classes on {graph}, accuracy among all classes in percent",
            find("classes", Graph=graph, Strategy="evidence (default)")["AP"],
            f"{best['AP']} for {name}, with the same labels",
        )

    counts = find("typed_rivals", data="ICEWS14", model="blend of typed counts")
    beauty = "Beauty with its item table"
    rows = [
        (
            "`update` of a PyG TGN that its owner trained, mean MRR on four logs",
            continued("`update`"),
            f"{continued('Frozen')} frozen, and {continued('Own loop at 0.001')} for its own loop "
            "continued",
        ),
        (
            "The time of that update, in passes of its own loop",
            cost("Ratio"),
            f"Retraining takes as long as {cost('Retraining for 5 epochs, in updates')} updates",
        ),
        (
            "Links on Wikipedia, Recall@20",
            recall("Wikipedia", "default"),
            f"{recall('Wikipedia', 'boosted')} for a boosted ranker",
        ),
        (
            "Links on Amazon Beauty with item attributes, Recall@20",
            recall(beauty, "default"),
            f"{recall(beauty, 'boosted')} for a boosted ranker",
        ),
        (
            "Typed events on ICEWS14, filtered MRR with frozen weights",
            with_spread(*find("typed", data="ICEWS14", model="frozen")["mrr"]),
            f"{with_spread(*counts['mrr'])} for a {counts['model']}",
        ),
        (
            "Baskets of groceries, Recall@20",
            recall("Groceries", "default"),
            f"{recall('Groceries', 'boosted')} for a boosted ranker, which is ahead",
        ),
        (
            "Wikipedia under TGB's protocol with batches of 1, test MRR",
            mrr("--batch-size 1"),
            f"{mrr('--model recency --batch-size 1')} for a recency rule with the same batches",
        ),
        new_classes("Newsgroups"),
        new_classes("DBLP"),
    ]
    return [dict(zip(("Test", "Ours", "Beside"), row, strict=True)) for row in rows]


# A table's name, the result that it shows, and how. Any other name shows that result as it is.
LAYOUTS: dict[str, tuple[str, Layout]] = {
    "continual": ("continual", classes),
    "reader": ("reader", reader),
    "ablation": ("ablation", lambda rows: scores(rows, "strategy")),
    "backbones": ("backbones", lambda rows: scores(rows, "model")),
    "rivals": ("rivals", lambda rows: scores(rows, "model")),
    "groups": ("backbones", groups),
    "ablation_headline": (
        "ablation",
        recalls("strategy", "frozen", "retrain", "finetune", "tgonline", "tgonline-paper"),
    ),
    "baselines_headline": ("baselines", baselines_headline),
    "classes_headline": ("classes", classes_headline),
    "classes_ablation_headline": ("classes_ablation", without("Balanced", "Task-aware AF", "MMD")),
    "continual_headline": ("continual", continual_headline),
    "continual_step_headline": ("continual_step", without("With", "Ratio")),
    "links_headline": ("links_all", without("AUC")),
    "update_cost_headline": ("update_cost", default_updates),
    "acceleration_headline": ("acceleration", without("Accuracy", "Speed-up")),
    "updates": ("updates", updates),
    **{
        name: (name, spread_cells)
        for name in ("baskets", "cold_items", "dense", "typed", "typed_rivals")
    },
}
# These draw on several results.
SUMMARIES = {"front_page": front_page, "shapes": shapes}


def table(name: str) -> str:
    if name in SUMMARIES:
        return f"\n{markdown(SUMMARIES[name]())}\n"
    source, layout = LAYOUTS.get(name, (name, list))
    report = load(source)
    hardware = report["hardware"]
    method = (
        f"`{report['command']}` · seeds {', '.join(map(str, report['seeds']))} · "
        f"{hardware['cpu']}, {hardware['threads']} of {hardware['cores']} threads · "
        f"torch {report['versions']['torch']}"
    )
    return f"\n{markdown(layout(report['rows']))}\n<small>{method}</small>\n\n"


def rewritten(page: Path) -> str:
    text = page.read_text("utf-8")
    if page.resolve() == GRIDS.resolve():
        for name in results.names():
            if f"<!-- table {name} -->" not in text:
                text += f"\n## {name}\n\n<!-- table {name} -->\n<!-- end -->\n"
    return _REGION.sub(lambda region: region[1] + table(region[2]) + region[3], text)


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:] or PAGES):
        page.write_text(rewritten(page), "utf-8")
