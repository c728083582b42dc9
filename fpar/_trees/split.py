"""A tree on its way into the lanes: what is split, what is shared and what is already there."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import UninitializedTensorMixin
from torch.nn.utils.rnn import PackedSequence

from fpar._devices import is_integer
from fpar._group import Group
from fpar._shards import Shards, entries
from fpar._trees import rows
from fpar._trees.containers import open_container
from fpar._trees.leaves import holds_tensors, is_array, is_number, is_sequence, is_text
from fpar._trees.mapping import Tensors
from fpar._trees.structure import Prefix, flatten, is_single

SHARED = Prefix("in_dims", None)


class Argument:
    """A tree whose leaves have been checked and sorted by how they reach the lanes.

    Args:
        copy: Give each lane its own copy of the leaves whose dim is None. Otherwise lanes on
            their device share them, and must not write to them.
        fields: The tree is a call's positional arguments, so never a list of batch data itself.
        squeeze: Each piece has one row, and loses that dimension.
    """

    def __init__(
        self,
        tree: Any,
        caller: str,
        name: str,
        dims: Prefix = SHARED,
        *,
        copy: bool = False,
        fields: bool = False,
        squeeze: bool = False,
    ) -> None:
        self.caller, self.option, self.squeeze = caller, dims.option, squeeze
        if fields and is_single(dims.value):
            dims = dims._replace(value=(dims.value,) * len(tree))
        self.leaves, self.dims, self.structure = flatten(tree, caller, name, dims, _is_leaf)
        self.rows: int | None = None
        # Positions among the leaves:
        self.split: list[int] = []
        self.copied: list[int] = []
        self.shared: list[int] = []
        self.resident: list[int] = []
        whole = self.copied if copy else self.shared
        for position, (leaf, dim) in enumerate(zip(self.leaves, self.dims)):
            if isinstance(leaf, UninitializedTensorMixin):
                raise ValueError(
                    f"{caller}: {self.path(position)} is an uninitialized parameter of a lazy "
                    "module. Run the module once on a sample batch first."
                )
            if dim is None and isinstance(leaf, Tensor):
                whole.append(position)
            elif type(leaf) is Shards:
                self.resident.append(position)
            elif dim is not None:
                self._sort(position, leaf, dim)

    def path(self, position: int) -> str:
        return self.structure.path(position)

    def _sort(self, position: int, leaf: Any, dim: Any) -> None:
        if dim == "items":
            if leaf is None:
                return
            if not is_sequence(leaf):
                raise TypeError(
                    f'{self.caller}: {self.option} is "items" for {self.path(position)}, which is '
                    f"a {type(leaf).__name__}, not a list or tuple. Use an int or None."
                )
        elif isinstance(leaf, Tensor) or is_array(leaf):
            if not isinstance(leaf, Tensor) and leaf.dtype.kind in "biufc":
                leaf = self.leaves[position] = _as_tensor(leaf)
            if leaf.ndim == 0:
                if isinstance(leaf, Tensor):
                    self.copied.append(position)
                return
            if not -leaf.ndim <= dim < leaf.ndim:
                raise ValueError(
                    f"{self.caller}: {self.option} is {dim} for {self.path(position)}, which has "
                    f"shape {tuple(leaf.shape)}. Name its batch dimension, or None if it has none."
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
                f"To give every device all of it, pass {self._remedy(position, None)}."
            )
        self.rows = count
        self.split.append(position)

    def _check_plain(self, position: int, leaf: Any) -> None:
        if is_sequence(leaf):
            raise TypeError(
                f"{self.caller}: {self.path(position)} is a {type(leaf).__name__} of plain values, "
                f"which may or may not be one for each row. To deal them out, pass "
                f"{self._remedy(position, 'items')}; to give every device all of them, use None."
            )
        if holds_tensors(leaf):
            raise TypeError(
                f"{self.caller}: {self.path(position)} is a {type(leaf).__name__} that holds "
                "tensors, and fpar cannot open it. Use a dataclass, a dict or a registered pytree "
                f"node; to give every device the same object, pass {self._remedy(position, None)}."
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

    def batch_is_resident(self) -> bool:
        return any(self.dims[position] is not None for position in self.resident)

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

    def cut(self, sizes: Sequence[int]) -> list[list[Any]]:
        """The leaves of each piece. Nothing is copied."""
        pieces = [list(self.leaves) for _ in sizes]
        done: dict[tuple[int, Any], Sequence[Any]] = {}
        for position in self.split:
            leaf, dim = self.leaves[position], self.dims[position]
            if (key := (id(leaf), dim)) not in done:
                done[key] = rows.unbind(leaf, dim) if self.squeeze else rows.cut(leaf, dim, sizes)
            for piece, part in zip(pieces, done[key]):
                piece[position] = part
        return pieces


class Delivery:
    """An argument as each lane gets it.

    Args:
        sizes: The rows for each lane of the group.
        lanes: The entry of resident leaves that belongs to each lane of the group.
        guard: Whether backward refuses copies whose source has changed.
    """

    def __init__(
        self,
        argument: Argument,
        group: Group,
        sizes: Sequence[int] | None = None,
        lanes: Sequence[int] | None = None,
        *,
        guard: bool = True,
    ) -> None:
        self.argument = argument
        self.leaves = {lane: list(argument.leaves) for lane in group.places}
        # For each lane: the caller's tensors, and what the lane got for them.
        self.origins: dict[int, list[tuple[list[Tensor], list[Tensor]]]]
        self.origins = {lane: [] for lane in group.places}
        if argument.split:
            assert sizes is not None
            self._deal(group, sizes)
        if argument.copied:
            self._spread(argument.copied, lambda x: group.spread(x, copy=True, guard=guard))
        if argument.shared:
            self._spread(argument.shared, lambda x: group.spread(x, guard=guard))
        for position, shards in argument.shards():
            values = entries(shards)
            for lane, leaves in self.leaves.items():
                leaves[position] = group.lend(lane, values[lanes[lane] if lanes else lane])
        self.trees = {i: argument.structure.build(leaves) for i, leaves in self.leaves.items()}

    def _deal(self, group: Group, sizes: Sequence[int]) -> None:
        split, caller = self.argument.split, self.argument.caller
        found = [Tensors([piece[i] for i in split], caller) for piece in self.argument.cut(sizes)]
        for lane, tensors in group.deal([piece.tensors for piece in found]).items():
            self.origins[lane].append((found[lane].tensors, tensors))
            for position, leaf in zip(split, found[lane].replace(tensors)):
                self.leaves[lane][position] = leaf

    def _spread(self, positions: list[int], spread: Callable[[list[Tensor]], Any]) -> None:
        sources = [self.argument.leaves[position] for position in positions]
        distinct = list({id(tensor): tensor for tensor in sources}.values())
        for lane, tensors in spread(distinct).items():
            self.origins[lane].append((distinct, tensors))
            if len(distinct) != len(sources):
                replicas = dict(zip(map(id, distinct), tensors))
                tensors = [replicas[id(tensor)] for tensor in sources]
            leaves = self.leaves[lane]
            for position, tensor in zip(positions, tensors):
                leaves[position] = tensor


def check_dims(dims: Any, caller: str, option: str, words: Sequence[str | None]) -> Prefix:
    """A `Prefix` whose values are all ints or among `words`."""
    if type(dims) is not int:
        for value in flatten(dims, caller, option)[0]:
            if type(value) is not int and not (isinstance(value, str | None) and value in words):
                error = ValueError if isinstance(value, str) else TypeError
                allowed = ", ".join("None" if word is None else f'"{word}"' for word in words)
                raise error(f"{caller}: {option} has {value!r:.60}. Use an int, or {allowed}.")
    return Prefix(option, dims)


def plan_sizes(argument: Argument, group: Group, sizes: Any, strict: bool) -> list[int] | None:
    """The rows for each lane, or None if the argument has no rows.

    Rows that are resident already decide. Unless `strict`, resident leaves that do not fit
    the others are taken for something other than batch data.
    """
    count, caller = len(group.devices), argument.caller
    held = None
    if argument.batch_is_resident():
        held = group.share({lane: argument.resident_rows(lane) for lane in group.places})
        if None in held:
            held = None
    if held and argument.rows not in (None, sum(held)):
        if strict:
            raise ValueError(
                f"{caller}: {argument.path(argument.split[0])} has {argument.rows} rows, but the "
                f"Shards beside it have {held}. If those are not batch data, pass None for them "
                f"in {argument.option}."
            )
        held = None
    total = sum(held) if held else argument.rows
    if sizes is None:
        return held or (None if total is None else rows.balanced(total, count))
    if total is None:
        raise ValueError(f"{caller}: sizes is given, but {argument.structure.name} has no rows.")
    sizes = _check_sizes(sizes(total) if callable(sizes) else sizes, total, count, caller)
    if held and sizes != held and (strict or argument.rows is None):
        raise ValueError(
            f"{caller}: sizes is {sizes}, but the Shards in {argument.structure.name} have {held} "
            "rows, and resident rows never move. Leave sizes out."
        )
    return sizes


def _check_sizes(sizes: Any, total: int, count: int, caller: str) -> list[int]:
    if isinstance(sizes, Tensor) or is_array(sizes):
        sizes = sizes.tolist()
    if not isinstance(sizes, Sequence) or not all(map(is_integer, sizes[: count + 1])):
        raise TypeError(f"{caller}: sizes must be one int for each device, not {sizes!r:.80}.")
    if len(sizes) != count:
        raise ValueError(
            f"{caller}: sizes has {len(sizes)} entries for {count} devices. Pass one for each."
        )
    if min(sizes) < 0 or sum(sizes) != total:
        raise ValueError(
            f"{caller}: sizes {list(sizes)} add up to {sum(sizes)}, and the batch has {total} rows. "
            "They must match, and none may be negative. For batches that vary, pass a function "
            "from the number of rows to the sizes."
        )
    return [int(size) for size in sizes]


def _is_leaf(node: Any, dim: Any) -> bool:
    if type(node) is Shards:
        return True
    if type(dim) is not int:
        return dim == "items"
    if is_sequence(node):
        return bool(node) and not isinstance(node[0], Tensor) and (is_text(node) or _is_plain(node))
    return type(node) is PackedSequence


def _is_plain(values: Sequence[Any]) -> bool:
    """Whether these look like one plain value for each row. A mixed tuple is a record."""
    values, record = [value for value in values if value is not None], type(values) is tuple
    if record or any(isinstance(v, Tensor) or is_array(v) or callable(v) for v in values):
        return bool(values) and all(map(is_number, values))
    return bool(values) and not any(map(open_container, values))


def _has_rows(leaf: Any, dim: Any) -> bool:
    if dim is None:
        return False
    if dim != "items" and (isinstance(leaf, Tensor) or is_array(leaf)):
        return -leaf.ndim <= dim < leaf.ndim
    return isinstance(leaf, PackedSequence) or (
        is_sequence(leaf) if dim == "items" else is_text(leaf)
    )


def _as_tensor(array: Any) -> Tensor:
    if not array.dtype.isnative or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.flags.writeable:
        return torch.from_numpy(array)
    return torch.from_numpy(array.copy())
