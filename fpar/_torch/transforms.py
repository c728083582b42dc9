"""The stack of torch.func transforms and the wrappers that they put around tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch as functorch
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad

depth: Callable[[], int] = functorch.get_dynamic_layer_stack_depth
# gradcheck and `is_grads_batched` use an older vmap, which is not on the stack.
in_legacy_vmap: Callable[[], bool] = functools.partial(
    torch._C._dispatch_tls_is_dispatch_key_included, torch._C._dispatch_key_parse("VmapMode")
)
_version = operator.attrgetter("_version")


def untransformed() -> AbstractContextManager[Any]:
    """Leave all transforms for a while, to work on what `unwrapped` returns."""
    return pyfunctorch.temporarily_clear_interpreter_stack()


def _layers(tensor: Tensor) -> list[Tensor]:
    """The tensor and what it wraps, from the outside in.

    A functional tensor counts as innermost, since writes to it do not reach what it wraps.
    """
    layers = [tensor]
    while functorch.is_gradtrackingtensor(tensor) or functorch.is_batchedtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
        layers.append(tensor)
    return layers


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor that holds the data, with any batch dimensions of vmap."""
    return _layers(tensor)[-1] if functorch.is_functorch_wrapped_tensor(tensor) else tensor


def rewrapped(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor` inside the wrappers that `like` has."""
    for layer in reversed(_layers(like)[:-1]):
        level = functorch.maybe_get_level(layer)
        if functorch.is_batchedtensor(layer):
            tensor = functorch._add_batch_dim(tensor, functorch.maybe_get_bdim(layer), level)
        elif level > 0:  # Otherwise its transform has ended.
            tensor = functorch._wrap_for_grad(tensor, level)
    return tensor


def is_batched(tensor: Tensor) -> bool:
    return any(map(functorch.is_batchedtensor, _layers(tensor)))


def is_differentiated(tensor: Tensor) -> bool:
    """Whether autograd or any transform follows this tensor, in either mode."""
    if any(layer.requires_grad for layer in _layers(tensor)):
        return True
    return tensor.is_floating_point() and forward_ad.unpack_dual(tensor).tangent is not None


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Each tensor's count of in-place changes. Inference tensors keep none, and give -1."""
    if depth():
        return [_changes(unwrapped(tensor)) for tensor in tensors]
    try:
        return list(map(_version, tensors))
    except RuntimeError:
        return list(map(_changes, tensors))


def set_version(tensor: Tensor, version: int) -> None:
    """Give a tensor that has been given its old values back the version that it had then."""
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def _changes(tensor: Tensor) -> int:
    if functorch.is_functionaltensor(tensor):
        return torch._functionalize_mutation_counter(tensor)
    return -1 if tensor.is_inference() else tensor._version
