"""Record the plain attributes of a Module as one call found them, to detect races on them."""

from __future__ import annotations

import functools
from collections.abc import Container, Hashable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from fpar._torch.modules.labels import Table
from fpar._torch.modules.objects import are_same

_INTERNAL_NAMES = frozenset(vars(nn.Module())) - {"training"}


class _Unset:
    def __repr__(self) -> str:
        return "unset"


_UNSET = _Unset()


class ModuleSettings:
    """A snapshot of the attributes of a Module and its submodules.

    Every call needs one, so it is kept in flat lists that are cheap to fill and to compare.

    Attributes:
        records: The Module that was called and then its submodules, each with its path and the
            names of its attributes.
        values: The values of all their attributes, in the same order.
        derived: The attributes that torch's own code assigns, each as a Module's id and a name.
    """

    __slots__ = ("derived", "records", "values")

    def __init__(self) -> None:
        self.records: list[tuple[nn.Module, str, tuple[str, ...]]] = []
        self.values: list[Any] = []
        self.derived: set[tuple[int, str]] = set()

    @property
    def root(self) -> nn.Module:
        return self.records[0][0]

    def is_identical_to(self, other: ModuleSettings) -> bool:
        """Return whether both snapshots hold the very same objects."""
        return are_same(self.values, other.values)

    def differences(
        self, other: ModuleSettings, ignored: Container[Hashable]
    ) -> Iterator[tuple[Hashable, str]]:
        """Yield a key and a description for each attribute that differs.

        The key is the id of the attribute's Module and its name. Keys in `ignored` are skipped.
        """
        theirs = {prefix: (module, state) for prefix, module, state in other._states()}
        root = type(self.root).__name__
        for prefix, module, ours in self._states():
            found, state = theirs.get(prefix, (None, {}))
            if found is not module:
                yield prefix, f"calls of one {root} saw different submodules at {prefix[:-1]!r}"
                return
            # Backward hooks get the Module itself, so they may legitimately store values in it.
            if module._backward_hooks or module._backward_pre_hooks:
                continue
            for name in ours | state:
                key, default = (id(module), name), getattr(type(module), name, _UNSET)
                if name in _INTERNAL_NAMES or key in ignored or key in self.derived:
                    continue
                a, b = ours.get(name, default), state.get(name, default)
                if not (_equal(a, b) or isinstance(default, functools.cached_property)):
                    yield (
                        key,
                        (
                            f"one call of a {root} saw its attribute {prefix + name!r} as "
                            f"{_describe(a)}, and another as {_describe(b)}"
                        ),
                    )

    def _states(self) -> Iterator[tuple[str, nn.Module, Table]]:
        values = iter(self.values)
        for module, prefix, names in self.records:
            yield prefix, module, dict(zip(names, islice(values, len(names))))


def tables_of(module: nn.Module) -> list[tuple[str, Table, frozenset[str]]]:
    """Return the dicts that hold a Module's contents, each with its kind and names to ignore."""
    state, none = vars(module), frozenset[str]()
    if isinstance(module, torch.jit.ScriptModule):  # Its state is in C++.
        return []
    return [
        ("parameter", state["_parameters"], none),
        ("buffer", state["_buffers"], none),
        ("attribute", state["_modules"], none),
        ("attribute", state, _INTERNAL_NAMES),
    ]


def _equal(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Tensor):  # Comparing on an accelerator would make the CPU wait for it.
        return a.is_cpu and b.is_cpu and a.layout == torch.strided and torch.equal(a, b)
    try:
        return bool(a == b)
    except (RuntimeError, ValueError):  # They hold tensors or arrays.
        return False


def _describe(value: object) -> str:
    return (
        f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.60}"
    )
