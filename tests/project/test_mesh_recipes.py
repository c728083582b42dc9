"""The code on the page of mesh recipes, which checks itself, and then on other meshes and sizes."""

from types import SimpleNamespace

import pytest
import torch

import fpar
from fpar import Dims
from tests.helpers import randn, same
from tests.pages import ROOT, run_page

pytestmark = [
    pytest.mark.parametrize("rows", [1, 13]),
    pytest.mark.parametrize("shape", [(1, 4), (3, 2), (2, 1)], ids=str),
]


@pytest.fixture(scope="module")
def page():
    torch.manual_seed(0)
    return SimpleNamespace(**run_page(ROOT / "docs/mesh-recipes.md"))


def mesh_of(shape, name):
    return fpar.Mesh(fpar.devices("cpu", shape[0] * shape[1]), data=shape[0], **{name: -1})


def assert_equals_one_device(result, loss, weights, batch):
    same((fpar.gather(result[0]), result[1]), torch.func.grad_and_value(loss)(weights, batch))


def test_the_transformer_block(page, shape, rows):
    weights = {"qkv": randn(6, 3, 7, 2), "out": randn(7, 2, 6), "up": randn(6, 9)}
    weights |= {"down": randn(9, 6)} | {name: randn(6) for name in ("norm1", "norm2", "bias")}
    params = fpar.scatter(weights, mesh_of(shape, "model"), dim=page.block_dims)
    batch = randn(rows, 3, 6), randn(rows, 3, 6)
    result = fpar.grad_and_value(page.block_loss)(params, batch, page.over_model)
    assert_equals_one_device(result, page.block_loss, weights, batch)


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_pipeline(page, shape, rows, create_graph):
    params = fpar.scatter(page.layers, mesh_of(shape, "stage"), dim=Dims(stage="items"))
    batch = randn(rows, 4), randn(rows, 2)
    result = fpar.grad_and_value(page.pipeline_loss, create_graph=create_graph)(params, batch)
    assert_equals_one_device(result, page.layers_loss, page.layers, batch)


@pytest.mark.parametrize("bias", [0, 100], ids=["spread", "all choose one expert"])
def test_the_mixture_of_experts(page, shape, rows, bias):
    weights = {"router": randn(4, 5), "experts": randn(5, 4, 3)}
    weights["router"][:, 2] += bias
    params = fpar.scatter(weights, mesh_of(shape, "expert"), dim=page.expert_dims)
    batch = randn(rows, 4).abs(), randn(rows, 3)
    result = fpar.grad_and_value(page.mixture_loss, in_dims=Dims(data=0, expert=0))(params, batch)
    assert_equals_one_device(result, page.dense_loss, weights, batch)
