"""What a Module's call needs from the lane that it runs in. `_lanes/state` implements these."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from fpar._torch.modules.labels import Label, Location, Table
from fpar._torch.modules.objects import Container
from fpar._torch.modules.settings import ModuleSettings


class AliasOwner(Protocol):
    """What a copy-on-write alias reports to."""

    read: set[int]  # The ids of the aliases whose values have been used.

    def before_write(self, tensor: Tensor, in_place: bool) -> Tensor:
        """Move the alias to the lane's own copy of its memory, and return that copy."""

    def origin(self, tensor: Tensor) -> Tensor:
        """Return the caller's tensor that the alias stands for, which may be the alias itself."""

    def set_requires_grad(self, tensor: Tensor, value: bool) -> None:
        """Change `requires_grad` as if the alias were the caller's tensor."""


class WeightAliases(Protocol):
    """The copy-on-write aliases of one call of a Module."""

    read: set[int]  # The ids of the aliases whose values have been used.

    def make(
        self,
        tensors: Sequence[Tensor],
        locations: Sequence[Location],
        describe: Callable[[Table, str], Label],
        *,
        owned_by_module: bool,
        move: bool,
        notes_reads: bool = False,
    ) -> list[Tensor]:
        """Return an alias of each tensor. A tensor that was seen before gets the same one again.

        Args:
            tensors: The tensors to protect from writes.
            locations: Where each tensor is in the replica.
            describe: Gives the label for a location. It is called only when a label is needed.
            owned_by_module: Whether the tensors are the Module's own, rather than passed to it.
            move: Whether to move the tensors to the lane's device.
            notes_reads: Whether to record in `read` each alias whose values an op uses.
        """

    def note_copies(self, buffers: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
        """Have `make` return the lane's copy, if it is asked for one of these buffers."""

    def has(self, tensor: Tensor) -> bool:
        """Return whether the tensor is one of these aliases."""

    def rebind(self, old: Tensor, new: Tensor) -> None:
        """Record that the Module assigned `new` in place of the alias `old`."""

    def commit(self, keep_flags: bool) -> None:
        """Record the Module's writes after it has returned, or raise for one that was a race.

        Args:
            keep_flags: Whether the Module's own tensors get their aliases' `requires_grad`.
        """

    def close(self) -> None:
        """Turn the aliases into ordinary tensors. Call this even if the Module has raised."""


class ModuleState(Protocol):
    """One lane's part of the state of the Modules that a map uses."""

    had_all_rows: set[int]  # The ids of the Modules that have run under `whole_batch`.
    on_return: list[Callable[[], None]]  # These run in order when the user's function returns.

    @property
    def is_distributed(self) -> bool:
        """Whether the lane is a process of a job."""

    def acquire_lock(self) -> None:
        """Stop the other lanes of this process until the user's function returns in this one."""

    def begin_call(self, settings: ModuleSettings | None, may_write: bool) -> WeightAliases | None:
        """Begin a call of a Module, and return its aliases if the weights need any.

        Args:
            settings: The Module's attributes, or None if no other lane can have this Module.
            may_write: Whether the call could write to a tensor that is not a buffer.
        """

    def end_call(self) -> None:
        """Record that the Module has returned."""

    def owner_of(self, alias: Tensor) -> AliasOwner | None:
        """Return the owner of an alias, if a call that is running in this lane made it."""

    def to_device(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return a Module's own tensors on the lane's device."""

    def copy_buffers(
        self, buffers: Sequence[Tensor], labels: Sequence[Label], shared: Sequence[bool]
    ) -> list[Tensor]:
        """Return the lane's copies of buffers. `shared` marks those that are the Module's own."""

    def own_generator(self, generator: torch.Generator) -> torch.Generator:
        """Return the generator that this lane uses in place of one that a Module holds."""

    def rebind(self, old: Tensor, new: Tensor, label: Label) -> None:
        """Record that the Module assigned `new` in place of `old`, the lane's copy of a buffer."""

    def note_dropped(self, label: Label) -> None:
        """Record that the call registered a buffer which the Module will not get."""

    def assign(self, module: nn.Module, table: Table, name: str, value: object) -> None:
        """Set an entry in a dict of the user's Module, in a way that a failed map can undo."""

    def before_refill(self, container: Container) -> None:
        """Save the contents of one of the Module's containers, for a failed map to restore."""

    def note_published(self, tensors: Iterable[Tensor]) -> None:
        """Record that the lane is storing these tensors of its own in the user's Module."""

    def compare_attribute(self, label: Label, tensors: list[Tensor], is_metric: bool) -> None:
        """Check, when the map ends, that all lanes gave these values to a stateful attribute."""
