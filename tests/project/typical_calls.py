"""Make typical calls on one back end, and print as JSON the upward calls that they led to.

python -m tests.project.typical_calls threads|processes
"""

import json
import sys

import torch
from torch import nn
from torch.func import grad, vmap
from torch.utils.checkpoint import checkpoint

import fpar
from tests.project.upward_calls import UpwardCalls


class Model(nn.Module):
    """It has buffers, a weight that it writes to, a generator and a checkpoint."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.scale = nn.Parameter(torch.ones(()), requires_grad=False)
        self.generator = torch.Generator()

    def forward(self, x):
        self.scale.data.mul_(0.5)
        noise = torch.rand(x.shape, generator=self.generator)
        return checkpoint(torch.tanh, self.layers(x + noise), use_reentrant=False) * self.scale


def train(devices):
    model, x, caught = Model(), torch.randn(13, 3), {}
    model.layers[0].register_forward_hook(lambda layer, args, y: caught.update(y=y))
    params, forward = dict(model.layers.named_parameters("layers")), fpar.functional(model)
    loss = lambda params, x: forward(params, x).square().mean()
    step = fpar.grad_and_value(loss, devices=devices)
    for _ in range(2):
        step(params, x)
    step(fpar.replicate(params, devices), fpar.scatter(x, devices))
    fpar.grad_and_value(loss, devices=devices, micro_batch=5)(params, torch.randn(30, 3))
    fpar.data_parallel(loss, params, x, devices, out_dims="mean").backward()
    with fpar.sync_batch_norm():
        step(params, x)
    with fpar.whole_batch(model.layers[1]):
        step(params, x)
    with fpar.trace():
        step(params, x)


def communicate(devices):
    def fn(w, x):
        sums = fpar.psum({"y": (x * w).sum(), "rows": len(x)})
        fpar.barrier()
        return x * sums["y"] + fpar.all_gather(x, tiled=True).sum() + fpar.pmax(x.sum())

    w, x = torch.ones((), requires_grad=True), torch.randn(7)
    total = lambda w: fpar.data_parallel(fn, w, x, devices).sum()
    with fpar.trace():
        total(w).backward()
    vmap(grad(total))(torch.ones(2))
    for batch in fpar.prefetch([x], devices):
        fpar.gather(batch)
        fpar.reduce(fpar.parallel_apply(torch.sum, batch))
    fpar.data_parallel(torch.mul, w, x[:1], devices)


def watch(devices=None):
    torch.manual_seed(0)
    # With one thread, lanes run on Python's threads. OpenMP's would not get the profile function.
    torch.set_num_threads(1)
    with UpwardCalls("fpar") as calls:
        train(devices or fpar.devices())
        communicate(devices or fpar.devices())
    return [sorted(calls.declared), sorted(calls.undeclared), len(calls.threads)]


if __name__ == "__main__":
    if sys.argv[1] == "threads":
        print(json.dumps(watch(fpar.devices("cpu", 3))))
    else:
        print(json.dumps(fpar.distributed.launch(watch, processes=2)[0]))
