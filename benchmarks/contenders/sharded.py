"""A training step with AdamW, whose weights, gradients and state are split over the processes.

The contenders must agree on the first gradients, and on the loss after one update. The weights
themselves cannot be compared: AdamW turns the rounding error of a zero gradient into a whole step.
"""

from collections.abc import Callable, Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

import fpar
from benchmarks.workers import CORES, Run
from benchmarks.workloads import LEARNING_RATE, load

BLOCKS: dict[str, Callable[[nn.Module], Iterable[nn.Module]]] = {
    "transformer": lambda model: [m for m in model if isinstance(m, nn.TransformerEncoderLayer)],
    "distilgpt2": lambda model: model.transformer.h,
}


def fsdp2(name: str) -> Run:
    """`fully_shard` on each block and then on the root, as its documentation advises."""
    from torch.distributed.fsdp import fully_shard

    work, mesh = load(name), init_device_mesh("cpu", (CORES,))
    model, share = work.model, work.share(dist.get_rank(), CORES)
    for module in *BLOCKS[name](model), model:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)

    def step() -> Tensor:
        value = work.loss(model, share)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    def answer() -> Iterator[Tensor]:
        model.eval()  # Turns dropout off.
        work.loss(model, share).backward()
        # One whole tensor at a time, so that the check does not set the peak.
        yield from (p.grad.full_tensor() for p in model.parameters())
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := step())
        yield total / CORES
        model.train()

    return Run(step, answer)


def shard(name: str) -> Run:
    """`fpar.shard`. As under FSDP2, each process holds only its own rows."""
    work = load(name)
    model, share = work.model, work.share(dist.get_rank(), CORES)
    params = fpar.shard(dict(model.named_parameters()), fpar.distributed.init())
    for p in model.parameters():
        p.data = torch.empty(0)
    optimizer = torch.optim.AdamW(fpar.tree_leaves(params), LEARNING_RATE)
    gradient = fpar.grad_and_value(work.functional_loss)

    def step() -> Tensor:
        grads, value = gradient(params, fpar.distributed.local(share))
        fpar.set_grads(params, grads)
        optimizer.step()
        optimizer.zero_grad()
        return value

    def answer() -> Iterator[Tensor]:
        model.eval()
        grads, _ = gradient(params, fpar.distributed.local(share))
        # This holds the whole gradient, but AdamW has no state yet, so the steps peak higher.
        yield from fpar.gather(grads).values()
        fpar.set_grads(params, grads)
        del grads
        optimizer.step()
        optimizer.zero_grad()
        yield step()
        model.train()

    return Run(step, answer)
