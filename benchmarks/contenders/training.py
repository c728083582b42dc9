"""Ways to take a training step: the gradient of the batch's mean loss, then SGD."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import fpar
from benchmarks.workers import CORES, Run
from benchmarks.workloads import LEARNING_RATE, Params, Workload, load


def training(work: Workload, backward: Callable[[], object], *, optimize: bool = True) -> Run:
    """A step around `backward`, which fills in each parameter's `.grad`."""
    optimizer = torch.optim.SGD(work.model.parameters(), LEARNING_RATE)

    def step() -> None:
        optimizer.zero_grad()
        backward()
        if optimize:
            optimizer.step()

    def answer() -> list[Tensor | None]:
        work.model.eval()  # Turns dropout off.
        backward()
        work.model.train()
        return [p.grad for p in work.model.parameters()]

    return Run(step, answer)


def functional_training(
    work: Workload, gradient: Callable[[Params], Params], *, optimize: bool = True
) -> Run:
    params, detached = work.params, work.detached

    def backward() -> None:
        for name, grad in gradient(detached).items():
            params[name].grad = grad

    return training(work, backward, optimize=optimize)


def plain(name: str) -> Run:
    work = load(name)
    return training(work, lambda: work.loss(work.model, work.batch).backward())


def torch_compile(name: str, *, tuned: bool = False) -> Run:
    """The unsplit step under `torch.compile`. `tuned` gives it fpar's options and dropout."""
    from fpar._torch.compiler.inductor import generate

    work = load(name)
    loss = lambda batch: work.loss(work.model, batch)
    compiled = torch.compile(loss, backend=generate if tuned else "inductor")
    return training(work, lambda: compiled(work.batch).backward())


def torch_func(name: str) -> Run:
    work = load(name)
    gradient = torch.func.grad(work.functional_loss)
    return functional_training(work, lambda params: gradient(params, work.batch))


def ddp(name: str) -> Run:
    work = load(name)
    model = DistributedDataParallel(work.model, gradient_as_bucket_view=True)
    share = work.share(dist.get_rank(), CORES)
    return training(work, lambda: work.loss(model, share).backward())


def lanes(work: Workload, *, optimize: bool = True, **options: Any) -> Run:
    step = fpar.grad_and_value(work.functional_loss, devices=fpar.devices("cpu", CORES), **options)
    return functional_training(work, lambda params: step(params, work.batch)[0], optimize=optimize)


def grad_and_value(name: str, **options: Any) -> Run:
    return lanes(load(name), **options)


def after_plain(name: str) -> Run:
    """`grad_and_value` in a process that has run plain steps, as when both are timed in one.

    Their larger tensors have made glibc raise its thresholds by itself.
    """
    step = plain(name).step
    for _ in range(3):
        step()
    return grad_and_value(name)


def gradient_only(name: str, **options: Any) -> Run:
    """`grad_and_value` without the optimizer, to set against `limit`."""
    return lanes(load(name), optimize=False, **options)


def resident_gradient(name: str) -> Run:
    """`gradient_only` on parameters that stay in the lanes, each of which gets the gradient."""
    work = load(name)
    replicas = fpar.replicate(work.detached, fpar.devices("cpu", CORES))
    step = fpar.grad_and_value(work.functional_loss)
    return functional_training(work, lambda _: step(replicas, work.batch)[0][0], optimize=False)


def micro_batches(name: str) -> Run:
    """`grad_and_value` with each lane's share in two pieces."""
    work = load(name)
    return lanes(work, micro_batch=max(1, len(work.batch[0]) // (2 * CORES)))


def data_parallel(name: str) -> Run:
    work = load(name)
    params, devices = work.params, fpar.devices("cpu", CORES)

    def backward() -> None:
        loss = fpar.data_parallel(
            work.functional_loss, params, work.batch, devices, out_dims="mean"
        )
        loss.backward()

    return training(work, backward)


def processes(name: str) -> Run:
    """`grad_and_value` on Gloo. As under DDP, each process holds only its own rows."""
    work = load(name)
    step = fpar.grad_and_value(work.functional_loss, devices=fpar.distributed.init())
    share = work.share(dist.get_rank(), CORES)
    return functional_training(work, lambda params: step(params, fpar.distributed.local(share))[0])
