"""`functional_call` as the compiler sees it, when it traces a function that contains one."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn.utils import stateless

from fpar._torch.modules import intercept


def needs_no_replica(module: nn.Module, given: dict[str, Any], lane: Any) -> bool:
    """Whether lanes may share `module` itself: it has no hooks or statistics, and need not move."""
    if lane is None:
        return True
    if intercept.overrides.count:
        return False
    for part in module.modules():
        if part._forward_hooks or part._forward_pre_hooks:
            return False
        if part.training and any(b.dtype != torch.bool for b in part.buffers(recurse=False)):
            return False
    tensors = [*module.named_parameters(), *module.named_buffers()]
    return all(name in given or tensor.device == lane.device for name, tensor in tensors)


def call(
    module: nn.Module,
    given: dict[str, Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    tie_weights: bool,
    strict: bool,
    in_lane: bool,
) -> Any:
    """Trace the Module. If it writes its tensors in a lane, the compiler falls back to a shell."""
    with stateless._reparametrize_module(module, given, tie_weights, strict):
        if not in_lane:
            return module(*args, **kwargs)
        tensors = [*module.parameters(), *module.buffers()]  # noqa: F841 (`_nodes` reads it)
        from torch._dynamo.comptime import comptime

        comptime(_note_versions)
        result = module(*args, **kwargs)
        comptime(_break_if_written)
        return result


def _nodes(context: Any) -> set[Any]:
    """The graph's nodes for the Module's tensors. `context` is the compiler's, inside `call`.

    Plain attributes are looked up among the graph's inputs, because torch 2.11 cannot trace a loop
    over a Module's `__dict__`.
    """
    module = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().value
    attributes = {id(value) for part in module.modules() for value in vars(part).values()}
    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    return {proxy.node for proxy in context.get_local("tensors").as_proxy()} | {
        node
        for node in output.root_tracer.graph.find_nodes(op="placeholder")
        if node.meta["grapharg"].is_tensor and id(node.meta["grapharg"].example) in attributes
    }


def _version(node: Any) -> int:
    return node.meta["example_value"]._version


def _note_versions(context: Any) -> None:
    for node in _nodes(context):
        node.meta["fpar_version"] = _version(node)


def _break_if_written(context: Any) -> None:
    for node in _nodes(context):
        data = (n for n in node.users if getattr(n.target, "__name__", "") == "_get_data_attr")
        if _version(node) != node.meta.pop("fpar_version", 0) or any(map(_version, data)):
            context.graph_break("fpar gives each lane its own copy of a tensor that it writes")
