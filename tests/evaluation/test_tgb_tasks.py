"""TGB's typed sets and node affinity, on small folders that py-tgb's own classes read too."""

import json
import sys

import numpy as np
import pytest
import torch
from tgb.linkproppred.dataset_pyg import PyGLinkPropPredDataset
from tgb.linkproppred.evaluate import Evaluator
from tgb.linkproppred.thg_negative_generator import THGNegativeEdgeGenerator
from tgb.linkproppred.tkg_negative_generator import TKGNegativeEdgeGenerator
from tgb.nodeproppred.dataset_pyg import PyGNodePropPredDataset
from tgb.nodeproppred.evaluate import Evaluator as NodeEvaluator
from tgb.utils.info import DATA_NS_STRATEGY_DICT
from torch_geometric.loader import TemporalDataLoader

from tgplug import OnlineMetaWrapper, datasets
from tgplug.cli import main
from tgplug.core import HistoryModel
from tgplug.errors import DataError
from tgplug.evaluation import evaluate_affinity, evaluate_tgb
from tgplug.graph import as_events
from tgplug.graph.events import split_chunks
from tgplug.models import build_model

ROWS = [
    (n // 4, *row) for n, row in enumerate(np.random.default_rng(0).integers(12, size=(120, 3)))
]
TYPED = {
    "tkgl-icews": "{t},{a},{b},{r}",
    "tkgl-yago": "{t},{a},{b},{r}",
    "tkgl-wikidata": "{t},Q{a},Q{b},P{r}",
    "thgl-software": "{t},{a},1{b:02},{r}",
    "thgl-forum": "{t},{a},1{b:02},{r},{a}0,{b}",
}
AFFINITY = {
    "tgbn-trade": ("n{a}", "n{b}", "0.{r}5"),
    "tgbn-genre": ("u{a}", "g{b}", "0.{r}5"),
    "tgbn-reddit": ("u{a}", "s{b}", "20,{r}"),
    "tgbn-token": ("u{a}", "x{b}", "{r}5,1"),
}


def write(folder, name, layout, rows=ROWS):
    lines = [layout.format(t=t, a=a, b=b, r=r % 3) for t, a, b, r in rows]
    folder.mkdir(exist_ok=True)
    (folder / name).write_text("\n".join(["header", *lines]) + "\n")


def typed_set(root, name):
    folder = root / name.replace("-", "_")
    write(folder, f"{name}_edgelist.csv", TYPED[name])
    if name == "tkgl-wikidata":
        write(folder, f"{name}_static_edgelist.csv", "Q{a},Q{b},P9")
    elif name.startswith("thgl"):
        write(folder, f"{name}_nodetype.csv", "{a},0\n1{b:02},1")
    theirs = PyGLinkPropPredDataset(**datasets.tgb_arguments(folder), download=False)
    data, state = theirs.get_TemporalData(), np.random.get_state()
    nodes, shared = (name, 0, theirs.num_nodes - 1), {"num_neg_e": 5, "edge_data": data}
    if name.startswith("thgl"):
        generator = THGNegativeEdgeGenerator(*nodes, theirs.node_type, **shared)
    else:
        strategy = DATA_NS_STRATEGY_DICT[name]
        generator = TKGNegativeEdgeGenerator(*nodes, strategy, partial_path=str(folder), **shared)
    generator.generate_negative_samples(data[theirs.val_mask], "val", str(folder))
    generator.generate_negative_samples(data[theirs.test_mask], "test", str(folder))
    np.random.set_state(state)
    theirs.load_val_ns()
    return folder, theirs


def affinity_set(root, name):
    folder, (source, destination, rest) = root / name.replace("-", "_"), AFFINITY[name]
    write(folder, f"{name}_edgelist.csv", f"{{t}},{source},{destination},{rest}")
    labels = [(t // 2 * 2, a, b, r) for t, a, b, r in ROWS]
    write(folder, f"{name}_node_labels.csv", f"{{t}},{source},{destination},0.{{r}}1", labels)
    arguments = datasets.tgb_arguments(folder)
    PyGNodePropPredDataset(
        **arguments, download=False
    )  # Its first load leaves tgbn-token unscaled.
    return folder, PyGNodePropPredDataset(**arguments, download=False)


class ByType(HistoryModel):
    query_attributes = ("edge_type",)

    def score_rows(self, src, dst, t, edge_type):
        return (dst * (edge_type[:, None] + 1) + src[:, None] + len(self.history)).double().sin()


def trained(name, train):
    model = ByType(1) if name == "by type" else build_model(name, train, dim=8, by_last_time=True)
    model.double().eval().observe(train)
    return model


def online_twins(train):
    return [OnlineMetaWrapper(trained("tgat", train), meta_steps=0, guard=False) for _ in "ab"]


def their_mrr(model, theirs, *, update):
    val, figures = as_events(theirs.get_TemporalData()[theirs.val_mask]), []
    for chunk in split_chunks(val, 10):
        types = chunk.attributes["edge_type"]
        lists = theirs.negative_sampler.query_batch(chunk.src, chunk.dst, chunk.t, types, "val")
        for row, negatives in enumerate(lists):
            candidates = torch.tensor([[chunk.dst[row], *negatives]])
            query = {"edge_type": types[[row]]} if isinstance(model, ByType) else {}
            scores = model.score(chunk.src[[row]], candidates, chunk.t[[row]], **query).detach()
            asked = {"y_pred_pos": scores[:, 0], "y_pred_neg": scores[:, 1:]}
            figures.append(Evaluator(theirs.name).eval(asked | {"eval_metric": ["mrr"]})["mrr"])
        (model.update if update else model.observe)(chunk)
    return np.mean(figures)


@pytest.mark.parametrize("name", TYPED)
def test_typed_sets_load_and_score_as_in_tgb(tmp_path, name):
    _, theirs = typed_set(tmp_path, name)
    ours, data = datasets.load(name, tmp_path), theirs.get_TemporalData()
    order = data.t.argsort(stable=True)
    for key in ("src", "dst", "t", "edge_type", *(["msg"] if name == "thgl-forum" else [])):
        assert torch.equal(ours.events[key], data[key][order]), key
    for mask in ("train_mask", "val_mask", "test_mask"):
        assert torch.equal(getattr(ours, mask), getattr(theirs, mask)[order])
    assert ours.node_type is theirs.node_type is None or ours.node_type.equal(theirs.node_type)
    train, val = ours.events[ours.train_mask], ours.events[ours.val_mask]
    theirs.get_TemporalData = lambda: data if "msg" in val else without_msg(data)
    for model in ("by type", "recency"):
        found = evaluate_tgb(
            trained(model, train), val, negatives=ours.negatives("val"), batch_size=10
        )
        expected = their_mrr(trained(model, train), theirs, update=False)
        assert found["mrr"] == pytest.approx(expected, abs=1e-6)


def without_msg(data):
    return type(data)(src=data.src, dst=data.dst, t=data.t, edge_type=data.edge_type)


def test_online_updates_on_a_typed_set(tmp_path):
    folder, theirs = typed_set(tmp_path, "thgl-forum")
    ours = datasets.load_tgb(folder)
    online, twin = online_twins(ours.events[ours.train_mask])
    val, negatives = ours.events[ours.val_mask], ours.negatives("val")
    found = evaluate_tgb(online, val, negatives=negatives, batch_size=10, update_every=10)
    assert found["mrr"] == pytest.approx(their_mrr(twin, theirs, update=True), abs=1e-6)


def test_all_destinations_are_filtered_by_type(tmp_path):
    ours = datasets.load_tgb(typed_set(tmp_path, "tkgl-icews")[0])
    train, test = ours.events[~ours.test_mask], ours.events[ours.test_mask]
    official = evaluate_tgb(trained("by type", train), test, negatives=ours.negatives("test"))
    assert evaluate_tgb(trained("by type", train), test, destinations=ours.events.dst) == official


def their_labels(theirs):
    """Each split's labels, as they fall due in TGB's example loop."""
    data, due = theirs.get_TemporalData(), {}
    for split in ("train", "val", "test"):
        due[split] = []
        for batch in TemporalDataLoader(data[getattr(theirs, f"{split}_mask")], batch_size=1):
            if batch.t[-1] > theirs.get_label_time() and (
                found := theirs.get_node_label(batch.t[-1])
            ):
                due[split].append(found)
    return due


def their_ndcg(model, events, labels, name, *, update):
    figures, done = [], events.t[0] - 1
    for times, nodes, y in labels:
        if (new := (events.t > done) & (events.t < times[0])).any():
            (model.update if update else model.observe)(events[new])
            done = times[0] - 1
        scores = model.score(nodes, torch.arange(y.size(1)).repeat(len(nodes), 1), times).detach()
        asked = {"y_true": y, "y_pred": scores, "eval_metric": ["ndcg"]}
        figures.append(NodeEvaluator(name).eval(asked)["ndcg"])
    return np.mean(figures)


@pytest.mark.parametrize("name", AFFINITY)
def test_affinity_sets_load_and_score_as_in_tgb(tmp_path, name):
    _, theirs = affinity_set(tmp_path, name)
    ours, data, due = datasets.load(name, tmp_path), theirs.get_TemporalData(), their_labels(theirs)
    for key in ("src", "dst", "t", "msg"):
        assert torch.equal(ours.events[key], data[key]), key
    assert ours.ids.decode(ours.events.src[:1]) == [AFFINITY[name][0].format(a=ROWS[0][1])]
    for split, labels in due.items():
        for (t, nodes, y), (times, their_nodes, their_y) in zip(
            ours.affinities(split), labels, strict=True
        ):
            assert t == times[0] and nodes.equal(their_nodes.sort().values)
            assert y.equal(their_y[their_nodes.argsort()])
    train, val = ours.events[ours.train_mask], ours.events[ours.val_mask]
    for model in ("recency", "tgn"):
        streamed = trained(model, train)
        found = evaluate_affinity(streamed, val, ours.affinities("val"))
        expected = their_ndcg(trained(model, train), val, due["val"], name, update=False)
        assert found["ndcg"] == pytest.approx(expected, abs=1e-6)
        assert streamed.last_time == val.t[-1]


def test_online_updates_on_an_affinity_set(tmp_path):
    folder, theirs = affinity_set(tmp_path, "tgbn-genre")
    ours, due = datasets.load_tgb(folder), their_labels(theirs)["val"]
    online, twin = online_twins(ours.events[ours.train_mask])
    val = ours.events[ours.val_mask]
    found = evaluate_affinity(online, val, ours.affinities("val"), update_every=100)
    assert found["ndcg"] == pytest.approx(their_ndcg(twin, val, due, ours.name, update=True))


def test_missing_or_foreign_labels_are_named(tmp_path):
    folder, _ = affinity_set(tmp_path, "tgbn-genre")
    write(folder, "tgbn-genre_node_labels.csv", "{t},stranger,g{b},1")
    with pytest.raises(DataError, match="'stranger' has labels but no event"):
        datasets.load_tgb(folder)
    (folder / "tgbn-genre_node_labels.csv").unlink()
    with pytest.raises(DataError, match=r"node_labels\.csv is missing"):
        datasets.load_tgb(folder)


@pytest.mark.parametrize(
    ("make", "name", "keys"),
    [
        (typed_set, "tkgl-icews", ["test_mrr", "test_mrr_std"]),
        (affinity_set, "tgbn-genre", ["test_ndcg", "val_last_label_ndcg"]),
    ],
)
def test_the_command_takes_every_task(tmp_path, monkeypatch, capsys, make, name, keys):
    folder, _ = make(tmp_path, name)
    flags = "--model tgat --seeds 2 --epochs 1 --update-every 100 --json"
    monkeypatch.setattr(sys, "argv", ["tgplug", "tgb", str(folder), *flags.split()])
    capsys.readouterr()
    with pytest.raises(SystemExit, match="0"):
        main()
    result = json.loads(capsys.readouterr().out)
    assert all(0 < result[key] < 1 for key in keys)
