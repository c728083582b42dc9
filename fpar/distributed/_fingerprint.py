"""Describe a call's arguments cheaply, so that the processes can check that they agree on them.

A tensor's fingerprint is a checksum of some of its elements. To read those from an accelerator, the
CPU would have to wait. It does that only for the first call of its kind, which is where unseeded
weights show. After that the elements are copied in the background, and a later call compares them.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from fpar import _alerts as alerts
from fpar._devices.discovery import CPU
from fpar._partition.argument import Argument
from fpar._torch.context import autocast_off
from fpar._torch.transforms import untransformed
from fpar._trees.leaves import is_array, is_number, is_sequence
from fpar._trees.specs import describe
from fpar.distributed._connection import Check, Connection, as_tensor

# The checksum covers every element of a tensor with fewer than twice this many elements. A larger
# tensor is sampled at regular intervals.
SAMPLES = 1024
_KINDS = 256  # How many kinds of call are remembered.


class Fingerprints:
    """The checks of one call's arguments.

    Args:
        values: Whether to check the elements of the leaves that are tensors.

    Attributes:
        checks: The path and a description of each leaf.
    """

    def __init__(
        self, connection: Connection, caller: str, arguments: Iterable[Argument], values: bool
    ) -> None:
        self._connection = connection
        found = [
            (path, leaf, dim)
            for argument in arguments
            for path, leaf, dim in zip(
                argument.plan.structure.paths(), argument.leaves, argument.plan.dims
            )
        ]
        named = [
            pair
            for path, leaf, _ in found
            if values or not isinstance(leaf, Tensor)
            for pair in _tensors_in(path, leaf)
        ]
        self._kind = hash((caller, *[path for path, _, _ in found]))
        self._download = None
        if self._kind in connection.kinds_of_call:
            self._download = self._defer(caller, [pair for pair in named if not pair[1].is_cpu])
            named = [pair for pair in named if pair[1].is_cpu]
        tensors = [tensor for _, tensor in named]
        sums, self.checks = dict(zip(map(id, tensors), checksums(tensors))), list[Check]()
        for path, leaf, dim in found:
            text = _describe(leaf, sums if values or not isinstance(leaf, Tensor) else {})
            self.checks.append((path, text if dim is None else f"{text} (split by {dim!r})"))

    def note_agreement(self) -> None:
        """Call this if all processes had the same `checks`, and so have deferred the same ones."""
        if self._download is not None:
            alerts.of_job.add(self._download)
        if self._connection.device.type != "cpu":
            if len(kinds := self._connection.kinds_of_call) >= _KINDS:
                kinds.clear()
            kinds.add(self._kind)

    def _defer(self, caller: str, named: list[tuple[str, Tensor]]) -> alerts.Download | None:
        """Start to copy the tensors' samples to the CPU, where they become later checks."""
        connection, samples = self._connection, _Samples([tensor for _, tensor in named])
        paths = [path for path, _ in named]

        def add_checks(data: Tensor) -> None:
            connection.late_checks += [
                (f"{path} in an earlier call of {caller}", f"a tensor with fingerprint {value:08x}")
                for path, value in zip(paths, samples.checksums(data))
            ]

        if (data := samples.take(connection.device)) is None:
            return None
        with untransformed():
            return alerts.Download(data, add_checks)


class _Samples:
    """Some elements of each of some tensors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._count = len(tensors)
        self._alike: dict[tuple[torch.dtype, torch.device], dict[int, Tensor]] = {}
        with untransformed(), torch.no_grad():
            for i, tensor in enumerate(tensors):
                if (sample := _sample(torch.func.debug_unwrap(tensor))) is not None:
                    self._alike.setdefault((sample.dtype, sample.device), {})[i] = sample
        self._sizes = {i: x.nbytes for own in self._alike.values() for i, x in own.items()}

    def take(self, device: torch.device) -> Tensor | None:
        """Return the bytes of all the samples, if there are any, and let go of the tensors."""
        alike, self._alike = self._alike, {}
        with untransformed(), torch.no_grad(), autocast_off():
            parts = [torch.cat(list(own.values())).to(device) for own in alike.values()]
            parts = [part.resolve_conj().resolve_neg().view(torch.uint8) for part in parts]
            return torch.cat(parts) if parts else None

    def checksums(self, taken: Tensor | None) -> list[int]:
        """Return each tensor's checksum, given the result of `take` on the CPU."""
        results, ends = [0] * self._count, list(accumulate(self._sizes.values(), initial=0))
        data = bytearray(ends[-1])
        if taken is not None:
            with untransformed():
                as_tensor(data).copy_(taken)
        for i, (start, stop) in zip(self._sizes, pairwise(ends)):
            results[i] = zlib.crc32(data[start:stop])
        return results


def checksums(tensors: list[Tensor]) -> list[int]:
    """Return a checksum of a sample of each tensor, or 0 for a tensor that cannot be sampled."""
    if not tensors:
        return []
    samples = _Samples(tensors)
    return samples.checksums(samples.take(CPU))


def _tensors_in(path: str, leaf: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the leaf if it is a tensor, or else the tensors among its items, with their paths."""
    if isinstance(leaf, Tensor):
        yield path, leaf
    elif is_sequence(leaf):
        for i, item in enumerate(leaf):
            if isinstance(item, Tensor) or is_sequence(item):
                yield from _tensors_in(f"{path}[{i}]", item)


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


def _describe(leaf: Any, sums: Mapping[int, int]) -> str:
    """Describe a leaf, given the checksums that are known, by the ids of their tensors."""
    if not isinstance(leaf, Tensor):
        return _describe_plain(leaf, sums)
    text = describe(leaf)
    text += " that requires grad" if leaf.requires_grad and torch.is_grad_enabled() else ""
    return f"{text} with fingerprint {sums[id(leaf)]:08x}" if id(leaf) in sums else text


def _describe_plain(leaf: Any, sums: Mapping[int, int]) -> str:
    """Describe an item or a leaf that is not a tensor. An unknown object has only its type."""
    if leaf is None or is_number(leaf) or isinstance(leaf, (str, bytes)):
        text = repr(leaf)
        return text if len(text) <= 60 else f"{text:.40}... with fingerprint {_crc(text)}"
    if is_sequence(leaf):
        items = [(sums.get(id(item)), _describe_plain(item, sums)) for item in leaf]
        return f"{len(leaf)} items with fingerprint {_crc(repr(items))}"
    if is_array(leaf):
        sample = leaf.flat[:: leaf.size // SAMPLES | 1].tolist()
        text = repr([_describe_plain(item, sums) for item in sample])
        return f"{leaf.dtype} of shape {leaf.shape} with fingerprint {_crc(text)}"
    return f"a {type(leaf).__name__}"


def _crc(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"
