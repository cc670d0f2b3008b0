"""Answers for a source that is known only by a few destinations, and that is never stored."""

import threading
from collections.abc import Callable

import pandas as pd
import torch
from torch import Tensor

from tgplug.core import HistoryModel
from tgplug.deployment.ids import Ids, as_names, ids_of
from tgplug.deployment.links.answers import Question, encoded, ranked
from tgplug.graph import Events
from tgplug.online import OnlineMetaWrapper
from tgplug.online.serving import CATALOGUE, Ranker

_PREPARED_ANEW = 4096
_RECENT = 1024


def recommend_for(
    online: OnlineMetaWrapper, copy: Callable[..., OnlineMetaWrapper], given: Ids, asked: Question
) -> pd.DataFrame:
    """Visitors join and leave the history of one `copy` of the served version, in turns."""
    ids = ids_of(online)
    dst, unknown = encoded(ids, as_names(given, "destinations"), "destination")
    twin, turn = online.ranker.remembered("twin", lambda: (copy(online), threading.Lock()))
    model = twin.history_model
    dst = dst[dst < len(ids)].to(model.device)
    questions = [asked]
    catalogue = online.ranker.catalogue()
    if len(catalogue) <= _PREPARED_ANEW:
        prepared = {CATALOGUE: torch.cat([catalogue, dst]).unique()}
    elif asked.among is None:
        # The visit changes little about the other destinations, so only its own are prepared anew.
        prepared = online.ranker.export()
        own = [] if asked.exclude_seen else [asked._replace(among=ids.decode(dst))]
        questions = own if own and asked.only_seen else [*own, asked._replace(exclude_seen=True)]
    with turn:
        model.grow(len(ids) + 1)
        visit = _visit(model, len(ids), dst)
        with model.transaction(visit.nodes, commit=False):
            if len(visit):
                model.append(visit)
            ranker = Ranker(model).fix()
            if asked.among is None:
                ranker.adopt(prepared)
            src = dst.new_tensor([len(ids)])
            tables = [ranked(online, ranker, [""], src, question) for question in questions]
    both = pd.concat(tables).sort_values("score", ascending=False, kind="stable", ignore_index=True)
    table = both.iloc[: asked.k, 1:]
    table.attrs["unknown_ids"] = unknown + tables[0].attrs["unknown_ids"]
    return table


def _visit(model: HistoryModel, visitor: int, dst: Tensor) -> Events:
    """Events just after the history's, with the weight and the type that are usual of late."""
    recent = model.history.events[-_RECENT:]
    wanted = recent if recent.weight is None else recent[recent.weight > 0]
    usual = {name: rows.mode(0).values for name, rows in wanted.attributes.items() if len(rows)}
    attributes = {name: value.expand(len(dst), *value.shape) for name, value in usual.items()}
    msg = recent.msg.new_zeros(len(dst), recent.msg.size(1))
    t = model.read_times(None, 1).expand(len(dst))
    return Events(torch.full_like(dst, visitor), dst, t, msg, attributes)
