"""A training step of an MLP whose hidden units are split over the processes.

Each block is two linear layers. The first is split by its outputs and the second by its inputs.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fpar
from benchmarks.workers import CORES, Run
from benchmarks.workloads import LEARNING_RATE, Params

# The number of blocks, their width and the number of rows. A block has four times as many hidden
# units as its width.
SHAPES = {"small-block": (1, 256, 64), "large-block": (1, 1024, 256), "four-blocks": (4, 512, 256)}


def load(name: str) -> tuple[nn.Sequential, Tensor, Tensor]:
    blocks, width, rows = SHAPES[name]
    torch.manual_seed(0)
    block = lambda: nn.Sequential(
        nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
    )
    model = nn.Sequential(*[block() for _ in range(blocks)])
    return model, torch.randn(rows, width), torch.randn(rows, width)


def torch_styles(name: str) -> Run:
    model, x, y = load(name)
    plan = {"*.0": ColwiseParallel(), "*.2": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (CORES,)), plan)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)

    def step() -> None:
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()

    def answer() -> list[Tensor]:
        F.mse_loss(model(x), y).backward()
        return [p.grad.full_tensor() for p in model.parameters()]

    return Run(step, answer)


def mesh(name: str) -> Run:
    model, x, y = load(name)
    devices = fpar.Mesh(fpar.distributed.init(), data=1, model=CORES)
    split = {"0.weight": 0, "0.bias": 0, "2.weight": 1, "2.bias": None}
    whole = {key: p.detach() for key, p in model.named_parameters()}
    dims = {key: fpar.Dims(model=split[key.partition(".")[2]]) for key in whole}
    params, blocks = fpar.scatter(whole, devices, dim=dims), len(model)
    optimizer = torch.optim.SGD(own := fpar.tree_leaves(params), LEARNING_RATE)

    def loss(p: Params, batch: tuple[Tensor, Tensor]) -> Tensor:
        h = batch[0]
        for i in range(blocks):
            h = F.gelu(F.linear(h, p[f"{i}.0.weight"], p[f"{i}.0.bias"]))
            h = fpar.psum(F.linear(h, p[f"{i}.2.weight"]), "model") + p[f"{i}.2.bias"]
        return F.mse_loss(h, batch[1])

    gradient = fpar.grad_and_value(loss)

    def step() -> None:
        optimizer.zero_grad()
        for p, grad in zip(own, gradient(params, (x, y))[0][dist.get_rank()].values()):
            p.grad = grad
        optimizer.step()

    return Run(step, lambda: fpar.gather(gradient(params, (x, y))[0]).values())
