"""The version of `functional_call` that torch.compile traces, in a function that calls it.

The compiler turns the given tensors into inputs of its graph and never changes the Module, so it
does not need a replica. In a lane, that is safe only if the Module writes to none of its tensors.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import fx, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils import stateless
from torch.utils._pytree import tree_leaves

from fpar._torch.graph_writes import written
from fpar._torch.here import RunningLane, here
from fpar._torch.modules import intercept, traced_changes

if TYPE_CHECKING:  # Importing the compiler takes seconds.
    from torch._dynamo.comptime import ComptimeContext


def needs_no_replica(module: nn.Module, given: dict[str, Any], lane: RunningLane | None) -> bool:
    """Return whether lanes may share `module` itself.

    They may if it has no forward hooks, updates no statistics, and has no tensor to be moved. Other
    writes are found as it is traced.
    """
    if lane is None:
        return True
    if intercept.overrides.count:
        return False
    for part in module.modules():
        if part._forward_hooks or part._forward_pre_hooks:
            return False
        if isinstance(part, _NormBase) and part.training and part.track_running_stats:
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
    """Trace the Module. If it writes its tensors in a lane, a graph break leads to a replica."""
    if not in_lane:
        with stateless._reparametrize_module(module, given, tie_weights, strict):
            return module(*args, **kwargs)
    from torch._dynamo.comptime import comptime

    comptime(traced_changes.before_swap)
    with stateless._reparametrize_module(module, given, tie_weights, strict):
        tensors = [*module.parameters(), *module.buffers()]  # noqa: F841 (`_nodes` reads it)
        comptime(_note_versions)
        comptime(traced_changes.before_forward)
        result = module(*args, **kwargs)
        comptime(_break_if_written)
        comptime(traced_changes.after_forward)
    comptime(traced_changes.after_restoring)
    return result


def _nodes(context: ComptimeContext) -> set[fx.Node]:
    """Return the graph's nodes for the Module's tensors, while the compiler is tracing `call`.

    Those in plain attributes and containers are looked up among the graph's inputs, because torch
    2.11 cannot trace a loop over a Module's `__dict__`. Under `compile=True` every input counts,
    such as a `.grad`. Under the user's own `torch.compile` that could break a `fullgraph` function.
    """
    module: Any = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker()
    proxies: Any = context.get_local("tensors").as_proxy()
    held = set(map(id, tree_leaves([vars(part) for part in module.value.modules()])))
    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    return {proxy.node for proxy in proxies} | {
        node
        for node in output.root_tracer.graph.find_nodes(op="placeholder")
        if node.meta["grapharg"].is_tensor
        and (here.capturing or id(node.meta["grapharg"].example) in held)
    }


def _version(node: fx.Node) -> int:
    return node.meta["example_value"]._version


def _note_versions(context: ComptimeContext) -> None:
    for node in _nodes(context):
        node.meta["fpar_version"] = _version(node), len(context.graph().nodes)


def _break_if_written(context: ComptimeContext) -> None:
    before = {node: node.meta.pop("fpar_version", (0, 0)) for node in _nodes(context)}
    start = max((count for _, count in before.values()), default=0)
    changed = any(_version(node) != version for node, (version, _) in before.items())
    if changed or written(before, list(context.graph().nodes)[start:]):
        context.graph_break("fpar gives each lane its own copy of a tensor that it writes")
