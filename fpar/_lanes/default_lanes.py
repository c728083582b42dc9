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
from typing import Any, TypeVar

import torch

from fpar._devices.cores import MAX_DEFAULT_LANES
from fpar._devices.discovery import CPU, devices
from fpar._trees.dims import first_rule
from fpar._trees.structure import Prefix, flatten
from fpar._workers.executor import thread_shares

T = TypeVar("T")

# With these rules, a list or a dimension may be meant to have one entry for each device.
_PER_LANE_RULES = frozenset({"items", "keep", "stack"})
# A function that has one of these names may have the number of lanes built in, as in `psum(x) / n`.
# One that only asks for `axis_size` or `axis_index` adapts to whatever number it gets.
_LANE_NAMES = frozenset(
    {"devices", "all_gather", "all_reduce", "all_to_all"}
    | {"pbroadcast", "ppermute", "psum", "psum_scatter"}
)
_depends_on_lanes: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

# Returns the devices for a call that has no Shards to decide them.
ChooseDevices = Callable[[], Sequence[torch.device]]


def on_default_lanes(
    run: Callable[[ChooseDevices | None], T],
    fn: Callable[..., Any],
    in_dims: Prefix,
    out_dims: Prefix,
) -> T:
    """Make a call that has no `devices`, `sizes` or `streams`.

    Args:
        run: Makes the call, and passes its argument to `open_backend` as `choose`.
        fn: The user's function.
    """
    everyone, out_rules = devices(), _rules(out_dims)
    is_on_cpu = type(everyone) is tuple and everyone[0] is CPU
    if not is_on_cpu or not _PER_LANE_RULES.isdisjoint(_rules(in_dims) | out_rules):
        return run(None)

    def choose() -> Sequence[torch.device]:
        count = _count_lanes(torch.get_num_threads(), len(everyone))
        if count < len(everyone) and _may_depend_on_lanes(fn):
            return everyone
        # An output whose rule is None must have the same bits in every lane, and the rounding of a
        # sum depends on the number of threads.
        thread_shares.uneven = None not in out_rules
        return everyone[:count]

    was_uneven = thread_shares.uneven
    try:
        return run(choose)
    finally:
        thread_shares.uneven = was_uneven


@functools.lru_cache(maxsize=16)
def _count_lanes(threads: int, cores: int) -> int:
    """Return the number of lanes, preferring one that divides the threads evenly.

    The lanes get equal numbers of rows, so a lane with fewer threads would hold the others up.
    """
    most = min(MAX_DEFAULT_LANES, threads, cores)
    return next((count for count in range(most, 1, -1) if threads % count == 0), most)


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
