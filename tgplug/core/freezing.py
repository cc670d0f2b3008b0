"""Keeps weights out of training: those that the user names, and those of time encoders.

A time encoder's input can be millions, so the smallest step turns its output into noise. Its
weights are found by watching the model score a few events.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from tgplug._common import mode, overridden, seeded
from tgplug.core.history_model import HistoryModel
from tgplug.errors import SettingError
from tgplug.graph import Events

Freezable = nn.Module | Tensor | str
_WAVES = ("CosBackward", "SinBackward")
# A layer with one input that grows this large reads a time, not a rating or an amount.
_LARGE_INPUT = 1e4


def weight_names(model: nn.Module, parts: Freezable | Iterable[Freezable]) -> tuple[str, ...]:
    """The full names in `model` of the weights of `parts`.

    A name may leave out the start of the path, as `time_enc` does for `model.gnn.time_enc`.
    """
    paths: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    chosen: set[Tensor] = set()
    for part in [parts] if isinstance(parts, Freezable) else parts:
        if isinstance(part, str) and part in paths:
            found = {paths[part]}
        elif isinstance(part, str):
            found = {weight for path, weight in paths.items() if f".{part}." in f".{path}."}
        elif isinstance(part, nn.Module) and not list(part.parameters()):
            continue
        else:
            own = part.parameters() if isinstance(part, nn.Module) else [part]
            found = set(own) & set(paths.values())
        if not found:
            shown = repr(part) if isinstance(part, str) else f"a {type(part).__name__}"
            known = ", ".join(dict.fromkeys(path.rpartition(".")[0] or path for path in paths))
            raise SettingError(f"freeze names {shown}, which is no part of the model: {known}.")
        chosen |= found
    return tuple(name for name, weight in model.named_parameters() if weight in chosen)


def frozen(weights: Iterable[Tensor]) -> AbstractContextManager[None]:
    """Keep `weights` out of the block's gradients."""
    return overridden(weights, "requires_grad", False)


def time_encoder_weights(model: HistoryModel, sample: Events) -> set[Tensor]:
    """The trainable frequencies and phases of `model`, found on the next events, `sample`.

    They are the vectors that alone feed a sine or a cosine, with the rest of a module that holds
    only vectors, and the weights of a linear layer that reads one very large number.
    """
    found: set[Tensor] = set()

    def watch(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and bool((inputs[0].abs() > _LARGE_INPUT).any()):
            found.update(layer.parameters())

    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, nn.Linear) and layer.in_features == 1:
                stack.enter_context(layer.register_forward_pre_hook(watch))
        with torch.enable_grad(), mode(model, training=False), seeded(model.device, "trial"):
            scores = model.trial_output(sample)
    for step in _steps_before(scores.grad_fn):
        if step.name().startswith(_WAVES):
            weights = weights_before(step)
            found.update(weights if all(map(_is_vector, weights)) else ())
    for module in model.modules():
        own = set(module.parameters())
        if module is not model and own & found and all(map(_is_vector, own)):
            found |= own
    return found


def _is_vector(weight: Tensor) -> bool:
    return not nn.parameter.is_lazy(weight) and weight.squeeze().dim() <= 1


def _steps_before(last: Any) -> Iterator[Any]:
    """Each node of the graph that leads to the node `last`, once."""
    seen = {None}
    waiting = [last]
    while waiting:
        if (step := waiting.pop()) not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
            yield step


def weights_before(last: Any) -> set[Tensor]:
    """The weights that the node `last` of the autograd graph depends on."""
    return {step.variable for step in _steps_before(last) if hasattr(step, "variable")}
