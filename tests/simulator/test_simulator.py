"""The simulator behaves like an accelerator, and catches what it claims to."""

import copy
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import accelerator, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests import simulator
from tests.helpers import run_script
from tests.simulator import StreamRace, checked


@pytest.fixture(autouse=True)
def no_races():
    with checked():
        yield


def test_tensors_land_on_the_named_or_current_device():
    assert accelerator.device_count() == 4
    assert accelerator.current_accelerator().type == "sim"
    assert [torch.ones(2).to(f"sim:{i}").device.index for i in range(4)] == [0, 1, 2, 3]
    with accelerator.device_index(3):
        assert torch.zeros(1, device="sim").device.index == 3
    assert accelerator.current_device_index() == 0
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="sim:4")


def test_host_scalars_and_indices_are_accepted():
    assert (torch.ones(2, device="sim:1") + torch.tensor(2.0)).tolist() == [3, 3]
    assert torch.arange(3, device="sim:1")[torch.tensor([2])].item() == 2


@pytest.mark.parametrize("other", ["sim:1", "cpu"])
@pytest.mark.parametrize(
    "op", [torch.add, torch.mm, torch.Tensor.add_, lambda a, b: torch.cat([a, b]), F.linear]
)
def test_mixing_devices_raises(op, other):
    with pytest.raises(RuntimeError, match="same device"):
        op(torch.ones(2, 2, device="sim:0"), torch.ones(2, 2, device=other))


def test_the_current_stream_is_for_one_thread():
    default = accelerator.current_stream(2)
    with torch.Stream("sim:2") as stream, ThreadPoolExecutor(1) as pool:
        assert accelerator.current_stream() == stream != default
        assert pool.submit(accelerator.current_stream, 2).result() == default


def side_copy(skip=None):
    x = torch.arange(4.0, device="sim:0") * 2
    sender, receiver = torch.Stream("sim:0"), torch.Stream("sim:1")
    if skip != "wait before":
        sender.wait_stream(accelerator.current_stream(0))
    with sender, receiver:
        y = x.to("sim:1", non_blocking=True)
    if skip != "record_stream source":
        x.record_stream(sender)
    del x
    if skip != "wait after":
        accelerator.current_stream(1).wait_stream(receiver)
    if skip != "record_stream copy":
        y.record_stream(accelerator.current_stream(1))
    z = y + 1
    del y
    return z.tolist()


def test_a_right_side_copy_is_not_reported():
    assert side_copy() == [1, 3, 5, 7]


@pytest.mark.parametrize(
    "skip", ["wait before", "wait after", "record_stream source", "record_stream copy"]
)
def test_each_step_left_out_of_a_side_copy_is_caught(skip):
    for _ in range(40):  # Once round the pool of streams.
        with pytest.raises(StreamRace, match=f"missing {skip.split()[0]}"), checked():
            side_copy(skip)


def test_waiting_back_replaces_record_stream():
    x, side, main = torch.ones(4, device="sim:0"), torch.Stream(), accelerator.current_stream()
    side.wait_stream(main)
    with side:
        x.mul_(2)
    main.wait_stream(side)
    del x
    assert simulator.reports() == []


@pytest.mark.parametrize("overlap", [0, 1])
def test_interleaved_views_race_only_where_they_overlap(overlap):
    out, main = torch.zeros(3, 4, device="sim:0"), accelerator.current_stream(0)
    streams = [torch.Stream("sim:0") for _ in range(2)]
    for stream, part in zip(streams, [out[:, : 2 + overlap], out[:, 2:]]):
        stream.wait_stream(main)
        with stream:
            part.fill_(1)
    for stream in streams:
        main.wait_stream(stream)
    assert len(simulator.reports()) == overlap


def test_a_non_blocking_copy_to_the_host_is_garbage_until_waited_for():
    host = torch.ones(3, device="sim:1").to("cpu", non_blocking=True)
    accelerator.synchronize(0)
    assert host.is_pinned() and host.isnan().all()
    accelerator.synchronize(1)
    assert host.tolist() == [1, 1, 1]


def test_changing_a_pinned_source_in_flight_is_caught():
    with pytest.raises(StreamRace, match="pinned source changed"), checked():
        pinned = torch.ones(3).pin_memory()
        pinned.to("sim:0", non_blocking=True)
        pinned.zero_()


def test_a_missing_wait_in_backward_is_caught():
    class Careless(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.to("sim:1")

        @staticmethod
        def backward(ctx, grad):
            with torch.Stream("sim:1"):
                return grad.to("sim:0")

    x = torch.ones(2, device="sim:0", requires_grad=True)
    with pytest.raises(StreamRace, match="missing wait"), checked():
        Careless.apply(x * 2).sin().sum().backward()


def test_torch_func_grad_cannot_cross_devices_by_itself():
    with pytest.raises(NotImplementedError, match="Cannot access storage of TensorWrapper"):
        torch.func.grad(lambda x: x.to("sim:1").sum())(torch.ones(2, device="sim:0"))


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2)), (5, 4)),
        (nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(2)), (4, 2, 6, 6)),
        (nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), (3, 2, 8)),
    ],
    ids=["mlp", "conv", "transformer"],
)
def test_a_training_step_matches_the_cpu(model, shape):
    def step(device):
        moved = copy.deepcopy(model).to(device, torch.float64)
        moved(x.to(device))[0].square().sum().backward()
        torch.optim.Adam(moved.parameters()).step()
        return moved.state_dict(), [p.grad for p in moved.parameters()]

    x = torch.randn(shape, dtype=torch.float64)
    assert_close(step("sim:2"), step("cpu"), check_device=False)


def test_each_device_has_its_own_seeded_generator():
    torch.manual_seed(1)
    others = torch.get_rng_state(), torch.sim.get_rng_state(0)
    first = F.dropout(torch.rand(64, device="sim:1"))
    assert_close((torch.get_rng_state(), torch.sim.get_rng_state(0)), others)
    torch.manual_seed(1)
    assert F.dropout(torch.rand(64, device="sim:1")).equal(first)


def test_checkpoint_replays_dropout():
    x = torch.ones(64, device="sim:2", requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=False)
    y.sum().backward()
    assert y.equal(x.grad)


def test_tensors_survive_saving_and_deep_copies():
    x, file = torch.arange(3.0, device="sim:3"), io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    assert_close([torch.load(file), copy.deepcopy(x)], [x, x])


def test_autocast_lowers_matmul():
    x = torch.ones(2, 2, device="sim:1")
    with torch.autocast("sim", torch.bfloat16):
        assert (x @ x).dtype == torch.bfloat16


def test_copies_are_counted_by_pair_with_their_stream():
    with simulator.counted() as counts, torch.Stream("sim:1") as side:
        x = torch.ones(3).pin_memory().to("sim:1", non_blocking=True)
        x.to("sim:2"), x[:2].to("sim:2"), x.clone()
    (upload,) = counts.transfers("cpu")
    assert (upload.stream, upload.non_blocking, upload.pinned) == (side, True, True)
    assert len(counts.transfers()) == 3
    assert counts.bytes_moved("sim:1", "sim:2") == 20
    assert counts.bytes_moved("sim:2", "sim:1") == 0
    assert counts.host_syncs == []


def test_each_way_of_blocking_the_host_is_counted():
    x, stream = torch.ones((), device="sim:0"), accelerator.current_stream(0)
    with simulator.counted() as counts:
        stream.synchronize()
        stream.record_event().synchronize()
        accelerator.synchronize()
        x.cpu(), x.item(), stream.query(), simulator.synchronize_all()
    assert counts.host_syncs == ["stream", "event", "device", "copy_", "aten::_local_scalar_dense"]


def test_peak_bytes_are_counted_from_the_start_of_the_block():
    held = torch.empty(1000, device="sim:1")
    with simulator.counted() as counts:
        for _ in range(3):
            held.new_empty(10)
    assert counts.peak_bytes == [0, 40, 0, 0]


def test_contexts_appear_only_on_devices_that_are_used():
    script = """
import torch
from tests import simulator
simulator.install()
with simulator.checked(), simulator.counted() as counts:
    torch.accelerator.device_count()
    assert simulator.contexts() == set()
    torch.ones(1, device="sim:1"), torch.Stream("sim:3")
assert simulator.contexts() == counts.contexts == {1, 3}
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def test_a_broken_link_gives_zeros_one_way_until_mended():
    a, b = torch.ones(2, device="sim:1"), torch.ones(2, device="sim:2")
    with simulator.broken_link("sim:1", "sim:2"):
        assert a.to("sim:2").tolist() == [0, 0]
        assert b.to("sim:1").tolist() == a.to("sim:3").tolist() == [1, 1]
    assert a.to("sim:2").tolist() == [1, 1]


def test_copies_do_not_deadlock_with_a_thread_that_frees_memory_under_the_gil():
    printed = run_script("""
        import threading, torch
        from tests import simulator
        simulator.install()
        a, b = torch.ones(2, device="sim"), torch.ones(2, device="sim")
        free = lambda: sum(len(torch.UntypedStorage(8, device="sim")) for _ in range(5000))
        (thread := threading.Thread(target=free)).start()
        while thread.is_alive():
            a.copy_(b)
        print("done")
    """)
    assert printed == "done\n"
