"""The stack of torch.func transforms and the wrappers that they put around tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch._C import _functorch as functorch
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad

# The number of torch.func transforms that are active in this thread.
depth: Callable[[], int] = functorch.get_dynamic_layer_stack_depth
# gradcheck and `is_grads_batched` use an older vmap, which `depth` does not count.
in_legacy_vmap: Callable[[], bool] = functools.partial(
    torch._C._dispatch_tls_is_dispatch_key_included, torch._C._dispatch_key_parse("VmapMode")
)
_version = operator.attrgetter("_version")


def untransformed() -> AbstractContextManager[list[functorch.CInterpreter]]:
    """Return a context that suspends all transforms, for work on what `unwrapped` returns."""
    return pyfunctorch.temporarily_clear_interpreter_stack()


def _layers(tensor: Tensor) -> list[Tensor]:
    """Return the tensor and the tensors that it wraps, from the outermost to the innermost.

    A wrapper made by `functionalize` counts as the innermost, because writes to it do not reach the
    tensor that it wraps.
    """
    layers = [tensor]
    while functorch.is_gradtrackingtensor(tensor) or functorch.is_batchedtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
        layers.append(tensor)
    return layers


def unwrapped(tensor: Tensor) -> Tensor:
    """Return the innermost tensor, which holds the data and shows vmap's batch dimensions."""
    return _layers(tensor)[-1] if functorch.is_functorch_wrapped_tensor(tensor) else tensor


def rewrapped(tensor: Tensor, like: Tensor) -> Tensor:
    """Return `tensor` wrapped for the same transforms as `like`."""
    for layer in reversed(_layers(like)[:-1]):
        level = functorch.maybe_get_level(layer)
        if functorch.is_batchedtensor(layer):
            tensor = functorch._add_batch_dim(tensor, functorch.maybe_get_bdim(layer), level)
        elif level > 0:  # Otherwise the wrapper's transform has ended.
            tensor = functorch._wrap_for_grad(tensor, level)
    return tensor


def is_batched(tensor: Tensor) -> bool:
    """Return whether any vmap has a batch dimension in this tensor."""
    return any(map(functorch.is_batchedtensor, _layers(tensor)))


def is_differentiated(tensor: Tensor) -> bool:
    """Return whether autograd or a transform tracks this tensor, in reverse or forward mode."""
    if any(layer.requires_grad for layer in _layers(tensor)):
        return True
    return tensor.is_floating_point() and forward_ad.unpack_dual(tensor).tangent is not None


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Return each tensor's count of in-place changes, or -1 for an inference tensor."""
    if depth():
        return [_count_changes(unwrapped(tensor)) for tensor in tensors]
    try:
        return list(map(_version, tensors))
    except RuntimeError:  # An inference tensor has no version counter.
        return list(map(_count_changes, tensors))


def set_version(tensor: Tensor, version: int) -> None:
    """Reset a tensor's version counter, after the values of that version have been restored."""
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def _count_changes(tensor: Tensor) -> int:
    if functorch.is_functionaltensor(tensor):
        return torch._functionalize_mutation_counter(tensor)
    return -1 if tensor.is_inference() else tensor._version
