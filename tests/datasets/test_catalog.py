import bz2
import gzip
import json
import lzma
import zipfile
from datetime import datetime, timezone
from pathlib import Path

import pytest

from tgplug.datasets import load
from tgplug.errors import DataError, SettingError
from tgplug.io.parse.formats import zstd

JODIE = "user_id,item_id,timestamp,state_label,comma_separated_list_of_features\n0,0,1.0,0,0.5,2\n"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    def fail(url, file, pooch):
        Path(file).write_text("half a file")
        raise ConnectionError("no network")

    monkeypatch.setattr("pooch.core.choose_downloader", lambda *_, **__: fail)
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: str(tmp_path / "cache"))
    monkeypatch.delenv("TGPLUG_DATA", raising=False)


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def seconds(*date):
    return int(datetime(*date, tzinfo=timezone.utc).timestamp())


def test_collegemsg_is_embedded():
    data = load("CollegeMsg")
    assert (len(data.events.t), len(data.ids), data.ids.bipartite) == (59_835, 1_899, False)
    assert data.events.t[0] == seconds(2004, 4, 15, 14, 56)
    assert data.negatives("test") is data.train_mask is None


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("reddit", "reddit.csv"),
        ("tgbl-wiki", "tgbl_wiki"),
        ("newsgroups", "20_newsgroups.tar.gz"),
        ("twitter", "twitter.csv"),
        ("yelp", "yelp_academic_dataset_review.json"),
        ("yelp-classes", "yelp_academic_dataset_review.json"),
        ("reddit-classes", "RC_"),
        ("taobao", "theme_click_log.csv"),
        ("taobao-userbehavior", "UserBehavior.csv"),
        ("tkgl-yago", "tkgl_yago"),
        ("amazon", "amazon"),
        ("otgnet-yelp_clear", "yelp_clear.csv"),
    ],
)
def test_a_missing_set_says_which_file_goes_where(tmp_path, name, file):
    with pytest.raises(DataError) as caught:
        load(name, tmp_path)
    assert file in str(caught.value).partition(str(tmp_path))[2]
    assert not list(tmp_path.iterdir())


def test_unknown_names_and_options():
    with pytest.raises(DataError, match="collegemsg"):
        load("colegemsg")
    with pytest.raises(SettingError, match="does not take start"):
        load("wikipedia", start="2020-01-01")


def test_downloads_go_to_the_cache_once(tmp_path, monkeypatch):
    asked = []

    def serve(url, file, pooch):
        asked.append(url)
        if url.endswith(".zip"):
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr("inner/tgbl-wiki_edgelist_v2.csv", JODIE)
        else:
            Path(file).write_text(JODIE)

    monkeypatch.setattr("pooch.core.choose_downloader", lambda *_, **__: serve)
    monkeypatch.setenv("TGPLUG_DATA", str(tmp_path / "read-only"))
    for name in ("wikipedia", "tgbl-wiki") * 2:
        events = load(name).events
        assert (events.dst.tolist(), events.msg.tolist()) == ([1], [[0.5, 2]])
    assert len(asked) == 2
    assert {file.name for file in (tmp_path / "cache").iterdir()} == {"wikipedia.csv", "tgbl_wiki"}


def test_yelp_links_keep_good_recent_reviews_of_active_users(tmp_path):
    def review(user, n, stars=4.0, year=2011):
        date = f"{year}-01-0{n + 1} 10:00:00"
        return {"user_id": user, "business_id": f"b{n}", "stars": stars, "date": date}

    reviews = [review("ann", n) for n in range(8)] + [review("ann", 8, stars=3)]
    reviews += [review("bob", n) for n in range(7)] + [review("bob", 8, year=2010)]
    file = tmp_path / "yelp_academic_dataset_review.json"
    file.write_bytes(jsonl(reviews))
    data = load("yelp", tmp_path)
    assert data.ids.decode(range(len(data.ids))) == ["ann", *(f"b{n}" for n in range(8))]
    assert data.events.t.tolist() == [seconds(2011, 1, day, 10) for day in range(1, 9)]
    file.write_bytes(jsonl(reviews) + b'{"user_id": ')
    with pytest.raises(DataError, match="line 18"):
        load("yelp", tmp_path)
    file.write_bytes(jsonl([{"name": "another table"}]))
    with pytest.raises(DataError, match="'user_id'"):
        load("yelp", tmp_path)


def test_twitter_drops_the_busiest_and_the_rare(tmp_path):
    pairs = [(f"bot{n % 10}", f"#spam{n % 20}") for n in range(800)]
    pairs += [("ann", "#ml")] * 15 + [("bob", "#ml")] * 14 + [("ann", "#rare"), ("ann", "#spam0")]
    lines = [f"{user},{tag},{t}" for t, (user, tag) in enumerate(pairs)]
    (tmp_path / "twitter.csv").write_text("\n".join(["user,hashtag,time", *lines]))
    data = load("twitter", tmp_path)
    assert data.ids.decode(range(len(data.ids))) == ["ann", "#ml"]
    assert data.events.t.tolist() == list(range(800, 815))


def visits(first, second):
    """(user, item, class, time, text): tea is the first task's largest class, then jam is."""
    return [
        ("ann", "t1", "tea", first, "green"),
        ("ann", "t2", "tea", first + 60, "black leaves"),
        ("ann", "j0", "jam", first + 90, "unused"),
        ("bob", "j1", "jam", second, "plum"),
        ("bob", "t1", "tea", second + 30, "from the future"),
        ("eve", "j2", "jam", second + 40, None),
    ]


def assert_two_tasks(name, root, first, second, **options):
    graph = load(name, root, num_tasks=2, classes_per_task=1, **options)
    assert (graph.class_names, graph.y.tolist()) == (("tea", "jam"), [0, 0, 1, 1])
    assert (graph.events.src.tolist(), graph.events.dst.tolist()) == ([1, 0], [0, 2])
    assert graph.events.t.tolist() == [first + 60, second + 30]
    assert graph.event_task.tolist() == [0, 1]
    return graph


def lengths(texts):
    return [[len(text)] for text in texts]


def test_yelp_classes(tmp_path):
    first, second = seconds(2015, 6, 1), seconds(2016, 1, 1)
    rows = [*visits(first, second), ("ann", "none", None, first, "no category")]
    listed = {"tea": "Oolong{}, tea", "jam": "jam"}
    businesses = [
        {"business_id": item, "categories": label and listed[label].format(item)}
        for _, item, label, _, _ in rows
    ]
    businesses[3]["categories"] = ["jam"]
    dates = (datetime.fromtimestamp(row[3], timezone.utc).strftime("%Y-%m-%d %X") for row in rows)
    reviews = [
        {"user_id": row[0], "business_id": row[1], "date": date, "text": row[4]}
        for row, date in zip(rows, dates, strict=True)
    ]
    (tmp_path / "yelp_academic_dataset_business.json").write_bytes(jsonl(businesses))
    (tmp_path / "yelp_academic_dataset_review.json").write_bytes(jsonl(reviews))
    graph = assert_two_tasks("yelp-classes", tmp_path, first, second, encoder=lengths)
    assert graph.x.tolist() == [[5], [12], [4], [0]]
    graph = assert_two_tasks("yelp-classes", tmp_path, first, second, start="2015-03-01")
    # TF-IDF over black, green, leaves and plum.
    assert (graph.x > 0).int().tolist() == [[0, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 1], [0] * 4]
    with pytest.raises(DataError, match="one row of finite numbers"):
        assert_two_tasks("yelp-classes", tmp_path, first, second, encoder=lambda texts: [[1]])
    with pytest.raises(DataError, match="another start"):
        load("yelp-classes", tmp_path, start="1999-01-01")


def long_window_zstd(data):
    packer = zstd.ZstdCompressor()
    frame = bytearray(packer.compress(data) + packer.flush())
    frame[5] = (31 - 10) << 3  # the header's window size, without needing such a window here
    return bytes(frame)


@pytest.mark.parametrize("pack", [bz2.compress, lzma.compress, long_window_zstd])
def test_reddit_classes(tmp_path, pack):
    first, second = seconds(2017, 1, 31), seconds(2017, 2, 1)
    rows = visits(first, second) + [("[deleted]", f"t{n}", "tea", first, "") for n in (1, 2)]
    keys = ("author", "link_id", "subreddit", "created_utc", "body")
    comments = [dict(zip(keys, row, strict=True)) for row in rows]
    comments[0]["created_utc"] = str(first)
    (tmp_path / "RC_2017-01.zst").write_bytes(pack(jsonl(comments[:3])))
    (tmp_path / "RC_2017-02.zst").write_bytes(pack(jsonl(comments[3:])))
    (tmp_path / "RC_2017-01").write_bytes(jsonl(comments[:3]))
    assert_two_tasks("reddit-classes", tmp_path, first, second)


@pytest.mark.parametrize("release", [2018, 2023])
def test_amazon(tmp_path, release):
    first, second = seconds(2017, 1, 1), seconds(2017, 4, 1)
    rows, folder = visits(first, second), tmp_path / "amazon"
    folder.mkdir()
    if release == 2023:
        reviews = [
            {"user_id": user, "parent_asin": item, "timestamp": t * 1000, "text": text}
            for user, item, _, t, text in rows
        ]
        products = [{"parent_asin": row[1], "main_category": row[2]} for row in rows]
        (folder / "Food.jsonl.gz").write_bytes(gzip.compress(jsonl([*reviews, {"user_id": None}])))
        (folder / "meta_Food.jsonl").write_bytes(jsonl([*products, {"parent_asin": "bare"}]))
    else:
        keys = ("reviewerID", "asin", "department", "unixReviewTime", "reviewText")
        for file, label in (("tea_5.json", "tea"), ("zjam.json", "jam")):
            reviews = [dict(zip(keys, row, strict=True)) for row in rows if row[2] == label]
            (folder / file).write_bytes(jsonl(reviews))
        products = [{"asin": f"j{n}", "main_cat": "jam"} for n in range(3)]
        (folder / "meta_zjam.json").write_bytes(jsonl(products))
    assert_two_tasks("amazon", tmp_path, first, second)


@pytest.mark.parametrize("header", ["", "user_id,item_id,category_id,behavior,timestamp\n"])
def test_taobao_passes_over_stray_times(tmp_path, header):
    first, second = seconds(2017, 11, 25), seconds(2017, 11, 27)
    rows = [*visits(first, second), ("ann", "old", "tea", -5, "")]
    text = header + "".join(f"{user},{item},{label},pv,{t}\n" for user, item, label, t, _ in rows)
    (tmp_path / "UserBehavior.csv").write_text(text)
    assert_two_tasks("taobao-userbehavior", tmp_path, first, second)
    with pytest.raises(DataError, match="theme_click_log"):
        load("taobao", tmp_path)
    (tmp_path / "UserBehavior.csv").write_text(text + "ann,t1,,pv,5\n")
    with pytest.raises(DataError, match=f"line {8 + bool(header)}"):
        load("taobao-userbehavior", tmp_path)


def test_the_papers_taobao(tmp_path):
    first, second = seconds(2018, 12, 7), seconds(2018, 12, 9)
    lines = ["user_id,item_id,theme_id,leaf_cate_id,cate_level1_id,clk_cnt,reach_time"]
    for user, item, label, t, _ in visits(first, second):
        when = datetime.fromtimestamp(t, timezone.utc)
        lines.append(f"{user},{item},7,{label},food,1,{when:%Y%m%d%H%M%S}")
    (tmp_path / "theme_click_log.csv").write_text("\n".join(lines))
    (tmp_path / "UserBehavior.csv").write_text("not this one")
    (tmp_path / "item_embedding.csv").write_text("item_id,emb\nj1,3 4\nother,0 1\nt1,1 2\n")
    graph = assert_two_tasks("taobao", tmp_path, first, second)
    assert graph.x.tolist() == [[1, 2], [0, 0], [3, 4], [0, 0]]


def test_otgnets_reddit_is_not_taken_for_jodies(tmp_path):
    header = "u,i,label_u,label_name_u,label_i,label_name_i,ts,idx"
    (tmp_path / "reddit.csv").write_text(f"{header}\n1,2,0,a,0,a,5,0\n")
    with pytest.raises(DataError, match=r"otgnet-reddit.*reddit.raw.reddit\.csv"):
        load("reddit", tmp_path)
    (tmp_path / "reddit/raw").mkdir(parents=True)
    (tmp_path / "reddit/raw/reddit.csv").write_text(JODIE)
    assert load("reddit", tmp_path).events.msg.tolist() == [[0.5, 2]]


def test_otgnet_files_and_the_synthetic_stream_come_by_name(tmp_path):
    lines = [f"{n + 1},{n + 2},{n},c{n},{n + 1},c{n + 1},{n},{n}" for n in range(11)]
    header = "u,i,label_u,label_name_u,label_i,label_name_i,ts,idx"
    (tmp_path / "yelp_clear.csv").write_text("\n".join([header, *lines]))
    assert load("otgnet-yelp_clear", tmp_path).node_task.tolist() == [n // 2 for n in range(12)]
    assert len(load("synthetic", num_tasks=2, classes_per_task=5).class_names) == 10
