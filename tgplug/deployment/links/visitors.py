"""Answers for a source that is known only by a few destinations, and that is never stored."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import pandas as pd
import torch
from torch import Tensor

from tgplug.core import HistoryModel
from tgplug.deployment.ids import Ids, as_names, ids_of
from tgplug.deployment.links.answers import Question, encoded, ranked
from tgplug.graph import Events
from tgplug.online import OnlineMetaWrapper
from tgplug.online.serving import Ranker

_PREPARED_ANEW = 4096
_RECENT = 1024


class Twin:
    """A copy of a served version, whose history visitors join and leave, one at a time."""

    def __init__(self, online: OnlineMetaWrapper) -> None:
        self.model = online.history_model.eval()
        self.visitor = torch.tensor([len(ids_of(online))], device=self.model.device)
        self._turn = threading.Lock()
        # The version is never trained, so room for the visitor is made once.
        self.model.grow(len(ids_of(online)) + 1)

    @contextmanager
    def visited(self, dst: Tensor) -> Iterator[HistoryModel]:
        """The model after `visitor` has been to `dst` [n] just now, in the usual kind of event."""
        model = self.model
        with self._turn:
            dst = dst.to(model.device)
            recent = model.history.events[-_RECENT:]
            wanted = recent if recent.weight is None else recent[recent.weight > 0]
            usual = {k: v.mode(0).values for k, v in wanted.attributes.items() if len(v)}
            attributes = {name: v.expand(len(dst), *v.shape) for name, v in usual.items()}
            src, t = (one.expand(len(dst)) for one in (self.visitor, model.read_times(None, 1)))
            msg = recent.msg.new_zeros(len(dst), recent.msg.size(1))
            events = Events(src, dst, t, msg, attributes)
            with model.transaction(events.nodes, commit=False):
                if len(events):
                    model.append(events)
                yield model


def recommend_for(
    online: OnlineMetaWrapper, twin: Twin, given: Ids, question: Question
) -> pd.DataFrame:
    ids = ids_of(online)
    dst, unknown = encoded(ids, as_names(given, "destinations"), "destination")
    dst = dst[dst < len(ids)]
    with twin.visited(dst) as model:
        ranker = Ranker(model).fix()
        if question.among is None and len(online.ranker.catalogue()) > _PREPARED_ANEW:
            # The visit changes little about the other destinations, so only its own are prepared.
            ranker.adopt(online.ranker.export())
            own = question._replace(among=ids.decode(dst))
            others = question._replace(exclude_seen=True)
            asked = (
                [own]
                if question.only_seen
                else [others]
                if question.exclude_seen
                else [own, others]
            )
        else:
            asked = [question]
        tables = [ranked(online, ranker, [""], twin.visitor.cpu(), one) for one in asked]
    table = pd.concat(tables).iloc[:, 1:].nlargest(question.k, "score").reset_index(drop=True)
    table.attrs["unknown_destinations"] = unknown + tables[0].attrs["unknown_destinations"]
    return table
