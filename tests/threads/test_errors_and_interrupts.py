"""An exception or Ctrl-C stops every lane, reaches the caller, and leaves the lanes usable."""

import os
import signal
import sys
import threading
import time
import traceback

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
def test_ctrl_c_does_not_wait_for_a_lane_that_cannot_be_stopped(set_threads):
    set_threads(2)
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


@pytest.mark.slow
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
