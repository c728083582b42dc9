"""Take an embedding's gradient as the rows that it touched.

torch fills a whole table of zeros for each lookup, and another to add it to a tied weight's
gradient. Every lane would pay that in full, however few rows it has.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from fpar._torch.graph import backward_id, is_watched, node_of, nodes_behind
from fpar._torch.memory import is_ordinary

# Below this many elements, walking the graph may cost more than filling the table.
LARGE_TABLE = 1 << 20
_Lookup: Any = torch._C._functions.EmbeddingBackward0  # type: ignore[attr-defined]


class Rows(NamedTuple):
    """Part of the gradient of a table: `values[k]` belongs in row `indices[k]`."""

    table: int  # Its position among the inputs.
    indices: Tensor
    values: Tensor


def lookups_as_rows(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> AbstractContextManager[list[Rows]]:
    """In one backward from `outputs`, list the lookups' gradients instead of sending them on.

    A lookup is left alone wherever a hook could see the difference.
    """
    if max(map(Tensor.numel, inputs), default=0) < LARGE_TABLE:
        return contextlib.nullcontext([])
    return _diverted(outputs, inputs)


@contextlib.contextmanager
def _diverted(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Iterator[list[Rows]]:
    found: list[Rows] = []
    started: list[int] = []  # A hook may run another backward through the same nodes.

    def divert(node: Any, i: int, grads: Any) -> tuple[None] | None:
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


def _lookups(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[tuple[Any, int]]:
    """The nodes that read straight from a large input, each with that input's position."""
    tables = {get_gradient_edge(t)[:2]: i for i, t in enumerate(inputs) if _is_large_table(t)}
    nodes: Any = nodes_behind(outputs) if tables else ()
    return [
        (node, tables[node.next_functions[0]])
        for node in nodes
        if type(node) is _Lookup and node.next_functions[0] in tables and _is_plain(node)
    ]


def _is_large_table(tensor: Tensor) -> bool:
    large = tensor.numel() >= LARGE_TABLE and tensor.ndim == 2
    return large and is_ordinary(tensor) and not is_watched(tensor)


def _is_plain(node: Any) -> bool:
    return (
        not (node._saved_sparse or node._saved_scale_grad_by_freq)
        and node._raw_saved_indices.unpack_hook is None  # A checkpoint unpacks only once.
        and not (_has_hooks(node) or _has_hooks(node.next_functions[0][0]))
    )


def _has_hooks(node: Any) -> bool:
    """A node keeps its Python hooks of each kind in one dict, which a new handle gives away."""
    nothing = lambda *_: None
    with node.register_hook(nothing) as after, node.register_prehook(nothing) as before:
        return len(after.hooks_dict_ref()) + len(before.hooks_dict_ref()) > 2
