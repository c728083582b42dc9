"""The two differentiable moves that all others are made of: `fan_out` and `total`.

Each is the other's backward.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fpar import _streams as streams
from fpar._copies import copy_tensors
from fpar._streams import HOST, Place
from fpar._torch import transforms
from fpar._torch.graph import backward_id, link
from fpar._torch.linear import Columns, Linear, apply


def fan_out(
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
    if all(tensor.is_cpu for tensor in tensors):
        if not tensors or (not copy and len(targets) == 1 and targets[0] is HOST):
            return [list(tensors) for _ in targets]
        return apply(_FanOut(HOST, targets, copy, guard, non_blocking), [list(tensors)])
    by_device: dict[torch.device, list[int]] = {}
    for position, tensor in enumerate(tensors):
        by_device.setdefault(tensor.device, []).append(position)
    results = [list(tensors) for _ in targets]
    for device, positions in by_device.items():
        place = source if source and source.device == device else streams.current(device)
        op = _FanOut(place, targets, copy, guard, non_blocking)
        for result, moved in zip(results, apply(op, [[tensors[i] for i in positions]])):
            for position, tensor in zip(positions, moved):
                result[position] = tensor
    return results


def move(
    tensors: Sequence[Tensor], target: Place, source: Place | None = None, **options: bool
) -> list[Tensor]:
    """`fan_out` to one target."""
    return fan_out(tensors, [target], source, **options)[0]


def total(
    parts: Sequence[Sequence[Tensor | None]], sources: Sequence[Place], target: Place
) -> list[Any]:
    """The sum of the parts, leaf by leaf and in order. None counts as zero.

    One part at a time arrives, so the target never holds them all.
    """
    sums: list[Tensor | None] = [None] * len(parts[0])
    ours = [False] * len(sums)
    # vmap cannot add a batched tensor to an unbatched one in place.
    in_place = not (transforms.depth() or transforms.in_legacy_vmap())
    for part, source in zip(parts, sources):
        present = {i: tensor for i, tensor in enumerate(part) if tensor is not None}
        with streams.on(target):
            for i, tensor in zip(present, move(list(present.values()), target, source)):
                before = sums[i]
                sums[i] = tensor if before is None else add(before, tensor, ours[i] and in_place)
                ours[i] = before is not None
    return sums


def add(a: Tensor, b: Tensor, in_place: bool = False) -> Tensor:
    """`a + b` for any layouts, reusing `a` if that is allowed and possible."""
    if a.layout != torch.strided:
        return b + a if b.layout == torch.strided else a + b
    return a.add_(b) if in_place else a + b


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

    def plain(self, columns: Columns) -> Columns:
        if len(self.targets) == 1 and not self.copies_to(self.targets[0]):
            # Plain autograd crosses streams by itself, so they can stay the very same tensors.
            streams.hand_over(columns[0], self.source, self.targets[0])
            return columns
        return super().plain(columns)

    def copies_to(self, target: Place) -> bool:
        return self.copy or target.device != self.source.device

    def run(self, columns: Columns) -> Columns:
        return [self.deliver(columns[0], target) for target in self.targets]

    def deliver(self, tensors: list[Tensor], target: Place) -> list[Tensor]:
        if self.copies_to(target):
            return copy_tensors(tensors, self.source, target, self.non_blocking)
        streams.hand_over(tensors, self.source, target)
        return [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]

    def transpose(self, grads: list[list[Any]]) -> list[list[Any]]:
        return [total(grads, self.targets, self.source)]

    def record(self, inputs: Columns, outputs: Columns) -> Columns:
        (tensors,) = inputs
        guarded = tensors if self.guard and any(map(self.copies_to, self.targets)) else []
        versions = transforms.versions(guarded)

        def backward(grads: list[list[Any]]) -> list[Any]:
            for i, (then, now) in enumerate(zip(versions, transforms.versions(guarded))):
                if then != now and any(column[i] is not None for column in grads):
                    raise _stale(guarded[i])
            return self.transpose(grads)[0]

        if all(place.stream is None for place in (self.source, *self.targets)):
            width = len(tensors)
            split = lambda flat: [flat[i : i + width] for i in range(0, len(flat), width)]
            flat = [tensor for column in outputs for tensor in column]
            return split(link(lambda grads: backward(split(grads)), tensors, flat))
        return self.record_across_streams(backward, tensors, outputs)

    def record_across_streams(self, backward: Any, tensors: list[Tensor], outputs: Columns) -> Any:
        """One node on the source's stream and one on each target's, with gradients passed by hand.

        When a gradient goes between two streams the engine asks for its storage, which a
        torch.func wrapper does not have. So the edges between these nodes carry only None.
        """
        mail: dict[int, dict[int, Any]] = {}  # For each backward in progress, by target.
        nothing = [None] * len(tensors)

        def collect(_: Any) -> Any:
            arrived = mail.pop(backward_id(), {})
            return backward([arrived.get(i, nothing) for i in range(len(self.targets))])

        def post(i: int) -> Any:
            def rule(grads: Any) -> list[None]:
                mail.setdefault(backward_id(), {})[i] = grads
                return [None]

            return rule

        # Backward runs a node on the stream that was current for its outputs' device.
        with streams.on(self.source):
            token = link(collect, tensors, [torch.empty(0, device=self.source.device)])
        linked = []
        for i, target in enumerate(self.targets):
            with streams.on(target):
                linked.append(link(post(i), token, outputs[i]))
        return linked


def _stale(tensor: Tensor) -> RuntimeError:
    return RuntimeError(
        f"replicate: a tensor of shape {tuple(tensor.shape)} was modified in place after it was "
        "replicated, so its replicas are stale and their gradient is not its gradient. Replicate "
        "it again after each update, or train the replicas themselves with detach=True."
    )
