"""Questions about the memory behind a tensor, and ops that handle many tensors in one kernel."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fpar._torch.sizes import sparse_parts
from fpar._torch.transforms import depth, in_legacy_vmap, unwrapped

copy_each = torch._foreach_copy_
add_each = torch._foreach_add_
_is_functional = torch._is_functional_tensor
_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
_storage_use_count = torch._C._storage_Use_Count


def is_ordinary(tensor: Tensor) -> bool:
    """Return whether the tensor's values are simply the storage elements at its strides."""
    return (
        (type(tensor) is Tensor or type(tensor) is nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())
        and not (tensor.is_nested or tensor.is_quantized)
    )


def is_dense(tensor: Tensor) -> bool:
    """Return whether the tensor has one element of ordinary memory at each index."""
    return (
        tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def can_alias(tensor: Tensor) -> bool:
    """Return whether a second tensor can share this one's memory."""
    return is_dense(tensor) and not _is_functional(unwrapped(tensor))


def share_memory(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors are dense and use the same storage."""
    return can_alias(a) and can_alias(b) and _is_alias_of(a, b)


def same_view(a: Tensor, b: Tensor) -> bool:
    """Return whether two plain tensors are the same elements of the same memory."""
    form = lambda t: (t.dtype, t.shape, t.stride(), t.storage_offset())
    return share_memory(a, b) and form(a) == form(b)


def largest_of_each(tensors: Sequence[Tensor]) -> Tensor:
    """Return a vector of the largest magnitude in each floating-point tensor, 0 if it is empty."""
    filled = [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in tensors]
    return torch.stack(torch._foreach_norm(filled, torch.inf))


def are_writable(grads: Sequence[Tensor | None]) -> bool:
    """Return whether every gradient can be added to in place without changing any other tensor.

    That is not a given. Backward may return several views of one gradient, expanded tensors, and
    zero tensors that have no memory.
    """
    for grad in grads:
        if type(grad) is not Tensor or not is_ordinary(grad) or 0 in grad.stride():
            return False
        # The gradient is one user of the storage, and the Python storage object is a second.
        if _storage_use_count(grad.untyped_storage()._cdata) > 2:
            return False
    return True


def tangents(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    """Return the tensors' `forward_ad` tangents. Under a transform the result is empty."""
    if forward_ad._current_level < 0 or depth() or in_legacy_vmap():
        return []
    dense = (t for t in tensors if t is not None and t.layout == torch.strided)
    return [found for t in dense if (found := forward_ad.unpack_dual(t).tangent) is not None]


@functools.cache
def can_record(kind: str) -> bool:
    """Return whether devices of this type implement `record_stream`."""
    key = torch._C._dispatch_key_for_device(kind)
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::record_stream", key)


def blocks(tensor: Tensor) -> Iterator[Tensor]:
    """Yield one ordinary tensor for each storage that `tensor` uses.

    `record_stream` works only on ordinary tensors. It refuses sparse tensors and zero tensors.
    Given a conjugate view, it records a temporary copy and then writes that copy back.
    """
    tensor = unwrapped(tensor)
    if is_ordinary(tensor):
        yield tensor
    elif parts := _parts(tensor):
        for part in parts:
            yield from blocks(part)
    elif not (tensor._is_zerotensor() or _is_opaque(tensor)):
        yield torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _parts(tensor: Tensor) -> Sequence[Tensor]:
    """Return the tensors in which a wrapper subclass or a sparse tensor keeps its data."""
    if is_traceable_wrapper_subclass(tensor):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for part in inner if isinstance(part, Tensor)]
    if _is_opaque(tensor):
        return [part for part in vars(tensor).values() if isinstance(part, Tensor)]
    return sparse_parts(tensor)


def _is_opaque(tensor: Tensor) -> bool:
    """Return whether this is a subclass that keeps its data in attributes and has no storage."""
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return False
    return tensor.layout == torch.strided and not tensor.data_ptr()
