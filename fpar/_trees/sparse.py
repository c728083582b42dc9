"""Split and concatenate sparse tensors differentiably, which torch itself cannot do.

Each operation is the other's backward.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from fpar._torch.linear import Columns, LocalLinear, apply


def cut(tensor: Tensor, dim: int, sizes: Sequence[int]) -> list[Tensor]:
    """Split a sparse tensor along `dim` into pieces of these sizes, in the same layout."""
    return [piece for (piece,) in apply(_Cut(dim, sizes), [[tensor]])]


def concatenate(pieces: Sequence[Tensor], dim: int) -> Tensor:
    """Join sparse tensors along `dim`, in the layout of the first."""
    sizes = [piece.size(dim) for piece in pieces]
    return apply(_Concatenate(dim, sizes), [[piece] for piece in pieces])[0][0]


class _AlongDim(LocalLinear):
    def __init__(self, dim: int, sizes: Sequence[int]) -> None:
        self.dim, self.sizes = dim, sizes


class _Cut(_AlongDim):
    def run(self, columns: Columns) -> Columns:
        ((tensor,),) = columns
        source = tensor if tensor.layout == torch.strided else tensor.to_sparse_coo()
        spans = pairwise(accumulate(self.sizes, initial=0))
        indices = [torch.arange(*span, device=tensor.device) for span in spans]
        return [[_to_layout(source.index_select(self.dim, rows), tensor)] for rows in indices]

    def transpose(self, grads: list[list[Any]]) -> list[list[Any]]:
        present = [grad for (grad,) in grads if grad is not None]
        if not present:
            return [[None]]
        pieces = [
            self.zeros(present[0], size) if grad is None else grad
            for (grad,), size in zip(grads, self.sizes)
        ]
        return [[concatenate(pieces, self.dim)]]

    def zeros(self, like: Tensor, size: int) -> Tensor:
        """Return the gradient of an unused piece with `size` rows."""
        shape = list(like.shape)
        shape[self.dim] = size
        layout = torch.strided if like.layout == torch.strided else torch.sparse_coo
        return torch.zeros(shape, dtype=like.dtype, layout=layout, device=like.device)


class _Concatenate(_AlongDim):
    def run(self, columns: Columns) -> Columns:
        pieces = [piece for (piece,) in columns]
        if any(piece.layout == torch.strided for piece in pieces):  # A gradient may be dense.
            return [[torch.cat([piece.to_dense() for piece in pieces], self.dim)]]
        joined = torch.cat([piece.to_sparse_coo() for piece in pieces], self.dim)
        return [[_to_layout(joined, pieces[0])]]

    def transpose(self, grads: list[list[Any]]) -> list[list[Any]]:
        ((grad,),) = grads
        pieces = [None] * len(self.sizes) if grad is None else cut(grad, self.dim, self.sizes)
        return [[piece] for piece in pieces]


def _to_layout(tensor: Tensor, like: Tensor) -> Tensor:
    """Convert a COO tensor to the layout of `like`. If `like` is dense, so is `tensor` already."""
    if like.layout == torch.strided:
        return tensor
    if like.is_sparse:
        return tensor.coalesce()
    blocked = like.layout in (torch.sparse_bsr, torch.sparse_bsc)
    blocksize = like.values().shape[1:3] if blocked else None
    return tensor.coalesce().to_sparse(layout=like.layout, blocksize=blocksize)
