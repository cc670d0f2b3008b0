"""Whatever a step does to its state can be undone, redone and stored."""

import copy
import random
import threading
from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch_geometric.data import TemporalData

import tgplug
from tgplug.adapters.step import recording
from tgplug.errors import CheckpointError, ModelError

Pair = namedtuple("Pair", "h c")


@dataclass
class Tally:
    count: int = 0


def blank():
    table = torch.arange(400.0).view(100, 4).clone()
    return SimpleNamespace(
        table=table,
        column=table[:, 1],
        array=np.zeros((100, 4)),
        small=torch.zeros(3),
        lists=defaultdict(list, {node: [] for node in range(100)}),
        rows={node: torch.zeros(2) for node in range(100)},
        recent=OrderedDict(a=1, b=2, c=3),
        tallies=defaultdict(Tally),
        queues=defaultdict(lambda: deque(maxlen=2)),
        pairs=set(),
        hidden=Pair(torch.zeros(2), torch.ones(2)),
        log=[1, 2, 3],
        generators=[np.random.default_rng(0), np.random.RandomState(0), random.Random(0)],
        generator=torch.Generator().manual_seed(0),
        function=print,
    )


# Each is run with `s` as the state, `i` as a number below 50 and `w` as a weight.
WRITES = """\
torch.from_numpy(s.array)[i] += 2
s.table[i] = w * 2
s.table[[i, -1], 1:3] += 1
s.table.data[torch.tensor([i, i + 1])] = 7.0
s.table[s.table[:, 0] > 8 * i] = 1.0
s.table[i].mul_(2)
s.table[i : i + 9][torch.tensor([1])] = 3.0
s.table.view(-1)[i] = 5.0
s.table.t()[1] = float(i)
s.table.view(-1)[2:398].view(99, 4)[[i]] = 9.0
s.table.index_add_(0, torch.tensor([i, i]), torch.ones(2, 4))
s.table.scatter_add_(dim=0, index=torch.tensor([[i]]).expand(1, 4), src=torch.ones(1, 4))
s.table.scatter_(1, torch.zeros(100, 1, dtype=torch.long), float(i))
torch.add(s.table.detach(), 1, out=s.table.detach())
s.table.detach().numpy()[i] = 4
s.column[i] = -1.0
s.array[i] += 1
s.small += w
s.small = s.small[:, None].repeat(1, 2).flatten()[1:5]
s.small.data = torch.ones(i)
s.lists[i].append((w * i, np.float64(i)))
s.lists[i + 100].append(i); s.lists[i] = []
s.lists[i]; del s.lists[i]
s.lists |= {i: [len(s.lists | {})]}
s.lists = defaultdict(list, s.lists); s.lists[i].append(1)
s.rows[i] += w
s.old = s.rows; s.rows = {k: v + 1 for k, v in s.rows.items()}; s.old[i] += 1
s.rows[i] = s.rows.pop(i)
s.rows.get(i).add_(1); s.rows.setdefault(i + 200, torch.ones(1))
s.recent.move_to_end(next(iter(s.recent)))
s.tallies[i, i].count += 1
s.queues[i % 2].append(i)
s.pairs ^= {(i % 3, 1), frozenset([i])}
s.hidden.h.add_(1); s.hidden = s.hidden._replace(c=s.hidden.c * w)
s.log.append({"loss": w * 2})
s.log[:1] = []
s.extra = float("inf") if i % 2 else None
[each.random() for each in s.generators]; torch.rand(1, generator=s.generator)
""".splitlines()


def plain(value):
    """Something that `==` compares in full, and in order."""
    if isinstance(value, torch.Tensor | np.ndarray):
        assert not getattr(value, "requires_grad", False)
        return value.tolist()
    if isinstance(value, SimpleNamespace):
        return plain(vars(value))
    if isinstance(value, dict):
        return [(key, plain(part)) for key, part in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value), getattr(value, "maxlen", None), list(map(plain, value))
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    return copy.deepcopy(value).random() if hasattr(value, "random") else copy.copy(value)


def model_of(state, writes=WRITES):
    """Each event's `src` is the number of a write, and its `dst` is `i`."""
    line = nn.Linear(1, 1, bias=False)
    nn.init.ones_(line.weight)

    def step(batch):
        for write, i in zip(batch.src.tolist(), batch.dst.tolist(), strict=True):
            exec(writes[write], globals(), {"s": state, "i": i, "w": line.weight.sum()})
        return line.weight.sum()

    return tgplug.from_step(step, modules=[line], state=[state])


def events_of(pairs):
    src, dst = torch.tensor(pairs).t()
    return TemporalData(src, dst, torch.zeros_like(src))


@pytest.fixture(scope="module", autouse=True)
def tables_of_a_hundred_rows_are_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recording, "LARGE", 1000)
        yield


def check_there_and_back(periods, folder):
    state = blank()
    expected = blank()
    online = tgplug.OnlineMetaWrapper(model_of(state), lr=0, support=2, batch_size=2)
    for period in periods:
        period.insert(0, (0, 1))  # The array is known to be written from the start.
        online.update(events_of(period))
        with torch.no_grad():
            model_of(expected).calls.step(events_of(period))
        assert plain(state) == plain(expected)
        online.save(folder)
        state = blank()
        online = tgplug.OnlineMetaWrapper.load(folder, model_of(state))
        assert plain(state) == plain(expected)


@pytest.mark.parametrize("write", range(len(WRITES)), ids=WRITES.__getitem__)
def test_each_write_is_undone_and_redone(write):
    state = blank()
    model = model_of(state)
    events = model.validate(events_of([(write, 3), (write, 4)]))
    start = model.snapshot(events.nodes)
    model.run([events])
    after = plain(state)
    end = model.snapshot(events.nodes)
    assert after != plain(blank())
    model.restore(start)
    assert plain(state) == plain(blank())
    assert state.array.flags.writeable
    model.restore(end)
    assert plain(state) == after


writes = st.tuples(st.integers(0, len(WRITES) - 1), st.integers(2, 49))


@settings(max_examples=5, phases=[Phase.generate])
@given(st.lists(st.lists(writes, min_size=4, max_size=12), min_size=3, max_size=3))
def test_updates_and_checkpoints_leave_what_the_plain_loop_does(tmp_path_factory, periods):
    check_there_and_back(periods, tmp_path_factory.mktemp("run"))


def test_every_kind_of_part_is_stored(tmp_path):
    check_there_and_back([[(write, i) for write in range(len(WRITES))] for i in (5, 6)], tmp_path)


def test_a_dict_that_the_step_reaches_in_another_way_is_undone_too():
    state = blank()
    alias = state.rows
    model = tgplug.from_step(lambda batch: alias[3].add_(1), modules=[], state=[state])
    with model.transaction(torch.tensor([0]), commit=False):
        model.observe(events_of([(0, 0)]))
    assert plain(state) == plain(blank())


def test_large_parts_cost_what_the_step_touches(tmp_path):
    state = SimpleNamespace(
        memory=torch.zeros(50_000, 4),
        features=torch.rand(50_000, 4),
        array=np.ones((50_000, 4)),
        lists={node: [] for node in range(1000)},
    )
    fresh = copy.deepcopy(state)
    write = "s.memory[[i]] = s.features[i] + s.array[i, 0]; s.lists[i].append(i)"
    online = tgplug.OnlineMetaWrapper(model_of(state, [write]))
    with torch.profiler.profile(profile_memory=True) as profile:
        online.update(events_of([(0, 1), (0, 2)]))
    assert max(event.cpu_memory_usage for event in profile.events()) < state.memory.nbytes / 10
    online.save(tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.5 * state.memory.nbytes
    tgplug.OnlineMetaWrapper.load(tmp_path, model_of(fresh, [write]))
    assert fresh.memory.equal(state.memory)
    fresh.features[0] = 0
    with pytest.raises(CheckpointError, match=r"SimpleNamespace\.features"):
        tgplug.OnlineMetaWrapper.load(tmp_path, model_of(fresh, [write]))


@pytest.mark.parametrize(
    "part",
    [threading.Lock(), iter([]), (n for n in []), np.array([None]), torch.eye(2).to_sparse()],
)
def test_what_cannot_be_captured_is_refused_by_name(part):
    with pytest.raises(ModelError, match=r"`SimpleNamespace\.inner\[0\]`"):
        model_of(SimpleNamespace(inner=[part]))
    state = SimpleNamespace(inner=[], function=lambda: part)
    with pytest.raises(ModelError, match=r"`SimpleNamespace\.inner\[0\]`"):
        model_of(state, ["s.inner.append(s.function())"]).observe(events_of([(0, 0)]))
    assert not state.inner


def test_a_late_first_write_to_an_array_is_refused_once():
    state = SimpleNamespace(array=np.zeros(1000), count=0)
    model = model_of(state, ["s.count += 1", "s.count += 1; s.array[i] = 1"])
    model.observe(events_of([(0, 0)]))
    with pytest.raises(ModelError, match="call again"):
        model.observe(events_of([(1, 0)]))
    model.observe(events_of([(1, 0)]))
    assert (state.count, state.array.sum()) == (2, 1)


def test_a_write_that_no_copy_covers_is_reported():
    state = SimpleNamespace(mail={node: (torch.zeros(1),) for node in range(100)})
    with pytest.raises(ModelError, match=r"Namespace\.mail"):
        model_of(state, ["s.mail[i][0].add_(1)"]).observe(events_of([(0, 7)]))
