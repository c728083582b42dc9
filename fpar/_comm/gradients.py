"""Take gradients out of autograd's leaves, as every reducer does."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter

from torch import Tensor

_grad_of = attrgetter("grad")


def take_gradients(leaves: Sequence[Tensor]) -> list[Tensor | None]:
    """Each leaf's `.grad`, which is left as None."""
    grads = list(map(_grad_of, leaves))
    for leaf, grad in zip(leaves, grads):
        if grad is not None:
            leaf.grad = None
    return grads
