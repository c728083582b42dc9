"""Starting a job, and losing a part of it. The tests in `in_job` cover what happens inside one."""

import json
import sys

import psutil
import pytest
import torch

import fpar
from fpar.distributed import _job
from tests.distributed.jobs import free_port, output_of, read_until, running, torchrun
from tests.helpers import same
from tests.pages import ROOT, code_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback")


def test_with_no_job_the_same_calls_use_this_machine():
    assert fpar.distributed.init(timeout=5) == fpar.devices()
    assert (fpar.distributed.process_index(), fpar.distributed.process_count()) == (0, 1)
    x = torch.arange(10).view(2, 5)
    shards = fpar.distributed.local(x, dim=1)
    assert shards.devices == fpar.devices()
    same(fpar.gather(shards, dim=1), x)
    fpar.distributed.shutdown()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"timeout": 0}, ValueError),
        ({"timeout": float("nan")}, ValueError),
        ({"timeout": "5"}, TypeError),
        ({"backend": 1}, TypeError),
    ],
)
def test_bad_options_are_refused(options, error):
    with pytest.raises(error, match=f"init: {next(iter(options))}"):
        fpar.distributed.init(**options)


@pytest.mark.parametrize(
    ("kind", "cards", "backend", "device"),
    [("cuda", 1, "nccl", "cuda:0"), ("cuda", 4, "nccl", "cuda:3"), ("mps", 1, "gloo", "cpu")],
)
def test_the_fourth_process_of_a_host_finds_its_device(monkeypatch, kind, cards, backend, device):
    monkeypatch.setattr(_job, "accelerators", lambda: [torch.device(kind, i) for i in range(cards)])
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert (_job._default_backend(), _job._own_device(backend)) == (backend, torch.device(device))


def test_more_processes_than_cards_are_refused(monkeypatch):
    monkeypatch.setattr(_job, "accelerators", lambda: [torch.device("cuda", i) for i in range(2)])
    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="runs 4 processes, but has 2 accelerators"):
        fpar.distributed.init()


WITHOUT_UNIX = """
import os, signal, sys, torch, torch.distributed

for module, names in {
    os: "fork register_at_fork sched_getaffinity getuid killpg setsid",
    signal: "SIGKILL SIGALRM SIGHUP SIGCHLD alarm pthread_kill",
}.items():
    for name in names.split():
        delattr(module, name)
import fpar

fpar.distributed.init()
print(fpar.grad_and_value(torch.dot)(torch.ones(2), torch.ones(2))[0].tolist())
fpar.spmd(fpar.barrier)()
fpar.distributed.shutdown()
"""


@pytest.mark.slow
def test_a_job_needs_no_name_that_windows_lacks():
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with running([sys.executable, "-c", WITHOUT_UNIX], RANK="0", WORLD_SIZE="1", **env) as job:
        assert "[1.0, 1.0]" in output_of(job)


@pytest.mark.slow
def test_a_lost_process_is_named_in_every_other_without_waiting_for_the_timeout(tmp_path):
    ways = {"forward": "died", "backward": "died", "outside": "has left the job"}
    with running([sys.executable, "-m", "tests.distributed.losses", tmp_path, *ways]) as job:
        output_of(job)
    for how, expected in ways.items():
        for rank in 0, 1, 3:
            message, intact = json.loads((tmp_path / how / f"{rank}.json").read_text())
            assert message.startswith(f"grad_and_value: process 2 {expected}"), (how, message)
            assert intact


REJOINING = """
import os, sys, torch, fpar

fpar.distributed.init()
if sys.argv[1] == "dies":
    os._exit(1)
if sys.argv[1] == "survives":
    try:
        fpar.scatter(torch.arange(4))
    except RuntimeError as error:
        print(error, flush=True)
    fpar.distributed.init()
print("sum", fpar.reduce(fpar.distributed.local(torch.tensor([2]))).item(), flush=True)
if sys.argv[1] == "replaces":
    raise OSError("the disk is full")
fpar.scatter(torch.arange(4))
"""


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 1])
def test_a_new_process_can_take_the_place_of_a_lost_one(lost):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}

    def start(role, rank):
        return running([sys.executable, "-c", REJOINING, role], RANK=str(rank), **env)

    with start("survives", 1 - lost) as survivor, start("dies", lost):
        read_until(survivor, f"process {lost} died")
        with start("replaces", lost):
            read_until(survivor, "sum 4")
            read_until(survivor, f"process {lost} has left the job after OSError: the disk is full")


@pytest.mark.slow
def test_the_page_gives_one_answer_under_python_and_torchrun(tmp_path):
    blocks = code_of(ROOT / "docs/distributed.md")
    script, launched = blocks.split("def experiment", 1)
    (path := tmp_path / "train.py").write_text(script)
    with running(torchrun("--nproc-per-node=3", path)) as job:
        together = [line for line in output_of(job).splitlines() if line.startswith("loss")]
    path.write_text(f"{script}def experiment{launched}")
    with running([sys.executable, path]) as alone:
        lines = output_of(alone).splitlines()
    assert len(together) == 2 and together == [line for line in lines if line.startswith("loss")]
    assert "[(0, 45), (1, 45)]" in lines


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_killed_run_resumes_and_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    example = "--nproc-per-node=2", "--max-restarts=2", ROOT / "docs/examples/resume.py"
    with running(torchrun(*example, tmp_path / "unbroken")) as job:
        assert "resumed" not in output_of(job)
    with running(torchrun(*example, tmp_path / "broken")) as job:
        read_until(job, "saved step 40")
        psutil.Process(job.pid).children()[-1].kill()
        assert "resumed after step" in output_of(job)
    unbroken, broken = (torch.load(tmp_path / run / "final.pt") for run in ("unbroken", "broken"))
    same(broken, unbroken, atol=0, rtol=0)
