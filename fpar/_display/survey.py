"""Find out what the lanes of a Shards hold, in bounded time and without reading any tensor.

A repr must work on whatever it is given, so this walk reports cycles, depth and broken containers
where `flatten` would refuse them. It calls no unknown `__repr__`, which could wait for a device.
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
from fpar._trees.structure import MAX_DEPTH

MAX_ROWS = 16
_MAX_NODES = 400_000  # Over all lanes.
_PLAIN = (*ATOMS, torch.dtype, torch.device)


class Leaf(NamedTuple):
    """An array or a list of plain values by its dtype and shape, or anything else by its text."""

    text: str
    shape: tuple[Any, ...] | None = None
    remarks: str = ""
    size: int = 0


class Step(NamedTuple):
    """From a container to a child."""

    container: str
    label: str


Path = tuple[Step, ...]


@dataclasses.dataclass
class Survey:
    """One lane's tree."""

    device: torch.device
    budget: int
    rows: dict[Path, Leaf] = dataclasses.field(default_factory=dict)  # The first few leaves.
    leaves: int = 0
    size: int = 0
    complete: bool = True
    _counted: dict[int, Any] = dataclasses.field(default_factory=dict)
    _ancestors: set[int] = dataclasses.field(default_factory=set)

    def visit(self, node: Any, path: Path) -> None:
        self.budget -= 1
        if id(node) in self._ancestors:
            return self._add(Leaf(f"<{type(node).__name__} that contains itself>"), path)
        try:
            opened = None if _is_plain_list(node) else open_container(node)
            if opened is None or not opened[1]:
                return self._add(self._describe(node), path)
        except Exception:
            return self._add(Leaf(_short(node)), path)
        if len(self._ancestors) >= MAX_DEPTH:
            self.complete = False
            return self._add(Leaf(_short(node)), path)
        container, children = opened
        self._ancestors.add(id(node))
        for key, child in zip(container.keys, children):
            if self.budget <= 0:
                self.complete = False
                break
            if len(self.rows) < MAX_ROWS:
                label = f".{clip(str(key), 60)}" if container.dotted else f"[{_short(key, 60)}]"
                self.visit(child, (*path, Step(container.type.__name__, label)))
            else:
                self.visit(child, ())
        self._ancestors.remove(id(node))

    def _add(self, leaf: Leaf, path: Path) -> None:
        self.leaves += 1
        if len(self.rows) < MAX_ROWS:
            while path in self.rows:  # Two keys may look alike.
                path = (*path[:-1], path[-1]._replace(label=path[-1].label + "′"))
            self.rows[path] = leaf

    def _describe(self, node: Any) -> Leaf:
        if isinstance(node, Tensor):
            shape = (node.size(0), "…") if node.is_nested else tuple(node.shape)
            dtype = str(node.dtype).removeprefix("torch.")
            return Leaf(dtype, shape, self._remarks(node), self._count([node]))
        if is_array(node):
            return Leaf(clip(str(node.dtype), 40), node.shape, "NumPy", self._count([node]))
        if isinstance(node, torch.nn.Module):
            return Leaf(_short(node), size=self._count([*node.parameters(), *node.buffers()]))
        if is_sequence(node):
            first = [_short(item, 24) for item in node[:1]]
            return Leaf(
                type(node).__name__, (len(node),), ", ".join(first + ["…"] * (len(node) > 1))
            )
        return Leaf(_short(node))

    def _remarks(self, tensor: Tensor) -> str:
        remarks = []
        if type(tensor) not in PLAIN_TENSORS:
            remarks.append(type(tensor).__name__)
        if tensor.layout is not torch.strided:
            remarks.append(str(tensor.layout).removeprefix("torch."))
        if tensor.device != self.device:
            remarks.append(f"on {tensor.device}")
        if tensor.requires_grad:
            remarks.append("requires grad")
        return ", ".join(remarks)

    def _count(self, arrays: Sequence[Any]) -> int:
        """Their bytes. A tied tensor adds to the lane's total only once."""
        sizes = [bytes_held(x) if isinstance(x, Tensor) else x.nbytes for x in arrays]
        for array, size in zip(arrays, sizes):
            if id(array) not in self._counted:
                self._counted[id(array)] = array
                self.size += size
        return sum(sizes)


def survey(values: Mapping[int, Any], devices: Sequence[torch.device]) -> dict[int, Survey]:
    lanes = {lane: Survey(devices[lane], _MAX_NODES // len(values)) for lane in values}
    for lane, tree in values.items():
        lanes[lane].visit(tree, ())
    return lanes


def _is_plain_list(node: Any) -> bool:
    return is_sequence(node) and all(type(item) in _PLAIN for item in node)


def _short(value: Any, width: int = 40) -> str:
    if type(value) is int and value.bit_length() > 256:
        return f"<int of {value.bit_length():,} bits>"
    if type(value) in (str, bytes) and len(value) > 2 * width:
        value = value[:width] + value[-width:]
    if type(value) in _PLAIN or (type(value) is dict and not value):
        return clip(repr(value), width)
    if type(value) is tuple and _is_plain_list(value):
        return clip(f"({', '.join(_short(item) for item in value[:width])})", width)
    return f"<{clip(type(value).__name__, width)}>"
