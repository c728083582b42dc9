"""Tell the kinds of leaf apart, and keep a leaf's kind when it is copied or split."""

from __future__ import annotations

import gc
import numbers
import os
import sys
import types
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

PLAIN_TENSORS = frozenset({Tensor, Parameter})
_TEXT = (str, bytes, os.PathLike)
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_SEARCH_DEPTH, _SEARCH_WIDTH = 6, 10_000


def is_array(value: Any) -> bool:
    """Whether this is a NumPy array. NumPy is optional, and never imported here."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def is_masked(value: Any) -> bool:
    masked = sys.modules.get("numpy.ma")
    return masked is not None and isinstance(value, masked.MaskedArray)


def is_number(value: Any) -> bool:
    if isinstance(value, (int, float, complex)):
        return True
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, (numpy.number, numpy.bool_))


def number_as_tensor(number: Any, device: torch.device) -> Tensor:
    """Return `torch.tensor(number, device=device)`, without the copy that makes the host wait."""
    on_cpu = torch.tensor(number, device="cpu")
    return torch.full((), on_cpu.item(), dtype=on_cpu.dtype, device=device)


def is_integer(value: Any) -> bool:
    """Whether this is an integer of Python's or NumPy's. A bool does not count."""
    return type(value) is int or (isinstance(value, numbers.Integral) and type(value) is not bool)


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_sequence(value: Any) -> bool:
    return type(value) is list or type(value) is tuple


def is_text(values: Any) -> bool:
    """Whether this is a list or tuple of strings or paths, some of which may be missing."""
    return (
        is_sequence(values)
        and all(value is None or isinstance(value, _TEXT) for value in values)
        and any(value is not None for value in values)
    )


def holds_tensors(value: Any) -> bool:
    """Whether an object that fpar cannot open has tensors or arrays not far inside it."""
    if value is None or isinstance(value, (int, float, str)):
        return False
    level, seen = [value], {id(value)}
    for _ in range(_SEARCH_DEPTH):
        inside = gc.get_referents(*(x for x in level if not isinstance(x, _CODE)))
        level = list({id(x): x for x in inside if id(x) not in seen}.values())[:_SEARCH_WIDTH]
        if any(issubclass(type(x), Tensor) or is_array(x) for x in level):
            return True
        seen.update(map(id, level))
    return False


def as_tensor(array: Any) -> Any:
    """A NumPy array as a tensor, or as it is if no tensor could hold it."""
    dtype = array.dtype
    extended = dtype.char in "gG"  # Long doubles.
    if dtype.kind not in "biufc" or extended or is_masked(array):
        return array
    regular = all(stride >= 0 and stride % dtype.itemsize == 0 for stride in array.strides)
    if not (regular and dtype.isnative and array.flags.writeable and array.flags.aligned):
        array = array.astype(dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def keep_subclass(new: Any, old: Any) -> Any:
    """Give `new`, which is a piece or a copy of `old`, the subclass and attributes of `old`.

    Some subclasses lose their type in most ops, and torch carries no attributes through an op.
    Attributes that may have an entry for each row, such as tensors and lists, are left out.
    """
    cls = type(old)
    if new is old or cls in PLAIN_TENSORS or not isinstance(old, Tensor):
        return new
    if issubclass(cls, Parameter) or cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return new  # Ops on a parameter give plain tensors, and a wrapper keeps its own type.
    if type(new) is not cls:
        new = new.as_subclass(cls)
    for name, value in vars(old).items():
        if not (isinstance(value, (Tensor, list)) or is_array(value) or holds_tensors(value)):
            vars(new).setdefault(name, value)
    return new
