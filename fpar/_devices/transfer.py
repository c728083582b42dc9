"""The two differentiable moves that all others are made of: `fan_out` and `total`.

Each is the other's backward.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import chain, repeat
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fpar._devices import streams
from fpar._devices.copies import copy_tensors
from fpar._devices.crossing import link_across, share_grad
from fpar._devices.packing import buckets
from fpar._devices.streams import CPU_PLACE, Place
from fpar._torch import transforms
from fpar._torch.engine import only_reverse_mode
from fpar._torch.graph import link
from fpar._torch.linear import Columns, Linear, apply, as_columns, requiring_grad, track
from fpar._torch.memory import add_each, is_ordinary, tangents

_is_cpu, _requires_grad = attrgetter("is_cpu"), attrgetter("requires_grad")
_state, _CONSTANT = attrgetter("is_cpu", "requires_grad"), {(True, False)}
_clone, _detach = methodcaller("clone"), methodcaller("detach")
_merged_writes = WeakIdKeyDictionary()  # For a tensor, how many of its versions fpar has made.


def broadcast(
    tensors: Sequence[Tensor],
    targets: Sequence[Place],
    source: Place | None = None,
    *,
    copy: bool = False,
    guard: bool = False,
    non_blocking: bool = False,
) -> Columns:
    """The tensors in each of the targets.

    Args:
        source: Where the tensors on its device are ready. All others are on the current stream.
        copy: Copy even to the device that they are on.
        guard: Make backward raise if a tensor has since been changed in place.
    """
    return _fan_out(_FanOut, tensors, targets, source, copy, guard, non_blocking)


def move(
    tensors: Sequence[Tensor],
    target: Place,
    source: Place | None = None,
    *,
    copy: bool = False,
    non_blocking: bool = False,
) -> list[Tensor]:
    """`fan_out` to one target, which outside transforms keeps a leaf the very same tensor."""
    kind = _FanOut if tangents(tensors) else _Move
    return _fan_out(kind, tensors, [target], source, copy, False, non_blocking)[0]


def _fan_out(
    kind: type[_FanOut],
    tensors: Sequence[Tensor],
    targets: Sequence[Place],
    source: Place | None,
    copy: bool,
    guard: bool,
    non_blocking: bool,
) -> Columns:
    only = targets[0] if len(targets) == 1 and not copy else None
    if all(map(_is_cpu, tensors)):
        if not tensors or only is CPU_PLACE:
            return [list(tensors) for _ in targets]
        if targets.count(CPU_PLACE) == len(targets) and only_reverse_mode():
            if not any(map(_requires_grad, tensors)):  # As in most CPU steps.
                return [list(map(_clone, tensors) if copy else tensors) for _ in targets]
            if not torch.is_grad_enabled():
                return [list(map(_clone if copy else _alias, tensors)) for _ in targets]
            if not copy and all(map(_requires_grad, tensors)):  # As in `data_parallel`.
                aliases = [list(map(_detach, tensors)) for _ in targets]
                return _FanOut(CPU_PLACE, targets, copy, guard, False).record(
                    [list(tensors)], aliases
                )
        return apply(kind(CPU_PLACE, targets, copy, guard, non_blocking), [list(tensors)])
    by_device: dict[torch.device, list[int]] = {}
    for position, tensor in enumerate(tensors):
        by_device.setdefault(tensor.device, []).append(position)
    results = [list(tensors) for _ in targets]
    for device, positions in by_device.items():
        place = source if source and source.device == device else streams.current(device)
        if only and only.device == device and only.stream == place.stream:
            continue
        op = kind(place, targets, copy, guard, non_blocking)
        with streams.on(place):  # Peeling off a transform adds views to the graph, on this stream.
            columns = apply(op, [[tensors[i] for i in positions]])
        for result, moved in zip(results, columns):
            for position, tensor in zip(positions, moved):
                result[position] = tensor
    return results


def are_constants_on_host(tensors: Sequence[Tensor]) -> bool:
    """Whether all are on the CPU, and neither autograd nor any transform could follow one."""
    return set(map(_state, tensors)) == _CONSTANT and only_reverse_mode()


def _alias(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def total(
    parts: Sequence[Sequence[Tensor | None]], sources: Sequence[Place], target: Place
) -> list[Any]:
    """The sum of the parts, leaf by leaf and in order. None counts as zero.

    One bucket at a time arrives, so the target holds little more than the sum.
    """
    on_host = target is CPU_PLACE and sources.count(CPU_PLACE) == len(sources)
    if on_host and all(map(getattr, chain(*parts), repeat("is_cpu"), repeat(False))):
        return list(map(sum_on_host, *parts))
    sums = _Sums(len(parts[0]))
    with streams.on(target):
        for part, source in zip(parts, sources):
            terms: Any = part
            present = [i for i, term in enumerate(terms) if term is not None]
            for run in [present] if source.device == target.device else buckets(present, terms):
                sent = [terms[i] for i in run]
                sums.add(run, sent, broadcast(sent, [target], source)[0])
    return sums.values


def sum_on_host(first: Tensor, *terms: Tensor) -> Tensor:
    whole = first
    for term in terms:
        in_place = whole is not first and _may_add_in_place(whole, term)
        whole = whole.add_(term) if in_place else add(whole, term)
    return whole


def _may_add_in_place(whole: Tensor, term: Tensor) -> bool:
    # vmap cannot add a batched tensor to an unbatched one in place.
    transformed = transforms.depth() or transforms.in_legacy_vmap()
    return not transformed and is_ordinary(whole) and is_ordinary(term)


class _Sums:
    """Running sums, added to in place once they are in memory that nobody else has."""

    def __init__(self, count: int) -> None:
        self.values: list[Any] = [None] * count
        self._ours = [False] * count

    def add(self, positions: list[int], sent: list[Tensor], arrived: list[Tensor]) -> None:
        sums, terms = [], []
        for i, original, term in zip(positions, sent, arrived):
            if (before := self.values[i]) is None:
                self.values[i] = term
                self._ours[i] = term is not original and term.device != original.device
            elif self._ours[i] and _may_add_in_place(before, term):
                sums.append(before)
                terms.append(term)
            else:
                self.values[i], self._ours[i] = add(before, term), True
        if torch.is_grad_enabled():  # One node for all would make every sum require grad.
            for before, term in zip(sums, terms):
                before.add_(term)
        elif sums:
            add_each(sums, terms)


def add(a: Tensor, b: Tensor) -> Tensor:
    """`a + b` for any layouts."""
    return b + a if a.layout != torch.strided and b.layout == torch.strided else a + b


def mute(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Zeros that depend on the tensors, but send them no gradient, not even 0 times NaN.

    Backward still visits what is behind them, so this lane takes part in the collectives there.
    """
    return apply(_Mute(), [list(tensors)])[0] if tensors else []


class _Mute(Linear):
    def run(self, columns: Columns) -> Columns:
        return [[torch.zeros_like(tensor) for tensor in columns[0]]]

    def transpose(self, grads: list[list[Any]]) -> list[list[Any]]:
        return [[None] * len(grads[0])]


class _FanOut(Linear):
    def __init__(
        self, source: Place, targets: Sequence[Place], copy: bool, guard: bool, non_blocking: bool
    ) -> None:
        self.source, self.targets = source, targets
        self.copy, self.guard, self.non_blocking = copy, guard, non_blocking

    def copies_to(self, target: Place) -> bool:
        return self.copy or target.device != self.source.device

    def at_output(self, column: int) -> AbstractContextManager[Any]:
        return streams.on(self.targets[column])

    def run(self, columns: Columns) -> Columns:
        (tensors,) = columns
        # The tensors reach each device once, and its other lanes are served from there.
        nearest = {self.source.device: (tensors, self.source)}
        outputs = []
        for target in self.targets:
            if target.device not in nearest:
                arrived = copy_tensors(tensors, self.source, target, self.non_blocking)
                nearest[target.device] = arrived, target
            elif self.copy:
                arrived = copy_tensors(*nearest[target.device], target)
            else:
                there, place = nearest[target.device]
                streams.hand_off(there, place, target)
                arrived = [t.detach() if old.requires_grad else t for t, old in zip(there, tensors)]
            outputs.append(arrived)
        return outputs

    def transpose(self, grads: list[list[Any]]) -> list[list[Any]]:
        return [total(grads, self.targets, self.source)]

    def record(self, inputs: Columns, outputs: Columns) -> Columns:
        (tensors,) = inputs
        guarded = tensors if self.guard and any(map(self.copies_to, self.targets)) else []
        versions = _users_versions(guarded)

        def backward(grads: list[list[Any]]) -> list[Any]:
            for i, (then, now) in enumerate(zip(versions, _users_versions(guarded))):
                if then != now and any(column[i] is not None for column in grads):
                    raise _stale(guarded[i])
            return self.transpose(grads)[0]

        if all(place.stream is None for place in (self.source, *self.targets)):
            split = lambda flat: as_columns(flat, len(tensors))
            flat = [tensor for column in outputs for tensor in column]
            return split(link(lambda grads: backward(split(grads)), tensors, flat))
        return link_across(backward, tensors, self.source, outputs, self.targets)


class _Move(_FanOut):
    def plain(self, columns: Columns) -> Columns:
        (target,) = self.targets
        if self.copies_to(target):
            return super().plain(columns)
        # A leaf must stay the one that gets `.grad`, and a write to what a lane was lent must show
        # in its history. The engine can take their gradients across streams by itself.
        (tensors,) = columns
        streams.hand_off(tensors, self.source, target)
        for tensor in tensors:
            if tensor.requires_grad and tensor.is_leaf:
                share_grad(tensor, self.source)
        results = [flag and not t.is_leaf for flag, t in zip(requiring_grad(columns), tensors)]
        if self.source.caller is None or not any(results):
            return columns
        aliases = [tensor.detach() if flag else tensor for tensor, flag in zip(tensors, results)]
        return track(self, columns, [aliases], results)


def allow_new_version(tensor: Tensor) -> None:
    """The tensor has just been given what lanes wrote to its replicas, so those are not stale."""
    if tensor.requires_grad:
        _merged_writes[tensor] = _merged_writes.get(tensor, 0) + 1


def _users_versions(tensors: Sequence[Tensor]) -> list[int]:
    versions = transforms.versions(tensors)
    if not _merged_writes:
        return versions
    return [v - _merged_writes.get(transforms.unwrapped(t), 0) for t, v in zip(tensors, versions)]


def _stale(tensor: Tensor) -> RuntimeError:
    return RuntimeError(
        f"replicate: a tensor of shape {tuple(tensor.shape)} was modified in place after it was "
        "replicated, so its replicas are stale and their gradient is not its gradient. Replicate "
        "it again after each update, or train the replicas themselves with detach=True."
    )
