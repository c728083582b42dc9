"""Record what a function can change outside its arguments, see what it has, and put that back."""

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

_LARGEST_LOOSE = 1 << 24  # A larger tensor outside any Module is taken for a data set.


class Change(NamedTuple):
    """A tensor that has been written, or a place that has been given another value."""

    holder: Holder | None
    key: Any
    old: Any
    new: Any
    in_place: bool


class _Saved(NamedTuple):
    found: Found
    values: Tensor
    memory: Tensor
    version: int
    requires_grad: bool
    grad: tuple[Tensor, Tensor] | None  # The gradient itself, and a copy of its values.


class SharedState:
    """The objects that some roots lead to, as they were at first.

    Attributes:
        called: The ids of the Modules that have been run by a functional call since `restore`.
    """

    def __init__(self, **roots: Any) -> None:
        self.called: set[int] = set()
        self._seen: dict[int, Any] = {}
        self._holders: list[tuple[Holder, dict[Any, Any]]] = []
        self._tensors: list[_Saved] = []
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._late: set[int] = set()  # The Modules that were found only when they were called.
        self._lock = threading.Lock()
        for name, root in roots.items():
            self._add(root, name, late=False)
        self._stores = [holder.store for holder, _ in self._holders]

    def note_call(self, module: nn.Module) -> None:
        if ORIGINAL not in vars(module):
            with self._lock:
                self.called.update(map(id, module.modules()))
                self._add(module, type(module).__name__, late=True)

    def _add(self, root: Any, path: str, late: bool) -> None:
        with without_modes():
            for item in walk(root, path, self._seen):
                if isinstance(item, Holder):
                    if late:
                        self._late.add(id(item.module))
                    # By now the function may have changed a late Module's attributes for a while.
                    if not late or item.kind in ("parameter", "buffer"):
                        self._holders.append((item, item.read()))
                elif isinstance(item.value, torch.Generator):
                    self._generators.append((item.value, item.value.get_state()))
                elif _can_save(item):
                    tensor = item.value
                    values, (version,) = tensor.detach().to("cpu", copy=True), versions([tensor])
                    grad = tensor.grad if tensor.is_leaf else None
                    kept = None if grad is None else (grad, grad.detach().clone())
                    saved = _Saved(item, values, tensor.data, version, tensor.requires_grad, kept)
                    self._tensors.append(saved)

    def is_lasting(self, change: Change, called_in_both: set[int]) -> bool:
        """Whether the change is not to a Module that one run of the function made for itself."""
        module = id(change.holder and change.holder.module)
        return module not in self._late or module in called_in_both

    def references(self) -> list[Any]:
        """A list that is quick to make, and is the same for as long as nothing is assigned."""
        return gc.get_referents(*self._stores)

    def assignments(self) -> Iterator[tuple[str, Change]]:
        for holder, before in list(self._holders):
            now = holder.read()
            for key in before | now:
                old, new = before.get(key, ABSENT), now.get(key, ABSENT)
                listed = not isinstance(holder.store, (dict, CellType))
                if not (are_same(old, new) if listed else is_same(old, new)):
                    yield holder.path_of(key), Change(holder, key, old, new, False)

    def changes(self) -> dict[str, Change]:
        """What differs from the first state, by path. Tensors are copied."""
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
        """Put everything back, except the function's own variables and logs and what to `keep`."""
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


def is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) in ATOMS and type(a) is type(b) and a == b)


def _can_save(found: Found) -> bool:
    tensor = found.value
    if not is_ordinary(tensor) or tensor.is_meta or unwrapped(tensor) is not tensor:
        return False
    return tensor.numel() <= _LARGEST_LOOSE or bool(
        found.holder and found.holder.module is not None
    )


def _copy(tensor: Tensor) -> Tensor:
    return unwrapped(tensor).detach().to("cpu", copy=True)


def _if_written(saved: _Saved) -> Tensor | None:
    """A copy of the tensor, if its values are no longer the saved ones."""
    now = saved.found.value.detach().cpu()
    return None if same_values(now, saved.values) else now.clone()
