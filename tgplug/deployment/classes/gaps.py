"""Attributes that labelled nodes have and the others lack, such as one filled in with the label.

A classifier that learns from them as they are leans on what it will not be given.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from tgplug.continual.votes import integer_hash
from tgplug.deployment.classes.tables import Schemas
from tgplug.io.attributes import encoded_width

_SMALLEST_RATE = 0.05
_STANDARD_ERRORS = 3


class Gap(NamedTuple):
    """An attribute that is blank more often among the unlabelled nodes."""

    name: str
    columns: slice
    """Where it is among the features."""
    blank: Tensor
    """Its features when it is empty, or holds a placeholder such as "to do"."""
    rate: float
    """The share of labelled nodes that must lose it to be like the unlabelled ones."""


def find_gaps(x: Tensor, schemas: Schemas, labelled: Tensor, unlabelled: Tensor) -> list[Gap]:
    """Compare the rows of `x` [N, F] of two lists of distinct nodes, attribute by attribute."""
    gaps = []
    for schema in schemas.values() if len(labelled) and len(unlabelled) else ():
        columns = slice(schema["first"])
        for part in schema["columns"]:
            columns = slice(columns.stop, columns.stop + encoded_width(part))
            blank, rate = _excess(x[labelled, columns], x[unlabelled, columns])
            if rate >= _SMALLEST_RATE:
                gaps.append(Gap(str(part["column"]), columns, blank, rate))
    return gaps


@contextmanager
def blanked(x: Tensor, gaps: Sequence[Gap], nodes: Tensor, *, most: float = 1) -> Iterator[None]:
    """Within the block, `nodes` lack each attribute at its rate, or at `most` if that is lower."""
    rows = x[nodes]
    draws = integer_hash(nodes) / 2**31  # A node that lacks an attribute does so in every task.
    for gap in gaps:
        x[nodes[draws < min(gap.rate, most)], gap.columns] = gap.blank
    try:
        yield
    finally:
        x[nodes] = rows


def _excess(labelled: Tensor, unlabelled: Tensor) -> tuple[Tensor, float]:
    """The blank [W] of one attribute and its rate, from the features [n, W] of both groups."""
    empty = torch.zeros_like(unlabelled[0])
    blanks = [empty]
    if len(filled := unlabelled[unlabelled.any(dim=1)]):
        spread = torch.arange(2, len(empty) + 2, device=empty.device).log()
        blanks.append(filled[(filled * spread).sum(dim=1).mode().indices])
    rates = []
    for blank in blanks:
        same = [(rows == blank).all(dim=1).float() for rows in (labelled, unlabelled)]
        before, after = (float(matches.mean()) for matches in same)
        variance = float(torch.cat(same).var()) * (1 / len(labelled) + 1 / len(unlabelled))
        # A real value may be commoner too, where the two groups differ in their classes.
        is_blank = blank is empty or before < 0.1 * after or after > 0.95
        is_clear = after - before > _STANDARD_ERRORS * variance**0.5
        rates.append((after - before) / (1 - before) if is_blank and is_clear else 0)
    return blanks[rates.index(max(rates))], min(sum(rates), 1)
