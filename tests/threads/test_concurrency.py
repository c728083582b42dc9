"""CPU lanes run at once, divide torch's threads between them, and nest."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fpar
from tests.helpers import CPUS, randn, same


def rows(w, x):
    return (x @ w).tanh()


@pytest.mark.parametrize(("total", "count"), [(1, 3), (2, 2), (2, 5), (3, 2), (4, 2), (6, 3)])
def test_lanes_run_at_once_and_divide_the_threads(set_threads, total, count):
    set_threads(total)
    barrier = threading.Barrier(count, timeout=20)

    def fn():
        barrier.wait()
        return torch.get_num_threads()

    counts = fpar.parallel_apply(fn, devices=["cpu"] * count)
    assert list(counts) == [max(1, total // count)] * count
    assert torch.get_num_threads() == total
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == total


def test_kernels_that_count_their_own_threads_do_all_their_work(set_threads):
    set_threads(2)
    w, dense = randn(3, 2), randn(7, 3).relu()
    x = dense.to_sparse_csr().requires_grad_()
    y = fpar.data_parallel(lambda w, x: torch.sparse.mm(x, w), w, x, CPUS)
    same(torch.autograd.grad(y.sum(), x)[0].to_dense(), w.sum(1) * (dense != 0))


def test_set_num_threads_in_a_lane_reaches_no_other_thread(set_threads):
    set_threads(2)
    fpar.parallel_apply(lambda: torch.set_num_threads(5), devices=CPUS)
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2
    assert list(fpar.parallel_apply(torch.get_num_threads, devices=CPUS)) == [1, 1, 1]


@pytest.mark.parametrize("count", [2, 5])
def test_warm_lanes_start_no_thread(count):
    def step():
        torch.ones(500, 500).sin()
        return set(fpar.parallel_apply(threading.get_native_id, devices=["cpu"] * count))

    warm = step()
    assert len(warm) == count and all(step() == warm for _ in range(50))


def test_calls_nest():
    inner = lambda w, x: fpar.data_parallel(rows, w, x, CPUS)
    w, x = randn(3, 2), randn(11, 3)
    gradient = lambda f: torch.func.grad(lambda w: f(w, x).sum())(w)
    same(gradient(lambda w, x: fpar.data_parallel(inner, w, x, CPUS)), gradient(rows))


def test_calls_from_several_threads_at_once():
    def work(seed):
        w, x = randn(3, 2) + seed, randn(7, 3)
        tangent = lambda w, x: torch.func.jvp(lambda w: rows(w, x), (w,), (w,))[1]
        return [(w, x, fpar.data_parallel(tangent, w, x, CPUS)) for _ in range(10)]

    with ThreadPoolExecutor(4) as callers:
        results = [result for batch in callers.map(work, range(4)) for result in batch]
    for w, x, tangent in results:
        same(tangent, (1 - rows(w, x) ** 2) * (x @ w))
