"""Follow the changes to Python objects that Dynamo records while it traces a Module in a lane.

Dynamo makes those changes for real after each run of the graph, in the Module that all lanes share.
`traced.call` has Dynamo call the four functions here, in order, while it is tracing.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from fpar._torch.here import here

if TYPE_CHECKING:  # Importing the compiler takes seconds.
    from torch._dynamo.comptime import ComptimeContext

# For the id of each changed object, the ids of Dynamo's records of what is now in it.
_Changes = dict[int, list[int]]
# For each traced call, the changes before the swap, and then those before `forward`.
_earlier: weakref.WeakKeyDictionary[object, list[_Changes]] = weakref.WeakKeyDictionary()


def before_swap(context: ComptimeContext) -> None:
    """Under `compile=True`, leave the Module to a replica unless the function is one graph.

    Between graphs, lanes could change the Module for each other, which only a replica notices.
    """
    if here.capturing == "part":
        context.graph_break("fpar runs a Module on a replica once there is a graph break")
    _earlier[_translator(context)] = [_changes(context)]


def before_forward(context: ComptimeContext) -> None:
    _earlier[_translator(context)].append(_changes(context))


def after_forward(context: ComptimeContext) -> None:
    """Under `compile=True`, leave a Module that changes to a replica, as an eager call does."""
    module: Any = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker()
    before_swap, before_forward = _earlier[_translator(context)]
    was_changed = not before_swap.keys().isdisjoint(map(id, module.value.modules()))
    if here.capturing and (was_changed or _changes(context) != before_forward):
        context.graph_break("fpar runs a Module that has side effects on a replica")


def after_restoring(context: ComptimeContext) -> None:
    """Tell Dynamo that the dicts in which tensors were swapped are as they were.

    Otherwise every run would empty each dict and fill it again, while other lanes are reading it.
    """
    before_swap, before_forward = _earlier.pop(_translator(context))
    variables = _translator(context).output.side_effects.id_to_variable
    for key in before_forward.keys() - before_swap.keys():
        variable = variables[key]
        original = getattr(variable, "original_items", None)
        if original is not None and _resolved(variable.items) == _resolved(original):
            variable.mutation_type.is_modified = False


def _translator(context: ComptimeContext) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def _changes(context: ComptimeContext) -> _Changes:
    """Return the changes so far to objects that existed before the traced function started."""
    effects, found = _translator(context).output.side_effects, {}
    for key, variable in effects.id_to_variable.items():
        is_old = type(variable.mutation_type).__name__.endswith("Existing")
        # While tensors are swapped, Dynamo does not record changes to the outermost Module's dicts.
        is_unrecorded = variable in effects.ignore_mutation_on_these_variables
        if is_old and (is_unrecorded or effects.is_modified(variable)):
            attributes = effects.store_attr_mutations.get(variable, {})
            if not (
                attributes and all(_is_restored(variable, *each) for each in attributes.items())
            ):
                found[key] = _resolved(attributes) + _resolved(vars(variable).get("items", ()))
    return found


def _is_restored(owner: Any, name: str, value: Any) -> bool:
    """Return whether the attribute has been set to the very constant that it really has."""
    from torch._dynamo.variables import ConstantVariable

    real = getattr(vars(owner).get("value"), "__dict__", {})
    # `isinstance` would make Dynamo evaluate a lazy variable, and guard on it.
    return name in real and issubclass(type(value), ConstantVariable) and value.value is real[name]


def _resolved(items: Any) -> list[int]:
    values = items.values() if isinstance(items, dict) else items
    return [id(value.unwrap()) for value in values]
