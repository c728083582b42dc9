"""Calls other than a training step: overhead, per-sample gradients, inference and scaling."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap

import fpar
from benchmarks.workers import CORES, Run
from benchmarks.workloads import Batch, Params, Workload, load, mlp


def overhead(name: str) -> Run:
    """An empty call, or one `psum`, on data that stays in its lanes."""
    shards = fpar.scatter(torch.arange(CORES * 4.0), fpar.devices("cpu", CORES))
    fn = fpar.spmd(fpar.psum if name == "psum" else lambda x: x, out_dims="keep")
    return Run(lambda: fn(shards), lambda: fn(shards))


def empty_data_parallel(_: str) -> Run:
    """An empty call that also splits a plain tensor, and joins it again."""
    x, devices = torch.arange(CORES * 4.0), fpar.devices("cpu", CORES)
    return Run(lambda: fpar.data_parallel(lambda _, x: x, None, x, devices))


def per_sample(work: Workload) -> Callable[[Params, Batch], Params]:
    def loss(params: Params, row: Batch) -> Tensor:
        return work.functional_loss(params, tuple(x[None] for x in row))

    return vmap(grad(loss), in_dims=(None, 0))


def per_sample_plain(name: str) -> Run:
    work = load(name)
    fn, params = per_sample(work), work.detached
    step = lambda: fn(params, work.batch).values()
    return Run(step, step)


def per_sample_limit(name: str) -> Run:
    work = load(name)
    fn, params, share = per_sample(work), work.detached, work.share(0, CORES)
    return Run(lambda: fn(params, share))


def per_sample_lanes(name: str, compile: bool = False) -> Run:
    work = load(name)
    fn, params, devices = per_sample(work), work.detached, fpar.devices("cpu", CORES)
    step = lambda: fpar.data_parallel(fn, params, work.batch, devices, compile=compile).values()
    return Run(step, step)


def inference(work: Workload, forward: Callable[[], Tensor]) -> Run:
    work.model.eval()
    step = torch.inference_mode()(forward)
    return Run(step, lambda: [step()])


def inference_plain(name: str) -> Run:
    work = load(name)
    return inference(work, lambda: work.model(work.batch[0]))


def inference_limit(name: str) -> Run:
    torch.set_num_threads(1)
    work = load(name)
    x = work.share(0, CORES)[0]
    return Run(inference(work, lambda: work.model(x)).step)


def inference_lanes(name: str, compile: bool = False) -> Run:
    work = load(name)
    params, devices = work.params, fpar.devices("cpu", CORES)
    fn = lambda params, x: functional_call(work.model, params, x)
    forward = lambda: fpar.data_parallel(fn, params, work.batch[0], devices, compile=compile)
    return inference(work, forward)


def many_leaves(count: int) -> Callable[[], object]:
    params = {f"leaf{index}": torch.randn(4096) for index in range(count)}
    x = torch.randn(8)

    def loss(params: Params, x: Tensor) -> Tensor:
        return torch.stack([p.dot(p) for p in params.values()]).mean() * x.mean()

    step = fpar.grad_and_value(loss, devices=fpar.devices("cpu", 2))
    return lambda: step(params, x)


def many_rows(rows: int, lanes: int = 2) -> Callable[[], object]:
    work = mlp(rows, 512, 768, 10)
    params = work.detached
    step = fpar.grad_and_value(work.functional_loss, devices=fpar.devices("cpu", lanes))
    return lambda: step(params, work.batch)


def scaled(name: str, factor: int) -> Run:
    """A gradient with `factor` times 300 leaves, 1,000 rows or 2 lanes."""
    many_rows(8)()  # Loads the code, so that it does not count as the call's memory.
    if name == "leaves":
        return Run(many_leaves(300 * factor))
    return Run(many_rows(1000 * factor) if name == "rows" else many_rows(1000, 2 * factor))
