"""A frozen copy of an encoder and its head."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from tgplug.continual.reading import node_features
from tgplug.core import HistoryModel, TemporalModel, pack_model, unpack_model, with_history
from tgplug.core.history_model import query_nodes
from tgplug.errors import CheckpointError, ModelError
from tgplug.graph.ragged import Column
from tgplug.storage import prefixed, section

Embed = Callable[[Any], Tensor]
"""Runs the encoder that it is given on a batch, and returns embeddings [B, D]."""


def frozen_copy(model: nn.Module, head: nn.Module) -> "Teacher":
    return (TemporalTeacher if isinstance(model, TemporalModel) else Teacher)(model, head)


class Teacher(nn.Module):
    """Of any module. Only the user's own function knows how to run it."""

    model: Any

    def __init__(self, model: nn.Module, head: nn.Module) -> None:
        super().__init__()
        # In one call, so that weights which the two share stay shared.
        with _DetachedCopies():
            self.model, self.head = copy.deepcopy((model, head))
        with torch.no_grad():  # A `TGNMemory` takes in its waiting messages here.
            self.requires_grad_(False).eval()

    @torch.no_grad()
    def forward(self, batch: Any, t: Any) -> tuple[Tensor, Tensor]:
        """Embeddings [B, D] and logits [B, C], for an `Embed` or for nodes at `t`."""
        z = batch(self.model) if callable(batch) else self._embed(batch, t)
        return z, self.head(z)

    def embed_alone(self, embed: Embed, student: nn.Module) -> Tensor:
        """`embed` of this copy, after making sure that it leaves `student` out."""
        parts = {part for part in student.modules() if next(part.parameters(), None) is not None}

        def refuse(module: nn.Module, inputs: Any) -> None:
            if module in parts:
                raise ModelError(
                    f"embed ran your own {type(module).__name__}, and not the frozen copy that it "
                    "was given. Use its argument: lambda encoder: encoder(x, edge_index)[batch]."
                )

        with register_module_forward_pre_hook(refuse), torch.no_grad():
            return embed(self.model)

    def changing(self) -> Any:
        """The model, for a call that changes its state."""
        return self.model

    def follow(self, student: Any) -> None:
        """Take over the nodes that `student` has gained."""

    def require_in_step(self, student: Any) -> None:
        """Raise if the two have seen different events, where that can be known."""

    def pack(self) -> dict[str, Tensor]:
        return prefixed("model", self.model.state_dict()) | prefixed("head", self.head.state_dict())

    def unpack(self, tensors: Mapping[str, Tensor]) -> None:
        for part in ("model", "head"):
            _load(getattr(self, part), section(part, tensors), part)

    def _embed(self, nodes: Any, t: Any) -> Tensor:
        raise needs_function(self.model)


class TemporalTeacher(Teacher):
    """Of a `TemporalModel`, with temporal state of its own."""

    model: TemporalModel
    _memo: tuple[Tensor, Column] | None = None

    def changing(self) -> TemporalModel:
        self._memo = None
        return self.model

    def follow(self, student: TemporalModel) -> None:
        if student.num_nodes > self.model.num_nodes:
            table = node_features(student)
            fixed = table is not None and table.table is None
            rows = table.weight[self.model.num_nodes :] if table is not None and fixed else None
            self.changing().grow(student.num_nodes, rows)

    def require_in_step(self, student: TemporalModel) -> None:
        if _position(student) != _position(self.model):
            raise ModelError(
                "The teacher and the model have observed different events. Follow each "
                "model.observe(events) with ticr.observe(events), and likewise reset and restore."
            )

    def pack(self) -> dict[str, Tensor]:
        size = {"num_nodes": torch.tensor(self.model.num_nodes, device="cpu")}
        model = prefixed("model", pack_model(self.model)[1])
        return size | model | prefixed("head", self.head.state_dict())

    def unpack(self, tensors: Mapping[str, Tensor]) -> None:
        meta = pack_model(self.model)[0] | {"num_nodes": int(tensors["num_nodes"])}
        unpack_model(self.model, meta, section("model", tensors))
        _load(self.head, section("head", tensors), "head")

    def _embed(self, nodes: Any, t: Any) -> Tensor:
        model = with_history(self.model)
        return self._present(model, nodes) if t is None else model.embed(nodes, t)

    def _present(self, model: HistoryModel, nodes: Any) -> Tensor:
        """Between two events a node's embedding is fixed, so later epochs only look it up."""
        nodes = query_nodes(nodes, "nodes", model.id_limit, model.device)
        if not len(nodes) or int(nodes.max()) >= model.num_nodes:
            return model.embed(nodes, model.history.now())
        places, rows = self._memo or (nodes.new_full((model.num_nodes,), -1), None)
        missing = nodes[places[nodes] < 0].unique()
        if rows is None or len(missing):
            z = model.embed(missing, model.history.now()).to(model.dtype)  # Autocast may end.
            rows = Column(z[:0]) if rows is None else rows
            rows.append(z)
            places[missing] = torch.arange(len(rows) - len(z), len(rows), device=model.device)
            self._memo = places, rows
        return rows.data[places[nodes]]


def needs_function(model: nn.Module) -> ModelError:
    return ModelError(
        f"{type(model).__name__} is a plain module, so say how to run it. In place of the nodes or "
        "events, pass a function of the encoder: lambda encoder: encoder(x, edge_index)[batch]."
    )


class _DetachedCopies(TorchFunctionMode):
    """Lets `deepcopy` take state that is still part of a graph, as a TGN's memory is mid-loop."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _load(module: nn.Module, saved: Mapping[str, Tensor], part: str) -> None:
    """The module that this copy was made from may have grown since the teacher was frozen."""
    own = module.state_dict(keep_vars=True)
    for name, value in saved.items():
        if name not in own:
            raise CheckpointError(
                f"The saved teacher's {part} has a weight `{name}`, and this {part} has none. "
                f"Build the {part} as it was built before saving."
            )
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(own[name]):
            own[name].data = own[name].new_empty(value.shape)
    module.load_state_dict(saved, strict=False)


def _position(model: TemporalModel) -> int | float | None:
    return model.history.total if isinstance(model, HistoryModel) else model.last_time
