"""Add up tensors that are on one device. Every sum over lanes is made here.

In all of these, None counts as zero.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import overload

import torch
from torch import Tensor

from fpar._torch import transforms
from fpar._torch.lookups import Rows
from fpar._torch.memory import add_each, are_writable, is_ordinary


@overload
def add(a: Tensor, b: Tensor | None) -> Tensor: ...
@overload
def add(a: Tensor | None, b: Tensor) -> Tensor: ...
@overload
def add(a: Tensor | None, b: Tensor | None) -> Tensor | None: ...
def add(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """`a + b` for any layouts."""
    if a is None or b is None:
        return b if a is None else a
    # torch adds a sparse tensor to a dense one, but not the other way round.
    return b + a if a.layout != torch.strided and b.layout == torch.strided else a + b


def add_reusing(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """`a + b`, in the memory of either if no other tensor uses it. Neither may be used again."""
    if a is not None and b is not None:
        for total, term in (a, b), (b, a):
            if are_writable([total]):
                return total.add_(term)
    return add(a, b)


def add_rows(grad: Tensor | None, rows: Rows, table: Tensor) -> Tensor:
    """The gradient of an embedding table with these rows added. `grad` may not be used again."""
    if grad is None or not are_writable([grad]):
        zeros = torch.zeros_like(table)
        grad = zeros if grad is None else zeros.add_(grad)
    return grad.index_add_(0, rows.indices, rows.values)


class RunningSums:
    """A sum for each leaf, which is added to in place once it has memory of its own.

    Attributes:
        values: The sums so far. A sum of one term is that very tensor.
    """

    def __init__(self, count: int) -> None:
        self.values: list[Tensor | None] = [None] * count
        self._writable = [False] * count

    def add(self, positions: Iterable[int], terms: Iterable[Tensor], reuse: bool) -> None:
        """Add each term to the sum at its position.

        Args:
            reuse: Nobody will use these terms again, so their memory may hold the sums.
        """
        values, writable = self.values, self._writable
        # vmap cannot add a batched tensor to an unbatched one in place.
        in_place = not (transforms.depth() or transforms.in_legacy_vmap())
        totals, addends = [], []
        for i, term in zip(positions, terms):
            if (total := values[i]) is None:
                values[i], writable[i] = term, reuse and in_place and are_writable([term])
            elif writable[i] and type(term) is Tensor and term.layout is torch.strided:
                totals.append(total)
                addends.append(term)
            else:
                values[i] = total = add(total, term)
                writable[i] = in_place and is_ordinary(total)
        if totals and not torch.is_grad_enabled():
            add_each(totals, addends)
        else:  # One autograd node for all of them would make every sum require grad.
            for total, term in zip(totals, addends):
                total.add_(term)
