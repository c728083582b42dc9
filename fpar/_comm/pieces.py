"""What a back end supplies so that lanes can use sharded tensors: see `fpar.shard`.

Each lane of a slice along the *storage axis* holds one piece of every such tensor. A lane fetches
the others' pieces a bucket at a time, and sends each of them its part of the gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fpar._devices.grid import Grid
from fpar._trees.reductions import accumulable


class Sharded(NamedTuple):
    """One sharded tensor, as the lanes of one slice have it.

    Attributes:
        name: Its path, for errors.
        shape: Its shape in the user's function.
        dim: The dimension that is divided into pieces. A 0-d tensor counts as a vector of one.
        sizes: The length of each piece, by the position of its owner in the slice.
    """

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    dim: int
    sizes: tuple[int, ...]

    def piece_shape(self, owner: int) -> list[int]:
        shape = list(self.shape or (1,))
        shape[self.dim] = self.sizes[owner]
        return shape

    def cut(self, whole: Tensor) -> Sequence[Tensor]:
        """Return a view of each owner's part."""
        return (whole if whole.ndim else whole[None]).split_with_sizes(self.sizes, self.dim)

    def join(self, pieces: Sequence[Tensor]) -> Tensor:
        """Return a new, contiguous tensor from all the pieces."""
        return torch.cat(list(pieces), self.dim).contiguous().view(self.shape)


class Store(NamedTuple):
    """All the tensors of one call that are sharded over one axis.

    Attributes:
        grid: That of all the lanes, including any that are idle.
        tensors: The tensors by number, for each lane that this process runs.
        pieces: The pieces that each such lane holds, by the same numbers.
        buckets: The numbers of the tensors that are fetched together.
    """

    grid: Grid
    axis: int
    tensors: Mapping[int, Sequence[Sharded]]
    pieces: Mapping[int, Sequence[Tensor]]
    buckets: Sequence[Sequence[int]]


class PieceExchange(Protocol):
    """Moves the pieces and the gradients of one `Store` during one run of the lanes.

    Lanes may fetch different buckets and push different gradients, in any order. `lane` is always
    a position among the lanes that run.
    """

    def fetch(self, lane: int, bucket: int, ahead: bool) -> Callable[[], list[Tensor]] | None:
        """Start to gather a bucket, and return a function that waits for its whole tensors.

        With `ahead`, they are not needed yet. The result is then None if nothing is gained by
        starting early.
        """

    def push(self, lane: int, grads: dict[int, Tensor]) -> None:
        """Add each of these whole gradients to its owners' sums. The dict may be emptied."""

    def finish(self, lane: int, order: Sequence[int]) -> bool:
        """Serve the other lanes until all of them have finished.

        `order` lists the buckets as this lane needed them. The result says whether a later call
        may fetch ahead in that order, and still keep in step with the other lanes.
        """

    def close(self) -> dict[int, dict[int, Tensor]]:
        """In the caller, end the run, and return the sums by owner and by the tensor's number.

        The owners are this process's lanes, including idle ones. Each sum is ready in its owner's
        place, and covers the lanes of that owner's slice.
        """


def accumulate(sums: dict[int, Tensor], number: int, term: Tensor, is_own_memory: bool) -> None:
    """Add a term to the sum for one piece, which is contiguous and in at least single precision.

    Args:
        is_own_memory: Whether the term may become the sum, because nothing else uses its memory.
    """
    if (total := sums.get(number)) is not None:
        total.add_(term)
    elif (wide := accumulable(term).contiguous()) is term and not is_own_memory:
        sums[number] = term.clone()
    else:
        sums[number] = wide
