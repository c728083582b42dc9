"""A small Module, and its comparison with torch's own `functional_call`."""

import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import fpar
from tests.helpers import CPUS


def other_weights(model):
    return {k: (torch.randn_like(v) / 2).requires_grad_() for k, v in model.named_parameters()}


def in_lanes(model, params, x, **options):
    return fpar.data_parallel(lambda p, x: functional_call(model, p, x, **options), params, x, CPUS)


def assert_matches_torch(model, params=None, x=None, **options):
    params = other_weights(model) if params is None else params
    x = torch.randn(7, 4) if x is None else x
    own = dict(model.named_parameters())
    got = in_lanes(model, params, x, **options)
    assert all(own[name] is p for name, p in model.named_parameters())
    want = functional_call(model, params, x, **options)
    assert_close(got, want)
    leaves = [p for p in params.values() if p is not None and p.requires_grad]
    grads = [torch.autograd.grad(y.square().sum(), leaves, allow_unused=True) for y in (got, want)]
    assert_close(*grads, rtol=1e-4, atol=1e-4)


class Net(nn.Module):
    """Two layers, and whatever `run(self, x)` does with them."""

    def __init__(self, run=lambda self, x: self.b(self.a(x).tanh())):
        super().__init__()
        self.a, self.b, self.run = nn.Linear(4, 4), nn.Linear(4, 4), run

    def forward(self, x):
        return self.run(self, x)
