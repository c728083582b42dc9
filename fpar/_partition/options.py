"""Check the options that say how to split: the dims, and the sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fpar._comm.moves import Moves
from fpar._partition.argument import Argument
from fpar._trees import rows
from fpar._trees.leaves import is_array, is_integer
from fpar._trees.structure import Prefix, flatten

Sizes = Sequence[int] | Callable[[int], Sequence[int]]


def check_dims(dims: Any, caller: str, option: str, words: Sequence[str | None]) -> Prefix:
    """The option as a `Prefix`, after checking that its values are ints or among `words`."""
    if type(dims) is not int and not (type(dims) is str and dims in words):
        for value in flatten(dims, caller, option)[0]:
            if type(value) is not int and not (isinstance(value, str | None) and value in words):
                error = ValueError if isinstance(value, str) else TypeError
                allowed = ", ".join("None" if word is None else f'"{word}"' for word in words)
                raise error(f"{caller}: {option} has {value!r:.60}. Use an int, or {allowed}.")
    return Prefix(option, dims)


def plan_sizes(
    argument: Argument, moves: Moves, sizes: Sizes | None, strict: bool
) -> list[int] | None:
    """The rows for each lane, or None if the argument has no rows.

    If some rows are resident already, their numbers decide. Resident leaves whose rows do not fit
    the other leaves are an error if `strict` is set, and otherwise are not counted as batch data.
    """
    plan, count, caller = argument.plan, len(moves.devices), moves.caller
    held = None
    if plan.has_resident_rows:
        counts = {lane: argument.resident_rows(lane) for lane in moves.places}
        held = moves.gather_objects(counts, "sizes")
        if None in held:
            held = None
    if held and plan.rows not in (None, sum(held)):
        if strict:
            raise ValueError(
                f"{caller}: {argument.path(plan.first_split)} has {plan.rows} rows, but the "
                f"Shards beside it have {held}. If those are not batch data, pass None for them "
                f"in {plan.option}."
            )
        held = None
    total = sum(held) if held else plan.rows
    if sizes is None:
        return held or (None if total is None else rows.balanced(total, count))
    if total is None:
        raise ValueError(f"{caller}: sizes is given, but {plan.structure.name} has no rows.")
    sizes = _check_sizes(sizes(total) if callable(sizes) else sizes, total, count, caller)
    if held and sizes != held and (strict or plan.rows is None):
        raise ValueError(
            f"{caller}: sizes is {sizes}, but the Shards in {plan.structure.name} have {held} "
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
            f"{caller}: sizes {list(sizes)} add up to {sum(sizes)}, and the batch has {total} "
            "rows. They must match, and none may be negative. For batches that vary, pass a "
            "function from the number of rows to the sizes."
        )
    return [int(size) for size in sizes]
