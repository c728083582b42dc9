"""Add nodes to the autograd graph of the innermost transform, and walk that graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch._C import _functorch as functorch
from torch.autograd.function import _SingleLevelFunction
from torch.autograd.graph import Node, get_gradient_edge

from fpar._torch.compiling import never_compiled

# A backward rule maps the gradients of a node's outputs to those of its inputs. None means zero.
BackwardRule = Callable[[Sequence[Tensor | None]], Sequence[Tensor | None]]

# The id of the backward pass that this thread is running, or -1 outside backward.
backward_id: Callable[[], int] = torch._C._current_graph_task_id


class _LinkContext(Protocol):
    rule: BackwardRule

    def set_materialize_grads(self, value: bool) -> None: ...


class FparLink(_SingleLevelFunction):
    """A node that connects tensors which already exist. Profiles show it under this name."""

    @staticmethod
    def forward(
        ctx: _LinkContext, backward: BackwardRule, outputs: Sequence[Tensor], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.rule = backward
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @never_compiled
    def backward(ctx: _LinkContext, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.rule(grads)


def link(
    backward: BackwardRule, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> list[Tensor]:
    """Return `outputs` as the results of a new autograd node that has these `inputs`.

    The node calls `backward` to turn the outputs' gradients into the inputs' gradients. Under
    torch.func, only the innermost transform records the node.
    """
    allowed = functorch.get_single_level_autograd_function_allowed()
    functorch.set_single_level_autograd_function_allowed(True)
    try:
        return list(FparLink.apply(backward, outputs, *inputs))  # type: ignore[attr-defined]
    finally:
        functorch.set_single_level_autograd_function_allowed(allowed)


def node_of(tensor: Tensor) -> Node:
    """Return the node that receives the gradient of `tensor`, which must require grad."""
    return tensor.grad_fn or get_gradient_edge(tensor).node


def nodes_behind(tensors: Iterable[Tensor]) -> Iterator[Node]:
    """Yield, once each, the nodes that a backward pass from these tensors could reach."""
    pending = [node_of(tensor) for tensor in tensors if tensor.requires_grad]
    seen: set[Node] = set()
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending += [edge[0] for edge in node.next_functions if edge[0] is not None]


def has_grad_hooks(tensor: Tensor) -> bool:
    """Return whether a hook or `retain_grad` would see this tensor's gradient."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks or tensor.retains_grad)


def has_node_hooks(node: Node) -> bool:
    """Return whether any Python hook or pre-hook is registered on the node.

    A node keeps each kind of hook in one dict, which can only be reached through the handle of a
    hook. So this registers one hook of each kind, and checks whether the dicts hold any others.
    """
    nothing = lambda *_: None
    with node.register_hook(nothing) as after, node.register_prehook(nothing) as before:
        return any(len(handle.hooks_dict_ref() or ()) != 1 for handle in (after, before))
