"""What every process of a job on cards runs. `test_nccl.py` starts them, in jobs of any size."""

import pytest
import torch
import torch.distributed as dist

import fpar
from tests.gpu.hardware import delay, no_host_waits
from tests.gpu.rank import join
from tests.gpu.training import LAYOUTS, Training, batches, network
from tests.helpers import randn, same


@pytest.fixture
def job():
    yield join()  # This starts again if a test has ended the job.
    dist.all_reduce(torch.zeros(1))  # A barrier on the CPU, so that no process runs ahead.


@pytest.fixture
def card(job):
    return job[fpar.distributed.process_index()]


def test_each_process_has_a_card(job):
    assert len(job) == dist.get_world_size()
    assert {device.type for device in job} == {torch.accelerator.current_accelerator().type}


# Small terms are exchanged, and large ones are added by NCCL.
@pytest.mark.parametrize("width", [3, 200_000])
@pytest.mark.parametrize("dtype", [torch.double, torch.bfloat16, torch.int64], ids=str)
def test_sums(job, card, width, dtype):
    x = torch.randint(8, (len(job), width)).to(dtype)
    same(fpar.pmap(fpar.psum, devices=job)(x.to(card)), x.sum(0, dtype=dtype).expand_as(x))


def test_collectives_on_uneven_shards_and_their_gradients(job, card):
    def lane(x):
        whole = fpar.all_gather(x.sin(), tiled=True)
        columns = fpar.all_to_all(x.cos(), split_dim=1, concat_dim=0, tiled=True)
        return columns * fpar.psum_scatter(whole, dim=1, tiled=True)

    x = randn(2 * len(job) + 1, len(job) + 1, requires_grad=True)
    results = fpar.spmd(lane, devices=job, out_dims=1)(x.to(card)), x.cos() * len(job) * x.sin()
    same(*[(y, torch.autograd.grad(y.square().sum(), x)) for y in results])


@pytest.mark.parametrize("width", [3, 200_000])
def test_a_sum_on_a_given_stream_waits_for_a_delayed_lane(job, card, width):
    def lane(x):
        if fpar.axis_index() == len(job) - 1:
            delay()
        total = fpar.psum(term := 2 * x)
        term.zero_()
        return total

    streams = [torch.Stream(card) if device == card else None for device in job]
    total = fpar.pmap(lane, devices=job, streams=streams)
    for x in randn(2, len(job), width):
        same(total(x.to(card)), 2 * x.sum(0).expand_as(x))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training(job, card, layout):
    training, data = Training(network(), layout, job, card), batches(3)
    for x in data:
        training.step(x)
    training.assert_matches_plain_torch(data)


def test_sharded_weights_are_saved_and_loaded(job, card, tmp_path):
    folder, w = tmp_path.parents[1] / "checkpoint", randn(7, 5)
    fpar.save(folder, {"w": fpar.shard(w.to(card), job)})
    loaded = fpar.load(folder, {"w": fpar.shard(torch.zeros_like(w).to(card), job)})
    same(fpar.gather(loaded["w"]), w)


def test_one_lanes_error_reaches_every_process_and_the_next_call_works(job, card):
    def lane(x):
        if fpar.axis_index() == len(job) - 1:
            raise KeyError("on purpose")
        return fpar.psum(x)

    x = torch.ones(len(job), device=card)
    with pytest.raises(KeyError, match="on purpose"):
        fpar.pmap(lane, devices=job)(x)
    assert fpar.pmap(fpar.psum, devices=job)(x).tolist() == [len(job)] * len(job)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_host_does_not_wait_for_a_steady_step(job, card, layout):
    training, data = Training(network(), layout, job, card), batches(7)
    for x in data[:4]:  # The fourth step compares resident replicas, and a job waits for that.
        training.step(x)
    with no_host_waits():
        for x in data[4:]:
            training.step(x)
    training.assert_matches_plain_torch(data)
