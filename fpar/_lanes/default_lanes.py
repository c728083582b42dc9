"""Choose the CPU lanes for a call of `data_parallel` or `grad_and_value` that names no devices.

`fpar.devices()` has a lane for each logical CPU, which is far too many on a large machine. So such
a call gets a few lanes with several intra-op threads each. But a program may count on getting all
of `fpar.devices()`, and so it still does wherever the number of lanes could matter to it.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from fpar._devices.cores import MAX_DEFAULT_LANES
from fpar._devices.discovery import CPU, devices
from fpar._torch.random_seeds import current
from fpar._trees.dims import first_rule
from fpar._trees.structure import Prefix, flatten

# With these rules, a list or a dimension may be meant to have one entry for each device.
_PER_LANE_RULES = frozenset({"items", "keep", "stack"})
# A function that has one of these names may have the number of lanes built in, as in `psum(x) / n`.
# One that only asks for `axis_size` or `axis_index` adapts to whatever number it gets.
_LANE_NAMES = frozenset(
    {"devices", "all_gather", "all_reduce", "all_to_all"}
    | {"pbroadcast", "ppermute", "psum", "psum_scatter"}
)
_depends_on_lanes: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def default_lanes(fn: Callable[..., Any], *dims: Prefix) -> Sequence[torch.device]:
    """Return the devices for a call that has no `devices`, `sizes`, `streams` or Shards.

    Args:
        fn: The user's function.
        *dims: The call's rules for its inputs and outputs.
    """
    everyone = devices()
    if type(everyone) is not tuple or everyone[0] is not CPU:
        return everyone
    # A call inside a lane must not depend on the number of threads, because a checkpoint around it
    # may be recomputed in a thread that has more. Its one lane gets all of the outer lane's.
    is_nested = current.generators is not None
    count = 1 if is_nested else _count_lanes(torch.get_num_threads(), len(everyone))
    if count == len(everyone) or _may_depend_on_lanes(fn):
        return everyone
    return everyone[:count] if all(map(_PER_LANE_RULES.isdisjoint, map(_rules, dims))) else everyone


@functools.lru_cache(maxsize=16)
def _count_lanes(threads: int, cores: int) -> int:
    """Return the number of lanes that leaves the fewest threads unused, preferring more lanes.

    Every lane gets the same number of threads. The lanes have equal numbers of rows, so one with an
    extra thread would only wait for the others, and its sums would round differently.
    """
    most = min(MAX_DEFAULT_LANES, threads, cores)
    return min(range(most, 1, -1), key=lambda count: threads % count, default=1)


def _rules(dims: Prefix) -> set[Any]:
    """Return the rules that an option has for any leaf."""
    if isinstance(dims.value, int | str):
        return {dims.value}
    return set(map(first_rule, flatten(dims.value, "", dims.option)[0]))


def _may_depend_on_lanes(fn: Callable[..., Any]) -> bool:
    """Return whether the function's code has any of `_LANE_NAMES`."""
    # Not every callable has a hash and weak references, which the cache needs.
    with contextlib.suppress(KeyError, TypeError):
        return _depends_on_lanes[fn]
    found = not _LANE_NAMES.isdisjoint(_names_reached(fn, set()))
    with contextlib.suppress(TypeError):
        _depends_on_lanes[fn] = found
    return found


def _names_reached(fn: object, seen: set[object]) -> Iterator[str]:
    """Yield the names in a function, and in those that it uses from its closure or its module."""
    if type(fn) is functools.partial:
        yield from _names_reached(fn.func, seen)
    if type(fn) is MethodType:
        yield from _names_reached(fn.__func__, seen)
    if type(fn) is not FunctionType or fn in seen:
        return
    seen.add(fn)
    others = []
    for cell in fn.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has not been assigned yet.
            others.append(cell.cell_contents)
    # Of a wrapper such as `vmap(f)` or `functional(model, f)`, only the wrapped function counts.
    if fn.__globals__.get("__name__", "").partition(".")[0] not in ("torch", "fpar"):
        yield from (names := _names_in(fn.__code__))
        for other in map(fn.__globals__.get, names):
            if type(other) is FunctionType and other.__globals__ is fn.__globals__:
                others.append(other)
    for other in others:
        yield from _names_reached(other, seen)


def _names_in(code: CodeType) -> set[str]:
    """Return the attributes and outer variables that some code uses, its lambdas included."""
    inner = [_names_in(constant) for constant in code.co_consts if type(constant) is CodeType]
    return {*code.co_names, *code.co_freevars}.union(*inner)
