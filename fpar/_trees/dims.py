"""`Dims`, which gives a leaf one rule for each axis of a mesh."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

Rule = int | str | None


class Dims:
    """A rule for each axis of a `Mesh`, which says how to split or join a tensor along that axis.

    >>> mesh = fpar.Mesh(["cpu"] * 4, data=2, model=2)
    >>> blocks = fpar.scatter(torch.arange(6).view(2, 3), mesh, dim=fpar.Dims(data=0, model=1))
    >>> [block.tolist() for block in blocks]
    [[[0, 1]], [[2]], [[3, 4]], [[5]]]

    Here the `data` axis splits dimension 0, and the `model` axis splits dimension 1. Use `Dims` in
    place of a single rule in `dim`, `in_dims`, `out_dims` or `aux_dims`. On a mesh, a single rule
    such as `0` or `"mean"` applies to the first axis only.

    Along an axis that has no rule, an input is replicated, and an output must be the same in every
    lane. If two axes split the same dimension, the earlier axis of the mesh splits it first.
    Outputs are joined in the opposite order, starting with the last axis.

    Args:
        **dims: The rule for each axis, by name. It is a dimension, `None`, or one of the strings
            that the option accepts, such as `"items"` for an input or `"mean"` for an output.
    """

    __module__ = "fpar"
    __slots__ = ("_rules",)

    def __init__(self, /, **dims: Rule) -> None:
        for name, rule in dims.items():
            if type(rule) is not int and not isinstance(rule, str | None):
                raise TypeError(
                    f"Dims: {name} is {rule!r:.60}. Give each axis one int, one word such as "
                    '"mean", or None.'
                )
        self._rules = dims

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dims) and self._rules == other._rules

    def __hash__(self) -> int:
        return hash(frozenset(self._rules.items()))

    def __repr__(self) -> str:
        return f"Dims({', '.join(f'{name}={rule!r}' for name, rule in self._rules.items())})"


def axis_names(rule: Any) -> tuple[str, ...]:
    """Return the axes that a rule names. A bare rule names none."""
    return tuple(rule._rules) if type(rule) is Dims else ()


def by_axis(rule: Any) -> dict[str | None, Any]:
    """Return the rule of each axis that has one. The key None stands for the first axis."""
    rules = rule._rules if type(rule) is Dims else {None: rule}
    return {name: value for name, value in rules.items() if value is not None}


def along(rule: Any, name: Hashable, is_first: bool) -> Any:
    """Return the bare rule for one axis, given its name and whether it is the mesh's first."""
    if type(rule) is Dims:
        return rule._rules.get(name) if isinstance(name, str) else None
    return rule if is_first else None


def first_rule(rule: Any) -> Any:
    """Return one of the rules in `Dims`, which shows what kind they are, or a bare rule itself."""
    return next(iter(by_axis(rule).values()), None) if type(rule) is Dims else rule
