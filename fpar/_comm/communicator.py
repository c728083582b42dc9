"""How the lanes of one call communicate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor


class Signature(NamedTuple):
    """What a lane says that it is doing. All lanes at a collective must say the same."""

    action: str
    leaves: tuple[tuple[Any, ...], ...] = ()  # The path, dtype and shape of each.


class Communicator(Protocol):
    """How the lanes of one call talk. The tensors that come back are new and differentiable."""

    requests: set[str]  # What this process asks to have done after the lanes. Then, what any does.

    def share(self, lane: Any, signature: Signature, value: Any) -> list[Any]:
        """Every lane's plain data."""

    def sum(self, lane: Any, signature: Signature, tensors: list[Tensor]) -> list[Tensor]:
        """The sums over lanes, with the same bits in each."""

    def exchange(
        self,
        lane: Any,
        signature: Signature,
        columns: list[list[Tensor]],
        to: Sequence[int],
        senders: Sequence[int],
    ) -> list[list[Tensor]]:
        """Send `columns[k]` to lane `to[k]`, and return what each of `senders` sent here."""

    def leave(self, lane: Any, error: BaseException | None) -> None:
        """The lane's function has returned or raised: nobody may wait for it."""

    def conclude(self, errors: dict[int, BaseException]) -> BaseException | None:
        """The error that the call should raise, given those of this process's lanes."""
