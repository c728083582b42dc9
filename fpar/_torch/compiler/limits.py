"""Recognise the graphs that could give a wrong answer in a lane if they were compiled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fpar._torch import transforms
from fpar._torch.compiler.tracing import rewrites_a_container
from fpar._torch.copy_on_write import plain_classes
from fpar._torch.graph import node_of, nodes_behind
from fpar._torch.graph_writes import example, is_only_written, share_storage, written

CHECKPOINT = "tag_activation_checkpoint"  # The op that stands for `checkpoint` in a graph.


class Unsupported(Exception):
    """The graph has to run eagerly."""


def written_positions(graph: fx.GraphModule) -> list[int]:
    """Return the positions of the inputs that the graph writes to."""
    inputs = [node for node in graph.graph.nodes if node.op == "placeholder"]
    found = written(inputs, graph.graph.nodes)
    # A fake tensor's version may start at 1, so only a second run shows which of them advance.
    fakes = {node: x for node in inputs if isinstance(x := example(node), Tensor)}
    before = transforms.versions(list(fakes.values()))
    if any(before):
        first: Any = next(iter(fakes.values()))
        with first.fake_mode, torch.set_grad_enabled(torch.is_grad_enabled()):
            graph(*map(example, inputs))
        after = transforms.versions(list(fakes.values()))
        found |= {node for node, old, new in zip(fakes, before, after) if old != new}
    return [i for i, node in enumerate(inputs) if node in found]


def check_effects(graph: fx.GraphModule, written_inputs: Sequence[Tensor]) -> None:
    """Raise if the graph changes something that lanes share, or that autograd follows."""
    for tensor in written_inputs:
        if type(tensor) in plain_classes:
            raise Unsupported("compiled code would write to a shared weight without copying it")
        if tensor.requires_grad:
            raise Unsupported("the write would be missing from the tensor's history")
        if tensor.ndim == 0 and tensor.dtype == torch.float64:
            raise Unsupported("the compiler takes the tensor for a Python number, and drops writes")
    if rewrites_a_container():
        raise Unsupported("lanes would overwrite each other's items")
    if "_enter_dual_level" in _ops(graph):
        raise Unsupported("lanes have to share the one level of forward mode")


def check_derivatives(graph: fx.GraphModule, changed: list[int]) -> None:
    """Raise unless `CompiledGraph` can give every derivative of the graph's outputs."""
    if "autograd_function_apply" in _ops(graph):
        raise Unsupported("Dynamo's copy of an autograd.Function has no second derivative")
    inputs, end = graph.graph.find_nodes(op="placeholder"), graph.graph.output_node()
    outputs = _tracked(end.all_input_nodes)
    if outputs and not all(is_only_written(inputs[i]) for i in changed):
        raise Unsupported("backward could recompute a value from the input after the write")
    for i, output in enumerate(outputs):
        others = outputs[:i] + outputs[i + 1 :]
        if any(share_storage(output, other) for other in others + _tracked(inputs)):
            raise Unsupported("a write to an output would be missing from its alias's history")
    behind = {edge[0] for node in nodes_behind(outputs) for edge in node.next_functions}
    if any(node_of(output) in behind for output in outputs):
        raise Unsupported("autograd would not see that one output depends on another")


def _tracked(nodes: Sequence[fx.Node]) -> list[Tensor]:
    return [x for x in map(example, nodes) if isinstance(x, Tensor) and x.requires_grad]


def has_checkpoint(graph: fx.GraphModule) -> bool:
    return CHECKPOINT in _ops(graph)


def _ops(graph: torch.nn.Module) -> Iterator[str]:
    """Yield the name of each function that the graph and its subgraphs call."""
    for part in graph.modules():
        if isinstance(part, fx.GraphModule):
            yield from (getattr(node.target, "__name__", "") for node in part.graph.nodes)
