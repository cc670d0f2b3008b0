"""N-ForGOT's two penalties, for the user's own training loop."""

from typing import Any

import torch
from torch import nn


class ResizableBuffers(nn.Module):
    """Lets a fresh module, whose buffers are still empty, load the `state_dict` of a used one."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, own in self.named_buffers(recurse=False):
            if prefix + name in state:
                setattr(self, name, torch.empty_like(state[prefix + name], device=own.device))
        super()._load_from_state_dict(state, prefix, *rest)
