"""Text is UTF-8, or what a byte-order mark or the `encoding` option says. It is never guessed."""

import gzip
import json
from functools import partial

import pandas as pd
import pytest

from tgplug.errors import DataError
from tgplug.io import read_attributes, read_events, read_labels

WORDS = {"cp1251": "чай", "cp1252": "thé", "shift_jis": "緑茶"}


def events_word(file, **options):
    events, ids = read_events(file, **options)
    return ids.decode(events.dst)[-1]


def keyed_word(read, file, **options):
    _, ids = read_events(pd.DataFrame({"user": ["ann"], "item": ["mug"], "time": [1]}))
    table = read(file, ids, **options)
    return table.labels[-1] if read is read_labels else table.frame["item"].iloc[-1][0]


READERS = {
    "events": events_word,
    "labels": partial(keyed_word, read_labels),
    "attributes": partial(keyed_word, read_attributes),
}
FORMS = {
    "text": lambda word: f"user,item,time\nann,{word},1\n",
    "JSON lines": lambda word: json.dumps(
        {"user": "ann", "item": word, "time": 1}, ensure_ascii=False
    ),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("encoding", "word"), WORDS.items())
def test_another_encoding_is_refused_until_it_is_named(write, reader, form, encoding, word):
    file = write(FORMS[form](word).encode(encoding))
    with pytest.raises(DataError, match=r"in the encoding utf-8.*encoding= \(--encoding\)"):
        READERS[reader](file)
    assert READERS[reader](file, encoding=encoding) == word


def test_one_late_byte_is_no_broken_row_to_skip(write, monkeypatch):
    monkeypatch.setattr("tgplug.io.parse.text.BLOCK_CHARACTERS", 4000)
    text = "user,item,time\n" + "ann,mug,1\n" * 3000 + "ann,чай,2\n"
    with pytest.raises(DataError, match="--encoding"):
        read_events(write(gzip.compress(text.encode("cp1251"))), skip_bad_rows=True)


@pytest.mark.parametrize("named", [None, "cp1251"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_byte_order_mark_settles_it(write, encoding, named):
    file = write(("\ufeff" + FORMS["text"]("чай")).encode(encoding))
    assert events_word(file, encoding=named) == "чай"
