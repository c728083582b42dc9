"""Trace the tensors that a lane was given back to the caller's."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from torch import Tensor

from fpar._torch.memory import share_memory
from fpar._torch.transforms import rewrapped, unwrapped
from fpar._trees.containers import open_container

_Places = dict[int, list[tuple[Any, Any, Tensor]]]  # By id: each container, key and tensor.


class Delivered(Protocol):
    """An argument that the lanes have been given."""

    @property
    def trees(self) -> Any:
        """By lane."""

    def given(self, lane: int) -> Iterable[tuple[Tensor, Tensor | None]]:
        """Each of a lane's tensors with the caller's behind it, or with None if it is resident."""

    def pieces(self) -> Iterable[Tensor]:
        """Those of the caller's tensors in `given` that are one lane's rows of a larger one."""

    def replicas(self, lane: int) -> Iterable[Tensor]:
        """The lane's resident tensors whose layout says that they are replicas."""


class LaneArguments:
    """Indexes of one call's arguments, each built when it is first needed.

    Unless a method says otherwise, its tensors are plain ones, outside any transform's wrappers.
    """

    def __init__(self, deliveries: Sequence[Delivered], lanes: Iterable[int]) -> None:
        self._deliveries, self._lanes = deliveries, lanes
        self._origins: dict[int, dict[int, Tensor | None]] = {}
        self._replicas: dict[int, set[int]] = {}
        self._places: dict[int, _Places] = {}
        self._own: dict[int, dict[int, Tensor]] | None = None

    def origins(self, lane: int) -> dict[int, Tensor | None]:
        """By id, the caller's tensor behind each that the lane was given, or None if resident."""
        if lane not in self._origins:
            self._origins[lane] = {
                id(unwrapped(tensor)): None if source is None else unwrapped(source)
                for tensor, source in self._given(lane)
            }
        return self._origins[lane]

    def own_objects(self, lane: int) -> dict[int, Tensor]:
        """By id, the plain tensor inside each argument that was made for this lane alone."""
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
        """Whether the lane's argument is a copy, and no other lane on its card has the same one."""
        if base is original or original.requires_grad or share_memory(base, original):
            return False
        return not any(id(base) in self.origins(i) for i in self._lanes if i != lane)

    def is_replica(self, lane: int, base: Tensor) -> bool:
        if lane not in self._replicas:
            tensors = (tensor for each in self._deliveries for tensor in each.replicas(lane))
            self._replicas[lane] = {id(unwrapped(tensor)) for tensor in tensors}
        return id(base) in self._replicas[lane]

    def is_piece(self, tensor: Tensor) -> bool:
        """Whether this tensor of the caller's is one lane's rows of a larger one."""
        return id(tensor) in self._pieces

    def substitute(self, lane: int, base: Tensor, copy: Tensor) -> None:
        """Put the copy into the lane's own arguments, so that it can read its updates there."""
        if id(base) not in self.origins(lane):
            return
        if lane not in self._places:
            self._places[lane] = {}
            for delivery in self._deliveries:
                _find_places(delivery.trees[lane], self._places[lane])
        for container, key, tensor in self._places[lane].pop(id(base), ()):
            present = key in container if isinstance(container, dict) else key < len(container)
            if present and container[key] is tensor and not tensor.requires_grad:
                container[key] = rewrapped(copy, tensor)

    def _given(self, lane: int) -> Iterable[tuple[Tensor, Tensor | None]]:
        return (pair for delivery in self._deliveries for pair in delivery.given(lane))

    @functools.cached_property
    def _pieces(self) -> set[int]:
        return {id(unwrapped(piece)) for each in self._deliveries for piece in each.pieces()}


def _find_places(tree: Any, places: _Places) -> None:
    """Note the dict or list that holds each tensor, by the id of the plain tensor inside it."""
    if opened := open_container(tree):
        for key, child in zip(opened[0].keys, list(opened[1])):
            if not isinstance(child, Tensor):
                _find_places(child, places)
            elif isinstance(tree, (dict, list)):
                places.setdefault(id(unwrapped(child)), []).append((tree, key, child))
