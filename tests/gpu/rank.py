"""One process of a job that `test_nccl.py` starts: `python -m tests.gpu.rank TASK KIND FOLDER`."""

import contextlib
import functools
import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fpar
from fpar.distributed import _rendezvous as rendezvous
from tests.gpu.hardware import delay

TIMEOUT = 30


def probe(folder, rank, size):
    """Make one sum in plain torch, to find out whether NCCL accepts these processes."""
    options = {"rank": rank, "world_size": size, "timeout": timedelta(seconds=TIMEOUT)}
    dist.init_process_group("nccl", (folder / "probe-store").as_uri(), **options)
    dist.all_reduce(total := torch.ones(1, device="cuda"))
    assert total.item() == size
    dist.destroy_process_group()
    return 0


def join():
    """Return the job's devices. Unless the back end is named, no two processes may share a card."""
    return fpar.distributed.init(backend="nccl", timeout=TIMEOUT)


def checks(folder, rank, size):
    """Run `job_checks.py`."""
    join()
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-p", "pytest_timeout"]
    # A process that waits for its card for ever then prints its stacks before the job is killed.
    options += [f"--timeout={TIMEOUT + 15}", "--timeout-method=thread"]
    path = Path(__file__).with_name("job_checks.py")
    status = int(pytest.main([*options, f"--basetemp={folder / str(rank)}", str(path)]))
    fpar.distributed.shutdown()
    return status


def lose_a_process(folder, rank, size):
    """The last process dies with a sum queued on its card, which the others' cards wait for."""

    total = functools.partial(fpar.spmd(fpar.psum, devices=join()), torch.ones(size))
    assert total().tolist() == [size] * size
    if rank == size - 1:
        for _ in range(20):
            delay()
        total()
        os._exit(0)
    with pytest.raises(RuntimeError, match=r"process \d+ died or lost its connection"):
        total().tolist()
        total()
    fpar.distributed.shutdown()
    return 0


def main(task, kind, folder):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    rendezvous.use_file(f"{folder}/store", size)  # A TCP store would listen beyond loopback.
    with contextlib.ExitStack() as stack:
        if kind == "sim":
            from tests import simulator
            from tests.simulator import nccl

            simulator.install()
            stack.enter_context(nccl.installed())
        tasks = {task.__name__: task for task in (probe, checks, lose_a_process)}
        return tasks[task](Path(folder), rank, size)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
