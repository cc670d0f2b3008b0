"""Random months of operation, against a plain table of what the history must hold."""

import shutil
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.deployment.support import PAST, history_of, rows_of
from tgplug import Deployment

USERS = sorted(set(PAST["user"]))
ITEMS = sorted(set(PAST["item"]))
FIRST_DAY = PAST["time"].max().ceil("D")
KEEP = 4
seeds = st.integers(0, 999)


@dataclass(frozen=True)
class Version:
    table: pd.DataFrame
    sent: tuple[pd.DataFrame, ...] = ()
    days: int = 0
    retired: frozenset[str] = frozenset()


class Operation(RuleBasedStateMachine):
    @initialize(model=st.sampled_from(["recency", "tgn"]))
    def fit(self, model):
        self.folder = Path(tempfile.mkdtemp())
        quick = {"periods": 2, "epochs": 0, "steps": 0, "keep": KEEP}
        self.run = Deployment.fit(PAST, self.folder / "run", model=model, **quick)
        self.versions = [Version(PAST)]
        self.forgotten = set()
        self.random = np.random.default_rng(0)

    def teardown(self):
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder)

    @property
    def now(self):
        return self.versions[-1]

    def becomes(self, **changes):
        self.versions = [*self.versions, replace(self.now, **changes)][-KEEP:]

    def export(self, day):
        """A store's day, with one row that truly occurs twice."""
        times = FIRST_DAY + pd.to_timedelta((day + self.random.random(24)) * 86_400 // 1, unit="s")
        ends = {"user": self.random.choice(USERS, 24), "item": self.random.choice(ITEMS, 24)}
        return pd.DataFrame({**ends, "time": times}).iloc[[*range(24), 0]]

    def remembered(self, table):
        return table[~table["user"].isin(self.forgotten)]

    def send(self, call, table, days):
        call(table)
        self.becomes(
            table=pd.concat([self.now.table, table]), sent=(*self.now.sent, table), days=days
        )

    @rule(learn=st.booleans())
    def update(self, learn):
        call = self.run.update if learn else self.run.observe
        self.send(call, self.export(self.now.days), self.now.days + 1)

    @rule(back=st.integers(1, 6))
    def late_file(self, back):
        self.send(self.run.update, self.export(self.now.days - back), self.now.days)

    @rule(share=st.floats(0.05, 1), seed=seeds)
    def repeat(self, share, seed):
        rows = pd.concat(self.now.sent or [PAST]).sample(frac=share, random_state=seed)
        assert self.run.update(rows)["new_events"] == 0

    @rule(back=st.integers(1, 4))
    def correct(self, back):
        corrected = self.export(self.now.days - back)
        self.run.update(corrected, replace=True)
        times = self.remembered(corrected)["time"]

        def outside(table):
            return table[~table["time"].between(times.min(), times.max())]

        sent = (*map(outside, self.now.sent), corrected)
        self.becomes(table=pd.concat([outside(self.now.table), corrected]), sent=sent)

    @rule(user=st.sampled_from(USERS[:4]))
    def forget(self, user):
        self.run.forget(sources=user)
        self.forgotten.add(user)

    @rule(item=st.sampled_from(ITEMS[:3]))
    def retire_or_restore(self, item):
        (self.run.restore if item in self.now.retired else self.run.retire)(item)
        self.becomes(retired=self.now.retired ^ {item})

    @precondition(lambda self: len(self.versions) > 1)
    @rule()
    def rollback(self):
        self.run.rollback()
        self.versions.pop()

    @rule()
    def refit(self):
        self.run.refit()
        self.becomes()

    @rule(seed=seeds)
    def fit_again(self, seed):
        table = self.now.table.sample(frac=1, random_state=seed)[5:]
        Deployment.fit(table, self.run.folder, model="recency", periods=2, overwrite=True)
        self.becomes(table=table, sent=(table,))

    @rule()
    def go_on_from_a_backup(self):
        copy = Path(tempfile.mkdtemp(dir=self.folder))
        self.run.backup(copy)
        self.run = Deployment.open(copy)

    @rule()
    def reopen(self):
        self.run = Deployment.open(self.run.folder)

    @invariant()
    def the_history_is_the_table(self):
        expected = self.remembered(self.now.table)
        assert history_of(self.run) == rows_of(expected)
        offered = self.run.recommend(USERS[-1], k=99)["destination"]
        assert set(offered) == set(expected["item"]) - self.now.retired


Operation.TestCase.settings = settings(max_examples=5, stateful_step_count=20)
TestOperation = Operation.TestCase


def test_every_operation_after_all_the_others():
    """Hypothesis may leave a rule out of a run, so here each one has its turn, twice."""
    month = Operation()
    month.fit("tgn")
    steps = [
        partial(month.update, learn=True),
        partial(month.late_file, back=2),
        month.go_on_from_a_backup,
        partial(month.repeat, share=0.5, seed=0),
        partial(month.correct, back=1),
        partial(month.retire_or_restore, ITEMS[0]),
        partial(month.forget, USERS[0]),
        month.refit,
        month.rollback,
        month.reopen,
    ]
    for step in steps * 2:
        step()
        month.the_history_is_the_table()
    month.teardown()
