"""Collect an embedding's gradient as the rows that were looked up, instead of as a whole table.

torch fills a table-sized tensor of zeros for each lookup, and another one to add the result to a
tied weight's gradient. Every lane would pay that cost in full, however few rows it has.

This is only an optimisation. If torch's node for a lookup is not as this module expects, torch
computes the gradient in its usual way.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from fpar._torch.graph import backward_id, has_grad_hooks, has_node_hooks, node_of, nodes_behind
from fpar._torch.memory import is_ordinary

# Below this many elements, walking the graph may cost more than filling the table.
LARGE_TABLE = 1 << 20


class _LookupNode(Node):
    """The attributes of torch's `EmbeddingBackward0` that this module reads."""

    _saved_indices: Tensor
    _raw_saved_indices: torch._C._autograd.SavedTensor
    _saved_padding_idx: int
    _saved_scale_grad_by_freq: bool
    _saved_sparse: bool


class Rows(NamedTuple):
    """Part of the gradient of a table: `values[k]` belongs in row `indices[k]`."""

    table: int  # The table's position among the inputs.
    indices: Tensor
    values: Tensor


def lookups_as_rows(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> AbstractContextManager[list[Rows]]:
    """Return a context for one backward pass from `outputs`, which gives a list of `Rows`.

    The pass appends the gradient of each lookup in a large input to that list. It leaves that part
    out of the input's gradient, so the caller has to add it. A lookup is left to torch wherever a
    hook could see the difference.
    """
    if max(map(Tensor.numel, inputs), default=0) < LARGE_TABLE:
        return contextlib.nullcontext([])
    return _diverted(outputs, inputs)


@contextlib.contextmanager
def _diverted(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Iterator[list[Rows]]:
    found: list[Rows] = []
    # The ids of the backward passes that have started. Only the first is ours, because a hook may
    # run another one through the same nodes.
    started: list[int] = []

    def divert(node: _LookupNode, i: int, grads: tuple[Tensor | None]) -> tuple[None] | None:
        (grad,), indices = grads, node._saved_indices
        if started[:1] != [backward_id()] or grad is None or indices.numel() >= len(inputs[i]):
            return None
        if not (is_ordinary(grad) and is_ordinary(indices)):
            return None
        indices, values = indices.flatten(), grad.reshape(-1, grad.shape[-1])
        if 0 <= (padding := node._saved_padding_idx) < len(inputs[i]):
            values, indices = values[indices != padding], indices[indices != padding]
        found.append(Rows(i, indices, values))
        return (None,)

    with contextlib.ExitStack() as hooks:
        if lookups := _lookups(outputs, inputs):
            for root in map(node_of, outputs):
                hooks.enter_context(root.register_prehook(lambda _: started.append(backward_id())))
        for node, i in lookups:
            hooks.enter_context(node.register_prehook(partial(divert, node, i)))
        yield found


def _lookups(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[tuple[_LookupNode, int]]:
    """Return the lookups that read directly from a large input, each with the input's position."""
    tables: dict[tuple[Node | None, int], int] = {
        get_gradient_edge(t)[:2]: i for i, t in enumerate(inputs) if _is_large_table(t)
    }
    nodes = nodes_behind(outputs) if tables else ()
    return [
        (node, tables[node.next_functions[0]])
        for node in nodes
        if _is_lookup(node) and node.next_functions[0] in tables and _is_plain(node)
    ]


def _is_large_table(tensor: Tensor) -> bool:
    large = tensor.numel() >= LARGE_TABLE and tensor.ndim == 2
    return large and is_ordinary(tensor) and not has_grad_hooks(tensor)


def _is_lookup(node: Node) -> TypeGuard[_LookupNode]:
    kind = type(node)
    return kind.__name__ == "EmbeddingBackward0" and all(
        hasattr(kind, name) for name in _LookupNode.__annotations__
    )


def _is_plain(node: _LookupNode) -> bool:
    """Return whether the lookup has no special options, and no hook depends on its gradient."""
    table_node = node.next_functions[0][0]
    return (
        not (node._saved_sparse or node._saved_scale_grad_by_freq)
        # We read the saved indices, but a checkpoint lets each saved tensor be unpacked only once.
        and getattr(node._raw_saved_indices, "unpack_hook", "unknown") is None
        and table_node is not None
        and not (has_node_hooks(node) or has_node_hooks(table_node))
    )
