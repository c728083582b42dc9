"""Jobs on NCCL, on loopback. Each process runs `job_checks.py`."""

import contextlib
import os
import subprocess
import sys
import time

import pytest

import fpar
from tests.gpu.hardware import is_cuda, is_simulated, require_cuda, several_cards
from tests.gpu.stages import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

ON_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_RAS_ENABLE": "0",
}


def run_job(task, folder, environments, limit):
    """Run a process in each environment. Return whether all succeeded, and what they printed."""
    folder.mkdir()
    command = [sys.executable, "-u", "-m", "tests.gpu.rank", task, fpar.devices()[0].type, folder]
    shared = {
        "NCCL_DEBUG": "WARN",
        **os.environ,
        **ON_LOOPBACK,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "WORLD_SIZE": str(len(environments)),
    }
    logs = [folder / f"{rank}.log" for rank in range(len(environments))]
    processes, deadline = [], time.monotonic() + limit
    try:
        for rank, (own, log) in enumerate(zip(environments, logs)):
            with log.open("w") as file:
                options = {"cwd": ROOT, "stdout": file, "stderr": subprocess.STDOUT}
                env = {**shared, "RANK": str(rank), **own}
                processes.append(subprocess.Popen(command, env=env, **options))
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in processes:
                process.wait(max(0, deadline - time.monotonic()))
        statuses = [process.poll() for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    endings = [f"ran over {limit} s" if s is None else f"exited with {s}" for s in statuses]
    reports = [f"Process {i} {endings[i]}:\n{log.read_text()}" for i, log in enumerate(logs)]
    return all(status == 0 for status in statuses), "\n".join(reports)


def check_job(folder, environments, task="checks"):
    if not is_simulated():
        require_cuda("NCCL")
    succeeded, output = run_job(task, folder / "job", environments, 80 if is_cuda() else 250)
    if not succeeded:
        pytest.fail(output, pytrace=False)


@pytest.fixture(scope="module")
def two_on_one_card(tmp_path_factory):
    """NCCL refuses two ranks on one card, unless it takes them to be on different hosts."""
    own_host = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "NCCL_NET": "Socket"}
    hosts = [{**own_host, "NCCL_HOSTID": f"fpar-host-{rank}"} for rank in range(2)]
    if is_cuda():
        accepted, output = run_job("probe", tmp_path_factory.mktemp("nccl") / "job", hosts, 35)
        if not accepted:
            ending = " ".join(output[-1000:].split())
            pytest.skip(f"NCCL refuses two processes on one card in plain torch too: {ending}")
    return hosts


def test_two_processes_that_share_a_card(tmp_path, two_on_one_card):
    check_job(tmp_path, two_on_one_card)


def test_a_process_raises_when_another_dies_during_a_transfer(tmp_path, two_on_one_card):
    check_job(tmp_path, two_on_one_card, "lose_a_process")


def test_one_process(tmp_path):
    check_job(tmp_path, [{"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}])


def test_a_process_for_each_card(tmp_path):
    count = len(several_cards())
    require_cuda("a direct link between cards")
    ranks = [{"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(count)} for rank in range(count)]
    check_job(tmp_path, ranks)
