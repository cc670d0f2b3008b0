"""Explains a score by how far it falls when the source's events with one partner are left out.

The source is scored many times in one batch, and each row finds another partner missing from the
history. That works for every model that reads the history, and changes nothing.
"""

import pandas as pd
import torch
from torch import Tensor

from tgplug._common import require_count
from tgplug.deployment.ids import ids_of, known
from tgplug.deployment.links.answers import Kind, typed
from tgplug.errors import SettingError
from tgplug.graph.history import hiding
from tgplug.graph.ragged import reduce_by
from tgplug.online import OnlineMetaWrapper

_PARTNERS = 32
_USUAL = 8
_ROUNDING = 1e-5


def explain(
    online: OnlineMetaWrapper, source: str | int, destination: str | int, k: int, kind: Kind
) -> pd.DataFrame:
    require_count("k", k)
    ids = ids_of(online)
    model = online.history_model
    history = model.history
    src = known(ids, source, "source").to(model.device)
    dst = known(ids, destination).to(model.device)
    if not len(src) == len(dst) == 1:
        raise SettingError("explain takes one source and one destination.")
    entries = history.index().newest(src, None, None)[1]
    partners, partner = history.other_end(entries).unique(return_inverse=True)
    last = reduce_by(partner, entries >> 1, len(partners), "amax")
    chosen = last.masked_fill(partners == dst, len(history)).argsort(descending=True)[:_PARTNERS]
    # The row after those of the partners has the whole past, and the last one none of it.
    missing = torch.cat([partners[chosen], src.new_tensor([-1, -2])])

    def hides(nodes: Tensor, row: Tensor, entries: Tensor) -> Tensor:
        lacks = missing[((nodes == src).cumsum(0) - 1) % len(missing)][row]
        entries = entries.clamp(max=2 * len(history) - 1)  # An empty place may hold anything.
        is_own = (nodes[row] == src) & (history.other_end(entries ^ 1) == src)
        return is_own & ((lacks == -2) | (lacks == history.other_end(entries)))

    usual = history["dst"][:: len(history) // _USUAL + 1]
    query = typed(online, kind, len(missing))
    token = hiding.set(hides)
    try:
        with online.ranker.reading():
            asked = src.repeat(len(missing)), torch.cat([dst, usual])[None]
            scores = model.score_rows(*asked, model.read_times(None, 1), **query).double()
    finally:
        hiding.reset(token)
    nodes = partners[chosen]
    effects = scores[-2, 0] - scores[:-2, 0]
    cells = nodes == dst, partner.bincount()[chosen], history["t"][last[chosen]], effects
    rows = [
        ("met before" if is_own else "related", name, *rest)
        for name, is_own, *rest in zip(ids.decode(nodes), *(c.tolist() for c in cells), strict=True)
        if abs(rest[-1]) > _ROUNDING
    ]
    newest, visits = history.index("incoming").nth_newest(dst, None, torch.ones_like(dst))
    when = history["t"][newest >> 1].item() if visits else None
    appeal = float(scores[-1, 0] - scores[-1, 1:].mean())
    rows.append(("popularity", *ids.decode(dst), int(visits), when, appeal))
    rows.sort(key=lambda row: row[-1], reverse=True)
    table = pd.DataFrame(rows[:k], columns=["reason", "id", "events", "last_time", "effect"])
    table.attrs["score"] = float(scores[-2, 0])
    return table
