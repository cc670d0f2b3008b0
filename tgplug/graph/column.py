"""A tensor that grows at amortised constant cost per row."""

import torch
from torch import Tensor


class Column:
    """The rows `data`, at the front of a larger buffer.

    `share` hands out the rows without a copy. They are copied only if one of them is about to be
    replaced by truncating and appending, which makes snapshots of a log cheap.
    """

    def __init__(self, rows: Tensor) -> None:
        self.data = self._buffer = rows
        self._shared = 0

    def __len__(self) -> int:
        return self.data.size(0)

    def share(self) -> Tensor:
        self._shared = max(self._shared, len(self))
        return self.data

    def append(self, rows: Tensor) -> None:
        self._extend(len(self) + len(rows)).copy_(rows)

    def resize(self, length: int, fill: int = 0) -> None:
        if length <= len(self):
            self.data = self._buffer[:length]
        else:
            self._extend(length).fill_(fill)

    def _extend(self, length: int) -> Tensor:
        """Lengthen to `length` and return the new, unwritten rows."""
        kept = len(self)
        if length > len(self._buffer) or kept < min(self._shared, length):
            # Never an inference tensor, which a later call could not write to.
            with torch.inference_mode(False):
                buffer = self.data.new_empty(length + length // 2, *self.data.shape[1:])
            buffer[:kept] = self.data
            self._buffer, self._shared = buffer, 0
        self.data = self._buffer[:length]
        return self.data[kept:]
