import io
import re
import tarfile
from collections import Counter

import numpy as np
import platformdirs
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import TemporalData

from tgplug import datasets
from tgplug.datasets import class_sets
from tgplug.errors import DataError, SettingError

DAY = 86_400


def events(*rows):
    src, dst, t = torch.tensor(rows).T
    return TemporalData(src=src, dst=dst, t=t)


def triples(data):
    return list(zip(data.src.tolist(), data.dst.tolist(), data.t.tolist(), strict=True))


EVENTS = events((0, 1, 9), (2, 3, 1), (1, 4, 5), (3, 4, 7), (2, 5, 8))
LABELS = ["late", "late", "early", "early", None, "other"]


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 4), st.integers(0, 12)), min_size=1),
    st.integers(0, 5),
    st.sampled_from([None, 1, 2]),
    st.sampled_from([0, 2**62]),
)
def test_co_interaction_graph_equals_the_double_loop(log, window, max_links, origin):
    log = sorted(((user, item, origin + t) for user, item, t in log), key=lambda row: row[2])
    expected = []
    for position, (user, item, t) in enumerate(log):
        own = [row for row in log[:position] if row[0] == user][-(max_links or len(log)) :]
        expected += [(item, other, t) for _, other, s in own if t - s <= window and other != item]
    found = datasets.co_interaction_graph(
        *zip(*log, strict=True), window=window, max_links=max_links
    )
    assert Counter(triples(found)) == Counter(expected) and (found.t.diff() >= 0).all()


def test_classes_arrive_in_time_and_an_event_with_its_later_end():
    graph = datasets.build_open_graph(EVENTS, LABELS, tasks=1)
    assert graph.class_names == ("early", "late", "other")
    assert graph.y.tolist() == [1, 1, 0, 0, -1, 2]
    assert [triples(graph.task_events(task)) for task in range(graph.num_tasks)] == [
        [(2, 3, 1), (3, 4, 7)],
        [(1, 4, 5), (0, 1, 9)],
        [(2, 5, 8)],
    ]
    assert graph.mask(0, "train").tolist() == [False, False, True, True, False, False]


def test_classes_in_no_task_are_dropped_with_their_events():
    x = torch.arange(6.0)[:, None]
    graph = datasets.build_open_graph(EVENTS, LABELS, x=x, tasks=[["other"], ["early"]])
    assert graph.n_id.tolist() == graph.x.flatten().tolist() == [2, 3, 4, 5]
    assert triples(graph.events) == [(0, 1, 1), (1, 2, 7), (0, 3, 8)]


def test_each_class_splits_80_10_10_and_small_ones_keep_a_training_node():
    labels = np.repeat([0, 1, 2], [50, 3, 1])
    graph, again, other = (
        datasets.build_open_graph(EVENTS, labels, tasks=1, seed=seed) for seed in (0, 0, 1)
    )
    sizes = [[int(graph.mask(k, s).sum()) for s in ("train", "val", "test")] for k in range(3)]
    assert sizes == [[40, 5, 5], [1, 1, 1], [1, 0, 0]]
    assert torch.equal(graph.split, again.split) and not torch.equal(graph.split, other.split)


def test_each_period_brings_its_largest_new_classes():
    labels = ["big", "big", "small", "small", "big", None]
    log = [(0, 0), (1, 1), (2, 2), (5, 3), (2, 10), (0, 11), (3, 12), (4, 13), (1, 20)]
    item, t = zip(*log, strict=True)
    graph = datasets.build_from_interactions(
        ["u"] * 9, item, t, labels, cuts=[0, 10, 20], classes_per_task=1, window=1
    )
    # Item 4 is not active in its class's period, and item 2 meets no one before its own.
    assert graph.class_names == ("big", "small") and graph.n_id.tolist() == [0, 1, 2, 3]
    assert triples(graph.task_events(0)) == [(1, 0, 1)]
    assert triples(graph.task_events(1)) == [(0, 2, 11), (3, 0, 12)]


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"labels": LABELS[:5]}, DataError, "0 to 4"),
        ({"labels": [None] * 6}, DataError, "needs a label"),
        ({"x": np.ones((5, 2))}, DataError, "each of 6 nodes"),
        ({"x": np.full((6, 2), np.nan)}, DataError, "NaN"),
        ({"tasks": [["late"], ["absent"]]}, SettingError, "occur in labels"),
        ({"tasks": [["late"], ["late"]]}, SettingError, "twice"),
        ({"tasks": 0}, SettingError, "tasks"),
    ],
)
def test_bad_input(change, error, cause):
    with pytest.raises(error, match=cause):
        datasets.build_open_graph(EVENTS, **{"labels": LABELS, "tasks": 1} | change)


def test_the_synthetic_stream_is_seeded_labelled_and_in_task_order():
    graph, again, other = (datasets.synthetic_open_graph(seed=seed) for seed in (0, 0, 1))
    assert graph.name == "synthetic" and (graph.event_task.diff() >= 0).all()
    assert triples(graph.events) == triples(again.events) != triples(other.events)
    assert (graph.y[graph.events.src] == graph.y[graph.events.dst]).float().mean() > 0.75


OTGNET = """u,i,label_u,label_name_u,label_i,label_name_i,ts,idx
1,2,0,a,1,b,20171125235959,0
4,1,2,c,0,a,20171126000001,1
"""


def test_otgnet_files(tmp_path):
    (tmp_path / "mine.csv").write_text(OTGNET)
    assert datasets.load_otgnet(tmp_path / "mine.csv", classes_per_task=2).x.shape == (3, 64)
    np.save(tmp_path / "mine_node.npy", np.arange(5.0)[:, None])
    graph = datasets.load_otgnet(tmp_path / "mine.csv", classes_per_task=2)
    assert graph.n_id.tolist() == graph.x.flatten().tolist() == [1, 2, 4]
    assert graph.node_task.tolist() == [0, 0, 1] and graph.event_task.tolist() == [0, 1]
    assert graph.events.t.diff().tolist() == [2]
    with pytest.raises(SettingError, match="classes_per_task"):
        datasets.load_otgnet(tmp_path / "mine.csv")


@pytest.mark.parametrize(
    ("text", "features", "cause"),
    [
        ("a,b\n1,2\n", None, "label_u"),
        (OTGNET + "1,2,1,a,1,b,5,2\n", None, "node 1 two labels"),
        (OTGNET + "1,x,0,a,1,b,5,2\n", None, "'x'"),
        (OTGNET + "1,-2,0,a,1,b,5,2\n", None, "negative node"),
        (OTGNET + "1,2,0,a,1,b,,2\n", None, "without a time"),
        (OTGNET, np.ones((4, 2)), "no feature row for node 4"),
        (OTGNET, np.array([{}], dtype=object), "not a NumPy array of numbers"),
    ],
)
def test_broken_otgnet_files(tmp_path, text, features, cause):
    (tmp_path / "reddit.csv").write_text(text)
    if features is not None:
        np.save(tmp_path / "reddit_node.npy", features)
    with pytest.raises(DataError, match=cause):
        datasets.load_otgnet(tmp_path / "reddit.csv")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(platformdirs, "user_cache_dir", lambda name: str(tmp_path / "cache"))
    monkeypatch.setattr("tgplug.datasets.files.SMALLEST_CACHED_BYTES", 0)
    return tmp_path / "cache"


def write_archive(file):
    posts = [
        ("cats", 1, "ann", "", "purr whiskers garden"),
        ("cats", 2, "bob", "<1@x> <unknown@x>", "purr whiskers"),
        ("dogs", 3, "ann", "", "bark garden"),
        ("dogs", 4, "cy", "<5@x>", "Ann writes:\n> purr whiskers\nbark garden\n-- \npurr"),
        ("cats", 5, "di", "", "purr whiskers bark"),
        ("dogs", 12, "ann", "", "bark"),
        ("cats", 13, "ed", "", "in two groups"),
        ("dogs", 13, "ed", "", "in two groups"),
    ]
    with tarfile.open(file, "w:gz") as tar:
        for group, day, author, references, body in posts:
            text = (
                f"Newsgroups: {group}\nFrom: {author}@secret.example\nMessage-ID: <{day}@x>\n"
                f"References: {references}\nDate: {day} Apr 93 01:00:00 +0100\n\n{body}\n"
            )
            member = tarfile.TarInfo(f"20_newsgroups/{group}/{day}")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return file


def test_the_newsgroups_recipe_and_its_cache(tmp_path, cache, monkeypatch):
    graph = datasets.load_newsgroups(write_archive(tmp_path / "n.tgz"), classes_per_task=1)
    april = 733_622_400
    assert triples(graph.events) == [(1, 0, april + DAY), (2, 0, april + 2 * DAY)]
    assert [graph.class_names[c][0] for c in graph.y] == list("ccddcd")
    # Quoted lines and the signature are no part of a post.
    torch.testing.assert_close(graph.x[2], graph.x[3])
    (entry,) = cache.rglob("*.*")
    assert not any("secret".encode(code) in entry.read_bytes() for code in ("utf-8", "utf-32-le"))
    with monkeypatch.context() as patch:
        patch.setattr(class_sets, "_derive_from_posts", None)
        assert torch.equal(datasets.load_newsgroups(tmp_path / "n.tgz").x, graph.x)
    entry.write_bytes(b"damaged")
    assert torch.equal(datasets.load_newsgroups(tmp_path / "n.tgz").x, graph.x)


def test_the_archive_is_downloaded_once(tmp_path, cache, monkeypatch):
    asked = []

    def download(url, file, pooch):
        asked.append(url)
        write_archive(file)

    monkeypatch.delenv("TGPLUG_DATA", raising=False)
    monkeypatch.setattr("pooch.core.choose_downloader", lambda *_, **__: download)
    assert datasets.load_newsgroups().num_nodes == datasets.load_newsgroups().num_nodes == 6
    assert asked == [class_sets.UCI_URL]


def test_a_cut_off_archive(tmp_path, cache):
    file = write_archive(tmp_path / "n.tgz")
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(DataError, match="not a whole tar archive"):
        datasets.load_newsgroups(file)


def test_the_real_newsgroups_graph(real_data, cache, monkeypatch):
    # The features of all posts would take most of the time, so those of a sample repeat.
    features = class_sets._post_features
    monkeypatch.setattr(
        class_sets,
        "_post_features",
        lambda bodies: features(bodies[::50])[np.arange(len(bodies)) // 50],
    )
    monkeypatch.setattr(class_sets, "_QUOTE", re.compile("^>"))  # The full pattern is slow too.
    graph = datasets.load_newsgroups(real_data / "20_newsgroups.tar.gz")
    assert (graph.x.shape, graph.events.num_events, graph.num_tasks) == ((18_946, 300), 39_821, 5)
    inside = graph.y[graph.events.src] == graph.y[graph.events.dst]
    assert round(float(inside.float().mean()), 2) == 0.91
