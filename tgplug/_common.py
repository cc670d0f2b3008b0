"""What every layer uses: option checks, and the modes, processes and random streams of a run."""

import copy
import hashlib
import math
import os
import random
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import is_dataclass
from functools import cache
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tgplug.errors import SettingError

_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "bmm")

Progress = Callable[[str, int, int], None]
"""Told `(stage, done, total)` as long work advances."""

_TAKE_A_GENERATOR = {
    *("rand", "randn", "randint", "randperm", "bernoulli", "multinomial", "normal", "poisson"),
    *("random_", "uniform_", "normal_", "bernoulli_", "exponential_", "geometric_", "cauchy_"),
    *("log_normal_", "kaiming_uniform_", "binomial", "_standard_gamma", "_sample_dirichlet"),
}
_TAKE_NONE = {"rand_like", "randn_like", "randint_like", "gumbel_softmax"}

_turn = threading.RLock()
_has_own_generator = ContextVar("has_own_generator", default=False)


def silent(stage: str, done: int, total: int) -> None:
    """The default `Progress`: says nothing."""


def require_choice(name: str, value: object, choices: Collection[object], other: str = "") -> None:
    """Require one of `choices`, or else something that can be called, if `other` says what."""
    if not (other and callable(value)) and value not in tuple(choices):
        listed = ", ".join(map(repr, choices)) + (other and f", or {other}")
        raise SettingError(f"{name} must be one of {listed}, not {value!r}.")


def require_count(name: str, value: object, *, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise SettingError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_number(name: str, value: object, *, zero: bool = False) -> None:
    """Require a finite number above zero, or at zero too."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not math.isfinite(number) or number < 0 or (number == 0 and not zero):
        bound = "0 or more" if zero else "above 0"
        raise SettingError(f"{name} must be a finite number, {bound}, not {value!r}.")


def describe(value: object) -> str:
    """A name for an object that is the same in every process."""
    if is_dataclass(value) and " at 0x" not in repr(value):
        return repr(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def copied(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """`deepcopy`, without the random draws that PyG 2.6's `Linear` makes when it is copied."""
    with seeded(torch.device("cpu"), "copy", wait=False):
        return copy.deepcopy(value, memo)


def update_device_attributes(model: nn.Module, device: torch.device) -> None:
    """Finish a move for modules that keep a `device` of their own, which `.to` does not change."""
    for module in model.modules():
        own = vars(module)
        if isinstance(own.get("device"), str | torch.device):
            own["device"] = device


@contextmanager
def overridden(owners: Iterable[Any], name: str, value: Any) -> Iterator[None]:
    """Set the attribute `name` of all `owners` to `value`, then give each its own back."""
    before = [(owner, own) for owner in owners if (own := getattr(owner, name)) != value]
    try:
        for owner, _ in before:
            setattr(owner, name, value)
        yield
    finally:
        for owner, own in before:
            setattr(owner, name, own)


@contextmanager
def mode(module: nn.Module, *, training: bool) -> Iterator[None]:
    """Put `module` in train or eval mode, then give each submodule its own mode back.

    A submodule's attribute `keep_modes` is a set of modules that are left alone.
    """
    parts = list(module.modules())
    kept = {other for part in parts for other in vars(part).get("keep_modes", ())}
    with overridden(set(parts) - kept, "training", training):
        yield


@contextmanager
def making_state() -> Iterator[None]:
    """For tensors that outlive the call. Made in inference mode, they would break training."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def without_cudnn() -> AbstractContextManager[None]:
    """cuDNN cannot differentiate a recurrent layer in eval mode, or twice."""
    # `cudnn.flags` would also set the precision flags, which raises once a user has chosen those.
    return overridden([torch.backends.cudnn], "enabled", False)


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Autocast off. Times overflow float16, and what is stored outlives the caller's autocast."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def safe_for_times(device: torch.device) -> AbstractContextManager[object]:
    """The caller's autocast, as far as a model that reads times can bear it.

    float16 ends at 65,504, which is 18 hours in seconds, so it is turned off. bfloat16 has the
    range, but its three digits would turn a time encoder's waves into noise.
    """
    kind = device.type
    if not torch.amp.is_autocast_available(kind) or not torch.is_autocast_enabled(kind):
        return nullcontext()
    is_half = torch.get_autocast_dtype(kind) == torch.float16
    return full_precision(device) if is_half else _ExactOuterProducts()


class _ExactOuterProducts(TorchFunctionMode):
    """Keeps autocast off a layer that reads a single number, as a time encoder does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_exact = (
            getattr(func, "__name__", "") in _PRODUCTS
            and len(args) > 1
            and args[0].shape[-1:] == (1,)
            and all(each.dtype == torch.float32 for each in args if isinstance(each, Tensor))
        )
        with full_precision(args[0].device) if is_exact else nullcontext():
            return func(*args, **(kwargs or {}))


@cache
def reuse_freed_memory() -> None:
    """Linux's allocator gives a freed block back to the system, unless it has freed a larger one.

    Fetching the pages anew for each temporary tensor takes a fifth of training's time. So it is
    shown a block of nearly the largest size that it will keep.
    """
    np.empty(31 << 20, np.uint8)


def rank_and_size() -> tuple[int, int]:
    """Among the processes of `torchrun`."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def is_mine(index: int) -> bool:
    """Whether this process does piece `index` of some shared work."""
    rank, size = rank_and_size()
    return index % size == rank


def summed(tensor: Tensor) -> Tensor:
    """`tensor` summed over all processes. NCCL needs it on the GPU."""
    if rank_and_size()[1] > 1:
        tensor = tensor.contiguous()
        dist.all_reduce(tensor)
    return tensor


@contextmanager
def seeded(device: torch.device, *key: float | str, wait: bool = True) -> Iterator[None]:
    """Draw from a random stream named by `key`, and leave the caller's stream as it was.

    A key such as `(seed, "update", period)` makes a resumed run draw what an unbroken one would.

    A user's model draws from torch's global generator, so one thread at a time borrows that.
    Without `wait`, neither this block nor any within it waits for its turn: a thread that serves
    while another trains has its draws handed a generator of its own instead. That is slower, and
    gives the same numbers.
    """
    seed = int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:7], "big")
    if _has_own_generator.get() or not _turn.acquire(blocking=wait):
        token = _has_own_generator.set(True)
        try:
            with _OwnGenerator(seed):
                yield
        finally:
            _has_own_generator.reset(token)
        return
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            for place in {torch.device("cpu"), device}:
                global_generator(place).manual_seed(seed)
            yield
    finally:
        _turn.release()


@contextmanager
def other_generators_seeded() -> Iterator[None]:
    """Seed NumPy's and Python's global generators from torch's, and put them back afterwards."""
    numpys = np.random.get_state()
    pythons = random.getstate()
    seed = int(torch.randint(2**31, (), device="cpu"))
    try:
        np.random.seed(seed)
        random.seed(seed)
        yield
    finally:
        np.random.set_state(numpys)
        random.setstate(pythons)


class _OwnGenerator(TorchFunctionMode):
    """Keeps this thread's draws off the global generator."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed = seed
        self.generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name in _TAKE_A_GENERATOR and kwargs.get("generator") is None:
            return func(*args, **kwargs | {"generator": self._generator(args, kwargs)})
        if name not in _TAKE_NONE and not (kwargs.get("training") or kwargs.get("dropout_p")):
            return func(*args, **kwargs)
        # Dropout and its like know only the global generator, so they have to wait after all.
        own = self._generator(args, kwargs)
        with _turn, torch.random.fork_rng([own.device] if own.device.type == "cuda" else []):
            shared = global_generator(own.device)
            shared.set_state(own.get_state())
            result = func(*args, **kwargs)
            own.set_state(shared.get_state())
        return result

    def _generator(self, args: Any, kwargs: dict[str, Any]) -> torch.Generator:
        devices = (x.device for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
        device = torch.empty(0, device=kwargs.get("device") or next(devices, None)).device
        if device not in self.generators:
            self.generators[device] = torch.Generator(device).manual_seed(self.seed)
        return self.generators[device]


def global_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


def _free_in_child() -> None:
    """A forked process has none of its parent's other threads, so none would end its turn."""
    global _turn
    if _turn.acquire(blocking=False):
        _turn.release()
    else:
        _turn = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_in_child)
