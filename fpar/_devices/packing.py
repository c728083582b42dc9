"""Pack many tensors into one flat buffer, so that a single transfer or collective carries them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from fpar._torch.memory import copy_each, is_ordinary
from fpar._trees.specs import TensorSpec, contiguous_strides

# Tensors of up to this many bytes are packed. An interconnect carries about this much in the time
# that it takes to start a transfer: tens of GB/s for a few microseconds. That is an estimate from
# data sheets, not a measurement.
MAX_PACKED_BYTES = 1 << 18
BUCKET_BYTES = 1 << 24  # The most bytes that are packed together.
# Fused copies are vectorised only if every tensor starts at a multiple of this many bytes. It is
# also the size of the widest dtype, so a buffer of bytes can hold tensors of any dtypes.
_ALIGNMENT = 16
# The dtypes that CUDA's fused copy is known to accept.
_FUSED = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_FUSED |= {torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble}


class FlatLayout:
    """The positions of some dense tensors within one flat buffer.

    Args:
        specs: The dtype, shape and strides of each tensor in the buffer. Buffers that are to be
            added elementwise must have equal specs, strides included.
        alignment: Each tensor is padded to a multiple of this many bytes. It must be a multiple of
            the size of each dtype.

    Attributes:
        nbytes: The size of the buffer, including the padding.
    """

    def __init__(self, specs: Iterable[TensorSpec], alignment: int = _ALIGNMENT) -> None:
        self._specs = list(specs)
        sizes = (math.prod(spec.shape) * spec.dtype.itemsize for spec in self._specs)
        padded = (_round_up(size, alignment) for size in sizes)
        *self._offsets, self.nbytes = accumulate(padded, initial=0)

    def views(self, flat: Tensor) -> list[Tensor]:
        """Return a view of `flat` for each tensor, through which to write or read it.

        `flat` is a contiguous vector of `nbytes` bytes, of any dtype.
        """
        by_dtype = {flat.dtype: flat}
        views = []
        for (dtype, shape, strides), offset in zip(self._specs, self._offsets):
            if dtype not in by_dtype:
                by_dtype[dtype] = flat.view(dtype)
            typed = by_dtype[dtype]
            start = int(typed.storage_offset()) + offset // dtype.itemsize
            views.append(typed.as_strided(shape, strides or contiguous_strides(shape), start))
        return views

    def pack(
        self, tensors: Sequence[Tensor], device: torch.device, pin_memory: bool = False
    ) -> Tensor:
        """Copy tensors of one dtype into a new buffer of that dtype. The padding is zero."""
        dtype = self._specs[0].dtype
        length = self.nbytes // dtype.itemsize
        flat = torch.zeros(length, dtype=dtype, device=device, pin_memory=pin_memory)
        copy_each(self.views(flat), list(tensors))
        return flat


def group_for_transfer(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Group the tensors' positions so that each group can be copied in one transfer.

    Small, ordinary tensors are grouped by dtype. Every other tensor is in a group of its own.
    """
    alone: list[list[int]] = []
    by_dtype: dict[torch.dtype, list[int]] = {}
    for position, tensor in enumerate(tensors):
        if tensor.dtype in _FUSED and is_ordinary(tensor) and 0 < tensor.nbytes <= MAX_PACKED_BYTES:
            by_dtype.setdefault(tensor.dtype, []).append(position)
        else:
            alone.append([position])
    return alone + [bucket for alike in by_dtype.values() for bucket in buckets(alike, tensors)]


def buckets(positions: Iterable[int], tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Divide `positions`, in order, into lists whose tensors hold at most `BUCKET_BYTES` bytes.

    A tensor that is larger than that gets a list to itself.
    """
    bucket: list[int] = []
    room = BUCKET_BYTES
    for position in positions:
        tensor = tensors[position]
        size = _round_up(tensor.numel() * tensor.itemsize, _ALIGNMENT)  # Sparse has no `nbytes`.
        if bucket and size > room:
            yield bucket
            bucket, room = [], BUCKET_BYTES
        bucket.append(position)
        room -= size
    if bucket:
        yield bucket


def _round_up(size: int, alignment: int) -> int:
    return size + -size % alignment
