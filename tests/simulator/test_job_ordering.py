"""The ordering guarantees of a job, in their smallest form: one process, which is this one.

`mutations.py` runs these after `test_ordering.py`: keep them quick.
"""

import pytest
import torch
import torch.distributed as dist

import fpar
from tests import simulator
from tests.simulator import nccl

A = torch.device("sim", 0)


@pytest.fixture(autouse=True)
def _job(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    with nccl.installed(), simulator.checked():
        fpar.distributed.init(backend="nccl")
        yield
        fpar.distributed.shutdown()
    dist.destroy_process_group()


def ones():
    return torch.ones(4, device=A)


def test_gradients_from_the_lanes_stream_may_be_freed_while_the_caller_reads_them():
    step = fpar.grad_and_value(lambda w, x: sum(w).dot(x), streams=[torch.Stream(A)])
    doubled = [2 * step([ones(), ones()], ones())[0][0] for _ in range(2)]
    assert [x.tolist() for x in doubled] == [[2] * 4] * 2


def test_a_gradient_from_a_stream_that_the_loss_entered_is_ready_for_its_bucket():
    def loss(w, x):
        side.wait_stream(own := torch.accelerator.current_stream())
        x.record_stream(side)
        with side:
            y = w[0] * x
        own.wait_stream(side)
        y.record_stream(own)
        return y.dot(w[1])

    side, params, x = torch.Stream(A), [ones(), ones()], ones()
    for _ in range(2):
        grads, _ = fpar.grad_and_value(loss)(params, x)
        assert [grad.tolist() for grad in grads] == [[1] * 4] * 2


def test_shutdown_waits_for_the_card_while_its_transfers_can_still_be_aborted():
    with simulator.counted() as counts:
        fpar.distributed.shutdown()
    assert counts.host_syncs == ["device"]
