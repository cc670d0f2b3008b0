import pytest
import torch
from torch_geometric.data import TemporalData
from torch_geometric.nn import SimpleConv

from tests.continual.support import GRAPH, MODELS, DegreeModel, few_inner_steps, learn, quick
from tgplug import ContinualClassifier, from_gnn
from tgplug._common import seeded
from tgplug.continual.labels import KnownLabels
from tgplug.continual.strategies.otgnet import class_free_messages, fit_encoder, run_mlp


def test_the_encoding_keeps_what_is_not_the_class():
    with seeded(torch.device("cpu"), 0):
        y, x = torch.randint(2, (2000,)), torch.randn(2000, 4)
        x[:, 0] = 2 * y - 1 + 0.1 * x[:, 0]
        z = run_mlp(fit_encoder(x, y, {}), x)
    # By distance, as attention sees them: a node's nearest is alike in all but the class.
    nearest = torch.cdist(z, z).fill_diagonal_(torch.inf).argmin(dim=1)
    assert (y[nearest] == y).float().mean() < 0.8
    assert (x[nearest] - x)[:, 1:].square().mean() < 0.5


def test_only_a_labelled_neighbour_of_a_rarer_class_is_encoded():
    src, dst = torch.tensor([[0, 0, 0, 0, 0, 5], [0, 1, 2, 3, 4, 3]])
    events = TemporalData(src=src, dst=dst, t=torch.arange(6))
    model = from_gnn(SimpleConv(), x=torch.eye(6), num_layers=1, history=events, call=heard)
    known = KnownLabels(torch.tensor([0, 1, 2, 3]), torch.tensor([1, 0, 0, 1]))
    zeros = {"weight": torch.zeros(6, 6), "bias": torch.zeros(6)}
    silence = {f"{layer}_{k}": v for layer in ("first", "last") for k, v in zeros.items()}
    plain = model.embed([0, 5])
    with class_free_messages(model, silence, known):
        found = model.embed([0, 5])
    assert (plain - found).nonzero().tolist() == [[0, 3]]
    assert torch.equal(model.embed([0, 5]), plain)


def heard(conv, x, edges, *_):
    return conv(x, edges)


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
@few_inner_steps()
def test_it_acts_in_training_and_in_prediction(make):
    on, off = (
        learn(ContinualClassifier(make(), **quick("otgnet"), bottleneck=flag), 0, 1)
        for flag in (True, False)
    )
    assert not torch.equal(on._state["head/class_weight"], off._state["head/class_weight"])
    nodes = torch.arange(len(GRAPH.x))
    with_it = on.predict_proba(nodes)
    on._state = {k: v for k, v in on._state.items() if not k.startswith("bottleneck/")}
    assert not torch.equal(on.predict_proba(nodes), with_it)


@few_inner_steps()
def test_a_model_that_tgplug_does_not_sample_for_gets_the_replay_alone():
    state = learn(ContinualClassifier(DegreeModel(), **quick("otgnet")), 0, 1)._state
    assert {name.split("/")[0] for name in state} == {"head", "kept", "triads"}
