"""What the autograd engine is doing, and what it would do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import _engine_run_backward
from torch.overrides import has_torch_function

from fpar._torch import transforms
from fpar._torch.graph import FparLink, is_watched

keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
will_run: Callable[[Any], bool] = torch._C._will_engine_execute_node


def only_reverse_mode() -> bool:
    """Whether no transform and no forward mode is active."""
    return not (transforms.depth() or transforms.in_legacy_vmap() or forward_ad._current_level >= 0)


def backward_into(leaves: Sequence[Tensor], loss: Tensor, scale: float) -> None:
    """`(scale * loss).backward(inputs=leaves)` without the checks, which hold a lane's GIL."""
    if not (loss.requires_grad and leaves):
        return
    seed, inputs = torch.full_like(loss, scale), tuple(leaves)
    if has_torch_function((loss, *inputs)):
        torch.autograd.backward(loss, seed, inputs=inputs)
    else:
        _engine_run_backward(
            (loss,), (seed,), False, False, inputs, allow_unreachable=True, accumulate_grad=True
        )


def gradients(
    outputs: tuple[Tensor, ...], cotangents: tuple[Tensor, ...], inputs: list[Tensor], retain: bool
) -> Sequence[Tensor | None]:
    """`torch.autograd.grad` for cotangents that the engine has checked already."""
    create = torch.is_grad_enabled()
    if has_torch_function((*outputs, *inputs)):
        return torch.autograd.grad(outputs, inputs, cotangents, retain, create, allow_unused=True)
    return _engine_run_backward(
        outputs, cotangents, retain, create, tuple(inputs), True, accumulate_grad=False
    )


def self_contained_graph(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Any]:
    """The nodes behind `outputs`, if they are one piece of built-in ops that ends at `inputs`.

    The inputs must be as a move left them, with no hooks: every lane's backward would call those.
    Functions written in Python may not bear a nested backward, as a reentrant checkpoint and
    compiled code do not.
    """
    ends = {tensor.grad_fn for tensor in inputs}
    if any(map(is_watched, inputs)) or any(type(n) is not FparLink._backward_cls for n in ends):
        return []
    owners: dict[Any, int] = {}  # The first output that reaches each node.
    for i, output in enumerate(outputs):
        pending, joined = [output.grad_fn], i == 0
        while pending:
            if (node := pending.pop()) in owners:
                joined = joined or owners[node] != i
            elif node not in ends:
                edges = () if node is None else node.next_functions
                if not edges or isinstance(node, BackwardCFunction):
                    return []
                owners[node] = i
                pending += [edge[0] for edge in edges if edge[0] is not None]
        if not joined:
            return []
    return list(owners)


def schedule_after(first: Any, nodes: Iterable[Any]) -> None:
    """Make the engine prefer `first`, and all that this thread adds to the graph, to `nodes`.

    It runs the newest node that is ready, but each thread counts its nodes by itself.
    """
    number = max(first._sequence_nr() - 1, 0)
    for node in nodes:
        node._set_sequence_nr(number)
