"""Dropout for compiled CPU code, with a mask that is a hash of each element's index.

torch's CPU kernel draws one number at a time, and Inductor's Philox does not vectorise. A hash in
32-bit integers does, and it fuses with the ops around it. Each call draws a new 64-bit key from the
lane's generator, so masks follow the seed as any other draw does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def random_bits(low: Tensor, high: Tensor | int, key: Tensor) -> Tensor:
    """Return an int32 of random bits for each index, given its two words and a key of two int32s.

    This is two rounds of the mixer, with one word of the key added before each. The second round
    also takes the index's high word, so the numbers do not repeat after 2³² elements.
    """
    return mix(mix(low ^ key[0]) + (key[1] ^ high))


def mix(x: Tensor) -> Tensor:
    """Apply lowbias32, a permutation of 32-bit integers that Chris Wellons found and published.

    See https://nullprogram.com/blog/2018/07/31/.
    """
    x = (x ^ _shift_right(x, 16)) * 0x7FEB352D
    x = (x ^ _shift_right(x, 15)) * (0x846CA68B - 2**32)
    return x ^ _shift_right(x, 16)


def _shift_right(x: Tensor, bits: int) -> Tensor:
    """Shift as if `x` were unsigned. torch has few ops for unsigned integers."""
    return (x >> bits) & ((1 << (32 - bits)) - 1)


def _mask(like: Tensor, p: float) -> Tensor:
    """Return booleans in the shape of `like`, each of which is true with probability `p`."""
    key = torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=like.device)
    index = torch.arange(like.numel(), device=like.device).view(like.shape)
    high = (index >> 32).int() if like.numel() > 2**32 else 0
    return random_bits(index.int(), high, key) < int(p * 2**32) - 2**31


def _applies(x: Tensor, p: object) -> bool:
    return x.device.type == "cpu" and isinstance(p, float) and 0 < p < 1


def _native_dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not _applies(x, 1 - p):
        return NotImplemented
    mask = _mask(x, 1 - p)
    return x * mask * (1 / (1 - p)), mask


def _bernoulli(x: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> Any:
    return _mask(x, p).to(x.dtype) if generator is None and _applies(x, p) else NotImplemented


def _bernoulli_(x: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> Any:
    draws = _bernoulli(x, p, generator=generator)
    return draws if draws is NotImplemented else x.copy_(draws)


# Every kind of dropout comes down to one of these ops. `NotImplemented` leaves an op to torch.
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.native_dropout.default: _native_dropout,
    aten.bernoulli_.float: _bernoulli_,
    aten.bernoulli.p: _bernoulli,
}
