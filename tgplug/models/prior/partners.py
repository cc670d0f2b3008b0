"""What a source has had to do with each of its partners, in either direction."""

from typing import NamedTuple

import torch
from torch import Tensor

from tgplug.graph.history import SOURCE
from tgplug.graph.ragged import gather, pair_key, rank_in_group, reduce_by, split_key
from tgplug.models.prior.layers import count_by
from tgplug.models.prior.signals import Moment, log_count, scaled

WINDOW = 1024
"""How many of a source's newest events its partners are read from."""
_HALF_LIVES = (2.0, 8.0, 32.0)
_NEVER = 3.0
PAIR_DIM = 12 + len(_HALF_LIVES)
HABIT_DIM = 3


class Partners(NamedTuple):
    """The P partners of B sources, sorted by `row` and `node`."""

    row: Tensor
    node: Tensor
    rank: Tensor
    """0 for a source's latest partner."""
    last: Tensor
    """The `e_id` of the pair's newest event."""
    events: Tensor
    only_received: Tensor
    weight: Tensor | None
    """The pair's mean weight, as a multiple of the usual one."""
    signals: Tensor
    """[P, PAIR_DIM]; the last is about the weights."""
    habits: Tensor
    """[B, HABIT_DIM]: how varied each source's partners are, and how often it is the sender."""


def partners_of(moment: Moment, src: Tensor) -> Partners:
    history = moment.history
    row, entries = history.index().newest(src, moment.cut, WINDOW)
    length = count_by(row, len(src))
    back = gather(length.cumsum(0) - 1, row) - torch.arange(len(row), device=row.device)
    keys, pair = pair_key(row, history.other_end(entries)).unique(return_inverse=True)
    owner, node = split_key(keys)
    e_id = entries >> 1
    sent = entries & 1 == SOURCE
    now = moment[owner]

    def per_pair(values: Tensor, how: str = "sum") -> Tensor:
        return reduce_by(pair, values, len(keys), how)

    def per_source(values: Tensor) -> Tensor:
        return reduce_by(owner, values.float(), len(src), "sum")

    def age(e_id: Tensor) -> Tensor:
        return scaled(now.age(e_id)).where(e_id >= 0, _NEVER)

    count = count_by(pair, len(keys))
    sent_count = per_pair(sent.long())
    last_sent, last_received = (per_pair(e_id.where(way, -1), "amax") for way in (sent, ~sent))
    last = last_sent.maximum(last_received)
    last_back = per_pair(back, "amin")
    rank = torch.empty_like(owner)
    rank[pair_key(owner, last_back).argsort()] = rank_in_group(owner)
    weight = moment[row].weight(e_id)
    weight = None if weight is None else per_pair(weight) / count
    shares = [
        count / length[owner],
        (rank == 0).float(),
        (last_received > last_sent).float(),
        *(log_count(n) / 4 for n in (sent_count, count - sent_count, rank, last_back)),
        *(per_pair((back / -life).exp2()) / life for life in _HALF_LIVES),
    ]
    signals = [
        *map(age, (last_sent, last_received, per_pair(e_id, "amin"))),
        scaled(now.elapsed(last)),
        *(2 * torch.stack(shares) - 1),
        torch.zeros_like(shares[0]) if weight is None else weight - 1,
    ]
    habits = [
        per_source(count > 0) / length.clamp(min=1),
        per_source(last_back < 8) / length.clamp(1, 8),
        per_source(sent_count) / length.clamp(min=1),
    ]
    about = torch.stack(signals, dim=1), 2 * torch.stack(habits, dim=1) - 1
    return Partners(owner, node, rank, last, count, sent_count == 0, weight, *about)
