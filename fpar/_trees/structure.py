"""Flatten a tree beside a prefix of it, rebuild it, and name its leaves in errors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from fpar._trees.containers import Container, open_container
from fpar._trees.dims import Dims
from fpar._trees.leaves import PLAIN_TENSORS, is_number

MAX_DEPTH = 200


class Prefix(NamedTuple):
    """An option such as `in_dims`, whose value is a prefix of some tree."""

    option: str
    value: Any
    default: Any = 0  # For the fields that a dict leaves out.
    has_dims: bool = False  # Whether any of its rules is `Dims`.


class _Node(NamedTuple):
    container: Container
    # An entry is None for a child that is a leaf. If all children are leaves, this is just None.
    children: Sequence[_Node | None] | None


class Structure(NamedTuple):
    """A tree without its leaves. `caller` and `name` say whose tree it is, for errors."""

    root: _Node | None
    caller: str
    name: str

    def build(self, leaves: Iterable[Any]) -> Any:
        """A tree of this structure with these leaves."""
        return _build(self.root, iter(leaves))

    def paths(self) -> Iterator[str]:
        return _paths(self.root, self.name)

    def path(self, position: int) -> str:
        return next(islice(self.paths(), position, None))

    def align(self, tree: Any, ours: str, theirs: str, remedy: str) -> list[Any]:
        """The subtrees of `tree` at this structure's leaves. Keys may come in any order."""
        found: list[Any] = []
        try:
            _align(self.root, tree, found)
        except _Mismatch as mismatch:
            expected, actual, *steps = mismatch.args
            path = self.name + "".join(reversed(steps))
            raise ValueError(
                f"{self.caller}: {path} is {expected} in {ours}, but {actual} in {theirs}. {remedy}"
            ) from None
        return found


def flatten(
    tree: Any,
    caller: str,
    name: str,
    prefix: Prefix | None = None,
    is_leaf: Callable[[Any, Any], bool] | None = None,
) -> tuple[list[Any], list[Any], Structure]:
    """The leaves, the prefix's value at each, and the structure.

    `is_leaf(subtree, value)` stops the descent. The value there may itself be a prefix.
    """
    walk = _Walk(caller, name, prefix, is_leaf)
    root = walk.visit(tree, prefix.value if prefix else None)
    return walk.leaves, walk.values, Structure(root, caller, name)


def is_single(value: Any) -> bool:
    """Whether a prefix is one value for its whole subtree."""
    return value is None or isinstance(value, (int, str, Dims)) or is_number(value)


class _Walk:
    __slots__ = ("caller", "is_leaf", "leaves", "name", "prefix", "trail", "values")

    def __init__(
        self,
        caller: str,
        name: str,
        prefix: Prefix | None,
        is_leaf: Callable[[Any, Any], bool] | None,
    ) -> None:
        self.caller, self.name, self.prefix, self.is_leaf = caller, name, prefix, is_leaf
        self.leaves: list[Any] = []
        self.values: list[Any] = []
        # The path to the current node: for the id of each ancestor, which child is being visited.
        self.trail: dict[int, tuple[Container, int]] = {}

    def visit(self, node: Any, value: Any) -> _Node | None:
        stop = self.is_leaf is not None and self.is_leaf(node, value)
        opened = None if stop else open_container(node)
        if opened is None:
            if not (stop or node is None or is_single(value)):
                raise self.prefix_error(value, f"a single {type(node).__name__}")
            self.leaves.append(node)
            self.values.append(value if stop or is_single(value) else None)
            return None
        container, children = opened
        if not is_single(value):
            values = self.match(value, container)
        elif PLAIN_TENSORS.issuperset(map(type, children)):
            self.leaves += children
            self.values += [value] * len(children)
            return _Node(container, None)
        else:
            values = [value] * len(children)
        self.check_depth(node)
        nodes = []
        for position, child in enumerate(children):
            self.trail[id(node)] = container, position
            nodes.append(self.visit(child, values[position]))
        self.trail.pop(id(node), None)
        return _Node(container, nodes if any(nodes) else None)

    def match(self, value: Any, container: Container) -> Sequence[Any]:
        """The prefix's value for each child."""
        assert self.prefix is not None
        if opened := open_container(value):
            outer, values = opened
            if isinstance(outer.keys, range):
                alike = issubclass(container.type, (tuple, list)) or outer.type is container.type
                if alike and len(values) == len(container.keys):
                    return values
            elif set(outer.keys) <= set(container.keys):
                named = dict(zip(outer.keys, values))
                return [named.get(key, self.prefix.default) for key in container.keys]
        raise self.prefix_error(value, describe(container))

    def check_depth(self, node: Any) -> None:
        if id(node) in self.trail:
            raise ValueError(
                f"{self.caller}: {self.path()} is a {type(node).__name__} that contains itself. "
                "A tree cannot have a cycle: remove the reference back."
            )
        if len(self.trail) >= MAX_DEPTH:
            raise ValueError(
                f"{self.caller}: {self.path()[:60]}... is nested too deeply: the limit on a "
                f"tree's depth is {MAX_DEPTH}. Flatten it."
            )

    def path(self) -> str:
        return self.name + "".join(container.label(i) for container, i in self.trail.values())

    def prefix_error(self, value: Any, found: str) -> ValueError:
        assert self.prefix is not None
        option = self.prefix.option
        return ValueError(
            f"{self.caller}: {option} has {_describe_value(value)} for {self.path()}, which is "
            f"{found}. Make {option} a prefix of {self.name}, or a single value."
        )


def describe(container: Container) -> str:
    name, keys = container.type.__name__, container.keys
    if isinstance(keys, range):
        return f"a {name} of length {len(keys)}"
    more = f" and {len(keys) - 12} more" if len(keys) > 12 else ""
    return f"a {name} with keys {list(keys[:12])}{more}"


def _describe_value(value: Any) -> str:
    opened = open_container(value)
    return describe(opened[0]) if opened else f"a {type(value).__name__}"


def _build(node: _Node | None, leaves: Iterator[Any]) -> Any:
    if node is None:
        return next(leaves)
    container, children = node
    if children is None:
        return container.build(list(islice(leaves, len(container.keys))))
    return container.build([_build(child, leaves) for child in children])


def _paths(node: _Node | None, path: str) -> Iterator[str]:
    if node is None:
        yield path
        return
    container, children = node
    for position in range(len(container.keys)):
        yield from _paths(
            children[position] if children else None, path + container.label(position)
        )


class _Mismatch(Exception):
    """Its arguments are what was expected, what was found, and the path back to the root."""


def _align(node: _Node | None, tree: Any, found: list[Any]) -> None:
    if node is None:
        found.append(tree)
        return
    container, children = node
    subtrees = _children_like(container, tree)
    if children is None:
        found += subtrees
        return
    for position, child in enumerate(children):
        try:
            _align(child, subtrees[position], found)
        except _Mismatch as mismatch:
            mismatch.args += (container.label(position),)
            raise


def _children_like(container: Container, tree: Any) -> Sequence[Any]:
    opened = open_container(tree)
    if opened is None or not _same_type(opened[0].type, container.type):
        raise _Mismatch(describe(container), _describe_value(tree))
    other, children = opened
    if other.context is not container.context and other.context != container.context:
        name = container.type.__name__
        raise _Mismatch(f"a {name} of {container.context}", f"a {name} of {other.context}")
    if other.keys == container.keys:
        return children
    ours, theirs = set(container.keys), set(other.keys)
    if ours == theirs:
        named = dict(zip(other.keys, children))
        return [named[key] for key in container.keys]
    if not isinstance(other.keys, range) and max(len(ours), len(theirs)) > 12:
        container = container._replace(keys=[k for k in container.keys if k not in theirs])
        other = other._replace(keys=[k for k in other.keys if k not in ours])
    raise _Mismatch(describe(container), describe(other))


def _same_type(a: type, b: type) -> bool:
    """Compare by name, since a class may be defined in each lane, or again in a notebook."""
    return a is b or (a.__module__, a.__qualname__) == (b.__module__, b.__qualname__)
