"""A tree on its way through a collective."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from typing import Any, Literal

import torch
from torch import Tensor

from fpar._collectives.axis import running_lane
from fpar._comm.communicator import Signature
from fpar._devices.discovery import is_integer
from fpar._trees.leaves import holds_tensors, is_array, is_number
from fpar._trees.structure import flatten


class Operands:
    """A collective's tree. Its leaves go in the order of their paths, whatever the keys' order.

    Args:
        plain: What becomes of leaves that are not tensors. `"reduce"` shares the numbers between
            lanes, `"convert"` makes tensors of them, and `"carry"` shares every such leaf. The
            rest pass through, so they must be the same in every lane.
    """

    def __init__(
        self,
        caller: str,
        tree: Any,
        axis_name: Hashable,
        options: str = "",
        *,
        plain: Literal["reduce", "convert", "carry"] = "reduce",
    ) -> None:
        self.caller, self.lane = caller, running_lane(caller, axis_name, collective=True)
        self.size = len(self.lane.call.backend.devices)
        self._action = f"{caller}({options})" if options else caller
        self._leaves, _, self._structure = flatten(tree, caller, "tree")
        self._paths = list(self._structure.paths())
        self._tensors: list[int] = []
        self._shared: list[int] = []
        self._plain: list[tuple[Any, ...]] = []  # For the header.
        self._uneven: int | None = None  # The dimension on which lanes may differ.
        for i in sorted(range(len(self._paths)), key=self._paths.__getitem__):
            leaf = self._leaves[i]
            if plain == "convert" and is_number(leaf):
                leaf = self._leaves[i] = torch.tensor(leaf, device=self.lane.device)
            if isinstance(leaf, Tensor):
                self._tensors.append(i)
            elif is_array(leaf) or holds_tensors(leaf):
                raise TypeError(
                    f"{caller}: {self._paths[i]} is a {type(leaf).__name__}, which fpar cannot "
                    "open. Pass tensors."
                )
            elif plain == "carry" or is_number(leaf):
                self._shared.append(i)
                self._plain.append(
                    (self._paths[i], "a number" if plain != "carry" else "no tensor")
                )
            else:
                comparable = leaf is None or isinstance(leaf, (str, bytes, Enum, torch.dtype))
                described = repr(leaf) if comparable else f"a {type(leaf).__name__}"
                self._plain.append((self._paths[i], described))
        self.tensors: list[Tensor] = [self._leaves[i] for i in self._tensors]

    def names(self) -> list[str]:
        return [f"{self.caller}: {self._paths[i]}" for i in self._tensors]

    def check_dim(
        self, option: str, dim: Any, *, extra: int = 0, one_each: bool = False, uneven: bool = False
    ) -> None:
        """Raise unless `dim` is a dimension of every tensor, given `extra` new ones."""
        if not is_integer(dim):
            raise TypeError(f"{self.caller}: {option} must be an int, not {dim!r:.60}.")
        for name, tensor in zip(self.names(), self.tensors):
            shape = tuple(tensor.shape)
            if not -len(shape) - extra <= dim < len(shape) + extra:
                raise ValueError(f"{name} has shape {shape}, so {option}={dim} is out of range.")
            if one_each and shape[dim] != self.size:
                raise ValueError(
                    f"{name} has {shape[dim]} entries along {option}={dim}, but there are "
                    f"{self.size} lanes. To split it into balanced pieces, pass tiled=True."
                )
        if uneven:
            self._uneven = dim

    def signature(self) -> Signature:
        leaves = self._plain.copy()
        for i, tensor in zip(self._tensors, self.tensors):
            shape: Any = tensor.shape
            if self._uneven is not None:
                shape = tuple(
                    -1 if d == self._uneven % len(shape) else n for d, n in enumerate(shape)
                )
            leaves.append((self._paths[i], tensor.dtype, shape))
        return Signature(self._action, tuple(leaves))

    def share(self, value: Any) -> list[Any]:
        return self.lane.call.peers.share(self.lane, self.signature(), value)

    def sum(self, tensors: list[Tensor]) -> list[Tensor]:
        return self.lane.call.peers.sum(self.lane, self.signature(), tensors) if tensors else []

    def exchange(
        self,
        columns: list[list[Tensor]],
        to: Sequence[int] | None = None,
        senders: Sequence[int] | None = None,
    ) -> list[list[Tensor]]:
        """By default, with every lane."""
        if to is None or senders is None:
            to = senders = range(self.size)
        if not self.tensors:
            return [[] for _ in senders]
        return self.lane.call.peers.exchange(self.lane, self.signature(), columns, to, senders)

    def result(
        self, tensors: Sequence[Tensor], plain: Callable[[list[Any]], Any] | None = None
    ) -> Any:
        """The tree around new tensors. Each shared leaf becomes `plain` of all lanes' values."""
        for i, tensor in zip(self._tensors, tensors):
            self._leaves[i] = tensor
        if self._shared or not self._tensors:  # Even an empty tree must be one in every lane.
            everyones = self.share([self._leaves[i] for i in self._shared])
            for i, values in zip(self._shared, zip(*everyones)):
                assert plain is not None
                self._leaves[i] = plain(list(values))
        return self._structure.build(self._leaves)
