"""Send many small tensors as one.

Each is unpacked into memory of its own, so nothing shows that it travelled with others.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from fpar._torch.memory import copy_each, is_ordinary

# A link carries this much in about the time that it takes to start a transfer: tens of GB/s for
# some microseconds. That is an estimate from data sheets, not a measurement.
SMALL = 1 << 18
BUCKET = 1 << 24
_ALIGNMENT = 16  # Fused copies are vectorised only if every tensor is aligned.
# The dtypes that CUDA's fused copy is known to take.
_FUSED = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_FUSED |= {torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble}


def plan(tensors: Sequence[Tensor]) -> list[list[int]]:
    """The tensors' positions, in groups that travel together."""
    alone: list[list[int]] = []
    by_dtype: dict[torch.dtype, list[int]] = {}
    for position, tensor in enumerate(tensors):
        if tensor.dtype in _FUSED and is_ordinary(tensor) and 0 < tensor.nbytes <= SMALL:
            by_dtype.setdefault(tensor.dtype, []).append(position)
        else:
            alone.append([position])
    return alone + [bucket for alike in by_dtype.values() for bucket in buckets(alike, tensors)]


def buckets(positions: Iterable[int], tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Runs of positions that each hold at most `BUCKET` bytes, or else just one tensor."""
    bucket: list[int] = []
    room = BUCKET
    for position in positions:
        size = _padded(tensors[position]) * tensors[position].itemsize
        if bucket and size > room:
            yield bucket
            bucket, room = [], BUCKET
        bucket.append(position)
        room -= size
    if bucket:
        yield bucket


class Bucket:
    """Copies of some tensors of one dtype on `device`, and the way to fill them."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self._tensors = tensors
        self._copies = [torch.empty_like(tensor, device=device) for tensor in tensors]
        *self._offsets, self._size = accumulate(map(_padded, tensors), initial=0)

    def pack(self) -> Tensor:
        """One flat tensor where the originals are. On the host it is pinned."""
        first = self._tensors[0]
        flat = torch.zeros(
            self._size, dtype=first.dtype, device=first.device, pin_memory=first.is_cpu
        )
        copy_each(self._slots(flat), list(self._tensors))
        return flat

    def unpack(self, flat: Tensor) -> list[Tensor]:
        """The copies, given the flat tensor on their device."""
        copy_each(self._copies, self._slots(flat))
        return self._copies

    def _slots(self, flat: Tensor) -> list[Tensor]:
        layouts = zip(self._copies, self._offsets)
        return [flat.as_strided(copy.shape, copy.stride(), offset) for copy, offset in layouts]


def _padded(tensor: Tensor) -> int:
    count = tensor.numel()
    return count + -count % max(1, _ALIGNMENT // tensor.itemsize)
