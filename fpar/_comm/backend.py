"""What a back end supplies, whether its lanes are threads or processes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Container, Sequence
from typing import Protocol

from torch import Tensor

from fpar._comm.communicator import BackendCommunicator
from fpar._comm.moves import Moves
from fpar._comm.pieces import PieceExchange, Store
from fpar._devices.grid import Grid
from fpar._torch.random import Seeds


class Reducer(Protocol):
    """Adds up the lanes' gradients and losses for one training step, starting during backward."""

    def backward(
        self,
        lane: int,
        loss: Tensor,
        scale: float,
        replicas: list[Tensor],
        pieces: list[Tensor],
        has_collectives: bool,
    ) -> None:
        """In a lane, run the step's last backward, which is that of `scale * loss`.

        Args:
            replicas: The leaves whose gradients are summed over lanes. Their `.grad` may hold the
                gradients of earlier micro-batches, and is None afterwards.
            pieces: The leaves whose gradients are not summed, and stay in their `.grad`.
            has_collectives: Whether the lane has used any, so that its backward may too.
        """

    def add_loss(self, lane: int, loss: Tensor) -> None:
        """In a lane, after `backward`, give the lane's detached term of the total loss."""

    def losses(self) -> list[Tensor]:
        """Every lane's term of the total loss, on the output device. Call this before `result`."""

    def result(self) -> tuple[Tensor, list[Tensor | None]]:
        """The total loss and each replica's gradient, on the output device.

        A gradient is None if no lane had one.
        """

    def copies(self) -> dict[int, dict[int, Tensor]]:
        """After `result`, the copies of gradients that lanes have already, by position and lane.

        Each has memory that no other lane's copy uses. The caller makes any others that it needs.
        """


class Communicators(Protocol):
    """Connects the lanes to each other for one run. A communicator is made when it is needed."""

    @property
    def failed_elsewhere(self) -> Container[int]:
        """The lanes that raised only because another one failed or disagreed."""

    def for_slice(self, lane: int, grid: Grid, lanes: Sequence[int]) -> BackendCommunicator:
        """A new communicator for a slice that the lane is in, given the slice's axes and lanes."""

    def leave(self, lane: int, error: BaseException | None) -> None:
        """Say that the lane has returned or has raised `error`, so that nobody waits for it."""


class Backend(Moves):
    """The lanes of a call: the four moves, and what it takes to run a function in each lane."""

    cpu_lanes = 0  # How many CPU lanes share this process's cores.
    is_distributed = False  # Whether the lanes are the processes of a job.
    smallest_bucket: int  # The fewest bytes of sharded tensors that are worth a message.

    @abstractmethod
    def subset(self, lanes: Sequence[int], grid: Grid) -> Backend:
        """A back end with only these lanes, which are numbered from 0 and form `grid`."""

    @abstractmethod
    def communicators(self, seeds: Seeds | None) -> Communicators:
        """Get ready for one run of the lanes, and return what connects them.

        Args:
            seeds: The run's seeds, if some lanes must draw the same numbers. Every process then
                gets those of the first.
        """

    @abstractmethod
    def reducer(self, resident: range) -> Reducer:
        """A new reducer, for one training step.

        Args:
            resident: The positions of the replicas whose gradients every lane will want a copy of.
        """

    @abstractmethod
    def piece_exchange(
        self, store: Store, active: Sequence[int], has_gradients: bool
    ) -> PieceExchange:
        """A new exchange for one run, in which only the `active` lanes of this back end run."""

    @abstractmethod
    def finish(self, flags: set[str]) -> set[str]:
        """End a run in which this process's lanes succeeded, and return every process's flags.

        It raises if a lane of another process failed.
        """
