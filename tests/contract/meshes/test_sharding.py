"""`shard` on a mesh, alone and with tensor parallelism."""

import pytest
import torch

import fpar
from fpar import Dims
from tests.helpers import randn, same


def mlp(params, x, total=lambda x: fpar.psum(x, "model")):
    hidden = (x @ params["up"]).tanh()
    return (total(hidden @ params["down"]) * params["scale"]).square().mean()


def draw():
    return {"up": randn(5, 7), "down": randn(7, 5), "scale": randn(5)}


@pytest.mark.parametrize("rows", [5, 1])
@pytest.mark.parametrize("options", [{}, {"micro_batch": 2}], ids=str)
def test_sharding_with_tensor_parallelism(lanes, mesh, rows, options):
    params, x = draw(), randn(rows, 5)
    dims = {"up": Dims(model=1), "down": Dims(model=0), "scale": None}
    sharded = fpar.shard(fpar.scatter(lanes.put(params), mesh, dim=dims))
    same(fpar.gather(sharded), params)
    grads, value = fpar.grad_and_value(mlp, **options)(sharded, lanes.put(x))
    expected = torch.func.grad_and_value(mlp)(params, x, lambda x: x)
    same((fpar.gather(grads), value), expected)
    norm = torch.cat([grad.flatten() for grad in expected[0].values()]).norm()
    same(fpar.clip_by_global_norm(grads, 1.0)[1], norm)


@pytest.mark.parametrize("axis_name", ["data", "model"])
@pytest.mark.parametrize("dim", [0, Dims(data=0, model=0)], ids=str)
@pytest.mark.parametrize("rows", [11, 1])
def test_sharding_over_one_axis_and_copies_along_the_other(lanes, mesh, axis_name, dim, rows):
    params, x = draw(), randn(rows, 5)
    loss = lambda params, x: mlp(params, x, lambda x: x)
    sharded = fpar.shard(lanes.put(params), mesh, axis_name=axis_name)
    grads, value = fpar.grad_and_value(loss, in_dims=dim)(sharded, lanes.put(x))
    same((fpar.gather(grads), value), torch.func.grad_and_value(loss)(params, x))
    with torch.no_grad():
        product = fpar.data_parallel(
            lambda p, x: x @ p["up"], sharded, lanes.put(x), in_dims=dim, out_dims=dim
        )
    same(product, x @ params["up"])


def test_the_gradient_of_a_gradient(lanes, mesh):
    params, x = draw(), randn(5, 5)
    dims = {"up": Dims(model=1), "down": Dims(model=0), "scale": None}
    size = lambda grads: sum(grad.square().sum() for grad in grads.values())

    def penalty(params):
        sharded = fpar.shard(fpar.scatter(params, mesh, dim=dims))
        return size(fpar.gather(fpar.grad_and_value(mlp)(sharded, lanes.put(x))[0]))

    expected = torch.func.grad(lambda p: size(torch.func.grad(mlp)(p, x, lambda x: x)))(params)
    same(torch.func.grad(penalty)(lanes.put(params)), expected)


def test_bad_axes(lanes, mesh):
    w, errors = lanes.put(randn(5, 7)), (ValueError, RuntimeError)
    with pytest.raises(errors, match=r"is split along .*'data'.* already"):
        fpar.shard(fpar.scatter(w, mesh))
    two = fpar.shard(w, mesh), fpar.shard(w, mesh, axis_name="model")
    with torch.no_grad(), pytest.raises(errors, match="the same axis_name"):
        fpar.parallel_apply(torch.add, *two)
