"""The usual mistakes in tensor parallelism are explained, and correct programs get no warning."""

import pytest
import torch

import fpar
from fpar import Dims
from fpar.testing import assert_matches_one_device
from tests.helpers import randn, same

pytestmark = pytest.mark.timeout(60)

DIMS = {"up": Dims(model=1), "bias": Dims(model=0), "down": Dims(model=0)}
SUMS_ROWS = r"axis 'model' splits both the rows.*Mesh\(devices, data=1, model=-1\).*Dims\(model=0"


def weights():
    return {"up": randn(5, 7), "bias": randn(7), "down": randn(7, 5)}


def mlp(p, x):
    return (x @ p["up"] + p["bias"]).tanh() @ p["down"]


def in_lane(p, x):
    return fpar.psum(mlp(p, x), "model")


def scattered(lanes, mesh, dims=DIMS):
    return fpar.scatter(lanes.put(weights()), mesh, dim=dims)


@pytest.mark.parametrize("sizes", [{"model": 3}, {"model": 2, "data": 2}])
def test_a_sum_of_different_rows_gets_one_warning(lanes, make_mesh, sizes):
    p, x = scattered(lanes, make_mesh(**sizes)), lanes.put(randn(12, 5))
    step = fpar.grad_and_value(lambda p, x: in_lane(p, x).mean())
    for call in step, lambda p, x: fpar.data_parallel(in_lane, p, x):
        with pytest.warns(UserWarning, match=SUMS_ROWS) as caught:
            call(p, x)
        assert [warning.filename for warning in caught] == [__file__]


def test_the_remedies_get_no_warning(lanes, make_mesh):
    p, x, mesh = weights(), randn(12, 5), make_mesh(data=1, model=3)
    pieces = fpar.scatter(lanes.put(p), mesh, dim=DIMS)
    same(fpar.data_parallel(in_lane, pieces, lanes.put(x)), mlp(p, x))
    pieces = scattered(lanes, make_mesh(model=3))
    assert len(fpar.data_parallel(in_lane, pieces, lanes.put(x), in_dims=Dims(model=0))) == 12


@pytest.mark.parametrize("rows", [15, 14, 3])  # Some lanes have as many rows as there are features.
def test_other_collectives_over_that_axis_get_no_warning(lanes, make_mesh, rows):
    def gathered_weights(w, x):
        y = x @ fpar.all_gather(w, "model", dim=1, tiled=True)
        return fpar.pmean(y.mean()[None], "model", weight=len(x))[0]

    def gathered_rows(w, x):
        y = fpar.all_gather(x, "model", tiled=True) @ w
        return fpar.psum(y.sum(1, keepdim=True).expand(-1, 5), "model").mean() / 7

    w, x = randn(5, 7), randn(rows, 5)
    pieces = fpar.scatter(lanes.put(w), make_mesh(model=3), dim=Dims(model=1))
    for fn in gathered_weights, gathered_rows:
        same(fpar.data_parallel(fn, pieces, lanes.put(x), out_dims="mean"), (x @ w).mean())


@pytest.mark.parametrize(
    ("sizes", "dims", "options", "cause"),
    [
        ({"model": 3}, DIMS, {}, f"the {SUMS_ROWS}"),
        ({"model": 3}, DIMS, {"sizes": [4, 4, 4]}, f"the {SUMS_ROWS}"),
        ({"data": 2, "model": 2}, None, {}, "a surplus collective. fn sums over 'model'"),
        ({"data": 2, "model": 2}, DIMS | {"bias": None}, {}, "the Dims of the weights may not"),
    ],
)
def test_the_checker_names_the_cause(lanes, make_mesh, sizes, dims, options, cause):
    p = scattered(lanes, make_mesh(**sizes), dims)
    with pytest.raises(AssertionError, match=f"Likely cause: {cause}"):
        assert_matches_one_device(in_lane, p, lanes.put(randn(12, 5)), **options)


def test_the_checker_names_the_axis_for_a_scattered_batch(lanes, make_mesh):
    mesh = make_mesh(model=3)
    x = fpar.scatter(lanes.put(randn(12, 5)), mesh)
    with pytest.raises(AssertionError, match=f"Likely cause: the {SUMS_ROWS}"):
        assert_matches_one_device(in_lane, scattered(lanes, mesh), x)


def test_experts_get_no_warning_for_a_sum_that_is_as_long_as_the_rows(lanes, make_mesh):
    def experts(w, x):
        exchange = lambda x: fpar.all_to_all(x, "model", split_dim=0, concat_dim=0)
        load = fpar.psum(x.sum(0), "model")
        return exchange(exchange(x) @ w[0]) + load

    w, x = randn(3, 3, 3), randn(9, 3)
    pieces = fpar.scatter(lanes.put(w), make_mesh(model=3), dim=Dims(model=0))
    expected = (x[:, None] @ w.repeat(3, 1, 1))[:, 0] + x.sum(0)
    same(fpar.data_parallel(experts, pieces, lanes.put(x)), expected)


def test_an_error_in_a_lane_with_no_rows_says_why_it_ran(lanes, make_mesh):
    p = scattered(lanes, make_mesh(data=2, model=2))
    with pytest.raises(RuntimeError) as caught:
        fpar.data_parallel(lambda p, x: x.reshape(len(x), -1), p, lanes.put(randn(1, 5)))
    if fpar.distributed.process_count() == 1 or fpar.distributed.process_index() in (2, 3):
        notes = " ".join(caught.value.__notes__)
        assert "had no rows, and it ran because the lanes hold pieces" in notes
        assert "drop or pad" in notes and "return early" in notes


def test_a_weight_that_dim_leaves_out_is_explained(lanes, mesh):
    p = lanes.put(weights() | {"gain": randn(5)})
    with pytest.raises(ValueError, match=r"leaves out is split along dimension 0.*give it None"):
        fpar.scatter(p, mesh, dim={"up": Dims(model=1), "down": Dims(model=0)})


@pytest.mark.parametrize("grad_mode", [True, False])
def test_detached_pieces_can_be_trained_and_frozen_ones_stay_frozen(lanes, mesh, grad_mode):
    p = weights() | {"gain": randn(5), "stages": [randn(2) for _ in range(3)]}
    placed = fpar.tree_map(torch.clone, lanes.put(p))
    for tensor in placed["up"], placed["down"], placed["gain"], *placed["stages"]:
        tensor.requires_grad_()
    dims = DIMS | {"gain": None, "stages": Dims(model="items")}
    with torch.set_grad_enabled(grad_mode):
        pieces = fpar.scatter(placed, mesh, dim=dims, detach=True)
    leaves = fpar.tree_leaves(pieces)
    assert all(x.is_leaf for x in leaves)
    assert [x.requires_grad for x in leaves] == [True, False, True, True, True] * (len(leaves) // 5)
    for x in leaves:
        if x.requires_grad:
            x.sum().backward()
    torch.optim.SGD(leaves, lr=1).step()
    with torch.no_grad():
        same(fpar.gather(pieces), fpar.tree_map(lambda x: x - 1, p) | {"bias": p["bias"]})
        same(placed, p)
    assert placed["up"].grad is None
