"""Class-incremental data sets from raw dumps: the N-ForGOT paper's, and PubMed."""

import html
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch_geometric.data import TemporalData

from tgplug.datasets.files import Folders, Record, bundled, read_records
from tgplug.datasets.interactions import Interaction, Recipe, graph_of_log, graph_with_text
from tgplug.datasets.open_graph import OpenTemporalGraph, build_open_graph
from tgplug.errors import DataError
from tgplug.io.parse import cells, column_names
from tgplug.io.parse.columns import ColumnFinder
from tgplug.io.parse.formats import open_table
from tgplug.io.parse.table import ReadOptions
from tgplug.io.parse.times import parse_times

_THEME_CLICKS = ("theme_click_log.csv*", "taobao/theme_click_log.csv*")
_USER_BEHAVIOR = ("UserBehavior.csv*", "taobao/UserBehavior.csv*")
_CATEGORY = ("leafcateid", "category", "categoryid", "itemcategory", "cateid", "catid")


def yelp(folders: Folders, recipe: Recipe) -> OpenTemporalGraph:
    reviews = yelp_file(folders, "review")
    businesses = yelp_file(folders, "business")
    listed = dict(read_records([businesses], _yelp_categories))
    sizes = Counter(category for categories in listed.values() for category in categories)
    # A business lists several categories in no order; the commonest is the broadest.
    labels = {key: max(sorted(names), key=sizes.__getitem__) for key, names in listed.items()}

    def pick(review: Record) -> Interaction | None:
        user, item, t = yelp_review(review)
        if item not in labels:
            return None
        return Interaction(user, item, t, labels[item], review.get("text", ""))

    return graph_with_text("yelp-classes", partial(read_records, [reviews], pick), recipe)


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


def reddit(folders: Folders, recipe: Recipe) -> OpenTemporalGraph:
    what = "Pushshift's dump of Reddit comments (a file a month, such as RC_2017-01.zst)"
    files = folders.require(what, "reddit/RC_*", "RC_*")
    return graph_with_text("reddit-classes", partial(read_records, files, _comment), recipe)


def _comment(comment: Record) -> Interaction | None:
    # "[deleted]" is everyone who left, and would link unrelated posts.
    if comment["author"] == "[deleted]":
        return None
    t = int(float(comment["created_utc"]))
    text = "" if comment.get("body") in (None, "[deleted]", "[removed]") else comment["body"]
    return Interaction(comment["author"], comment["link_id"], t, comment["subreddit"], text)


def amazon(folders: Folders, recipe: Recipe) -> OpenTemporalGraph:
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

    return graph_with_text("amazon", interactions, recipe)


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
    return None if label is None else Interaction(user, item, t, label, text)


def theme_clicks(folders: Folders, recipe: Recipe) -> OpenTemporalGraph:
    """The papers' data: Tianchi's data set 9716, with its item embeddings if they are beside it."""
    if not folders.find(*_THEME_CLICKS) and folders.find(*_USER_BEHAVIOR):
        warnings.warn(
            "Reading UserBehavior.csv, which is not N-ForGOT's Taobao data. For that, add "
            "theme_click_log.csv from Tianchi's data set 9716; for this, load taobao-userbehavior.",
            stacklevel=4,
        )
        return replace(user_behavior(folders, recipe), name="taobao")
    file = folders.require("Taobao's click log (Tianchi's data set 9716)", *_THEME_CLICKS)[0]
    graph, items, _ = graph_of_log("taobao", _taobao_batches(file), recipe)
    embeddings = Folders(file.parent).find("item_embedding.csv*")
    return replace(graph, x=_taobao_embeddings(embeddings[0], items)) if embeddings else graph


def user_behavior(folders: Folders, recipe: Recipe) -> OpenTemporalGraph:
    file = folders.require("Taobao's UserBehavior log", *_USER_BEHAVIOR)[0]
    return graph_of_log("taobao-userbehavior", _taobao_batches(file), recipe)[0]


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


def _taobao_batches(file: Path) -> Iterator[pd.DataFrame]:
    with open_table(file, ReadOptions()) as table:
        positions = None
        for block in table.blocks:
            positions = positions or _taobao_columns(ColumnFinder(table.names, block), file)
            *names, time = (cells.as_text(block.columns[column]) for column in positions)
            times = parse_times(pa.chunked_array([time]), ReadOptions(), None)
            batch = pd.DataFrame({"t": times.values})
            batch["user"], batch["item"], batch["label"] = (name.to_pandas() for name in names)
            filled = (batch[["user", "item", "label"]] != "").to_numpy()
            blank = ~filled.any(axis=1) & ~times.valid
            whole = filled.all(axis=1) & times.valid
            if broken := [line for line, _ in block.broken] + list(
                compress(block.lines, ~whole & ~blank)
            ):
                raise DataError(
                    f"{file}: line {min(broken)} lacks a user, an item, a category or a time. "
                    "Correct or remove it."
                )
            yield batch[whole]


def _taobao_columns(finder: ColumnFinder, file: Path) -> list[int]:
    """The positions of the user, the item, the category and the time."""
    if finder.names is None and len(finder.all) >= 4:
        return [0, 1, 2, finder.all[-1]]
    keys = list(map(column_names.key, finder.names or []))
    category = [keys.index(key) for key in _CATEGORY if key in keys]
    if not category:
        raise DataError(
            f"{file} needs the columns user, item, category and time. Add the category."
        )
    roles = finder.find(ReadOptions(features=[]))
    return [roles.src, roles.dst, category[0], roles.time[0]]


def pubmed(folders: Folders, *, seed: int = 0, classes_per_task: int = 2) -> OpenTemporalGraph:
    """Citations among papers on diabetes (Namata et al. 2012; years by Passos et al. 2024)."""
    edges = pd.read_csv(bundled("pubmed/pubmed-edges.csv.gz"))
    nodes = pd.read_csv(bundled("pubmed/pubmed-nodes.csv.gz"))
    src, dst = (pd.Index(nodes["id"]).get_indexer(edges[end]) for end in ("source", "target"))
    events = TemporalData(*map(torch.tensor, (src, dst, edges["time"].to_numpy())))
    return build_open_graph(
        events, nodes["label"], tasks=classes_per_task, seed=seed, name="pubmed"
    )
