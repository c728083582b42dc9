"""Encode a tree as JSON for another process, leaving out the values of its tensors.

None, booleans, numbers and strings stand for themselves. Every other node becomes a list that
starts with a tag, such as `["tensor", ...]`, which the matching `Decoder._read_<tag>` reads.

Decoding never unpickles or imports anything. A container is rebuilt from the receiver's own tree if
that has a matching container in the same position, and otherwise from a class that is already
loaded. Tensors are decoded as meta tensors.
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
from fpar._trees.specs import torch_name
from fpar._trees.structure import MAX_DEPTH

# A placeholder for a leaf that is not sent. It decodes as the receiver's own leaf in that position.
OWN = object()
# One encoded node: a JSON scalar, or a list that starts with a tag.
Encoded = bool | int | float | str | list[Any] | None
_JSON = (type(None), bool, int, float, str)
_ITERABLE = {cls.__name__: cls for cls in (list, tuple, set, frozenset, torch.Size)}


def qualified_name(cls: type) -> str:
    """Return a name such as "collections:OrderedDict", which `loaded_class` can look up."""
    return f"{cls.__module__}:{cls.__qualname__}"


def loaded_class(name: str) -> type[Any] | None:
    """Return the class with this `qualified_name`, or None if its module is not imported."""
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for step in path.split("."):
        # This reads `__dict__` because `getattr` on a lazy module could import something.
        found = getattr(found, "__dict__", {}).get(step)
    return found if isinstance(found, type) else None


def torch_constant(name: str) -> Any:
    """Return the dtype or the layout that has this `torch_name`."""
    found = vars(torch)[name]
    if not isinstance(found, (torch.dtype, torch.layout)):
        raise ValueError(f"fpar.distributed: {name!r:.60} is not a dtype or a layout.")
    return found


class Encoder:
    """Encodes one tree. A tensor that appears in it twice is decoded as one tensor."""

    def __init__(self) -> None:
        # Each tensor's number, by its id. Holding the tensor keeps the id from being reused.
        self._tensors: dict[int, tuple[int, Tensor]] = {}

    def __call__(self, node: Any, depth: int = 0) -> Encoded:
        cls = type(node)
        if cls in _JSON:
            return node
        if depth > MAX_DEPTH:
            raise ValueError("fpar.distributed: a tree is nested too deeply, or contains itself.")
        encode_all = lambda values: [self(value, depth + 1) for value in values]
        if isinstance(node, Tensor):
            number, _ = self._tensors.setdefault(id(node), (len(self._tensors), node))
            return ["tensor", number, torch_name(node.dtype), _shape(node), torch_name(node.layout)]
        if _ITERABLE.get(cls.__name__) is cls:
            return ["items", cls.__name__, encode_all(node)]
        if cls is PackedSequence:
            return ["packed", node.batch_sizes.tolist(), encode_all([node[0], *node[2:]])]
        if opened := open_container(node):
            container, children = opened
            name, context = qualified_name(cls), _digest(container.context)
            return ["container", name, context, encode_all(container.keys), encode_all(children)]
        if is_array(node) and node.dtype.hasobject:
            return ["objects", list(node.shape), encode_all(node.flat)]
        return _encode_leaf(node)


def _encode_leaf(leaf: Any) -> Encoded:
    """Encode a leaf by value if its type is known, and otherwise by its class and a digest."""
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
    return ["object", qualified_name(cls), None if holds_tensors(leaf) else _digest(leaf)]


class Decoder:
    """Decodes one tree.

    Each `_read_<tag>` method takes the receiver's own node in the same position, followed by the
    fields that come after the tag.

    Args:
        where: The start of an error message, which names the function and the tree.
        mimic: Whether to return the receiver's own tensor, instead of a meta tensor, wherever it
            has the same dtype and shape.
    """

    def __init__(self, where: str, mimic: bool = False) -> None:
        self._where, self._mimic = where, mimic
        self._tensors: dict[int, Tensor] = {}

    def __call__(self, data: Encoded, own: Any) -> Any:
        """Return the decoded tree. `own` is the receiver's counterpart of it."""
        if not isinstance(data, list):
            return data
        return getattr(self, f"_read_{data[0]}")(own, *data[1:])

    def _read_tensor(
        self, own: Any, number: int, name: str, shape: list[int], layout: str
    ) -> Tensor:
        if number not in self._tensors:
            dtype = torch_constant(name)
            fits = isinstance(own, Tensor) and own.dtype == dtype and _shape(own) == shape
            if not (self._mimic and fits):
                own = _meta_tensor(shape, dtype, torch_constant(layout))
            self._tensors[number] = own
        return self._tensors[number]

    def _read_items(self, own: Any, name: str, items: list[Encoded]) -> Any:
        # The sender may have more items. The receiver's last item is the counterpart of those.
        ours = own if isinstance(own, (list, tuple)) and own else [None]
        return _ITERABLE[name]([self(x, ours[min(i, len(ours) - 1)]) for i, x in enumerate(items)])

    def _read_packed(self, own: Any, sizes: list[int], children: list[Encoded]) -> PackedSequence:
        ours = [own[0], *own[2:]] if type(own) is PackedSequence else [None] * 3
        data, *indices = map(self, children, ours)
        batch_sizes = torch.tensor(sizes, dtype=torch.long, device="cpu")
        return PackedSequence._make((data, batch_sizes, *indices))

    def _read_container(
        self, own: Any, name: str, context: str | None, keys: list[Any], children: list[Encoded]
    ) -> Any:
        opened = open_container(own)
        ours = dict(zip(opened[0].keys, opened[1])) if opened else {}
        keys = self._read_items(list(ours), "list", keys)
        values = [self(child, ours.get(key)) for key, child in zip(keys, children)]
        if opened and _matches(opened[0], name, context, keys):
            return opened[0].build(values)
        cls = self._find_class(own, name)
        if cls is not None and issubclass(cls, tuple) and hasattr(cls, "_make"):
            return cls._make(values)
        if cls is not None and issubclass(cls, Mapping):
            kind: type[Any] = cls
            mapping = dict.__new__(kind) if issubclass(cls, dict) else kind({})
            for key, value in zip(keys, values):
                mapping[key] = value
            return mapping
        if cls is None or context is not None or not dataclasses.is_dataclass(cls):
            raise self._cannot_send(name)
        return build_dataclass(cls, keys, values)

    def _read_objects(self, own: Any, shape: list[int], items: list[Encoded]) -> Any:
        array = sys.modules["numpy"].empty(len(items), dtype=object)
        for i, item in enumerate(self._read_items(is_array(own) and list(own.flat), "list", items)):
            array[i] = item
        return array.reshape(shape)

    def _read_array(self, own: object, dtype: str, shape: list[int] | None, data: str) -> Any:
        array = sys.modules["numpy"].frombuffer(bytearray(base64.b64decode(data)), dtype)
        return array[0] if shape is None else array.reshape(shape)

    def _read_enum(self, own: object, name: str, member: str) -> Enum:
        cls = self._find_class(own, name)
        if cls is None or not issubclass(cls, Enum) or member not in cls.__members__:
            raise self._cannot_send(name)
        return cls[member]

    def _read_object(self, own: object, name: str, digest: str | None) -> object:
        """An arbitrary object is never sent, so the receiver must have an equal one."""
        if digest is None or _encode_leaf(own) != ["object", name, digest]:
            raise self._cannot_send(name)
        return own

    def _read_own(self, own: object) -> object:
        return own

    def _read_bytes(self, own: object, data: str) -> bytes:
        return base64.b64decode(data)

    def _read_complex(self, own: object, real: float, imaginary: float) -> complex:
        return complex(real, imaginary)

    def _read_dtype(self, own: object, name: str) -> torch.dtype:
        return torch_constant(name)

    def _read_device(self, own: object, name: str) -> torch.device:
        return torch.device(name)

    def _read_path(self, own: object, concrete: bool, text: str) -> pathlib.PurePath:
        return pathlib.Path(text) if concrete else pathlib.PurePath(text)

    def _find_class(self, own: object, name: str) -> type[Any] | None:
        """Return the named class. `own` is tried first, since a local class cannot be looked up."""
        return type(own) if qualified_name(type(own)) == name else loaded_class(name)

    def _cannot_send(self, name: str) -> TypeError:
        return TypeError(
            f"{self._where} has a {name.rpartition(':')[2].rpartition('.')[2]} that fpar cannot "
            "open, and that is not the same in every process. Only tensors, arrays, text, numbers "
            'and containers of them can travel: use those, or leave it where it is with "keep".'
        )


def _meta_tensor(shape: list[int], dtype: torch.dtype, layout: torch.layout) -> Tensor:
    """Return a meta tensor of any layout, outside any `torch.func` transform."""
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


def _matches(container: Container, name: str, context: str | None, keys: list[Any]) -> bool:
    """Return whether the receiver's container has the encoded class, context and keys."""
    ours = qualified_name(container.type), _digest(container.context), list(container.keys)
    return ours == (name, context, keys)


def _digest(value: object) -> str | None:
    """Return a hash that is equal for equal objects in different processes.

    It hashes the object's repr, or its pickle if the repr contains an address. The pickle is never
    sent or loaded.
    """
    if value is None:
        return None
    text = repr(value).encode(errors="replace")
    if b" at 0x" in text:
        try:
            text = pickle.dumps(value)
        except Exception:  # This is usually an instance of a local class, or a lambda.
            text = repr(
                [getattr(value, "__qualname__", ""), getattr(value, "__dict__", 0)]
            ).encode()
    return hashlib.blake2b(text, digest_size=8).hexdigest()
