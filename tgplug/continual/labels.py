"""Between the user's labels (strings or any integers) and the columns of a head."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgplug.errors import EventError

Label = str | int


def encode_labels(
    labels: Any, rows: int, classes: Sequence[Label], device: torch.device
) -> tuple[Tensor, list[Label]]:
    """Each label's column [rows], -1 for none, and `classes` followed by the new ones, sorted."""
    values = np.asarray(
        labels.detach().cpu().numpy() if isinstance(labels, Tensor) else labels, object
    )
    if values.shape != (rows,):
        raise EventError(f"There are {rows} nodes, but the labels have shape {list(values.shape)}.")
    try:
        codes, distinct = pd.factorize(values)
    except TypeError as error:
        raise EventError("Each label must be one string or one integer.") from error
    found = [_plain(value) for value in distinct]
    new = sorted(set(found) - set(classes), key=lambda label: (isinstance(label, str), label))
    column = {label: index for index, label in enumerate([*classes, *new])}
    # The last entry answers for the code -1.
    columns = np.array([*(column[label] for label in found), -1], dtype=np.int64)
    return torch.from_numpy(columns[codes]).to(device), list(column)


def label_array(classes: Sequence[Label]) -> NDArray:
    """int64 if all classes fit it, and otherwise Python objects, which no cast can confuse."""
    fits = all(isinstance(label, int) and -(2**63) <= label < 2**63 for label in classes)
    return np.array(classes, dtype=np.int64 if fits else object)


def _plain(value: Any) -> Label:
    value = value.item() if isinstance(value, Tensor | np.generic) else value
    if isinstance(value, str):
        return str(value)
    # Whole floats are what integers become in a column that also holds NaN.
    if isinstance(value, Integral) or (isinstance(value, Real) and float(value).is_integer()):
        return int(value)  # type: ignore[call-overload]
    raise EventError(f"A label must be a string or an integer, or None for no label: {value!r}.")
