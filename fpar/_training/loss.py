"""Check the parameters of the user's loss function, what it returned, and that it used them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from fpar._alerts import warn
from fpar._torch.graph import nodes_behind
from fpar._trees.leaves import holds_tensors, is_array, is_inexact
from fpar._trees.specs import describe

CALLER = "grad_and_value"


def check_differentiable(leaf: Any, path: Callable[[int], str], position: int) -> None:
    """Raise unless a leaf of `params` is a floating tensor, or has no data that could be one."""
    is_tensor = isinstance(leaf, Tensor)
    if not is_inexact(leaf) if is_tensor else is_array(leaf) or holds_tensors(leaf):
        found = f"a tensor of {leaf.dtype}" if is_tensor else f"a {type(leaf).__name__}"
        raise TypeError(
            f"{CALLER}: {path(position)} is {found}, which cannot be differentiated. params takes "
            "a tree of floating tensors, such as dict(module.named_parameters()); pass buffers and "
            "constants after inputs."
        )


def require_same_loss(axis: str, agreed: bool) -> None:
    """The report on the losses along an axis on which lanes hold the same rows."""
    if not agreed:
        raise ValueError(
            f"the loss differs along the axis {axis}, but the lanes along it hold the same rows, "
            "so they must return the same loss. If a term comes from one lane's piece of a weight "
            f"or an activation, add up those terms with fpar.psum(term, {axis})."
        )


def warn_of_same_loss(axis: str, agreed: bool) -> None:
    """The report on summed losses along an axis that splits the batch, but not by rows."""
    if agreed:
        warn(
            f"{CALLER}: the lanes along the axis {axis} returned the same loss. That axis splits "
            'the inputs, so reduction="sum" adds their losses up. If you have summed them already '
            f"with psum(loss, {axis}), leave that out, or the loss counts once for each lane."
        )


def split_result(result: Any, has_aux: bool) -> tuple[Tensor, Any]:
    """The loss and the aux in what `fn` returned."""
    if has_aux and (not isinstance(result, tuple) or len(result) != 2):
        raise TypeError(
            f"{CALLER}: has_aux is set, so fn must return (loss, aux), not {_describe(result)}."
        )
    loss, aux = result if has_aux else (result, None)
    if not isinstance(loss, Tensor) or loss.ndim or not loss.dtype.is_floating_point:
        error = ValueError if isinstance(loss, Tensor) else TypeError
        raise error(
            f"{CALLER}: fn must return its loss as a real 0-d tensor, not {_describe(loss)}. "
            "Take its mean, or to return more, set has_aux=True."
        )
    return loss, aux


def meta_loss() -> ValueError:
    return ValueError(
        f"{CALLER}: the loss is on the meta device, so fn used a tensor that has no values. After "
        'model.to("meta"), a Module\'s buffers have none, and its weights are no longer tied. '
        "Release only the parameters, with param.data = torch.empty(0) for each."
    )


def check_not_bypassed(loss: Tensor, params: Sequence[Any], paths: Iterable[str]) -> None:
    """For a loss that gave no gradient at all, raise if it reached `params` by another way."""
    reached = {id(getattr(node, "variable", None)) for node in nodes_behind([loss])}
    for leaf, path in zip(params, paths):
        if isinstance(leaf, Tensor) and id(leaf) in reached:
            raise bypassed(path)


def bypassed(what: str) -> ValueError:
    return ValueError(
        f"{CALLER}: fn does not use its params, but gets {what} from a Module or a closure, so "
        "every gradient would be zero. Call the model as "
        "torch.func.functional_call(model, params, x)."
    )


def _describe(value: Any) -> str:
    return describe(value) if isinstance(value, Tensor) else f"a {type(value).__name__}"
