"""Add nodes to the autograd graph of the innermost transform, and walk that graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch as functorch
from torch.autograd.function import _SingleLevelFunction
from torch.autograd.graph import Node, get_gradient_edge

backward_id: Callable[[], int] = torch._C._current_graph_task_id


class FparLink(_SingleLevelFunction):
    """A node between tensors that exist already. The profiler shows its name."""

    @staticmethod
    def forward(ctx: Any, backward: Any, outputs: Any, *inputs: Tensor) -> Any:
        ctx.rule = backward
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, None, *ctx.rule(grads)


def link(
    backward: Callable[[Sequence[Any]], Sequence[Any]],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> list[Tensor]:
    """`outputs` as the results of a node whose `backward` maps their gradients to the inputs'."""
    allowed = functorch.get_single_level_autograd_function_allowed()
    functorch.set_single_level_autograd_function_allowed(True)
    try:
        return list(FparLink.apply(backward, outputs, *inputs))  # type: ignore[attr-defined]
    finally:
        functorch.set_single_level_autograd_function_allowed(allowed)


def node_of(tensor: Tensor) -> Node:
    """The node that takes the gradient of a tensor which requires one."""
    return tensor.grad_fn or get_gradient_edge(tensor).node


def nodes_behind(tensors: Iterable[Tensor]) -> Iterator[Node]:
    """Every node that backward from these tensors could reach, each once."""
    pending: list[Any] = [node_of(tensor) for tensor in tensors if tensor.requires_grad]
    seen = {None}
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending += [edge[0] for edge in node.next_functions]


def is_watched(tensor: Tensor) -> bool:
    """Whether a hook or `retain_grad` would see this tensor's gradient."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks or tensor.retains_grad)
