"""One training step on CPU lanes, with ordinary and with odd batches."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad_and_value

import fpar
from tests.helpers import CPUS, Batch, Tagged, randn, same

LARGE = 40_000  # Two columns of this many are a large leaf.
SIZES = [3, 2, 2]


@pytest.mark.parametrize("width", [3, LARGE])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_default_sizes_give_the_same_bits_as_those_sizes_written_out(threads, reduction, width):
    def loss(params, batch, shift):
        y = F.dropout(batch.x @ params["layer"][0] + params["layer"][1]) + shift
        y = y - fpar.pmean(y.mean(), weight=len(y))
        aux = {"y": y, "row": torch.arange(len(y)) + fpar.row_offset()}
        return getattr((y - batch.y).square(), reduction)(), aux

    params = {"layer": [randn(width, 2), randn(2)], "unused": randn(4)}
    args = params, Batch(randn(7, width), randn(7, 2)), randn(2)
    results = []
    for sizes in None, SIZES:
        torch.manual_seed(0)
        options = {"devices": CPUS, "has_aux": True, "reduction": reduction, "sizes": sizes}
        results.append(fpar.grad_and_value(loss, **options)(*args))
    same(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    "batch",
    [
        lambda x: (x[:2], x[:2]),
        lambda x: (x, x),
        lambda x: (x, torch.tensor(2.0, dtype=x.dtype)),
        lambda x: (x.as_subclass(Tagged), x + 1),
        lambda x: (x.to_sparse(), x + 1),
    ],
    ids=["idle lane", "twice", "constant", "subclass", "sparse"],
)
def test_odd_batches_get_the_one_device_gradient(batch):
    loss = lambda w, batch: (batch[0].to_dense() * batch[1] @ w).sin().mean()
    w, batch = randn(3), batch(randn(7, 3))
    same(fpar.grad_and_value(loss, devices=CPUS)(w, batch), grad_and_value(loss)(w, batch))


def test_a_step_refuses_a_write_to_its_params_and_keeps_the_buffers():
    norm = nn.BatchNorm1d(3).double()

    def loss(params, x):
        params["bias"].detach().add_(1)
        return functional_call(norm, {"weight": params["weight"]}, x).mean()

    with pytest.raises(RuntimeError, match=r"fn modified params\['bias'\] in place"):
        fpar.grad_and_value(loss, devices=CPUS)(dict(norm.named_parameters()), randn(7, 3))
    assert norm.num_batches_tracked == 0


@pytest.mark.parametrize("sizes", [None, [7]])
def test_a_step_leaves_no_cast_behind_in_a_disabled_autocast(sizes):
    seen = []

    def loss(w, x):
        with torch.autocast("cpu"):
            y = x @ w
        seen.append(weakref.ref(w))
        return y.float().mean()

    with torch.autocast("cpu", enabled=False):
        # One lane, since any other thread would clear the cache as it left its own autocast.
        step = fpar.grad_and_value(loss, devices=["cpu"], sizes=sizes)
        step(torch.randn(3, 2), torch.randn(7, 3))
        assert [ref() for ref in seen] == [None]
