"""`jax.pmap`, with one host device for each core."""

import os
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.workers import CORES, Run, Unavailable
from benchmarks.workloads import LEARNING_RATE, load


def import_jax() -> ModuleType:
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(CORES))
    try:
        import jax
    except ImportError as error:
        raise Unavailable("JAX is not installed") from error
    return jax


def training(name: str) -> Run:
    """An MLP's step, compiled whole, with parameters and batch already on their devices."""
    jax, work = import_jax(), load(name)

    def loss(params: list[Any], x: Any, y: Any) -> Any:
        for index in range(0, len(params), 2):
            x = jax.nn.gelu(x, approximate=False) if index else x
            x = x @ params[index].T + params[index + 1]
        return -jax.numpy.take_along_axis(jax.nn.log_softmax(x), y[:, None], 1).mean()

    def gradient(params: list[Any], x: Any, y: Any) -> list[Any]:
        return jax.lax.pmean(jax.grad(loss)(params, x, y), "lanes")

    def update(params: list[Any], x: Any, y: Any) -> list[Any]:
        return [p - LEARNING_RATE * g for p, g in zip(params, gradient(params, x, y))]

    place = jax.pmap(lambda tree: tree)
    params = place([np.stack([p.numpy()] * CORES) for p in work.detached.values()])
    batch = place([np.stack(np.split(x.numpy(), CORES)) for x in work.batch])
    compiled = jax.pmap(update, "lanes", donate_argnums=0)

    def step() -> None:
        params[:] = jax.block_until_ready(compiled(params, *batch))

    return Run(
        step, lambda: [np.asarray(g)[0] for g in jax.pmap(gradient, "lanes")(params, *batch)]
    )


def call(name: str) -> Run:
    jax = import_jax()
    fn = jax.pmap({"empty": lambda x: x, "psum": lambda x: jax.lax.psum(x, "lanes")}[name], "lanes")
    x = jax.pmap(lambda x: x)(np.arange(CORES * 4, dtype=np.float32).reshape(CORES, 4))
    return Run(lambda: fn(x).block_until_ready(), lambda: np.asarray(fn(x)))
