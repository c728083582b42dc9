"""Functions over the tensors in a tree."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fpar._trees.leaves import PLAIN_TENSORS
from fpar._trees.structure import flatten


def tree_map(fn: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """A tree like `tree` in which each tensor is replaced by `fn` of it.

    >>> params, grads = {"w": torch.ones(2), "tag": "a"}, {"w": torch.ones(2), "tag": None}
    >>> fpar.tree_map(lambda p, g: p - 0.5 * g, params, grads)
    {'w': tensor([0.5000, 0.5000]), 'tag': 'a'}

    Args:
        fn: Called with each tensor of `tree`, and what `rest` have at the same place.
        tree: Its other leaves pass through unchanged. `Shards` are opened like any container.
        *rest: Trees of the same structure. Their keys may come in another order.
    """
    if not callable(fn):
        raise TypeError(f"tree_map: fn must be callable, not {type(fn).__name__}. It comes first.")
    leaves, _, structure = flatten(tree, "tree_map", "tree")
    others = [
        structure.align(other, "the first tree", f"tree {i}", "Pass trees of one structure.")
        for i, other in enumerate(rest, 2)
    ]
    rows = zip(leaves, *others)
    return structure.build([fn(*row) if isinstance(row[0], Tensor) else row[0] for row in rows])


def tree_leaves(tree: Any) -> list[Tensor]:
    """The tensors in a tree, in order.

    >>> fpar.tree_leaves({"w": torch.ones(1), "more": (3, torch.zeros(1))})
    [tensor([1.]), tensor([0.])]
    """
    return only_tensors(flatten(tree, "tree_leaves", "tree")[0])


def only_tensors(leaves: list[Any]) -> list[Tensor]:
    """The tensors among the leaves. If all are tensors, this may be the same list."""
    if PLAIN_TENSORS.issuperset(map(type, leaves)):
        return leaves
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


class Tensors:
    """The distinct tensors of a tree, to be replaced all at once."""

    def __init__(self, tree: Any, caller: str, name: str = "tree") -> None:
        self._tree = tree
        self._leaves, _, self._structure = flatten(tree, caller, name)
        self.tensors = list({id(t): t for t in only_tensors(self._leaves)}.values())

    def replace(self, tensors: list[Tensor]) -> Any:
        """The tree with `tensors` in place of its own, or the tree itself if they are the same."""
        if all(map(operator.is_, tensors, self.tensors)):
            return self._tree
        new = dict(zip(map(id, self.tensors), tensors))
        return self._structure.build([new.get(id(leaf), leaf) for leaf in self._leaves])


def map_together(fn: Callable[[list[Tensor]], list[Tensor]], tree: Any, caller: str) -> Any:
    """Like `tree_map`, but `fn` gets all the distinct tensors in one list."""
    found = Tensors(tree, caller)
    return found.replace(fn(found.tensors))
