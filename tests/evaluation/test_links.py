import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score
from torch_geometric.data import TemporalData

import tgplug
from tests.user_models import stream
from tests.zoo import NODES, Counting, assert_same, built_in, everything
from tgplug.core import HistoryModel
from tgplug.errors import EventError, SettingError
from tgplug.evaluation.links import LinkResult, LinkSplit, evaluate_links, precision_and_auc
from tgplug.graph import as_events
from tgplug.graph.ragged import pair_key

QUICK = {"epochs": 1, "periods": 4, "test_batch_size": 20}
WIDE = as_events(stream(600, sources=60, items=40))


class Cheat(HistoryModel):
    """Answers 1 for the pairs that it has observed at the asked time or later."""

    looks_back = False

    def score_rows(self, src, dst, t):
        seen = self.history.events
        same = (seen.src == src[:, None]) & (seen.dst == dst) & (seen.t >= t[:, None])
        return same.any(1, keepdim=True).float()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=20))
def test_the_metrics_are_scikit_learns(scores):
    true, false = torch.tensor(scores).double().split(1, dim=1)
    labels, both = [1] * len(true) + [0] * len(false), torch.cat([true, false]).flatten()
    expected = [average_precision_score(labels, both), roc_auc_score(labels, both)]
    assert precision_and_auc(true, false).flatten().tolist() == pytest.approx(expected)


def test_nan_earns_nothing():
    nan = torch.full((4, 1), math.nan).double()
    assert precision_and_auc(nan, nan)[1] == 0


def test_each_kind_of_negatives_keeps_its_definition():
    split = LinkSplit(WIDE, held_out=0.1, batch_size=5)
    keys, trained = pair_key(WIDE.src, WIDE.dst), set(split.train.nodes.tolist())
    assert len(split.train) < len(split.past)
    trials = {(t.setting, t.negatives): t for t in split.trials if t.split == "test"}
    new = split.stream[trials["inductive", "random"].rows]
    assert all({u, v} - trained for u, v in zip(new.src.tolist(), new.dst.tolist(), strict=True))
    links = split.stream[trials["transductive", "random"].rows]
    assert torch.equal(trials["transductive", "random"].rivals >> 32, links.src)
    for kind in ("historical", "inductive"):
        known = keys[WIDE.t < links.t[0]] if kind == "inductive" else keys[:0]
        rivals = trials["transductive", kind].rivals
        for t, drawn in zip(links.t.split(5), rivals.split(5), strict=True):
            now = set(keys[(WIDE.t >= t[0]) & (WIDE.t <= t[-1])].tolist())
            pool = set(keys[WIDE.t < t[0]].tolist()) - set(known.tolist()) - now
            assert not now & set(drawn.tolist())
            assert len(pool & set(drawn.tolist())) == min(len(pool), len(t))


def test_a_memory_model_is_asked_before_it_observes():
    rows = evaluate_links(Cheat(100), WIDE, update_every=30, **QUICK).rows()
    assert len(rows) == 12 and {row["auc"] for row in rows} == {0.5}


@pytest.mark.parametrize("make", [lambda: built_in("tgn"), lambda: Counting(NODES)])
def test_seeds_and_updates_give_their_own_rows_and_leave_the_model(make):
    model = make()
    before = everything(model)
    frozen = evaluate_links(model, stream(), seeds=2, **QUICK)
    both = evaluate_links(model, stream(), seeds=[1], update_every=20, steps=2, **QUICK)
    assert_same(everything(model), before)
    assert all(row["seeds"] == 2 and 0 < row["ap"] <= 1 for row in frozen.rows())
    assert frozen.to_frame().auc_std.max() > 0
    assert [run for run in both.runs if run["name"] == "model"] == frozen.runs[-12:]
    assert {run["name"] for run in both.runs} == {"model", "model, updated online"}


def test_a_wrapper_brings_its_settings_and_a_trained_one_a_warning():
    online = tgplug.OnlineMetaWrapper(built_in("attentive"), fit_lr=0, meta_steps=0)
    untrained = evaluate_links(online.model, stream(), **QUICK | {"epochs": 0})
    online.observe(stream())
    with pytest.warns(UserWarning, match="beyond the training split"):
        assert evaluate_links(online, stream(), **QUICK) == untrained


def test_on_a_device(device):
    rule, options = built_in("recency"), {"periods": 1, "held_out": 0}
    expected = evaluate_links(rule, stream(60), **options)
    assert evaluate_links(rule.to(device), stream(60), **options) == expected


def test_one_pair_alone_ends():
    events = TemporalData(src=torch.zeros(40).long(), dst=torch.ones(40).long(), t=torch.arange(40))
    rows = evaluate_links(built_in("edgebank"), events).rows()
    assert [row["auc"] for row in rows] == [0.5] * 3


def test_a_name_stays_text_in_every_table():
    run = {"split": "test", "setting": "inductive", "negatives": "random", "auc": 0.5}
    name = "[a|b]\n<i>50%_\\x&"
    result = LinkResult([run | {"name": name, "ap": ap} for ap in (0.25, 0.5, 0.75)])
    figures = "inductive | 0.500 ± 0.250 | 0.500 ± 0.000 |"
    assert result.to_markdown().split("\n")[2] == rf"| \[a\|b\] &lt;i>50%\_\\x&amp; | {figures}"
    assert result.to_latex().split("\n")[4] == (
        r"{[}a\textbar{}b{]} \textless{}i\textgreater{}50\%\_\textbackslash{}x\& & inductive & "
        r"0.500 $\pm$ 0.250 & 0.500 $\pm$ 0.000 \\"
    )
    assert result.to_frame().name.tolist() == [name]


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"seeds": 0}, SettingError, "seeds"),
        ({"seeds": [1, 1]}, SettingError, "different seeds"),
        ({"seed": 1}, SettingError, "seeds="),
        ({"held_out": 1}, SettingError, "held_out"),
        ({"held_out": 0.99}, EventError, "Lower held_out"),
        ({"strategy": "retrain"}, SettingError, "no updates"),
    ],
)
def test_bad_options_are_named(options, error, cause):
    with pytest.raises(error, match=cause):
        evaluate_links(built_in("edgebank"), stream(), **options)


def test_edgebank_gives_dyglibs_figures_on_wikipedia(real_data):
    events, _ = tgplug.io.read_events(real_data / "wikipedia.csv")
    rows = evaluate_links(tgplug.models.build_model("edgebank", events), events).rows()[:3]
    figures = [row[metric] for row in rows for metric in ("ap", "auc")]
    assert figures == pytest.approx([0.9037, 0.9078, 0.7309, 0.7710, 0.8065, 0.8174], abs=0.01)
