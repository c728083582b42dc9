"""Check what the user's loss function returned, and that it used its parameters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from fpar._torch.graph import nodes_behind
from fpar._trees.specs import describe

CALLER = "grad_and_value"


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


def check_not_bypassed(loss: Tensor, params: Sequence[Any], paths: Iterable[str]) -> None:
    """For a loss that gave no gradient at all, raise if it reached `params` by another way."""
    reached = {id(getattr(node, "variable", None)) for node in nodes_behind([loss])}
    for leaf, path in zip(params, paths):
        if isinstance(leaf, Tensor) and id(leaf) in reached:
            raise ValueError(
                f"{CALLER}: fn does not use its params, but gets {path} from a Module or a "
                "closure, so every gradient would be zero. Call the model as "
                "torch.func.functional_call(model, params, x)."
            )


def _describe(value: Any) -> str:
    return describe(value) if isinstance(value, Tensor) else f"a {type(value).__name__}"
