"""Run a function in every lane: `spmd`, and the forms that rest on it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from fpar._backends import Preparing, open_backend
from fpar._comm.backend import Backend
from fpar._devices.discovery import (
    CPU,
    DeviceLike,
    Devices,
    Streams,
    resolve_device,
)
from fpar._devices.discovery import devices as default_devices
from fpar._lanes.call import Call
from fpar._lanes.compiled import check_compile, compiler_for_call
from fpar._lanes.default_lanes import default_lanes
from fpar._lanes.lane import Lane
from fpar._mesh import resolve_mesh
from fpar._partition.argument import Argument
from fpar._partition.extents import with_other_axes
from fpar._partition.join import Rules, keep
from fpar._partition.join_mesh import join
from fpar._partition.options import IN_RULES, OUT_RULES, check_axes, check_dims, has_keep
from fpar._partition.partition import Role
from fpar._partition.sizes import Sizes
from fpar._partition.weights import check_weight, normalized_weights, weigh
from fpar._sharding.unshard import may_be_differentiated, unshard
from fpar._shards import Shards
from fpar._spans import span
from fpar._threads.backward import backward_in_lanes
from fpar._torch.compiling import eager


@eager
def parallel_apply(
    fn: Callable[..., Any] | Sequence[Callable[..., Any]],
    *args: Any,
    devices: Devices | None = None,
    streams: Streams | None = None,
) -> Shards[Any]:
    """Call `fn` on every device at once, and return the results as `Shards`.

    >>> shards = fpar.scatter(torch.arange(5), ["cpu", "cpu"])
    >>> list(fpar.parallel_apply(torch.sum, shards))
    [tensor(3), tensor(7)]

    This is the low-level way to run a function. It does not split the arguments or join the
    results, so use `scatter` before it and `gather` after it. Each result stays on the device that
    computed it. `fn` may call collectives such as `psum`.

    Args:
        fn: The function to call. It may also be a sequence with one function or Module for each
            lane. A lane is one entry of `devices`.
        *args: The arguments for `fn`. Wherever an argument is or contains `Shards`, lane *i* gets
            entry *i*. Every lane gets the other values whole, and must not modify them.
        devices: A list of devices, or a `Mesh`. The default is the devices of any `Shards` among
            the arguments, or else `fpar.devices()`.
        streams: One `torch.Stream` for each lane to run on. By default fpar chooses the streams.
    """
    caller = "parallel_apply"
    each = isinstance(fn, (Sequence, torch.nn.ModuleList))
    if devices is None and isinstance(fn, Shards):
        devices = fn.devices
    with Preparing(caller, devices, args):
        argument = Argument(args, caller, "args", fields=True)
        backend = _open(caller, devices, streams, [argument])
        functions: Any = fn if each else [fn] * len(backend.devices)
        if len(functions) != len(backend.devices):
            raise ValueError(
                f"{caller}: there are {len(functions)} functions for {len(backend.devices)} "
                "devices. Pass one function, or one for each device."
            )
        for lane in backend.places:
            check_function(functions[lane], caller, modules=each)
        call = Call(backend, [argument])

    def work(lane: Lane) -> Any:
        return lane.invoke(functions[lane.index], *call.args[lane.index])

    with span("call", caller), call:
        return keep(backend, call.run(work))


@eager
def data_parallel(
    fn: Callable[[Any, Any], Any],
    params: Any,
    inputs: Any,
    devices: Devices | None = None,
    *,
    in_dims: Any = 0,
    out_dims: Any = 0,
    sizes: Sizes | None = None,
    weight: Callable[[Any], Any] | None = None,
    pad: Any = None,
    output_device: DeviceLike | None = None,
    streams: Streams | None = None,
    compile: bool = False,
) -> Any:
    """Return `fn(params, inputs)`, computed with the rows of `inputs` split over the devices.

    >>> w, x = torch.tensor(2.0), torch.arange(5.0)
    >>> fpar.data_parallel(lambda w, x: w * x, w, x).tolist()
    [0.0, 2.0, 4.0, 6.0, 8.0]

    Each entry of `devices` is a *lane*. Every lane gets all of `params` and one *shard* of the
    batch, and the lanes call `fn` at the same time. A lane that would get no rows is skipped. By
    default the lanes' outputs are concatenated. For an output that does not have one entry for
    each row, such as a loss, `out_dims` must say how to combine it:

    >>> fpar.data_parallel(lambda w, x: (w * x).mean(), w, x, out_dims="mean").item()
    4.0

    If `fn` treats the rows independently, the result and its derivatives equal those of the
    unsplit call, up to rounding. `fpar.testing.assert_matches_one_device` checks that for your
    function. `.backward()` and the `torch.func` transforms work through this call, but
    `grad_and_value` is a faster way to train.

    `in_dims`, `out_dims` and `pad` each take one rule for the whole pytree (nested containers of
    tensors), or a container with a rule for each part. A dict may name only some of the fields,
    and the others keep the default:

    >>> both = lambda w, x: {"y": w * x, "total": (w * x).sum()}
    >>> out = fpar.data_parallel(both, w, x, out_dims={"total": "sum"})
    >>> len(out["y"]), out["total"].item()
    (5, 20.0)

    These are the rules for `out_dims`:

    - An int concatenates the lanes' tensors along that dimension.
    - `"mean"` averages them, weighted by each lane's number of rows or by `weight`.
    - `"sum"`, `"max"` and `"min"` combine them element by element.
    - `"stack"` stacks them along a new first dimension, which has one entry for each lane.
    - `"items"` joins the lanes' lists end to end.
    - `None` is for a value that is the same in every lane. It is an error if the lanes differ.
    - `"keep"` leaves the values on their devices, and returns them as `Shards`.

    Args:
        fn: The function, which each lane calls as `fn(params, shard)`. It may modify its shard in
            place, but not `params`. To run a Module, pass `fpar.functional(module)`.
        params: A pytree that every lane gets whole, usually the model's parameters. Any `Shards`
            in it stay on their devices, and each lane gets its own entry.
        inputs: The batch, as a tensor or a pytree. It reaches `fn` as one argument, even if it is
            a tuple. It may be or contain `Shards`, such as those from `prefetch`.
        devices: A list of devices, or a `Mesh`. The default is the devices of any `Shards` among
            the arguments, or else those of the distributed job, or else every accelerator. With
            no accelerator it is at most four CPU lanes, which share the threads of
            `torch.get_num_threads()`. A call that may depend on the number of lanes gets all of
            `fpar.devices()` instead. That is a call that uses `sizes`, `streams`, `"items"`,
            `"stack"` or `"keep"`, or whose `fn` mentions `devices` or a collective such as `psum`.
        in_dims: How to split `inputs`. An int splits a tensor along that dimension, `None` gives
            every lane all of it, and `"items"` splits a list that has one item for each row. On a
            mesh, `Dims` gives a rule for each axis.
        out_dims: How to join the lanes' outputs, by the rules above. On a mesh, `Dims` gives a
            rule for each axis.
        sizes: The number of rows for each lane, or a function that computes that list from the
            total number of rows. By default the rows are split as evenly as possible.
        weight: A function that takes a shard and returns its weight in a `"mean"`. Pass it when
            the mean is over something other than rows, such as unmasked tokens.
        pad: A fill value for outputs whose other dimensions differ between lanes, such as
            generated sequences. They are padded to the longest before they are concatenated.
        output_device: The device for the result. The default is the first of `devices`.
        streams: One `torch.Stream` for each lane to run on. By default fpar chooses the streams.
        compile: Whether to compile `fn` with torch's compiler. On the CPU, compiled code does not
            hold the GIL. The first calls are slow. Whatever cannot be compiled runs eagerly.
    """
    caller = "data_parallel"
    with Preparing(caller, devices, params, inputs):
        check_function(fn, caller)
        check_weight(weight, caller)
        check_compile(compile, caller)
        rules = Rules(check_dims(out_dims, caller, "out_dims", OUT_RULES), pad, stack_scalars=False)
        dims = check_dims(in_dims, caller, "in_dims", IN_RULES)
        batch = Argument(inputs, caller, "inputs", dims, copy=True)
        arguments = [Argument(params, caller, "params"), batch]
        is_free = sizes is None and streams is None
        choose = (lambda: default_lanes(fn, dims, rules.dims)) if is_free else None
        options = _common_options(rules, weight)
        backend = _open(caller, devices, streams, arguments, options, choose)
        call = Call(backend, arguments, batch, sizes, role=Role.INPUTS)
    weigh_args = None if weight is None else lambda _, shard: weight(shard)
    return _map(call, fn, rules, weigh_args, output_device, compile)


def spmd(
    fn: Callable[..., Any],
    axis_name: Hashable = None,
    *,
    devices: Devices | None = None,
    in_dims: Any = 0,
    out_dims: Any = 0,
    sizes: Sizes | None = None,
    weight: Callable[..., Any] | None = None,
    pad: Any = None,
    output_device: DeviceLike | None = None,
    streams: Streams | None = None,
    compile: bool = False,
) -> Callable[..., Any]:
    """Return a function that splits its arguments, runs `fn` on each device and joins the results.

    >>> normalize = fpar.spmd(lambda x: x / fpar.psum(x.sum()), devices=["cpu", "cpu"])
    >>> normalize(torch.tensor([1.0, 3.0, 4.0]))
    tensor([0.1250, 0.3750, 0.5000])

    The name stands for "single program, multiple data". Use it for a function whose lanes (the
    entries of `devices`) communicate through collectives such as `psum`. It differs from
    `data_parallel` in three ways:

    - `fn` takes any number of arguments, and any of them can be split.
    - Every lane runs, even one whose shard is empty.
    - 0-d outputs are stacked into a vector with one entry for each lane.

    A shard has as many dimensions as the whole tensor, and shards may differ in length. Keyword
    arguments are never split. In this example the first argument is split and the second is not:

    >>> scale = fpar.spmd(torch.mul, devices=["cpu", "cpu"], in_dims=(0, None))
    >>> scale(torch.ones(3, 2), torch.tensor([1.0, 2.0])).tolist()
    [[1.0, 2.0], [1.0, 2.0], [1.0, 2.0]]

    Args:
        fn: The function, which each lane calls with its own part of each argument. It must not
            modify an argument whose rule in `in_dims` is `None`.
        axis_name: An optional name for the set of lanes, which collectives in `fn` may use. The
            axes of a `Mesh` already have names.
        devices: A list of devices, or a `Mesh`. The default is the devices of any `Shards` among
            the arguments, or else `fpar.devices()`.
        in_dims: How to split the positional arguments: one rule for all, or a tuple with an entry
            for each. An int splits along that dimension, `None` gives every lane the whole value,
            and `"items"` splits a list. On a mesh, `Dims` gives a rule for each axis.
        out_dims: How to join the lanes' outputs. An int concatenates along that dimension. The
            other rules are `"sum"`, `"mean"`, `"max"`, `"min"`, `"stack"`, `"items"`, `"keep"`
            and `None`, which `data_parallel` describes.
        sizes: The number of rows for each lane, or a function that computes that list from the
            total number of rows. By default the rows are split as evenly as possible.
        weight: A function that takes the same arguments as `fn`, and returns the lane's weight in
            a `"mean"`. The default weight is the lane's number of rows.
        pad: A fill value for outputs whose other dimensions differ between lanes. They are padded
            to the longest before they are concatenated.
        output_device: The device for the result. The default is the first of `devices`.
        streams: One `torch.Stream` for each lane to run on. By default fpar chooses the streams.
        compile: Whether to compile `fn` with torch's compiler. The first calls are slow. Whatever
            cannot be compiled runs eagerly.
    """
    caller = "spmd"
    check_compile(compile, caller)
    devices = _check_map(caller, fn, axis_name, devices)
    check_weight(weight, caller)
    dims = check_dims(in_dims, caller, "in_dims", IN_RULES)
    rules = Rules(check_dims(out_dims, caller, "out_dims", OUT_RULES), pad)
    options = _common_options(rules, weight)

    @eager
    def mapped(*args: Any, **kwargs: Any) -> Any:
        with Preparing(caller, devices, args, kwargs):
            argument = Argument(args, caller, "args", dims, fields=True)
            keywords = Argument(kwargs, caller, "kwargs") if kwargs else None
            arguments = [argument, keywords] if keywords else [argument]
            backend = _open(caller, devices, streams, arguments, options)
            call = Call(backend, arguments, argument, sizes, axis_name=axis_name, keywords=keywords)
        return _map(call, fn, rules, weight, output_device, compile)

    return named_after(fn, mapped)


def pmap(
    fn: Callable[..., Any],
    axis_name: Hashable = None,
    *,
    devices: Devices | None = None,
    in_dims: Any = 0,
    out_dims: Any = 0,
    streams: Streams | None = None,
    compile: bool = False,
) -> Callable[..., Any]:
    """Return a function that maps `fn` over a dimension, with one device for each entry.

    >>> fpar.pmap(lambda row: row - fpar.pmean(row), devices=["cpu", "cpu"])(torch.eye(2))
    tensor([[ 0.5000, -0.5000],
            [-0.5000,  0.5000]])

    This works like `jax.pmap`. Lane *i*, which runs on `devices[i]`, gets entry *i* of each
    argument, and the lanes' results are stacked. The length of the mapped dimension must
    therefore equal the number of devices. To split a dimension of any length, use `spmd`.

    Args:
        fn: The function, which each lane calls with the mapped dimension removed from its
            arguments. Keyword arguments are not mapped, so every lane gets them whole.
        axis_name: An optional name for the set of lanes, which collectives in `fn` may use. The
            axes of a `Mesh` already have names.
        devices: A list of devices, or a `Mesh`. The default is the devices of any `Shards` among
            the arguments. Otherwise, for a dimension of length N, it is the first N accelerators,
            or N CPU lanes if there is no accelerator.
        in_dims: The dimension to map over, or `None` to give every lane the whole value. Pass one
            rule for all the positional arguments, or a tuple with an entry for each.
        out_dims: The position of the new dimension along which the results are stacked. It may
            also be any other rule that `data_parallel` describes, such as `"sum"` or `"keep"`,
            or a container with a rule for each part of the output.
        streams: One `torch.Stream` for each lane to run on. By default fpar chooses the streams.
        compile: Whether to compile `fn` with torch's compiler. The first calls are slow. Whatever
            cannot be compiled runs eagerly.
    """
    caller = "pmap"
    check_compile(compile, caller)
    devices = _check_map(caller, fn, axis_name, devices)
    dims = check_dims(in_dims, caller, "in_dims", IN_RULES)
    rules = Rules(check_dims(out_dims, caller, "out_dims", OUT_RULES), new_dim=True)
    options = _common_options(rules, None)

    @eager
    def mapped(*args: Any, **kwargs: Any) -> Any:
        with Preparing(caller, devices, args, kwargs):
            argument = Argument(args, caller, "args", dims, fields=True, squeeze=True)
            keywords = Argument(kwargs, caller, "kwargs") if kwargs else None
            arguments = [argument, keywords] if keywords else [argument]
            lanes = devices or _default_pmap_devices(arguments)
            backend = _open(caller, lanes, streams, arguments, options)
            call = Call(backend, arguments, argument, axis_name=axis_name, keywords=keywords)
            _check_one_entry_each(argument, call)
        return _map(call, fn, rules, None, None, compile)

    return named_after(fn, mapped)


def _open(
    caller: str,
    devices: Devices | None,
    streams: Streams | None,
    arguments: Sequence[Argument],
    options: dict[str, object] | None = None,
    choose: Callable[[], Devices] | None = None,
) -> Backend:
    """`open_backend`, after gathering any sharded arguments that cannot be lazy in this call."""
    for argument in arguments:
        if argument.plan.resident and argument.sharded() and may_be_differentiated():
            unshard([argument])
    return open_backend(caller, devices, streams, arguments, options, choose=choose)


def _check_one_entry_each(argument: Argument, call: Call) -> None:
    """Raise unless each of pmap's mapped dimensions has one entry for each lane along its axes."""
    for position in argument.plan.extents:
        for _, axes, sizes in call.partition.leaves[position].cuts:
            if set(sizes) != {1}:
                lanes = (
                    f"lanes along {call.grid.describe(axes)}" if call.grid.is_mesh else "devices"
                )
                raise ValueError(
                    f"pmap: {argument.path(position)} has {sum(sizes)} entries along its mapped "
                    f"dimension, but there are {len(sizes)} {lanes}. Reshape it, or use spmd."
                )


def _common_options(rules: Rules, weight: object) -> dict[str, object]:
    """The options that decide what is sent in a job, on which all processes must agree."""
    given = weight is not None
    return {"out_dims": rules.dims.value, "pad": rules.pad, "whether weight is given": given}


def _map(
    call: Call,
    fn: Callable[..., Any],
    rules: Rules,
    weight: Callable[..., Any] | None,
    output_device: DeviceLike | None,
    compile: bool,
) -> Any:
    """Run `fn` in the call's lanes, and join what it returns."""
    backend, device = call.backend, call.backend.output_device
    if output_device is not None or rules.dims.has_dims:
        with Preparing(backend.caller, backend.devices):
            check_axes(rules.dims, call.grid, backend.caller)
            if output_device is not None:
                device = resolve_device(output_device, backend.caller, "output_device")

    def work(lane: Lane) -> Any:
        own = call.with_keywords(fn, lane.index)
        if compiler is not None:
            own = functools.partial(compiler.call, own)
        return lane.invoke(own, *call.args[lane.index])

    with span("call", backend.caller), call:
        compiler = compiler_for_call(compile and call.sharded is None)
        # The weights come first, because `fn` may write to its shard.
        weights = None if weight is None else _weigh(call, weight)
        results = call.run(work)
        if not has_keep(rules.dims):
            # Kept outputs stay in the graph as they are: one may be differentiated by another.
            results = backward_in_lanes(call, results)
        with span("move", "gather"):
            in_mean = functools.partial(_weights_in_mean, call, rules, weights)
            return join(backend, call.grid, results, "output", rules, device, in_mean)


def _weigh(call: Call, weight: Callable[..., Any]) -> list[float]:
    each = {i: [functools.partial(call.with_keywords(weight, i), *x)] for i, x in call.args.items()}
    return [value for (value,) in weigh(call.backend, each)]


def _weights_in_mean(call: Call, rules: Rules, weights: list[float] | None) -> list[float]:
    """Each lane's weight in a mean: the user's, or else its rows, or else an equal one."""
    resident = any(argument.plan.has_resident_rows for argument in call.arguments)
    ambiguous = resident and weights is None and not rules.new_dim
    rows = call.known_rows('"mean"') if ambiguous else call.rows
    chosen = normalized_weights(weights, rows, [1] * len(call.backend.devices))
    if weights is not None or not call.grid.is_mesh:
        return chosen
    return normalized_weights(with_other_axes(chosen, call.arguments, call.partition, rules.dims))


def _default_pmap_devices(arguments: list[Argument]) -> Sequence[torch.device] | None:
    """A default device for each entry of pmap's mapped dimension."""
    rows = next((min(x.values()) for _, x in arguments[0].plan.extents.values()), None)
    if any(argument.plan.resident for argument in arguments) or not rows:
        return None
    found = default_devices()
    if type(found) is not tuple:
        return found
    return default_devices("cpu", rows) if found[0] is CPU else found[:rows]


def named_after(fn: Callable[..., Any], mapped: Callable[..., Any]) -> Callable[..., Any]:
    """`mapped`, with the name and docstring of `fn`."""
    # Without its `__dict__`, by which the compiler would take `mapped` for a compiled `fn`.
    with contextlib.suppress(TypeError, LookupError):  # A callable may answer for any attribute.
        functools.update_wrapper(mapped, fn, updated=())
    return mapped


def check_function(fn: Any, caller: str, modules: bool = False) -> None:
    if isinstance(fn, torch.nn.Module) and not modules:
        raise TypeError(
            f"{caller}: fn is a {type(fn).__name__}, and all lanes would share that one Module. "
            "Pass fpar.functional(module), with dict(module.named_parameters()) as its params."
        )
    if not callable(fn):
        raise TypeError(f"{caller}: fn must be callable, not a {type(fn).__name__}.")


def _check_map(
    caller: str, fn: Any, axis_name: object, devices: Devices | None
) -> Sequence[torch.device] | None:
    check_function(fn, caller)
    if isinstance(axis_name, Sequence) and not isinstance(axis_name, str):
        raise TypeError(
            f'{caller}: axis_name is {axis_name!r:.60}, but must be a name such as "i". '
            "Pass devices by keyword."
        )
    return None if devices is None else resolve_mesh(devices, caller)
