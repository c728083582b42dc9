import pytest
import torch
from torch.func import grad

import fpar
from fpar import Dims
from tests.helpers import OUTERMOST, randn, same

LANES = Dims(data=0, model=1)
# Each has its options, and what it gives each of the lanes of a slice, as list code.
CASES = {
    "psum": ({}, lambda xs: [sum(xs)] * len(xs)),
    "pmean": ({}, lambda xs: [sum(xs) / len(xs)] * len(xs)),
    "pmax": ({}, lambda xs: [torch.stack(xs).amax(0)] * len(xs)),
    "all_reduce": ({"op": "prod"}, lambda xs: [torch.stack(xs).prod(0)] * len(xs)),
    "all_gather": ({"tiled": True}, lambda xs: [torch.cat(xs)] * len(xs)),
    "psum_scatter": ({"tiled": True}, lambda xs: sum(xs).chunk(len(xs))),
    "all_to_all": (
        {"split_dim": 0, "concat_dim": 1, "tiled": True},
        lambda xs: [torch.cat(parts, 1) for parts in zip(*[x.chunk(len(xs)) for x in xs])],
    ),
    "ppermute": ({"perm": [(0, 1)]}, lambda xs: [xs[0] * (i == 1) for i in range(len(xs))]),
    "pbroadcast": ({"source": 1}, lambda xs: [xs[1]] * len(xs)),
}
SLICES = {
    "data": [[0, 3], [1, 4], [2, 5]],
    "model": [[0, 1, 2], [3, 4, 5]],
    ("data", "model"): [[0, 1, 2, 3, 4, 5]],
    ("model", "data"): [[0, 3, 1, 4, 2, 5]],
}


def by_definition(name, axes, x):
    xs, results = x.flatten(0, 1), {}
    for lanes in SLICES[axes]:
        results |= zip(lanes, CASES[name][1]([xs[lane] for lane in lanes]))
    return torch.stack([results[lane] for lane in range(6)]).unflatten(0, (2, 3))


def check_value_and_gradients(lanes, name, axes, mapped):
    """`mapped(f)` maps `f` over the first two dimensions, which are "data" and "model"."""
    collective = lambda x: getattr(fpar, name)(x, axes, **CASES[name][0])
    x = randn(2, 3, 6, 2)
    same(mapped(collective)(lanes.put(x)), by_definition(name, axes, x))
    expected = grad(lambda x: by_definition(name, axes, x).sin().sum())(x)
    same(grad(lambda x: mapped(collective)(x).sin().sum())(lanes.put(x)), expected)
    same(mapped(grad(lambda x: collective(x).sin().sum()))(lanes.put(x)), expected)


@pytest.mark.parametrize("axes", SLICES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_a_collective_acts_within_each_slice(lanes, mesh, name, axes):
    mapped = lambda f: fpar.pmap(f, devices=mesh, in_dims=LANES, out_dims=LANES)
    check_value_and_gradients(lanes, name, axes, mapped)


@pytest.mark.parametrize("axes", SLICES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_an_inner_map_may_name_the_axis_of_an_outer_one(lanes, name, axes):
    def mapped(f):
        inner = lambda x: fpar.pmap(f, "model", devices=[x.device] * 3)(x)
        return fpar.pmap(inner, "data", devices=lanes.devices[:2])

    check_value_and_gradients(lanes, name, axes, mapped)


def test_an_inner_map_may_name_an_outer_axis_for_numbers_and_uneven_shards(lanes, mesh):
    def innermost(x):
        total, count = fpar.psum((x.sum(), len(x)), ("model", "own", "data"))
        return x - total / count + 0 * fpar.axis_index("model")

    inner = lambda x: fpar.spmd(innermost, "own", devices=[x.device] * 2)(x)
    x, both = randn(17), Dims(data=0, model=0)
    same(fpar.spmd(inner, devices=mesh, in_dims=both, out_dims=both)(lanes.put(x)), x - x.mean())


@pytest.mark.parametrize("name", CASES)
def test_an_axis_of_size_one_changes_nothing(lanes, make_mesh, name):
    options = CASES[name][0] | {"ppermute": {"perm": [(0, 0)]}}.get(name, {})
    options |= {"source": 0} if name == "pbroadcast" else {}
    fn = lambda x: getattr(fpar, name)(x, "model", **options).sin()
    x, mapped = randn(7, 2), fpar.spmd(fn, devices=make_mesh(data=3, model=1))
    same(grad(lambda x: mapped(x).sum())(lanes.put(x)), x.cos())


def test_tiled_collectives_over_two_axes_use_the_blocks_of_scatter(lanes, mesh):
    def fn(piece):
        whole = fpar.all_gather(piece, ("data", "model"), tiled=True)
        return piece - fpar.psum_scatter(whole, ("data", "model"), tiled=True)

    x, both = randn(8), Dims(data=0, model=0)
    same(fpar.spmd(fn, devices=mesh, in_dims=both, out_dims=both)(lanes.put(x)), -5 * x)


def test_slices_may_make_different_numbers_of_calls(lanes, mesh):
    def fn(x):
        for _ in range(3 * fpar.axis_index("data")):
            x = fpar.psum(x, "model").sin()
        fpar.barrier("model")
        return fpar.psum(x, "data")

    def whole(x):
        late = x[1]
        for _ in range(3):
            late = late.sum().sin().expand(3)
        return (x[0] + late).expand(2, 3)

    x = randn(2, 3).requires_grad_()
    y = fpar.pmap(fn, devices=mesh, in_dims=LANES, out_dims=LANES)(lanes.put(x))
    same(y, whole(x))
    same(torch.autograd.grad(y.sum(), x), torch.autograd.grad(whole(x).sum(), x))


@pytest.mark.parametrize("outer", OUTERMOST)
def test_ppermute_carries_different_shapes(lanes, make_mesh, outer):
    def fn(w, x):
        own = [x @ w, w.sum(), x.flatten() * w[0, 0]][fpar.axis_index()]
        return fpar.ppermute(own, perm=[(0, 1), (1, 2), (2, 0)]).flatten().sin()

    whole = lambda w, x: torch.cat([x.flatten() * w[0, 0], (x @ w).flatten(), w.sum()[None]]).sin()
    split = fpar.spmd(fn, devices=make_mesh(i=3), in_dims=None, output_device=lanes.home)
    w, x = randn(2, 2), randn(3, 2)
    same(OUTERMOST[outer](split)(*lanes.put((w, x))), OUTERMOST[outer](whole)(w, x))


@pytest.mark.parametrize("outer", OUTERMOST)
def test_all_to_all_sends_a_different_count_to_each_lane(lanes, mesh, outer):
    counts = [[2, 0, 1], [0, 0, 2], [1, 0, 1]]

    def fn(w, x):
        sizes = counts[fpar.axis_index("model")]
        return fpar.all_to_all(x @ w, "model", split_dim=0, concat_dim=0, sizes=sizes).sin()

    both = Dims(data=0, model=0)
    options = {"in_dims": (None, both), "out_dims": both, "output_device": lanes.home}
    order = [7 * d + row for d in range(2) for row in (0, 1, 5, 2, 3, 4, 6)]
    w, x = randn(2, 2), randn(14, 2)
    actual = OUTERMOST[outer](fpar.spmd(fn, devices=mesh, **options))(*lanes.put((w, x)))
    same(actual, OUTERMOST[outer](lambda w, x: (x @ w)[order].sin())(w, x))
