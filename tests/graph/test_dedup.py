from contextlib import nullcontext

import torch

from benchmarks.speed.acceleration import without_dedup
from tests.user_models import stream
from tests.zoo import user_tgat
from tgplug import NodeDedup
from tgplug.graph.dedup import sample_subgraph


def test_outputs_gradients_and_counts():
    table = torch.arange(8.0).view(4, 2).requires_grad_()

    def encode(nodes, t):
        return table[nodes] * t.unsqueeze(1)

    nodes, t = torch.tensor([3, 1, 3, 3, 1]), torch.tensor([2, 2, 2, 5, 2])
    dedup = NodeDedup(encode)
    outputs = dedup(nodes, t), encode(nodes, t)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(z.square().sum(), table) for z in outputs))
    assert (dedup.requested, dedup.computed, dedup.saved) == (5, 3, 2)


def test_nanoseconds_that_float64_cannot_tell_apart_stay_distinct():
    t = 2**62 + torch.tensor([0, 1, 0])
    assert NodeDedup(lambda nodes, t: t - 2**62)(torch.zeros_like(t), t).tolist() == [0, 1, 0]


def test_every_layer_of_the_sampler_is_deduplicated_without_changing_the_result():
    events, results, edges = stream(), [], []
    for how in (nullcontext(), without_dedup()):
        model = user_tgat().eval()
        model.observe(events)
        with how:
            scores = model.score(events.src, events.dst, events.t)
            graph = sample_subgraph(model.history, events.dst, events.t, hops=2, size=8)
        results.append((scores, torch.autograd.grad(scores.mean(), list(model.parameters()))))
        edges.append(len(graph.e_id))
    torch.testing.assert_close(*results)
    assert edges[0] < edges[1] / 2


def test_an_encoder_may_return_several_tensors():
    nodes = torch.tensor([3, 1, 3])
    z, extra = NodeDedup(lambda n, t: (2 * n, {"t": t}))(nodes, torch.tensor([5, 6, 5]))
    assert (z.tolist(), extra["t"].tolist()) == ([6, 2, 6], [5, 6, 5])
