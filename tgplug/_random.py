"""Named random streams that leave the caller's stream, and other threads' streams, alone.

A user's model draws from torch's global generator, which all threads share. So one thread at a
time borrows that generator. A thread that must not wait for it, because it serves while another
trains, has its draws handed a generator of its own instead. That is slower, and gives the same
numbers.
"""

import hashlib
import os
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_TAKE_A_GENERATOR = {
    *("rand", "randn", "randint", "randperm", "bernoulli", "multinomial", "normal", "poisson"),
    *("random_", "uniform_", "normal_", "bernoulli_", "exponential_", "geometric_", "cauchy_"),
    *("log_normal_", "kaiming_uniform_", "binomial", "_standard_gamma", "_sample_dirichlet"),
}
_TAKE_NONE = {"rand_like", "randn_like", "randint_like", "gumbel_softmax"}

_turn = threading.RLock()
_has_own_generator = ContextVar("has_own_generator", default=False)


@contextmanager
def seeded(device: torch.device, *key: float | str, wait: bool = True) -> Iterator[None]:
    """Draw from a random stream named by `key`, and leave the caller's stream as it was.

    A key such as `(seed, "update", period)` makes a resumed run draw what an unbroken one would.
    Without `wait`, neither this block nor any within it waits for another thread's to end.
    """
    if _has_own_generator.get() or not _turn.acquire(blocking=wait):
        token = _has_own_generator.set(True)
        try:
            with _OwnGenerator(_seed_of(key)):
                yield
        finally:
            _has_own_generator.reset(token)
        return
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            for place in {torch.device("cpu"), device}:
                global_generator(place).manual_seed(_seed_of(key))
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


def _seed_of(key: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:7], "big")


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
        with _turn:
            shared = global_generator(own.device)
            before = shared.get_state()
            try:
                shared.set_state(own.get_state())
                return func(*args, **kwargs)
            finally:
                own.set_state(shared.get_state())
                shared.set_state(before)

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
