"""Everything that a checkpoint needs from a model, and the way back."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from tgplug.core.contract import TemporalModel
from tgplug.core.features import NodeFeatures
from tgplug.core.history_model import HistoryModel
from tgplug.core.model_wrapper import with_history
from tgplug.errors import CheckpointError
from tgplug.storage import prefixed, section
from tgplug.storage.migrations import upgraded_model_settings


def pack_model(model: TemporalModel) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The settings, and the weights and temporal state (not copied), of `model`."""
    model = with_history(model)
    meta = {"num_nodes": model.num_nodes, "settings": model.settings()}
    return meta, prefixed("weights", model.state_dict()) | prefixed("state", model.snapshot())


def unpack_model(
    model: TemporalModel, meta: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """Make `model` what was packed, at the packed size, or raise and leave it as it was."""
    model = with_history(model)
    before = model.state_dict()
    try:
        model.prepare_for(section("weights", tensors))
        _unpack(model, meta, tensors)
    except BaseException:
        if before.keys() != model.state_dict().keys():  # It took another form, in vain.
            model.prepare_for(before)
            model.load_state_dict(before)
        raise


def _unpack(model: HistoryModel, meta: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    weights = section("weights", tensors)
    _require_same_wrappers(weights, model.state_dict())
    _require_same("weight", weights, model.state_dict())
    settings = upgraded_model_settings(meta["settings"], model.settings())
    _require_same("setting", settings, model.settings())
    if settings.get("aggregator") != model.settings().get("aggregator"):
        saved = settings["aggregator"]
        raise CheckpointError(f"The checkpoint is of another model: its aggregator is {saved}.")
    with model.transaction():
        if model.can_reset:
            model.reset()
        model.configure(settings)
        _take_mapped_tables(model, weights)
        model.resize(meta["num_nodes"])
        for name, own in model.state_dict().items():
            if not is_lazy(own) and own.shape != weights[name].shape:
                raise CheckpointError(
                    f"The checkpoint is of another model: its `{name}` has shape "
                    f"{list(weights[name].shape)}, and this model's has {list(own.shape)}."
                )
        model.load_state_dict(weights)
        model.restore(section("state", tensors))


def _take_mapped_tables(model: HistoryModel, weights: Mapping[str, Tensor]) -> None:
    """Loading then finds these in place, and copies nothing."""
    tables = {part.weight: part for part in model.modules() if isinstance(part, NodeFeatures)}
    for name, own in model.named_parameters():
        if own in tables and hasattr(rows := weights[name], "room"):
            forms = {(one.shape[1:], one.dtype, one.device) for one in (own, rows)}
            if len(forms) == 1:
                tables[own].take(rows)


def _require_same_wrappers(saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """A wrapper renames all the weights inside it, so a list of names would mislead."""
    for outer, inner, cause in (
        (saved, own, "in a wrapper that this model lacks. Load it into RecencyPrior(model)"),
        (own, saved, "without a RecencyPrior or other wrapper. Load it into the bare model"),
    ):
        if outer.keys() != inner.keys() and all(f"model.{name}" in outer for name in inner):
            raise CheckpointError(f"The checkpoint is of another model: it was saved {cause}.")


def _require_same(kind: str, saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    for name in sorted(saved.keys() ^ own.keys()):
        holder = "the checkpoint" if name in saved else "this model"
        raise CheckpointError(
            f"The checkpoint is of another model: only {holder} has the {kind} `{name}`. "
            "Build the model as it was built before saving."
        )
