"""Pack plain tensors of any dtype and layout into bytes, which every back end carries intact."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fpar._torch.sizes import sparse_parts
from fpar.distributed._codec import torch_constant, torch_name

_ALIGNMENT = 16  # The widest element.
Spec = list[Any]  # JSON: the layout, then [dtype, shape, strides] or [shape, parts' specs].


class Message:
    """Some tensors on their way out, and the `specs` that the receiver needs."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._parts: list[tuple[Tensor, Spec]] = []
        self.specs = list(map(self._add, tensors))

    def _add(self, tensor: Tensor) -> Spec:
        if tensor.is_nested or tensor.is_quantized or tensor.is_mkldnn:
            raise TypeError(
                "fpar.distributed: only strided and sparse tensors can be sent, not nested, "
                "quantized or MKL-DNN ones. Convert it first."
            )
        if tensor.layout != torch.strided:
            parts = sparse_parts(tensor.coalesce() if tensor.is_sparse else tensor)
            return [torch_name(tensor.layout), list(tensor.shape), list(map(self._add, parts))]
        strides = None if tensor.is_contiguous() else dense_strides(tensor)
        spec = ["strided", torch_name(tensor.dtype), list(tensor.shape), strides]
        self._parts.append((tensor, spec))
        return spec

    def write(self, buffer: Tensor) -> None:
        slots = _Slots(buffer)
        for tensor, spec in self._parts:
            slots.next(spec).copy_(tensor)


def size(specs: Sequence[Spec]) -> int:
    """The bytes in a message."""
    return sum(_padded(*spec[1:3]) if spec[0] == "strided" else size(spec[2]) for spec in specs)


def read(specs: Sequence[Spec], buffer: Tensor) -> Iterator[Tensor]:
    """The tensors of a message, as views of its buffer."""
    slots = _Slots(buffer)
    for spec in specs:
        if spec[0] == "strided":
            yield slots.next(spec)
            continue
        layout, shape = torch_constant(spec[0]), spec[1]
        *indices, values = map(slots.next, spec[2])
        options: Any = {"device": buffer.device, "check_invariants": False}
        if layout == torch.sparse_coo:
            yield torch.sparse_coo_tensor(indices[0], values, shape, is_coalesced=True, **options)
        else:
            compressed, plain = indices
            yield torch.sparse_compressed_tensor(
                compressed, plain, values, shape, layout=layout, **options
            )


def dense_strides(tensor: Tensor) -> list[int]:
    """Those of a copy that keeps the memory format."""
    return list(torch.empty_like(tensor, device="meta").stride())


class _Slots:
    def __init__(self, buffer: Tensor) -> None:
        self._buffer, self._offset = buffer, 0

    def next(self, spec: Spec) -> Tensor:
        _, name, shape, strides = spec
        dtype, count = torch_constant(name), math.prod(shape)
        flat = self._buffer[self._offset : self._offset + count * dtype.itemsize].view(dtype)
        self._offset += _padded(name, shape)
        return flat.view(shape) if strides is None else flat.as_strided(shape, strides)


def _padded(name: str, shape: list[int]) -> int:
    return -(-math.prod(shape) * torch_constant(name).itemsize // _ALIGNMENT) * _ALIGNMENT
