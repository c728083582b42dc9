"""Sort a tree's leaves: what is split, what is shared and what is already there."""

from __future__ import annotations

from collections import UserList, deque
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Generator, Tensor
from torch.nn.parameter import is_lazy
from torch.nn.utils.rnn import PackedSequence

from fpar._layout import Layout, LeafLayout, Split
from fpar._shards import Shards, layout_of
from fpar._trees import rows
from fpar._trees.containers import open_container
from fpar._trees.leaves import (
    PLAIN_TENSORS,
    as_tensor,
    holds_tensors,
    is_array,
    is_number,
    is_sequence,
    is_text,
    keep_subclass,
)
from fpar._trees.structure import Prefix, flatten, flatten_shallow, is_single

_SHARED = Prefix("in_dims", None)
_RESIDENT = frozenset({Shards})
_USUAL = PLAIN_TENSORS | _RESIDENT
_LIST_LIKE = (list, range, deque, UserList)


class Argument:
    """A tree whose leaves have been checked and sorted by how they reach the lanes.

    Args:
        copy: Give each lane its own copy of the leaves whose dim is None. Otherwise lanes on
            their device share them, and must not write to them.
        fields: The tree is a call's positional arguments, so never a list of batch data itself.
        squeeze: Each piece has one row, and loses that dimension.
    """

    rows: int | None = None
    subclasses = False  # Whether any leaf may be, or hold, a subclass of Tensor.

    def __init__(
        self,
        tree: Any,
        caller: str,
        name: str,
        dims: Prefix = _SHARED,
        *,
        copy: bool = False,
        fields: bool = False,
        squeeze: bool = False,
    ) -> None:
        self.caller, self.fields, self.squeeze = caller, fields, squeeze
        self.option, dim, _ = dims
        shallow = (dim is None or type(dim) is int) and flatten_shallow(tree, caller, name, _USUAL)
        if shallow:
            self.leaves, self.structure = shallow
            self.dims = [dim] * len(self.leaves)
        else:
            if fields and is_single(dim):
                dims = dims._replace(value=(dim,) * len(tree))
            self.leaves, self.dims, self.structure = flatten(tree, caller, name, dims, _is_leaf)
        # Positions among the leaves:
        self.split: list[int] = []
        self.copied: list[int] = []
        self.shared: list[int] = []
        self.resident: list[int] = []
        self.arrays: list[int] = []  # Those of which each lane gets a whole copy.
        self.generators: list[int] = []
        self._converted: dict[int, tuple[Any, Any]] = {}
        whole = self.copied if copy else self.shared
        kinds = set(map(type, self.leaves))
        if kinds == _RESIDENT or (dim is None and kinds <= PLAIN_TENSORS):  # All go one way.
            (self.resident if kinds == _RESIDENT else whole).extend(range(len(self.leaves)))
            return
        for position, (leaf, dim) in enumerate(zip(self.leaves, self.dims)):
            if type(leaf) not in PLAIN_TENSORS:
                if type(leaf) is Shards:
                    self.resident.append(position)
                    continue
                if isinstance(leaf, Generator) and dim != "items":
                    self.generators.append(position)
                    continue
                if isinstance(leaf, Tensor):
                    self._note_subclass(position, leaf)
                elif dim is None:
                    if copy and is_array(leaf):
                        self.arrays.append(position)
                    continue
            if dim is None:
                whole.append(position)
            else:
                self._sort(position, leaf, dim)

    def path(self, position: int) -> str:
        return self.structure.path(position)

    def _note_subclass(self, position: int, leaf: Tensor) -> None:
        if is_lazy(leaf):
            raise ValueError(
                f"{self.caller}: {self.path(position)} is an uninitialized parameter of a lazy "
                "module. Run the module once on a sample batch first."
            )
        self.subclasses = True

    def _sort(self, position: int, leaf: Any, dim: Any) -> None:
        if dim == "items":
            if leaf is None:
                return
            if not is_sequence(leaf):
                raise TypeError(
                    f'{self.caller}: {self.option} is "items" for {self.path(position)}, which is '
                    f"a {type(leaf).__name__}, not a list or tuple. Use an int or None."
                )
            self.subclasses = True
        elif isinstance(leaf, Tensor) or is_array(leaf):
            if not isinstance(leaf, Tensor):
                if id(leaf) not in self._converted:  # One array at two paths is one tensor.
                    self._converted[id(leaf)] = leaf, as_tensor(leaf)
                leaf = self.leaves[position] = self._converted[id(leaf)][1]
            if leaf.ndim == 0:
                (self.copied if isinstance(leaf, Tensor) else self.arrays).append(position)
                return
            if not -leaf.ndim <= dim < leaf.ndim:
                raise ValueError(
                    f"{self.caller}: {self.option} is {dim} for {self.path(position)}, which has "
                    f"shape {tuple(leaf.shape)}. Name its batch dimension, or None if it has none."
                )
            self.dims[position] = dim = dim % leaf.ndim
            if dim and isinstance(leaf, Tensor) and leaf.is_nested:
                raise ValueError(
                    f"{self.caller}: {self.option} is {dim} for {self.path(position)}, but a "
                    "nested tensor has its rows along dim 0. Use 0 or None."
                )
        elif not (isinstance(leaf, PackedSequence) or is_text(leaf)):
            self._check_plain(position, leaf)
            return
        count = rows.count_rows(leaf, dim)
        if self.rows is not None and count != self.rows:
            along = f" along dim {dim}" if isinstance(leaf, Tensor) else ""
            raise ValueError(
                f"{self.caller}: {self.path(position)} has {count} rows{along}, but "
                f"{self.path(self.split[0])} has {self.rows}.\n"
                f"If it is not batch data, pass {self._remedy(position, None)} to give every "
                "device all of it. If one of them has several entries for each row, such as an "
                'image\'s patches, make it a list with one item for each row, and use "items".'
            )
        self.rows = count
        self.split.append(position)

    def _check_plain(self, position: int, leaf: Any) -> None:
        if not is_sequence(leaf) and holds_tensors(leaf):
            raise TypeError(
                f"{self.caller}: {self.path(position)} is a {type(leaf).__name__} that holds "
                "tensors, and fpar cannot open it. Use a dataclass, a dict or a registered pytree "
                "node. If it is a batch, such as one of graphs, make it a list of its samples, "
                f"pass {self._remedy(position, 'items')}, and collate them in your function. Only "
                f"if it is not batch data, pass {self._remedy(position, None)} to give every "
                "device the same object."
            )
        if is_sequence(leaf) or (isinstance(leaf, _LIST_LIKE) and len(leaf)):
            first = "" if is_sequence(leaf) else "make it a list and "
            raise TypeError(
                f"{self.caller}: {self.path(position)} is a {type(leaf).__name__} of plain values, "
                f"which may or may not be one for each row. To deal them out, {first}pass "
                f"{self._remedy(position, 'items')}; to give every device all of them, use None."
            )

    def _remedy(self, position: int, value: str | None) -> str:
        text = "None" if value is None else f'"{value}"'
        step = self.path(position).removeprefix(self.structure.name)
        if not step:
            return f"{self.option}={text}"
        if (key := step.strip(".[']")).isidentifier():
            return f'{self.option}={{"{key}": {text}}}'
        return f"{text} for it in {self.option}"

    def shards(self) -> Iterator[tuple[int, Shards[Any]]]:
        return ((position, self.leaves[position]) for position in self.resident)

    def has_pieces(self) -> bool:
        """Whether the layout of any of its Shards says that the lanes hold pieces of a tensor."""
        return any((layout := layout_of(x)) and layout.has_splits for _, x in self.shards())

    def layout(self, sizes: Sequence[int] | None) -> Layout:
        """The layout of the Shards that delivering this argument makes."""
        found: dict[str, LeafLayout] = {}
        split, paths = set(self.split), self.structure._replace(name="").paths()
        for position, (path, leaf, dim) in enumerate(zip(paths, self.leaves, self.dims)):
            splits = (Split(0, dim, tuple(sizes or ())),) if position in split else ()
            if isinstance(leaf, Tensor) and not leaf.is_nested:
                found[path] = LeafLayout(tuple(leaf.shape), splits)
            elif splits and dim == "items":
                found[path] = LeafLayout((), splits)
            elif type(leaf) is Shards and (inner := layout_of(leaf)):
                found |= {path + rest: layout for rest, layout in inner.leaves.items()}
        return Layout(found)

    def batch_is_resident(self) -> bool:
        return bool(self.resident) and any(self.dims[i] is not None for i in self.resident)

    def resident_rows(self, lane: int) -> int | None:
        """The rows in one lane's resident leaves, if those with a batch dimension agree."""
        counts = set()
        for position, shards in self.shards():
            if self.dims[position] is not None:
                dims = Prefix(self.option, self.dims[position])
                found = flatten(shards[lane], self.caller, self.path(position), dims, _is_leaf)
                counts |= {
                    rows.count_rows(x, dim) for x, dim in zip(*found[:2]) if _has_rows(x, dim)
                }
        return counts.pop() if len(counts) == 1 else None

    def cut(self, sizes: Sequence[int]) -> list[tuple[Any, ...]]:
        """For each piece, its parts of the leaves that are split. Nothing is copied."""
        columns = []
        done: dict[tuple[int, Any], Sequence[Any]] = {}
        for position in self.split:
            leaf, dim = self.leaves[position], self.dims[position]
            if (key := (id(leaf), dim)) not in done:
                done[key] = rows.unbind(leaf, dim) if self.squeeze else rows.cut(leaf, dim, sizes)
                if self.subclasses:
                    done[key] = [keep_subclass(part, leaf) for part in done[key]]
            columns.append(done[key])
        return list(zip(*columns))


def _is_leaf(node: Any, dim: Any) -> bool:
    cls = type(node)
    if cls is Shards:
        return True
    if type(dim) is not int:
        return dim == "items"
    if cls is list or cls is tuple or cls is deque:
        return bool(node) and not isinstance(node[0], Tensor) and (is_text(node) or _is_plain(node))
    return cls is PackedSequence


def _is_plain(values: Sequence[Any]) -> bool:
    """Whether these look like one plain value for each row. A mixed tuple is a record."""
    present = [value for value in values if value is not None]
    if all(map(is_number, present)):
        return bool(present)
    if type(values) is tuple:
        alike = len(present) > 1 and len(set(map(type, present))) == 1
        return alike and all(map(_is_scalar, present))
    return all(_is_scalar(value) or _is_row(value) for value in present)


def _is_scalar(value: Any) -> bool:
    if isinstance(value, Tensor) or is_array(value) or callable(value):
        return False
    return open_container(value) is None


def _is_row(value: Any) -> bool:
    """Whether this is a container of scalars, such as one sample's token ids or metadata."""
    opened = None if type(value) is Shards or is_text(value) else open_container(value)
    return opened is not None and len(opened[1]) > 0 and all(map(_is_scalar, opened[1]))


def _has_rows(leaf: Any, dim: Any) -> bool:
    if dim is None:
        return False
    if dim != "items" and (isinstance(leaf, Tensor) or is_array(leaf)):
        return -leaf.ndim <= dim < leaf.ndim
    return isinstance(leaf, PackedSequence) or (
        is_sequence(leaf) if dim == "items" else is_text(leaf)
    )
