"""A large leaf is split as a small one is, whichever thread copies it."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad_and_value

import fpar
from tests.helpers import CPUS, Batch, randn, same

LARGE = 40_000  # Two columns of this many are a large leaf.
SIZES = [3, 2, 2]


def test_a_buffer_with_a_row_for_each_sample_is_updated():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("state", randn(7, LARGE))

        def forward(self, x):
            self.state.add_(x)
            return self.state * 2

    def loss(w, batch):
        return (functional_call(model, {"state": batch.y}, batch.x) @ w).mean()

    model, w, batch = Recurrent(), randn(LARGE), Batch(randn(7, LARGE), randn(7, LARGE))
    ours = copy.deepcopy(batch)
    grads, value = fpar.grad_and_value(loss, devices=CPUS)(w, ours)
    expected = loss(w.requires_grad_(), batch)
    same((grads, value, ours), (*torch.autograd.grad(expected, w), expected, batch))


@pytest.mark.parametrize("weighed", [False, True])
@pytest.mark.parametrize("form", ["rows", "columns", "channels last", "expanded", "conjugate"])
def test_a_large_shard_is_the_lanes_own_copy(threads, form, weighed):
    x = {
        "rows": lambda: randn(7, LARGE),
        "columns": lambda: randn(LARGE, 7).T,
        "channels last": lambda: randn(7, 4, 100, 100).to(memory_format=torch.channels_last),
        "expanded": lambda: randn(LARGE).expand(7, -1),
        "conjugate": lambda: torch.complex(randn(7, LARGE), randn(7, LARGE)).conj(),
    }[form]()
    before, sums = x.clone(), []
    weight = (lambda shard: sums.append(shard.sum()) or 1) if weighed else None
    doubled = fpar.spmd(lambda x: x.mul_(2), devices=CPUS, out_dims="keep", weight=weight)(x)
    same((x, fpar.gather(doubled)), (before, 2 * before))
    assert [s.stride() for s in doubled] == [p.clone().stride() for p in x.split(SIZES)]
    same(sums, [piece.sum() for piece in x.split(SIZES)] if weighed else [])


@dataclasses.dataclass
class Masked:
    x: torch.Tensor

    def __post_init__(self):
        self.mask = self.x > 0


torch.export.register_dataclass(Masked, serialized_type_name="tests.Masked")


def test_a_container_may_read_its_shard_as_it_is_built():
    loss = lambda w, batch: (batch.x * batch.mask @ w).mean()
    w, batch = randn(LARGE), Masked(randn(7, LARGE))
    same(fpar.grad_and_value(loss, devices=CPUS)(w, batch), grad_and_value(loss)(w, batch))
    same(fpar.data_parallel(loss, w, batch, CPUS, out_dims="mean"), loss(w, batch))
