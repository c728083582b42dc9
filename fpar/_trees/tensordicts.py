"""Treat a `TensorDict` as a container. The tensordict package is optional, and not imported here.

Its own entry in torch's pytree registry is not suitable for splitting. That entry guesses the batch
size of what it rebuilds, does not split per-row strings, and flattens a lazy stack into rows rather
than fields.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fpar._trees.leaves import is_array


def is_tensordict(node: object) -> bool:
    """Return whether this is a `TensorDict`, a tensorclass or another tensor collection."""
    library = sys.modules.get("tensordict")
    return library is not None and library.is_tensor_collection(type(node))


def open_tensordict(node: Any) -> tuple[list[Any], list[Any], Callable[[list[Any]], Any]]:
    """Return the node's keys, its children, and a function that builds it from new children.

    Non-tensor entries become NumPy arrays of objects, so that they can be split by rows.
    """
    library = sys.modules["tensordict"]
    entries = dict(node.items())
    keys, children = list(entries), [_unwrap(entry) for entry in entries.values()]

    def build(values: list[Any]) -> Any:
        size = _batch_size(node.batch_size, children, values)
        devices = {value.device for value in values if _has_shape(value) and not is_array(value)}
        device = node.device
        if device is not None and devices:
            device = devices.pop() if len(devices) == 1 else None
        cls = type(node) if isinstance(node, library.TensorDict) else library.TensorDict
        rebuilt = cls(
            {key: _wrap(value, entries[key], size) for key, value in zip(keys, values)},
            batch_size=size,
            device=device,
            names=node.names if len(size) == node.batch_dims and any(node.names) else None,
        )
        return type(node).from_tensordict(rebuilt) if library.is_tensorclass(node) else rebuilt

    return keys, children, build


def _batch_size(old: Sequence[int], before: list[Any], after: list[Any]) -> list[int]:
    """Return the batch size for a rebuilt node, given its children `before` and `after`.

    The old batch size is kept if it still fits. Otherwise the result is the leading sizes that the
    new children have in common.
    """
    pairs = [(a.shape, b.shape) for a, b in zip(before, after) if _has_shape(a) and _has_shape(b)]
    if all(new[: len(old)] == old for _, new in pairs):
        return list(old)
    rank = max(0, len(old) + len(pairs[0][1]) - len(pairs[0][0]))  # pmap drops or adds a dim.
    columns = zip(*(new[:rank] for _, new in pairs))
    return [sizes[0] for sizes in itertools.takewhile(lambda sizes: len(set(sizes)) == 1, columns)]


def _has_shape(value: Any) -> bool:
    if isinstance(value, Tensor) or is_array(value):
        return True
    return is_tensordict(value) and not value.is_empty()


def _unwrap(entry: Any) -> Any:
    """Convert a non-tensor entry to an array of objects, or to its value if it is not batched."""
    library = sys.modules["tensordict"]
    constant = isinstance(entry, library.NonTensorData)
    if not (constant or isinstance(entry, library.NonTensorStack)):
        return entry
    if not entry.batch_size:
        return entry.data
    array = sys.modules["numpy"].empty(entry.batch_size, dtype=object)
    for index in itertools.product(*map(range, array.shape)):
        array[index] = entry.data if constant else entry[index].data
    return array


def _wrap(value: Any, like: Any, size: list[int]) -> Any:
    """Undo `_unwrap`. `like` is the original entry, and `size` is the new batch size."""
    library = sys.modules["tensordict"]
    if isinstance(value, Tensor):
        return value
    if is_tensordict(value):
        return library.TensorDict(batch_size=size) if value.is_empty() else value
    if not (is_array(value) and value.dtype == object):
        return library.NonTensorData(value, batch_size=size)
    distinct = list({id(item): item for item in value.flat}.values())
    if not distinct or (len(distinct) == 1 and isinstance(like, library.NonTensorData)):
        return library.NonTensorData(next(iter(distinct), None), batch_size=value.shape)
    return _stack(value, value.ndim)


def _stack(rows: Any, rank: int) -> Any:
    """Convert an array of objects with `rank` dimensions to nested `NonTensorStack`s."""
    library = sys.modules["tensordict"]
    if rank == 0:
        return library.NonTensorData(rows)
    return library.NonTensorStack(*(_stack(row, rank - 1) for row in rows))
