"""Read and add to Dynamo's record of the frame that it is compiling. Call these in the back end."""

from __future__ import annotations

from collections import deque
from typing import Any

from torch import nn
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, TypeSource
from torch._dynamo.symbolic_convert import InstructionTranslator


def guard_forward_methods() -> None:
    """Make the code stale once the class of one of its Modules gets another `forward`."""
    sources = {
        type(variable.value): variable.source
        for variable in _existing_objects()
        if isinstance(vars(variable).get("value"), nn.Module)
    }
    for source in sources.values():
        forward = AttrSource(TypeSource(source), "forward")
        install_guard(forward.make_guard(GuardBuilder.CLOSURE_MATCH))


def rewrites_a_container() -> bool:
    """Return whether the frame changes a list, set or deque that it did not make.

    Compiled code would replace all the items, and so drop any that another lane has just added.
    """
    return any(
        _effects().is_modified(variable) and issubclass(variable.python_type(), (list, set, deque))
        for variable in _existing_objects()
        if "items" in vars(variable)
    )


def _existing_objects() -> list[Any]:
    """Return Dynamo's variables for the mutable objects that existed before the frame started."""
    variables = _effects().id_to_variable.values()
    return [
        v for v in variables if type(v.mutation_type).__name__.endswith("Existing") and v.source
    ]


def _effects() -> Any:
    return InstructionTranslator.current_tx().output.side_effects
