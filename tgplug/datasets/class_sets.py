"""Class-incremental data sets from files: N-ForGOT's raw dumps, OTGNet's tables, and stand-ins.

The stand-ins are no published benchmarks. They are built from PubMed's citations, and from the
Twenty Newsgroups archive (Lang 1995; Mitchell, UCI).
"""

import email.utils
import html
import os
import re
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timezone
from email.parser import HeaderParser
from email.utils import mktime_tz, parseaddr, parsedate_tz
from functools import partial
from itertools import compress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from numpy.typing import NDArray

from tgplug._common import require_count
from tgplug.datasets.files import Arrays, Folders, Record, bundled, cached, read_records
from tgplug.datasets.interactions import WEEK, Interaction, Recipe, co_interaction_graph
from tgplug.datasets.kinds import OpenTemporalGraph, build_open_graph, sorted_events
from tgplug.errors import DataError, SettingError
from tgplug.io.parse import cells
from tgplug.io.parse.formats import open_table
from tgplug.io.parse.rows import without_blank_rows
from tgplug.io.parse.table import Column, ReadOptions

_AMAZON = Recipe("amazon", num_tasks=7, classes_per_task=2, unit="M", length=3)
_TAOBAO = Recipe("taobao", num_tasks=3, classes_per_task=30, unit="D", length=2)
_THEME_CLICKS = ("theme_click_log.csv*", "taobao/theme_click_log.csv*")
_USER_BEHAVIOR = ("UserBehavior.csv*", "taobao/UserBehavior.csv*")
_OTGNET_COLUMNS = ("u", "i", "label_u", "label_i", "ts")
# The number of tasks and of classes a task, for the papers' files.
OTGNET_SHAPES = {
    "reddit": (6, 3),
    "yelp": (5, 3),
    "yelp_clear": (6, 2),
    "taobao": (3, 30),
    "amazon": (7, 2),
}

_NEWS_FILE = "20_newsgroups.tar.gz"
UCI_URL = f"https://archive.ics.uci.edu/ml/machine-learning-databases/20newsgroups-mld/{_NEWS_FILE}"
_NEWS_RECIPE = "newsgroups-2"
_POST_FEATURES = 300
_OWN_POSTS = 5

_QUOTE = re.compile(r"^\s*\w{0,4}[>|:#}]|(writes|wrote|says|said):\s*$|^In article", re.IGNORECASE)
_SIGNATURE = re.compile(r"^--+\s*$", re.MULTILINE)
_MESSAGE_ID = re.compile(r"<[^<>\s]+>")
# Newer Pythons reject odd addresses by default, and would build another graph.
_LENIENT = {"strict": False} if hasattr(email.utils, "supports_strict_parsing") else {}


def yelp(folders: Folders, **options: Any) -> OpenTemporalGraph:
    recipe = replace(Recipe("yelp-classes", num_tasks=6, classes_per_task=2, unit="Y"), **options)
    reviews = yelp_file(folders, "review")
    businesses = yelp_file(folders, "business")
    listed = dict(read_records([businesses], _yelp_categories))
    sizes = Counter(category for categories in listed.values() for category in categories)
    # A business lists several categories in no order; the commonest is the broadest.
    labels = {key: max(sorted(names), key=sizes.__getitem__) for key, names in listed.items()}

    def pick(review: Record) -> Interaction | None:
        user, item, t = yelp_review(review)
        return (user, item, t, labels[item], review.get("text", "")) if item in labels else None

    return recipe.graph_with_text(partial(read_records, [reviews], pick))


def yelp_file(folders: Folders, part: str) -> Path:
    name = f"yelp_academic_dataset_{part}.json*"
    places = (name, f"yelp/{name}", f"yelp/{part}.json*", f"{part}.json*")
    return folders.require(f"The {part} file of the Yelp Open Dataset", *places)[0]


def yelp_review(review: Record) -> tuple[str, str, int]:
    """Its user, its business and its time."""
    return review["user_id"], review["business_id"], unix_seconds(review["date"])


def unix_seconds(date: str) -> int:
    """An ISO date as Unix seconds; one without a zone counts as UTC."""
    moment = datetime.fromisoformat(date)
    return int(moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp())


def _yelp_categories(business: Record) -> tuple[str, list[str]] | None:
    listed = business["categories"]
    names = [name.strip() for name in (listed.split(",") if isinstance(listed, str) else listed)]
    return (business["business_id"], list(filter(None, names))) if any(names) else None


def reddit(folders: Folders, **options: Any) -> OpenTemporalGraph:
    recipe = replace(Recipe("reddit-classes", num_tasks=6, classes_per_task=3, unit="M"), **options)
    what = "Pushshift's dump of Reddit comments (a file a month, such as RC_2017-01.zst)"
    files = folders.require(what, "reddit/RC_*", "RC_*")
    return recipe.graph_with_text(partial(read_records, files, _comment))


def _comment(comment: Record) -> Interaction | None:
    # "[deleted]" is everyone who left, and would link unrelated posts.
    if comment["author"] == "[deleted]":
        return None
    t = int(float(comment["created_utc"]))
    text = "" if comment.get("body") in (None, "[deleted]", "[removed]") else comment["body"]
    return comment["author"], comment["link_id"], t, comment["subreddit"], text


def amazon(folders: Folders, **options: Any) -> OpenTemporalGraph:
    recipe = replace(_AMAZON, **options)
    what = "Amazon Reviews (such as Books.jsonl.gz, with meta_Books.jsonl.gz beside it)"
    files = folders.require(what, "amazon/*.json*", "[A-Z]*.json*")
    metadata = folders.find("amazon/meta_*.json*", "meta_*.json*")
    labels: dict[str, str] = {}
    for file in metadata:
        labels.update(read_records([file], partial(_amazon_category, _amazon_department(file))))
    described = {_amazon_department(file) for file in metadata}

    def interactions() -> Iterator[Interaction]:
        for file in (file for file in files if file not in metadata):
            department = _amazon_department(file)
            fallback = None if department in described else department
            yield from read_records([file], partial(_amazon_review, labels, fallback))

    return recipe.graph_with_text(interactions)


def _amazon_department(file: Path) -> str:
    return file.name.partition(".")[0].removeprefix("meta_").removesuffix("_5").replace("_", " ")


def _amazon_category(department: str, product: Record) -> tuple[str, str] | None:
    item = product.get("parent_asin") or product["asin"]
    category = product.get("main_category") or product.get("main_cat")
    if not category:
        return None
    # The 2018 release has an HTML image in place of some categories.
    return item, department if category.startswith("<") else html.unescape(category)


def _amazon_review(
    labels: dict[str, str], fallback: str | None, review: Record
) -> Interaction | None:
    if "reviewerID" in review:
        user = review["reviewerID"]
        item = review["asin"]
        text = review.get("reviewText", "")
        t = float(review["unixReviewTime"])
    else:
        user = review["user_id"]
        item = review["parent_asin"]
        text = review.get("text", "")
        t = float(review["timestamp"]) / 1000
    label = labels.get(item, fallback)
    return None if label is None else (user, item, t, label, text)


def theme_clicks(folders: Folders, **options: Any) -> OpenTemporalGraph:
    """The papers' data: Tianchi's data set 9716, with its item embeddings if they are beside it."""
    recipe = replace(_TAOBAO, **options)
    file = folders.require("Taobao's click log (Tianchi's data set 9716)", *_THEME_CLICKS)[0]
    log = _taobao_batches(file, "user_id", "item_id", "leaf_cate_id", "reach_time")
    graph, items, _ = recipe.graph(log)
    embeddings = Folders(file.parent).find("item_embedding.csv*")
    return replace(graph, x=_taobao_embeddings(embeddings[0], items)) if embeddings else graph


def user_behavior(folders: Folders, **options: Any) -> OpenTemporalGraph:
    recipe = replace(_TAOBAO, name="taobao-userbehavior", **options)
    file = folders.require("Taobao's UserBehavior log", *_USER_BEHAVIOR)[0]
    return recipe.graph(_taobao_batches(file, 0, 1, 2, 4))[0]


def _taobao_embeddings(file: Path, items: list[str]) -> torch.Tensor:
    """`[N, F]`, with zeros for an item that the file lacks."""
    try:
        parts = pd.read_csv(file, usecols=["item_id", "emb"], dtype=str, chunksize=100_000)
        rows = pd.concat(part[part["item_id"].isin(items)] for part in parts).dropna()
        rows = rows.drop_duplicates("item_id", keep="last")
        vectors = np.stack([np.array(cell.split(), np.float32) for cell in rows["emb"]])
    except ValueError as error:
        raise DataError(
            f"{file} does not give the items' embeddings in the columns item_id and emb ({error}). "
            "Download it again, or remove it."
        ) from error
    x = np.zeros((len(items), vectors.shape[1]), np.float32)
    x[pd.Index(items).get_indexer(rows["item_id"])] = vectors
    return torch.from_numpy(x)


def _taobao_batches(file: Path, *columns: Column) -> Iterator[pd.DataFrame]:
    """The rows of the `columns` that hold the user, the item, the category and the time."""
    with open_table(file, ReadOptions()) as table:
        for block in map(without_blank_rows, table.blocks):
            named: dict[Column, pa.Array] = dict(enumerate(block.columns))
            named |= zip(table.names or (), block.columns, strict=False)
            if not named.keys() >= set(columns):
                raise DataError(f"Taobao's log has the columns {columns}. Is it the right file?")
            *names, time = (cells.as_text(named[column]) for column in columns)
            times = cells.parse_times(pa.chunked_array([time]), ReadOptions(), None)
            batch = pd.DataFrame({"t": times.values})
            batch["user"], batch["item"], batch["label"] = (name.to_pandas() for name in names)
            whole = (batch[["user", "item", "label"]] != "").to_numpy().all(axis=1) & times.valid
            if broken := [*dict(block.broken), *compress(block.lines, ~whole)]:
                raise DataError(
                    f"{file}: line {min(broken)} lacks a user, an item, a category or a time. "
                    "Correct or remove it."
                )
            yield batch


def pubmed(folders: Folders, *, seed: int = 0, classes_per_task: int = 2) -> OpenTemporalGraph:
    """Citations among papers on diabetes (Namata et al. 2012; years by Passos et al. 2024)."""
    edges = pd.read_csv(bundled("pubmed/pubmed-edges.csv.gz"))
    nodes = pd.read_csv(bundled("pubmed/pubmed-nodes.csv.gz"))
    src, dst = (pd.Index(nodes["id"]).get_indexer(edges[end]) for end in ("source", "target"))
    links = sorted_events(src, dst, edges["time"].to_numpy())
    return build_open_graph(links, nodes["label"], tasks=classes_per_task, seed=seed, name="pubmed")


def load_otgnet(
    path: str | os.PathLike[str], *, classes_per_task: int | None = None, seed: int = 0
) -> OpenTemporalGraph:
    """Read an OTGNet-format edge table, and the features in `NAME_node.npy` beside it.

    A class's task is its label divided by `classes_per_task`, which is known for the papers'
    file names. Without the feature file, nodes get seeded random features. `n_id` holds the
    file's node numbers.

    Args:
        path: The CSV file, with the columns `u`, `i`, `label_u`, `label_i` and `ts`.
        classes_per_task: How many classes arrive at once.
        seed: Seed of the split and the random features.

    Returns:
        The graph, with its tasks and splits.

    Raises:
        DataError: A file is missing, or in another format.
        SettingError: The file is none of the papers', and `classes_per_task` is not given.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     file = Path(folder, "toy.csv")
        ...     _ = file.write_text("u,i,label_u,label_i,ts\\n1,2,0,0,10\\n3,2,1,0,20\\n")
        ...     load_otgnet(file, classes_per_task=1).node_task
        tensor([0, 0, 1])
    """
    file = Path(path)
    table = _otgnet_table(file)
    name = file.name.split(".")[0]
    num_tasks = None
    if classes_per_task is None:
        if name.lower() not in OTGNET_SHAPES:
            raise SettingError(
                f"{file.name} is none of the papers' files ({', '.join(OTGNET_SHAPES)}), so say "
                "how many classes a task has: classes_per_task, or --classes-per-task."
            )
        num_tasks, classes_per_task = OTGNET_SHAPES[name.lower()]
    require_count("classes_per_task", classes_per_task)
    ends = table[["u", "i"]].to_numpy().ravel()
    end_labels = table[["label_u", "label_i"]].to_numpy().ravel()
    n_id, first, number = np.unique(ends, return_index=True, return_inverse=True)
    labels = end_labels[first]
    if len(clash := np.flatnonzero(labels[number] != end_labels)):
        raise DataError(f"{file} gives node {ends[clash[0]]} two labels. A node has one class.")
    classes = np.unique(labels)
    task = classes // classes_per_task
    graph = build_open_graph(
        sorted_events(number[0::2], number[1::2], _seconds(table["ts"])),
        labels,
        x=_otgnet_features(file.with_name(f"{name}_node.npy"), n_id),
        tasks=[classes[task == k].tolist() for k in np.unique(task)[:num_tasks]],
        seed=seed,
        name=name,
    )
    graph.n_id.copy_(torch.from_numpy(n_id)[graph.n_id])
    return graph


def _otgnet_table(file: Path) -> pd.DataFrame:
    whole = dict.fromkeys(_OTGNET_COLUMNS[:-1], np.int64)
    try:
        table = pd.read_csv(file, usecols=_OTGNET_COLUMNS, dtype=whole, encoding_errors="replace")
        table["ts"] = pd.to_numeric(table["ts"])
        if table.empty or not np.isfinite(table["ts"]).all() or table[list(whole)].min().min() < 0:
            raise ValueError("it has no row, a row without a time, or a negative node or label")
    except (ValueError, OverflowError, OSError, EOFError) as error:
        raise DataError(
            f"{file} is not in OTGNet's format, a CSV file with the columns "
            f"{', '.join(_OTGNET_COLUMNS)}: {error}."
        ) from error
    return table


def _seconds(ts: pd.Series) -> NDArray:
    """Taobao's times are the integers YYYYMMDDhhmmss, whose differences are no durations."""
    if ts.between(19700101000000, 21000101000000).all():
        digits = ts.astype(np.int64).astype(str)
        dates = pd.to_datetime(digits, format="%Y%m%d%H%M%S", errors="coerce")
        if dates.notna().all():
            return dates.to_numpy().astype("datetime64[s]").astype(np.int64)
    return ts.to_numpy()


def _otgnet_features(file: Path, n_id: NDArray) -> NDArray | None:
    if not file.exists():
        return None
    try:
        rows = np.load(file, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise DataError(f"{file} is not a NumPy array of numbers.") from error
    if not isinstance(rows, np.ndarray) or rows.ndim != 2 or len(rows) <= n_id[-1]:
        raise DataError(f"{file} has no feature row for node {n_id[-1]}. Row n is node n's.")
    return rows[n_id]


def load_newsgroups(
    path: str | os.PathLike[str] | None = None, *, classes_per_task: int = 4, seed: int = 0
) -> OpenTemporalGraph:
    """Posts as nodes, their newsgroup as the class, and classes arriving in a seeded order.

    A post links to the earlier posts that it answers and to its author's last five posts of the
    past week. Its features are the TF-IDF of its own words, reduced to 300 dimensions by an SVD
    that sees all posts and no label. Posts in several groups are left out.

    Args:
        path: The archive. By default it is looked for in the folder that TGPLUG_DATA names, then
            in the user's cache folder, into which it is downloaded from UCI.
        classes_per_task: How many groups arrive at once.
        seed: Seed of the order of classes and of the split.

    Returns:
        The graph, with its tasks and splits.

    Raises:
        DataError: The archive is missing or damaged, or cannot be downloaded.

    Example:
        >>> load_newsgroups().num_tasks  # doctest: +SKIP
        5
    """
    archive = Path(path or news_archive(Folders(None)))
    if not archive.is_file():
        raise DataError(f"{archive} does not exist. Download it from {UCI_URL}.")
    arrays = cached([archive], _NEWS_RECIPE, lambda: _derive_from_posts(archive))
    return build_open_graph(
        sorted_events(arrays["src"], arrays["dst"], arrays["t"]),
        arrays["group"],
        x=arrays["x"],
        tasks=classes_per_task,
        order="random",
        seed=seed,
        name="newsgroups",
    )


def news_archive(folders: Folders) -> Path:
    return next(iter(folders.find(_NEWS_FILE)), None) or folders.fetch(UCI_URL)


def _derive_from_posts(archive: Path) -> Arrays:
    """Only this is kept and cached: the headers give the label away and hold people's names."""
    posts = _read_posts(archive)
    t = posts["t"].to_numpy()
    cited = posts["references"].explode().dropna()
    later = cited.index.to_numpy()
    earlier = pd.Index(posts["id"]).get_indexer(cited)
    answers = (earlier >= 0) & (earlier < later)
    own = co_interaction_graph(posts["author"], posts.index, t, window=WEEK, max_links=_OWN_POSTS)
    src = np.concatenate([later[answers], own.src.numpy()])
    dst = np.concatenate([earlier[answers], own.dst.numpy()])
    src, dst = np.unique(np.stack([src, dst]), axis=1)
    x = _post_features(posts["body"])
    return {"src": src, "dst": dst, "t": t[src], "group": np.array(posts["group"], str), "x": x}


def _read_posts(archive: Path) -> pd.DataFrame:
    """One row for each dated post that is in one group only, oldest first."""
    rows = []
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                stream = tar.extractfile(member) if member.isfile() else None
                if stream and (post := _parse_post(stream.read().decode("latin-1"))):
                    rows.append({"group": PurePosixPath(member.name).parent.name, **post})
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        raise DataError(f"{archive} is not a whole tar archive. Get {UCI_URL} again.") from error
    if not rows:
        raise DataError(f"{archive} holds no posts with a Date and a Message-ID. Use {UCI_URL}.")
    posts = pd.DataFrame(rows)
    posts = posts[posts.groupby("id")["group"].transform("nunique") == 1].drop_duplicates("id")
    return posts.sort_values(["t", "id"], ignore_index=True)


def _parse_post(text: str) -> dict[str, object] | None:
    head, _, body = text.partition("\n\n")
    headers = HeaderParser().parsestr(head)
    date = parsedate_tz(headers.get("Date", ""))
    identity = headers.get("Message-ID", "").strip()
    if date is None or not identity:
        return None
    own_words = _SIGNATURE.split(body)
    lines = "".join(own_words[:-1] or own_words).splitlines()
    return {
        "id": identity,
        # A date with no zone counts as UTC, so that the graph is the same on every machine.
        "t": mktime_tz((*date[:9], date[9] or 0)),
        "author": parseaddr(headers.get("From", ""), **_LENIENT)[1].lower() or identity,
        "references": _MESSAGE_ID.findall(headers.get("References", "")),
        "body": "\n".join(line for line in lines if not _QUOTE.search(line)),
    }


def _post_features(bodies: pd.Series) -> np.ndarray:
    """`[N, 300]`, standardised: at length one, a model's time encodings would drown them."""
    from sklearn.decomposition import TruncatedSVD
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.preprocessing import normalize, scale

    try:
        words = TfidfVectorizer(sublinear_tf=True, min_df=3, stop_words="english")
        weights = words.fit_transform(bodies)
        svd = TruncatedSVD(min(_POST_FEATURES, *weights.shape), random_state=0)
        return scale(normalize(svd.fit_transform(weights))).astype(np.float32)
    except ValueError as error:
        raise DataError(
            f"The posts have too few words in common for features. Use {UCI_URL}."
        ) from error
