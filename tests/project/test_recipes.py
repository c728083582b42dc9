"""The code on the page of recipes, which checks itself, and then on other lanes and sizes."""

from types import SimpleNamespace

import pytest
import torch

import fpar
from tests.helpers import randn, same
from tests.pages import ROOT, run_page


@pytest.fixture(scope="module")
def page():
    torch.manual_seed(0)
    return SimpleNamespace(**run_page(ROOT / "docs/recipes.md"))


@pytest.fixture(params=[1, 2, 5])
def devices(request):
    return fpar.devices("cpu", request.param)


@pytest.mark.parametrize("rows", [3, 13])
def test_contrastive_loss_equals_one_device(page, devices, rows):
    params, batch = {"image": randn(6, 4), "text": randn(5, 4)}, (randn(rows, 6), randn(rows, 5))
    actual = fpar.grad_and_value(page.contrastive_loss, devices=devices)(params, batch)
    same(actual, torch.func.grad_and_value(page.on_one_device)(params, *batch))


def test_sharded_adam_resumes_on_any_number_of_lanes(page, devices):
    halfway = page.train(page.state, page.batches[:2], fpar.devices("cpu", 7))
    resumed = page.train(halfway, page.batches[2:], devices)
    same(resumed["params"], page.expected)
    for name, parameter in page.expected.items():
        whole = page.optimizer.state[parameter]
        same(resumed["moments"]["m"][name], whole["exp_avg"].flatten())
        same(resumed["moments"]["v"][name], whole["exp_avg_sq"].flatten())


def test_each_lane_holds_its_share_of_adams_state_and_no_more(page, devices, monkeypatch):
    held, adam_step = [], page.adam_step
    size = lambda tree: sum(t.untyped_storage().nbytes() for t in fpar.tree_leaves(tree))

    def measured(params, moments, *rest):
        result = adam_step(params, moments, *rest)
        held.extend([size(moments), size(result[1])])
        return result

    monkeypatch.setitem(page.train.__globals__, "adam_step", measured)
    params = {"w": randn(8, 10), "b": randn(10)}
    moments = {key: fpar.tree_map(lambda p: p.new_zeros(p.numel()), params) for key in "mv"}
    batches = [(randn(6, 8), randn(6, 10))] * 3
    page.train({"params": params, "moments": moments, "t": 0}, batches, devices)
    assert held == [size(moments) / len(devices)] * (6 * len(devices))


def test_tensor_parallel_mlp_equals_the_plain_one(page, devices):
    dims = page.hidden_dims
    mlp = fpar.spmd(page.mlp_shard, devices=devices, in_dims=(dims, None), out_dims=None)
    params, x = {"w1": randn(3, 7), "b1": randn(7), "w2": randn(7, 2), "b2": randn(2)}, randn(4, 3)
    derivatives = lambda f: torch.func.jacrev(f, (0, 1))(params, x)
    same(derivatives(mlp), derivatives(page.plain_mlp))
    resident = fpar.scatter(params, devices, dim=dims)
    same(mlp(resident, x), page.plain_mlp(params, x))
    grads = torch.func.grad(lambda shards: mlp(shards, x).sum())(resident)
    same(sum(lane["b2"] for lane in grads), torch.full((2,), 4.0).double())


def test_ring_attention_equals_plain_attention(page, devices):
    attention = fpar.spmd(page.ring_attention, devices=devices, in_dims=-2, out_dims=-2)
    qkv = [randn(2, 3, 10, 4).mul(5).requires_grad_() for _ in range(3)]
    actual, expected = attention(*qkv), page.plain_attention(*qkv)
    same(actual, expected)
    same(*[torch.autograd.grad(y.sin().sum(), qkv) for y in (actual, expected)])
