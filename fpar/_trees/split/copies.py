"""Copies of a batch's pieces for CPU lanes."""

from __future__ import annotations

import torch
from torch import Tensor

# From this many elements a copy lasts longer than another lane takes to wake.
_LARGE = 1 << 15


class Copies:
    """A lane makes its large copies itself: they land in its cache, and it holds no GIL meanwhile.

    So nothing may read them before their lane has called `fill`.
    """

    def __init__(self) -> None:
        self.unfilled: list[tuple[int, Tensor, Tensor]] = []

    def make(self, lane: int, piece: Tensor) -> Tensor:
        if piece.numel() < _LARGE or piece.is_quantized:
            return piece.clone()
        self.unfilled.append((lane, copy := torch.empty_like(piece), piece))
        return copy

    def fill(self, lane: int) -> None:
        for owner, copy, piece in self.unfilled:
            if owner == lane:
                copy.copy_(piece)
