"""Lose process 2 of four in each way that the arguments name, and write what the others saw.

They use a default process group that is there before `init`.
"""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import fpar

SIZE, VICTIM = 4, 2
TIMEOUT = 3600  # Far longer than the test may take, so no report can have waited for it.


def work(rank, how, folder):
    def strike(now):
        if armed and rank == VICTIM and now == how:
            if how == "outside":
                fpar.distributed.shutdown()
                sys.exit()
            os.kill(os.getpid(), signal.SIGKILL)

    def loss(params, x):
        x = x @ params[0]
        x.register_hook(lambda _: strike("backward"))
        strike("forward")
        return (x @ params[1] @ params[2]).square().mean()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=SIZE)
    step = fpar.grad_and_value(loss, devices=fpar.distributed.init(timeout=TIMEOUT))
    params, x, armed = [torch.randn(1024, 1024) / 32 for _ in range(3)], torch.randn(9, 1024), False
    step(params, x)
    before, armed = [param.clone() for param in params], True
    try:
        strike("outside")
        step(params, x)
    except RuntimeError as error:
        intact = all(map(torch.equal, params, before))
        (folder / f"{rank}.json").write_text(json.dumps([str(error), intact]))
    fpar.distributed.shutdown()
    assert dist.is_initialized()


if __name__ == "__main__":
    for how in sys.argv[2:]:
        (folder := Path(sys.argv[1], how)).mkdir()
        fork = multiprocessing.get_context("fork").Process
        workers = [fork(target=work, args=(rank, how, folder)) for rank in range(SIZE)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        assert not any(worker.exitcode for worker in workers if worker is not workers[VICTIM])
