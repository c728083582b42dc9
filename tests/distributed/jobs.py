"""Start jobs for tests, on loopback."""

import contextlib
import io
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import fpar
from tests.pages import ROOT


def run_pytest(launch, args, processes):
    """Run the same tests in each process of a job. The others report only their failures."""
    args = [*args, "-p", "no:cacheprovider"]
    with tempfile.TemporaryDirectory() as folder:
        reports = launch(_run_pytest, args, Path(folder), processes=processes)
    for rank, (status, output) in enumerate(reports):
        if status and output:
            print(f"\nIn process {rank}:\n{output}")
    return max(status for status, _ in reports)


def _run_pytest(args, folder):
    rank, output = fpar.distributed.process_index(), io.StringIO()
    # Runs of pytest that share the default folder can fail when they clean it up at the same time.
    args = [*args, f"--basetemp={folder / str(rank)}"]
    if rank == 0:
        return int(pytest.main(args)), ""
    with contextlib.redirect_stdout(output):
        return int(pytest.main(args)), output.getvalue()


@contextlib.contextmanager
def running(command, **env):
    """A process whose output can be read. It and its children end with the context."""
    env = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", **env}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), env=env, **pipes) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for member in *psutil.Process(process.pid).children(recursive=True), process:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*args, address="127.0.0.1", port=None):
    where = f"--master-addr={address}", f"--master-port={port or free_port()}"
    return [sys.executable, "-m", "torch.distributed.run", *where, *args]


def output_of(process):
    """The rest of what a process prints. It must succeed."""
    output = process.stdout.read()
    assert process.wait() == 0, output
    return output


def read_until(process, text):
    """The first line that has `text`."""
    lines = []
    for line in process.stdout:
        if text in line:
            return line
        lines.append(line)
    raise AssertionError(f"It ended without {text!r}:\n{''.join(lines)}")


def all_gone(pids, seconds=60):
    def alive(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(alive, pids))
