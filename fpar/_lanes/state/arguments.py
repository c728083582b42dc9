"""Find which of the caller's tensors is behind each tensor in a lane's arguments."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from torch import Tensor

from fpar._torch.memory import share_memory
from fpar._torch.transforms import rewrapped, unwrapped
from fpar._trees.containers import open_container

# By the id of a plain tensor: each dict or list that holds it, the key, and the item that is there.
_Holders = dict[int, list[tuple[Any, Any, Tensor]]]


class Delivered(Protocol):
    """An argument that the lanes have been given."""

    @property
    def trees(self) -> Any:
        """Each lane's version of the argument, indexed by lane."""

    def given(self, lane: int) -> Iterable[tuple[Tensor, Tensor | None]]:
        """Return pairs of a lane's tensor and the caller's, which is None for a resident one."""

    def pieces(self) -> Iterable[Tensor]:
        """Return the caller's tensors in `given` that are one lane's rows of a larger tensor."""

    def replicas(self, lane: int) -> Iterable[Tensor]:
        """Return the lane's resident tensors whose layout says that all lanes have the same."""


class LaneArguments:
    """Indexes of one call's arguments, each built when it is first needed.

    Unless a method says otherwise, its tensors are plain ones, outside any transform's wrappers.
    """

    def __init__(self, deliveries: Sequence[Delivered], lanes: Iterable[int]) -> None:
        self._deliveries, self._lanes = deliveries, lanes
        self._origins: dict[int, dict[int, Tensor | None]] = {}
        self._replicas: dict[int, set[int]] = {}
        self._holders: dict[int, _Holders] = {}
        self._own: dict[int, dict[int, Tensor]] | None = None

    def origins(self, lane: int) -> dict[int, Tensor | None]:
        """Map the id of each of the lane's tensors to the caller's, or to None if resident."""
        if lane not in self._origins:
            self._origins[lane] = {
                id(unwrapped(tensor)): None if source is None else unwrapped(source)
                for tensor, source in self._given(lane)
            }
        return self._origins[lane]

    def own_objects(self, lane: int) -> dict[int, Tensor]:
        """Return the tensor objects that were made for this lane, and that no other lane has.

        The result maps the id of each object, which may be wrapped, to the plain tensor inside it.
        """
        if self._own is None:
            made = {
                i: {
                    id(t): unwrapped(t)
                    for t, source in self._given(i)
                    if source is not None and t is not source
                }
                for i in self._lanes
            }
            holders = Counter(key for own in made.values() for key in own)
            alone = lambda own: {key: base for key, base in own.items() if holders[key] == 1}
            self._own = {i: alone(own) for i, own in made.items()}
        return self._own[lane]

    def was_copied_for(self, lane: int, base: Tensor, original: Tensor) -> bool:
        """Return whether the lane's argument is a copy that no other lane on its device shares."""
        if base is original or original.requires_grad or share_memory(base, original):
            return False
        return not any(id(base) in self.origins(i) for i in self._lanes if i != lane)

    def is_replica(self, lane: int, base: Tensor) -> bool:
        """Return whether this resident tensor is meant to be equal in all lanes."""
        if lane not in self._replicas:
            tensors = (tensor for each in self._deliveries for tensor in each.replicas(lane))
            self._replicas[lane] = {id(unwrapped(tensor)) for tensor in tensors}
        return id(base) in self._replicas[lane]

    def is_piece(self, tensor: Tensor) -> bool:
        """Return whether this tensor of the caller's is one lane's rows of a larger one."""
        return id(tensor) in self._pieces

    def substitute(self, lane: int, base: Tensor, copy: Tensor) -> None:
        """Replace `base` with `copy` in the lane's arguments, where it can read its updates."""
        if lane not in self._holders:
            self._holders[lane] = {}
            for delivery in self._deliveries:
                _find_holders(delivery.trees[lane], self._holders[lane])
        for container, key, tensor in self._holders[lane].pop(id(base), ()):
            present = key in container if isinstance(container, dict) else key < len(container)
            if present and container[key] is tensor and not tensor.requires_grad:
                container[key] = rewrapped(copy, tensor)

    def _given(self, lane: int) -> Iterable[tuple[Tensor, Tensor | None]]:
        return (pair for delivery in self._deliveries for pair in delivery.given(lane))

    @functools.cached_property
    def _pieces(self) -> set[int]:
        return {id(unwrapped(piece)) for each in self._deliveries for piece in each.pieces()}


def _find_holders(tree: Any, holders: _Holders) -> None:
    """Add to `holders` the dict or list that holds each tensor in the tree."""
    if opened := open_container(tree):
        for key, child in zip(opened[0].keys, list(opened[1])):
            if not isinstance(child, Tensor):
                _find_holders(child, holders)
            elif isinstance(tree, (dict, list)):
                holders.setdefault(id(unwrapped(child)), []).append((tree, key, child))
