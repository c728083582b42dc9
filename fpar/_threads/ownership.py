"""Tell whose backward a lane's autograd graph belongs to: the caller's, or the lane's own."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from fpar._torch.graph import node_of

_OWNED_BY_CALLER = -1


class GraphOwners:
    """The owners of the autograd nodes that one call's collectives have been given.

    A node is the caller's if it leads to an argument of the map, or to a node that another lane has
    reached. Each node's owner is stored in the node's metadata. That way the node is visited only
    once, however many collectives follow it, and nothing here keeps it alive.
    """

    def __init__(self, arguments: Iterable[Tensor]) -> None:
        self._key = object()
        # A leaf's node exists only while something refers to it.
        self._arguments: list[Any] = [
            node_of(tensor) for tensor in arguments if tensor.requires_grad
        ]
        for node in self._arguments:
            node.metadata[self._key] = _OWNED_BY_CALLER

    def is_the_callers(self, lane: int, tensors: Iterable[Tensor]) -> bool:
        """Whether the graph behind any of the lane's tensors is the caller's."""
        key = self._key
        roots: list[Any] = [node_of(tensor) for tensor in tensors if tensor.requires_grad]
        pending = roots.copy()
        while pending:
            node = pending[-1]
            if key not in node.metadata:
                behind = [edge[0] for edge in node.next_functions if edge[0] is not None]
                if unvisited := [other for other in behind if key not in other.metadata]:
                    pending += unvisited
                    continue
                own = all(other.metadata[key] == lane for other in behind)
                node.metadata[key] = lane if own else _OWNED_BY_CALLER
            pending.pop()
        return any(node.metadata[key] != lane for node in roots)
