import numpy as np
import pandas as pd
import pytest
import torch
from tgb.linkproppred.dataset_pyg import PyGLinkPropPredDataset
from tgb.linkproppred.evaluate import Evaluator

from tests.user_models import stream
from tests.zoo import NODES, Counting, built_in, every_model_and_own, user_tgn, wrap
from tgplug import datasets
from tgplug.errors import EventError, SettingError
from tgplug.evaluation import evaluate_tgb, tgb_split
from tgplug.graph import as_events
from tgplug.graph.events import split_chunks
from tgplug.io import read_events
from tgplug.models import build_model

EVENTS = as_events(stream(85))
PAST, NEXT = EVENTS[:61], EVENTS[61:]


def tgbs_loop(model, events, negatives, batch_size, name="tgbl-wiki"):
    """One query at a time through TGB's own evaluator."""
    evaluator, figures, lists = Evaluator(name), [], iter(negatives)
    for chunk in split_chunks(events, batch_size):
        for src, dst, t in zip(chunk.src, chunk.dst, chunk.t, strict=True):
            candidates = torch.tensor([[dst, *next(lists)]])
            scores = model.eval().score(src[None], candidates, t[None])[0]
            asked = {
                "y_pred_pos": scores[:1],
                "y_pred_neg": scores[None, 1:],
                "eval_metric": ["mrr"],
            }
            figures.append(evaluator.eval(asked))
        model.observe(chunk.to_pyg())
    return {key: np.mean([float(one[key]) for one in figures]) for key in ("mrr", "hits@10")}


def after_the_past(model):
    # Untrained, `attentive` gives two lone partners one embedding, a tie left to rounding.
    for weight in model.parameters():
        weight.data += 0.01 * torch.arange(weight.numel()).view_as(weight).sin()
    model.by_last_time = True  # Else the heuristics depend on how the stream is cut into calls.
    model.observe(PAST.to_pyg())
    return model


@every_model_and_own
@pytest.mark.parametrize(("batch_size", "most"), [(1, 18), (10, 3)])
def test_ragged_negatives_give_the_figures_of_tgbs_evaluator(make, batch_size, most):
    random = np.random.default_rng(0)
    others = [np.setdiff1d(np.arange(NODES), dst) for dst in NEXT.dst.tolist()]
    negatives = [random.choice(ids, random.integers(1, most)) for ids in others]
    model, twin = after_the_past(make().double()), after_the_past(make().double())
    ours = evaluate_tgb(model, NEXT, negatives=negatives, batch_size=batch_size)
    assert ours == pytest.approx(tgbs_loop(twin, NEXT, negatives, batch_size), abs=1e-6)
    assert model.last_time == NEXT.t[-1]


def test_all_destinations_leave_out_those_true_at_the_same_time():
    true_now = (NEXT.src[:, None] == NEXT.src) & (NEXT.t[:, None] == NEXT.t)
    negatives = [np.setdiff1d(EVENTS.dst, NEXT.dst[mask]) for mask in true_now]
    ours = evaluate_tgb(after_the_past(built_in("recency")), NEXT, destinations=EVENTS.dst)
    assert ours == pytest.approx(
        tgbs_loop(after_the_past(built_in("recency")), NEXT, negatives, 200)
    )


def test_nan_scores_rank_last():
    model = Counting(NODES)
    model.weight.data.fill_(torch.nan)
    assert evaluate_tgb(model, NEXT, negatives=[[0, 1, 2]] * len(NEXT))["mrr"] == 1 / 4


@pytest.mark.parametrize("update_every", [None, 20])
def test_weights_move_only_on_request(update_every):
    online = wrap(after_the_past(user_tgn()))
    before = online.model.gnn.conv.lin_skip.weight.clone()
    evaluate_tgb(online, NEXT, destinations=EVENTS.dst, update_every=update_every)
    assert torch.equal(online.model.gnn.conv.lin_skip.weight, before) == (update_every is None)
    assert torch.equal(online.model.history["t"], EVENTS.t)


def test_wrong_negatives_are_refused_and_change_nothing():
    model = after_the_past(user_tgn())
    with pytest.raises(EventError, match="`negatives` has 1 rows"):
        evaluate_tgb(model, NEXT, negatives=[[1]])
    with pytest.raises(EventError, match="`negatives` is -1"):
        evaluate_tgb(model, NEXT, negatives=[[1]] * (len(NEXT) - 1) + [[-1]], batch_size=5)
    with pytest.raises(SettingError, match="either"):
        evaluate_tgb(model, NEXT)
    assert len(model.history) == len(PAST)


def test_an_export_gets_our_mrr_from_tgbs_own_loader_and_evaluator(tmp_path):
    data = stream(300, items=30, msg_dim=0)
    events, ids = read_events(pd.DataFrame({"user": data.src, "item": data.dst, "time": data.t}))
    folder = datasets.export_tgb(
        datasets.LinkDataset(name="shop", events=events, ids=ids), tmp_path, num_negatives=15
    )
    theirs = PyGLinkPropPredDataset(**datasets.tgb_arguments(folder), download=False)
    theirs.load_val_ns()
    data = theirs.get_TemporalData()
    train, val = data[theirs.train_mask], as_events(data[theirs.val_mask])
    model = build_model("recency", train)
    model.observe(train)
    negatives = theirs.negative_sampler.query_batch(val.src, val.dst, val.t, split_mode="val")
    expected = tgbs_loop(model, val, negatives, 10, theirs.name)

    ours = datasets.load_tgb(folder)
    train, val, _ = tgb_split(ours.events)
    model = build_model("recency", train)
    model.observe(train)
    found = evaluate_tgb(model, val, negatives=ours.negatives("val"), batch_size=10)
    assert found == pytest.approx(expected, abs=1e-6)
