"""Tell kinds of leaf apart."""

from __future__ import annotations

import gc
import os
import sys
import types
from typing import Any

from torch import Tensor

_TEXT = (str, bytes, os.PathLike)
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_SEARCH_DEPTH, _SEARCH_WIDTH = 6, 10_000


def is_array(value: Any) -> bool:
    """Whether this is a NumPy array. NumPy is optional, and never imported here."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def is_number(value: Any) -> bool:
    if isinstance(value, (int, float, complex)):
        return True
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, (numpy.number, numpy.bool_))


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
