"""`grad_and_value`: the gradient of the whole batch, with backward running inside the lanes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fpar._devices.discovery import Devices, Streams
from fpar._lanes.compiled import check_compile
from fpar._maps import check_function, named_after
from fpar._mesh import resolve_mesh
from fpar._partition.join import Rules
from fpar._partition.options import IN_RULES, OUT_RULES, check_dims
from fpar._partition.sizes import Sizes
from fpar._partition.weights import check_weight
from fpar._spans import span
from fpar._torch import transforms
from fpar._torch.compiling import eager
from fpar._torch.context import set_grad_mode
from fpar._training.loss import CALLER
from fpar._training.step import Step
from fpar._trees.dims import by_axis
from fpar._trees.leaves import is_integer
from fpar._trees.structure import flatten


def grad_and_value(
    fn: Callable[..., Any],
    *,
    devices: Devices | None = None,
    has_aux: bool = False,
    reduction: str = "mean",
    in_dims: Any = 0,
    aux_dims: Any = 0,
    sizes: Sizes | None = None,
    weight: Callable[[Any], Any] | None = None,
    micro_batch: int | None = None,
    create_graph: bool = False,
    materialize_grads: bool = True,
    streams: Streams | None = None,
    compile: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """Return a function that computes the gradients and the loss of a batch on several devices.

    >>> step = fpar.grad_and_value(lambda w, x: (w * x).mean())
    >>> grad, loss = step(torch.tensor(2.0), torch.arange(5.0))
    >>> grad.item(), loss.item()
    (2.0, 4.0)

    Call the result as `step(params, inputs, *rest, **kwargs)`. It splits the rows of `inputs` over
    the lanes (the entries of `devices`), runs forward and backward in each lane, and returns
    `(grads, loss)` for the whole batch. These equal the results of `torch.func.grad_and_value` on
    one device, up to rounding, if `fn` treats the rows independently.

    Only `params` is differentiated. Use `rest` and the keyword arguments for frozen weights,
    buffers and constants, which every lane gets whole. The step does not set any `.grad`, so pass
    its gradients to `set_grads` before you call an optimizer:

    >>> params = {"w": torch.tensor(2.0, requires_grad=True)}
    >>> optimizer = torch.optim.SGD(params.values(), lr=0.5)
    >>> step = fpar.grad_and_value(lambda params, x: (params["w"] * x).mean())
    >>> grads, loss = step(params, torch.arange(5.0))
    >>> fpar.set_grads(params, grads)
    >>> optimizer.step()
    >>> params["w"].item()
    1.0

    `grads` has the same structure and devices as `params`. If `params` is from `replicate`, every
    copy gets the whole gradient. If it is from `scatter` or `shard`, every piece gets its own part
    of the gradient. The results are detached, unless `create_graph` is set or the step is called
    inside a `torch.func` transform.

    On a `Mesh`, each gradient is summed along the axes that do not split its parameter. Lanes that
    hold the same rows must return the same loss.

    Args:
        fn: The loss function. Each lane calls it as `fn(params, shard, *rest, **kwargs)`, where
            `shard` is the lane's part of `inputs`. It returns the loss of those rows as a scalar.
        devices: A list of devices, or a `Mesh`. The default is the devices of any `Shards` among
            the arguments, or else those of the distributed job, or else every accelerator, or
            else at most four CPU lanes. `data_parallel` lists the cases that get more CPU lanes.
        has_aux: Whether `fn` returns `(loss, aux)`, where `aux` holds other outputs such as
            metrics. The step then returns `(grads, (loss, aux))`.
        reduction: `"mean"` if the loss is a mean over the rows, or `"sum"` if it is a sum. This
            decides whether the lanes' losses and gradients are averaged or added.
        in_dims: How to split `inputs`. An int splits a tensor along that dimension, `None` gives
            every lane all of it, and `"items"` splits a list that has one item for each row. On a
            mesh, `Dims` gives a rule for each axis. Pass one rule for the whole batch, or a
            container with a rule for each part, such as `{"mask": None}`.
        aux_dims: How to join the lanes' `aux`. An int concatenates along that dimension, and
            `"mean"` or `"sum"` combines a metric. It accepts the same rules as `out_dims` in
            `data_parallel`.
        sizes: The number of rows for each lane, or a function that computes that list from the
            total number of rows. By default the rows are split as evenly as possible.
        weight: A function that takes a shard and returns its weight in a mean. The default weight
            is the number of rows. Pass it when the loss is a mean over something else, such as
            unmasked tokens.
        micro_batch: If given, each lane processes at most this many rows at a time and accumulates
            the gradients, which saves memory. `fn` then cannot use a collective over an axis that
            splits the rows.
        create_graph: Whether to keep the results differentiable, as for a second derivative.
        materialize_grads: Whether a parameter that the loss does not use gets a gradient of zeros.
            Otherwise it gets `None`, and an optimizer skips it.
        streams: One `torch.Stream` for each lane to run on. By default fpar chooses the streams.
        compile: Whether to compile forward and backward with torch's compiler. On the CPU,
            compiled code does not hold the GIL. The first calls are slow. Whatever cannot be
            compiled runs eagerly.
    """
    check_function(fn, CALLER)
    check_weight(weight, CALLER)
    check_compile(compile, CALLER)
    if reduction not in ("mean", "sum"):
        raise ValueError(f'{CALLER}: reduction is {reduction!r:.60}. Use "mean" or "sum".')
    if micro_batch is not None:
        _check_micro_batch(micro_batch, aux_dims if has_aux else 0)
    step = Step(
        fn,
        None if devices is None else resolve_mesh(devices, CALLER),
        bool(has_aux),
        reduction,
        check_dims(in_dims, CALLER, "in_dims", IN_RULES),
        Rules(check_dims(aux_dims, CALLER, "aux_dims", OUT_RULES), stack_scalars=False),
        sizes,
        weight,
        micro_batch,
        bool(materialize_grads),
        streams,
        compile,
    )

    @eager
    def grads_and_loss(params: Any, inputs: Any, *rest: Any, **kwargs: Any) -> tuple[Any, Any]:
        if torch.is_inference_mode_enabled():  # As under no_grad, the gradients are still real.
            with torch.inference_mode(False), torch.no_grad():
                return grads_and_loss(params, inputs, *rest, **kwargs)
        detached, enabled = not (create_graph or transforms.depth()), torch.is_grad_enabled()
        try:
            set_grad_mode(enabled and not detached)
            with span("call", CALLER):
                return step.run(params, inputs, rest, kwargs, detached)
        finally:
            set_grad_mode(enabled)

    return named_after(fn, grads_and_loss)


def _check_micro_batch(micro_batch: Any, aux_dims: Any) -> None:
    if not is_integer(micro_batch) or micro_batch < 1:
        error = ValueError if is_integer(micro_batch) else TypeError
        raise error(f"{CALLER}: micro_batch is {micro_batch!r:.60}. Use a positive int, or None.")
    for rule in flatten(aux_dims, CALLER, "aux_dims")[0]:
        for word in {"stack", "keep"}.intersection(by_axis(rule).values()):
            raise ValueError(
                f'{CALLER}: aux_dims has "{word}", which is one value for each lane, but with '
                "micro_batch a lane has several. Use an int or a reduction."
            )
