import json

import pandas as pd
import pytest
import torch

from tgplug.errors import DataError
from tgplug.io import read_attributes, read_events, read_labels


def map_of(**columns):
    return read_events(pd.DataFrame({**columns, "time": 1}), time="time")[1]


PEOPLE = map_of(src=["ann", "bo"], dst=["cy", "ann"])
SHOP = map_of(user=["1", "2", "3"], item=["1", "2", "9"])
TEAMS = "person,team\nbo,red\nann,blue\ncy,red\n"


def pairs(labels):
    return list(zip(labels.ids.decode(labels.nodes), labels.labels, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        TEAMS,
        TEAMS.replace(",", ";"),
        TEAMS.replace("\n", ",\n"),
        TEAMS.replace(",", "\t").encode("utf-16"),
        TEAMS.replace(",", " "),
        TEAMS.replace(",", " , ").replace("\n", "\r\n\r\n"),
        TEAMS.partition("\n")[2],
        "Teams of 2024,\n,\n" + TEAMS + ",\n",
        "Teams, as of May\nExported,2024-05-01\n" + TEAMS.replace("person", "Person ID"),
        TEAMS + "bo,red\ndee,\n",
        ",id,team\n0,bo,red\n1,ann,blue\n2,cy,red\n",
        '{"id":"bo","y":"red"}\n{"id":"ann","y":"blue"}\n{"id":"cy","y":"red"}\n',
    ],
)
def test_labels_however_they_are_saved(write, text):
    assert pairs(read_labels(write(text), PEOPLE)) == [
        ("bo", "red"),
        ("ann", "blue"),
        ("cy", "red"),
    ]


def test_an_id_without_events_extends_the_map(write):
    labels = read_labels(write("dee,red\nbo,red\n"), PEOPLE)
    assert (labels.nodes.tolist(), len(labels.ids), len(PEOPLE)) == ([3, 2], 4, 3)


@pytest.mark.parametrize(
    ("events", "table"),
    [
        ([7, 1200], ["1,200", "7"]),
        (["007", "012"], [12, 7]),
        ([7, 12], ["012", "007"]),
        ([7, 12], [12.0, 7]),
    ],
)
def test_ids_match_as_text_or_as_numbers(events, table):
    ids = map_of(src=events[:1], dst=events[1:])
    labels = read_labels(pd.DataFrame({"id": table, "y": [1.0, 0.0]}), ids)
    assert (labels.nodes.tolist(), labels.labels, labels.ids) == ([1, 0], ["1", "0"], ids)


def test_the_side_is_told_by_name_or_by_the_ids(write):
    assert read_labels(write("item,y\n1,a\n"), SHOP).nodes.tolist() == [3]
    assert read_labels(write("id,y\n1,a\n9,b\n"), SHOP).role == "destination"
    with pytest.raises(DataError, match="first column 'source' or 'destination'"):
        read_labels(write("id,y\n1,a\n"), SHOP)
    assert read_labels(write("source,y\n1,a\n"), SHOP).nodes.tolist() == [0]


def test_labels_with_times(write):
    file = write("id,date,y,z\nbo,1970-01-02,0,a\nbo,1970-01-03,1,b\nann,,NA,\n")
    labels = read_labels(file, PEOPLE)
    assert (labels.labels, labels.t.tolist()) == (["0", "1"], [86400, 172800])
    assert read_labels(file, PEOPLE, label="Z").labels == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEAMS + "bo,blue\n", "'bo' has both the labels 'red' and 'blue'"),
        (TEAMS + ",blue\n", "line 5, the id is missing"),
        (TEAMS + "bo,red,x\n", "line 5, it has 3 cells"),
        ("team,person\nred,bo\n", "No id in the first column"),
        (TEAMS + "Total,3\n", "'Total' looks like a row of totals"),
        ("bo\nann\n", "No row has an id and a value"),
        ("id,y,time\nbo,a,1\nann,a,soon\n", "'soon' is not a time"),
    ],
)
def test_labels_that_cannot_be_read(write, text, message):
    with pytest.raises(DataError, match=message):
        read_labels(write(text), PEOPLE)


MANY = map_of(user=["ann"] * 6, item=[f"p{n}" for n in range(6)])


def table(**columns):
    return pd.DataFrame({"item": [f"p{n}" for n in range(6)], **columns})


def test_spellings_of_one_class_are_one_class_also_in_a_later_table():
    kinds = ["home decor", "home\u00a0decor", "Home  Decor\u200b", "07", "a", "A"]
    first = read_labels(table(kind=kinds), MANY)
    assert first.labels == ["home decor"] * 3 + ["07", "a", "A"]
    later = read_labels(table(kind=["HOME DECOR", "7.0"] * 3), MANY, schema=first.schema)
    assert later.labels == ["home decor", "07"] * 3


def test_a_word_for_no_label_is_no_class_and_a_doubtful_one_is_asked_about():
    gaps = table(kind=["N/A", "#REF!", "NULL", "?", "tea", "tea"])
    assert read_labels(gaps, MANY).labels == ["tea"] * 2
    assert read_labels(table(kind=["1", "2", "unknown"] * 2), MANY).labels == ["1", "2"] * 2
    regions = table(kind=["NA", "EU"] * 3)
    with pytest.raises(DataError, match=r"'NA' may be a class.*--unlabelled NA"):
        read_labels(regions, MANY)
    for words, expected in (("NA", ["EU"] * 3), ("", ["NA", "EU"] * 3)):
        first = read_labels(regions, MANY, unlabelled=words)
        assert first.labels == read_labels(regions, MANY, schema=first.schema).labels == expected


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (list("uvwxyz"), "Nearly every label in column 'second' differs"),
        (["2024-01-01", "2024-01-02"] * 3, "'second' holds dates"),
        (list("uuuvvv"), "column 'second' or 'label'"),
    ],
)
def test_the_second_column_is_the_label_only_if_nothing_speaks_against_it(second, message):
    labels = table(second=second, label=list("ababab"))
    with pytest.raises(DataError, match=f"{message}.*--label"):
        read_labels(labels, MANY)
    assert read_labels(labels, MANY, label="second").labels == second


def test_a_later_table_gives_the_same_column_or_is_refused():
    shelves = list("ababab")
    makers = list("mmmnnn")
    schema = json.loads(json.dumps(read_labels(table(shelf=shelves), MANY).schema))
    for later in (table(maker=makers, Shelf=shelves, date="soon"), table(renamed=shelves)):
        found = read_labels(later, MANY, schema=schema)
        assert (found.labels, found.t) == (shelves, None)
    for later in (table(maker=makers), table(maker=makers, renamed=shelves)):
        with pytest.raises(DataError, match=r"no column 'shelf'.*--label"):
            read_labels(later, MANY, schema=schema)
    assert not read_labels(table(shelf=shelves)[:0], MANY).labels
    items = read_labels(pd.DataFrame({"item": ["1"], "y": ["a"]}), SHOP)
    with pytest.raises(DataError, match="were of destinations, not of 'user'"):
        read_labels(pd.DataFrame({"user": ["2"], "y": ["a"]}), SHOP, schema=items.schema)


def test_a_time_of_creation_counts_only_if_it_is_named_or_a_label_changes():
    labels = table(created_at=range(6), shelf=list("ababab"))
    assert read_labels(labels, MANY).t is None
    timed = read_labels(labels, MANY, time="created_at")
    assert timed.t.tolist() == read_labels(labels.assign(item="p0"), MANY).t.tolist() == [*range(6)]
    with pytest.raises(DataError, match="earlier labels had times"):
        read_labels(labels.drop(columns="created_at"), MANY, schema=timed.schema)


def test_one_column_settles_the_decimal_mark_of_another(write):
    items = write("item;price;stock;host\np0;12,5;3;a\np1;1.249,99;1.200;a\n")
    assert read_attributes(items, MANY).frame["stock"].tolist() == [3, 1200]
    items = write("item,weight,host\np0,3,10.0.0.1\np1,1.200,10.0.0.1\n")
    with pytest.raises(DataError, match=r"'1.200' may have decimals or thousands.*--decimal"):
        read_attributes(items, MANY, columns=["weight"])
    assert read_attributes(items, MANY, columns=[1], decimal=".").frame["weight"].max() == 3


ITEMS = "item,price,brand_id,tags\n1,10,7,a|b\n2,30.0,7,B\n9,,8,\n"


@pytest.mark.parametrize(
    "text", [ITEMS, "Our items\n\n" + ITEMS.replace(",", ";").replace(".", ",")]
)
def test_numbers_codes_and_lists(write, text):
    items = read_attributes(write(text), SHOP)
    half = 0.5**0.5
    expected = [
        [-1, 1, 1, 0, 0, 0, 0, 0, half, half, 0, 0, 0, 0],
        [1, 1, 1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0],
        [0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
    ]
    assert items.nodes.tolist() == [3, 4, 5]
    assert items.frame["tags"].to_dict() == {3: ("a", "b"), 4: ("b",), 5: None}
    torch.testing.assert_close(items.x, torch.tensor(expected))


def test_a_later_table_is_encoded_like_the_first(write):
    first = read_attributes(write(ITEMS), SHOP)
    schema = json.loads(json.dumps(first.schema))
    later = pd.DataFrame({"item": [50], "Tags": [["b", "a"]], "brand_id": [7.0], "price": [10]})
    items = read_attributes(later, SHOP, schema=schema)
    assert (items.nodes.tolist(), items.x.tolist()) == ([6], first.x[:1].tolist())
    assert read_attributes(write(ITEMS.split()[0]), SHOP, schema=schema).x.shape == (0, 14)
    with pytest.raises(DataError, match="had the column 'price'"):
        read_attributes(later.drop(columns="price"), SHOP, schema=schema)
    with pytest.raises(DataError, match=r"'dear' in .* 'price' is not a number"):
        read_attributes(later.assign(price="dear"), SHOP, schema=schema)
    with pytest.raises(DataError, match="'50' has two different rows"):
        read_attributes(pd.concat([later, later.assign(price=20)]), SHOP, schema=schema)


def test_the_width_is_bounded_and_names_are_left_out():
    table = pd.DataFrame({"item": range(200)})
    table["brand"] = [f"b{n // 2}" for n in range(200)]
    table["sku"] = [f"s{n}" for n in range(200)]
    table["title"] = [f"red mug {n}" for n in range(200)]
    table["vector"] = [[0.5, n / 200] for n in range(200)]
    table["added"] = pd.date_range("2024-01-01", periods=200)
    with pytest.warns(UserWarning, match="Left out 'sku'"):
        items = read_attributes(table, SHOP, max_width=16)
    assert items.x.shape == (200, 16 + 16 + 2 + 1)
    assert (items.x[:, :16].abs().sum(1) == 1).all()
    assert items.schema[1]["values"][:2] == ["mug", "red"]
    assert items.x[100, -3:-1].tolist() == [0.5, 0.5] and (items.x[:, -1].diff() > 0).all()


def test_numbers_among_text_are_categories_with_a_warning(write):
    with pytest.warns(UserWarning, match="read as categories, since 'XL' is no number"):
        sizes = read_attributes(write("item,size\n1,38\n2,40\n9,XL\n"), SHOP)
    assert sizes.schema[0]["values"] == ["38", "40", "xl"]


def test_real_tables(real_data):
    _, ids = read_events(real_data / "beauty/events.csv.gz")
    items = read_attributes(real_data / "beauty/items.csv.gz", ids)
    assert (items.x.shape, items.role, items.ids) == ((12_101, 266), "destination", ids)
    _, ids = read_events(real_data / "dblp/edges.csv.gz")
    assert len(set(read_labels(real_data / "dblp/nodes.csv.gz", ids).labels)) == 10
