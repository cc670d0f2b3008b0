"""Cuts a stream into periods and chunks, never through equal timestamps."""

from bisect import bisect_left
from itertools import pairwise

import torch

from tgplug._common import require_count
from tgplug.errors import EventError
from tgplug.graph.events import Events


def split_periods(events: Events, count: int) -> list[Events]:
    """`count` periods of equal size. A cut inside a tie moves to its end, and may empty one."""
    require_count("periods", count)
    if len(events) < count:
        raise EventError(
            f"{len(events)} events are too few for {count} periods. "
            "Give more events or fewer periods."
        )
    last_rows = torch.arange(1, count + 1, device=events.t.device) * len(events) // count - 1
    ends = torch.searchsorted(events.t.contiguous(), events.t[last_rows], right=True)
    return [events[first:end] for first, end in pairwise([0, *ends.tolist()])]


def split_chunks(events: Events, size: int) -> list[Events]:
    """Runs of `size` events, each lengthened to the end of its last timestamp."""
    if len(events) <= size or events.t[size - 1] == events.t[-1]:
        return [events] if len(events) else []
    tie_ends = events.t.unique_consecutive(return_counts=True)[1].cumsum(0).cpu().numpy()
    cuts = [0]
    while cuts[-1] < len(events):
        cuts.append(int(tie_ends[bisect_left(tie_ends, min(cuts[-1] + size, len(events)))]))
    return [events[first:end] for first, end in pairwise(cuts)]
