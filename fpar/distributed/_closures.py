"""Raise in backward if it reaches a tensor that the lanes used without it being an argument.

Such a tensor comes from a closure or a Module. When the lanes are threads, they all add to its
gradient, so the result is right. In a job, each process would get only its own lane's part. The
parts cannot be summed, because nothing identifies the same tensor in another process.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

from fpar._torch.graph import node_of
from fpar._torch.transforms import untransformed

_ENTERS = "fpar.enters_lanes"


def mark_boundary(node: Node | None, enters: bool) -> None:
    """Mark an autograd node as one at which values enter the lanes, or else leave them.

    A node with `enters` takes global values into the lanes. Any other marked node produces global
    values from the lanes' values.
    """
    if node is not None:
        _metadata(node)[_ENTERS] = enters


class Boundary:
    """The tensors that a lane was given, through which its gradients are allowed to leave."""

    def __init__(self, caller: str) -> None:
        self._caller = caller
        self.given: list[Tensor] = []

    def guard(self, results: Iterable[Tensor]) -> None:
        """Make backward raise if it goes from `results` to a global value that was not given."""
        if not (pending := list(_nodes(results))):
            return
        given = set(_nodes(self.given))
        seen = set(given)
        while pending:
            node = pending.pop()
            if node in seen or _metadata(node).get(_ENTERS):
                continue
            seen.add(node)
            for position, (next_node, _) in enumerate(node.next_functions):
                if next_node is None or next_node in given:
                    continue
                if hasattr(next_node, "variable") or _metadata(next_node).get(_ENTERS) is False:
                    node.register_hook(
                        functools.partial(_raise_if_captured, self._caller, position, next_node)
                    )
                else:
                    pending.append(next_node)


def _raise_if_captured(
    caller: str, position: int, next_node: Node, grads: Sequence[Tensor | None], _: object
) -> None:
    """The backward hook that raises if a gradient is about to pass to `next_node`."""
    # A lane may create a leaf in order to take a gradient of its own. That is allowed. Such a leaf
    # can be recognised because by now only the graph refers to it.
    made_in_lane = (
        hasattr(next_node, "variable") and _variable_refcount(next_node) <= _baseline_refcount()
    )
    if (grad := grads[position]) is not None and not made_in_lane:
        raise RuntimeError(
            f"{caller}: backward reached a tensor of shape {tuple(grad.shape)} that fn "
            "took from a closure or a Module, and each process would get only its own part of "
            "the gradient. Pass it in params, or freeze it with requires_grad_(False)."
        )


def _metadata(node: Node) -> dict[str, object]:
    """Return the node's `metadata`, which torch's annotations wrongly declare as a method."""
    return cast("dict[str, object]", node.metadata)


def _nodes(tensors: Iterable[Tensor]) -> Iterator[Node]:
    """Yield the tensors' autograd nodes, at every level of `torch.func` transforms."""
    for tensor in tensors:
        outer = None
        while tensor is not outer:
            if tensor.requires_grad:
                yield tensor.grad_fn or _accumulator(tensor)
            outer, tensor = tensor, torch.func.debug_unwrap(tensor, recurse=False)


def _accumulator(leaf: Tensor) -> Node:
    """Return the node that accumulates a leaf's gradient."""
    if torch.func.debug_unwrap(leaf, recurse=False) is not leaf:
        return node_of(leaf)
    with untransformed():
        return node_of(leaf)


def _variable_refcount(accumulator: Any) -> int:
    return sys.getrefcount(accumulator.variable)


@functools.cache
def _baseline_refcount() -> int:
    """Return the `_variable_refcount` of a leaf to which only the graph refers."""
    with untransformed(), torch.enable_grad():
        node: Any = torch.empty(0, device="cpu", requires_grad=True).neg().grad_fn
        return _variable_refcount(node.next_functions[0][0])
