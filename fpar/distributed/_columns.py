"""Pad the lanes' lists of tensors to one length, so that a single `Linear` op can move them all.

Such an op takes a *column* of tensors for each lane, and needs all columns to be equally long.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from fpar._trees.leaves import is_inexact


class ColumnLayout:
    """The position of each lane's tensors in its padded column.

    The inexact tensors, which can have gradients, come first, and the others follow. That way a
    tensor that needs a gradient never shares its position with another lane's integer tensor.

    Args:
        kinds: The result of `kinds_of` for each lane's list.
    """

    def __init__(self, kinds: list[str]) -> None:
        self._kinds = kinds
        self._inexact = max(own.count("f") for own in kinds)
        self.width = self._inexact + max(own.count("i") for own in kinds)

    def pad(self, tensors: list[Tensor]) -> list[Tensor]:
        """Return a lane's column, with an empty tensor in each position that it does not use."""
        found = dict(zip(self._positions(kinds_of(tensors)), tensors))
        empty = functools.partial(torch.empty, 0, device="cpu")
        return [found[i] if i in found else empty() for i in range(self.width)]

    def unpad(self, column: list[Tensor], lane: int) -> list[Tensor]:
        """Return the lane's original list, given its column."""
        return [column[i] for i in self._positions(self._kinds[lane])]

    def _positions(self, kinds: str) -> list[int]:
        free = {"f": iter(range(self._inexact)), "i": iter(range(self._inexact, self.width))}
        return [next(free[kind]) for kind in kinds]


def kinds_of(tensors: list[Tensor]) -> str:
    """Return a letter for each tensor: "f" if it is floating or complex, and otherwise "i"."""
    return "".join(["f" if is_inexact(t) else "i" for t in tensors])
