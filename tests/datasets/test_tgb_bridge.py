import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from tgb.linkproppred.dataset_pyg import PyGLinkPropPredDataset
from tgb.linkproppred.evaluate import Evaluator
from tgb.linkproppred.negative_generator import NegativeEdgeGenerator
from tgb.utils import info

from tgplug import datasets
from tgplug.datasets.tgb import read_pickled_arrays
from tgplug.errors import DataError, SettingError
from tgplug.io import read_events

COUNT = 60


@pytest.fixture(autouse=True)
def untouched_tgb(monkeypatch):
    """No test may download, write into TGB's folder or add a name to its tables."""
    monkeypatch.setattr("requests.get", lambda *a, **k: pytest.fail("TGB tried to download"))
    files, names = set(Path(info.PROJ_DIR).iterdir()), set(info.DATA_VERSION_DICT)
    yield
    assert set(Path(info.PROJ_DIR).iterdir()) == files
    assert set(info.DATA_VERSION_DICT) == names


def stream(t=None, *, bipartite=False, seed=0):
    ends = np.random.default_rng(seed).integers(9, size=(2, COUNT))
    t = np.arange(COUNT) // 2 if t is None else t
    table = pd.DataFrame({"src": ends[0], "dst": ends[1], "t": t, "w": ends[0] / 3})
    # In two parts, so that sources and destinations interleave in the map.
    _, ids = read_events(table[:3], bipartite=bipartite)
    events, ids = read_events(table, ids=ids)
    x = torch.arange(len(ids)).float()[:, None]
    return datasets.LinkDataset(name="shop", events=events, ids=ids, x=x)


def assert_same_as_tgb(folder):
    ours = datasets.load_tgb(folder)
    theirs = PyGLinkPropPredDataset(**datasets.tgb_arguments(folder))
    data = theirs.get_TemporalData()
    for key in ours.events.keys():  # noqa: SIM118
        assert torch.equal(ours.events[key], data[key]), key
    theirs.load_val_ns()
    theirs.load_test_ns()
    assert torch.equal(ours.train_mask, theirs.train_mask)
    for split in ("val", "test"):
        mask = getattr(theirs, f"{split}_mask")
        assert torch.equal(getattr(ours, f"{split}_mask"), mask)
        part = data[mask]
        listed = theirs.negative_sampler.query_batch(part.src, part.dst, part.t, split_mode=split)
        assert [row.tolist() for row in ours.negatives(split)] == listed
    return ours, theirs


@pytest.mark.parametrize("bipartite", [False, True])
def test_an_export_loads_in_tgb_and_comes_back(tmp_path, capfd, bipartite):
    original = stream(bipartite=bipartite)
    state = np.random.get_state()[1].copy()
    folder = datasets.export_tgb(original, tmp_path, num_negatives=20)
    assert (np.random.get_state()[1] == state).all()
    assert capfd.readouterr() == ("", "")
    back, theirs = assert_same_as_tgb(folder)
    assert not list(folder.glob("ml_*"))
    assert (back.name, theirs.num_nodes, back.ids.bipartite) == (
        "tgbl-my-shop",
        len(original.ids),
        bipartite,
    )
    for end in ("src", "dst"):
        assert back.ids.decode(back.events[end]) == original.ids.decode(original.events[end])
        assert torch.equal(back.x[back.events[end]], original.x[original.events[end]])
    assert torch.equal(back.events.msg, original.events.msg)
    assert set(torch.cat([*back.negatives("test")]).tolist()) <= set(back.events.dst.tolist())
    scores = {"y_pred_pos": np.array([1.0]), "y_pred_neg": np.array([[2.0, 0.0]])}
    assert Evaluator(theirs.name).eval(scores | {"eval_metric": ["mrr"]})["mrr"] == 0.5
    assert datasets.load("tgbl-my-shop", tmp_path).ids == back.ids


@pytest.mark.parametrize(
    ("t", "expected"),
    [
        (1e9 + np.arange(COUNT) / 4, 10**11 + 25 * np.arange(COUNT)),
        (1 + np.arange(COUNT) * 2.0**-52, np.arange(COUNT)),
        (17 * 10**17 + 1001 * np.arange(COUNT), 17 * 10**17 + 1001 * np.arange(COUNT)),
    ],
)
def test_times_become_whole_and_keep_their_order(tmp_path, t, expected):
    back, _ = assert_same_as_tgb(datasets.export_tgb(stream(t), tmp_path, strategy="rnd"))
    assert back.events.t.tolist() == expected.tolist()


def test_a_second_export_leaves_nothing_stale(tmp_path):
    assert_same_as_tgb(datasets.export_tgb(stream(), tmp_path, name="yago-tkg-thg"))
    graph = datasets.synthetic_open_graph(num_tasks=2, nodes_per_class=4)
    back, theirs = assert_same_as_tgb(datasets.export_tgb(graph, tmp_path, name="yago-tkg-thg"))
    assert torch.equal(back.events.dst, graph.events.dst)
    assert "msg" not in back.events
    assert theirs.edge_feat.tolist() == [[0.0]] * len(graph.events.t)


def test_what_tgb_cannot_take_is_refused(tmp_path):
    for name in ("wiki", "tgbl-?"):
        with pytest.raises(SettingError, match="name="):
            datasets.export_tgb(stream(), tmp_path, name=name)
    with pytest.raises(DataError, match="distinct times"):
        datasets.export_tgb(stream(np.zeros(COUNT)), tmp_path)
    assert not list(tmp_path.iterdir())


LAYOUTS = {
    "tgbl-wiki": "{a},{b},{t}.0,0,0.5,{a}",
    "tgbl-uci": "{a},{b},{t},0,0.0",
    "tgbl-review": "{t},u{a},p{b},4",
    "tgbl-coin": "{t},0x{a},0x{b},{t}",
    "tgbl-comment": "{t},u{a},u{b},50,{a}",
    "tgbl-flight": "{t},K{a},K{b},AB12,A320",
}


def official(root, name):
    """A folder as TGB publishes it, with negatives from TGB's generator on TGB's own parse."""
    folder, version = root / name.replace("-", "_"), "_v2" * (info.DATA_VERSION_DICT[name] == 2)
    folder.mkdir()
    ends = np.random.default_rng(1).integers(1, 9, size=(COUNT, 2))
    lines = [LAYOUTS[name].format(a=a, b=b, t=n // 2) for n, (a, b) in enumerate(ends)]
    (folder / f"{name}_edgelist{version}.csv").write_text("\n".join(["header", *lines]) + "\n")
    if name == "tgbl-flight":
        airports = [f"K{n},type{n % 4},land{n % 7},US-NY,{n},2" for n in range(1, 9)]
        (folder / "airport_node_feat_v2.csv").write_text("\n".join(["header", *airports]))
    theirs = PyGLinkPropPredDataset(**datasets.tgb_arguments(folder))
    data, state = theirs.get_TemporalData(), np.random.get_state()
    generator = NegativeEdgeGenerator(
        name,
        int(data.dst.min()),
        int(data.dst.max()),
        6,
        "hist_rnd",
        0,
        0.5,
        data[theirs.train_mask],
    )
    for split in ("val", "test"):
        generator.generate_negative_samples(
            data[getattr(theirs, f"{split}_mask")], split, str(folder)
        )
        (folder / f"{name}_{split}_ns.pkl").rename(folder / f"{name}_{split}_ns{version}.pkl")
    np.random.set_state(state)
    return folder


@pytest.mark.parametrize("name", LAYOUTS)
def test_official_layouts_read_as_in_tgb(tmp_path, name):
    ours, theirs = assert_same_as_tgb(official(tmp_path, name))
    assert "msg" in ours.events
    assert ours.x is theirs.node_feat is None or torch.equal(ours.x, theirs.node_feat)
    assert ours.ids.bipartite == (name in ("tgbl-wiki", "tgbl-uci"))
    assert ours.ids.decode(ours.events.dst[:1])[0].endswith("5")


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def test_no_file_in_the_folder_runs_code(tmp_path):
    folder = official(tmp_path, "tgbl-wiki")
    for file in folder.glob("*.pkl"):
        file.write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    dataset = datasets.load("tgbl-wiki", tmp_path)
    with pytest.raises(DataError, match="asks to run"):
        dataset.negatives("val")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps({}), "no negatives for the event"),
        (pickle.dumps({1: np.array([{}])}), "not of numbers"),
        (pickle.dumps({(1, 2, 3): np.arange(9)})[:-9], "not a pickle of arrays"),
        (pickle.dumps({(1, 2, 3): np.array([99])}), "unknown nodes"),
        (None, "is missing"),
    ],
)
def test_wrong_negatives_are_named(tmp_path, content, message):
    file = datasets.export_tgb(stream(), tmp_path) / "tgbl-my-shop_val_ns.pkl"
    file.write_bytes(content) if content else file.unlink()
    with pytest.raises(DataError, match=message):
        datasets.load_tgb(file.parent).negatives("val")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_pickles_of_every_protocol(tmp_path, protocol):
    lists = [np.array([3, 400], ">i4"), np.zeros(0), [5]]
    content = {(np.int64(n), np.float64(2)): nodes for n, nodes in enumerate(lists)}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content, protocol))
    found = read_pickled_arrays(tmp_path / "a.pkl")
    assert [found[n, 2].tolist() for n in range(3)] == [[3, 400], [], [5]]


def test_a_broken_or_empty_folder_is_named(tmp_path):
    with pytest.raises(DataError, match="0 TGB data sets"):
        datasets.load_tgb(tmp_path)
    (tmp_path / "tgbl-coin_edgelist_v2.csv").write_text("header\n1,a\n")
    with pytest.raises(DataError, match="not in the layout of tgbl-coin"):
        datasets.load_tgb(tmp_path)


def test_the_pinned_version_is_read(tmp_path):
    folder = official(tmp_path, "tgbl-review")
    (folder / "tgbl-review_edgelist_v3.csv").write_text("header\n1,a,b,4\n")
    assert len(datasets.load_tgb(folder).events.t) == COUNT
    (folder / "tgbl-review_edgelist_v2.csv").unlink()
    with pytest.warns(UserWarning, match="version 3 of tgbl-review, but py-tgb uses version 2"):
        assert len(datasets.load_tgb(folder).events.t) == 1


def test_a_second_load_parses_nothing_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("tgplug.datasets.files.SMALLEST_CACHED_BYTES", 0)
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: str(tmp_path / "cache"))
    folder = official(tmp_path, "tgbl-flight")
    first, _ = assert_same_as_tgb(folder)
    with monkeypatch.context() as patch:
        patch.setattr("tgplug.datasets.tgb._parse", lambda *_: pytest.fail("parsed"))
        second, _ = assert_same_as_tgb(folder)
    assert second.ids == first.ids and torch.equal(second.x, first.x)
    for entry in (tmp_path / "cache").rglob("*.npz"):
        entry.write_bytes(entry.read_bytes()[:-40])
    assert_same_as_tgb(folder)
    with (folder / "tgbl-flight_edgelist_v2.csv").open("a") as file:
        file.write("99,K1,K2,AB12,A320\n")
    assert len(datasets.load_tgb(folder).events.t) == COUNT + 1


def test_negatives_are_a_sequence(tmp_path):
    negatives = datasets.load_tgb(official(tmp_path, "tgbl-coin")).negatives("val")
    rows = [row.tolist() for row in negatives]
    assert negatives[-1].dtype == torch.int64
    assert [row.tolist() for row in negatives[2:]] == rows[2:]
    assert negatives[torch.tensor(1)].tolist() == negatives[np.int64(1)].tolist() == rows[1]
