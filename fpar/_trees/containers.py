"""Open one container into its children, and build one like it around others."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

from fpar._torch import pytree
from fpar._trees.leaves import holds_tensors
from fpar._trees.tensordicts import is_tensordict, open_tensordict

ATOMS = (type(None), bool, int, float, complex, str, bytes)


class Container(NamedTuple):
    """Everything about a container except its children."""

    type: type
    keys: Sequence[Any]
    build: Callable[[list[Any]], Any]
    dotted: bool = False
    context: Any = None  # Anything else that must be equal for two containers to be alike.

    def label(self, position: int) -> str:
        key = self.keys[position]
        return f".{key}" if self.dotted else f"[{key!r}]"


Opened = tuple[Container, Sequence[Any]]


def open_container(node: Any) -> Opened | None:
    """The container and its children, or None for a leaf."""
    cls = type(node)
    keys: Sequence[Any]
    children: Sequence[Any]
    if cls is dict:
        keys = list(node)
        return Container(dict, keys, lambda values: dict(zip(keys, values))), list(node.values())
    if cls is tuple or cls is list:
        return Container(cls, range(len(node)), cls), node
    if cls in ATOMS or isinstance(node, torch.Tensor):
        return None
    if cls is PackedSequence:
        return _open_packed(node)
    if is_namedtuple(node):
        return Container(cls, cls._fields, cls._make, dotted=True), node
    if isinstance(node, tuple) and cls.__module__ == "torch.return_types":
        # torch's registry does not know the names of their fields.
        return Container(cls, cls.__match_args__, cls, dotted=True), node
    if is_tensordict(node):
        keys, children, build = open_tensordict(node)
        return Container(cls, keys, build), children
    if registered := pytree.open_registered(node):
        children, keys, dotted, build, context = registered
        # A mapping's context holds its key order, which may differ.
        context = None if isinstance(node, Mapping) else context
        return Container(cls, keys, build, dotted, context), children
    if isinstance(node, Mapping):
        keys = list(node)
        build = lambda values: _like_mapping(node, dict(zip(keys, values)))
        return Container(cls, keys, build), [node[key] for key in keys]
    if dataclasses.is_dataclass(cls) and not isinstance(node, torch.nn.Module):
        return _open_dataclass(node)
    return None


def is_namedtuple(node: Any) -> bool:
    cls = type(node)
    return isinstance(node, tuple) and hasattr(cls, "_fields") and hasattr(cls, "_make")


def _open_packed(node: PackedSequence) -> Opened:
    batch_sizes = node.batch_sizes  # Not a child: it has to stay on the CPU.
    keys = ("data", "sorted_indices", "unsorted_indices")
    build = lambda values: PackedSequence._make((values[0], batch_sizes, *values[1:]))
    children = [getattr(node, key) for key in keys]
    return Container(PackedSequence, keys, build, dotted=True), children


def _open_dataclass(node: Any) -> Opened:
    cls = type(node)
    fields = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
    cached = lambda name: isinstance(getattr(cls, name, None), functools.cached_property)
    # A cached property was computed from these children, and would be stale for any others.
    extras = [name for name in getattr(node, "__dict__", ()) if not cached(name)]
    keys = list(dict.fromkeys([*fields, *extras]))
    build = functools.partial(build_dataclass, cls, keys)
    return Container(cls, keys, build, dotted=True), [getattr(node, key) for key in keys]


def build_dataclass(cls: type, keys: Sequence[str], values: Sequence[Any]) -> Any:
    """An instance with these fields. `__init__` is skipped, or `__post_init__` would run twice."""
    rebuilt: Any = object.__new__(cls)
    for key, value in zip(keys, values):
        object.__setattr__(rebuilt, key, value)
    return rebuilt


def _like_mapping(template: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """A mapping of the template's type and settings that holds `items`."""
    settings = getattr(template, "__dict__", {})
    rebuilt = _construct(type(template), items)
    if rebuilt is not None:
        for name, value in settings.items():
            # What the constructor derives from the items, such as a tokenizer's record of each
            # row, must not come from the template.
            derived = name in vars(rebuilt) and _is_bulky(value)
            if name not in items and not derived:
                vars(rebuilt)[name] = value
        if isinstance(template, defaultdict):
            rebuilt.default_factory = template.default_factory
        return rebuilt
    if not (isinstance(template, dict) or (isinstance(template, MutableMapping) and settings)):
        raise TypeError(
            f"fpar cannot rebuild a {type(template).__name__} from a dict. Give it such a "
            "constructor, or register it with torch's pytree module."
        )
    rebuilt = copy.copy(template)
    for name, value in settings.items():
        if isinstance(value, (MutableMapping, list)):  # The items may live in here.
            vars(rebuilt)[name] = copy.copy(value)
    for key, value in items.items():
        rebuilt[key] = value
    return rebuilt


def _construct(cls: Any, items: dict[Any, Any]) -> Any:
    """An instance with exactly these items, or None if its constructor has another form."""
    for construct in (lambda: cls(dict(items)), lambda: cls(**items)):
        with contextlib.suppress(TypeError, ValueError, LookupError, AttributeError):
            rebuilt = construct()
            if len(rebuilt) == len(items) and all(rebuilt[key] is items[key] for key in items):
                return rebuilt
    return None


def _is_bulky(value: Any) -> bool:
    return type(value) not in ATOMS and (isinstance(value, Collection) or holds_tensors(value))
