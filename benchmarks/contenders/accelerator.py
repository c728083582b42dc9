"""One lane on an accelerator, and feeding it from the host."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

import fpar
from benchmarks.contenders.training import functional_training, training
from benchmarks.workers import Run, Unavailable
from benchmarks.workloads import Workload, load

REPEATS = 16  # The batches are sized for CPUs, and would leave an accelerator idle.
BATCHES = 8


def accelerator() -> torch.device:
    if not torch.accelerator.is_available():
        raise Unavailable("torch sees no accelerator")
    # TF32 rounds too coarsely for the check that the contenders agree.
    torch.backends.cudnn.allow_tf32 = False
    return fpar.devices()[0]


def on_device(name: str, device: torch.device) -> Workload:
    work = load(name)
    work.model.to(device)
    work.batch = tuple(torch.cat([x] * REPEATS).to(device) for x in work.batch)
    return work


def synchronized(run: Run, steps: int = 1) -> Run:
    """Wait for the device after every `steps` steps. In between, the host can run ahead of it."""

    def step() -> None:
        for _ in range(steps):
            run.step()
        torch.accelerator.synchronize()

    return Run(step, run.answer)


def plain(name: str, steps: int = 1) -> Run:
    work = on_device(name, accelerator())
    return synchronized(training(work, lambda: work.loss(work.model, work.batch).backward()), steps)


def one_lane(name: str, steps: int = 1) -> Run:
    device = accelerator()
    work = on_device(name, device)
    step = fpar.grad_and_value(work.functional_loss, devices=[device])
    run = functional_training(work, lambda params: step(params, work.batch)[0])
    return synchronized(run, steps)


def epoch(name: str, feed: Callable[[list[Tensor], torch.device], Iterable[Tensor]]) -> Run:
    """A forward pass over batches that start in the host's pageable memory."""
    device = accelerator()
    work = on_device(name, device)
    work.model.eval()
    batches = [work.batch[0].cpu() + index for index in range(BATCHES)]
    step = torch.no_grad()(lambda: [work.model(x) for x in feed(batches, device)])
    return synchronized(Run(step, step))


def blocking(name: str) -> Run:
    return epoch(name, lambda batches, device: (x.to(device) for x in batches))


def prefetched(name: str) -> Run:
    return epoch(name, lambda batches, device: (s[0] for s in fpar.prefetch(batches, [device])))
