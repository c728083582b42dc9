"""`functional_call` as the compiler sees it, when it traces a function that contains one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import stateless

from fpar._torch.modules import intercept


def needs_no_shell(module: nn.Module, given: dict[str, Any], lane: Any) -> bool:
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
        tensors = [*module.parameters(), *module.buffers()]
        for part in module.modules():
            tensors += [value for value in part.__dict__.values() if isinstance(value, Tensor)]
        result = module(*args, **kwargs)
        from torch._dynamo.comptime import comptime

        comptime(_break_if_written)
        return result


def _break_if_written(context: Any) -> None:
    """Runs in the compiler, on the stand-ins that it has traced `call` with."""
    proxies = context.get_local("tensors").as_proxy()
    for node in (proxy.node for proxy in proxies):
        data = [
            user for user in node.users if getattr(user.target, "__name__", "") == "_get_data_attr"
        ]
        if any(one.meta["example_value"]._version for one in (node, *data)):
            context.graph_break("fpar gives each lane its own copy of a tensor that it writes")
