"""Everything that a checkpoint needs from a model, and the way back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from tgplug.adapters.contract import TemporalModel
from tgplug.adapters.foreign import with_history
from tgplug.adapters.history_model import HistoryModel
from tgplug.errors import CheckpointError
from tgplug.storage import prefixed, section

# A weight that only `RecencyPrior` has. The prior renames all others, so they would mislead.
_PRIOR_WEIGHT = "scorer.trust"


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
    weights = section("weights", tensors)
    _require_same_prior(weights, model.state_dict())
    _require_same("weight", weights, model.state_dict())
    _require_same("setting", meta["settings"], model.settings())
    if meta["settings"].get("aggregator") != model.settings().get("aggregator"):
        saved = meta["settings"]["aggregator"]
        raise CheckpointError(f"The checkpoint is of another model: its aggregator is {saved}.")
    with restored_on_failure(model):
        model.reset()
        model.configure(meta["settings"])
        model.resize(meta["num_nodes"])
        for name, own in model.state_dict().items():
            if not is_lazy(own) and own.shape != weights[name].shape:
                raise CheckpointError(
                    f"The checkpoint is of another model: its `{name}` has shape "
                    f"{list(weights[name].shape)}, and this model's has {list(own.shape)}."
                )
        model.load_state_dict(weights)
        model.restore(section("state", tensors))


@contextmanager
def restored_on_failure(model: HistoryModel, *, always: bool = False) -> Iterator[None]:
    """If the block fails, or `always`, give `model` back all that it was before."""
    size, settings, state = model.num_nodes, model.settings(), model.snapshot()
    weights = {
        name: value.clone() for name, value in model.state_dict().items() if not is_lazy(value)
    }
    keep = False
    try:
        yield
        keep = not always
    finally:
        if not keep:
            model.configure(settings)
            model.resize(size)
            own = model.state_dict()
            for name, value in weights.items():  # A user's own model cannot shrink.
                own[name][tuple(map(slice, value.shape))] = value
            model.restore(state)


def _require_same_prior(saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    if _PRIOR_WEIGHT in saved and _PRIOR_WEIGHT not in own:
        raise CheckpointError(
            "The checkpoint is of another model: it was saved with a RecencyPrior, and this model "
            "has none. Load it into RecencyPrior(model)."
        )
    if _PRIOR_WEIGHT in own and _PRIOR_WEIGHT not in saved:
        raise CheckpointError(
            "The checkpoint is of another model: it was saved without a RecencyPrior, and this "
            "model has one. Load it into the bare model."
        )


def _require_same(kind: str, saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    for name in sorted(saved.keys() ^ own.keys()):
        holder = "the checkpoint" if name in saved else "this model"
        raise CheckpointError(
            f"The checkpoint is of another model: only {holder} has the {kind} `{name}`. "
            "Build the model as it was built before saving."
        )
