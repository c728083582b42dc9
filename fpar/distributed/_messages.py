"""Pack plain tensors of any dtype and layout into bytes, which every back end carries intact.

A message has two parts. Its *specs* describe the tensors and travel as JSON. Its buffer holds their
values. A sparse tensor is sent as its dense parts, which are its indices and its values.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fpar._devices.packing import FlatLayout
from fpar._torch.sizes import sparse_parts
from fpar._trees.specs import TensorSpec, dense_strides, torch_name
from fpar.distributed._codec import torch_constant

# The JSON form of one tensor, which is one of these:
#     ["strided", dtype, shape, strides or None if it is contiguous]
#     [sparse layout, shape, the specs of its dense parts]
Spec = list[Any]


class Message:
    """Tensors that are about to be sent.

    Attributes:
        specs: A `Spec` for each tensor, which the receiver passes to `size` and `read`.
        size: The number of bytes in the message's buffer.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._parts: list[Tensor] = []
        self.specs = list(map(self._add, tensors))
        self._layout = _layout(self.specs)
        self.size = self._layout.nbytes

    def _add(self, tensor: Tensor) -> Spec:
        """Append the tensor's dense parts to the message, and return its spec."""
        if tensor.is_nested or tensor.is_quantized or tensor.is_mkldnn:
            raise TypeError(
                "fpar.distributed: only strided and sparse tensors can be sent, not nested, "
                "quantized or MKL-DNN ones. Convert it first."
            )
        if tensor.layout != torch.strided:
            parts = sparse_parts(tensor.coalesce() if tensor.is_sparse else tensor)
            return [torch_name(tensor.layout), list(tensor.shape), list(map(self._add, parts))]
        self._parts.append(tensor)
        strides = None if tensor.is_contiguous() else list(dense_strides(tensor))
        return ["strided", torch_name(tensor.dtype), list(tensor.shape), strides]

    def write(self, buffer: Tensor) -> None:
        """Copy the tensors into a vector of `self.size` bytes."""
        for view, part in zip(self._layout.views(buffer), self._parts):
            view.copy_(part)


def size(specs: Sequence[Spec]) -> int:
    """Return the number of bytes in a message's buffer."""
    return _layout(specs).nbytes


def read(specs: Sequence[Spec], buffer: Tensor) -> Iterator[Tensor]:
    """Yield the tensors of a message, as views of its buffer."""
    parts = iter(_layout(specs).views(buffer))
    for spec in specs:
        if spec[0] == "strided":
            yield next(parts)
        else:
            layout, shape, part_specs = spec
            yield _sparse_tensor(torch_constant(layout), shape, [next(parts) for _ in part_specs])


def _layout(specs: Sequence[Spec]) -> FlatLayout:
    """Return the positions of a message's dense parts in its buffer."""
    parts = (part for spec in specs for part in ([spec] if spec[0] == "strided" else spec[2]))
    return FlatLayout(
        TensorSpec(torch_constant(dtype), shape, strides) for _, dtype, shape, strides in parts
    )


def _sparse_tensor(layout: torch.layout, shape: list[int], parts: list[Tensor]) -> Tensor:
    """Rebuild a sparse tensor from its `sparse_parts`."""
    device = parts[0].device
    if layout == torch.sparse_coo:
        indices, values = parts
        return torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=True, device=device, check_invariants=False
        )
    compressed, plain, values = parts
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=layout, device=device, check_invariants=False
    )
