"""The plug-ins as members of a user's module, whose own checkpoint and optimiser follow them."""

import io
from functools import partial

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.functional import cross_entropy, softplus
from torch_geometric.loader import TemporalDataLoader

import tgplug
from tests.user_models import stock_tgat, stock_tgn, stream
from tests.zoo import (
    NODES,
    all_scores,
    assert_same,
    every_model,
    every_model_and_own,
    everything,
    user_tgat,
    user_tgn,
    wrap,
)
from tgplug.errors import CheckpointError

EVENTS = stream(120)
GROWING = EVENTS.clone()
GROWING.src += torch.arange(120) // 10 * NODES  # Each batch brings new nodes.


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Tasks(lightning.LightningModule):
    """Each epoch is a task with two new classes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.ids = nn.Embedding(NODES, 8)
        self.memory, self.gnn, *rest = stock_tgn(NODES, 2, dropout=0.0)
        self.model = tgplug.RecencyPrior(tgplug.from_tgn(self.memory, self.gnn, *rest, x=self.ids))
        self.head = nn.Linear(8, 6)
        self.ticr = tgplug.TICRRegularizer(self.model, self.head)
        self.ltdo = tgplug.LTDOLoss(self.model)
        self.embed = tgplug.NodeDedup(self.model.embed)
        self.reducer = tgplug.EdgeReducer()

    def train_dataloader(self):
        first = 40 * self.current_epoch
        return TemporalDataLoader(GROWING[first : first + 40], batch_size=20)

    def labels(self, nodes):
        return nodes % 2 + 2 * self.current_epoch

    def loss(self, events):
        layers = self.model.layers(events.src)
        z = self.embed(events.src, self.model.history.now())
        logits = self.head(z)
        labels = self.labels(events.src)
        kept = self.reducer(events, self.model.history.events)
        links = softplus(-self.model.score(events.src, events.dst))[kept].sum()
        penalties = self.ticr(events.src, z, logits, labels) + self.ltdo(events.src, layers)
        return links + cross_entropy(logits, labels) + penalties

    def training_step(self, events):
        loss = self.loss(events)
        self.model.observe(events)
        self.ticr.observe(events)
        return loss

    def on_train_epoch_end(self):
        nodes = self.model.history["src"][-40:]
        self.ticr.end_task(nodes, self.labels(nodes))
        self.ltdo.end_task(nodes)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


@pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torch.utils._pytree")
def test_lightning_resumes_exactly_after_nodes_and_classes_have_grown(tmp_path):
    def trained(**options):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=3,
            reload_dataloaders_every_n_epochs=1,
            callbacks=[ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)],
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(tasks := Tasks(), **options)
        return tasks

    whole = trained()
    assert whole.model.num_nodes > 11 * NODES and len(whole.ticr.prototypes) == 6
    resumed = trained(ckpt_path=tmp_path / "epoch=1.ckpt", weights_only=True)
    assert_same(resumed.state_dict(), whole.state_dict())


@every_model_and_own
def test_a_parents_state_dict_holds_the_temporal_state(make):
    used = nn.ModuleDict({"model": make()}).eval()
    used.model.observe(EVENTS[:80])
    fresh = nn.ModuleDict({"model": make()}).eval()
    fresh.load_state_dict(through_a_file(used.state_dict()))
    for each in (used, fresh):
        each.model.observe(EVENTS[80:])
    assert_same(everything(fresh.model), everything(used.model))
    assert_same(all_scores(fresh.model), all_scores(used.model))


@every_model
def test_loading_goes_back_to_the_saved_size(make):
    parent = nn.ModuleDict({"model": make()})
    parent.model.observe(GROWING[:40])
    saved = through_a_file(parent.state_dict())
    parent.model.observe(GROWING[40:])
    parent.load_state_dict(saved)
    assert_same(parent.state_dict(), saved)


def test_weights_alone_still_load_and_leave_the_history():
    grown = tgplug.RecencyPrior(user_tgat())
    grown.observe(GROWING)
    weights = grown.state_dict()
    assert weights.keys() <= dict([*grown.named_parameters(), *grown.named_buffers()]).keys()
    parent = nn.ModuleDict({"model": tgplug.RecencyPrior(user_tgat(seed=1))})
    parent.model.observe(EVENTS[:10])
    parent.load_state_dict({f"model.{name}": value for name, value in weights.items()})
    assert_same(parent.model.state_dict(), weights)
    assert (parent.model.num_nodes, len(parent.model.history)) == (grown.num_nodes, 10)
    with pytest.raises(CheckpointError, match="are of 20 nodes"):
        grown.load_state_dict(tgplug.RecencyPrior(user_tgat()).state_dict())


def test_a_teacher_of_a_plain_module_keeps_the_state_of_a_model_inside():
    def made():
        encoder = nn.ModuleDict({"model": user_tgat()})
        return encoder, tgplug.TICRRegularizer(encoder, nn.Linear(8, 2))

    encoder, ticr = made()
    encoder.model.observe(GROWING)
    ticr.end_task(lambda encoder: encoder.model.embed([0, 1]), torch.tensor([0, 1]))
    _, fresh = made()
    fresh.load_state_dict(through_a_file(ticr.state_dict()))
    assert_same(fresh.state_dict(), ticr.state_dict())


def test_validation_in_inference_mode_leaves_the_plug_ins_trainable():
    tasks = Tasks()
    with torch.inference_mode():
        tasks.model.grow(NODES + 1)
        tasks.training_step(GROWING[:40])
        tasks.on_train_epoch_end()
        tasks.ticr.reset()
        tasks.model.reset()
        tasks.training_step(GROWING[:40])
        before = tasks.model.snapshot(), tasks.ticr.snapshot()
        tasks.training_step(GROWING[40:60])
        tasks.model.restore(before[0])
        tasks.ticr.restore(before[1])
        tasks.loss(EVENTS[40:45])
    tasks.loss(EVENTS[45:60]).backward()
    tasks.training_step(GROWING[40:60]).backward()
    assert all(weight.grad.any() for weight in (tasks.ids.weight, tasks.head.weight))


@pytest.mark.parametrize("in_closure", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SparseAdam])
def test_an_optimizer_trains_a_growing_table_as_one_that_had_room(kind, in_closure):
    def trained(room):
        gnn, _, ids = stock_tgat(NODES, 2, dropout=0.0, sparse=kind is torch.optim.SparseAdam)
        model = tgplug.from_gnn(gnn, x=ids, num_neighbors=3)
        model.grow(room)
        optimizer = kind([ids.weight], lr=0.1)

        def step(batches):
            for events in batches:
                loss = model.score(events.src % NODES, events.dst).sum()
                model.observe(events)
                loss.backward()

        for first in (0, 20, 40):
            closure = partial(step, TemporalDataLoader(GROWING[first : first + 20], batch_size=10))
            optimizer.zero_grad()
            optimizer.step(closure=closure if in_closure else closure())
        return ids.weight

    assert_same(trained(NODES), trained(GROWING[:60].num_nodes))


def test_a_wrapper_goes_on_from_its_state_dict():
    def made():
        return wrap(user_tgn(), reducer=tgplug.EdgeReducer(), optimizer=torch.optim.Adam)

    online = made()
    online.lr = 0.003
    online.update(GROWING[:40])
    online.update(GROWING[40:80])
    saved = online.state_dict()
    online.update(GROWING[80:])
    expected = online.state_dict()
    for resumed in (made(), online):
        resumed.load_state_dict(through_a_file(saved))
        resumed.update(GROWING[80:])
        assert resumed.state_dict()["meta"] == expected["meta"]
        assert_same(resumed.state_dict()["tensors"], expected["tensors"])
