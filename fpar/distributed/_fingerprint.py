"""Describe a call's arguments cheaply, so that the processes can check that they agree on them."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from fpar._partition.argument import Argument
from fpar._torch.context import autocast_off
from fpar._torch.transforms import untransformed
from fpar._trees.leaves import is_array, is_number, is_sequence
from fpar._trees.specs import describe
from fpar.distributed._connection import as_tensor
from fpar.distributed._handshake import Check

# The checksum covers every element of a tensor with fewer than twice this many elements. A larger
# tensor is sampled at regular intervals.
SAMPLES = 1024


def checks(arguments: Iterable[Argument], values: bool) -> list[Check]:
    """Return the path and a description of each of the arguments' leaves.

    A tensor's description includes a checksum of its elements only if `values` is true.
    """
    found = [
        (path, leaf, dim)
        for argument in arguments
        for path, leaf, dim in zip(
            argument.plan.structure.paths(), argument.leaves, argument.plan.dims
        )
    ]
    tensors = [leaf for _, leaf, _ in found if isinstance(leaf, Tensor)] if values else []
    sums = dict(zip(map(id, tensors), checksums(tensors)))
    grad, results = torch.is_grad_enabled(), []
    for path, leaf, dim in found:
        if isinstance(leaf, Tensor):
            text = describe(leaf) + (" that requires grad" if grad and leaf.requires_grad else "")
            text += f" with fingerprint {sums[id(leaf)]:08x}" if values else ""
        else:
            text = _describe_plain(leaf)
        results.append((path, text if dim is None else f"{text} (split by {dim!r})"))
    return results


def checksums(tensors: list[Tensor]) -> list[int]:
    """Return a checksum of a sample of each tensor, or 0 for a tensor that cannot be sampled.

    This costs one copy to the CPU for each combination of device and dtype.
    """
    results = [0] * len(tensors)
    alike: dict[tuple[torch.dtype, torch.device], dict[int, Tensor]] = {}
    with untransformed(), torch.no_grad(), autocast_off():
        for i, tensor in enumerate(tensors):
            if (sample := _sample(torch.func.debug_unwrap(tensor))) is not None:
                alike.setdefault((sample.dtype, sample.device), {})[i] = sample
        for (dtype, _), samples in alike.items():
            ends = list(accumulate((sample.nbytes for sample in samples.values()), initial=0))
            data = bytearray(ends[-1])
            as_tensor(data).view(dtype).copy_(torch.cat(list(samples.values())))
            for i, (start, stop) in zip(samples, pairwise(ends)):
                results[i] = zlib.crc32(data[start:stop])
    return results


def _sample(tensor: Tensor) -> Tensor | None:
    """Return a vector of evenly spaced elements, or None if the tensor has none to read."""
    if tensor.layout != torch.strided:
        if tensor.layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
            return None
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    count = tensor.numel()
    wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if not count or wrapper or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return None
    step = count // SAMPLES | 1  # An odd step is less likely to stay in a single column.
    if tensor.is_contiguous():
        return tensor.as_strided([-(-count // step)], [step])
    return tensor.reshape(-1)[::step]


def _describe_plain(leaf: Any) -> str:
    """Describe a leaf that is not a tensor. An unknown object is described only by its type."""
    if leaf is None or is_number(leaf) or isinstance(leaf, (str, bytes)):
        text = repr(leaf)
        return text if len(text) <= 60 else f"{text:.40}... with fingerprint {_crc(text)}"
    if is_sequence(leaf):
        tensors = [item for item in leaf if isinstance(item, Tensor)]
        items = checksums(tensors), list(map(_describe_plain, leaf))
        return f"{len(leaf)} items with fingerprint {_crc(repr(items))}"
    if is_array(leaf):
        sample = leaf.flat[:: leaf.size // SAMPLES | 1].tolist()
        text = repr(list(map(_describe_plain, sample)))
        return f"{leaf.dtype} of shape {leaf.shape} with fingerprint {_crc(text)}"
    return f"a {type(leaf).__name__}"


def _crc(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"
