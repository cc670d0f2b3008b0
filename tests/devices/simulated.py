"""A second device that computes on the CPU and refuses what CUDA refuses.

It cannot show speed, memory use, or the rounding of CUDA's own kernels. It has no generators of
its own, and a module cannot move to it while an autograd graph holds its weights. Once registered
it stays for the rest of the process, and torch then takes it for the accelerator.
"""

from contextlib import contextmanager
from functools import cache, partial
from unittest.mock import patch

import torch
from torch.utils import backend_registration

from tests.devices import cuda_rules

NAME = "simulated"
aten = torch.ops.aten
_FACTORIES = ("empty", "empty_strided", "arange", "eye", "tril_indices", "triu_indices")


class Simulated(torch.Tensor):
    """Says that it is on the device, and keeps its numbers in the CPU tensor `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = () if host.is_sparse else (host.stride(), host.storage_offset())
        self = cls._make_wrapper_subclass(
            cls, host.shape, *layout, dtype=host.dtype, device=torch.device(NAME, 0)
        )
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, *args, **(kwargs or {}))

    # With these two, `Module.to` keeps each parameter's identity, as it does for CUDA.
    def __tensor_flatten__(self):
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Simulated(parts["host"])

    # The rest are what torch does not route through the dispatcher for a subclass.
    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def new(self, *args):
        return Simulated(self.host.new(*_mapped(_on_host, args)))

    def __repr__(self):
        return f"{NAME}({self.host})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __deepcopy__(self, memo):
        copy = Simulated(self.host.clone()).requires_grad_(self.requires_grad)
        vars(copy).update(vars(self) | {"host": copy.host})
        return copy

    def _become(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    data = property(torch.Tensor.detach, _become)
    is_sparse = property(lambda self: self.host.is_sparse)

    def to_dense(self):
        return Simulated(self.host.to_dense()) if self.is_sparse else self

    def coalesce(self):
        return self if self.host.is_coalesced() else aten._coalesce(self)


for _name in ("indices", "values", "_indices", "_values"):
    setattr(Simulated, _name, lambda self, name=_name: Simulated(getattr(self.host, name)()))


def _mapped(change, value):
    """As `tree_map`, which would take most of the time."""
    if isinstance(value, list | tuple):
        return [_mapped(change, each) for each in value]
    return change(value)


def _on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.host if isinstance(value, Simulated) else value


def _run(operator, /, *args, **kwargs):
    name, given = operator.overloadpacket.__name__, []
    _mapped(given.append, [args, list(kwargs.values())])
    cuda_rules.check(name, operator, args, given)
    if name == "_to_copy":
        kwargs.pop("layout", None)  # A sparse tensor here claims to be strided.
    kernel = cuda_rules.OTHER_ANSWERS.get(name, lambda op, *a, **k: op(*a, **k))
    options = {key: _mapped(_on_host, value) for key, value in kwargs.items()}
    result = kernel(operator, *_mapped(_on_host, args), **options)
    if kwargs.get("device") is not None and kwargs["device"].type != NAME:
        return result

    def on_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        for written in given if operator._schema.is_mutable else ():
            if _on_host(written) is value:
                if written.shape != value.shape or written.stride() != value.stride():
                    written.data = Simulated(value)
                return written
        if operator.is_view:
            with torch.inference_mode(args[0].is_inference()):
                return Simulated(value)
        return Simulated(value)

    placed = _mapped(on_device, result)
    return tuple(placed) if isinstance(result, tuple) else placed


def _copy(source, target, non_blocking=False):
    _on_host(target).copy_(_on_host(source))
    return target


class _Backend(getattr(backend_registration, "_DummyBackendModule", object)):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


@cache
def _register():
    """The libraries of kernels, which last only as long as someone holds them."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    kernels, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for packet in (getattr(aten, name) for name in _FACTORIES):
        for operator in (getattr(packet, overload) for overload in packet.overloads()):
            if any(argument.name == "device" for argument in operator._schema.arguments):
                kernels.impl(operator, partial(_run, operator), "PrivateUse1")
    kernels.impl("_copy_from", _copy, "PrivateUse1")
    for name, cell in cuda_rules.FUSED_CELLS.items():
        kernels.impl(name, cell, "AutogradPrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for operator, kernel in cuda_rules.autocast_kernels(NAME):
        kernels.impl(operator, kernel, "AutocastPrivateUse1")
    return kernels, everything


def _make_sparse(make, indices, values, *args, **kwargs):
    if not isinstance(values, Simulated):
        return make(indices, values, *args, **kwargs)
    return Simulated(make(indices.host, values.host, *args, **kwargs | {"device": "cpu"}))


def _run_backward(run, *args, **kwargs):
    # The engine has no thread for a device that came after its first pass.
    with torch.autograd.set_multithreading_enabled(False):
        result = run(*args, **kwargs)
    cuda_rules.raise_refusals()
    return result


@contextmanager
def simulated_device():
    _register()
    make_sparse = partial(_make_sparse, torch.sparse_coo_tensor)
    run_backward = partial(_run_backward, torch.autograd._engine_run_backward)
    with (
        patch("torch.sparse_coo_tensor", make_sparse),
        patch("torch.autograd._engine_run_backward", run_backward),
        torch.nn.modules.module.register_module_forward_hook(cuda_rules.as_cudnn),
    ):
        yield torch.device(NAME, 0)
