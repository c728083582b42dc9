"""Derivatives through a map have the values, dtypes and layouts of the unsplit call's."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import fpar
from tests.helpers import CPUS, randn, same


def test_heads_get_gradients_only_from_the_lanes_that_use_them():
    params = {name: randn(requires_grad=True) for name in ("all", "one", "none")}
    fn = lambda p, x: x * p["all"] * (p["one"] if fpar.axis_index() == 1 else 1)
    x = randn(7)
    fpar.data_parallel(fn, params, x, CPUS).sum().backward()
    assert params["none"].grad is None
    same(params["one"].grad, x[3:5].sum() * params["all"])


def _facts(tensor):
    return tensor.dtype, tensor.layout, tensor.is_sparse or tensor.stride()


@pytest.mark.parametrize("inside", [False, True], ids=["backward", "grad_and_value"])
def test_dtype_and_layout_survive_in_gradients(inside):
    params = {
        "complex": torch.randn(2, dtype=torch.cfloat),
        "table": torch.randn(9, 2),
        "kernel": torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
        "half": torch.randn(2).half(),
    }
    params = fpar.tree_map(torch.Tensor.requires_grad_, params)
    images = torch.randn(7, 3, 2, 2).to(memory_format=torch.channels_last)
    inputs = {"images": images, "ids": torch.randint(9, (7,)), "coo": torch.eye(2).to_sparse()}

    def loss(p, batch):
        assert batch["coo"].is_sparse
        assert batch["images"].is_contiguous(memory_format=torch.channels_last)
        x = F.conv2d(batch["images"], p["kernel"]).flatten(1)
        x = x + F.embedding(batch["ids"], p["table"], sparse=True) + p["half"]
        return ((batch["coo"] @ x.T).T * p["complex"]).abs().mean()

    want = torch.autograd.grad(loss(params, inputs), list(params.values()))
    options = {"devices": CPUS, "in_dims": {"coo": None}}
    if inside:
        got = fpar.grad_and_value(loss, **options)(params, inputs)[0].values()
    else:
        value = fpar.data_parallel(loss, params, inputs, out_dims="mean", **options)
        got = torch.autograd.grad(value, list(params.values()))
    assert list(map(_facts, got)) == list(map(_facts, want))
    assert_close([g.to_dense() for g in got], [g.to_dense() for g in want], rtol=2e-3, atol=2e-3)


def test_per_sample_gradients_equal_a_loop():
    w, x, loss = randn(3), randn(7, 3), lambda w, x: (x @ w).sin()
    want = torch.stack([grad(loss)(w, row) for row in x])
    same(fpar.data_parallel(vmap(grad(loss), (None, 0)), w, x, CPUS), want)
    one = lambda w, row: fpar.data_parallel(loss, w, row[None], CPUS)[0]
    same(vmap(grad(one), (None, 0))(w, x), want)


def test_hessian_vector_product_equals_one_device():
    w, v, x, loss = randn(3), randn(3), randn(7, 3), lambda w, x: (x @ w).sin().mean()
    split = lambda w: fpar.data_parallel(loss, w, x, CPUS, out_dims="mean")
    same(jvp(grad(split), (w,), (v,)), jvp(grad(lambda w: loss(w, x)), (w,), (v,)))
