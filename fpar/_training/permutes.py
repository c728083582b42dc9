"""Make a lane's loss depend on each `ppermute` that the lane took part in.

A pipeline's first stage has no use for what it receives, and its loss would not lead back to the
`ppermute` that sent its output on. Its backward would then miss the gradient from the next stage.
"""

from __future__ import annotations

from torch import Tensor

from fpar._devices.zeros import zeros_with_no_gradient
from fpar._torch import transforms


class Permutes:
    """The `ppermute` calls of one forward pass. Make it under the transforms that the loss has."""

    def __init__(self) -> None:
        self._depth = transforms.depth()
        self._zeros: dict[object, Tensor] = {}  # A zero that depends on each call.

    def add(self, results: list[Tensor]) -> None:
        """Note what one call returned. All of its results come from one autograd node."""
        result = next((tensor for tensor in results if tensor.grad_fn), None)
        if result is None or result.grad_fn is None or transforms.depth() != self._depth:
            return
        key, zeros = object(), self._zeros
        zeros[key] = zeros_with_no_gradient([result])[0].sum().real

        def forget(_: object) -> None:  # A backward inside the user's function frees the graph.
            zeros.pop(key, None)

        result.grad_fn.register_prehook(forget)

    def attach(self, loss: Tensor) -> Tensor:
        """Return the same loss, with a graph that reaches all the calls."""
        while self._zeros:
            loss = loss + self._zeros.popitem()[1].to(loss)
        return loss
