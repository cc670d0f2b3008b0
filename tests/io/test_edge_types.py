import numpy as np
import pandas as pd
import pytest
import torch

from tgplug import Deployment
from tgplug.errors import DataError
from tgplug.io import IdMap, read_events

T = 1_600_000_000
SHOP = "user,item,time,action\nann,mug,2,buy\nann,mug,1,view\nbo,pen,3,view\n"


def types_of(events, ids):
    return [ids.edge_types[number] for number in events.edge_type]


def test_types_keep_their_numbers_and_their_column(write):
    events, ids = read_events(write(SHOP), edge_type="Action")
    assert (events.edge_type.tolist(), events.edge_type.dtype) == ([0, 1, 0], torch.int64)
    ids = IdMap.from_tensors(ids.to_tensors())
    later, more = read_events(write("action,user,item,time\nrate,a,b,4\nBUY,a,b,5\n"), ids=ids)
    assert (later.edge_type.tolist(), more.edge_type("rate")) == ([2, 1], 2)
    with pytest.raises(DataError, match=r"no edge type 'rate'.*'view', 'buy'"):
        ids.edge_type("rate")
    with pytest.raises(DataError, match="column 'action', and this table lacks it"):
        read_events(write("user,item,time\na,b,4\n"), ids=ids)


def test_small_numbers_stay_as_they_are(write):
    events, ids = read_events(write("src,dst,t,edge_type\na,b,1,7\na,b,2,0\n"))
    assert (events.edge_type.tolist(), ids.edge_type(7), "msg" in events) == ([7, 0], 7, False)
    assert "edge_type" not in read_events(write("src,dst,t,rel\na,b,1,7\n"), edge_type=[])[0]


def test_untyped_events_share_no_type_with_later_ones(write):
    _, ids = read_events(write(SHOP))
    assert "edge_type" not in read_events(write(SHOP.replace("action", "relation")), ids=ids)[0]
    assert read_events(write(SHOP), edge_type=3, ids=ids)[0].edge_type.tolist() == [1, 2, 1]


@pytest.mark.parametrize("header", ["subject,relation,object,time", "Head,Relation,Tail,ts"])
def test_a_header_that_names_a_relation_gives_types(write, header):
    events, ids = read_events(write(f"{header}\na,likes,b,1\nb,fears,c,2\n"))
    assert (ids.decode(events.dst), types_of(events, ids)) == (["b", "c"], ["likes", "fears"])
    assert not ids.bipartite


@pytest.mark.parametrize("spelling", ["{}\t{}\t{}\t{}\n", "e{},r{},e{},{}\n", "u{} r{} i{} {}\n"])
@pytest.mark.parametrize(("rows", "relations"), [(12, 3), (500, 10), (500, 40)])
def test_a_relation_without_a_header_is_not_the_destination(write, spelling, rows, relations):
    drawn = np.random.default_rng(0).integers([100, relations, 100], size=(rows, 3))
    file = write("".join(spelling.format(*row, T + n) for n, row in enumerate(drawn)))
    with pytest.raises(DataError, match=r"could be 1 or 2.*--edge-type"):
        read_events(file)
    events, ids = read_events(file, src=0, dst=2, edge_type=1, bipartite=False)
    assert [int(name.lstrip("ei")) for name in ids.decode(events.dst)] == drawn[:, 2].tolist()
    assert [int(name.lstrip("r")) for name in types_of(events, ids)] == drawn[:, 1].tolist()


def test_a_deployment_stores_types_and_tells_rows_apart_by_them(write, tmp_path):
    run = Deployment.fit(write(SHOP), tmp_path / "run", model="recency", edge_type="action")
    day = pd.DataFrame({"user": "bo", "item": "pen", "time": 3, "action": ["view", "rate", "buy"]})
    assert run.update(day)["new_events"] == 2
    assert run.update(day[::-1])["already_learned"]
    online = Deployment.open(tmp_path / "run").load_wrapper()
    assert online.ids.edge_types == ["view", "buy", "rate"]
    assert online.history_model.history.attributes["edge_type"].tolist() == [0, 1, 0, 2, 1]


@pytest.mark.parametrize(("name", "types"), [("icews14", 230), ("yago", 10)])
def test_real_knowledge_graphs(real_data, name, types):
    events, ids = read_events(real_data / f"{name}.csv.gz")
    assert (len(ids.edge_types), "msg" in events) == (types, False)
