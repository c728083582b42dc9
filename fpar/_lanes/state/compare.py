"""The arithmetic of comparing and merging copies.

Every result is a tensor on the inputs' device, so nothing here makes the CPU wait for a device.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fpar._torch.memory import can_alias, largest_of_each
from fpar._trees.leaves import is_inexact

# How many units in the last place count as rounding. Lanes that run the same ops usually get the
# same bits, but atomic additions and devices of different kinds do not.
_ULPS, _ULPS_IN_HALF_PRECISION = 16, 2
_CHUNK = 1 << 20  # A checksum takes this many elements at a time, to bound its memory.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def same_values(a: Tensor, b: Tensor) -> Tensor:
    """Return a flag for whether two tensors are equal, taking NaN as equal to itself."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return torch.zeros((), dtype=torch.bool, device=a.device)
    return _equal(a, b).all()


def differ(copies: Sequence[Tensor], sizes: list[int], befores: list[Tensor | None]) -> Tensor:
    """Return a flag for each tensor, which is set if its copies differ by more than rounding.

    The tolerance for an element is relative to that element, and also to the largest change that
    was made to its tensor, because the terms of a sum may cancel.

    Args:
        copies: For each lane, its copies of all the tensors, flattened and concatenated.
        sizes: The number of elements in each tensor.
        befores: The value of each tensor before the call, or None if it has none to compare with.
    """
    first, *others = copies
    if not is_inexact(first):
        unequal = torch.stack([first != other for other in others]).any(0)
        return largest_of_each(unequal.float().split(sizes)) > 0
    precision = torch.finfo(first.dtype)
    tolerance = precision.eps * (_ULPS if precision.bits > 16 else _ULPS_IN_HALF_PRECISION)
    first = _widened(first)
    allowed = tolerance * _finite(first.abs())
    excess = torch.zeros_like(allowed)
    for other in map(_widened, others):
        gap = torch.where(_equal(first, other), 0, (other - first).abs())
        excess = torch.maximum(excess, gap.nan_to_num(torch.inf) - allowed)
    old = [
        first.new_zeros(size) if before is None else before.reshape(-1).to(first.dtype)
        for before, size in zip(befores, sizes)
    ]
    change = _finite((first - torch.cat(old)).abs())
    return largest_of_each(excess.split(sizes)) > tolerance * largest_of_each(change.split(sizes))


def weighted_mean(values: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Return the weighted mean in the values' dtype. It is exact wherever they all agree."""
    first, total = values[0], sum(weights)
    inexact = is_inexact(first)
    start = _widened(first) if inexact else first.long()
    offset = torch.zeros_like(start)
    for value, weight in zip(values[1:], weights[1:]):
        offset = offset + torch.where(value == first, 0, value.to(start.dtype) - start) * weight
    return (start + (offset / total if inexact else (2 * offset + total) // (2 * total))).to(first)


def checksum(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a sum of the elements' bits, in which each is weighted by its position.

    It is an integer sum, so the result does not depend on the order in which a device adds.
    """
    total = torch.zeros((), dtype=torch.long, device=device)
    if not can_alias(tensor) or not tensor.numel():
        return total
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    bits = flat.view(_INTEGERS.get(flat.itemsize, torch.long)).to(device)
    for number, chunk in enumerate(bits.split(_CHUNK)):
        start = 2 * number * _CHUNK + 1
        weights = torch.arange(start, start + 2 * len(chunk), 2, device=device)
        # Mixing in the high bits keeps a change of sign or exponent from overflowing to nothing.
        total += (weights * (chunk ^ (chunk >> (4 * bits.itemsize)))).sum()
    return total


def _equal(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | ((a != a) & (b != b)) if is_inexact(a) else a == b


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.itemsize < 4 else tensor


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0, 0, 0)
