"""Snapshot the state that a function can reach, find what it has changed, and restore it."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fpar._lanes.state.compare import same_values
from fpar._testing.reachable import ABSENT, Found, Holder, walk
from fpar._torch.context import without_modes
from fpar._torch.memory import is_ordinary
from fpar._torch.modules.labels import ORIGINAL
from fpar._torch.modules.objects import ATOMS, are_same
from fpar._torch.transforms import set_version, unwrapped, versions

# A larger tensor that belongs to no Module is assumed to be a data set, and is not copied.
_MAX_UNOWNED_ELEMENTS = 1 << 24


class Change(NamedTuple):
    """A tensor that was written in place, or an entry of a holder that was given another value."""

    holder: Holder | None
    key: Any
    old: Any
    new: Any
    in_place: bool


class _TensorSnapshot(NamedTuple):
    found: Found
    values: Tensor  # A copy on the CPU.
    memory: Tensor  # The tensor's original `.data`, which the function may replace.
    version: int
    requires_grad: bool
    grad: tuple[Tensor, Tensor] | None  # The gradient itself, and a copy of its values.


class SharedState:
    """A snapshot of the objects that can be reached from some roots, which are passed by name.

    Attributes:
        called: The ids of the Modules that a functional call has run since the last `restore`.
    """

    def __init__(self, **roots: object) -> None:
        self.called: set[int] = set()
        self._seen: dict[int, object] = {}
        self._holders: list[tuple[Holder, dict[Any, Any]]] = []
        self._tensors: list[_TensorSnapshot] = []
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._late: set[int] = set()  # The ids of Modules that were found only when called.
        self._lock = threading.Lock()
        for name, root in roots.items():
            self._add(root, name, late=False)
        self._stores = [holder.store for holder, _ in self._holders]

    def note_call(self, module: nn.Module) -> None:
        """Record that a functional call is about to run a Module, and snapshot it if it is new."""
        if ORIGINAL not in vars(module):
            with self._lock:
                self.called.update(map(id, module.modules()))
                self._add(module, type(module).__name__, late=True)

    def _add(self, root: object, path: str, late: bool) -> None:
        with without_modes():
            for item in walk(root, path, self._seen):
                if isinstance(item, Holder):
                    if late:
                        self._late.add(id(item.module))
                    # When a Module is found late, the function may already have made temporary
                    # changes to its plain attributes. Those must not be saved as the originals.
                    if not late or item.kind in ("parameter", "buffer"):
                        self._holders.append((item, item.read()))
                elif isinstance(item.value, torch.Generator):
                    self._generators.append((item.value, item.value.get_state()))
                elif _can_save(item):
                    tensor = item.value
                    values, (version,) = tensor.detach().to("cpu", copy=True), versions([tensor])
                    grad = tensor.grad if tensor.is_leaf else None
                    kept = None if grad is None else (grad, grad.detach().clone())
                    saved = _TensorSnapshot(
                        item, values, tensor.data, version, tensor.requires_grad, kept
                    )
                    self._tensors.append(saved)

    def is_lasting(self, change: Change, called_in_both: set[int]) -> bool:
        """Return False for a change to a Module that a single run of the function created."""
        module = id(change.holder and change.holder.module)
        return module not in self._late or module in called_in_both

    def references(self) -> list[Any]:
        """Return the objects that the holders refer to.

        This is a cheap way to detect an assignment: the list stays the same until there is one.
        """
        return gc.get_referents(*self._stores)

    def assignments(self) -> Iterator[tuple[str, Change]]:
        """Yield the path and the change of each entry whose value differs from the snapshot."""
        for holder, before in list(self._holders):
            now = holder.read()
            for key in before | now:
                old, new = before.get(key, ABSENT), now.get(key, ABSENT)
                listed = not isinstance(holder.store, (dict, CellType))
                if not (are_same(old, new) if listed else is_same(old, new)):
                    yield holder.path_of(key), Change(holder, key, old, new, False)

    def changes(self) -> dict[str, Change]:
        """Return all assignments and in-place writes, by path. Their new tensors are copies."""
        with without_modes():
            found = {
                saved.found.path: Change(saved.found.holder, None, saved.values, new, True)
                for saved in self._tensors
                if (new := _if_written(saved)) is not None
            }
            for path, change in self.assignments():
                new = change.new
                found[path] = change._replace(new=_copy(new) if isinstance(new, Tensor) else new)
        return found

    def reseed(self, seed: int) -> None:
        for generator, _ in self._generators:
            generator.manual_seed(seed)

    def restore(self, keep: Callable[[Change], bool] | None = None) -> None:
        """Undo the changes, except the assignments that `keep` selects.

        The function's own variables, and containers outside Modules such as logs, are left alone.
        """
        self.called = set()
        for _, change in list(self.assignments()):
            holder = change.holder
            assert holder is not None
            is_attribute = holder.dotted and holder.path and isinstance(holder.store, dict)
            if (holder.module is not None or is_attribute) and not (keep and keep(change)):
                holder.write(change.key, change.old)
        for generator, state in self._generators:
            generator.set_state(state)
        with without_modes():
            for saved in self._tensors:
                tensor = saved.found.value
                if _if_written(saved) is not None:
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.data = saved.memory
                        tensor.data.copy_(saved.values)
                set_version(tensor, saved.version)
                if tensor.is_leaf and tensor.requires_grad != saved.requires_grad:
                    tensor.requires_grad_(saved.requires_grad)
                if tensor.is_leaf:
                    tensor.grad = saved.grad and saved.grad[0].copy_(saved.grad[1])


def is_same(a: object, b: object) -> bool:
    """Return whether these are one object, or equal immutable values of the same type."""
    return a is b or (type(a) in ATOMS and type(a) is type(b) and a == b)


def _can_save(found: Found) -> bool:
    tensor = found.value
    if not is_ordinary(tensor) or tensor.is_meta or unwrapped(tensor) is not tensor:
        return False
    return tensor.numel() <= _MAX_UNOWNED_ELEMENTS or bool(
        found.holder and found.holder.module is not None
    )


def _copy(tensor: Tensor) -> Tensor:
    return unwrapped(tensor).detach().to("cpu", copy=True)


def _if_written(saved: _TensorSnapshot) -> Tensor | None:
    """Return a copy of the tensor if its values differ from the saved ones, and otherwise None."""
    now = saved.found.value.detach().cpu()
    return None if same_values(now, saved.values) else now.clone()
