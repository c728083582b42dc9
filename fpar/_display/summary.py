"""Summarise the tree in each lane of `Shards`, in bounded time and without reading any tensor.

A repr must work on whatever it is given. So this module has a traversal of its own, which reports
cycles, excessive depth and broken containers where `flatten` would raise. It never calls an unknown
`__repr__`, because that could wait for a device.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpar._display.style import clip
from fpar._torch.sizes import bytes_held
from fpar._trees.containers import ATOMS, open_container
from fpar._trees.leaves import PLAIN_TENSORS, is_array, is_sequence
from fpar._trees.specs import torch_name
from fpar._trees.structure import MAX_DEPTH

MAX_ROWS = 16
_MAX_NODES = 400_000  # The most nodes to visit in all lanes together.
_PLAIN = (*ATOMS, torch.dtype, torch.device)


class Leaf(NamedTuple):
    """The description of one leaf.

    Attributes:
        text: The dtype of an array, the type of a list of plain values, or else a short repr.
        shape: The shape of an array or such a list. It is None for any other leaf.
        remarks: Anything unusual, such as "requires grad".
        size: The leaf's size in bytes.
    """

    text: str
    shape: tuple[int | str, ...] | None = None
    remarks: str = ""
    size: int = 0


class Step(NamedTuple):
    """One step of a path: the name of a container's type, and the label of one of its children."""

    container: str
    label: str


Path = tuple[Step, ...]


@dataclasses.dataclass
class TreeSummary:
    """The summary of one lane's tree.

    Attributes:
        budget: How many more nodes may be visited.
        rows: The descriptions of the first `MAX_ROWS` leaves.
        leaves: The number of leaves found.
        size: The total size of those leaves in bytes.
        complete: False if part of the tree was not visited, so that the totals are lower bounds.
    """

    device: torch.device
    budget: int
    rows: dict[Path, Leaf] = dataclasses.field(default_factory=dict)
    leaves: int = 0
    size: int = 0
    complete: bool = True
    _counted: dict[int, object] = dataclasses.field(default_factory=dict)
    _ancestors: set[int] = dataclasses.field(default_factory=set)

    def visit(self, node: Any, path: Path) -> None:
        """Add the leaves under `node` to the summary."""
        self.budget -= 1
        if id(node) in self._ancestors:
            return self._add(Leaf(f"<{type(node).__name__} that contains itself>"), path)
        try:
            opened = None if _is_plain_list(node) else open_container(node)
            if opened is None or not opened[1]:
                return self._add(self._describe(node), path)
        except Exception:
            return self._add(Leaf(_short_repr(node)), path)
        if len(self._ancestors) >= MAX_DEPTH:
            self.complete = False
            return self._add(Leaf(_short_repr(node)), path)
        container, children = opened
        self._ancestors.add(id(node))
        for key, child in zip(container.keys, children):
            if self.budget <= 0:
                self.complete = False
                break
            if len(self.rows) < MAX_ROWS:
                label = (
                    f".{clip(str(key), 60)}" if container.dotted else f"[{_short_repr(key, 60)}]"
                )
                self.visit(child, (*path, Step(container.type.__name__, label)))
            else:
                self.visit(child, ())
        self._ancestors.remove(id(node))

    def _add(self, leaf: Leaf, path: Path) -> None:
        self.leaves += 1
        if len(self.rows) < MAX_ROWS:
            while path in self.rows:  # Two different keys may have the same label.
                path = (*path[:-1], path[-1]._replace(label=path[-1].label + "′"))
            self.rows[path] = leaf

    def _describe(self, node: Any) -> Leaf:
        if isinstance(node, Tensor):
            shape = (node.size(0), "…") if node.is_nested else tuple(node.shape)
            dtype = torch_name(node.dtype)
            return Leaf(dtype, shape, self._remarks(node), self._count_bytes([node]))
        if is_array(node):
            return Leaf(clip(str(node.dtype), 40), node.shape, "NumPy", self._count_bytes([node]))
        if isinstance(node, torch.nn.Module):
            return Leaf(
                _short_repr(node), size=self._count_bytes([*node.parameters(), *node.buffers()])
            )
        if is_sequence(node):
            first = [_short_repr(item, 24) for item in node[:1]]
            return Leaf(
                type(node).__name__, (len(node),), ", ".join(first + ["…"] * (len(node) > 1))
            )
        return Leaf(_short_repr(node))

    def _remarks(self, tensor: Tensor) -> str:
        remarks = []
        if type(tensor) not in PLAIN_TENSORS:
            remarks.append(type(tensor).__name__)
        if tensor.layout is not torch.strided:
            remarks.append(torch_name(tensor.layout))
        if tensor.device != self.device:
            remarks.append(f"on {tensor.device}")
        if tensor.requires_grad:
            remarks.append("requires grad")
        return ", ".join(remarks)

    def _count_bytes(self, arrays: Sequence[Any]) -> int:
        """Return the arrays' size in bytes. A tied tensor adds to the lane's total only once."""
        sizes = [bytes_held(x) if isinstance(x, Tensor) else x.nbytes for x in arrays]
        for array, size in zip(arrays, sizes):
            if id(array) not in self._counted:
                self._counted[id(array)] = array
                self.size += size
        return sum(sizes)


def summarize(values: Mapping[int, Any], devices: Sequence[torch.device]) -> dict[int, TreeSummary]:
    lanes = {lane: TreeSummary(devices[lane], _MAX_NODES // len(values)) for lane in values}
    for lane, tree in values.items():
        lanes[lane].visit(tree, ())
    return lanes


def _is_plain_list(node: Any) -> bool:
    return is_sequence(node) and all(type(item) in _PLAIN for item in node)


def _short_repr(value: Any, width: int = 40) -> str:
    """Return a shortened repr of a built-in value, or just the type's name for anything else."""
    if type(value) is int and value.bit_length() > 256:
        return f"<int of {value.bit_length():,} bits>"
    if type(value) in (str, bytes) and len(value) > 2 * width:
        value = value[:width] + value[-width:]
    if type(value) in _PLAIN or (type(value) is dict and not value):
        return clip(repr(value), width)
    if type(value) is tuple and _is_plain_list(value):
        return clip(f"({', '.join(_short_repr(item) for item in value[:width])})", width)
    return f"<{clip(type(value).__name__, width)}>"
