"""Functions over the tensors in a tree."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fpar._trees.leaves import PLAIN_TENSORS
from fpar._trees.structure import flatten


def tree_map(fn: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Return a pytree like `tree`, in which each tensor is replaced by the result of `fn` on it.

    >>> params, grads = {"w": torch.ones(2), "tag": "a"}, {"w": torch.ones(2), "tag": None}
    >>> fpar.tree_map(lambda p, g: p - 0.5 * g, params, grads)
    {'w': tensor([0.5000, 0.5000]), 'tag': 'a'}

    A pytree is a tensor, or any nesting of containers such as dicts, lists, tuples and
    dataclasses. `Shards` count as a container, so `fn` is called on the tensors of each entry. The
    result keeps the layout of each leaf of `tree` whose shape has not changed.

    Args:
        fn: The function. It is called with each tensor of `tree`, followed by the values at the
            same place in `rest`.
        tree: The pytree to map over. Leaves that are not tensors are returned unchanged.
        *rest: More pytrees with the same structure. Their keys may come in another order.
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
    """Return a list of the tensors in a pytree, in order.

    >>> fpar.tree_leaves({"w": torch.ones(1), "more": (3, torch.zeros(1))})
    [tensor([1.]), tensor([0.])]

    Use it to give parameters that are `Shards` to an optimizer, as in
    `torch.optim.AdamW(fpar.tree_leaves(params))`.

    Args:
        tree: A tensor, or any nesting of containers such as dicts, lists, tuples, dataclasses and
            `Shards`. Leaves that are not tensors are left out of the result.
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
