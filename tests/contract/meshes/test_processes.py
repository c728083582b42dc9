"""What only a job shows: who talks to whom, and what one process's trouble does to the rest."""

import time

import pytest
import torch
import torch.distributed as dist

import fpar
from fpar._alerts import report_finished
from tests.helpers import randn, same


@pytest.fixture
def square(make_mesh):
    if fpar.distributed.process_count() == 1:
        pytest.skip("it needs a job")
    return make_mesh(data=2, model=2)


@pytest.mark.parametrize("length", [1, 1 << 19])
@pytest.mark.parametrize(
    ("axis", "slices"), [("model", [{0, 1}, {2, 3}]), ("data", [{0, 2}, {1, 3}])]
)
def test_a_collective_uses_only_the_group_of_its_slice(square, monkeypatch, length, axis, slices):
    groups = []

    def watched(operation):
        def run(*args, group, **options):
            groups.append(set(dist.get_process_group_ranks(group)) & {0, 1, 2, 3})
            return operation(*args, group=group, **options)

        return run

    def fn(x):
        with monkeypatch.context() as patch:
            for name in "all_to_all_single", "all_reduce", "broadcast":
                patch.setattr(dist, name, watched(getattr(dist, name)))
            torch.func.grad(lambda x: fpar.all_gather(fpar.psum(x, axis), axis).sum())(x)
        return fpar.axis_index(("data", "model"))

    (lane,) = fpar.tree_leaves(
        fpar.parallel_apply(lambda x: torch.tensor(fn(x)), randn(length), devices=square)
    )
    assert groups and all(group in slices and int(lane) in group for group in groups)


def test_the_groups_are_made_once(square, monkeypatch):
    total = lambda mesh: fpar.parallel_apply(lambda: fpar.psum(1, "model"), devices=mesh)
    total(square)
    monkeypatch.setattr(dist, "new_group", pytest.fail)
    assert total(fpar.Mesh(square, model=2, other=2)).devices.shape == {"model": 2, "other": 2}


def test_a_slow_lane_is_not_taken_for_a_deadlock(square):
    def fn(x):
        first = fpar.axis_index(("data", "model")) == 0
        time.sleep(0.8 * first)
        return fpar.psum(fpar.psum(x, "model"), "data")

    x = randn(2)
    same(fpar.spmd(fn, devices=square, out_dims=None)(x), 2 * x.sum(0, keepdim=True))


def test_processes_must_pass_the_same_mesh(square):
    mesh = square if fpar.distributed.process_index() else fpar.Mesh(square, data=4, model=1)
    with pytest.raises(
        ValueError, match=r"the mesh is .*'data': 4.* in process 0, but .*'data': 2"
    ):
        fpar.parallel_apply(lambda: fpar.psum(1, "model"), devices=mesh)
    same(fpar.gather(fpar.scatter(torch.arange(5), square)), torch.arange(5))


@pytest.mark.parametrize("shape", [(2, 2), (1, 4)])
def test_lanes_with_the_same_rows_draw_alike_however_the_processes_are_seeded(square, shape):
    mesh = fpar.Mesh(square, data=shape[0], model=shape[1])
    torch.manual_seed(fpar.distributed.process_index())
    draws = fpar.spmd(lambda: torch.rand(3), devices=mesh)()  # It raises if the copies differ.
    assert len(draws.unique()) == 3 * shape[0]
    generator = torch.Generator().manual_seed(fpar.distributed.process_index())
    with pytest.raises(ValueError, match=r"the state of args\[0\]"):
        fpar.spmd(lambda own: torch.rand(3, generator=own), devices=mesh)(generator)


def test_spmd_checks_the_rows_that_processes_loaded(square):
    batch = fpar.distributed.local(randn(3) + fpar.distributed.process_index(), square)
    with pytest.raises(ValueError, match=r"args\[0\] differs along the axis 'model'"):
        fpar.spmd(lambda x: fpar.psum(x, "model"))(batch)
        report_finished(wait=True)  # On an accelerator, the error is left to a later call.
