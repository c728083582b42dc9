"""CPU lanes as threads: concurrency, errors, interrupts, forks and clean exits."""

import gc
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fpar
from tests.helpers import CPUS, randn, run_script, same

posix = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, forks or signals")


def rows(w, x):
    return (x @ w).tanh()


def check_a_call(devices=CPUS):
    w, x = randn(3, 2), randn(7, 3)
    same(fpar.data_parallel(rows, w, x, devices), rows(w, x))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(("total", "count"), [(1, 3), (2, 2), (2, 5), (3, 2), (4, 2), (6, 3)])
def test_lanes_run_at_once_and_share_out_the_threads(threads, total, count):
    threads(total)
    barrier = threading.Barrier(count, timeout=20)

    def fn():
        barrier.wait()
        return torch.get_num_threads()

    counts = fpar.parallel_apply(fn, devices=["cpu"] * count)
    assert list(counts) == [max(1, total // count)] * count
    assert torch.get_num_threads() == total
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == total


def test_kernels_that_count_their_own_threads_do_all_their_work(threads):
    threads(2)
    w, dense = randn(3, 2), randn(7, 3).relu()
    x = dense.to_sparse_csr().requires_grad_()
    y = fpar.data_parallel(lambda w, x: torch.sparse.mm(x, w), w, x, CPUS)
    same(torch.autograd.grad(y.sum(), x)[0].to_dense(), w.sum(1) * (dense != 0))


def test_set_num_threads_in_a_lane_reaches_no_other_thread(threads):
    threads(2)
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


def test_an_exception_keeps_its_type_and_traceback_and_names_the_lane():
    class Odd(Exception):
        def __init__(self, a, b):
            super().__init__(a + b)

    def fail_in_the_last(_, x):
        if fpar.axis_index() == 1:
            raise Odd(1, 2)
        return x

    with pytest.raises(Odd) as caught:
        fpar.data_parallel(fail_in_the_last, None, torch.ones(4), CPUS, sizes=(3, 0, 1))
    assert caught.value.__notes__ == ["data_parallel: raised in lane 2, on cpu."]
    assert traceback.extract_tb(caught.tb)[-1].name == "fail_in_the_last"
    check_a_call()


@pytest.mark.parametrize("kind", [SystemExit, StopIteration, KeyboardInterrupt])
@pytest.mark.parametrize("lane", [0, 1, 2])
def test_any_exception_comes_back_from_any_lane(kind, lane):
    def fn():
        if fpar.axis_index() == lane:
            raise kind
        fpar.barrier()

    with pytest.raises(kind):
        fpar.parallel_apply(fn, devices=CPUS)
    check_a_call()


@posix
@pytest.mark.parametrize("first_lane", ["works", "returns", "waits"])
def test_ctrl_c_stops_every_lane(first_lane):
    started, stopped = threading.Barrier(3, timeout=20), []

    def fn():
        index = fpar.axis_index()
        started.wait()
        if index == 0 and first_lane != "works":
            return fpar.barrier() if first_lane == "waits" else None
        try:
            if index == 2:
                time.sleep(0.05)
                os.kill(os.getpid(), signal.SIGINT)
            while True:
                torch.ones(8).sum()
        finally:
            stopped.append(index)

    with pytest.raises(KeyboardInterrupt):
        fpar.parallel_apply(fn, devices=CPUS)
    eventually(lambda: {1, 2} <= set(stopped))
    check_a_call()


@posix
def test_ctrl_c_does_not_wait_for_a_lane_that_cannot_be_stopped(threads):
    threads(2)
    release = threading.Event()

    def fn():
        if fpar.axis_index() == 1:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            release.wait(60)

    try:
        with pytest.raises(KeyboardInterrupt):
            fpar.parallel_apply(fn, devices=["cpu", "cpu"])
        check_a_call()
    finally:
        release.set()
    eventually(lambda: torch.get_num_threads() == 2)
    check_a_call()


@posix
def test_interrupts_at_random_moments_leave_everything_working():
    run_script("""
        import random, signal, torch, fpar
        from torch.func import grad
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        torch.set_num_threads(2)
        w, x = torch.randn(3), torch.randn(7, 3)
        loss = lambda w, x: (x @ w).sin().mean()
        step, expected = fpar.grad_and_value(loss, devices=["cpu"] * 3), grad(loss)(w, x)
        step(w, x)
        for _ in range(60):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.005))
                while True:
                    step(w, x)
            except KeyboardInterrupt:
                torch.testing.assert_close(step(w, x)[0], expected)
                assert torch.is_grad_enabled()
    """)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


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


@posix
def test_calls_work_in_a_forked_child():
    run_script("""
        import os, torch, fpar
        def check():
            x = torch.randn(700, 500)
            y = fpar.data_parallel(lambda _, x: x.sin(), None, x, ["cpu"] * 3)
            assert torch.allclose(y, x.sin())
        check()
        if (child := os.fork()) == 0:
            check()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        check()
    """)


@posix
@pytest.mark.parametrize("called_before", [True, False])
def test_a_forked_child_uses_openmp_only_if_the_parent_let_its_threads_go(called_before):
    run_script(f"""
        import os, threading, torch, fpar
        torch.set_num_threads(3)
        name = lambda: threading.current_thread().name
        pooled = lambda: any("fpar" in n for n in fpar.parallel_apply(name, devices=["cpu"] * 3))
        torch.randn(700, 500).sin()
        assert not ({called_before} and pooled())
        if (child := os.fork()) == 0:
            os._exit(pooled())
        assert bool(os.waitpid(child, 0)[1]) != {called_before}
    """)


def test_importing_starts_no_thread_and_patches_nothing():
    run_script("""
        import sys, threading, torch
        watched = [torch, torch.random, torch.autograd.forward_ad, torch.nn.utils.stateless]
        before = [dict(vars(module)) for module in watched]
        import fpar
        assert threading.active_count() == 1 and "torch._dynamo" not in sys.modules
        for module, names in zip(watched, before):
            assert all(getattr(module, name) is value for name, value in names.items())
    """)


def test_a_changed_torch_is_reported_on_first_use():
    out = run_script("""
        import torch, fpar
        torch.func.functional_call = lambda: None
        try:
            fpar.parallel_apply(int, devices=["cpu"])
        except RuntimeError as error:
            print(error)
    """)
    assert "has changed" in out and "_functional_call" in out


@pytest.mark.parametrize("outcome", ["returns", "raises", "trains", "backward"])
def test_tensors_are_freed_without_the_cycle_collector(outcome):
    seen = []

    def fn(w, x):
        y = x * w
        seen.extend(map(weakref.ref, (w, x, y)))
        if outcome == "raises":
            raise KeyError
        return fpar.pmean(y.mean()) if outcome == "trains" else y.mean()

    def call():
        w, x = randn(1, requires_grad=True), randn(7)
        seen.extend(map(weakref.ref, (w, x)))
        try:
            if outcome == "trains":
                fpar.grad_and_value(fn, devices=CPUS)(w, x)
            elif outcome == "backward":
                fpar.data_parallel(fn, w, x, CPUS, out_dims="mean").backward()
            else:
                fpar.data_parallel(fn, w, x, CPUS, out_dims="mean")
        except KeyError:
            pass

    gc.disable()
    try:
        call()
        assert len(seen) == 11 and [ref() for ref in seen] == [None] * 11
    finally:
        gc.enable()
