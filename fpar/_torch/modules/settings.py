"""The plain attributes of a Module and its submodules, as one call found them."""

from __future__ import annotations

import functools
from collections.abc import Container, Hashable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from fpar._torch.modules.objects import are_same

_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}


class _Unset:
    def __repr__(self) -> str:
        return "unset"


_UNSET = _Unset()


class ModuleSettings:
    """A snapshot that is cheap to take and to compare, since it is needed on every call.

    Attributes:
        modules: The Module that was called, and then its submodules.
        prefixes: The path of each.
        names: The names of each one's attributes.
        values: The values of all their attributes, in the same order.
        derived: The ids of Modules with the names of attributes that torch's own code assigns.
    """

    __slots__ = ("derived", "modules", "names", "prefixes", "values")

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self.prefixes: list[str] = []
        self.names: list[tuple[str, ...]] = []
        self.values: list[Any] = []
        self.derived: set[tuple[int, str]] = set()

    @property
    def root(self) -> nn.Module:
        return self.modules[0]

    def is_identical_to(self, other: ModuleSettings) -> bool:
        return are_same(self.values, other.values)

    def differences(
        self, other: ModuleSettings, ignored: Container[Hashable]
    ) -> Iterator[tuple[Hashable, str]]:
        """Each attribute that differs, as its Module's id and its name, with a description."""
        theirs = {prefix: (module, state) for prefix, module, state in other._states()}
        root = type(self.root).__name__
        for prefix, module, ours in self._states():
            found, state = theirs.get(prefix, (None, {}))
            if found is not module:
                yield prefix, f"calls of one {root} saw different submodules at {prefix[:-1]!r}"
                return
            if module._backward_hooks or module._backward_pre_hooks:  # They may store in it.
                continue
            for name in ours | state:
                key, default = (id(module), name), getattr(type(module), name, _UNSET)
                if name in _TORCHS_OWN or key in ignored or key in self.derived:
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

    def _states(self) -> Iterator[tuple[str, nn.Module, dict[str, Any]]]:
        values = iter(self.values)
        for prefix, module, names in zip(self.prefixes, self.modules, self.names):
            yield prefix, module, dict(zip(names, islice(values, len(names))))


def tables_of(module: nn.Module) -> list[tuple[str, dict[str, Any], frozenset[str]]]:
    """The dicts that hold a Module's contents, each with its kind and the names to leave alone."""
    state, none = vars(module), frozenset[str]()
    if isinstance(module, torch.jit.ScriptModule):  # Its state is in C++.
        return []
    return [
        ("parameter", state["_parameters"], none),
        ("buffer", state["_buffers"], none),
        ("attribute", state["_modules"], none),
        ("attribute", state, _TORCHS_OWN),
    ]


def _equal(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Tensor):  # Comparing on an accelerator would make the host wait.
        return a.is_cpu and b.is_cpu and a.layout == torch.strided and torch.equal(a, b)
    try:
        return bool(a == b)
    except (RuntimeError, ValueError):  # They hold tensors or arrays.
        return False


def _describe(value: Any) -> str:
    return (
        f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.60}"
    )
