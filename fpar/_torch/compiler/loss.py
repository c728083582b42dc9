"""Compile a loss and its gradients as one graph.

In a training step it is known before forward that backward will follow, from the loss alone, and
with which scale. So if Dynamo captures the whole loss in one graph, that graph can compute the
gradients too. The lane then needs the GIL only before and after it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fpar._torch.compiler import inductor
from fpar._torch.compiler.embeddings import detach_lookups
from fpar._torch.context import autocast_off
from fpar._torch.graph import link
from fpar._torch.graph_writes import example
from fpar._torch.here import here


def call_loss(fn: Callable[..., Any], args: tuple[Any, ...], scale: Tensor) -> Any:
    """Return `fn(*args)`, which is a loss or a pair `(loss, aux)`. Dynamo starts in this frame.

    The only backward that may follow is that of `scale * loss`, into the lane's leaves.
    """
    result = fn(*args)
    is_pair = isinstance(result, tuple) and len(result) == 2
    loss = result[0] if is_pair else result
    if not (isinstance(loss, Tensor) and loss.ndim == 0 and loss.is_floating_point()):
        return result
    loss = _mark(loss, scale)
    return (loss, result[1]) if is_pair else loss


@torch.compiler.allow_in_graph
def _mark(loss: Tensor, scale: Tensor) -> Tensor:
    """Show `find_mark` where these tensors are in a graph."""
    return loss.view_as(loss)


def scale_tensor(scale: float) -> Tensor:
    """Return the scale as a tensor, on whose value Dynamo does not specialise."""
    assert here.lane is not None
    if (device := here.lane.device).type == "cpu":
        return _scale_on_cpu(scale)
    # A copy from the CPU would wait for the card, and a cached tensor could be on another stream.
    dtype = torch.float32 if device.type == "mps" else torch.float64
    return torch.full((1,), scale, dtype=dtype, device=device)


@functools.lru_cache(maxsize=64)
def _scale_on_cpu(scale: float) -> Tensor:
    return torch.full((1,), scale, dtype=torch.float64, device="cpu")


def find_mark(graph: fx.GraphModule) -> fx.Node | None:
    """Return the node at which `call_loss` marked the loss, if this graph has it."""
    return next(iter(graph.graph.find_nodes(op="call_function", target=_mark)), None)


def gradients(loss: Tensor, scale: Tensor, *leaves: Tensor) -> Sequence[Tensor | None]:
    """Return the gradients of `scale * loss`. The compiler traces this as a part of the graph."""
    if not (loss.requires_grad and leaves):
        return [None] * len(leaves)
    with autocast_off():
        return torch.autograd.grad(loss, leaves, scale[0].to(loss), allow_unused=True)


class LossGraph:
    """Compiled code for a graph that holds a whole loss. Only the loss is differentiable."""

    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Any], mark: fx.Node) -> None:
        assert here.lane is not None
        *nodes, end = graph.graph.nodes
        placeholders = [node for node in nodes if node.op == "placeholder"]
        # The leaves are the tensors in `params`, so later calls have theirs at the same positions.
        tracked = [i for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad]
        self._leaves = [i for i in tracked if id(inputs[i]) in here.lane.leaf_sources]
        # A loss that gets its weights from a closure must be seen to depend on them.
        self._others = [i for i in tracked if id(inputs[i]) not in here.lane.leaf_sources]
        positions = {placeholders[i]: i for i in self._leaves}
        self._lookups = list(detach_lookups(graph.graph, positions))
        loss = mark.all_input_nodes[0]
        leaves = [*positions, *(lookup.rows for lookup in self._lookups)]
        outputs: Any = end.args[0]
        self._loss, self._count = outputs.index(mark), len(outputs)
        with graph.graph.inserting_before(end):
            add = graph.graph.call_function
            grads = add(gradients, (*mark.args, *leaves))
            detach = lambda node: graph.graph.call_method("detach", (node,))
            is_tensor = lambda node: isinstance(example(node), Tensor)
            results = [detach(node) if is_tensor(node) else node for node in outputs]
            results += [lookup.indices for lookup in self._lookups]
            results += [add(operator.getitem, (grads, i)) for i in range(len(leaves))]
        end.args = (tuple(results),)
        mark.replace_all_uses_with(loss)
        graph.graph.erase_node(mark)
        graph.recompile()
        self._code = inductor.generate(graph, inputs)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        results = list(self._code(*inputs))
        outputs, grads = results[: self._count], results[self._count + len(self._lookups) :]
        sources = [inputs[i] for i in self._leaves]
        for lookup, indices in zip(self._lookups, results[self._count :]):
            sources.append(lookup.repeat(indices, inputs[lookup.table]))
        sources += [inputs[i] for i in self._others]
        grads += [None] * len(self._others)

        def backward(cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
            if cotangents[0] is None:  # A loss of weight 0 adds nothing, even if it is NaN.
                return [None] * len(sources)
            # Autograd copies a gradient into `.grad` unless it has the only reference to it.
            taken, grads[:] = grads[:], []
            return taken

        (outputs[self._loss],) = link(backward, sources, [outputs[self._loss]])
        return outputs
