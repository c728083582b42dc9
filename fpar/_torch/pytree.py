"""torch's pytree registry, which has no public name but is what torch.func and libraries use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils import _pytree


def open_registered(
    node: Any,
) -> tuple[Sequence[Any], Sequence[Any], bool, Callable[[list[Any]], Any], Any] | None:
    """Children, keys, whether the keys are attributes, a builder and the context."""
    entry = _pytree.SUPPORTED_NODES.get(type(node))
    if entry is None:
        return None
    children, context = entry.flatten_fn(node)
    keys: Sequence[Any] = range(len(children))
    dotted = False
    if entry.flatten_with_keys_fn is not None:
        entries = [key for key, _ in entry.flatten_with_keys_fn(node)[0]]
        if all(isinstance(key, _pytree.MappingKey) for key in entries):
            keys = [key.key for key in entries]  # type: ignore[attr-defined]
        elif all(isinstance(key, _pytree.GetAttrKey) for key in entries):
            keys, dotted = [key.name for key in entries], True  # type: ignore[attr-defined]
    return children, keys, dotted, lambda values: entry.unflatten_fn(values, context), context


def register(
    cls: type,
    flatten: Callable[[Any], tuple[list[Any], Any]],
    unflatten: Callable[[Any, Any], Any],
) -> None:
    """Make `cls` a node whose children are known by position."""

    def flatten_with_keys(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
        children, context = flatten(node)
        return [(_pytree.SequenceKey(i), child) for i, child in enumerate(children)], context

    _pytree.register_pytree_node(
        cls,
        flatten,
        unflatten,
        serialized_type_name=f"{cls.__module__}.{cls.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )
