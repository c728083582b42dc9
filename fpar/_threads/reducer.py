"""Add up the gradients of lanes that are threads."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import chain, repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor

from fpar._devices.streams import Place
from fpar._devices.transfer import add, total
from fpar._lanes.lane import Lane
from fpar._torch.engine import backward_into
from fpar._torch.lookups import Rows, lookups_as_rows
from fpar._torch.memory import are_writable

# Below this many elements, a hook costs more than adding during backward saves.
_LARGE = 1 << 16
_TENSOR = frozenset({Tensor})
_grad_of = attrgetter("grad")


def take_gradients(leaves: Sequence[Tensor]) -> list[Tensor | None]:
    grads = list(map(_grad_of, leaves))
    for leaf in leaves:
        leaf.grad = None
    return grads


def discard_gradients(leaves: Sequence[Tensor]) -> None:
    """Drop what a `.backward()` inside the user's function has left, which is not wanted."""
    if any(map(is_not, map(_grad_of, leaves), repeat(None))):
        take_gradients(leaves)


class DeviceSum:
    """After backward, one lane at a time, on the home device."""

    def __init__(self, places: Sequence[Place], home: Place) -> None:
        self._places, self._home = places, home
        self._parts: list[Any] = [None] * len(places)

    def backward(
        self,
        lane: Lane,
        loss: Tensor,
        scale: float,
        leaves: list[Tensor],
        own: Sequence[Tensor] = (),
    ) -> None:
        backward_into([*leaves, *own], loss, scale)
        self._parts[lane.index] = take_gradients(leaves)

    def result(self) -> list[Tensor | None]:
        return total(self._parts, self._places, self._home)


class HostSum:
    """Large leaves during backward, in the lanes, so that each duplicate is freed at once.

    Lanes are the leaves of a fixed binary tree. At each fork the second to arrive adds and goes
    on, so nobody waits, and timing cannot change the result. Small leaves are left to the caller,
    since in a lane every op hands over the GIL. So is the first large one: backward usually reaches
    it last, when one lane would add it alone while the caller could use every core.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._forks: dict[tuple[int, int, int], list[Tensor | None]] = {}
        self._large: dict[int, Tensor | None] = {}
        self._small: list[Any] = [None] * size
        self._rows: list[list[Rows]] = [[]] * size
        self._leaves: list[Tensor] = []

    def backward(
        self,
        lane: Lane,
        loss: Tensor,
        scale: float,
        leaves: list[Tensor],
        own: Sequence[Tensor] = (),
    ) -> None:
        if max(map(Tensor.numel, leaves), default=0) >= _LARGE:
            self._backward_with_hooks(lane.index, loss, scale, leaves, own)
        else:
            backward_into([*leaves, *own], loss, scale)
        self._small[lane.index] = take_gradients(leaves)

    def _backward_with_hooks(
        self, lane: int, loss: Tensor, scale: float, leaves: list[Tensor], own: Sequence[Tensor]
    ) -> None:
        large = [i for i, leaf in enumerate(leaves) if leaf.numel() >= _LARGE]
        pending = set(large[1:])

        def submit(i: int, leaf: Tensor) -> None:
            pending.remove(i)
            self._climb(i, lane, take_gradients([leaf]))

        hooks = [leaves[i].register_post_accumulate_grad_hook(partial(submit, i)) for i in pending]
        try:
            with lookups_as_rows([loss], leaves) as rows:
                backward_into([*leaves, *own], loss, scale)
        finally:
            for hook in hooks:
                hook.remove()
        self._rows[lane], self._leaves = rows, leaves
        for i in list(pending):
            submit(i, leaves[i])

    def _climb(self, leaf: int, position: int, box: list[Tensor | None]) -> None:
        width = self._size
        while width > 1:
            if position ^ 1 < width:
                fork = leaf, width, position // 2
                if self._forks.setdefault(fork, box) is box:
                    return
                (ours,), (theirs,) = box, self._forks.pop(fork)
                box = [_add(theirs, ours) if position % 2 else _add(ours, theirs)]
            position, width = position // 2, (width + 1) // 2
        self._large[leaf] = box[0]

    def result(self) -> list[Tensor | None]:
        sums, *others = self._small
        for part in others:
            sums = _add_all(sums, part)
        for i, grad in self._large.items():
            sums[i] = grad
        for rows in chain(*self._rows):
            sums[rows.table] = add_rows(sums[rows.table], rows, self._leaves[rows.table])
        return sums


def _add_all(ours: list[Any], theirs: list[Any]) -> list[Tensor | None]:
    """The sums of two lanes' gradients, which are used up. None counts as zero."""
    if are_writable(ours) and _TENSOR.issuperset(map(type, theirs)):
        return list(map(Tensor.add_, ours, theirs))
    return list(map(_add, ours, theirs))


def _add(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else add_reusing(a, b)


def add_reusing(a: Tensor, b: Tensor) -> Tensor:
    """`a + b`, in the memory of either if no other tensor uses it. Both are used up."""
    for first, second in (a, b), (b, a):
        if are_writable([first]):
            return first.add_(second)
    return add(a, b)


def add_rows(grad: Tensor | None, rows: Rows, table: Tensor) -> Tensor:
    """The gradient of `table` with these rows added. `grad` is used up."""
    if grad is None or not are_writable([grad]):
        zeros = torch.zeros_like(table)
        grad = zeros if grad is None else zeros.add_(grad)
    return grad.index_add_(0, rows.indices, rows.values)
