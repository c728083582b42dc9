"""One process of a job that `test_nccl.py` starts: `python -m tests.gpu.rank TASK KIND FOLDER`."""

import contextlib
import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fpar
from fpar.distributed import _rendezvous as rendezvous

TIMEOUT = 30


def probe(folder, rank, size):
    """Make one sum in plain torch, to find out whether NCCL accepts these processes."""
    options = {"rank": rank, "world_size": size, "timeout": timedelta(seconds=TIMEOUT)}
    dist.init_process_group("nccl", (folder / "store").as_uri(), **options)
    dist.all_reduce(total := torch.ones(1, device="cuda"))
    assert total.item() == size
    dist.destroy_process_group()
    return 0


def checks(folder, rank, size):
    """Run `job_checks.py`, and then lose the last process."""
    rendezvous.use_file(str(folder / "store"), size)  # A TCP store would listen beyond loopback.
    fpar.distributed.init(timeout=TIMEOUT)
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-p", "pytest_timeout"]
    path = Path(__file__).with_name("job_checks.py")
    status = int(pytest.main([*options, f"--basetemp={folder / str(rank)}", str(path)]))
    if size > 1:
        lose_a_process(rank == size - 1, status)
    fpar.distributed.shutdown()
    return status


def lose_a_process(is_lost, status):
    total = fpar.spmd(fpar.psum, devices=fpar.distributed.init(timeout=TIMEOUT))
    x = torch.ones(fpar.distributed.process_count())
    assert total(x).tolist() == [len(x)] * len(x)
    dist.all_reduce(torch.zeros(1))  # On Gloo. Every process now has its result.
    if is_lost:
        os._exit(status)
    with pytest.raises(RuntimeError, match="died or lost its connection"):
        total(x)


def main(task, kind, folder):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    with contextlib.ExitStack() as stack:
        if kind == "sim":
            from tests import simulator
            from tests.simulator import nccl

            simulator.install()
            stack.enter_context(nccl.installed())
        return {"probe": probe, "checks": checks}[task](Path(folder), rank, size)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
