"""The optimiser of ordinary training and of meta-training's outer loop."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from tgplug.models import RecencyPrior
from tgplug.online.weights import row_gradient, tables, trainable
from tgplug.storage import prefixed, section

# Id tables and the prior start from nothing, and bear larger steps than a deep network does.
_FAST_GAIN = 4.0


class Adam:
    """Adam for dense weights and its sparse form for id tables, leaving every `.grad` as it was."""

    def __init__(self, model: nn.Module, lr: float) -> None:
        self.parameters, self._tables = trainable(model), tables(model)
        prior = set(model.scorer.parameters() if isinstance(model, RecencyPrior) else ())
        everything = self.parameters.values() if lr else ()
        dense = [p for p in everything if p not in self._tables and p not in prior]
        self._decaying = [
            torch.optim.Adam(group, lr=rate, fused=True)
            for group, rate in (
                (dense, lr),
                ([p for p in everything if p in prior], lr * _FAST_GAIN),
            )
            if group
        ]
        sparse = [p for p in everything if p in self._tables]
        self._parts: list[torch.optim.Optimizer] = list(self._decaying)
        if sparse:
            self._parts.append(torch.optim.SparseAdam(sparse, lr=lr * _FAST_GAIN))

    def anneal(self, share: float) -> None:
        """Scale the dense rates. Tables keep theirs, since the newest ids are learned last."""
        for part in self._decaying:
            part.param_groups[0]["lr"] = part.defaults["lr"] * share

    def forget(self, name: str) -> None:
        """Drop a parameter's moments."""
        for part in self._parts:
            part.state.pop(self.parameters[name], None)

    def step(self, gradients: Mapping[str, Tensor]) -> None:
        users_own = {p: p.grad for p in self.parameters.values()}
        try:
            for name, p in self.parameters.items():
                grad = gradients.get(name)
                if grad is not None:
                    grad = row_gradient(grad) if p in self._tables else grad.to_dense().contiguous()
                p.grad = grad
            for part in self._parts:
                part.step()
        finally:
            for p, grad in users_own.items():
                p.grad = grad

    def state(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for number, part in enumerate(self._parts):
            for index, state in part.state_dict()["state"].items():
                values = {key: torch.as_tensor(value) for key, value in state.items()}
                tensors |= prefixed(f"{number}/{index}", values)
        return tensors

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for number, part in enumerate(self._parts):
            indexes = range(len(part.param_groups[0]["params"]))
            found = {index: section(f"{number}/{index}", tensors) for index in indexes}
            state = {
                index: {**values, "step": int(values["step"])}
                for index, values in found.items()
                if values
            }
            part.load_state_dict(part.state_dict() | {"state": state})
