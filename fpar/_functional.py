"""Turn a Module into a function of its parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from fpar._torch.modules import call_on_replica


def functional(
    module: nn.Module, method: str | Callable[..., Any] = "forward"
) -> Callable[..., Any]:
    """Return `f(params, *args, **kwargs)`, which runs `module` with `params` in place of its own.

    >>> f = fpar.functional(torch.nn.Linear(2, 1, bias=False))
    >>> f({"weight": torch.tensor([[1.0, 2.0]])}, torch.ones(2))
    tensor([3.])

    Use it to pass a Module to a function such as `data_parallel`. `params` is a dict of tensors,
    with the names that `named_parameters()` and `named_buffers()` give them. It may also be a
    sequence of such dicts. Any tensor that it leaves out is taken from `module`.

    This is like `torch.func.functional_call`, but it can run any method. It also never swaps
    tensors into `module`, so threads may share the Module.

    To change the Module for one call, pass a function as `method`. That function gets a private
    replica of the Module:

    >>> dropout = torch.nn.Dropout()
    >>> fpar.functional(dropout, lambda m, x: m.eval()(x))({}, torch.ones(2)), dropout.training
    (tensor([1., 1.]), True)

    Attributes that your function assigns change only the replica. Attributes that `forward`
    assigns reach `module` as usual, and so does any in-place write to a tensor.

    Args:
        module: The Module. It is read at each call, so a later `eval()` or new layer takes effect.
        method: The name of the method to run, such as `"generate"`. The default, `"forward"`, also
            runs the hooks. It may instead be a function, which is called as
            `method(replica, *args, **kwargs)`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"functional: module must be an nn.Module, not {type(module).__name__}.")
    if isinstance(method, str):
        if not callable(getattr(module, method, None)):
            raise ValueError(f"functional: {type(module).__name__} has no method {method!r}.")
    elif not callable(method) or getattr(method, "__self__", None) is module:
        raise TypeError(
            "functional: method must be a name such as 'forward', or a function whose first "
            f"argument is the Module, not {method!r:.60}."
        )

    def call(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = params if isinstance(params, dict) else _merge(params)
        return call_on_replica(module, given, method, args, kwargs)

    return call


def _merge(params: object) -> dict[str, Any]:
    groups = params if isinstance(params, Sequence) else [params]
    merged: dict[str, Any] = {}
    for group in groups:
        if not isinstance(group, Mapping):
            raise TypeError(
                "functional: params comes first, and must be a dict of tensors by name or a "
                f"sequence of such dicts, not {type(group).__name__}. "
                "Try dict(module.named_parameters())."
            )
        if repeated := [name for name in group if name in merged]:
            raise ValueError(f"functional: {repeated} are in more than one dict of params.")
        merged.update(group)
    return merged
