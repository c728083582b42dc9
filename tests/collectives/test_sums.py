"""`psum` of one tensor on CPU lanes, in whichever order the lanes arrive."""

import time

import pytest
import torch

import fpar
from tests.helpers import CPUS, randn, same

SIZES = [3, 2, 2]


@pytest.mark.parametrize("tracked", range(3))
@pytest.mark.parametrize("last", range(3))
def test_a_sum_is_differentiable_if_any_lanes_term_is(threads, tracked, last):
    def fn(w, x):
        time.sleep(0.01 * (fpar.axis_index() == last))
        term = x.sum() * (w if fpar.axis_index() == tracked else 1)
        return x * fpar.psum(term) + fpar.psum(x.sum())

    w, x = randn(requires_grad=True), randn(7)
    y = fpar.data_parallel(fn, w, x, CPUS)
    expected = x * (x.sum() + (w - 1) * x.split(SIZES)[tracked].sum()) + x.sum()
    gradient = lambda y: torch.autograd.grad(y.sin().sum(), w)
    same((y, gradient(y)), (expected, gradient(expected)))


def test_each_lane_owns_its_sum(threads):
    def fn(x):
        whole = fpar.psum(x.sum()).add_(fpar.axis_index())
        fpar.barrier()
        return whole

    x = randn(7)
    same(fpar.spmd(fn, devices=CPUS)(x), x.sum() + torch.arange(3))


def test_lanes_that_pass_a_tensor_and_a_list_are_told_the_paths():
    fn = lambda x: fpar.psum([x.sum()] if fpar.axis_index() else x.sum())
    with pytest.raises(RuntimeError, match=r"has tree as torch.float64.* has tree\[0\] as"):
        fpar.spmd(fn, devices=CPUS)(randn(7))
