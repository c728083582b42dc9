"""Work out what to do with a tree once, and reuse that plan for every tree like it.

Two trees are alike if they have the same containers, the same types of leaf, tensors of the same
dtypes, shapes and layouts, and the same pattern of repeated leaves. A plan may depend on those
facts and on its options, but on nothing else.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from itertools import count
from operator import attrgetter, is_
from typing import Any, Generic, TypeVar

from fpar._trees.containers import ATOMS, is_namedtuple
from fpar._trees.dims import Dims
from fpar._trees.leaves import PLAIN_TENSORS
from fpar._trees.mapping import only_tensors
from fpar._trees.structure import Prefix

Plan = TypeVar("Plan")
NO_PREFIX = Prefix("", None)  # For a plan that depends on no option such as `in_dims`.

_MAX_PLANS = 256
_MAX_DEPTH = 8  # A deeper tree gets no key, which also keeps a cycle from being followed for ever.
_DICT_KEYS = frozenset({str, int})  # Other keys could keep a user's objects alive in the cache.
_SCALARS = frozenset(ATOMS)
_RULES = _SCALARS | {Dims}
_LEAF_TYPES = PLAIN_TENSORS | _SCALARS
_tensor_facts = attrgetter("dtype", "shape", "layout")


class PlanCache(Generic[Plan]):
    """A bounded cache in front of a function that makes plans.

    A tree with other containers than dicts, lists, tuples and NamedTuples, or with other leaves
    than plain tensors and built-in scalars, has no key. Its plan is made anew for each call.

    Args:
        make: Called as `make(tree, prefix, *options)`. It returns the tree's leaves and the plan,
            which must not refer to those leaves.
        leaf_types: More types that `make` treats as leaves without looking inside them.
    """

    def __init__(
        self, make: Callable[..., tuple[list[Any], Plan]], leaf_types: Iterable[type] = ()
    ) -> None:
        self._make, self._leaf_types = make, _LEAF_TYPES.union(leaf_types)
        self._plans: dict[object, Plan] = {}

    def get(self, tree: Any, prefix: Prefix, *options: Hashable) -> tuple[list[Any], Plan]:
        """A new list of the tree's leaves, and the plan for the tree."""
        leaves: list[Any] = []
        key: object
        try:
            containers = _describe(tree, leaves, self._leaf_types, _MAX_DEPTH)
            tensors = tuple(map(_tensor_facts, only_tensors(leaves)))
            rules = prefix if type(prefix.value) in _RULES else _describe_prefix(prefix)
            key = containers, tensors, first_positions(leaves), rules, options
            plan = self._plans.get(key)
        except (_NoKey, RuntimeError):  # A nested tensor raises when it is asked for its shape.
            key = plan = None
        if plan is not None:
            return leaves, plan
        found, plan = self._make(tree, prefix, *options)
        # `make` may have taken a whole container for one leaf, or put the leaves in another order.
        if key is not None and len(found) == len(leaves) and all(map(is_, found, leaves)):
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        return found, plan


def first_positions(values: Iterable[object]) -> tuple[int, ...]:
    """For each value, the first position at which that very object appears."""
    seen: dict[int, int] = {}
    return tuple(map(seen.setdefault, map(id, values), count()))


def _describe_prefix(prefix: Prefix) -> object:
    values: list[Any] = []
    return _describe(prefix, values, _RULES, _MAX_DEPTH), *values


class _NoKey(Exception):
    """The tree has a part that a key cannot describe."""


def _describe(node: Any, leaves: list[Any], leaf_types: frozenset[type], depth: int) -> object:
    """The node's containers and the types of its leaves, which are appended to `leaves`."""
    cls, keys = type(node), None
    if cls in leaf_types:
        leaves.append(node)
        return cls
    if cls is dict and _DICT_KEYS.issuperset(map(type, node)):
        keys, node = tuple(node), node.values()
    elif not (cls is tuple or cls is list or is_namedtuple(node)):
        raise _NoKey
    children: tuple[object, ...] = tuple(map(type, node))
    if leaf_types.issuperset(children):
        leaves += node
    elif depth:
        children = tuple([_describe(child, leaves, leaf_types, depth - 1) for child in node])
    else:
        raise _NoKey
    return cls, keys, children
