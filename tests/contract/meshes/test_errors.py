"""Each error reaches every lane quickly, and the next call works."""

import contextlib

import pytest
import torch

import fpar
from fpar import Dims
from fpar._alerts import report_finished
from tests.helpers import randn, same

pytestmark = pytest.mark.timeout(30)


@pytest.fixture
def square(make_mesh):
    return make_mesh(data=2, model=2)


@contextlib.contextmanager
def fails(mesh, kind, message):
    with pytest.raises(kind, match=message):
        yield
        report_finished(wait=True)  # An accelerator reports some errors in a later call.
    x = randn(5)
    total = lambda x: fpar.psum(fpar.psum(x.sum(), "model"), "data")
    same(fpar.spmd(total, devices=mesh, out_dims=None)(x), x.sum() * mesh.shape["model"])


def run(mesh, *programs):
    """Run a program in each lane, in which a letter is a `psum` over the axis that it begins."""

    def fn():
        for letter in programs[fpar.axis_index(("data", "model"))]:
            if letter == "!":
                raise KeyError("broken")
            collective = fpar.pmax if letter.isupper() else fpar.psum
            collective(torch.ones(1), {"d": "data", "m": "model"}[letter.lower()])

    fpar.parallel_apply(fn, devices=mesh)


@pytest.mark.parametrize(
    ("programs", "kind", "message"),
    [
        (
            ["md", "md", "md", "Md"],
            RuntimeError,
            "2 called psum over 'model', but lane 3 called pm",
        ),
        (["m", "m", "m", "M"], RuntimeError, "lane 3 called pmax over 'model'"),
        (["md", "md", "md", "!"], KeyError, "broken"),
        (["m", "m", "mm!", "mm"], KeyError, "broken"),
        (["!", "d", "m", "dm"], KeyError, "broken"),
        (["m", "m", "mm", "m"], RuntimeError, "lane 2 called psum over 'model', but lane 3 return"),
        (["md", "dm", "dm", "md"], RuntimeError, "wait for each other on different axes"),
        (["m", "d", "", "m"], RuntimeError, "returned without it"),
    ],
)
def test_lanes_that_disagree_all_fail(square, programs, kind, message):
    with fails(square, kind, message):
        run(square, *programs)


def test_lanes_may_reach_two_axes_in_different_orders_if_none_waits_for_ever(square):
    assert run(square, "md", "md", "dm", "md") is None


def test_a_backward_that_one_slice_skips_is_an_error(square):
    def loss(x):
        y = fpar.psum(x, "model")
        return fpar.psum((x if fpar.axis_index(("data", "model")) == 3 else y).sum(), "data")

    with fails(square, RuntimeError, "the backward of psum over 'model'"):
        fpar.spmd(torch.func.grad(loss), devices=square)(randn(4))


def test_an_output_must_agree_along_an_axis_that_is_left_out(square):
    fn = lambda x: {"same": x, "y": x + fpar.axis_index("model")}
    message = r"spmd: output\['y'\] differs .* along the axis 'model'.* Dims\(model=.*psum"
    with fails(square, ValueError, message):
        fpar.spmd(fn, devices=square)(randn(5))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_loss_must_agree_among_lanes_with_the_same_rows(square, create_graph):
    loss = lambda w, x: fpar.psum((x @ w).sum(), "model") + 1e-6 * w.square().sum()
    step = fpar.grad_and_value(loss, create_graph=create_graph)
    with fails(square, ValueError, r"loss differs along the axis 'model'.*psum\(term, 'model'\)"):
        step(fpar.scatter(randn(2, 3), square, dim=Dims(model=1)), randn(5, 2))


def test_parameters_with_no_layout_must_be_equal_in_every_step(square):
    step = fpar.grad_and_value(lambda p, x: x.mean() * fpar.psum(p["w"].sum(), "model"))
    bare = lambda dim: fpar.parallel_apply(dict, fpar.scatter({"w": randn(4)}, square, dim=dim))
    for _ in range(2):
        step(bare(None), randn(3))
    with fails(square, ValueError, r"different values for params\['w'\], and no layout.*like="):
        step(bare(Dims(model=0)), randn(3))


def test_copies_of_a_piece_that_drift_apart_get_a_warning(square):
    step = fpar.grad_and_value(lambda w, x: x.mean() * fpar.psum(w.sum(), "model"))
    pieces = fpar.scatter(randn(5), square, dim=Dims(model=0))
    moved = fpar.parallel_apply(lambda w: w + fpar.axis_index("data"), pieces)
    with pytest.warns(UserWarning, match="different values for params"):
        step(fpar.Shards(moved, square, like=pieces), randn(3))
        report_finished(wait=True)


@pytest.mark.parametrize("on_mesh", [False, True])
def test_lanes_along_another_axis_must_have_loaded_the_same_rows(lanes, square, on_mesh):
    in_job = fpar.distributed.process_count() > 1
    if on_mesh and not in_job:
        pytest.skip("without a job, local copies the rows itself")
    x = randn(8, 2) + fpar.distributed.process_index()
    batch = fpar.distributed.local(x, square if on_mesh else square[:])
    step = fpar.grad_and_value(lambda w, x: fpar.psum((x @ w).mean(), "model"), devices=square)
    with fails(square, ValueError, "inputs differs along the axis 'model'.*Load the same rows"):
        step(randn(2), batch)


def test_shards_from_another_mesh_are_refused(square):
    for other in fpar.Mesh(square, model=2, data=2), fpar.Mesh(square, data=4), square[:]:
        pieces = {"w": fpar.scatter(randn(4), other)}
        with fails(
            square, ValueError, r"params\['w'\] is Shards on .*data=2, model=2\). Use the s"
        ):
            fpar.data_parallel(lambda p, x: x, pieces, randn(3), square)
