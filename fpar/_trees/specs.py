"""Describe a tensor without its values: as a record, by names that fit in JSON, or as text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class TensorSpec(NamedTuple):
    """How a dense tensor is laid out in memory.

    Attributes:
        strides: They must leave no gaps and no overlaps. None means that the tensor is contiguous.
    """

    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int] | None = None

    @classmethod
    def like(cls, tensor: Tensor) -> TensorSpec:
        """Return the spec of a copy of a strided tensor that keeps its memory format."""
        return cls(tensor.dtype, tensor.shape, dense_strides(tensor))


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Return the strides of a copy of a strided tensor that keeps its memory format."""
    if tensor.is_contiguous():
        return tensor.stride()
    return torch.empty_like(tensor, device="meta").stride()


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    """Return the strides that torch gives a new tensor of this shape."""
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return strides


def describe(tensor: Tensor) -> str:
    """Return text for an error message, such as "torch.float32 of shape (2, 3)"."""
    return f"{tensor.dtype} of shape {'ragged' if tensor.is_nested else tuple(tensor.shape)}"


def torch_name(constant: torch.dtype | torch.layout) -> str:
    """Return the name of a dtype or a layout, such as "float32" or "sparse_coo"."""
    return str(constant).removeprefix("torch.")
