"""Check the options that give each leaf a dimension or a rule, and read them axis by axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fpar._devices.grid import Grid
from fpar._trees.dims import Dims, along, axis_names, by_axis, first_rule
from fpar._trees.structure import Prefix, flatten

# The rules other than an int that split an input, and that join the output of a function.
IN_RULES = (None, "items")
OUT_RULES = (None, "items", "sum", "mean", "max", "min", "stack", "keep")


def check_dims(dims: Any, caller: str, option: str, words: Sequence[str | None]) -> Prefix:
    """The option as a `Prefix`, after checking that its rules are ints or among `words`."""
    if type(dims) is int or (type(dims) is str and dims in words):
        return Prefix(option, dims)
    rules = flatten(dims, caller, option)[0]
    for rule in rules:
        values = list(by_axis(rule).values())
        for value in values:
            if type(value) is not int and not (isinstance(value, str) and value in words):
                error = ValueError if isinstance(value, str) else TypeError
                allowed = ", ".join("None" if word is None else f'"{word}"' for word in words)
                raise error(f"{caller}: {option} has {rule!r:.60}. Use an int, or {allowed}.")
        for word in {"items", "keep"}.intersection(values):
            if len(set(values)) > 1:
                raise ValueError(
                    f'{caller}: {option} has {rule}, but "{word}" applies to a whole subtree, so '
                    "it cannot be combined with another rule. Leave the other axes out."
                )
    return Prefix(option, dims, has_dims=Dims in map(type, rules))


def check_axes(dims: Prefix, grid: Grid, caller: str) -> None:
    """Raise if the option names an axis that the grid does not have."""
    if dims.has_dims:
        rules, _, structure = flatten(dims.value, caller, dims.option)
        for rule, path in zip(rules, structure.paths()):
            for name in axis_names(rule):
                if name not in grid.names:
                    raise ValueError(f"{caller}: {path} names {grid.unknown_axis(name)}")


def along_axis(dims: Prefix, grid: Grid, axis: int) -> Prefix:
    """The option with only its bare rules for one axis."""
    if axis == 0 and not dims.has_dims:
        return dims
    return _map_rules(lambda rule: along(rule, grid.names[axis], axis == 0), dims)


def has_keep(dims: Prefix) -> bool:
    """Whether the option leaves any subtree in its lanes."""
    if isinstance(dims.value, (int, str)):
        return dims.value == "keep"
    return "keep" in map(first_rule, flatten(dims.value, "", dims.option)[0])


def without_keep(dims: Prefix) -> Prefix:
    """The option with None in place of each "keep"."""
    changed = _map_rules(lambda rule: None if first_rule(rule) == "keep" else rule, dims)
    return changed._replace(has_dims=dims.has_dims)


def _map_rules(fn: Callable[[Any], Any], dims: Prefix) -> Prefix:
    rules, _, structure = flatten(dims.value, "", dims.option)
    return Prefix(dims.option, structure.build(map(fn, rules)), fn(dims.default))
