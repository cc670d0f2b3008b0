"""A frozen copy of a model and its head, with temporal state of its own."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tgplug.adapters import HistoryModel, TemporalModel, pack_model, unpack_model, with_history
from tgplug.continual.reading import node_features
from tgplug.errors import CheckpointError, ModelError
from tgplug.storage import prefixed, section


class Teacher(nn.Module):
    def __init__(self, model: TemporalModel, head: nn.Module) -> None:
        super().__init__()
        # In one call, so that weights which the two share stay shared.
        self.model, self.head = copy.deepcopy((model, head))
        self.requires_grad_(False).eval()

    @torch.no_grad()
    def forward(self, nodes: Any, t: Any) -> tuple[Tensor, Tensor]:
        """Embeddings [B, D] and logits [B, C]."""
        z = with_history(self.model).embed(nodes, t)
        return z, self.head(z)

    def grow_like(self, student: TemporalModel) -> None:
        """Take over the nodes that `student` has gained, with their fixed features."""
        if student.num_nodes > self.model.num_nodes:
            table = node_features(student)
            fixed = table is not None and table.table is None
            rows = table.weight[self.model.num_nodes :] if table is not None and fixed else None
            self.model.grow(student.num_nodes, rows)

    def require_in_step(self, student: TemporalModel) -> None:
        if _position(student) != _position(self.model):
            raise ModelError(
                "The teacher and the model have observed different events. Follow each "
                "model.observe(events) with ticr.observe(events), and model.reset() with "
                "ticr.reset()."
            )

    def pack(self) -> dict[str, Tensor]:
        size = {"num_nodes": torch.tensor(self.model.num_nodes, device="cpu")}
        model = prefixed("model", pack_model(self.model)[1])
        return size | model | prefixed("head", self.head.state_dict())

    def unpack(self, tensors: Mapping[str, Tensor]) -> None:
        meta = pack_model(self.model)[0] | {"num_nodes": int(tensors["num_nodes"])}
        unpack_model(self.model, meta, section("model", tensors))
        # The head that this copy was made from may have grown since the teacher's was frozen.
        own = self.head.state_dict(keep_vars=True)
        for name, value in section("head", tensors).items():
            if name not in own:
                raise CheckpointError(
                    f"The saved teacher's head has a weight `{name}`, and this head has none. "
                    "Build the head as it was built before saving."
                )
            own[name].data = value.to(own[name], copy=True)


def _position(model: TemporalModel) -> int | float | None:
    return model.history.total if isinstance(model, HistoryModel) else model.last_time
