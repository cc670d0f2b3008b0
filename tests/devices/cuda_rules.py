"""Where CUDA differs from the CPU: what it refuses, what it leaves open, and what it autocasts."""

import re
from functools import partial

import torch
from torch import Tensor, nn

_MOVE = {"copy_", "_to_copy", "_has_compatible_shallow_copy_type", "is_same_size"}
_INDEX = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKE_A_NUMBER = {"fill", "index_fill", "masked_fill", "floor_divide", "__lshift__", "__rshift__"}
_MULTIPLY = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"}
_NEVER_DETERMINISTIC = re.compile(
    r"(histc|put_?|kthvalue|index_reduce_?|nll_loss2d_forward|max_unpool.d)\..*|(nan)?median\.dim.*"
    r"|(_?adaptive_|fractional_|avg_pool3d|grid_sampler|reflection_pad|upsample_.*(linear|cubic)"
    r"|_ctc_loss).*backward.*"
)

_refusals = []


def raise_refusals():
    """An exception inside a backward pass would abort the process, so it waits until after it."""
    if _refusals and torch._C._current_graph_task_id() < 0:
        first, _refusals[:] = _refusals[0], []
        raise RuntimeError(first)


def check(name, operator, args, given):
    """Raise if CUDA would. `given` holds every argument, with lists opened."""
    if any(isinstance(value, torch.Generator) and value.device.type == "cpu" for value in given):
        _refusals.append(f"{operator} expected a generator on the device, but found one on cpu.")
    if name in _MULTIPLY and not args[-1].is_floating_point():
        _refusals.append(f"{operator} is not implemented for {args[-1].dtype} on the device.")
    if _is_nondeterministic(name, operator, args):
        _refusals.append(f"{operator} does not have a deterministic implementation.")
    on_cpu = [value for value in given if isinstance(value, Tensor) and value.is_cpu]
    if on_cpu and not _may_mix(name, operator, args, on_cpu):
        _refusals.append(f"{operator} expected all tensors to be on the same device.")
    raise_refusals()


def _is_nondeterministic(name, operator, args):
    """What raises under `torch.use_deterministic_algorithms(True)`, which is always on here."""
    match name.removesuffix("_"), args:
        case "cumsum", [values, *_]:
            return values.is_floating_point()
        case "bincount", [_, weights, *_]:
            return weights is not None
        case "scatter_reduce", [_, _, _, _, how, *_]:
            return how == "prod"
        case "_embedding_bag", [_, _, _, _, mode, *_]:
            return mode == 2  # "max", whose backward pass raises.
    return bool(_NEVER_DETERMINISTIC.fullmatch(operator.__name__))


def _may_mix(name, operator, args, on_cpu):
    if name in _MOVE:
        return True
    if name in _INDEX:  # The indexes may be on the CPU, and so may a single value.
        return not args[0].is_cpu and (name == "index" or not (args[2].is_cpu and args[2].dim()))
    writes_to_cpu = operator._schema.is_mutable and any(args[0] is each for each in on_cpu)
    takes_numbers = (
        torch.Tag.pointwise in operator.tags
        or not _TAKE_A_NUMBER.isdisjoint({name, name.removesuffix("_")})
        or name.startswith("_foreach")
    )
    return takes_numbers and not writes_to_cpu and not any(each.dim() for each in on_cpu)


def as_cudnn(module, inputs, output):
    """A forward hook: cuDNN cannot differentiate a recurrent layer that ran in eval mode."""

    def refuse(gradient):
        _refusals.append("cudnn RNN backward can only be called in training mode")

    if isinstance(module, nn.RNNBase) and torch.backends.cudnn.enabled and not module.training:
        for part in torch.utils._pytree.tree_leaves(output):
            if part is not None and part.requires_grad and not part.is_cpu:
                part.register_hook(refuse)


def _first_write_wins(operator, target, indexes, values, *others, **options):
    if all(each is not None and each.dtype == torch.long for each in indexes):
        indexes = torch.broadcast_tensors(*indexes)
        dims = list(range(indexes[0].dim()))
        values = values.expand((*indexes[0].shape, *target.shape[len(indexes) :])).flip(dims)
        indexes = [each.flip(dims) for each in indexes]
    return operator(target, indexes, values, *others, **options)


def _other_ties(operator, values, k, dim=-1, *others):
    best, places = operator(values.flip(dim), k, dim, *others)
    return best, values.size(dim) - 1 - places


def _dense_first(operator, left, right, **options):
    swap = left.is_sparse and not right.is_sparse  # Autograd would, if it could tell.
    return operator(right, left, **options) if swap else operator(left, right, **options)


OTHER_ANSWERS = {"index_put_": _first_write_wins, "topk": _other_ties, "add": _dense_first}
"""Where CUDA promises no order, these take another than the CPU's."""


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _gru_cell(from_input, from_state, state, input_bias=None, state_bias=None):
    a, b = _biased(from_input, input_bias).chunk(3, 1), _biased(from_state, state_bias).chunk(3, 1)
    reset, keep = (a[0] + b[0]).sigmoid(), (a[1] + b[1]).sigmoid()
    return (1 - keep) * (a[2] + reset * b[2]).tanh() + keep * state, state.new_empty(0)


def _lstm_cell(from_input, from_state, cell, input_bias=None, state_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_state, state_bias)
    write, keep, new, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


FUSED_CELLS = {"_thnn_fused_gru_cell": _gru_cell, "_thnn_fused_lstm_cell": _lstm_cell}
"""Kernels that torch calls on every device but the CPU."""

# The part of CUDA's lists that models use. The CPU's autocast has other lists.
_NARROW = "linear matmul mm addmm bmm baddbmm mv einsum conv1d gru_cell lstm_cell rnn_tanh_cell"
_WIDE = (
    "exp expm1 log log1p rsqrt reciprocal pow.Tensor_Scalar softplus layer_norm logsumexp sum "
    "sum.dim_IntList cumsum softmax.int log_softmax.int linalg_vector_norm nll_loss mse_loss "
    "kl_div cdist binary_cross_entropy_with_logits"
)
_WIDEST_GIVEN = "addcmul addcdiv dot index_put scatter_add"


def autocast_kernels(device_type):
    """Each operator that autocast changes, with the kernel that does so."""

    def can_cast(value):
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        return is_float and not value.is_cpu and value.dtype != torch.float64

    def narrow(args):
        return torch.get_autocast_dtype(device_type)

    def widest_given(args):
        return torch.float32 if any(can_cast(a) and a.itemsize > 2 for a in args) else narrow(args)

    def kernel(operator, choose, *args, **kwargs):
        dtype = choose(args)
        args = torch.utils._pytree.tree_map_only(can_cast, lambda value: value.to(dtype), args)
        with torch._C._ExcludeDispatchKeyGuard(off):
            return operator(*args, **kwargs)

    off = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
    rules = {_NARROW: narrow, _WIDE: lambda _: torch.float32, _WIDEST_GIVEN: widest_given}
    for names, choose in rules.items():
        for name, _, overload in (each.partition(".") for each in names.split()):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            yield operator, partial(kernel, operator, choose)
