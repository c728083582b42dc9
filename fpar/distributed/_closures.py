"""Refuse the gradient of a tensor that reached the lanes without being an argument.

Lanes that are threads all add to it. In a job each process would get only its own lane's part, and
nothing says which tensor in another process is the same one.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fpar._torch.graph import node_of
from fpar._torch.transforms import untransformed


class Boundary:
    """The autograd nodes of what a lane was given, at every level of transform."""

    def __init__(self, caller: str) -> None:
        self._caller = caller
        self.given: list[Tensor] = []

    def guard(self, results: Iterable[Tensor]) -> None:
        """Make backward raise if it goes from `results` to a leaf by any other way."""
        if not (pending := list(_nodes(results))):
            return
        seen = {None, *_nodes(self.given)}
        ends = frozenset(seen)
        while pending:
            node = pending.pop()
            if node not in seen:
                seen.add(node)
                for position, (behind, _) in enumerate(node.next_functions):
                    if behind not in ends and hasattr(behind, "variable"):
                        node.register_hook(
                            functools.partial(self._refuse, self._caller, position, behind)
                        )
                    pending.append(behind)

    @staticmethod
    def _refuse(caller: str, position: int, leaf: Any, grads: Any, _: Any) -> None:
        # One that the lane made for a gradient of its own is by now known only to the graph.
        if grads[position] is not None and _references(leaf) > _unreferenced():
            raise RuntimeError(
                f"{caller}: backward reached a tensor of shape {tuple(leaf.variable.shape)} that "
                "fn took from a closure or a Module, and each process would get only its own part "
                "of the gradient. Pass it in params, or freeze it with requires_grad_(False)."
            )


def _nodes(tensors: Iterable[Tensor]) -> Iterator[Any]:
    for tensor in tensors:
        outer = None
        while tensor is not outer:
            if tensor.requires_grad:
                yield tensor.grad_fn or _accumulator(tensor)
            outer, tensor = tensor, torch.func.debug_unwrap(tensor, recurse=False)


def _accumulator(leaf: Tensor) -> Any:
    if torch.func.debug_unwrap(leaf, recurse=False) is not leaf:
        return node_of(leaf)
    with untransformed():
        return node_of(leaf)


def _references(accumulator: Any) -> int:
    return sys.getrefcount(accumulator.variable)


@functools.cache
def _unreferenced() -> int:
    with untransformed(), torch.enable_grad():
        node: Any = torch.empty(0, device="cpu", requires_grad=True).neg().grad_fn
        return _references(node.next_functions[0][0])
