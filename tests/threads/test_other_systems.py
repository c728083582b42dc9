"""Lanes limit their threads with any OpenMP runtime, and need no name that only Linux has."""

import ctypes
import shutil
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch

import fpar
from fpar._torch import native
from fpar._workers import executor, team
from tests.helpers import CPUS, randn, run_script, same

GOMP = next((Path(torch.__file__).parent / "lib").glob("libgomp*"), None)
needs_gomp = pytest.mark.skipif(GOMP is None, reason="torch does not ship GNU OpenMP here")
pytestmark = pytest.mark.timeout(120)

# It ends by printing the threads of two lanes on the pool, and then of two with one thread each.
STEP = """
    w, x = torch.tensor(2.0), torch.arange(7.0)
    loss = lambda w, x: (w * x).mean() + 0 * fpar.psum(x.sum())
    with fpar.trace() as t:
        found = fpar.grad_and_value(loss, devices=["cpu"] * 3)(w, x)
    torch.testing.assert_close(found, (torch.tensor(3.0), torch.tensor(6.0)))
    torch.testing.assert_close(fpar.data_parallel(torch.mul, w, x), w * x)
    assert "lane 2" in repr(t)
    for total in 4, 2:
        torch.set_num_threads(total)
        print(*fpar.parallel_apply(torch.get_num_threads, devices=["cpu"] * 2))
        assert torch.get_num_threads() == total
"""


@pytest.mark.slow
@needs_gomp
def test_limits_reach_a_preloaded_runtime(tmp_path, monkeypatch):
    # Under another name, a copy of the runtime is loaded beside the one that torch links.
    name, other = GOMP.name.encode(), GOMP.name.replace("gomp", "xomp")
    (tmp_path / other).write_bytes(GOMP.read_bytes().replace(name + b"\0", other.encode() + b"\0"))
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / other))
    assert run_script("\n    import torch, fpar" + STEP).split() == ["2", "2", "1", "1"]


@pytest.mark.slow
def test_a_step_needs_no_name_that_windows_or_macos_lacks():
    prelude = """
    import os, signal, sys, time, torch, torch.func, torch.testing._comparison
    torch.testing.assert_close(torch.ones(1), torch.ones(1))  # torch finishes its own imports.
    for module, names in {
        os: "fork register_at_fork sched_getaffinity sched_setaffinity sched_yield getuid killpg "
            "getpgid setsid sysconf uname getloadavg fdatasync posix_fadvise O_DIRECTORY",
        signal: "SIGKILL SIGALRM SIGHUP SIGUSR1 SIGCHLD alarm setitimer pthread_kill "
            "pthread_sigmask",
        time: "clock_gettime pthread_getcpuclockid",
    }.items():
        for name in names.split():
            delattr(module, name)
    sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
    sys.platform = "darwin"
    import fpar"""
    assert run_script(prelude + STEP).split() == ["2", "2", "1", "1"]


@needs_gomp
def test_on_windows_the_runtime_is_the_loaded_one_that_torch_obeys(tmp_path, monkeypatch):
    unused = ctypes.CDLL(shutil.copy(GOMP, tmp_path / "unused.so"))
    handles = {"libiomp5md.dll": unused._handle, "vcomp140.dll": native._openmp()._handle}
    kernel32 = types.SimpleNamespace(GetModuleHandleW=lambda name: handles.get(name))
    monkeypatch.setattr(ctypes, "WinDLL", lambda _: kernel32, raising=False)
    torch.set_num_threads(before := torch.get_num_threads())
    unused.omp_set_num_threads(7)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        found = native._openmp.__wrapped__()
    assert found._handle == handles["vcomp140.dll"]
    assert (unused.omp_get_max_threads(), torch.get_num_threads()) == (7, before)


@pytest.mark.parametrize("missing", ["OpenMP", "effect", "MKL"])
def test_one_warning_says_that_a_limit_did_not_work(missing, monkeypatch, set_threads):
    if missing == "MKL":
        monkeypatch.setattr(native.with_gil, "MKL_Set_Num_Threads_Local", None)
        monkeypatch.setattr(torch.__config__, "parallel_info", lambda: "mkl_get_max_threads() : 3")
    else:
        setter = None if missing == "OpenMP" else lambda count: None
        monkeypatch.setattr(native.openmp, "omp_set_num_threads", setter)
    monkeypatch.setattr(team, "available", lambda: False)
    monkeypatch.setattr(executor, "_has_warned_of_threads", False)
    set_threads(3)
    w, x = randn(), randn(7)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            same(fpar.data_parallel(torch.mul, w, x, CPUS), w * x)
    native._mkl_follows_openmp.cache_clear()
    (warning,) = caught
    assert "torch.set_num_threads(1)" in str(warning.message)
    assert torch.get_num_threads() == 3
