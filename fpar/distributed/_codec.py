"""Trees as JSON, with stand-ins for their tensors.

Reading one never unpickles or imports. Containers are rebuilt from the reader's own tree where that
has one like them in the same place, and otherwise from a class that is loaded already.
"""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import pathlib
import pickle
import sys
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fpar._torch.transforms import untransformed
from fpar._trees.containers import Container, build_dataclass, open_container
from fpar._trees.leaves import holds_tensors, is_array
from fpar._trees.structure import MAX_DEPTH

OWN = object()  # A leaf that is not sent. The reader gets what it has in that place itself.
_JSON = (type(None), bool, int, float, str)
_ITERABLE = {cls.__name__: cls for cls in (list, tuple, set, frozenset, torch.Size)}


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def loaded_class(name: str) -> Any:
    """The class with this `qualified_name`, if its module has been imported."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in path.split("."):
        found = getattr(found, "__dict__", {}).get(step)  # A lazy module's getattr would import.
    return found if isinstance(found, type) else None


def torch_name(constant: torch.dtype | torch.layout) -> str:
    return str(constant).removeprefix("torch.")


def torch_constant(name: str) -> Any:
    found = vars(torch)[name]
    if not isinstance(found, (torch.dtype, torch.layout)):
        raise ValueError(f"fpar.distributed: {name!r:.60} is not a dtype or a layout.")
    return found


class Encoder:
    """Writes one tree."""

    def __init__(self) -> None:
        self._tensors: dict[int, tuple[int, Tensor]] = {}

    def __call__(self, node: Any, depth: int = 0) -> Any:
        cls = type(node)
        if cls in _JSON:
            return node
        if depth > MAX_DEPTH:
            raise ValueError("fpar.distributed: a tree is nested too deeply, or contains itself.")
        each = lambda values: [self(value, depth + 1) for value in values]
        if isinstance(node, Tensor):
            number, _ = self._tensors.setdefault(id(node), (len(self._tensors), node))
            return ["tensor", number, torch_name(node.dtype), _shape(node), torch_name(node.layout)]
        if _ITERABLE.get(cls.__name__) is cls:
            return ["items", cls.__name__, each(node)]
        if cls is PackedSequence:
            return ["packed", node.batch_sizes.tolist(), each([node[0], *node[2:]])]
        if opened := open_container(node):
            container, children = opened
            name, context = qualified_name(cls), _identity(container.context)
            return ["container", name, context, each(container.keys), each(children)]
        if is_array(node) and node.dtype.hasobject:
            return ["objects", list(node.shape), each(node.flat)]
        return _encode_leaf(node)


def _encode_leaf(leaf: Any) -> Any:
    cls, numpy = type(leaf), sys.modules.get("numpy")
    if leaf is OWN:
        return ["own"]
    if cls is bytes:
        return ["bytes", base64.b64encode(leaf).decode()]
    if cls is complex:
        return ["complex", leaf.real, leaf.imag]
    if cls is torch.dtype:
        return ["dtype", torch_name(leaf)]
    if cls is torch.device:
        return ["device", str(leaf)]
    if isinstance(leaf, pathlib.PurePath):
        return ["path", isinstance(leaf, pathlib.Path), str(leaf)]
    if isinstance(leaf, Enum):
        return ["enum", qualified_name(cls), leaf.name]
    if numpy and isinstance(leaf, (numpy.ndarray, numpy.generic)) and leaf.dtype.names is None:
        shape = list(leaf.shape) if is_array(leaf) else None
        return ["array", leaf.dtype.str, shape, base64.b64encode(leaf.tobytes()).decode()]
    return ["object", qualified_name(cls), None if holds_tensors(leaf) else _identity(leaf)]


class Decoder:
    """Reads one tree.

    Args:
        where: The start of an error message.
        mimic: Give the reader's own tensors, where they fit, rather than stand-ins.
    """

    def __init__(self, where: str, mimic: bool = False) -> None:
        self._where, self._mimic = where, mimic
        self._tensors: dict[int, Tensor] = {}

    def __call__(self, data: Any, own: Any) -> Any:
        """The tree, given the reader's `own` counterpart of it."""
        if type(data) is not list:
            return data
        return getattr(self, f"_read_{data[0]}")(own, *data[1:])

    def _read_tensor(
        self, own: Any, number: int, name: str, shape: list[int], layout: str
    ) -> Tensor:
        if number not in self._tensors:
            dtype = torch_constant(name)
            fits = isinstance(own, Tensor) and own.dtype == dtype and _shape(own) == shape
            if not (self._mimic and fits):
                own = _stand_in(shape, dtype, torch_constant(layout))
            self._tensors[number] = own
        return self._tensors[number]

    def _read_items(self, own: Any, name: str, items: list[Any]) -> Any:
        ours = own if isinstance(own, (list, tuple)) and own else [None]
        return _ITERABLE[name]([self(x, ours[min(i, len(ours) - 1)]) for i, x in enumerate(items)])

    def _read_packed(self, own: Any, sizes: list[int], children: list[Any]) -> PackedSequence:
        ours = [own[0], *own[2:]] if type(own) is PackedSequence else [None] * 3
        data, *indices = map(self, children, ours)
        batch_sizes = torch.tensor(sizes, dtype=torch.long, device="cpu")
        return PackedSequence._make((data, batch_sizes, *indices))

    def _read_container(
        self, own: Any, name: str, context: Any, keys: list[Any], children: list[Any]
    ) -> Any:
        opened = open_container(own)
        ours = dict(zip(opened[0].keys, opened[1])) if opened else {}
        keys = self._read_items(list(ours), "list", keys)
        values = [self(child, ours.get(key)) for key, child in zip(keys, children)]
        if opened and _is_like(opened[0], name, context, keys):
            return opened[0].build(values)
        cls = self._class(own, name)
        if cls is not None and issubclass(cls, tuple) and hasattr(cls, "_make"):
            return cls._make(values)
        if cls is not None and issubclass(cls, Mapping):
            twin = dict.__new__(cls) if issubclass(cls, dict) else cls({})
            for key, value in zip(keys, values):
                twin[key] = value
            return twin
        if cls is None or context is not None or not dataclasses.is_dataclass(cls):
            raise self._cannot_travel(name)
        return build_dataclass(cls, keys, values)  # type: ignore[arg-type]

    def _read_objects(self, own: Any, shape: list[int], items: list[Any]) -> Any:
        array = sys.modules["numpy"].empty(len(items), dtype=object)
        for i, item in enumerate(self._read_items(is_array(own) and list(own.flat), "list", items)):
            array[i] = item
        return array.reshape(shape)

    def _read_array(self, own: Any, dtype: str, shape: list[int] | None, data: str) -> Any:
        array = sys.modules["numpy"].frombuffer(bytearray(base64.b64decode(data)), dtype)
        return array[0] if shape is None else array.reshape(shape)

    def _read_enum(self, own: Any, name: str, member: str) -> Any:
        cls = self._class(own, name)
        if cls is None or not issubclass(cls, Enum) or member not in cls.__members__:
            raise self._cannot_travel(name)
        return cls[member]

    def _read_object(self, own: Any, name: str, identity: str | None) -> Any:
        if identity is None or _encode_leaf(own) != ["object", name, identity]:
            raise self._cannot_travel(name)
        return own

    def _read_own(self, own: Any) -> Any:
        return own

    def _read_bytes(self, own: Any, data: str) -> bytes:
        return base64.b64decode(data)

    def _read_complex(self, own: Any, real: float, imaginary: float) -> complex:
        return complex(real, imaginary)

    def _read_dtype(self, own: Any, name: str) -> torch.dtype:
        return torch_constant(name)

    def _read_device(self, own: Any, name: str) -> torch.device:
        return torch.device(name)

    def _read_path(self, own: Any, concrete: bool, text: str) -> pathlib.PurePath:
        return pathlib.Path(text) if concrete else pathlib.PurePath(text)

    def _class(self, own: Any, name: str) -> Any:
        return type(own) if qualified_name(type(own)) == name else loaded_class(name)

    def _cannot_travel(self, name: str) -> TypeError:
        return TypeError(
            f"{self._where} has a {name.rpartition(':')[2].rpartition('.')[2]} that fpar cannot "
            "open, and that is not the same in every process. Only tensors, arrays, text, numbers "
            'and containers of them can travel: use those, or leave it where it is with "keep".'
        )


def _stand_in(shape: list[int], dtype: torch.dtype, layout: torch.layout) -> Tensor:
    with untransformed():
        if layout in (torch.strided, torch.sparse_coo):
            return torch.empty(shape, dtype=dtype, layout=layout, device="meta")
        indices = torch.empty(0, dtype=torch.long, device="meta")
        blocks = [1, 1] if layout in (torch.sparse_bsr, torch.sparse_bsc) else []
        values = torch.empty([0, *blocks], dtype=dtype, device="meta")
        return torch.sparse_compressed_tensor(
            indices, indices, values, shape, layout=layout, device="meta", check_invariants=False
        )


def _shape(tensor: Tensor) -> list[int]:
    if tensor.is_nested:
        raise TypeError("fpar.distributed: a nested tensor cannot be sent. Pad it, or unbind it.")
    return list(tensor.shape)


def _is_like(container: Container, name: str, context: Any, keys: list[Any]) -> bool:
    ours = qualified_name(container.type), _identity(container.context), list(container.keys)
    return ours == (name, context, keys)


def _identity(value: Any) -> str | None:
    """Text that is equal for equal objects. The pickle is only hashed."""
    if value is None:
        return None
    text = repr(value).encode(errors="replace")
    if b" at 0x" in text:
        try:
            text = pickle.dumps(value)
        except Exception:  # A local class or a lambda, as a rule.
            text = repr(
                [getattr(value, "__qualname__", ""), getattr(value, "__dict__", 0)]
            ).encode()
    return hashlib.blake2b(text, digest_size=8).hexdigest()
