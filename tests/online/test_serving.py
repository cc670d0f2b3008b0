import pytest
import torch

import tgplug
from tests.user_models import stream
from tests.zoo import NODES, built_in, every_model_and_own, wrap
from tgplug.errors import EventError
from tgplug.online import serving

EVENTS = stream(60)


@every_model_and_own
@pytest.mark.parametrize("exclude_seen", [False, True])
def test_blocks_give_the_top_of_the_full_ranking(make, exclude_seen, monkeypatch):
    monkeypatch.setattr(serving, "PAIRS_AT_ONCE", 12)
    monkeypatch.setattr(serving, "_CANDIDATES_AT_ONCE", 3)
    online, src = wrap(make()), torch.arange(12)
    online.observe(EVENTS)
    t = EVENTS.t[-1] + 1 + src
    full = online.score(src, torch.arange(NODES).expand(12, -1), t)
    full[:, :12] = -torch.inf
    if exclude_seen:
        full[EVENTS.src, EVENTS.dst] = -torch.inf
    ids, scores = online.recommend(src, 4, t=t, exclude_seen=exclude_seen)
    torch.testing.assert_close(scores, full.topk(4).values)
    torch.testing.assert_close(full.gather(1, ids.clamp(min=0)), scores)


def test_rows_that_run_out_are_padded_and_k_is_capped():
    online = wrap(built_in("recency"))
    with pytest.raises(EventError, match="history is empty"):
        online.recommend([0], 5)
    online.observe(EVENTS)
    seen = int(EVENTS.dst[EVENTS.src == 0][0])
    ids, scores = online.recommend([0], 5, candidates=[seen, 3, 3], exclude_seen=True)
    assert ids.tolist() == [[3, -1]] and scores[0, 1] == -torch.inf
    with pytest.raises(EventError, match="id map"):
        online.recommend([10**12], 5)


def test_a_stranger_whom_the_model_cannot_rank_gets_the_most_visited():
    class Plain(torch.nn.Module):
        def forward(self, x, edge_index, rel_t, msg):
            return x

    online = wrap(tgplug.from_gnn(Plain(), x=torch.eye(NODES), history=EVENTS))
    visits = torch.bincount(EVENTS.dst)
    assert visits[online.recommend([999], 3)[0][0]].tolist() == visits.topk(3).values.tolist()
