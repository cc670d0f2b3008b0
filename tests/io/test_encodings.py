"""Text is UTF-8, or what a byte-order mark or the `encoding` option says. It is never guessed."""

import gzip
import json
import sys
from functools import partial

import pandas as pd
import pytest

import tgplug
from tgplug.cli import main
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


def table(header, rows):
    return "\n".join([header, *rows]).encode("cp1251")


SHOP = {
    "events": table("user,item,time", (f"я{n % 5},чай{n % 12},{n}" for n in range(120))),
    "later": table("user,item,time", ["я0,мёд,120"]),
    "labels": table("item,label", (f"чай{n},{'абвг'[n % 4]}" for n in range(12))),
    "later_labels": table("item,label", ["мёд,д"]),
    "items": table("item,colour", (f"чай{n},{'ежз'[n % 3]}" for n in range(12))),
    "later_items": table("item,colour", ["мёд,е"]),
}


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, content in SHOP.items():
        (tmp_path / name).write_bytes(content)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["tgplug", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert stop.value.code == 0, err
        return out

    return run


def test_a_deployment_reads_every_table_in_its_encoding(command, tmp_path):
    command("fit events --out run --model recency --destination-features items --encoding cp1251")
    command("update run later")
    command("update run --destination-features later_items")
    (tmp_path / "later").write_text("user,item,time\nя1,мёд,121", "utf-8")
    command("update run later --encoding utf-8")
    ids = tgplug.Deployment.open("run").load_wrapper().ids
    assert set(ids.numbers("destination")) == {"мёд", *(f"чай{n}" for n in range(12))}


def test_a_classifier_reads_every_table_in_its_encoding(command):
    command(
        "classify fit events --labels labels --attributes items --out run --strategy vote "
        "--encoding cp1251"
    )
    run = tgplug.ClassifierDeployment.open("run")
    assert run.update(labels="later_labels", attributes="later_items")["classes"] == [*"абвгд"]


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("inspect events", "nodes", 17),
        (
            "continual events --labels labels --attributes items --classes-per-task 2 "
            "--strategy vote",
            "classes",
            4,
        ),
        (
            "online events --destination-features items --model popularity --periods 20",
            "data",
            "events",
        ),
    ],
)
def test_the_other_commands_take_the_encoding(command, line, key, value):
    assert json.loads(command(f"{line} --encoding cp1251 --json"))[key] == value
