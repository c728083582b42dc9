"""Keep a large embedding's gradient as rows in a compiled loss, as `lookups.py` does eagerly.

The graph computes the gradient of the rows that were looked up, instead of that of the whole table.
The lookup is then repeated outside the graph, only to give that gradient a path to the table.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, fx

from fpar._torch.graph_writes import example
from fpar._torch.lookups import LARGE_TABLE


class Lookup(NamedTuple):
    """A lookup that has been cut off from its table.

    Attributes:
        rows: Its result, which is now a leaf of autograd.
        indices: A copy of its indices.
        table: The position of its table among the graph's inputs.
        repeat: Makes the same lookup eagerly, given the indices and the table.
    """

    rows: fx.Node
    indices: fx.Node
    table: int
    repeat: Callable[[Tensor, Tensor], Tensor]


def detach_lookups(graph: fx.Graph, tables: dict[fx.Node, int]) -> Iterator[Lookup]:
    """Change each lookup in a large one of `tables`, which maps inputs to their positions."""
    for node in graph.find_nodes(op="call_function", target=F.embedding):
        if _is_large_lookup(node, tables):
            indices, table = node.all_input_nodes
            with graph.inserting_before(node.next):
                detached = graph.call_method("detach", (node,))
                rows = graph.call_method("requires_grad_", (detached,))
                result = graph.call_method("clone", (rows,))  # The graph may write to the result.
                indices = graph.call_method("clone", (indices,))
            node.replace_all_uses_with(result)
            detached.args = (node,)
            yield Lookup(rows, indices, tables[table], _with_options(node.args[2:], node.kwargs))


def _is_large_lookup(node: fx.Node, tables: dict[fx.Node, int]) -> bool:
    inputs = node.all_input_nodes
    if len(inputs) != 2 or inputs != list(node.args[:2]) or inputs[1] not in tables:
        return False
    result, table = example(node), example(inputs[1])
    assert isinstance(result, Tensor) and isinstance(table, Tensor)
    return result.requires_grad and table.is_cpu and table.numel() >= LARGE_TABLE


def _with_options(args: Sequence[object], kwargs: dict[str, object]) -> Callable[..., Tensor]:
    embedding: Callable[..., Tensor] = F.embedding
    return lambda indices, table: embedding(indices, table, *args, **kwargs)
