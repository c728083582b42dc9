"""`launch`: fresh processes on loopback, of which none is left behind."""

import os
import signal
import sys
import time
from typing import NamedTuple

import psutil
import pytest
import torch

import fpar
from fpar.distributed import _launch, launch, process_index
from tests.distributed.jobs import all_gone, read_until, running

# What a notebook's cell is: code in a __main__ that has no file.
WAITING = """
import os, time, fpar

def wait():
    pids = fpar.spmd(os.getpid, out_dims="stack")().tolist()
    if fpar.distributed.process_index() == 0:
        print("pids", *pids, flush=True)
    time.sleep(100)

try:
    fpar.distributed.launch(wait, processes=2)
except KeyboardInterrupt:
    print("interrupted", flush=True)
    time.sleep(100)
"""


def test_a_local_function_runs_in_fresh_processes_that_listen_on_loopback_only():
    class Report(NamedTuple):
        pid: int
        grad: torch.Tensor
        addresses: set

    def fn(w):
        grad, _ = fpar.grad_and_value(loss)(w, x)
        sockets = psutil.Process().net_connections("inet")
        return Report(os.getpid(), grad, {socket.laddr.ip for socket in sockets})

    w, x, loss = torch.randn(3), torch.randn(7, 3), lambda w, x: (x @ w).sin().mean()
    expected, _ = fpar.grad_and_value(loss, devices=["cpu"] * 2)(w, x)  # Lanes have run here.
    reports = launch(fn, w, processes=2)
    for report in reports:
        assert type(report) is Report and report.addresses in ({"127.0.0.1"}, {"::1"})
        torch.testing.assert_close(report.grad, expected)
    assert len({os.getpid(), *(report.pid for report in reports)}) == 3
    assert all_gone([report.pid for report in reports], seconds=0)


@pytest.mark.slow
def test_the_first_cause_is_raised_with_its_type_and_traceback():
    def divide(x):
        return x * (1 / (1 - process_index()))

    with pytest.raises(ZeroDivisionError, match=r"^division by zero") as caught:
        launch(lambda: fpar.spmd(divide)(torch.ones(2)), processes=2)
    assert "raised in process 1" in caught.value.__notes__[-1]
    assert "in divide" in caught.value.__notes__[-1]


@pytest.mark.slow
def test_a_process_that_dies_is_named():
    def fn():
        if process_index() == 1:
            os._exit(7)
        fpar.spmd(fpar.barrier)()

    with pytest.raises(RuntimeError, match="process 1 died, with exit code 7"):
        launch(fn, processes=2)


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_no_worker_outlives_its_parent_or_an_interrupt(sent, tmp_path):
    handled = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with running([sys.executable, "-c", handled + WAITING], TMPDIR=str(tmp_path)) as parent:
        pids = list(map(int, read_until(parent, "pids").split()[1:]))
        parent.send_signal(sent)
        if sent == signal.SIGINT:
            read_until(parent, "interrupted")
        assert len(pids) == 2 and all_gone(pids)


@pytest.mark.slow
def test_the_others_are_stopped_on_a_system_with_no_sigkill(monkeypatch):
    def fn():
        if process_index() == 0:
            raise KeyError("first")
        time.sleep(1000)

    monkeypatch.delattr(signal, "SIGKILL")
    with pytest.raises(KeyError, match="first"):
        launch(fn, processes=2)


@pytest.mark.parametrize(
    ("platform", "name"),
    [("linux", "lo"), ("darwin", "lo0"), ("win32", "Loopback Pseudo-Interface 1")],
)
def test_each_system_gets_its_own_name_for_loopback(monkeypatch, platform, name):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        assert _launch._environment(0, 2)["GLOO_SOCKET_IFNAME"] == name


@pytest.mark.parametrize(
    ("fn", "processes", "error"),
    [
        (print, 0, ValueError),
        (print, 10**6, ValueError),
        (print, 2.0, TypeError),
        (1, 2, TypeError),
    ],
)
def test_bad_arguments_are_refused(fn, processes, error):
    with pytest.raises(error, match="launch: "):
        launch(fn, processes=processes)
