import copy

import pytest
import torch
from torch import nn

import fpar
from fpar import Dims
from tests.helpers import OUTERMOST, TRANSFORMS, randn, same

EACH = Dims(data="stack", model="stack")


@pytest.mark.parametrize("inner", ["none", "grad", "jvp", "vmap"])
@pytest.mark.parametrize("outer", OUTERMOST)
def test_transforms_outside_and_inside_a_map(lanes, mesh, outer, inner):
    """The model axis splits the product's inner dimension, and the transform inside is of `v`."""

    def whole(w, x, total=lambda y: y, copies=1):
        f = lambda v, x: total(x @ w * v).tanh()
        v = torch.tensor([0.5, 2.0], dtype=x.dtype, device=x.device)
        result = TRANSFORMS[inner](f)(v, x)
        # Inside, a gradient is that of the sum of the slice's outputs, by this lane's copy of v.
        return total(result) / copies if inner == "grad" else result.sum(-2)

    in_dims = Dims(model=0), Dims(data=0, model=1)
    lane = lambda w, x: whole(w, x, lambda y: fpar.psum(y, "model"), 3)
    options = {"in_dims": in_dims, "out_dims": "sum", "output_device": lanes.home}
    w, x = randn(4, 2), randn(5, 4)
    actual = OUTERMOST[outer](fpar.spmd(lane, devices=mesh, **options))(*lanes.put((w, x)))
    same(actual, OUTERMOST[outer](whole)(w, x))


@pytest.mark.parametrize("rows", [7, 1, 0])
def test_each_axis_joins_by_its_own_rule(lanes, mesh, rows):
    def fn(w, x):
        y = x @ w
        return {"blocks": y, "sum": y.sum(), "columns": y.sum(0), "rows": y.sum(1), "same": x * 2}

    out_dims = {
        "blocks": Dims(data=0, model=1),
        "sum": Dims(data="sum", model="sum"),
        "columns": Dims(data="sum", model=0),
        "rows": Dims(data=0, model="sum"),
    }
    w, x = randn(3, 5), randn(rows, 3)
    pieces = fpar.scatter(lanes.put(w), mesh, dim=Dims(model=1))
    same(fpar.data_parallel(fn, pieces, lanes.put(x), out_dims=out_dims), fn(w, x))


@pytest.mark.parametrize("in_dims", [Dims(data=0, model=0), Dims(data=0, model=1)], ids=str)
@pytest.mark.parametrize("shape", [(7, 5), (1, 2), (3, 1)])
def test_a_mean_weighs_each_lane_by_its_share_of_the_batch(lanes, mesh, in_dims, shape):
    x, options = randn(*shape), {"in_dims": in_dims, "out_dims": Dims(data="mean", model="mean")}
    same(fpar.data_parallel(lambda _, x: x.mean(), (), lanes.put(x), mesh, **options), x.mean())


def test_some_outputs_may_stay_in_their_lanes(lanes, mesh):
    x = randn(5, 4)
    fn = lambda x: {"kept": [x.sin()], "joined": x.cos()}
    dims = Dims(data=0, model=1)
    out = fpar.spmd(fn, devices=mesh, in_dims=dims, out_dims={"kept": "keep", "joined": dims})(
        lanes.put(x)
    )
    assert out["kept"].devices == mesh
    same(fpar.gather(out, dim=dims), {"kept": [x.sin()], "joined": x.cos()})


@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((2, 3, 4), Dims(data=0, model=1)),
        ((3, 4, 2), Dims(data=-1, model=0)),
        ((4, 6), Dims(data=1, model=1)),
        ((4, 3), Dims(model=1)),
        ((2, 4), 0),
    ],
    ids=str,
)
def test_pmap_removes_and_restores_each_mapped_dimension(lanes, mesh, shape, dims):
    def fn(x):
        assert x.shape == (4,)
        return x.sin()

    x = randn(*shape)
    same(fpar.pmap(fn, devices=mesh, in_dims=dims, out_dims=dims)(lanes.put(x)), x.sin())


def test_a_lane_knows_its_place(lanes, mesh):
    def place(x):
        names = "data", "model", ("data", "model"), ("model", "data")
        return [*map(fpar.axis_index, names), *map(fpar.axis_size, names), fpar.row_offset()]

    facts = fpar.spmd(lambda x: torch.tensor(place(x)), devices=mesh, out_dims=EACH)(randn(5))
    expected = [
        [[d, m, 3 * d + m, 2 * m + d, 2, 3, 6, 6, 3 * d] for m in range(3)] for d in range(2)
    ]
    assert facts.tolist() == expected


def test_an_idle_slice_is_skipped_unless_it_holds_pieces(lanes, mesh):
    sizes = lambda w, x: fpar.psum(fpar.psum(torch.ones((), device=x.device), "model"), "data")
    count = lambda w, **options: fpar.data_parallel(sizes, w, x, mesh, out_dims=None, **options)
    w, x = lanes.put((randn(4), randn(1)))
    assert count(w) == count(fpar.replicate(w, mesh)) == count(w, sizes=[0, 1]) == 3
    assert count(fpar.scatter(w, mesh, dim=Dims(model=0))) == 6


@pytest.mark.cpu_lanes
@pytest.mark.parametrize("in_dims", [0, Dims(data=0, model=0)], ids=str)
@pytest.mark.parametrize("context", [lambda _: fpar.sync_batch_norm(), fpar.whole_batch])
def test_batch_statistics_are_over_the_batch_axes(mesh, in_dims, context):
    norm, x = nn.BatchNorm1d(3).double(), randn(7, 3)
    reference = copy.deepcopy(norm)
    params, options = dict(norm.named_parameters()), {"in_dims": in_dims, "out_dims": in_dims}
    with context(norm):
        y = fpar.data_parallel(fpar.functional(norm), params, x, mesh, **options)
    same(y, reference(x))
    same(norm.state_dict(), reference.state_dict())


@pytest.mark.cpu_lanes
def test_the_checker_accepts_a_right_layer_and_explains_a_wrong_one(lanes, mesh):
    whole = {"w1": randn(3, 5), "w2": randn(5, 3), "b": randn(3)}
    params = fpar.scatter(whole, mesh, dim={"w1": Dims(model=1), "w2": Dims(model=0), "b": None})
    hidden = lambda p, x: (x @ p["w1"]).tanh() @ p["w2"]
    check, x = fpar.testing.assert_matches_one_device, randn(8, 3)
    check(lambda p, x: fpar.psum(hidden(p, x), "model") + p["b"], params, x)
    check(lambda p, x: fpar.psum(hidden(p, x), "model"), params, fpar.scatter(x, mesh))
    with pytest.raises(AssertionError, match="Likely cause: a missing or a surplus collective"):
        check(lambda p, x: fpar.psum(hidden(p, x) + p["b"], "model"), params, x)
    with pytest.raises(AssertionError, match=r"differs between .* along the axis 'model'"):
        check(hidden, params, x)


@pytest.mark.parametrize("in_dims", [Dims(model=1), Dims(data=0, model=1)], ids=str)
@pytest.mark.parametrize("shape", [(3, 7), (1, 2)])
def test_a_mean_along_another_axis_is_weighted_by_its_pieces(lanes, mesh, in_dims, shape):
    x, both = randn(*shape), Dims(data="mean", model="mean")
    same(
        fpar.spmd(torch.mean, devices=mesh, in_dims=in_dims, out_dims=both)(lanes.put(x)), x.mean()
    )
    pieces, rows = fpar.scatter(lanes.put(x), mesh, dim=Dims(model=1)), randn(5, len(x))
    mean = fpar.data_parallel(lambda w, x: (x @ w).mean(), pieces, lanes.put(rows), out_dims=both)
    same(mean, (rows @ x).mean())


def test_inputs_that_are_not_split_count_once(lanes, mesh):
    x = lanes.put(randn(7))
    same(fpar.data_parallel(lambda _, x: x, None, x, mesh, in_dims=None), x)
    same(fpar.data_parallel(lambda _, x: x, None, fpar.replicate(x, mesh)), x)


def test_lanes_whose_shards_have_no_layout_are_not_skipped(lanes, mesh):
    w, x = randn(2, 6), randn(1, 2)
    pieces = fpar.parallel_apply(torch.clone, fpar.scatter(lanes.put(w), mesh, dim=Dims(data=1)))
    fn = lambda w, x: x @ fpar.all_gather(w, "data", dim=1, tiled=True)
    same(fpar.data_parallel(fn, pieces, lanes.put(x)), x @ w)


@pytest.mark.cpu_lanes
def test_the_checker_sees_updates_to_the_pieces_of_a_buffer(mesh):
    norm = nn.BatchNorm1d(5, affine=False).double()
    state = {"running_mean": randn(5), "running_var": randn(5).abs(), "w": randn(2, 5)}
    pieces = fpar.scatter(state, mesh, dim=Dims(model=-1))

    def fn(p, x):
        with fpar.sync_batch_norm():
            return fpar.functional(norm)({k: p[k] for k in p if k != "w"}, x @ p["w"])

    fpar.testing.assert_matches_one_device(fn, pieces, randn(8, 2), out_dims=Dims(data=0, model=1))
