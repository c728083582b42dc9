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

_ENTERS = "fpar.enters_lanes"


def mark(node: Any, enters: bool) -> None:
    """Say that a node takes whole values into the lanes, or else makes whole ones."""
    if node is not None:
        node.metadata[_ENTERS] = enters


class Boundary:
    """What a lane was given."""

    def __init__(self, caller: str) -> None:
        self._caller = caller
        self.given: list[Tensor] = []

    def guard(self, results: Iterable[Tensor]) -> None:
        """Make backward raise if it goes from `results` to a whole value by any other way."""
        if not (pending := list(_nodes(results))):
            return
        given = {None, *_nodes(self.given)}
        seen = set(given)
        while pending:
            node = pending.pop()
            if node in seen or node.metadata.get(_ENTERS):
                continue
            seen.add(node)
            for position, (behind, _) in enumerate(node.next_functions):
                if behind in given:
                    continue
                if hasattr(behind, "variable") or behind.metadata.get(_ENTERS) is False:
                    node.register_hook(functools.partial(_refuse, self._caller, position, behind))
                else:
                    pending.append(behind)


def _refuse(caller: str, position: int, behind: Any, grads: Any, _: Any) -> None:
    # A leaf that the lane made for a gradient of its own is by now known only to the graph.
    made_in_lane = hasattr(behind, "variable") and _references(behind) <= _unreferenced()
    if grads[position] is not None and not made_in_lane:
        raise RuntimeError(
            f"{caller}: backward reached a tensor of shape {tuple(grads[position].shape)} that fn "
            "took from a closure or a Module, and each process would get only its own part of "
            "the gradient. Pass it in params, or freeze it with requires_grad_(False)."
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
