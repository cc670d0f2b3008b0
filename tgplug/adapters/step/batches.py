"""What passes between tgplug and a user's step: batches as they gave them, and losses."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import TemporalData

from tgplug.errors import ModelError
from tgplug.graph.events import Events, checked_rows
from tgplug.graph.ragged import where_set

LABEL = "y"
TARGET = "/target"
FIRST = "/first"
"""Two attributes [E] that the step does not get: what to learn from, and where periods start."""
_OWN = "own/"


def whole_rows(data: TemporalData | Events) -> Events:
    """As `checked_rows`, but what `Events` would drop or reshape is kept under another name."""
    if not isinstance(data, TemporalData):
        return checked_rows(data)
    msg = getattr(data, "msg", None)
    is_usual = not torch.is_tensor(msg) or (
        msg.is_floating_point() and msg.dim() == 2 and msg.size(1)
    )
    own = ("neg_dst", "weight") if is_usual else ("neg_dst", "weight", "msg")
    fields = {_OWN + n if n in own else n: values for n, values in data.to_dict().items()}
    return checked_rows(TemporalData(**fields))


def batches_of(events: Events, size: int) -> list[Events]:
    """Plain slices, as a loader makes them, from the start of each period."""
    starts = where_set(events.attributes[FIRST]).tolist() if FIRST in events.attributes else []
    periods = [events[first:end] for first, end in pairwise(sorted({0, *starts, len(events)}))]
    return [p[first : first + size] for p in periods for first in range(0, len(p), size)]


def as_given(links: Sequence[Tensor], dtypes: Mapping[str, str]) -> dict[str, Tensor]:
    """Copies of `src`, `dst` and `t`, in the user's `dtypes`."""
    types = {name: getattr(torch, dtype.removeprefix("torch.")) for name, dtype in dtypes.items()}
    fields = zip(("src", "dst", "t"), links, strict=True)
    return {name: values.to(types.get(name, values.dtype), copy=True) for name, values in fields}


class Batch(TemporalData):
    """Has the `n_id` that PyG's `TemporalDataLoader` adds, but computes it only if it is read."""

    @staticmethod
    def of(events: Events, dtypes: Mapping[str, str]) -> "Batch":
        """With copies, since the step may keep them or write to them."""
        given = (
            {"msg": events.msg, **events.attributes} if events.msg.size(1) else events.attributes
        )
        others = {
            n.removeprefix(_OWN): v.clone() for n, v in given.items() if n not in (TARGET, FIRST)
        }
        return Batch(**as_given([events.src, events.dst, events.t], dtypes), **others)

    def __getattr__(self, key: str) -> Any:
        if key == "n_id" and key not in self:
            ends = [self[name] for name in ("src", "dst", "neg_dst") if name in self]
            self.n_id = torch.cat([end.flatten() for end in ends]).unique()
        return super().__getattr__(key)


def loss_of(result: Any, batch: Batch) -> Tensor:
    """The loss [] or [B] in what a step returned."""
    loss = result[0] if isinstance(result, tuple) and result else result
    if not isinstance(loss, Tensor):
        raise ModelError(f"The step must return its loss as a tensor, not {type(loss).__name__}.")
    return by_event(loss, batch, "The step")


def by_event(values: Tensor, batch: Batch, giver: str) -> Tensor:
    """`values` as one number [] or as one for each event [B]."""
    if values.shape[:1] == (len(batch),) and values.numel():
        return values.reshape(len(batch), -1).mean(1)
    if values.numel() != 1:
        raise ModelError(
            f"{giver} must return one number, or one for each of the batch's {len(batch)} events, "
            f"not shape {list(values.shape)}."
        )
    return values.reshape(())
