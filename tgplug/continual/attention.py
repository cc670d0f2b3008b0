"""Reads a model's attention weights as it runs, with no change to the model."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_DIVISIONS = ("div", "divide", "true_divide", "__truediv__")


class AttentionWatcher(TorchFunctionMode):
    """Keeps as `first` the result of the first softmax that depends on a trainable weight.

    PyG's softmax over edges is no single operation, but an exponential divided by its sums.
    A fused kernel, such as `scaled_dot_product_attention`, shows nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self.first: Tensor | None = None
        self._exponential: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name == "exp":
            self._exponential = result
        elif self.first is None:
            found = result if name == "softmax" or self._normalises(name, args) else None
            found = result[1] if name == "multi_head_attention_forward" else found
            self.first = found if found is not None and found.requires_grad else None
        return result

    def _normalises(self, name: str, args: Any) -> bool:
        if name not in _DIVISIONS or len(args) < 2 or args[0] is not self._exponential:
            return False
        return isinstance(args[1], Tensor) and args[1].requires_grad and args[1].dim() > 0
