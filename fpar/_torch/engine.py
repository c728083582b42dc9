"""Run the autograd engine directly, and ask it about the backward pass in progress."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, _engine_run_backward
from torch.overrides import has_torch_function

from fpar._torch import transforms
from fpar._torch.graph import FparLink, has_grad_hooks

# Whether the backward pass in progress retains its graph.
keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
# Whether the backward pass in progress is going to run a given node.
will_run: Callable[[Node], bool] = torch._C._will_engine_execute_node


class NestableRule:
    """The base class of a rule for `link` that a nested backward pass may run."""


def only_reverse_mode() -> bool:
    """Return whether plain autograd is all that is active: no transform and no forward mode."""
    return not (transforms.depth() or transforms.in_legacy_vmap() or forward_ad._current_level >= 0)


def backward_into(leaves: Sequence[Tensor], loss: Tensor, scale: float) -> None:
    """Do what `(scale * loss).backward(inputs=leaves)` does.

    This skips torch's checks of the arguments, which run in Python and so hold the GIL.
    """
    if not (loss.requires_grad and leaves):
        return
    seed, inputs = torch.full_like(loss, scale), tuple(leaves)
    if has_torch_function((loss, *inputs)):
        torch.autograd.backward(loss, seed, inputs=inputs)
    else:
        run_engine((loss,), (seed,), inputs, retain=False, create=False, accumulate=True)


def gradients(
    outputs: tuple[Tensor, ...], cotangents: tuple[Tensor, ...], inputs: list[Tensor], retain: bool
) -> Sequence[Tensor | None]:
    """Do what `torch.autograd.grad` does, for cotangents that the engine has already checked."""
    create = torch.is_grad_enabled()
    if has_torch_function((*outputs, *inputs)):
        return torch.autograd.grad(outputs, inputs, cotangents, retain, create, allow_unused=True)
    return run_engine(outputs, cotangents, tuple(inputs), retain, create, accumulate=False)


def run_engine(
    outputs: tuple[Tensor, ...],
    cotangents: tuple[Tensor, ...],
    inputs: tuple[Tensor, ...],
    retain: bool,
    create: bool,
    accumulate: bool,
) -> Sequence[Tensor | None]:
    """Run a backward pass. With `accumulate`, the gradients go to `.grad` and are not returned."""
    # With keywords, a change in the engine's signature raises instead of mixing up the flags.
    return _engine_run_backward(
        outputs,
        cotangents,
        keep_graph=retain,
        create_graph=create,
        inputs=inputs,
        allow_unreachable=True,
        accumulate_grad=accumulate,
    )


def self_contained_graph(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Node]:
    """Return the nodes of the graph behind `outputs` if a nested backward pass can run them.

    The result is empty unless all of these hold:

    - The graph is connected, and it ends at `inputs` and nowhere else.
    - The inputs come straight from a `link` node, as they do after a broadcast or scatter.
    - The inputs have no hooks, because every lane's backward pass would call those.
    - All nodes are built-in ops or have a `NestableRule`. Any other function written in Python may
      not support a nested backward pass. Reentrant checkpoints and torch.compile's code do not.
    """
    ends = {tensor.grad_fn for tensor in inputs}
    if any(map(has_grad_hooks, inputs)) or any(type(n) is not FparLink._backward_cls for n in ends):
        return []
    owners: dict[Node, int] = {}  # For each node, the first output that reaches it.
    for i, output in enumerate(outputs):
        pending, connected = [output.grad_fn], i == 0
        while pending:
            if (node := pending.pop()) is None:  # The output is a leaf.
                return []
            if node in owners:
                connected = connected or owners[node] != i
            elif node not in ends:
                edges = node.next_functions
                if not (edges and _is_nestable(node)):
                    return []
                owners[node] = i
                pending += [edge[0] for edge in edges if edge[0] is not None]
        if not connected:
            return []
    return list(owners)


def _is_nestable(node: Node) -> bool:
    is_builtin = not isinstance(node, BackwardCFunction)
    return is_builtin or isinstance(getattr(node, "rule", None), NestableRule)


def schedule_after(first: Node | None, nodes: Iterable[Node]) -> None:
    """Make the engine run `first`, and every node that this thread creates later, before `nodes`.

    Among the nodes that are ready, the engine runs the one with the highest sequence number. Each
    thread numbers its nodes separately, so nodes from other threads have to be renumbered.
    """
    assert first is not None
    number = max(first._sequence_nr() - 1, 0)
    for node in nodes:
        node._set_sequence_nr(number)  # type: ignore[attr-defined]
