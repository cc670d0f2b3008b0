"""Models that sample their own neighbours score as they do in their own library."""

import pytest
import torch
from torch import nn

import tgplug
from tests.library_models import ByNode, ByPair, HandedNeighbors, Merge, WholeGraphSampler
from tests.user_models import stock_tgn, stream
from tests.zoo import NODES, all_scores, assert_same, wrap
from tgplug.errors import EventError, ModelError

EVENTS = stream(120, sources=11)
EVENTS.src, EVENTS.dst = EVENTS.src + 1, EVENTS.dst + 1
X = torch.randn(NODES, 4, generator=torch.Generator().manual_seed(0))


def parts(kind):
    torch.manual_seed(0)
    return (HandedNeighbors(4, 2) if kind is HandedNeighbors else kind(EVENTS, NODES)), Merge(4)


def adapted(kind, **options):
    if kind is HandedNeighbors:
        return tgplug.from_tgm(*parts(kind), x=X, num_neighbors=3, edge_dim=2, **options)
    return tgplug.from_dyglib(
        *parts(kind), **options | ({"num_neighbors": 3} if kind is ByNode else {})
    )


every_kind = pytest.mark.parametrize("kind", [ByNode, ByPair, HandedNeighbors])


@pytest.mark.parametrize(("kind", "options"), [(ByNode, {"num_neighbors": 3}), (ByPair, {})])
def test_a_dyglib_model_scores_as_with_its_own_sampler(kind, options):
    backbone, head = parts(kind)
    sampler, query = backbone.neighbor_sampler, (EVENTS.src, EVENTS.dst, EVENTS.t)
    model = tgplug.from_dyglib(backbone, head, history=EVENTS, **options)
    found = model.score(*query)
    z = backbone.compute_src_dst_node_temporal_embeddings(*(c.numpy() for c in query), **options)
    torch.testing.assert_close(found, head(*z).flatten())
    assert backbone.neighbor_sampler is sampler


def test_a_tgm_model_gets_the_neighbors_that_its_hook_would_give():
    encoder, head = parts(HandedNeighbors)
    ends, t = torch.stack([EVENTS.src, EVENTS.dst]), EVENTS.t
    near = WholeGraphSampler(EVENTS).get_historical_neighbors(ends.flatten(), t.repeat(2), 3)
    n_id, e_id, times = map(torch.from_numpy, near)
    msg = nn.functional.pad(EVENTS.msg, (0, 0, 1, 0))[e_id]
    z = encoder(X, ends, t, n_id.where(n_id > 0, -1), times, msg)
    found = adapted(HandedNeighbors, history=EVENTS).score(*ends, t)
    torch.testing.assert_close(found, head(*z).flatten())


@every_kind
def test_the_whole_life_cycle_with_new_nodes(kind, tmp_path):
    tgplug.check_model(adapted(kind), EVENTS[:40])
    online = wrap(adapted(kind), meta_steps=0).fit(EVENTS[:80], periods=4, epochs=1)
    later = EVENTS[80:].clone()
    later.src[0] = NODES + 3
    assert online.update(later).losses
    online.save(tmp_path)
    loaded = tgplug.OnlineMetaWrapper.load(tmp_path, adapted(kind))
    assert_same(all_scores(loaded), all_scores(online))


@every_kind
def test_a_device_scores_as_the_cpu_does(kind, device):
    scores = [adapted(kind, history=EVENTS).to(d).score([1, 2], [13, 14]) for d in ("cpu", device)]
    torch.testing.assert_close(scores[1].cpu(), scores[0], rtol=1e-3, atol=1e-3)


def test_modules_may_move_before_they_are_wrapped(device):
    expected = adapted(ByPair, history=EVENTS).score([1, 2], [13, 14])
    model = tgplug.from_dyglib(*(part.to(device) for part in parts(ByPair)), history=EVENTS)
    torch.testing.assert_close(model.score([1, 2], [13, 14]).cpu(), expected, rtol=1e-3, atol=1e-3)


def test_each_node_is_embedded_once_and_in_bounded_calls():
    sizes = []

    def call(encoder, nodes, t):
        sizes.append(len(nodes))
        return encoder(nodes)

    model = tgplug.from_encoder(nn.Embedding(600, 2), call=call)
    model.score(torch.arange(50), torch.arange(600).expand(50, -1))
    assert sum(sizes) == 600 and max(sizes) <= 256


def test_what_does_not_fit_is_named():
    with pytest.raises(ModelError, match="no compute_src_dst"):
        tgplug.from_dyglib(nn.Linear(1, 1))
    with pytest.raises(ModelError, match="no option `neighbours`"):
        tgplug.from_dyglib(*parts(ByNode), neighbours=3)
    with pytest.raises(ModelError, match=r"needs `t` after.*pairs=True"):
        tgplug.from_encoder(HandedNeighbors(4, 2))
    with pytest.raises(EventError, match="the backbone takes 3"):
        adapted(ByNode, history=stream(msg_dim=4))


@pytest.mark.parametrize("width", [0, 1])
def test_zeros_never_stand_in_for_features_that_the_backbone_knows(width):
    with pytest.raises(EventError, match=r"own events have 2. Pass msg="):
        adapted(ByNode, history=stream(msg_dim=width))


def test_a_random_sampler_is_refused_where_the_backbone_samples(monkeypatch):
    monkeypatch.setattr(WholeGraphSampler, "sample_neighbor_strategy", "uniform")
    adapted(ByPair)
    with pytest.raises(ModelError, match=r'uniform.*from_step.*strategy = "recent"'):
        adapted(ByNode)


@pytest.mark.parametrize("part", ["memory_bank", "walk_length"])
def test_memories_and_walks_are_sent_to_from_step(part, monkeypatch):
    monkeypatch.setattr(ByPair, part, 1, raising=False)
    with pytest.raises(ModelError, match="from_step"):
        adapted(ByPair)


def test_a_tgn_that_tgm_may_have_trained_on_reversed_edges_is_refused(monkeypatch):
    memory, gnn, *_ = stock_tgn(NODES, 2)
    monkeypatch.setattr(type(gnn), "__module__", "tgm.nn.encoder.tgn")
    tgplug.from_tgn(memory, gnn)
    tgplug.from_tgn(memory, gnn, history=EVENTS, call=lambda gnn, *inputs: gnn(*inputs))
    with pytest.raises(ModelError, match=r"from_step.*call="):
        tgplug.from_tgn(memory, gnn, history=EVENTS)
    memory.update_state(EVENTS.src, EVENTS.dst, EVENTS.t, EVENTS.msg)
    with pytest.raises(ModelError, match="the other way"):
        tgplug.from_tgn(memory, gnn)


def test_they_go_on_training_as_their_libraries_train_them():
    chosen = [wrap(adapted(ByNode), **given) for given in ({}, {"loss": "softmax", "lr": 0.1})]
    found = [(online.loss, online.advance, online.lr) for online in chosen]
    assert found == [("bce", "event", 1e-4), ("softmax", "period", 0.1)]
