"""`grad_and_value`: the gradient of the whole batch, with backward running inside the lanes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from fpar._devices.discovery import Devices, Streams
from fpar._lanes.compiled import check_compile
from fpar._lanes.default_lanes import on_default_lanes
from fpar._maps import IN_WORDS, OUT_WORDS, check_function, named_after
from fpar._mesh import resolve_mesh
from fpar._partition.join import Rules
from fpar._partition.options import check_dims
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
    """A function from `(params, inputs, *rest)` to `(grads, loss)` for the whole batch.

    >>> step = fpar.grad_and_value(lambda w, x: (w * x).mean())
    >>> grad, loss = step(torch.tensor(2.0), torch.arange(5.0))
    >>> grad.item(), loss.item()
    (2.0, 4.0)

    Gradients sit where `params` do, and have their layout: each replica from `replicate` gets the
    whole gradient, and each piece from `scatter` gets its own piece of it.
    Results are detached, unless `create_graph` is set or a `torch.func` transform is active.

    On a `Mesh`, each gradient is summed along the axes that do not split its parameter. Lanes that
    hold the same rows must return the same loss.

    Args:
        fn: Called as `fn(params, shard, *rest, **kwargs)`, and returns the loss of its rows. `rest`
            and keywords are for frozen weights, buffers and constants: every lane gets all of them,
            and they are never differentiated.
        devices: As in `data_parallel`. By default those of any `Shards`, or else every accelerator,
            or else at most four CPU lanes.
        has_aux: `fn` returns `(loss, aux)`, and the result is `(grads, (loss, aux))`.
        reduction: Whether the loss is a `"mean"` or a `"sum"` over rows.
        in_dims: As `dim` in `scatter`.
        aux_dims: As `out_dims` in `data_parallel`, for `aux`.
        sizes: As in `scatter`.
        weight: A function from a shard to its weight in a mean, such as its count of tokens.
        micro_batch: Work through each shard in pieces of at most this many rows, to save memory.
            Collectives over an axis that splits the rows cannot be used then.
        create_graph: Keep the results differentiable.
        materialize_grads: Give zeros for leaves that the loss does not use, rather than `None`.
        streams: A stream for each lane to run on.
        compile: Run forward and backward as compiled code, which on the CPU does not hold the GIL.
            The first calls are slow. Whatever cannot be compiled runs eagerly.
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
        check_dims(in_dims, CALLER, "in_dims", IN_WORDS),
        Rules(check_dims(aux_dims, CALLER, "aux_dims", OUT_WORDS), stack_scalars=False),
        sizes,
        weight,
        micro_batch,
        bool(materialize_grads),
        streams,
        compile,
    )
    has_default_lanes = devices is None and sizes is None and streams is None
    out_dims = step.aux_rules.dims if has_aux else step.aux_rules.dims._replace(value=0)

    @eager
    def grads_and_loss(params: Any, inputs: Any, *rest: Any, **kwargs: Any) -> tuple[Any, Any]:
        if torch.is_inference_mode_enabled():  # As under no_grad, the gradients are still real.
            with torch.inference_mode(False), torch.no_grad():
                return grads_and_loss(params, inputs, *rest, **kwargs)
        detached, enabled = not (create_graph or transforms.depth()), torch.is_grad_enabled()
        try:
            set_grad_mode(enabled and not detached)
            with span("call", CALLER):
                if not has_default_lanes:
                    return step.run(params, inputs, rest, kwargs, detached)
                run = functools.partial(step.run, params, inputs, rest, kwargs, detached)
                return on_default_lanes(run, fn, step.in_dims, out_dims)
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
