"""Draws the charts in `docs/assets/charts` from the files in `benchmarks/results`."""

import json
import textwrap
from collections.abc import Callable
from dataclasses import dataclass

import matplotlib.style
import pandas as pd
from matplotlib.figure import Figure

from benchmarks.results import load
from benchmarks.tables import ROOT, class_rows, default_model, mean_ap

FOLDER = ROOT / "docs" / "assets" / "charts"


@dataclass(frozen=True)
class Chart:
    """Grouped bars. `values` maps each bar's name to its height in each group."""

    label: str
    values: dict[str, dict[str, float]]
    digits: int = 2
    sideways: bool = False

    @property
    def description(self) -> str:
        """Kept in the image, so that a test can tell whether it is up to date."""
        return json.dumps({self.label: self.values})

    def draw(self) -> Figure:
        figure = Figure()
        axes = figure.subplots()
        frame = pd.DataFrame(self.values)
        if self.sideways:
            figure.set_figheight(1 + 0.13 * frame.size)
            frame.plot.barh(ax=axes, width=0.85, legend=False, xlabel=self.label).invert_yaxis()
        else:
            frame.plot.bar(ax=axes, rot=0, width=0.85, legend=False, ylabel=self.label)
        for bars in axes.containers:
            axes.bar_label(bars, fmt=f"%.{self.digits}f", fontsize=8, padding=1)
        figure.legend(loc="outside upper center", ncols=3 if len(self.values) == 3 else 2)
        return figure


def recall(rows: list[dict], **wanted: str) -> dict[str, float]:
    return {row["data"]: row["recall@20"][0] for row in rows if wanted.items() <= row.items()}


def own_loop() -> Chart:
    names = {"Frozen": "frozen", "Own loop at 0.001": "its own loop", "`update`": "update"}
    rows = load("own_loop")["rows"]
    bars = {
        name: {row["data"]: float(row[column].partition(" ")[0]) for row in rows}
        for column, name in names.items()
    }
    return Chart("MRR", bars)


def headline() -> Chart:
    updates = load("updates")["rows"]
    frozen = recall(updates, model="attentive", strategy="frozen")
    default = recall(default_model("default"))
    names = "recency", "popularity", "edgebank"
    rules = [recall(load("backbones")["rows"], model=name) for name in names]
    bars = {
        "frozen model": frozen,
        "with updates": recall(updates, model="attentive", strategy="default"),
        "with updates and the prior": {data: default[data] for data in frozen},
        "best untrained rule": {data: max(rule[data] for rule in rules) for data in frozen},
    }
    return Chart("Recall@20", bars)


def rivals() -> Chart:
    rows = load("rivals")["rows"] + default_model("default")
    logs = recall(rows, model="boosted")

    def shortened(model: str) -> dict[str, float]:
        found = recall(rows, model=model)
        return {data.replace(" with its ", " with\n"): found[data] for data in logs}

    names = {"boosted": "boosted ranker", "prior alone": "prior alone", "default": "the default"}
    return Chart("Recall@20", {name: shortened(model) for model, name in names.items()})


def baselines() -> Chart:
    def column(results: str, key: str) -> dict[str, float]:
        return {row["baseline"]: float(row[key]) for row in load(results)["rows"]}

    bars = {
        "published": column("baselines", "Published Recall@20"),
        "ours": column("baselines", "Recall@20"),
    }
    return Chart("Recall@20 on Wikipedia", bars, sideways=True)


def new_nodes() -> Chart:
    rows = load("links_new_nodes")["rows"]
    bars = {
        kind: {textwrap.fill(row["model"], 26): float(row[f"AP, {kind}"]) for row in rows}
        for kind in ("random", "historical", "inductive")
    }
    return Chart("AP on the links of new nodes", bars, sideways=True)


def classes() -> Chart:
    names = {
        "evidence (default)": "the default",
        "label propagation": "label propagation",
        "joint": "joint training",
        "vote": "a vote of the neighbours",
    }
    bars = {
        title: {row["Graph"]: mean_ap(row) for row in class_rows() if row["Strategy"] == name}
        for name, title in names.items()
    }
    return Chart("Class-incremental AP (%)", bars, digits=0)


CHARTS: dict[str, Callable[[], Chart]] = {
    "own-loop": own_loop,
    "headline": headline,
    "rivals": rivals,
    "baselines": baselines,
    "new-nodes": new_nodes,
    "classes": classes,
}

if __name__ == "__main__":
    matplotlib.style.use(ROOT / "docs" / "assets" / "plots.mplstyle")
    for name, make in CHARTS.items():
        chart = make()
        chart.draw().savefig(FOLDER / f"{name}.png", metadata={"Description": chart.description})
