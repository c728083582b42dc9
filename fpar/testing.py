"""Check that a function is safe to split, and that the devices copy data faithfully."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fpar._backends import open_backend
from fpar._devices.discovery import Devices
from fpar._maps import check_function, data_parallel
from fpar._mesh import flat_devices, grid_of
from fpar._moves import gather
from fpar._partition.argument import Argument
from fpar._partition.options import IN_RULES, OUT_RULES, along_axis, check_dims
from fpar._partition.partition import Role
from fpar._partition.resident import batch_dims
from fpar._partition.sizes import plan_partition
from fpar._partition.weights import check_weight
from fpar._sharding.unshard import unshard
from fpar._shards import entries, layout_of
from fpar._testing.causes import likely_cause, race_message
from fpar._testing.compare import first_difference, state_difference
from fpar._testing.copy_check import check_links
from fpar._testing.state import SharedState
from fpar._testing.trial import CALLER, Piece, Result, Trial
from fpar._torch.switches import full_precision
from fpar._trees.leaves import is_number
from fpar._trees.mapping import tree_leaves, tree_map
from fpar._trees.rows import balanced
from fpar._trees.structure import flatten

__all__ = ["assert_matches_one_device", "check_links"]


def assert_matches_one_device(
    fn: Callable[[Any, Any], Any],
    params: Any,
    inputs: Any,
    devices: Devices | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    **options: Any,
) -> None:
    """Check that `fn(params, inputs)` gives the same results when `data_parallel` splits it.

    >>> w, x = torch.ones(2), torch.arange(12.0).view(6, 2)
    >>> fpar.testing.assert_matches_one_device(lambda w, x: x @ w, w, x)
    >>> fpar.testing.assert_matches_one_device(lambda w, x: (x - x.mean(0)) @ w, w, x)
    Traceback (most recent call last):
    AssertionError: ... output is ..., not -10, at index (0,); ...
    Likely cause: one row's result depends on other rows. ...

    This runs `fn` on one device and on several, and compares three things:

    - The outputs. Those whose rule in `out_dims` is `"stack"` or `"keep"` are skipped, because
      they have no equivalent on one device.
    - The gradients of the tensors that require grad. If no tensor in `params` does, all its
      floating-point tensors are used, provided that `fn` is differentiable with respect to them.
    - The state, which is every tensor that the call writes and every number that a Module
      increments.

    The check splits the batch unevenly, which exposes a wrongly weighted mean. It also switches
    between the lanes at each op, so that a race shows up on every run. It leaves the arguments,
    their `.grad`, the Modules and the random generators as they were.

    While it runs, TF32 and torch's other reduced-precision settings are off in the whole process,
    so that their rounding is not mistaken for a bug. Autocast stays on, and widens the tolerance.

    Args:
        fn: The function to check. It is called several times, as `fn(params, inputs)` or with a
            shard of `inputs`.
        params: A pytree that every lane gets whole, usually the model's parameters. It may be or
            contain `Shards`, which are gathered for the run on one device.
        inputs: A batch of at least two rows. Seven or more make a better test.
        devices: A list of devices, or a `Mesh`. The default is `fpar.devices()`, repeated if
            necessary to make three lanes. A single device is always repeated. With a `Mesh`, the
            unsplit call runs on a one-device mesh with the same axes, so that `fn` may name them.
        rtol: The relative tolerance. The default is 1e-8 for float64, 1e-4 for float32, 1e-2 for
            float16 and 5e-2 for bfloat16.
        atol: The absolute tolerance. The default is `rtol` times the largest magnitude in the
            tensor that is being compared.
        **options: Options for `data_parallel`, such as `in_dims`, `out_dims` and `weight`. To
            check a mean loss, pass `out_dims="mean"`.

    Raises:
        AssertionError: If the results differ. The message names the first leaf that differs, and
            the likely cause.
    """
    _check_options(fn, rtol, atol, options)
    # With TF32, the rounding of a kernel depends on the batch's size, and is far above `rtol`.
    with full_precision():
        _check(_plan_trial(fn, params, inputs, devices, options), rtol, atol)


def _check(trial: Trial, rtol: float | None, atol: float | None) -> None:
    """Run the trial unsplit and split, and raise if the results differ."""
    trial, unsplit = _run_unsplit(trial)
    if not unsplit.outputs():
        raise ValueError(f'{CALLER}: there is no output to compare outside "stack" and "keep".')
    start = f"{CALLER}: with the rows split as {trial.options['sizes']},"
    # Only threads can race. A job's devices are not a tuple, and its processes share no objects.
    if unsplit.temporary and type(flat_devices(trial.devices)) is tuple:
        raise AssertionError(
            f"{start} the result depends on the lanes' timing.\n"
            f"Likely cause: {race_message(unsplit.temporary[0])}"
        )
    try:
        split = trial.split(unsplit)
    except Exception as error:
        raise AssertionError(
            f"{start} the call raises {type(error).__name__}: {error}\n"
            f"Likely cause: {likely_cause(trial, unsplit, error)}"
        ) from error
    difference = first_difference(split, unsplit, rtol, atol)
    if difference := difference or state_difference(trial, split, unsplit, rtol, atol):
        raise AssertionError(
            f"{start} {difference.path} {difference.how}.\n"
            f"Likely cause: {likely_cause(trial, unsplit, difference)}"
        )


def _check_options(fn: object, rtol: Any, atol: Any, options: dict[str, Any]) -> None:
    check_function(fn, CALLER)
    known = list(inspect.signature(data_parallel).parameters)[4:]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"{CALLER}: there is no option {unknown[0]!r}. Use {', '.join(known)}.")
    check_weight(options.get("weight"), CALLER)
    check_dims(options.get("out_dims", 0), CALLER, "out_dims", OUT_RULES)
    for name, value in ("rtol", rtol), ("atol", atol):
        if value is not None and not (is_number(value) and value >= 0):
            error = ValueError if is_number(value) else TypeError
            raise error(f"{CALLER}: {name} is {value!r:.60}. Use a number from 0 up, or None.")


def _plan_trial(
    fn: Callable[[Any, Any], Any],
    params: Any,
    inputs: Any,
    devices: Devices | None,
    options: dict[str, Any],
) -> Trial:
    """Gather any `Shards` among the arguments, and choose the lanes and the sizes to test with."""
    dims = check_dims(options.get("in_dims", 0), CALLER, "in_dims", IN_RULES)
    shared, batch = Argument(params, CALLER, "params"), Argument(inputs, CALLER, "inputs", dims)
    backend = open_backend(CALLER, devices, None, [shared, batch])
    pieces: dict[str, Piece] = {}
    names_an_axis = dims.has_dims
    if shared.plan.resident:
        params = _gather_params(shared, pieces)
    if batch.plan.resident:
        if (resident := batch_dims(batch, dims, backend.grid)) is not dims:
            dims, options = resident, {**options, "in_dims": resident.value}
        inputs = gather(inputs, dim=dims.value)
        batch = Argument(inputs, CALLER, "inputs", dims)
    lanes, sizes = backend.devices, options.get("sizes")
    may_add_lanes = (
        type(lanes) is tuple and sizes is None and options.get("streams") is None and not pieces
    )
    if may_add_lanes and len(lanes) < (3 if devices is None else 2):
        lanes = (tuple(lanes) * 3)[:3]
    partition = plan_partition(batch, backend, backend.grid, Role.INPUTS, sizes)
    if dims.has_dims and not names_an_axis and partition.batch_axes == (0,):
        # The `Dims` came from a layout, and would tell the call that the user chose this axis.
        options = {**options, "in_dims": along_axis(dims, backend.grid, 0).value}
    axes, blocks = partition.blocks[0] if partition.blocks else ((0,), ())
    if sizes is None:
        count = backend.grid.size(axes) if backend.grid.is_mesh else len(lanes)
        blocks = tuple(_uneven_sizes(sum(blocks), count))
    sizes = list(blocks)
    if backend.grid.is_mesh and not partition.blocks:
        sizes = None
    # Along the other axes of a mesh, the lanes divide the work even if they have the same rows.
    elif sum(map(bool, sizes)) < 2 and len(lanes) == len(sizes):
        raise ValueError(
            f"{CALLER}: the rows of inputs are split as {sizes}, which would prove nothing. Pass "
            "rows for at least two lanes."
        )
    # The tensors among the arguments are copied for each run, but the other objects are shared.
    others = [x for x in flatten((params, inputs), CALLER, "")[0] if not isinstance(x, Tensor)]
    state = SharedState(fn=fn, arguments=others)
    return Trial(
        fn, params, inputs, lanes, backend.output_device, {**options, "sizes": sizes}, state, pieces
    )


def _gather_params(params: Argument, pieces: dict[str, Piece]) -> Any:
    """Return the parameters with their `Shards` gathered.

    For each leaf that was scattered and not replicated, this adds how it was split to `pieces`.
    """
    leaves = list(params.leaves)
    for position, shards in params.shards():
        layout, name = layout_of(shards), params.path(position)
        grid, dims = grid_of(shards.devices), None
        if layout and layout.storage_axes:  # Where a tensor is stored cannot change the result.
            whole = Argument(shards, CALLER, name)
            with torch.no_grad():
                unshard([whole])
            trained = lambda new, old: new.requires_grad_(old.requires_grad)
            shards = tree_map(trained, whole.leaves[0], shards)
            layout = layout_of(shards)
        if layout and layout.has_splits:
            known = layout.describe(entries(shards))
            dims = layout.rules(entries(shards), grid, lambda _: None)
            for path, leaf in layout.leaves.items():
                if leaf.splits and (leaf.is_items or known.get(path)):
                    pieces[name + path] = Piece.of(leaf, grid)
        try:
            leaves[position] = gather(shards, dim=dims)
        except ValueError as error:
            raise AssertionError(
                f"{CALLER}: the replicas in {name} are not the same ({error})\nLikely cause: they "
                "have drifted apart, or they are pieces that need fpar.Shards(..., like=old)."
            ) from error
    return params.plan.structure.build(leaves)


def _uneven_sizes(rows: int, lanes: int) -> list[int]:
    """Return unequal sizes, because equal shards would hide a wrongly weighted mean."""
    sizes = balanced(rows, lanes)
    if sizes[0] == sizes[-1] and rows > 2 and lanes > 1:
        sizes[0] += 1
        sizes[-1] -= 1
    return sizes


def _run_unsplit(trial: Trial) -> tuple[Trial, Result]:
    """Run the trial on one device, differentiating as many of the parameters as possible.

    Returns the variant of the trial that was used, and its result.
    """
    if not any(tensor.requires_grad for tensor in tree_leaves(trial.params)):
        thorough = dataclasses.replace(trial, all_params=True)
        try:
            return thorough, thorough.unsplit()
        except RuntimeError:
            pass  # Some leaves, such as running statistics, cannot be differentiated.
    return trial, trial.unsplit()
