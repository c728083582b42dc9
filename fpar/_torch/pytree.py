"""Access to torch's pytree registry. It has no public name, but torch.func and libraries use it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch.utils import _pytree

T = TypeVar("T")


class RegisteredNode(NamedTuple):
    """An instance of a registered class, flattened by one level."""

    children: Sequence[Any]
    keys: Sequence[Any]  # For each child, its mapping key, attribute name or position.
    keys_are_attributes: bool
    build: Callable[[list[Any]], Any]  # It makes a node like this one from new children.
    context: object  # What the registered flatten function keeps besides the children.


def open_registered(node: object) -> RegisteredNode | None:
    """Flatten `node` by one level, or return None if its class is not registered."""
    entry = _pytree.SUPPORTED_NODES.get(type(node))
    if entry is None:
        return None
    children, context = entry.flatten_fn(node)
    keys: Sequence[Any] = range(len(children))
    are_attributes = False
    if entry.flatten_with_keys_fn is not None:
        entries = [key for key, _ in entry.flatten_with_keys_fn(node)[0]]
        if all(isinstance(key, _pytree.MappingKey) for key in entries):
            keys = [key.key for key in entries]  # type: ignore[attr-defined]
        elif all(isinstance(key, _pytree.GetAttrKey) for key in entries):
            keys = [key.name for key in entries]  # type: ignore[attr-defined]
            are_attributes = True
    build = lambda values: entry.unflatten_fn(values, context)
    return RegisteredNode(children, keys, are_attributes, build, context)


def register(
    cls: type[T],
    flatten: Callable[[T], tuple[list[Any], Any]],
    unflatten: Callable[[Iterable[Any], Any], T],
) -> None:
    """Register `cls` as a pytree node whose children are identified by their position."""

    def flatten_with_keys(node: T) -> tuple[list[tuple[_pytree.KeyEntry, Any]], object]:
        children, context = flatten(node)
        return [(_pytree.SequenceKey(i), child) for i, child in enumerate(children)], context

    _pytree.register_pytree_node(
        cls,
        flatten,
        unflatten,
        serialized_type_name=f"{cls.__module__}.{cls.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )
