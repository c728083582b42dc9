"""Cut one leaf into pieces by rows, and put pieces together again."""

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
    size, extra = divmod(rows, pieces)
    return [size + 1] * extra + [size] * (pieces - extra)


def count_rows(leaf: Any, dim: Any) -> int:
    if isinstance(leaf, PackedSequence):
        return int(leaf.batch_sizes[0]) if len(leaf.batch_sizes) else 0
    if isinstance(leaf, Tensor):
        return leaf.size(dim)
    return len(leaf) if isinstance(leaf, (list, tuple)) else leaf.shape[dim]


def cut(leaf: Any, dim: Any, sizes: Sequence[int]) -> Sequence[Any]:
    """Pieces of `sizes` rows, which may be views."""
    if isinstance(leaf, Tensor):
        if len(sizes) == 1:
            return [leaf]
        if not leaf.is_nested:
            dense = leaf.layout == torch.strided
            return leaf.split_with_sizes(sizes, dim) if dense else sparse.cut(leaf, dim, sizes)
    spans = list(pairwise(accumulate(sizes, initial=0)))
    if isinstance(leaf, Tensor):
        each = leaf.unbind()
        return [_nest(each[start:stop], leaf) for start, stop in spans]
    if isinstance(leaf, PackedSequence):
        padded, lengths = pad_packed_sequence(leaf)
        ordered = leaf.sorted_indices is None
        return [_pack(padded[:, a:b], lengths[a:b], ordered) for a, b in spans]
    if is_array(leaf):
        return [leaf[(slice(None),) * dim + (slice(*span),)].copy() for span in spans]
    return [leaf[start:stop] for start, stop in spans]


def unbind(leaf: Any, dim: Any) -> Sequence[Any]:
    """The rows, each without that dimension."""
    if isinstance(leaf, Tensor):
        plain = leaf.layout == torch.strided or leaf.is_nested
        return (leaf if plain else leaf.to_sparse_coo()).unbind(dim)
    if isinstance(leaf, PackedSequence):
        return cut(leaf, dim, [1] * count_rows(leaf, dim))
    return list(sys.modules["numpy"].moveaxis(leaf, dim, 0).copy() if is_array(leaf) else leaf)


def concatenate(pieces: Sequence[Any], dim: int, pad: Any = None) -> Any:
    first = pieces[0]
    if isinstance(first, PackedSequence):
        return _concatenate_packed(pieces)
    if isinstance(first, Tensor) and first.is_nested:
        return _nest([row for piece in pieces for row in piece.unbind()], first)
    if pad is not None:
        pieces = _pad(pieces, dim, pad)
    if is_array(first):
        module = "numpy.ma" if any(map(is_masked, pieces)) else "numpy"
        return sys.modules[module].concatenate(pieces, dim)
    if len(pieces) == 1:
        return first
    if first.layout == torch.strided:
        return _in_format(torch.cat(list(pieces), dim), pieces)
    return sparse.concatenate(pieces, dim)


def stack(pieces: Sequence[Any], dim: int, pad: Any = None) -> Any:
    expand = sys.modules["numpy"].expand_dims if is_array(pieces[0]) else torch.unsqueeze
    return concatenate([expand(piece, dim) for piece in pieces], dim, pad)


def _pad(pieces: Sequence[Any], dim: int, value: Any) -> list[Any]:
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


def _nest(rows: Sequence[Tensor], like: Tensor) -> Tensor:
    if not rows and like.layout == torch.jagged:  # torch cannot tell the shape from no rows.
        values = like.values()[:0]
        return torch.nested.nested_tensor_from_jagged(values, values.new_zeros(1, dtype=torch.long))
    return torch.nested.as_nested_tensor(list(rows), like.dtype, like.device, like.layout)


def _in_format(whole: Tensor, pieces: Sequence[Tensor]) -> Tensor:
    """An empty piece has no memory format, and makes `cat` forget that of the others."""
    if whole.ndim not in (4, 5) or all(piece.numel() for piece in pieces):
        return whole
    # vmap refuses `memory_format` arguments.
    strides = [piece.stride() for piece in pieces if piece.numel()]
    channels_last = strides and all(s[1] == 1 and s[-1] > 1 for s in strides)
    return whole.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else whole


def _pack(padded: Tensor, lengths: Tensor, ordered: bool) -> PackedSequence:
    if len(lengths) == 0:  # torch refuses to pack nothing.
        return PackedSequence(padded.flatten(0, 1), lengths)
    return pack_padded_sequence(padded, lengths, enforce_sorted=ordered)


def _concatenate_packed(pieces: Sequence[PackedSequence]) -> PackedSequence:
    filled = [piece for piece in pieces if len(piece.batch_sizes)]
    if not filled:
        return pieces[0]
    padded, each = zip(*map(pad_packed_sequence, filled))
    lengths = torch.cat(each)
    ordered = all(piece.sorted_indices is None for piece in filled)
    ordered = ordered and bool((lengths.diff() <= 0).all())
    return _pack(concatenate(padded, 1, pad=0), lengths, ordered)
