import pytest
import torch

from tests.deployment.support import DAYS, PAST, QUICK, answers
from tests.user_models import stock_tgat
from tests.zoo import Counting, assert_same, everything, user_tgat, user_tgn
from tgplug import OnlineMetaWrapper, from_gnn
from tgplug.deployment import Deployment
from tgplug.deployment.links.builder import factory_of
from tgplug.errors import CheckpointError, ModelError
from tgplug.io import read_events


def squared(logits, target):
    return (logits.sigmoid() - target.float()).square().mean()


@pytest.mark.parametrize(
    ("make", "as_function"),
    [(user_tgn, False), (user_tgat, False), (user_tgat, True), (lambda: Counting(20), False)],
)
def test_it_learns_what_a_wrapper_would(make, as_function, tmp_path):
    Deployment.fit(PAST, tmp_path, model=make if as_function else make(), **QUICK).update(DAYS[0])
    run = Deployment.open(tmp_path, model=make if as_function else make())
    run.update(DAYS[1])

    online, (past, ids) = OnlineMetaWrapper(make(), steps=2, meta_steps=1), read_events(PAST)
    online.fit(past, periods=3, epochs=1)
    for day in DAYS[:2]:
        online.update(read_events(day, ids=ids)[0])
    assert_same(everything(run.load_wrapper().model), everything(online.model))


def test_own_objects_work_and_are_asked_for_again(tmp_path):
    class Listener:
        reports = ()

        def on_update_end(self, report):
            self.reports += (report,)

    model, listener = user_tgat(), Listener()
    objects = {"loss": squared, "optimizer": torch.optim.Adam, "callbacks": [listener]}
    frozen = model.gnn.conv1.lin_key.weight.clone()
    options = {"prior": True, "freeze": [model.gnn.conv1], **objects, **QUICK}
    Deployment.fit(PAST, tmp_path, model=model, **options).update(DAYS[0])
    with pytest.raises(CheckpointError, match=r"built in Python.*model="):
        Deployment.open(tmp_path)
    with pytest.raises(CheckpointError, match="loss="):
        Deployment.open(tmp_path, model=user_tgat())
    run = Deployment.open(tmp_path, model=model, freeze=[model.gnn.conv1], **objects)
    run.update(DAYS[1])
    assert [report.events for report in listener.reports] == [40, 40]
    assert torch.equal(run.load_wrapper().model.model.gnn.conv1.lin_key.weight, frozen)
    run.configure(loss="softmax", optimizer="sgd", callbacks=[])
    assert answers(Deployment.open(tmp_path, model=user_tgat())) == answers(run)


def test_a_function_that_wraps_the_same_modules_still_serves_a_copy(tmp_path):
    gnn, link_pred, ids = stock_tgat(20, 2)
    run = Deployment.fit(PAST, tmp_path, model=lambda: from_gnn(gnn, link_pred, x=ids), **QUICK)
    before = answers(run)
    run.update(DAYS[0], dry_run=True)
    assert answers(run) == before


def test_a_preset_is_stored(tmp_path):
    Deployment.fit(PAST, tmp_path, model="attentive", preset="roland", periods=2, epochs=0)
    assert Deployment.open(tmp_path).status()["settings"]["restart"] == "average"


def test_each_version_keeps_its_own_objects_through_rollback_and_forget(tmp_path):
    run = Deployment.fit(PAST, tmp_path, model="recency", loss=squared)
    run.configure(loss="bce")
    run.configure(optimizer=torch.optim.Adam)
    Deployment.open(tmp_path, loss=squared, optimizer=torch.optim.SGD).forget(sources="user-01")
    run.forget(sources="user-02")
    for version, loss, adam in ((3, "bce", True), (2, "bce", False), (1, squared, False)):
        run.rollback(to=version)
        online = run.load_wrapper()
        assert (online.loss, online.optimizer is torch.optim.Adam) == (loss, adam)


@pytest.mark.parametrize("indirect", [False, True])
def test_a_model_whose_copy_would_use_the_originals_modules_is_refused(indirect, tmp_path):
    gnn, link_pred, ids = stock_tgat(20, 2)

    def directly(_, *inputs):
        return gnn(*inputs)

    call = (lambda own, *inputs: directly(own, *inputs)) if indirect else directly
    model = from_gnn(gnn, link_pred, x=ids, call=call)
    with pytest.raises(ModelError, match=r"still uses the original's `gnn\..*without arguments"):
        Deployment.fit(PAST, tmp_path, model=model)
    with pytest.raises(ModelError, match="still uses the original's"):
        Deployment.open(tmp_path, model=model)
    with pytest.raises(ModelError, match="from_gnn"):
        Deployment.fit(PAST, tmp_path, model=gnn)


def test_a_module_from_outside_that_only_observe_uses_is_refused(tmp_path):
    class Remembering(Counting):
        def observe(self, events):
            super().observe(events)
            self.last = original.ids(events.dst)

    original = Remembering(20)
    with pytest.raises(ModelError, match=r"original's `ids\.weight`"):
        Deployment.fit(PAST, tmp_path, model=original)


def test_a_model_that_needs_edge_types_is_copied_and_checked():
    class ByType(torch.nn.Module):
        def forward(self, z_src, z_dst, edge_type):
            return (z_src * z_dst).sum(-1) + edge_type

    gnn, _, ids = stock_tgat(20, 2)
    assert factory_of(from_gnn(gnn, ByType(), x=ids))().gnn is not gnn
    with pytest.raises(ModelError, match="still uses the original's"):
        factory_of(from_gnn(gnn, ByType(), x=ids, call=lambda _, *inputs: gnn(*inputs)))
