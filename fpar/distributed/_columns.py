"""Lay out lanes' unlike lists of tensors as columns of one length."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from fpar._trees.leaves import is_inexact


class Layout:
    """The positions in a column, given each lane's `kinds_of`.

    Each list is padded with empty tensors. Those that can have a gradient are put first, where
    they share no position with another lane's integers.
    """

    def __init__(self, kinds: list[str]) -> None:
        self._kinds = kinds
        self._inexact = max(own.count("f") for own in kinds)
        self.width = self._inexact + max(own.count("i") for own in kinds)

    def pad(self, tensors: list[Tensor]) -> list[Tensor]:
        found = dict(zip(self._positions(kinds_of(tensors)), tensors))
        nothing = functools.partial(torch.empty, 0, device="cpu")
        return [found[i] if i in found else nothing() for i in range(self.width)]

    def unpad(self, column: list[Tensor], lane: int) -> list[Tensor]:
        return [column[i] for i in self._positions(self._kinds[lane])]

    def _positions(self, kinds: str) -> list[int]:
        free = {"f": iter(range(self._inexact)), "i": iter(range(self._inexact, self.width))}
        return [next(free[kind]) for kind in kinds]


def kinds_of(tensors: list[Tensor]) -> str:
    return "".join(["f" if is_inexact(t) else "i" for t in tensors])
