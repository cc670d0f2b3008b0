"""The measures of the benchmarks on other shapes of logs, against cases worked out by hand."""

import pytest
import torch
from torch_geometric.data import TemporalData

from tgplug.graph import as_events

pytest.importorskip("lightgbm")

from benchmarks.shapes import baskets, cold_items, search, typed


def events(src, dst, t, **attributes):
    fields = {"src": src, "dst": dst, "t": t, **attributes}
    return as_events(TemporalData(**{name: torch.tensor(v) for name, v in fields.items()}))


def test_only_the_answers_of_the_same_question_are_filtered_and_ties_get_their_mean_rank():
    step = events([0, 0, 0], [1, 2, 3], [5, 5, 5], edge_type=[0, 0, 1])
    scores = torch.tensor([0.0, 9, 4, 4, 4])
    found = typed.reciprocal_ranks(lambda src, _: scores.repeat(len(src), 1), step)
    assert (1 / found).tolist() == pytest.approx([1, 2, 3])


def test_an_item_is_cold_until_the_end_of_its_first_period():
    periods = [
        events([0], [5], [0]),
        events([0, 1, 1], [5, 6, 6], [1, 1, 2]),
        events([0], [7], [3]),
    ]
    links, cold = cold_items.cold_links(periods, 1)
    assert links.dst.tolist() == [6, 6]
    assert cold.tolist() == [6, 7]


def test_a_basket_is_one_trip():
    times = [day * baskets.DAY for day in (0, 0, 4, 10)]
    past = events([0] * 4, [5, 6, 5, 6], times, msg=[[1.0, 1.0]] * 4)
    bought = baskets.purchases(past, past.dst.unique().numpy())
    habit = baskets.habits(bought, past.src.unique().numpy()).loc[0, 0]
    wanted = ["household trips", "trips since", "days since", "usual gap"]
    assert habit[wanted].tolist() == [3, 1, 6, 4]


def test_settings_are_chosen_without_the_test_split():
    def evaluate(split, seed, size):
        return [{"mrr": size if split == "test" else -abs(size - 2)}]

    splits = {"validation": "valid", "test": "test"}
    row = search.tuned_row(evaluate, {"size": (1, 2, 3)}, by=["mrr"], **splits)
    assert row["settings"] == "size=2"
    assert row["mrr"] == [2]
