"""Starting a job on simulated cards, and losing a process of it during a transfer."""

import contextlib
import logging.handlers
import os
import re
import sys
import types

import pytest
import torch
import torch.distributed as dist

import fpar
from fpar.distributed import _job
from tests.distributed.jobs import free_port, output_of, running
from tests.helpers import same
from tests.simulator import nccl

pytestmark = pytest.mark.slow


def loss(w, x):
    return (x @ w).square().mean()


def lose_process_2():
    me, card = fpar.distributed.process_index(), nccl.own_card()
    step = fpar.grad_and_value(loss)
    w, x = torch.ones(2, device=card), torch.ones(6, 2, device=card)
    step(w, x)
    if me == 2:  # It dies in the step's last operation, so no handshake is left to notice.
        all_to_all = dist.all_to_all_single

        def die_on_the_card(inbox, *args, **options):
            if not inbox.is_cpu:
                os._exit(1)
            return all_to_all(inbox, *args, **options)

        dist.all_to_all_single = die_on_the_card
    logging.getLogger("fpar").addHandler(log := logging.handlers.BufferingHandler(9))
    with contextlib.suppress(RuntimeError):  # The news of the death may come first.
        step(w, x)
    torch.accelerator.synchronize()
    with pytest.raises(RuntimeError, match="the job has ended: process 2 died"):
        step(w, x)
    fpar.distributed.shutdown()
    print("logged:", *(record.getMessage() for record in log.buffer))


@contextlib.contextmanager
def processes(script, count):
    """A job in which, unlike one from `launch`, nothing stops the others when a process dies."""
    command = [sys.executable, "-c", f"from {__name__} import *\n{script}"]
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(count)}
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(running(command, RANK=str(i), **env)) for i in range(count)]


def test_a_death_inside_a_transfer_releases_the_card_of_every_other_process():
    with processes("nccl.on_a_card(lose_process_2)", 3) as job:
        for survivor in job[:2]:
            assert re.search("logged: .*process 2 died.*will be wrong", output_of(survivor))


NO_SHUTDOWN = """
nccl.backend.install()
(stand_in := nccl.installed()).__enter__()
fpar.distributed.init()
for value in 0.0, float(fpar.distributed.process_index()):
    fpar.scatter(torch.full((2,), value, device=nccl.own_card()))
"""


def test_a_mismatch_in_the_last_call_is_a_warning_at_exit():
    with processes(NO_SHUTDOWN, 2) as job:
        for process in job:
            assert "UserWarning: shutdown: the processes passed different" in output_of(process)


def test_each_process_may_see_only_its_own_card_but_two_may_not_share_one():
    def work():
        me, card = fpar.distributed.process_index(), torch.device("sim", 0)
        _job.accelerators = lambda: (card,)  # LOCAL_RANK and LOCAL_WORLD_SIZE are still there.
        uuids = iter([f"card {me % 2}", f"card {me}"])
        describe = lambda _: types.SimpleNamespace(uuid=next(uuids))
        torch.get_device_module(card).get_device_properties = describe
        fpar.distributed.shutdown()
        with pytest.raises(ValueError, match="processes 0 and 2 have the same accelerator, card 0"):
            fpar.distributed.init()
        assert not dist.is_initialized()
        assert list(fpar.distributed.init()) == [card] * 3
        noise = fpar.spmd(lambda: torch.rand(1, device=card))()
        found = fpar.grad_and_value(loss)(w.to(card), x.to(card))
        return fpar.tree_map(torch.Tensor.cpu, (found, noise))

    w, x = torch.randn(2), torch.randn(7, 2)
    for found, noise in nccl.launch(work, processes=3):
        same(found, torch.func.grad_and_value(loss)(w, x))
        assert len(set(noise.tolist())) == 3
