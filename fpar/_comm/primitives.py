"""The primitives that every collective is made of, and their derivative rules.

Each is linear, so its only rule is its transpose:

| Primitive       | Transpose                                      |
|-----------------|------------------------------------------------|
| `AllReduce`     | `AllReduce`                                    |
| `AllGather`     | `ReduceScatter`                                |
| `ReduceScatter` | `AllGather`                                    |
| `AllToAll`      | `AllToAll`, with senders and receivers swapped |

How the values travel is up to the back end, which supplies an `Engine`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from fpar._comm.signature import Signature
from fpar._torch.linear import Columns, Gradients, Linear, apply

# What kind of gradient a leaf has. The values between these are for sparse gradients, and give the
# number of sparse dimensions plus one. The largest over all lanes is the kind of their sum.
_NONE, DENSE = 0, 99


class Engine(ABC):
    """What a back end does for a primitive in one lane."""

    shared_transforms = 0  # How many of the outermost transforms `execute` deals with itself.

    @abstractmethod
    def execute(self, op: Collective, columns: Columns) -> Columns:
        """Carry out the op together with the other lanes, and `track` it if any needs that."""

    @abstractmethod
    def link(
        self,
        op: Collective,
        transpose: Callable[[Gradients], Gradients],
        inputs: Columns,
        outputs: Columns,
    ) -> Columns:
        """Add the op's node to the autograd graph, so that every lane's backward reaches it."""

    @abstractmethod
    def maximum(self, signature: Signature, values: Sequence[int]) -> list[int]:
        """The largest of all lanes' small integers, position by position."""

    def gradient_kinds(self, signature: Signature, kinds: Sequence[int]) -> Sequence[int]:
        """`maximum`, for values of which `DENSE` is the largest possible."""
        return self.maximum(signature, kinds)


class GradientSpec(NamedTuple):
    """Enough about a tensor to make a gradient of zeros for it."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> GradientSpec:
        return cls(tensor.shape, tensor.dtype, tensor.device)

    def zeros(self, kind: int) -> Tensor:
        if kind == DENSE:
            return torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        indices = torch.empty(kind - 1, 0, dtype=torch.long, device=self.device)
        values = torch.empty(0, *self.shape[kind - 1 :], dtype=self.dtype, device=self.device)
        return torch.sparse_coo_tensor(indices, values, self.shape, check_invariants=False)


class Collective(Linear):
    """A linear operation that all lanes apply together.

    Args:
        signature: What every lane must agree on.
        label: What tells this op's backward from that of a like op in the same call.
    """

    def __init__(self, engine: Engine, signature: Signature, label: str = "") -> None:
        self.engine, self.signature, self.label = engine, signature, label
        self.depth = engine.shared_transforms

    @abstractmethod
    def transposed(self, signature: Signature) -> Collective | None:
        """The op that is this one's backward, or None if that is zero."""

    def maximum(self, signature: Signature, values: Sequence[int]) -> Sequence[int]:
        return self.engine.maximum(signature, values)

    def gradient_kinds(self, kinds: Sequence[int]) -> Sequence[int]:
        return self.engine.gradient_kinds(self.signature, kinds)

    def agree(self, transform: str, flags: list[bool]) -> list[bool]:
        signature = self.signature.renamed(f"{self.signature.action} under {transform}")
        return list(map(bool, self.maximum(signature, flags)))

    def raw_tangents(self, columns: Columns) -> list[bool]:
        return []  # A tangent may exist in only some lanes, so the engine looks for them.

    def plain(self, columns: Columns) -> Columns:
        return self.engine.execute(self, columns)

    def record(self, inputs: Columns, outputs: Columns) -> Columns:
        devices = [[tensor.device for tensor in column] for column in inputs]
        specs = [list(map(GradientSpec.of, column)) for column in outputs]
        signature = self.signature.renamed(f"the backward of {self.signature.action}{self.label}")

        def transpose(grads: Gradients) -> Gradients:
            if (op := self.transposed(signature)) is None:
                return [[None] * len(column) for column in devices]
            return [
                [grad if grad is None else grad.to(device) for grad, device in zip(*pair)]
                for pair in zip(op.apply_to_gradients(grads, specs, len(devices)), devices)
            ]

        return self.engine.link(self, transpose, inputs, outputs)

    def apply_to_gradients(
        self, grads: Gradients, specs: list[list[GradientSpec]], count: int
    ) -> Gradients:
        """Apply the op to gradients that may be None, and return its `count` columns.

        A missing gradient counts as zeros. But a leaf that has no gradient in any lane stays None,
        because zeros could turn into NaN further back.
        """
        kinds = self.gradient_kinds([max(map(_kind, leaf)) for leaf in zip(*grads)])
        filled = [
            [
                spec.zeros(kind) if grad is None else grad
                for grad, spec, kind in compress(zip(*column, kinds), kinds)
            ]
            for column in zip(grads, specs)
        ]
        results = map(iter, apply(self, filled) if any(kinds) else [[]] * count)
        return [[next(column) if kind else None for kind in kinds] for column in results]


class AllReduce(Collective):
    """From one column to its sum over lanes, with the same bits in each."""

    def transposed(self, signature: Signature) -> Collective:
        return AllReduce(self.engine, signature)


class AllGather(Collective):
    """From one column to every lane's column."""

    def transposed(self, signature: Signature) -> Collective:
        return ReduceScatter(self.engine, signature)


class ReduceScatter(Collective):
    """From a column for each lane to one column: lane j gets the sum of every lane's column j."""

    def transposed(self, signature: Signature) -> Collective:
        return AllGather(self.engine, signature)


class AllToAll(Collective):
    """Column k goes to lane `receivers[k]`, and one column comes from each of `senders`."""

    def __init__(
        self,
        engine: Engine,
        signature: Signature,
        label: str,
        receivers: Sequence[int],
        senders: Sequence[int],
    ) -> None:
        super().__init__(engine, signature, label)
        self.receivers, self.senders = receivers, senders

    def transposed(self, signature: Signature) -> Collective:
        return AllToAll(self.engine, signature, "", self.senders, self.receivers)


def _kind(grad: Tensor | None) -> int:
    return _NONE if grad is None else grad.sparse_dim() + 1 if grad.is_sparse else DENSE
