"""The newsgroups graph, built from the Twenty Newsgroups archive (Lang 1995; Mitchell, UCI).

It is no published benchmark: it stands in for N-ForGOT's sets. The headers give the label away
and hold people's names, so only derived features leave this module or reach the cache.
"""

import email.utils
import os
import re
import tarfile
import zlib
from email.parser import HeaderParser
from email.utils import mktime_tz, parseaddr, parsedate_tz
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd

from tgplug.datasets.files import Arrays, Folders, cached
from tgplug.datasets.interactions import WEEK, co_interaction_graph
from tgplug.datasets.open_graph import OpenTemporalGraph, build_open_graph, sorted_events
from tgplug.errors import DataError

ARCHIVE = "20_newsgroups.tar.gz"
URL = f"https://archive.ics.uci.edu/ml/machine-learning-databases/20newsgroups-mld/{ARCHIVE}"
RECIPE = "newsgroups-2"
FEATURES = 300
AUTHOR_LINKS = 5

_QUOTE = re.compile(r"^\s*\w{0,4}[>|:#}]|(writes|wrote|says|said):\s*$|^In article", re.IGNORECASE)
_SIGNATURE = re.compile(r"^--+\s*$", re.MULTILINE)
_MESSAGE_ID = re.compile(r"<[^<>\s]+>")
# Newer Pythons reject odd addresses by default, and would build another graph.
_LENIENT = {"strict": False} if hasattr(email.utils, "supports_strict_parsing") else {}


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
    archive = Path(path or archive_in(Folders(None)))
    if not archive.is_file():
        raise DataError(f"{archive} does not exist. Download it from {URL}.")
    arrays = cached([archive], RECIPE, lambda: _derive(archive))
    return build_open_graph(
        sorted_events(arrays["src"], arrays["dst"], arrays["t"]),
        arrays["group"],
        x=arrays["x"],
        tasks=classes_per_task,
        order="random",
        seed=seed,
        name="newsgroups",
    )


def archive_in(folders: Folders) -> Path:
    return next(iter(folders.find(ARCHIVE)), None) or folders.fetch(URL)


def _derive(archive: Path) -> Arrays:
    posts = _read_posts(archive)
    t = posts["t"].to_numpy()
    cited = posts["references"].explode().dropna()
    later = cited.index.to_numpy()
    earlier = pd.Index(posts["id"]).get_indexer(cited)
    answers = (earlier >= 0) & (earlier < later)
    own = co_interaction_graph(posts["author"], posts.index, t, window=WEEK, max_links=AUTHOR_LINKS)
    src = np.concatenate([later[answers], own.src.numpy()])
    dst = np.concatenate([earlier[answers], own.dst.numpy()])
    src, dst = np.unique(np.stack([src, dst]), axis=1)
    x = _text_features(posts["body"])
    return {"src": src, "dst": dst, "t": t[src], "group": np.array(posts["group"], str), "x": x}


def _read_posts(archive: Path) -> pd.DataFrame:
    """One row for each dated post that is in one group only, oldest first."""
    rows = []
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                stream = tar.extractfile(member) if member.isfile() else None
                if stream and (post := _parse(stream.read().decode("latin-1"))):
                    rows.append({"group": PurePosixPath(member.name).parent.name, **post})
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        raise DataError(f"{archive} is not a whole tar archive. Download {URL} again.") from error
    if not rows:
        raise DataError(f"{archive} holds no posts with Date and Message-ID headers. Use {URL}.")
    posts = pd.DataFrame(rows)
    posts = posts[posts.groupby("id")["group"].transform("nunique") == 1].drop_duplicates("id")
    return posts.sort_values(["t", "id"], ignore_index=True)


def _parse(text: str) -> dict[str, object] | None:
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


def _text_features(bodies: pd.Series) -> np.ndarray:
    """`[N, 300]`, standardised: at length one, a model's time encodings would drown them."""
    from sklearn.decomposition import TruncatedSVD
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.preprocessing import normalize, scale

    try:
        words = TfidfVectorizer(sublinear_tf=True, min_df=3, stop_words="english")
        weights = words.fit_transform(bodies)
        svd = TruncatedSVD(min(FEATURES, *weights.shape), random_state=0)
        return scale(normalize(svd.fit_transform(weights))).astype(np.float32)
    except ValueError as error:
        raise DataError(
            f"The posts have too few words in common for features. Use {URL}."
        ) from error
