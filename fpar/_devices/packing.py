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
        self, tensors: Sequence[Tensor | None], device: torch.device, pin_memory: bool = False
    ) -> Tensor:
        """Copy tensors of one dtype into a new buffer. The padding, and any None, is zeros."""
        dtype = self._specs[0].dtype
        length = self.nbytes // dtype.itemsize
        flat = torch.zeros(length, dtype=dtype, device=device, pin_memory=pin_memory)
        if pairs := [(view, t) for view, t in zip(self.views(flat), tensors) if t is not None]:
            copy_each([view for view, _ in pairs], [tensor for _, tensor in pairs])
        return flat


def to_flat_buffer(
    tensors: Sequence[Tensor | None],
    specs: Sequence[TensorSpec],
    device: torch.device,
    *,
    copy: bool = False,
) -> Tensor:
    """Return a vector that holds the tensors as `specs` lay them out, with zeros for None.

    Unless `copy` is set, that is a view if there is one tensor and it is laid out so already.
    """
    (first, *others), spec = tensors, specs[0]
    if (
        not (others or copy or first is None)
        and is_ordinary(first)
        and first.stride() == spec.strides
    ):
        return first.as_strided([first.numel()], [1])
    return _layout_for_sum(specs).pack(tensors, device)


def from_flat_buffer(flat: Tensor, specs: Sequence[TensorSpec]) -> list[Tensor]:
    """Undo `to_flat_buffer`. The tensors share its memory, but each counts its own versions."""
    return [view.data for view in _layout_for_sum(specs).views(flat)]


def _layout_for_sum(specs: Sequence[TensorSpec]) -> FlatLayout:
    # A single tensor gets no padding, so that its copy is as long as a view of it.
    return FlatLayout(specs, _ALIGNMENT if len(specs) > 1 else specs[0].dtype.itemsize)


def can_pack(tensor: Tensor) -> bool:
    """Return whether the tensor has elements, and a fused copy can put them in a flat buffer."""
    return tensor.dtype in _FUSED and is_ordinary(tensor) and tensor.numel() > 0


def group_for_transfer(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Group the tensors' positions so that each group can be copied in one transfer.

    Small, ordinary tensors are grouped by dtype. Every other tensor is in a group of its own.
    """
    alone: list[list[int]] = []
    small: list[int] = []
    for position, tensor in enumerate(tensors):
        if can_pack(tensor) and tensor.nbytes <= MAX_PACKED_BYTES:
            small.append(position)
        else:
            alone.append([position])
    return alone + buckets_by_dtype(small, tensors)


def buckets_by_dtype(
    positions: Iterable[int], tensors: Sequence[Tensor], limit: int | None = None
) -> list[list[int]]:
    """Like `buckets`, but the tensors of each list have one dtype."""
    by_dtype: dict[torch.dtype, list[int]] = {}
    for position in positions:
        by_dtype.setdefault(tensors[position].dtype, []).append(position)
    return [bucket for alike in by_dtype.values() for bucket in buckets(alike, tensors, limit)]


def buckets(
    positions: Iterable[int], tensors: Sequence[Tensor], limit: int | None = None
) -> Iterator[list[int]]:
    """Divide `positions`, in order, into lists whose tensors hold at most `limit` bytes.

    The default is `BUCKET_BYTES`. A tensor that is larger than the limit gets a list to itself.
    """
    bucket: list[int] = []
    room = limit = limit or BUCKET_BYTES
    for position in positions:
        tensor = tensors[position]
        size = _round_up(tensor.numel() * tensor.itemsize, _ALIGNMENT)  # Sparse has no `nbytes`.
        if bucket and size > room:
            yield bucket
            bucket, room = [], limit
        bucket.append(position)
        room -= size
    if bucket:
        yield bucket


def _round_up(size: int, alignment: int) -> int:
    return size + -size % alignment
