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
from contextvars import ContextVar
from types import CodeType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from fpar._devices.cores import MAX_DEFAULT_LANES
from fpar._devices.discovery import CPU, devices
from fpar._partition.argument import Argument
from fpar._torch.here import here
from fpar._trees.dims import first_rule
from fpar._trees.structure import Prefix, flatten
from fpar._workers.executor import thread_shares

if TYPE_CHECKING:
    from fpar._lanes.lane import Lane

T = TypeVar("T")

# With these rules, a list or a dimension may be meant to have one entry for each device.
_PER_LANE_RULES = frozenset({"items", "keep", "stack"})
# A function that uses one of these names may depend on the number of lanes.
_LANE_NAMES = frozenset(
    {"devices", "axis_index", "axis_size", "barrier", "all_gather", "all_reduce", "all_to_all"}
    | {"pbroadcast", "pmax", "pmean", "pmin", "ppermute", "psum", "psum_scatter"}
)
_depends_on_lanes: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
_attempt: ContextVar[Attempt | None] = ContextVar("fpar_attempt", default=None)


class _NeedsAllDevices(BaseException):
    """Stops a lane so that its call can start again. `except Exception` must not catch it."""


class Attempt:
    """One try at running a call on few lanes. Calling it with the arguments chooses the devices.

    Args:
        fn: The user's function.
        everyone: The length of `fpar.devices()`.
        may_be_uneven: Whether the lanes may get different numbers of intra-op threads.

    Attributes:
        owner: The lane that makes the call, if it is nested in another.
        has_fewer_lanes: Whether the call got fewer lanes than `fpar.devices()` has.
        needs_all: Whether the function has turned out to use a collective, `axis_size` or the like.
    """

    has_fewer_lanes = needs_all = False

    def __init__(self, fn: Callable[..., Any], everyone: int, may_be_uneven: bool) -> None:
        self._fn, self._everyone, self.owner = fn, everyone, here.lane
        self._may_be_uneven = may_be_uneven

    def __call__(self, arguments: Sequence[Argument]) -> Sequence[torch.device] | None:
        count = _count_lanes(torch.get_num_threads(), self._everyone)
        if count < self._everyone:
            if _may_depend_on_lanes(self._fn):
                return None
            self.has_fewer_lanes, self._random_state = True, torch.get_rng_state()
            generators = [each.leaves[i] for each in arguments for i in each.plan.generators]
            self._generators = [(generator, generator.get_state()) for generator in generators]
        thread_shares.uneven = self._may_be_uneven
        return (CPU,) * count

    def restore_generators(self) -> None:
        """Undo the attempt's draws, so that a seeded call gives the same result without it."""
        torch.set_rng_state(self._random_state)
        for generator, state in self._generators:
            generator.set_state(state)


def on_default_lanes(
    run: Callable[[Attempt | None], T], fn: Callable[..., Any], in_dims: Prefix, out_dims: Prefix
) -> T:
    """Make a call that has no `devices`, `sizes` or `streams`.

    Args:
        run: Makes the call, and passes its argument to `open_backend` as `choose`. It is called a
            second time if `fn` turns out to need all the devices.
        fn: The user's function.
    """
    everyone, out_rules = devices(), _rules(out_dims)
    is_on_cpu = type(everyone) is tuple and everyone[0] is CPU
    if not is_on_cpu or not _PER_LANE_RULES.isdisjoint(_rules(in_dims) | out_rules):
        return run(None)
    # An output whose rule is None must have the same bits in every lane, and the rounding of a sum
    # depends on the number of threads.
    attempt = Attempt(fn, len(everyone), may_be_uneven=None not in out_rules)
    token, was_uneven = _attempt.set(attempt), thread_shares.uneven
    try:
        result = run(attempt)
        if not attempt.needs_all:
            return result
    except (Exception, _NeedsAllDevices):
        if not attempt.needs_all:
            raise
    finally:
        thread_shares.uneven = was_uneven
        _attempt.reset(token)
    attempt.restore_generators()
    _remember(fn, True)
    return run(None)


def may_start_again(lane: Lane) -> bool:
    """Return whether the lane's call may yet be abandoned, and made again on all the devices."""
    attempt, call = _attempt.get(), lane.call
    if attempt is None or call.parent is not attempt.owner:
        return False
    # If some of the few lanes have no rows, more devices would give the same lanes.
    return attempt.has_fewer_lanes and call.active is None


def require_all_devices(lane: Lane) -> None:
    """Stop this lane if its call chose to use few lanes, so that the call starts again on all."""
    if (attempt := _attempt.get()) is not None and may_start_again(lane):
        attempt.needs_all = True
        raise _NeedsAllDevices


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
    """Return whether the function's code has any of `_LANE_NAMES`, or an earlier call used one.

    `require_all_devices` finds the uses that this misses, but only by running a part of the
    function twice, which repeats its side effects.
    """
    with contextlib.suppress(KeyError, TypeError):
        return _depends_on_lanes[fn]
    found = not _LANE_NAMES.isdisjoint(_names_reached(fn, set()))
    _remember(fn, found)
    return found


def _remember(fn: Callable[..., Any], depends: bool) -> None:
    with contextlib.suppress(TypeError):  # Not every callable has a hash and weak references.
        _depends_on_lanes[fn] = depends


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
