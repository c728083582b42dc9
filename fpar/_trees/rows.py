"""Split one leaf into pieces by rows, and join pieces together again.

A leaf is a tensor of any layout, a `PackedSequence`, a NumPy array, or a list or tuple of items.
Dense tensors are by far the most common, so each function tests for them first.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from fpar._trees import sparse
from fpar._trees.leaves import is_array, is_masked


def balanced(rows: int, pieces: int) -> list[int]:
    """Return the sizes of `pieces` pieces that add up to `rows` and differ by at most one."""
    size, extra = divmod(rows, pieces)
    return [size + 1] * extra + [size] * (pieces - extra)


def count_rows(leaf: Any, dim: Any) -> int:
    """Return the leaf's length along `dim`, which is ignored for a packed sequence or a list."""
    if isinstance(leaf, Tensor):
        return leaf.size(dim)
    if isinstance(leaf, PackedSequence):
        return int(leaf.batch_sizes[0]) if len(leaf.batch_sizes) else 0
    return len(leaf) if isinstance(leaf, (list, tuple)) else leaf.shape[dim]


def cut(leaf: Any, dim: Any, sizes: Sequence[int]) -> Sequence[Any]:
    """Split the leaf along `dim` into pieces with `sizes` rows. The pieces may be views."""
    if isinstance(leaf, Tensor):
        if len(sizes) == 1:
            return [leaf]
        if leaf.is_nested:
            return _cut_nested(leaf, sizes)
        if leaf.layout is torch.strided:
            return leaf.split_with_sizes(sizes, dim)
        return sparse.cut(leaf, dim, sizes)
    if isinstance(leaf, PackedSequence):
        return _cut_packed(leaf, sizes)
    return _cut_sequence(leaf, dim, sizes)


def unbind(leaf: Any, dim: Any) -> Sequence[Any]:
    """Return the leaf's rows along `dim`, each without that dimension."""
    if isinstance(leaf, Tensor):
        plain = leaf.layout == torch.strided or leaf.is_nested
        return (leaf if plain else leaf.to_sparse_coo()).unbind(dim)
    if isinstance(leaf, PackedSequence):
        return cut(leaf, dim, [1] * count_rows(leaf, dim))
    return list(sys.modules["numpy"].moveaxis(leaf, dim, 0).copy() if is_array(leaf) else leaf)


def concatenate(pieces: Sequence[Any], dim: int, pad: Any = None) -> Any:
    """Join the pieces along `dim`. A single dense or sparse tensor is returned as it is.

    If `pad` is not None, the pieces' other dimensions are first padded with it to equal lengths.
    """
    first = pieces[0]
    is_tensor = isinstance(first, Tensor)
    if is_tensor and first.is_nested:
        return _concatenate_nested(pieces)
    if not is_tensor and isinstance(first, PackedSequence):
        return _concatenate_packed(pieces)
    if pad is not None:
        pieces = _pad(pieces, dim, pad)
    if not is_tensor and is_array(first):
        module = "numpy.ma" if any(map(is_masked, pieces)) else "numpy"
        return sys.modules[module].concatenate(pieces, dim)
    if len(pieces) == 1:
        return first
    if first.layout is not torch.strided:
        return sparse.concatenate(pieces, dim)
    joined = torch.cat(tuple(pieces), dim)
    return _restore_channels_last(joined, pieces) if joined.ndim in (4, 5) else joined


def stack(pieces: Sequence[Any], dim: int, pad: Any = None) -> Any:
    """Join tensors or arrays along a new dimension `dim`. `pad` is as in `concatenate`."""
    expand = sys.modules["numpy"].expand_dims if is_array(pieces[0]) else torch.unsqueeze
    return concatenate([expand(piece, dim) for piece in pieces], dim, pad)


def _slices(sizes: Sequence[int]) -> list[slice]:
    """Return consecutive slices with these lengths."""
    return [slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def _cut_sequence(leaf: Any, dim: Any, sizes: Sequence[int]) -> list[Any]:
    """Split a NumPy array, a list or a tuple."""
    if is_array(leaf):
        return [leaf[(slice(None),) * dim + (rows,)].copy() for rows in _slices(sizes)]
    return [leaf[rows] for rows in _slices(sizes)]


def _pad(pieces: Sequence[Any], dim: int, value: Any) -> list[Any]:
    """Pad the end of every dimension except `dim` to its greatest length among the pieces."""
    longest = [max(lengths) for lengths in zip(*(piece.shape for piece in pieces))]
    padded = []
    for piece in pieces:
        missing = [want - have for want, have in zip(longest, piece.shape)]
        missing[dim] = 0
        if not any(missing):
            padded.append(piece)
        elif is_array(piece):
            widths = [(0, n) for n in missing]
            padded.append(sys.modules["numpy"].pad(piece, widths, constant_values=value))
        else:
            padded.append(F.pad(piece, [n for m in reversed(missing) for n in (0, m)], value=value))
    return padded


def _cut_nested(leaf: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    all_rows = leaf.unbind()
    return [_nest(all_rows[rows], leaf) for rows in _slices(sizes)]


def _concatenate_nested(pieces: Sequence[Tensor]) -> Tensor:
    return _nest([row for piece in pieces for row in piece.unbind()], pieces[0])


def _nest(rows: Sequence[Tensor], like: Tensor) -> Tensor:
    """Return a nested tensor of these rows, with the dtype, device and layout of `like`."""
    if not rows and like.layout == torch.jagged:  # torch cannot infer a shape from an empty list.
        values = like.values()[:0]
        return torch.nested.nested_tensor_from_jagged(values, values.new_zeros(1, dtype=torch.long))
    return torch.nested.as_nested_tensor(list(rows), like.dtype, like.device, like.layout)


def _restore_channels_last(joined: Tensor, pieces: Sequence[Tensor]) -> Tensor:
    """Give `joined` the channels-last format if all its non-empty pieces have it.

    An empty piece has no memory format, and makes `torch.cat` ignore the format of the others.
    """
    if all(piece.numel() for piece in pieces):
        return joined
    # This reads strides and moves dimensions because vmap rejects `memory_format` arguments.
    strides = [piece.stride() for piece in pieces if piece.numel()]
    channels_last = strides and all(s[1] == 1 and s[-1] > 1 for s in strides)
    return joined.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else joined


def _cut_packed(leaf: PackedSequence, sizes: Sequence[int]) -> list[PackedSequence]:
    padded, lengths = pad_packed_sequence(leaf)
    ordered = leaf.sorted_indices is None
    return [_pack(padded[:, rows], lengths[rows], ordered) for rows in _slices(sizes)]


def _pack(padded: Tensor, lengths: Tensor, ordered: bool) -> PackedSequence:
    if len(lengths) == 0:  # torch refuses to pack an empty batch.
        return PackedSequence(padded.flatten(0, 1), lengths)
    return pack_padded_sequence(padded, lengths, enforce_sorted=ordered)


def _concatenate_packed(pieces: Sequence[PackedSequence]) -> PackedSequence:
    filled = [piece for piece in pieces if len(piece.batch_sizes)]
    if not filled:
        return pieces[0]
    padded, piece_lengths = zip(*map(pad_packed_sequence, filled))
    lengths = torch.cat(piece_lengths)
    ordered = all(piece.sorted_indices is None for piece in filled)
    ordered = ordered and bool((lengths.diff() <= 0).all())
    return _pack(concatenate(padded, 1, pad=0), lengths, ordered)
