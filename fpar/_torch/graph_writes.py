"""Find the inputs that a graph from Dynamo writes to."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, fx

_IN_PLACE = re.compile(r".*[^_]_|setitem|__(i\w+|setitem)__")
_STATISTICS, _AFFINE = ("running_mean", "running_var"), ("weight", "bias")
_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]


def example(node: fx.Node) -> object:
    """Return the fake value with which Dynamo traced the node."""
    return node.meta.get("example_value")


def written(inputs: Iterable[fx.Node], nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """Return those of the inputs whose memory one of the nodes writes to.

    This goes by the ops' names, because some writes leave the version counter as it is. Among them
    are writes through `.data`, those of batch norm, and the `_foreach` ops on fake tensors.
    """
    targets = [x for node in nodes for x in map(example, _targets(node)) if isinstance(x, Tensor)]
    return {
        node
        for node in inputs
        if isinstance(tensor := example(node), Tensor)
        and any(target is tensor or share_storage(target, tensor) for target in targets)
    }


def is_only_written(node: fx.Node) -> bool:
    """Return whether the node's value is used for nothing but its own update, as a counter's is."""
    return all(node in _targets(user) and (_is_norm(user) or not user.users) for user in node.users)


def share_storage(a: Tensor, b: Tensor) -> bool:
    return a.layout == b.layout == torch.strided and _is_alias_of(a, b)


def _targets(node: fx.Node) -> Iterator[fx.Node]:
    """Yield the arguments that the node writes to."""
    name = _name(node)
    found: list[object] = [node.kwargs.get("out")]
    if node.op.startswith("call") and _IN_PLACE.fullmatch(name) and name != "requires_grad_":
        found += node.args[:1]
    if _is_norm(node):
        found += _statistics(node)
    for each in found:
        parts = each if isinstance(each, (list, tuple)) else [each]
        yield from (part for part in parts if isinstance(part, fx.Node))


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def _is_norm(node: fx.Node) -> bool:
    return (
        node.op == "call_function" and re.search("(batch|instance)_norm", _name(node)) is not None
    )


def _statistics(node: fx.Node) -> list[object]:
    """Return the running statistics that a call of batch norm or instance norm updates."""
    is_functional = node.target in (F.batch_norm, F.instance_norm)
    names = [*_STATISTICS, *_AFFINE] if is_functional else [*_AFFINE, *_STATISTICS]
    given = dict(zip([*names, "training"], node.args[1:])) | node.kwargs
    updates = given.get("training", given.get("use_input_stats", node.target is F.instance_norm))
    return [given.get(name) for name in _STATISTICS] if updates else []
