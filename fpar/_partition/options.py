"""Check the options that say how to split: the dims, and the sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fpar._comm.backend import Backend
from fpar._devices.discovery import is_integer
from fpar._partition.argument import Argument
from fpar._trees import rows
from fpar._trees.leaves import is_array
from fpar._trees.structure import Prefix, flatten


def check_dims(dims: Any, caller: str, option: str, words: Sequence[str | None]) -> Prefix:
    """A `Prefix` whose values are all ints or among `words`."""
    if type(dims) is not int and not (type(dims) is str and dims in words):
        for value in flatten(dims, caller, option)[0]:
            if type(value) is not int and not (isinstance(value, str | None) and value in words):
                error = ValueError if isinstance(value, str) else TypeError
                allowed = ", ".join("None" if word is None else f'"{word}"' for word in words)
                raise error(f"{caller}: {option} has {value!r:.60}. Use an int, or {allowed}.")
    return Prefix(option, dims)


def plan_sizes(argument: Argument, backend: Backend, sizes: Any, strict: bool) -> list[int] | None:
    """The rows for each lane, or None if the argument has no rows.

    Rows that are resident already decide. Unless `strict`, resident leaves that do not fit
    the others are taken for something other than batch data.
    """
    count, caller = len(backend.devices), argument.caller
    held = None
    if argument.batch_is_resident():
        held = backend.gather_objects(
            {lane: argument.resident_rows(lane) for lane in backend.places}
        )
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
            f"{caller}: sizes {list(sizes)} add up to {sum(sizes)}, and the batch has {total} "
            "rows. They must match, and none may be negative. For batches that vary, pass a "
            "function from the number of rows to the sizes."
        )
    return [int(size) for size in sizes]
