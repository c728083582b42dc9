"""Zeros that stay connected to other tensors in the autograd graph.

A lane's backward must reach every collective that the other lanes' backward reaches. So where a
lane has no use for a result, it uses these zeros in its place rather than dropping it.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fpar._torch.linear import Columns, Gradients, LocalLinear, apply


def zeros_with_no_gradient(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Zeros whose backward gives the tensors None, so that it cannot make 0 times NaN."""
    return apply(_NoGradient(), [list(tensors)])[0] if tensors else []


def zeros_with_zero_gradient(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Zeros whose backward gives such zeros too, so the connection lasts to every order."""
    return apply(_ZeroGradient(), [list(tensors)])[0] if tensors else []


class _NoGradient(LocalLinear):
    def run(self, columns: Columns) -> Columns:
        return [list(map(torch.zeros_like, columns[0]))]

    def transpose(self, grads: Gradients) -> Gradients:
        return [[None] * len(grads[0])]


class _ZeroGradient(_NoGradient):
    def transpose(self, grads: Gradients) -> Gradients:
        return [[None if grad is None else apply(self, [[grad]])[0][0] for grad in grads[0]]]
